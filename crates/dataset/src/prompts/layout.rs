//! Recognises where a record keeps its prompt.

use serde_json::{Map, Value};
use truetoken_codec::Role;

use super::{dialogue, glaive, script::Script, tools};

/// Fields that hold a whole conversation. They outrank the rest, which then only repeat its first message.
const DIALOGUE_FIELDS: [&str; 7] =
    ["messages", "conversations", "conversation", "turns", "chat", "dialog", "body"];
/// Fields that hold a prompt. Two of them in one record make it ambiguous.
const PROMPT_FIELDS: [&str; 5] = ["prompt", "instruction", "question", "problem", "query"];
/// Fields that hold the prompt only if nothing else does.
const VAGUE_FIELDS: [&str; 7] = ["input", "inputs", "text", "content", "message", "prompts", "questions"];
/// Fields that add to an `instruction`.
const INPUT_FIELDS: [&str; 3] = ["input", "context", "instances"];
const SYSTEM_FIELDS: [&str; 2] = ["system", "system_prompt"];
const TOOL_FIELDS: [&str; 3] = ["tools", "functions", "function"];
/// Fields under which one JSON object holds all of a file's records.
const WRAPPER_FIELDS: [&str; 7] = ["data", "rows", "records", "items", "examples", "prompts", "questions"];

/// The known layouts, and the fields that the user chose over them.
#[derive(Clone)]
pub(super) struct Layouts {
    chosen: Vec<String>,
}

pub(super) struct Reading {
    pub(super) script: Script,
    /// Which of the chosen fields it came from, if any.
    pub(super) chosen_field: Option<usize>,
}

impl Layouts {
    pub(super) fn new(chosen: &[String]) -> Self {
        Self { chosen: chosen.iter().map(|name| plain_name(name)).collect() }
    }

    pub(super) fn may_hold_prompt(&self, field: &str) -> bool {
        let field = plain_name(field);
        let mut known = DIALOGUE_FIELDS.iter().chain(&PROMPT_FIELDS).chain(&VAGUE_FIELDS);
        known.any(|name| *name == field)
            || self.chosen.iter().any(|path| path.split('.').next() == Some(&field) || *path == field)
    }

    /// Whether a field can change what a record means.
    pub(super) fn reads(&self, field: &str) -> bool {
        let mut extras = INPUT_FIELDS.iter().chain(&SYSTEM_FIELDS).chain(&TOOL_FIELDS).chain(&["history"]);
        self.may_hold_prompt(field) || extras.any(|name| *name == plain_name(field))
    }

    pub(super) fn no_prompt_among(&self, fields: impl Iterator<Item = impl AsRef<str>>) -> String {
        format!("no prompt was found among {}; name its field with --field", listed(fields))
    }

    /// The records inside `{"data": […]}` and its like, or else the record alone.
    pub(super) fn records_in(&self, mut record: Value) -> Vec<Value> {
        let Value::Object(fields) = &mut record else { return vec![record] };
        let has_own_prompt = fields.keys().any(|name| self.may_hold_prompt(name) && !is_wrapper(name));
        if !has_own_prompt
            && let Some((_, Value::Array(records))) = fields.iter_mut().find(|(name, _)| is_wrapper(name))
            && !records.first().is_some_and(dialogue::is_message)
        {
            return std::mem::take(records);
        }
        vec![record]
    }

    pub(super) fn read(&self, record: Value) -> Result<Reading, String> {
        let Value::Object(record) = record else {
            let script = Script::new(dialogue::read(record)?, Vec::new())?;
            return Ok(Reading { script, chosen_field: None });
        };
        let mut record = Record(record.into_iter().map(|(name, value)| (plain_name(&name), value)).collect());
        let chosen_field = self.chosen.iter().position(|path| record.at(path).is_some());
        let field = match chosen_field {
            Some(index) => self.chosen[index].as_str(),
            None => record.prompt_field()?.ok_or_else(|| self.why_no_prompt(&record))?,
        };
        let prompt = record.at(field).map(Value::take).unwrap_or_default();

        // In a file of single messages, an answer must not pass for a prompt.
        if field == "content" && record.text("role").is_some_and(|role| !role.eq_ignore_ascii_case("user")) {
            return Err(
                "it is one message, and not a user's; put a conversation's messages in `messages`".into()
            );
        }
        // A line of an OpenAI batch file, or another record that holds a whole request.
        let is_request = prompt.is_object() && !dialogue::is_message(&prompt);
        let script =
            if is_request { Self::new(&[]).read(prompt)?.script } else { record.script(field, prompt)? };
        Ok(Reading { script, chosen_field })
    }

    fn why_no_prompt(&self, record: &Record) -> String {
        match record.0.keys().find(|name| self.may_hold_prompt(name)) {
            Some(name) => format!("`{name}` is empty"),
            None => self.no_prompt_among(record.0.keys()),
        }
    }
}

/// A record whose fields have their plain names.
struct Record(Map<String, Value>);

