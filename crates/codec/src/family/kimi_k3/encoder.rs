//! Kimi K3's prompt. Moonshot ships a Python encoder, `encoding_k3.py`, in place of a template.
//!
//! That encodes every tag name, part of an attribute and text on its own, with markers off. So the caller's text can
//! never be a marker, and the ids are not always those of the finished string. The notes to the model are the ones
//! that it was trained on, to the letter.

use std::{collections::HashMap, fmt};

use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::{Map, Value, value::RawValue};

use super::{EFFORTS, escape, thinking_effort};
use crate::{
    Error, ImagePlaceholder,
    family::Encoder,
    schema::type_of,
    template::{is_space, json_text},
    tokenizer::Pieces,
};

pub(super) const ENCODER: Encoder =
    Encoder { write, variables: &["thinking", "thinking_effort", "tool_choice", "response_format"] };

const TOOLS_NOTE: &str = "# Tools\nHere are the available tools, described in JSONSchema.\n\n";
const LATER_TOOLS_NOTE: &str = "## New Tools Available\n\
    The system dynamically extends the toolset via lazy-loading.\n\
    You have access to all existing and extended tools.\n\
    Here are the specs for the extended tools.\n\n";
const EFFORT_NOTE: &str = "`thinking_effort` guides on how much to think in your thinking channel (not including \
    the response channel), supported values include `low`, `medium`, `high`, and `max`.\n";
const JSON_NOTE: &str = "Your response must be raw JSON data without markdown code blocks (```json) or any additional formatting.";

fn write(variables: &Map<String, Value>, images: ImagePlaceholder) -> Result<Pieces, Error> {
    let thinks = variables.get("thinking").is_none_or(|thinks| thinks != false);
    let mut writer = Writer { pieces: Pieces::default(), thinks, images };

    if variables["tools"].is_array() {
        writer.declare_tools(TOOLS_NOTE, &variables["tools"]);
    }
    if thinks {
        writer.note_effort(thinking_effort(variables).unwrap_or("max".into()))?;
    }
    writer.history(list(&variables["messages"]))?;
    if let Some(choice) = variables.get("tool_choice").and_then(Value::as_str) {
        writer.note_tool_choice(choice);
    }
    if let Some(format) = variables.get("response_format") {
        writer.note_format(format);
    }
    if variables["add_generation_prompt"] != false {
        writer.open("message", &[("role", "assistant")]);
        writer.open(if thinks { "think" } else { "response" }, &[]);
    }
    Ok(writer.pieces)
}

struct Writer {
    pieces: Pieces,
    thinks: bool,
    images: ImagePlaceholder,
}

impl Writer {
    fn open(&mut self, tag: &str, attributes: &[(&str, &str)]) {
        self.pieces.push_markup("<|open|>");
        self.pieces.push_text(tag);
        for (key, value) in attributes {
            self.pieces.push_text(&format!(" {key}"));
            self.pieces.push_text("=\"");
            self.pieces.push_text(&escape(value));
            self.pieces.push_text("\"");
        }
        self.pieces.push_markup("<|sep|>");
    }

    fn close(&mut self, tag: &str) {
        self.pieces.push_markup("<|close|>");
        self.pieces.push_text(tag);
        self.pieces.push_markup("<|sep|>");
    }

    fn element(&mut self, tag: &str, attributes: &[(&str, &str)], text: &str) {
        self.open(tag, attributes);
        self.pieces.push_text(text);
        self.close(tag);
    }

    fn end_message(&mut self) {
        self.close("message");
        self.pieces.push_markup("<|end_of_msg|>");
    }

    fn note(&mut self, kind: &str, text: &str) {
        self.open("message", &[("role", "system"), ("type", kind)]);
        self.pieces.push_text(text);
        self.end_message();
    }

    fn declare_tools(&mut self, heading: &str, tools: &Value) {
        self.note("tool-declare", &[heading, &fenced_json(tools)].concat());
    }

