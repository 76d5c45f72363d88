//! gpt-oss. A turn is a series of messages, and the prompt holds the first `<|start|>assistant`.
//!
//! ```text
//! reasoning = <|start|>assistant <|channel|>analysis <|message|> TEXT <|end|>
//! answer    = <|start|>assistant <|channel|>final <|message|> TEXT <|return|>
//! call      = <|start|>assistant ␣to=functions.NAME <|channel|>commentary␣json <|message|> JSON <|call|>
//! ```
//!
//! The recipient may also follow the channel. Commentary without one is visible text.

use serde_json::{Map, Value};

use super::{Format, Header, Layout, Marker, Opening, ParserNames, Serving, effort, history};
use crate::{Tool, template::json_text};

pub(super) static VARIANTS: &[&dyn Format] = &[&GptOss];

/// The words of a header, beside its recipient.
const HEADER_WORDS: [&str; 6] = ["analysis", "commentary", "final", "json", "code", "to="];

const NEXT_MESSAGE: &str = "<|end|><|start|>assistant";

struct GptOss;

impl Format for GptOss {
    fn name(&self) -> &'static str {
        "gpt-oss"
    }

    fn owns_template(&self, template: &str) -> bool {
        template.contains("<|start|>assistant") && template.contains("<|channel|>")
    }

    fn owns_name(&self, name: &str) -> bool {
        name.contains("gpt-oss") || name.contains("gpt_oss")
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

    fn architectures(&self) -> &'static [&'static str] {
        &["gpt_oss"]
    }

    fn serving(&self) -> Serving {
        Serving {
            vllm: ParserNames { calls: Some("openai"), reasoning: Some("openai_gptoss") },
            sglang: ParserNames { calls: Some("gpt-oss"), reasoning: Some("gpt-oss") },
            keeps_reasoning: true,
        }
    }

    fn markers(&self) -> &'static [(&'static str, Marker)] {
        &[
            ("<|start|>assistant", Marker::MessageOpen),
            ("<|channel|>", Marker::MessageOpen),
            ("<|constrain|>", Marker::MessageOpen),
            ("<|message|>", Marker::ArgumentsOpen),
            ("<|end|>", Marker::MessageClose),
            ("<|call|>", Marker::CallClose),
            ("<|start|>user", Marker::TurnOpen),
            ("<|start|>functions", Marker::TurnOpen),
            ("<|return|>", Marker::TurnClose),
            ("<|endoftext|>", Marker::TurnClose),
        ]
    }

    fn layout(&self) -> &'static Layout {
        &Layout {
            reasoning_open: "<|channel|>analysis<|message|>",
            reasoning_close: NEXT_MESSAGE,
            answer_open: "<|channel|>final<|message|>",
            preamble_open: "<|channel|>commentary<|message|>",
            after_answer: NEXT_MESSAGE,
            call_open: " to=functions.",
            arguments_open: "<|channel|>commentary json<|message|>",
            call_close: "<|call|>",
            between_calls: "<|start|>assistant",
            call_ends_turn: true,
            ..Layout::BARE
        }
    }

    fn prepare(&self, variables: &mut Map<String, Value>) {
        history::use_objects(variables, true);
        history::turns(variables).for_each(move_reasoning);
        if let Some(Value::Array(messages)) = variables.get_mut("messages") {
            *messages = one_call_each(std::mem::take(messages));
        }
        let tools = variables.get_mut("tools").and_then(Value::as_array_mut).into_iter().flatten();
        tools.filter_map(|tool| tool.get_mut("function")?.as_object_mut()).for_each(make_printable);
        effort::stand_in_for_switch(variables);
    }

    /// Models double the channel, put the recipient anywhere, and write a tool's name as a channel.
    fn read_message_header<'a>(&self, header: &'a str) -> Option<Opening<'a>> {
        let mut channel = Opening::Answer;
        let mut recipient = None;
        let parts = header.split("<|channel|>").flat_map(|part| part.split("<|constrain|>"));
        for part in parts.flat_map(|part| part.split("<|start|>assistant")) {
            for (index, word) in part.split_whitespace().enumerate() {
                let follows_marker = index == 0 && part.starts_with(word);
                match word.strip_prefix("to=") {
                    Some("assistant") => {}
                    // Two recipients name no tool.
                    Some(name) => {
                        recipient = Some(if recipient.is_none_or(|first| first == name) { name } else { "" })
                    }
                    None if word == "analysis" => channel = Opening::Reasoning,
                    None if word == "commentary" || word == "final" => channel = Opening::Answer,
                    None if HEADER_WORDS.iter().any(|known| known.starts_with(word)) => {}
                    None if follows_marker => channel = Opening::Unknown,
                    None => return None,
                }
            }
        }
        Some(recipient.map_or(channel, Opening::Call))
    }

    fn read_header(&self, header: &str, _tools: &[Tool]) -> Option<Header> {
        // Servers' parsers now and then leave the channel in the name.
        Header::regular(header.strip_prefix("functions.").unwrap_or(header).split("<|").next()?)
    }
}

/// The template reads `thinking`. Beside a call it has room for one text, which it shows as analysis.
fn move_reasoning(turn: &mut Map<String, Value>) {
    if let Some(reasoning @ Value::String(_)) = turn.shift_remove("reasoning_content") {
        turn.entry("thinking").or_insert(reasoning);
    }
    if turn.get("tool_calls").is_none_or(|calls| calls[0].is_null()) {
        turn.shift_remove("tool_calls");
    } else if let Some(thinking) = text_field(turn, "thinking")
        && let Some(content) = text_field(turn, "content")
    {
        turn["thinking"] = format!("{thinking}\n\n{content}").into();
        turn["content"] = "".into();
    }
}

fn text_field<'a>(turn: &'a Map<String, Value>, key: &str) -> Option<&'a str> {
    turn.get(key)?.as_str().filter(|text| !text.is_empty())
}

/// The template shows only a message's first call, so each gets a message of its own, before its result.
fn one_call_each(messages: Vec<Value>) -> Vec<Value> {
    let mut spread = Vec::new();
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut);
        let later_calls = calls.filter(|calls| calls.len() > 1).map(|calls| calls.split_off(1));
        spread.push(message);
        for call in later_calls.into_iter().flatten() {
            spread.extend(messages.next_if(|next| next["role"] == "tool"));
            spread.push(serde_json::json!({"role": "assistant", "content": "", "tool_calls": [call]}));
        }
    }
    spread
}

/// The template joins a tool's description, and the default of a choice, to strings.
fn make_printable(function: &mut Map<String, Value>) {
    if !function.get("description").is_some_and(Value::is_string) {
        function.insert("description".into(), "".into());
    }
    let properties = function.get_mut("parameters").and_then(|schema| schema.get_mut("properties"));
    for property in properties.and_then(Value::as_object_mut).into_iter().flat_map(Map::values_mut) {
        let is_choice = property.get("enum").or(property.get("oneOf")).is_some();
        if let Some(default) = property.get_mut("default").filter(|default| is_choice && !default.is_string())
        {
            *default = json_text(default).into();
        }
    }
}
