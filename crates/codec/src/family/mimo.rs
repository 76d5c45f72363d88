//! MiMo-V2. It has Qwen's tags without their newlines, so a newline at either end of a value is data.
//!
//! ```text
//! turn = <think> REASONING </think> CONTENT call* <|im_end|>
//! call = <tool_call><function=NAME> ( <parameter=KEY> VALUE </parameter> )* </function></tool_call>
//! ```

use serde_json::{Map, Value};

use super::{Arguments, Elements, Format, Layout, Marker, ParserNames, Serving, history, qwen3_xml};

pub(super) static VARIANTS: &[&dyn Format] = &[&MiMo];

const LAYOUT: Layout = Layout {
    reasoning_open: "<think>",
    reasoning_close: "</think>",
    after_answer: "",
    call_open: "<tool_call><function=",
    arguments_open: ">",
    call_close: "</function></tool_call>",
    between_calls: "",
    arguments: Arguments::Elements(&Elements {
        open: &|key, _| format!("<parameter={key}>"),
        close: "</parameter>",
        ..qwen3_xml::ELEMENTS
    }),
    ..qwen3_xml::LAYOUT
};

struct MiMo;

impl Format for MiMo {
    fn name(&self) -> &'static str {
        "mimo"
    }

    fn mistaken_for(&self) -> Option<&'static str> {
        Some("qwen3-xml")
    }

    fn owns_template(&self, template: &str) -> bool {
        template.contains("<|im_start|>") && template.contains(LAYOUT.call_open)
    }

    fn owns_name(&self, name: &str) -> bool {
        name.contains("mimo-v2") || name.contains("mimo_v2")
    }

    fn thinks_by_default(&self, _name: &str) -> bool {
        true
    }

    fn opens_reasoning(&self, _name: &str, _thinks: bool) -> bool {
        false
    }

    fn efforts(&self) -> &'static [&'static str] {
        &[]
    }

    fn serving(&self) -> Serving {
        let names = ParserNames { calls: Some("mimo"), reasoning: Some("mimo") };
        Serving { vllm: names, sglang: names, keeps_reasoning: true }
    }

    fn markers(&self) -> &'static [(&'static str, Marker)] {
        qwen3_xml::MARKERS
    }

    fn layout(&self) -> &'static Layout {
        &LAYOUT
    }

    fn prepare(&self, variables: &mut Map<String, Value>) {
        history::use_objects(variables, false);
    }

    fn pause(&self) -> Option<&'static str> {
        Some("<tool_call>")
    }
}
