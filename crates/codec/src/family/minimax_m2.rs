//! MiniMax-M2 and its point releases. They always think, and values are untyped.
//!
//! ```text
//! turn = REASONING ⏎</think>⏎⏎ CONTENT [ ⏎<minimax:tool_call>⏎ call+ </minimax:tool_call> ] [e~[
//! call = <invoke name="NAME">⏎ ( <parameter name="KEY"> VALUE </parameter>⏎ )* </invoke>⏎
//! ```

use serde_json::{Map, Value};

use super::{
    Arguments, CallNumber, Elements, Format, Framing, Layout, Marker, ParserNames, Serving, Tag,
    attribute_value, history,
};

pub(super) static VARIANTS: &[&dyn Format] = &[&MiniMaxM2];

const SECTION_OPEN: &str = "<minimax:tool_call>";

const LAYOUT: Layout = Layout {
    reasoning_open: "<think>\n",
    reasoning_close: "\n</think>\n\n",
    section_open: "\n<minimax:tool_call>\n",
    section_close: "</minimax:tool_call>",
    call_open: "<invoke name=",
    arguments_open: ">\n",
    call_close: "</invoke>\n",
    arguments: Arguments::Elements(&Elements {
        open: &|key, _| format!(r#"<parameter name="{key}">"#),
        close: "</parameter>\n",
        tag_end: ">",
        read_tag: &|tag| Tag::untyped(attribute_value(tag).0),
        none: "",
        python_scalars: false,
    }),
    framing: Framing::All,
    ..Layout::BARE
};

struct MiniMaxM2;

impl Format for MiniMaxM2 {
    fn name(&self) -> &'static str {
        "minimax-m2"
    }

    fn owns_template(&self, template: &str) -> bool {
        template.contains(SECTION_OPEN)
    }

    fn owns_name(&self, name: &str) -> bool {
        name.contains("minimax-m2") || name.contains("minimax_m2")
    }

    fn thinks_by_default(&self, _name: &str) -> bool {
        true
    }

    fn opens_reasoning(&self, _name: &str, _thinks: bool) -> bool {
        true
    }

    fn has_one_system_message(&self) -> bool {
        true
    }

    fn architectures(&self) -> &'static [&'static str] {
        &["minimax_m2"]
    }

    fn serving(&self) -> Serving {
        Serving {
            vllm: ParserNames { calls: Some("minimax_m2"), reasoning: Some("minimax_m2") },
            sglang: ParserNames { calls: Some("minimax-m2"), reasoning: Some("minimax") },
            keeps_reasoning: true,
        }
    }

    fn markers(&self) -> &'static [(&'static str, Marker)] {
        &[
            ("<think>", Marker::ThinkOpen),
            ("</think>", Marker::ThinkClose),
            (SECTION_OPEN, Marker::SectionOpen),
            ("</minimax:tool_call>", Marker::SectionClose),
            ("<invoke name=", Marker::CallOpen),
            ("</invoke>", Marker::CallClose),
            ("<parameter name=", Marker::KeyOpen),
            ("</parameter>", Marker::ValueClose),
            ("]~b]", Marker::TurnOpen),
            ("[e~[", Marker::TurnClose),
        ]
    }

    fn layout(&self) -> &'static Layout {
        &LAYOUT
    }

    fn prepare(&self, variables: &mut Map<String, Value>) {
        history::use_objects(variables, false);
    }

    fn write_header(&self, name: &str, _number: CallNumber) -> String {
        format!("\"{name}\"")
    }

    fn pause(&self) -> Option<&'static str> {
        Some(SECTION_OPEN)
    }
}
