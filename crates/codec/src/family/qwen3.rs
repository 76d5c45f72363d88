//! Qwen3, and the Qwen2.5, QwQ and Hermes models that write the same calls.
//!
//! ```text
//! turn = [ <think>⏎ REASONING ⏎</think>⏎⏎ ] CONTENT ( ⏎ call )* <|im_end|>
//! call = <tool_call>⏎ {"name": "NAME", "arguments": JSON} ⏎</tool_call>
//! ```

use serde_json::{Map, Value};

use super::{Arguments, CallNumber, Format, Framing, Layout, Marker, ParserNames, Serving, history};

pub(super) static VARIANTS: &[&dyn Format] = &[&Qwen3::TakesText, &Qwen3::TakesObjects];

/// What the template takes for a call's arguments.
#[derive(PartialEq)]
enum Qwen3 {
    TakesText,
    /// Qwen2.5's would encode JSON text a second time.
    TakesObjects,
}

impl Format for Qwen3 {
    fn name(&self) -> &'static str {
        "qwen3"
    }

    fn owns_template(&self, template: &str) -> bool {
        let variant =
            if template.contains("arguments is string") { Self::TakesText } else { Self::TakesObjects };
        *self == variant
            && ["<|im_start|>", "<tool_call>", "\"arguments"].iter().all(|part| template.contains(part))
    }

    fn owns_name(&self, name: &str) -> bool {
        ["qwen3", "qwen2.5", "qwq"].iter().any(|part| name.contains(part)) && !name.contains("distill")
    }

    fn thinks_by_default(&self, name: &str) -> bool {
        !name.contains("instruct") && !name.contains("qwen2.5")
    }

    fn opens_reasoning(&self, name: &str, thinks: bool) -> bool {
        // The hybrid models write `<think>` themselves. Those that can only think have no switch.
        name.contains("thinking") || name.contains("qwq") || (thinks && !name.contains("qwen3"))
    }

    fn parser_aliases(&self) -> &'static [&'static str] {
        &["qwen25"]
    }

    fn serving(&self) -> Serving {
        Serving {
            vllm: ParserNames { calls: Some("hermes"), reasoning: Some("qwen3") },
            sglang: ParserNames { calls: Some("qwen"), reasoning: Some("qwen3") },
            keeps_reasoning: true,
        }
    }

    fn markers(&self) -> &'static [(&'static str, Marker)] {
        &[
            ("<think>", Marker::ThinkOpen),
            ("</think>", Marker::ThinkClose),
            ("<tool_call>", Marker::CallOpen),
            ("</tool_call>", Marker::CallClose),
            ("<|im_start|>", Marker::TurnOpen),
            ("<|im_end|>", Marker::TurnClose),
            ("<|endoftext|>", Marker::TurnClose),
        ]
    }

    fn layout(&self) -> &'static Layout {
        &Layout {
            reasoning_open: "<think>\n",
            reasoning_close: "\n</think>\n\n",
            after_answer: "\n",
            call_open: "<tool_call>\n",
            arguments_open: " ",
            call_close: "}\n</tool_call>",
            between_calls: "\n",
            arguments: Arguments::Envelope,
            framing: Framing::All,
            ..Layout::BARE
        }
    }

    fn prepare(&self, variables: &mut Map<String, Value>) {
        if *self == Self::TakesObjects {
            history::use_objects(variables, true);
        }
    }

    fn write_header(&self, name: &str, _number: CallNumber) -> String {
        format!(r#"{{"name": {}, "arguments":"#, Value::from(name))
    }

    fn pause(&self) -> Option<&'static str> {
        Some("<tool_call>")
    }
}
