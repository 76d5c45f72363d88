//! Gemma 4. Arguments are an object literal with bare keys, whose strings stand unescaped between two `<|"|>`.
//!
//! ```text
//! turn = [ <|channel>thought⏎ REASONING ⏎<channel|> ] CONTENT ( <turn|> | call+ <|tool_response> )
//! call = <|tool_call> call:NAME { KEY:VALUE , … } <tool_call|>
//! ```

use serde_json::{Map, Value, json};

use super::{Arguments, CallNumber, Format, Framing, Header, Layout, Marker, ParserNames, Serving, history};
use crate::Tool;

pub(super) static VARIANTS: &[&dyn Format] = &[&Gemma4];

const CALL_OPEN: &str = "<|tool_call>";
const QUOTE: &str = "<|\"|>";

struct Gemma4;

impl Format for Gemma4 {
    fn name(&self) -> &'static str {
        "gemma-4"
    }

    fn owns_template(&self, template: &str) -> bool {
        template.contains("<|tool_call>call:")
    }

    fn owns_name(&self, name: &str) -> bool {
        // `gemma-4b` would be a size.
        let mut after_gemma = name.split("gemma").skip(1).map(|rest| rest.trim_start_matches(['-', '_']));
        after_gemma.any(|rest| rest.starts_with('4') && !rest.starts_with("4b"))
    }

    fn architectures(&self) -> &'static [&'static str] {
        &["gemma4", "gemma4_text"]
    }

    fn efforts(&self) -> &'static [&'static str] {
        &[]
    }

    fn serving(&self) -> Serving {
        let names = ParserNames { calls: Some("gemma4"), reasoning: Some("gemma4") };
        Serving { vllm: names, sglang: names, keeps_reasoning: true }
    }

    fn markers(&self) -> &'static [(&'static str, Marker)] {
        &[
            ("<|channel>thought", Marker::ThinkOpen),
            ("<channel|>", Marker::ThinkClose),
            (CALL_OPEN, Marker::CallOpen),
            ("<tool_call|>", Marker::CallClose),
            (QUOTE, Marker::Quote),
            ("<|turn>", Marker::TurnOpen),
            ("<turn|>", Marker::TurnClose),
            ("<|tool_response>", Marker::TurnClose),
            ("<eos>", Marker::TurnClose),
        ]
    }

    fn layout(&self) -> &'static Layout {
        &Layout {
            reasoning_open: "<|channel>thought\n",
            reasoning_close: "\n<channel|>",
            call_open: CALL_OPEN,
            arguments_open: "{",
            call_close: "}<tool_call|>",
            ending_after_calls: "<|tool_response>",
            arguments: Arguments::Literal { quote: QUOTE },
            framing: Framing::All,
            ..Layout::BARE
        }
    }

    fn prepare(&self, variables: &mut Map<String, Value>) {
        history::use_objects(variables, false);
    }

    /// The template prints text that stands beside calls after their results, and then ends the prompt outside any
    /// turn. In a message of its own, the text comes where the model wrote it.
    fn mend_history(&self, messages: &mut Vec<Value>) {
        for mut message in std::mem::take(messages) {
            let has_text = message["content"].as_str().is_some_and(|text| !text.is_empty());
            if has_text && message["tool_calls"].is_array() {
                let calls = message["tool_calls"].take();
                messages.push(message);
                messages.push(json!({"role": "assistant", "content": "", "tool_calls": calls}));
            } else {
                messages.push(message);
            }
        }
    }

    fn read_header(&self, header: &str, _tools: &[Tool]) -> Option<Header> {
        Header::regular(header.strip_prefix("call:").unwrap_or(header))
    }

    fn write_header(&self, name: &str, _number: CallNumber) -> String {
        format!("call:{name}")
    }

    fn pause(&self) -> Option<&'static str> {
        Some(CALL_OPEN)
    }
}