    fn note_effort(&mut self, effort: Value) -> Result<(), Error> {
        if effort.is_null() {
            return Ok(());
        }
        let Some(effort) = effort.as_str().filter(|effort| EFFORTS.contains(effort)) else {
            return Err(rejected("`thinking_effort` must be low, high or max"));
        };
        self.note(
            "thinking-effort",
            &format!("{EFFORT_NOTE}Now the system is invoked with `thinking_effort={effort}`."),
        );
        Ok(())
    }

    fn note_tool_choice(&mut self, choice: &str) {
        let demand = match choice {
            "required" => "MUST call tools",
            "none" => "MUST NOT call any tools",
            _ => return,
        };
        self.note(
            "tool-choice",
            &format!("The system is invoked with `tool_choice={choice}`.\nYou {demand} in the next message."),
        );
    }

    fn note_format(&mut self, format: &Value) {
        let Some(kind @ ("json_object" | "json_schema")) = format["type"].as_str().or(format.as_str()) else {
            return;
        };
        let mut text = format!("The system is invoked with `response_format={kind}`.\n{JSON_NOTE}");
        if kind == "json_schema" {
            let wrapper = &format["json_schema"];
            text.push_str("\nThe JSON data must match the following schema:\n");
            text.push_str(&fenced_json(wrapper.get("schema").unwrap_or(wrapper)));
        }
        self.note("response-format", &text);
    }

    fn history(&mut self, messages: &[Value]) -> Result<(), Error> {
        let mut calls: &[Value] = &[];
        let mut answered = 0;
        for run in messages.chunk_by(|first, next| first["role"] == "tool" && next["role"] == "tool") {
            let message = &run[0];
            match message["role"].as_str() {
                Some("tool") => {
                    self.results(run, calls, answered)?;
                    answered += run.len();
                }
                Some("assistant") => {
                    calls = list(&message["tool_calls"]);
                    answered = 0;
                    self.open_message("assistant", message);
                    self.turn(message)?;
                    self.end_message();
                }
                Some("system") if !list(&message["tools"]).is_empty() => {
                    self.declare_tools(LATER_TOOLS_NOTE, &message["tools"]);
                    // Moonshot's encoder would drop this text, and its API refuses it.
                    if message["content"] != "" && !message["content"].is_null() {
                        self.plain_message("system", message)?;
                    }
                }
                Some("system" | "developer") => self.plain_message("system", message)?,
                Some("user") => self.plain_message("user", message)?,
                _ => return Err(rejected("a message's role must be system, user, assistant or tool")),
            }
        }
        Ok(())
    }

    fn open_message(&mut self, role: &str, message: &Value) {
        match nonempty_text(&message["name"]) {
            Some(name) => self.open("message", &[("role", role), ("name", name)]),
            None => self.open("message", &[("role", role)]),
        }
    }

    fn plain_message(&mut self, role: &str, message: &Value) -> Result<(), Error> {
        self.open_message(role, message);
        self.content(&message["content"])?;
        self.end_message();
        Ok(())
    }

    fn content(&mut self, content: &Value) -> Result<(), Error> {
        match content {
            Value::Null => Ok(()),
            Value::Array(parts) => parts.iter().try_for_each(|part| self.part(part)),
            part => self.part(part),
        }
    }

    fn part(&mut self, part: &Value) -> Result<(), Error> {
        if part["type"] == "image" || part["type"] == "image_url" {
            self.pieces.push_markup(match self.images {
                ImagePlaceholder::Makers => "<|kimi_image_placeholder|>",
                ImagePlaceholder::PadToken => "<|media_pad|>",
            });
            return Ok(());
        }
        let text = part.as_str().or(part["text"].as_str());
        self.pieces.push_text(text.ok_or_else(|| rejected("a message's content must be text or images"))?);
        Ok(())
    }

