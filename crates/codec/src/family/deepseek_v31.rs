//! DeepSeek V3.1 and V3.2-Exp. The markers use U+FF5C and U+2581, not ASCII.
//!
//! ```text
//! turn = [ REASONING </think> ] CONTENT [ <｜tool▁calls▁begin｜> call+ <｜tool▁calls▁end｜> ] <｜end▁of▁sentence｜>
//! call = <｜tool▁call▁begin｜> NAME <｜tool▁sep｜> JSON <｜tool▁call▁end｜>
//! ```

use serde_json::{Map, Value, json};

use super::{Format, Layout, Marker, ParserNames, Serving, history};
use crate::template::json_text;

pub(super) static VARIANTS: &[&dyn Format] = &[&DeepSeekV31];

const SECTION_OPEN: &str = "<｜tool▁calls▁begin｜>";
const SECTION_CLOSE: &str = "<｜tool▁calls▁end｜>";
const CALL_OPEN: &str = "<｜tool▁call▁begin｜>";
const ARGUMENTS_OPEN: &str = "<｜tool▁sep｜>";
const CALL_CLOSE: &str = "<｜tool▁call▁end｜>";

struct DeepSeekV31;

impl Format for DeepSeekV31 {
    fn name(&self) -> &'static str {
        "deepseek-v3.1"
    }

    fn owns_template(&self, template: &str) -> bool {
        // V3 and R1 have the same markers, but put the name after the separator and the arguments in a fence.
        template.contains(ARGUMENTS_OPEN) && !template.contains("```json")
    }

    fn owns_name(&self, name: &str) -> bool {
        name.contains("deepseek") && ["v3.1", "v3-1", "v3.2-exp"].iter().any(|part| name.contains(part))
    }

    fn serving(&self) -> Serving {
        Serving {
            vllm: ParserNames { calls: Some("deepseek_v31"), reasoning: Some("deepseek_v3") },
            sglang: ParserNames { calls: Some("deepseekv31"), reasoning: Some("deepseek-v3") },
            keeps_reasoning: false,
        }
    }

    fn markers(&self) -> &'static [(&'static str, Marker)] {
        &[
            ("<think>", Marker::ThinkOpen),
            ("</think>", Marker::ThinkClose),
            (SECTION_OPEN, Marker::SectionOpen),
            (SECTION_CLOSE, Marker::SectionClose),
            (CALL_OPEN, Marker::CallOpen),
            (ARGUMENTS_OPEN, Marker::ArgumentsOpen),
            (CALL_CLOSE, Marker::CallClose),
            ("<｜User｜>", Marker::TurnOpen),
            ("<｜Assistant｜>", Marker::TurnOpen),
            ("<｜tool▁output▁begin｜>", Marker::TurnOpen),
            ("<｜end▁of▁sentence｜>", Marker::TurnClose),
        ]
    }

    fn layout(&self) -> &'static Layout {
        &Layout {
            reasoning_open: "<think>",
            reasoning_close: "</think>",
            section_open: SECTION_OPEN,
            section_close: SECTION_CLOSE,
            call_open: CALL_OPEN,
            arguments_open: ARGUMENTS_OPEN,
            call_close: CALL_CLOSE,
            ..Layout::BARE
        }
    }

    fn prepare(&self, variables: &mut Map<String, Value>) {
        let calls = history::turns(variables).filter_map(|turn| turn.get_mut("tool_calls")?.as_array_mut());
        for arguments in calls.flatten().filter_map(|call| call.pointer_mut("/function/arguments")) {
            if arguments.is_object() {
                *arguments = json_text(arguments).into();
            }
        }
    }

    /// The template ignores `tools`. The headings follow the model card's layout, which the model was trained on.
    fn describe_tools(&self, tools: &[Value]) -> Option<String> {
        let sections = tools.iter().map(|tool| {
            let function = &tool["function"];
            let name = function["name"].as_str().unwrap_or_default();
            let description = function["description"].as_str().unwrap_or_default();
            let parameters = json_text(function.get("parameters").unwrap_or(&json!({})));
            format!("### {name}\nDescription: {description}\n\nParameters: {parameters}\n\n")
        });
        Some(format!(
            "## Tools\n\n{}\
             To call these tools, write one section with a call for each, and nothing between the calls:\n\
             {SECTION_OPEN}{CALL_OPEN}NAME{ARGUMENTS_OPEN}ARGUMENTS{CALL_CLOSE}{SECTION_CLOSE}\n\n\
             NAME is a tool's heading, exactly. ARGUMENTS is one JSON object that fits its parameters.",
            sections.collect::<String>()
        ))
    }
}
