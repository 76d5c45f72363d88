//! Reads the tags in which Hermes and Qwen write tools, calls and results, so that the model sees its own markup.

use serde_json::{Deserializer, Value};
use truetoken_codec::Role;

use super::literal;
use crate::prompts::{
    dialogue::{self, Entry, Recording},
    tools,
};

const TAGS: [&str; 3] = ["tools", "tool_call", "tool_response"];
/// Stands in a system message for a pair of tags and what was between them.
const PLACEHOLDER: &str = "<tools/>";
/// Words of the sentences that teach the tags, from Hermes' datasets and Qwen's chat template.
const TEACHING: [&str; 8] = [
    "function calling",
    "function-calling",
    "function signature",
    "call one or more",
    "plug into function",
    "the available tools:",
    "pydantic model",
    "# tools",
];

/// Turns any tags in `recording` into tools, calls and results.
pub(in crate::prompts) fn read_tags(recording: &mut Recording) -> Result<(), String> {
    for entry in recording.entries.iter_mut().filter(|entry| entry.role == Role::System) {
        read_system(entry, &mut recording.tools)?;
    }
    recording.entries.retain(|entry| entry.role != Role::System || !entry.text.is_empty());
    // Without tools or results, the tags are only being talked about.
    if recording.tools.is_empty() && !recording.entries.iter().any(is_results) {
        return Ok(());
    }
    for mut entry in std::mem::take(&mut recording.entries) {
        if is_results(&entry) {
            let results = Tagged::split(&entry.text, "tool_response").inside;
            recording.entries.extend(results.into_iter().map(|result| read_result(result, &entry)));
            continue;
        }
        if entry.is_assistant() {
            read_calls(&mut entry)?;
        }
        recording.entries.push(entry);
    }
    Ok(())
}

/// A text, split at the pairs of one tag.
struct Tagged<'a> {
    /// The pieces before, between and after the pairs.
    outside: Vec<&'a str>,
    inside: Vec<&'a str>,
}

impl<'a> Tagged<'a> {
    fn split(text: &'a str, tag: &str) -> Self {
        let opening = format!("<{tag}>");
        let closing = format!("</{tag}>");
        let mut tagged = Self { outside: Vec::new(), inside: Vec::new() };
        for piece in text.split_inclusive(&closing) {
            match piece.strip_suffix(&closing).and_then(|piece| piece.rsplit_once(&opening)) {
                Some((before, inside)) => {
                    tagged.outside.push(before);
                    // Some of Hermes' records have a backslash and an `n` where a line should end.
                    tagged.inside.push(inside.trim().trim_start_matches("\\n").trim_end_matches("\\n"));
                }
                None => tagged.outside.push(piece),
            }
        }
        if tagged.outside.len() == tagged.inside.len() {
            tagged.outside.push("");
        }
        tagged
    }
}

fn read_system(system: &mut Entry, declared: &mut Vec<Value>) -> Result<(), String> {
    if !system.text.contains("<tool") {
        return Ok(());
    }
    let lists = Tagged::split(&system.text, "tools").inside;
    let listed = lists.iter().find_map(|list| read_tools(list));
    let teaches_calls = system.text.contains("<tool_call>");
    // A system message may as well have a section of prose in `<tools>`.
    if listed.is_none() && !teaches_calls {
        return Ok(());
    }
    if declared.is_empty() {
        match listed {
            Some(tools) => *declared = tools,
            None if lists.is_empty() => return Ok(()),
            None => return Err("the tools in its `<tools>` tags are not JSON".into()),
        }
    }
    system.text = without_teaching(&system.text);
    Ok(())
}

/// Reads a list of tools, or one tool after another.
fn read_tools(list: &str) -> Option<Vec<Value>> {
    if !list.starts_with(['[', '{']) {
        return None;
    }
    let in_sequence = || Deserializer::from_str(list).into_iter::<Value>().collect::<Result<Value, _>>().ok();
    let line_by_line = || list.lines().map(literal).collect();
    tools::read(literal(list).or_else(in_sequence).or_else(line_by_line)?).ok()
}

/// What a system message says beside teaching the tags, which the model's template does in its own way.
fn without_teaching(system: &str) -> String {
    let mut system = system.to_owned();
    for tag in TAGS {
        system = Tagged::split(&system, tag).outside.join(PLACEHOLDER);
    }
    let mut kept = String::new();
    let mut lines = system.lines().peekable();
    while let Some(line) = lines.next() {
        let introduces_tags =
            line.trim_end().ends_with(':') && lines.peek().is_some_and(|next| has_tag(next));
        let is_about_tags = introduces_tags || has_tag(line);
        let sentences = line.split_inclusive(". ").filter(|sentence| !teaches(sentence, is_about_tags));
        let rest: String = sentences.collect();
        if !rest.is_empty() || (line.is_empty() && !kept.ends_with("\n\n")) {
            kept += rest.trim_end();
            kept.push('\n');
        }
    }
    kept.trim().into()
}

fn teaches(sentence: &str, is_in_line_about_tags: bool) -> bool {
    let sentence = sentence.to_lowercase();
    let is_about_calls = ["function", "tools", "json"].iter().any(|word| sentence.contains(word));
    let introduces = sentence.trim_end().ends_with(':');
    has_tag(&sentence)
        || TEACHING.iter().any(|words| sentence.contains(words))
        || (is_in_line_about_tags && (is_about_calls || introduces))
}

fn has_tag(text: &str) -> bool {
    text.contains("<tool") || text.contains("</tool")
}

fn read_calls(turn: &mut Entry) -> Result<(), String> {
    // A tag in the reasoning was only thought about.
    let answer_start = turn.text.rfind("</think>").unwrap_or(0);
    let (reasoning, answer) = turn.text.split_at(answer_start);
    let Tagged { outside, inside } = Tagged::split(answer, "tool_call");
    if inside.is_empty() {
        return Ok(());
    }
    for call in inside {
        turn.calls.extend(dialogue::calls(call.into())?);
    }
    turn.text = format!("{reasoning}{}", outside.concat()).trim().into();
    Ok(())
}

/// Qwen gives results to the model in the user's role.
fn is_results(entry: &Entry) -> bool {
    let text = entry.text.trim();
    matches!(entry.role, Role::Tool | Role::User)
        && text.starts_with("<tool_response>")
        && text.ends_with("</tool_response>")
}

/// Hermes wraps a result as `{"name": …, "content": …}`.
fn read_result(result: &str, message: &Entry) -> Entry {
    let wrapper = literal(result).filter(|wrapper| wrapper["name"].is_string());
    let text = match wrapper.as_ref().and_then(|wrapper| wrapper.get("content")) {
        Some(Value::String(text)) => text.clone(),
        Some(content) => content.to_string(),
        None => result.into(),
    };
    Entry { call_id: message.call_id.clone(), ..Entry::new(Role::Tool, text) }
}