    fn turn(&mut self, message: &Value) -> Result<(), Error> {
        if self.thinks {
            let reasoning = nonempty_text(&message["reasoning_content"]).or(message["reasoning"].as_str());
            self.element("think", &[], reasoning.filter(|text| !is_blank(text)).unwrap_or_default());
        }
        self.open("response", &[]);
        self.content(&message["content"])?;
        self.close("response");

        let calls = list(&message["tool_calls"]);
        if calls.is_empty() {
            return Ok(());
        }
        self.open("tools", &[]);
        for (call, number) in calls.iter().zip(1_usize..) {
            let name = tool_name(call).ok_or_else(|| rejected("a call must name its tool"))?;
            self.open("call", &[("tool", name), ("index", &number.to_string())]);
            self.arguments(&function(call)["arguments"])?;
            self.close("call");
        }
        self.close("tools");
        Ok(())
    }

    fn arguments(&mut self, arguments: &Value) -> Result<(), Error> {
        match arguments {
            Value::Null => {}
            Value::String(text) => self.arguments_as_spelled(text),
            Value::Object(_) => self.arguments_as_spelled(&json_text(arguments)),
            _ => return Err(rejected("a call's arguments must be an object, or JSON text")),
        }
        Ok(())
    }

    /// A value that is no string keeps its spelling, such as `1e2`.
    fn arguments_as_spelled(&mut self, text: &str) {
        let mut reader = serde_json::Deserializer::from_str(text);
        let members = reader.deserialize_map(Members).and_then(|members| reader.end().map(|()| members));
        let Ok(members) = members else {
            if !is_blank(text) {
                self.element("json", &[("type", "object")], text);
            }
            return;
        };
        for (key, raw) in members {
            // A number can be too large to parse.
            let value = serde_json::from_str(raw.get()).unwrap_or(Value::from(0));
            let attributes = [("key", key.as_str()), ("type", type_of(&value))];
            self.element("argument", &attributes, value.as_str().unwrap_or(raw.get()));
        }
    }

    /// Results that follow one another, after `answered` others. If each has a call's id, they take the calls' order.
    fn results(&mut self, results: &[Value], calls: &[Value], answered: usize) -> Result<(), Error> {
        let mut places = HashMap::new();
        for (place, call) in calls.iter().enumerate().rev() {
            places.extend(call["id"].as_str().map(|id| (id, place)));
        }
        let place_of = |result: &Value| places.get(result["tool_call_id"].as_str()?).copied();
        let are_matched = results.iter().all(|result| place_of(result).is_some());
        let mut results = Vec::from_iter(results);
        if are_matched {
            results.sort_by_key(|result| place_of(result));
        }

        for (result, position) in results.into_iter().zip(answered..) {
            let name = match place_of(result).filter(|_| are_matched) {
                Some(place) => tool_name(&calls[place]),
                None => {
                    let given = result["tool"].as_str().or(result["name"].as_str());
                    given.or(calls.get(position).and_then(tool_name))
                }
            };
            let name =
                name.ok_or_else(|| rejected("a tool's result must follow its call, or have a `name`"))?;
            self.open("message", &[("role", "tool"), ("tool", name), ("index", &(position + 1).to_string())]);
            self.content(&result["content"])?;
            self.end_message();
        }
        Ok(())
    }
}

/// Reads an object's members in their order, with the text of each value.
struct Members;

impl<'de> Visitor<'de> for Members {
    type Value = Vec<(String, &'de RawValue)>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| object.next_entry().transpose()).collect()
    }
}

fn fenced_json(value: &Value) -> String {
    let mut sorted = value.clone();
    sorted.sort_all_objects();
    format!("```json\n{}\n```", crate::template::compact_json_text(&sorted))
}

fn function(call: &Value) -> &Value {
    call.get("function").unwrap_or(call)
}

fn tool_name(call: &Value) -> Option<&str> {
    function(call)["name"].as_str()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn nonempty_text(value: &Value) -> Option<&str> {
    value.as_str().filter(|text| !text.is_empty())
}

fn is_blank(text: &str) -> bool {
    text.chars().all(is_space)
}

fn rejected(reason: &str) -> Error {
    Error::Rejected(reason.into())
}
