//! A scripted Kimi that does as it is told, for tests that need many sound turns to plant one fault among.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::{Field, Reply, Request};

/// A turn before any server has parsed it. Change its fields to plant a fault.
#[derive(Clone, Debug, Default)]
pub struct Turn {
    /// Absent with thinking off.
    pub reasoning: Option<String>,
    /// The answer.
    pub content: String,
    /// Each call's tool, and its arguments' text.
    pub calls: Vec<(String, String)>,
}

impl Turn {
    /// The right turn for a chat request in the stand-in model's words. In token mode, it is always a `glob`.
    pub fn for_request(request: &Request) -> Self {
        let mut turn = Self { reasoning: request.thinks().then(|| "I see.".into()), ..Self::default() };
        let messages = request.messages();
        let asked = messages.iter().rposition(|message| message["role"] == "user");
        let question = asked.and_then(|place| messages[place]["content"].as_str()).unwrap_or("What files");
        if let Some(answer) = answer_without_tools(request, question) {
            return Self { content: answer, ..turn };
        }
        let results: Vec<_> =
            messages.iter().skip(asked.unwrap_or(0)).filter(|message| message["role"] == "tool").collect();
        let Some(step) = question.split(". Then ").nth(results.len()) else {
            turn.content = format!("The result is: {}", results[results.len() - 1]["content"]);
            return turn;
        };
        let quotes: Vec<_> = step.split('"').skip(1).step_by(2).collect();
        for (name, arguments) in calls_for(step, &quotes, &request.body["tool_choice"]) {
            turn.calls.push((name.into(), arguments.to_string()));
        }
        turn.content = match quotes[..] {
            _ if !turn.calls.is_empty() => String::new(),
            _ if step.starts_with("Count") => (1..=20).map(|number| format!("{number},")).collect(),
            [words] => words.into(),
            _ => "I cannot.".into(),
        };
        turn
    }

    /// The turn in Kimi's markup.
    pub fn text(&self) -> String {
        let mut text =
            self.reasoning.as_ref().map(|reasoning| format!("{reasoning}</think>")).unwrap_or_default();
        text += &self.content;
        if self.calls.is_empty() {
            return text;
        }
        text += "<|tool_calls_section_begin|>";
        for (index, (name, arguments)) in self.calls.iter().enumerate() {
            text += &format!("<|tool_call_begin|>functions.{name}:{index}");
            text += &format!("<|tool_call_argument_begin|>{arguments}<|tool_call_end|>");
        }
        text + "<|tool_calls_section_end|>"
    }

    /// The model writes it, within the request's limit, and the server parses it.
    pub fn written(&self) -> Reply {
        Reply::writes(self.text()).in_chunks_of(usize::MAX)
    }

    /// The server delivers exactly its fields.
    pub fn delivered(self) -> Reply {
        let calls = self.calls.into_iter().map(|(name, arguments)| Field::Call { name, arguments });
        let text = [Field::Reasoning(self.reasoning.unwrap_or_default()), Field::Content(self.content)];
        Reply::fields(text.into_iter().chain(calls)).in_chunks_of(usize::MAX)
    }
}

/// The answer to a question about an image or about facts in the prompt, or in a format.
fn answer_without_tools(request: &Request, question: &str) -> Option<String> {
    if request.body["response_format"].is_object() {
        return Some(json!({"city": "Paris", "is_capital": true}).to_string());
    }
    if let Some(url) = request.messages().last()?["content"][0]["image_url"]["url"].as_str() {
        return colours_in(url);
    }
    let codes: Vec<_> =
        question.split(" door is ").skip(1).filter_map(|rest| rest.split('.').next()).collect();
    (!codes.is_empty()).then(|| format!("The codes are {}.", codes.join(", ")))
}

/// Names the two colours in the palette of a PNG.
fn colours_in(data_url: &str) -> Option<String> {
    let png = BASE64_STANDARD.decode(data_url.strip_prefix("data:image/png;base64,")?).ok()?;
    let start = png.windows(4).position(|name| name == b"PLTE")? + 4;
    let names = png.get(start..start + 6)?.chunks(3).map(|colour| match colour {
        [0, 0, 0] => "Black",
        [_, 0, 0] => "Red",
        [0, _, 0] => "Green",
        [0, 0, _] => "Blue",
        _ => "Yellow",
    });
    Some(names.collect::<Vec<_>>().join(" over ") + ".")
}

/// The tools and arguments that one step of a question asks for, by its first word and what it quotes.
fn calls_for(step: &str, quotes: &[&str], tool_choice: &Value) -> Vec<(&'static str, Value)> {
    if tool_choice == "none" {
        return Vec::new();
    }
    let is_forced = tool_choice == "required" || tool_choice.is_object();
    match step.split(' ').next().unwrap_or_default() {
        "Search" => vec![("web-search", json!({"query": quotes[0]}))],
        "Say" if is_forced => vec![("get_weather", json!({"city": quotes[0]}))],
        "What" | "List" => vec![("glob", json!({"pattern": "*"}))],
        "Read" | "read" if quotes.is_empty() => vec![("read_file", json!({"path": step.rsplit(' ').next()}))],
        "Read" => quotes.iter().map(|path| ("read_file", json!({"path": path}))).collect(),
        "Write" => vec![("write_file", json!({"path": "notes.txt", "content": quotes[0]}))],
        "Add" => vec![("add", json!({"a": 12, "b": 30}))],
        _ => Vec::new(),
    }
}
