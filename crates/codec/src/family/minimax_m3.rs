//! MiniMax-M3. Every tag follows the token `]<]minimax[>[`, written N here. Lists and objects nest as elements, and
//! no value has a type.
//!
//! ```text
//! turn    = [ [ <mm:think> REASONING ] </mm:think> ] CONTENT [ N<tool_call>⏎ call+ N</tool_call> ] [e~[
//! call    = N<invoke name="NAME"> element* N</invoke>⏎
//! element = N<KEY> ( TEXT | element+ ) N</KEY>
//! ```

use serde_json::{Map, Value};

use super::{Arguments, CallNumber, Format, Framing, Layout, Marker, ParserNames, Serving, history};

pub(super) static VARIANTS: &[&dyn Format] = &[&MiniMaxM3];

const PREFIX: &str = "]<]minimax[>[";
const CALL_OPEN: &str = "]<]minimax[>[<invoke name=";
const SECTION_CLOSE: &str = "]<]minimax[>[</tool_call>";

struct MiniMaxM3;

impl Format for MiniMaxM3 {
    fn name(&self) -> &'static str {
        "minimax-m3"
    }

    fn owns_template(&self, template: &str) -> bool {
        template.contains(PREFIX)
    }

    fn owns_name(&self, name: &str) -> bool {
        name.contains("minimax-m3") || name.contains("minimax_m3")
    }

    fn architectures(&self) -> &'static [&'static str] {
        &["minimax_m3", "minimax_m3_vl"]
    }

    fn thinking_variables(&self, thinks: bool) -> Map<String, Value> {
        let mode = if thinks { "enabled" } else { "disabled" };
        Map::from_iter([("thinking_mode".into(), mode.into())])
    }

    fn thinks_by_default(&self, _name: &str) -> bool {
        true
    }

    fn efforts(&self) -> &'static [&'static str] {
        &[]
    }

    fn has_one_system_message(&self) -> bool {
        true
    }

    fn serving(&self) -> Serving {
        Serving {
            vllm: ParserNames { calls: Some("minimax_m3"), reasoning: Some("minimax_m3") },
            sglang: ParserNames { calls: Some("minimax-m3"), reasoning: Some("minimax-m3") },
            keeps_reasoning: true,
        }
    }

    fn markers(&self) -> &'static [(&'static str, Marker)] {
        &[
            ("<mm:think>", Marker::ThinkOpen),
            ("</mm:think>", Marker::ThinkClose),
            ("]<]minimax[>[<tool_call>", Marker::SectionOpen),
            (SECTION_CLOSE, Marker::SectionClose),
            (CALL_OPEN, Marker::CallOpen),
            ("]<]minimax[>[</invoke>", Marker::CallClose),
            ("]<]minimax[>[</", Marker::ValueClose),
            ("]<]minimax[>[<", Marker::KeyOpen),
            ("]~b]", Marker::TurnOpen),
            ("[e~[", Marker::TurnClose),
        ]
    }

    fn layout(&self) -> &'static Layout {
        &Layout {
            reasoning_open: "<mm:think>",
            reasoning_close: "</mm:think>",
            section_open: "]<]minimax[>[<tool_call>\n",
            section_close: SECTION_CLOSE,
            call_open: CALL_OPEN,
            arguments_open: ">",
            call_close: "]<]minimax[>[</invoke>\n",
            arguments: Arguments::Tree { prefix: PREFIX },
            framing: Framing::All,
            closes_skipped_reasoning: true,
            ..Layout::BARE
        }
    }

    fn prepare(&self, variables: &mut Map<String, Value>) {
        history::use_objects(variables, false);
    }

    fn write_header(&self, name: &str, _number: CallNumber) -> String {
        format!("\"{name}\"")
    }

    fn pause(&self) -> Option<&'static str> {
        Some("<tool_call>")
    }
}
