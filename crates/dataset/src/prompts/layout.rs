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

/// A record's script, and which of the chosen fields it came from.
pub(super) type Reading = (Script, Option<usize>);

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
    pub(super) fn unwrap(&self, mut record: Value) -> Vec<Value> {
        let Value::Object(fields) = &mut record else { return vec![record] };
        let is_wrapper = |name: &str| WRAPPER_FIELDS.contains(&&*plain_name(name));
        if fields.keys().all(|name| is_wrapper(name) || !self.may_hold_prompt(name))
            && let Some((_, Value::Array(records))) = fields.iter_mut().find(|(name, _)| is_wrapper(name))
            && !records.first().is_some_and(dialogue::is_message)
        {
            return std::mem::take(records);
        }
        vec![record]
    }

    pub(super) fn read(&self, record: Value) -> Result<Reading, String> {
        let Value::Object(record) = record else {
            return Ok((Script::new(dialogue::read(record)?, Vec::new())?, None));
        };
        let mut record = Record(record.into_iter().map(|(name, value)| (plain_name(&name), value)).collect());
        let chosen = self.chosen.iter().position(|path| record.at(path).is_some());
        let field = match chosen {
            Some(index) => self.chosen[index].clone(),
            None => record.prompt_field()?.ok_or_else(|| self.why_no_prompt(&record))?.into(),
        };
        let prompt = record.at(&field).map(Value::take).unwrap_or_default();
        match prompt {
            // In a file of single messages, an answer must not pass for a prompt.
            _ if field == "content"
                && record.text("role").is_some_and(|role| !role.eq_ignore_ascii_case("user")) =>
            {
                Err("it is one message, and not a user's; put a conversation's messages in `messages`".into())
            }
            // A line of an OpenAI batch file, or another record that holds a whole request.
            Value::Object(_) if !dialogue::is_message(&prompt) => {
                Ok((Self::new(&[]).read(prompt)?.0, chosen))
            }
            prompt => Ok((record.script(&field, prompt)?, chosen)),
        }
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
        steps.try_fold(first, |value, step| match value {
            Value::Array(items) => items.get_mut(step.parse::<usize>().ok()?),
            value => value
                .as_object_mut()?
                .iter_mut()
                .find(|(name, _)| plain_name(name) == step)
                .map(|(_, value)| value),
        })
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
        // A `conversation` or `body` may as well be an id or an e-mail.
        let is_dialogue = |name: &&str| {
            let spells_one = |text: &str| glaive::is_chat(text) || text.trim_start().starts_with('[');
            self.filled(name).is_some_and(|value| value.as_str().is_none_or(spells_one))
        };
        if let Some(name) = DIALOGUE_FIELDS.into_iter().find(is_dialogue) {
            return Ok(Some(name));
        }
        for group in [&PROMPT_FIELDS[..], &VAGUE_FIELDS] {
            let filled: Vec<_> = group.iter().copied().filter(|name| self.filled(name).is_some()).collect();
            if filled.windows(2).any(|pair| self.0[pair[0]] != self.0[pair[1]]) {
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
        let declared = TOOL_FIELDS.iter().find(|name| self.filled(name).is_some());
        let mut tools =
            declared.and_then(|name| self.0.shift_remove(*name)).map_or(Ok(Vec::new()), tools::read)?;
        let mut entries = match prompt {
            Value::String(chat) if field == "chat" && glaive::is_chat(&chat) => {
                let (instructions, schemas) = glaive::read_system(&system.unwrap_or_default());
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
        if let Some(system) =
            system.filter(|_| entries.first().is_none_or(|entry| entry.role != Role::System))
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

/// `System Prompt` as `system_prompt`.
fn plain_name(name: &str) -> String {
    name.trim().to_lowercase().replace([' ', '-'], "_")
}

fn listed(names: impl Iterator<Item = impl AsRef<str>>) -> String {
    let quoted: Vec<_> = names.take(12).map(|name| format!("`{:.40}`", name.as_ref())).collect();
    if quoted.is_empty() { "its fields".into() } else { quoted.join(", ") }
}