impl Record {
    /// The field of this name, or else the one that it leads to as a dotted path.
    fn at(&mut self, path: &str) -> Option<&mut Value> {
        if self.0.contains_key(path) {
            return self.0.get_mut(path);
        }
        let mut steps = path.split('.');
        let first = self.0.get_mut(steps.next()?)?;
        steps.try_fold(first, child)
    }

    fn filled(&self, name: &str) -> Option<&Value> {
        self.0.get(name).filter(|value| match value {
            Value::String(text) => !text.trim().is_empty(),
            Value::Array(items) => !items.is_empty(),
            value => value.is_object(),
        })
    }

    fn text(&self, name: &str) -> Option<&str> {
        self.filled(name)?.as_str()
    }

    fn prompt_field(&self) -> Result<Option<&'static str>, String> {
        if let Some(name) =
            DIALOGUE_FIELDS.into_iter().find(|name| self.filled(name).is_some_and(is_dialogue))
        {
            return Ok(Some(name));
        }
        for group in [&PROMPT_FIELDS[..], &VAGUE_FIELDS] {
            let filled: Vec<_> = group.iter().copied().filter(|name| self.filled(name).is_some()).collect();
            let disagree = filled.iter().any(|&name| self.0[name] != self.0[filled[0]]);
            if disagree {
                return Err(format!(
                    "any of {} could be the prompt; choose with --field",
                    listed(filled.iter())
                ));
            }
            // With an empty `instruction`, the `input` is half a prompt.
            if group.iter().any(|name| self.0.contains_key(*name)) {
                return Ok(filled.first().copied());
            }
        }
        Ok(None)
    }

    fn script(mut self, field: &str, prompt: Value) -> Result<Script, String> {
        let mut system = SYSTEM_FIELDS.iter().find_map(|name| self.text(name)).map(str::to_owned);
        let tool_field = TOOL_FIELDS.into_iter().find(|name| self.filled(name).is_some());
        let declared = tool_field.and_then(|name| self.0.shift_remove(name));
        let mut tools = tools::read(declared.unwrap_or_default())?;
        let mut entries = match prompt {
            Value::String(chat) if field == "chat" && glaive::is_chat(&chat) => {
                let glaive::System { instructions, schemas } =
                    glaive::read_system(&system.unwrap_or_default());
                system = instructions;
                tools.extend(tools::read(schemas.into())?);
                glaive::read_chat(&chat)?
            }
            // A table's cell can hold a list only as JSON text.
            Value::String(list) if DIALOGUE_FIELDS.contains(&field) && list.trim_start().starts_with('[') => {
                let list =
                    serde_json::from_str(&list).map_err(|error| format!("`{field}` is not JSON: {error}"))?;
                dialogue::read(list)?
            }
            Value::String(instruction) if field == "instruction" => {
                dialogue::read(self.alpaca_turns(instruction))?
            }
            prompt => dialogue::read(prompt).map_err(|reason| format!("in `{field}`, {reason}"))?,
        };
        let has_system_message = entries.first().is_some_and(|entry| entry.role == Role::System);
        if let Some(system) = system
            && !has_system_message
        {
            entries.insert(0, dialogue::Entry::new(Role::System, system));
        }
        Script::new(entries, tools)
    }

    /// The user's turns: those of a `history` of pairs, then the instruction with its input.
    fn alpaca_turns(&self, instruction: String) -> Value {
        let instance = self.filled("instances").and_then(|instances| instances[0]["input"].as_str());
        let input = INPUT_FIELDS.iter().find_map(|name| self.text(name)).or(instance);
        let last = match input.filter(|input| !input.trim().is_empty()) {
            Some(input) => format!("{instruction}\n\n{input}"),
            None => instruction,
        };
        let history = self.filled("history").and_then(Value::as_array).into_iter().flatten();
        history.map(|pair| pair[0].clone()).chain([last.into()]).collect()
    }
}

/// One step along a dotted path: an index into a list, or a field's plain name.
fn child<'a>(value: &'a mut Value, step: &str) -> Option<&'a mut Value> {
    match value {
        Value::Array(items) => items.get_mut(step.parse::<usize>().ok()?),
        Value::Object(fields) => {
            fields.iter_mut().find(|(name, _)| plain_name(name) == step).map(|(_, field)| field)
        }
        _ => None,
    }
}

/// Text must spell a dialogue, since a `conversation` or `body` may as well be an id or an e-mail.
fn is_dialogue(value: &Value) -> bool {
    match value.as_str() {
        Some(text) => glaive::is_chat(text) || text.trim_start().starts_with('['),
        None => true,
    }
}

fn is_wrapper(field: &str) -> bool {
    WRAPPER_FIELDS.contains(&plain_name(field).as_str())
}

/// `System Prompt` as `system_prompt`.
fn plain_name(name: &str) -> String {
    name.trim().to_lowercase().replace([' ', '-'], "_")
}

fn listed(names: impl Iterator<Item = impl AsRef<str>>) -> String {
    let quoted: Vec<_> = names.take(12).map(|name| format!("`{:.40}`", name.as_ref())).collect();
    if quoted.is_empty() { "its fields".into() } else { quoted.join(", ") }
}
