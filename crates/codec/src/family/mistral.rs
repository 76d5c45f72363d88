//! Mistral Large 4. A call has no closing marker, and ends where its JSON does.
//!
//! ```text
//! turn = ( [THINK] REASONING [/THINK] )? CONTENT ( [TOOL_CALLS] NAME [ARGS] JSON )* </s>
//! ```

use serde_json::{Map, Value};

use super::{Arguments, Format, Layout, Marker, ParserNames, Serving, effort};

pub(super) static VARIANTS: &[&dyn Format] = &[&Mistral];

struct Mistral;

impl Format for Mistral {
    fn name(&self) -> &'static str {
        "mistral"
    }

    fn owns_template(&self, template: &str) -> bool {
        template.contains("[TOOL_CALLS]") && template.contains("[ARGS]")
    }

    fn owns_name(&self, name: &str) -> bool {
        name.contains("mistral-large-4") || name.contains("mistral_large_4")
    }

    fn thinks_by_default(&self, _name: &str) -> bool {
        true
    }

    fn opens_reasoning(&self, _name: &str, _thinks: bool) -> bool {
        false
    }

    fn has_one_system_message(&self) -> bool {
        true
    }

    fn serving(&self) -> Serving {
        let names = ParserNames { calls: Some("mistral"), reasoning: Some("mistral") };
        Serving { vllm: names, sglang: names, keeps_reasoning: true }
    }

    fn markers(&self) -> &'static [(&'static str, Marker)] {
        &[
            ("[THINK]", Marker::ThinkOpen),
            ("[/THINK]", Marker::ThinkClose),
            ("[TOOL_CALLS]", Marker::CallOpen),
            ("[ARGS]", Marker::ArgumentsOpen),
            ("[INST]", Marker::TurnOpen),
            ("[TOOL_RESULTS]", Marker::TurnOpen),
            ("</s>", Marker::TurnClose),
        ]
    }

    fn layout(&self) -> &'static Layout {
        &Layout {
            reasoning_open: "[THINK]",
            reasoning_close: "[/THINK]",
            call_open: "[TOOL_CALLS]",
            arguments_open: "[ARGS]",
            arguments: Arguments::JsonToItsEnd,
            ..Layout::BARE
        }
    }

    fn prepare(&self, variables: &mut Map<String, Value>) {
        effort::stand_in_for_switch(variables);
    }

    /// The template refuses an assistant's message with nothing in it.
    fn mend_history(&self, messages: &mut Vec<Value>) {
        messages.retain(|message| {
            let reasons = message["reasoning_content"].as_str().is_some_and(|text| !text.is_empty());
            let is_empty = message["content"] == "" && !reasons && message["tool_calls"].is_null();
            !(is_empty && message["role"] == "assistant")
        });
    }
}
