//! Recognises where a record keeps its prompt, and what else in it the model must be shown.

mod choices;
mod columns;
mod companions;
mod record;
mod wrapper;

use std::{cell::RefCell, collections::BTreeMap};

use serde_json::Value;
use truetoken_codec::Role;

pub(super) use self::record::Record;
use self::{
    columns::{
        ALTERNATING_FIELDS, Column, DIALOGUE_FIELDS, HISTORY_FIELDS, PROMPT_FIELDS, REQUEST_FIELDS,
        SYSTEM_FIELDS, TOOL_FIELDS, VAGUE_FIELDS,
    },
    companions::Lead,
    record::{listed, plain_name},
};
use super::{
    Selection,
    dialogue::{self, Entry, ROLE_KEYS, Recording, Speakers},
    log,
    markup::{self, glaive, hermes, transcript},
    request, tools,
};

/// Why a record gives no conversation.
pub(super) enum Unreadable {
    /// Only this record is at fault.
    Row(String),
    /// Its fields can be read in two ways, and so can the other records'. The text names the flags that settle it.
    File(String),
}

impl<T: Into<String>> From<T> for Unreadable {
    fn from(reason: T) -> Self {
        Self::Row(reason.into())
    }
}

/// The known layouts, and what the user has said of fields. All names are plain.
pub(super) struct Layouts {
    chosen: Vec<String>,
    added: Vec<String>,
    ignored: Vec<String>,
    /// Each of those with the flag that gave it, until a record has it.
    unseen: RefCell<BTreeMap<String, &'static str>>,
}

impl Layouts {
    pub(super) fn new(selection: &Selection) -> Self {
        let mut unseen = BTreeMap::new();
        let mut plain_names = |names: &[String], flag| -> Vec<String> {
            let names: Vec<_> = names.iter().map(|name| plain_name(name)).collect();
            unseen.extend(names.iter().map(|name| (name.clone(), flag)));
            names
        };
        Self {
            chosen: plain_names(&selection.fields, "--field"),
            added: plain_names(&selection.added_fields, "--with-field"),
            ignored: plain_names(&selection.ignored_fields, "--ignore-field"),
            unseen: RefCell::new(unseen),
        }
    }

    /// Fails if the user named a field that no record had.
    pub(super) fn check_spelling(&self) -> Result<(), String> {
        match self.unseen.borrow().first_key_value() {
            Some((field, flag)) => {
                Err(format!("no record has the field `{field}`; check the spelling of {flag}"))
            }
            None => Ok(()),
        }
    }

    pub(super) fn may_hold_prompt(&self, field: &str) -> bool {
        let field = plain_name(field);
        Column::of(&field).may_hold_prompt() || leads_to(&field, &self.chosen)
    }

    /// Whether a column of this name is sent to the model when it is filled.
    pub(super) fn is_known(&self, field: &str) -> bool {
        let column = Column::of(&plain_name(field));
        self.may_hold_prompt(field) || !matches!(column, Column::Answer | Column::Label | Column::Unknown)
    }

    /// Whether a column's values can change what a record means. Answers and embeddings are most of a file's bytes.
    pub(super) fn reads(&self, field: &str, holds_text: bool) -> bool {
        let field = plain_name(field);
        let is_wanted = self.is_known(&field)
            || leads_to(&field, &self.added)
            || choices::may_be_column(&field)
            || log::is_link(&field);
        let may_matter = holds_text && Column::of(&field) != Column::Answer;
        !self.ignored.contains(&field) && (is_wanted || may_matter)
    }

    pub(super) fn no_prompt_among(&self, fields: impl Iterator<Item = impl AsRef<str>>) -> String {
        format!("no prompt was found among {}; name its field with --field", listed(fields))
    }

    /// The records inside `{"data": […]}` and its like, or else the record alone.
    pub(super) fn records_in(&self, record: Value, is_whole_file: bool) -> Vec<Record> {
        wrapper::unwrap(self, self.record(record), is_whole_file)
    }

    /// A record without the fields that are ignored.
    fn record(&self, value: Value) -> Record {
        let mut record = Record::new(value);
        self.unseen.borrow_mut().retain(|path, _| record.at(path).is_none());
        for name in &self.ignored {
            record.remove(name);
        }
        record
    }

    pub(super) fn read(&self, mut record: Record) -> Result<Recording, Unreadable> {
        let chosen = self.chosen.iter().find(|path| record.at(path).is_some_and(|value| !value.is_null()));
        let field = match chosen {
            Some(path) => path.as_str(),
            None => prompt_field(&record)?.ok_or_else(|| self.why_no_prompt(&record))?,
        };
        check_speakers(&record, field)?;
        let api = request::api_of(record.fields()).filter(|api| api.conversation_field() == field);
        let is_request = api.is_some() || (field == "messages" && record.text("model").is_some());

        let mut lead = Lead { field, is_chosen: chosen.is_some(), has_roles: true, is_one_text: false };
        let mut recording = if let Some(api) = api {
            request::read(api, record.take_all(api.fields()))?
        } else {
            let prompt = parse_cell(field, record.at(field).map(Value::take).unwrap_or_default())?;
            // A line of a batch file, or another record that holds a whole request.
            if prompt.is_object() && !dialogue::is_message(&prompt) {
                return self.read(self.record(prompt));
            }
            lead.has_roles = has_roles(field, &prompt);
            lead.is_one_text = prompt.is_string();
            read_conversation(&mut record, field, prompt)?
        };
        add_system(&mut recording, &record)?;
        companions::add(&mut recording, &mut record, &lead, &self.added)?;
        hermes::read_tags(&mut recording)?;
        recording.is_request = is_request;
        Ok(recording)
    }

    fn why_no_prompt(&self, record: &Record) -> String {
        match record.fields().keys().find(|name| self.may_hold_prompt(name)) {
            Some(name) if record.fields()[name].is_number() => format!("`{name}` is a number, and not text"),
            Some(name) if record.filled(name).is_none() => format!("`{name}` is empty"),
            _ => self.no_prompt_among(record.fields().keys()),
        }
    }
}

/// Whether one of these dotted paths begins at `field`.
fn leads_to(field: &str, paths: &[String]) -> bool {
    paths.iter().any(|path| path == field || path.split('.').next() == Some(field))
}

fn prompt_field(record: &Record) -> Result<Option<&'static str>, String> {
    let holds = |name: &&str, test: fn(&Value) -> bool| record.filled(name).is_some_and(test);
    let whole = DIALOGUE_FIELDS.into_iter().find(|name| holds(name, is_dialogue));
    if let Some(name) = whole.or_else(|| REQUEST_FIELDS.into_iter().find(|name| holds(name, is_request))) {
        return Ok(Some(name));
    }
    for group in [&PROMPT_FIELDS[..], &VAGUE_FIELDS] {
        let filled: Vec<_> = group.iter().copied().filter(|name| record.filled(name).is_some()).collect();
        if filled.iter().any(|name| record.filled(name) != record.filled(filled[0])) {
            return Err(format!(
                "any of {} could be the prompt; choose with --field, and add another with --with-field",
                listed(filled.iter())
            ));
        }
        // With an empty `instruction`, the `input` is half a prompt.
        let is_meant = |name: &&str| {
            record.fields().get(*name).is_some_and(|value| *name == "instruction" || !value.is_null())
        };
        if group.iter().any(is_meant) {
            return Ok(filled.first().copied());
        }
    }
    Ok(["data", "context"]
        .into_iter()
        .find(|name| record.filled(name).is_some_and(|list| is_bare_dialogue(name, list))))
}

/// Text must spell a dialogue, since a `conversation` may as well be an id.
fn is_dialogue(value: &Value) -> bool {
    let Some(text) = value.as_str() else { return true };
    glaive::is_chat(text) || text.trim_start().starts_with('[') || transcript::read(text, false).is_some()
}

/// A `body` may as well be an e-mail, and `params` only settings.
fn is_request(value: &Value) -> bool {
    match value {
        Value::String(text) => {
            text.starts_with('{') && markup::literal(text).is_some_and(|inner| is_request(&inner))
        }
        _ => ["messages", "input", "prompt", "body"].iter().any(|key| value.get(key).is_some()),
    }
}

/// UltraChat's `data` and HelpSteer's `context`, which count only where nothing else could be the prompt.
fn is_bare_dialogue(field: &str, list: &Value) -> bool {
    let is_written_list = list.as_str().is_some_and(|text| text.starts_with('['));
    dialogue::is_message(&list[0]) || (field == "data" && (list[0].is_string() || is_written_list))
}

/// In a file of single messages or of bare lists, an answer must not pass for a prompt.
fn check_speakers(record: &Record, field: &str) -> Result<(), &'static str> {
    if record.is_bare() && record.filled(field).is_some_and(|list| list[1].is_string()) {
        return Err(
            "a bare list of texts does not say who speaks; put the user's in `turns`, or the user's and the \
                    assistant's in `conversations`",
        );
    }
    let speaker = ROLE_KEYS.iter().find_map(|key| record.text(key));
    let is_others = match speaker.map(dialogue::role_named) {
        Some(Some(role)) => role != Role::User && dialogue::TEXT_KEYS.contains(&field),
        Some(None) => field == "content" && record.text("role").is_some(),
        None => false,
    };
    if is_others {
        return Err(
            "it is one message, and not a user's; put a conversation's messages in `messages`, or give \
                    them a `conversation_id`",
        );
    }
    Ok(())
}

/// A table's cell can hold a list or a request only as text.
fn parse_cell(field: &str, prompt: Value) -> Result<Value, String> {
    let Some(text) = prompt.as_str().map(str::trim) else { return Ok(prompt) };
    let is_list_field = DIALOGUE_FIELDS.contains(&field) || field == "data";
    if is_list_field && text.starts_with('[') && !text.starts_with("[INST]") {
        return markup::literal(text).ok_or_else(|| format!("`{field}` is not JSON"));
    }
    if looks_like_messages(text) {
        let list = markup::literal(text).ok_or_else(|| format!("the messages in `{field}` are not JSON"))?;
        return Ok(if dialogue::is_message(&list[0]) { list } else { prompt });
    }
    let request = Some(text).filter(|_| REQUEST_FIELDS.contains(&field)).and_then(markup::literal);
    Ok(request.filter(Value::is_object).unwrap_or(prompt))
}

/// Whether a text opens as `[{"role"` does, with any quotes and spacing, and ends as such a list would.
fn looks_like_messages(text: &str) -> bool {
    let first_key = text.strip_prefix('[').and_then(|rest| rest.trim_start().strip_prefix('{'));
    let first_key = first_key.and_then(|rest| rest.split(['"', '\'']).nth(1));
    matches!(first_key, Some("role" | "content" | "from" | "value")) && text.ends_with(']')
}

/// Whether a prompt is a recorded conversation, and not just what the user asks.
fn has_roles(field: &str, prompt: &Value) -> bool {
    let is_users_alone = prompt.is_string() || prompt[0].is_string();
    ALTERNATING_FIELDS.contains(&field) || !is_users_alone
}

/// Reads the conversation that `prompt` ends, with its tools.
fn read_conversation(record: &mut Record, field: &str, prompt: Value) -> Result<Recording, String> {
    let tool_field = TOOL_FIELDS.into_iter().find(|name| record.filled(name).is_some());
    let declared =
        tool_field.and_then(|name| record.remove(name)).or_else(|| tools_in_system_message(&prompt));
    let mut recording =
        Recording { tools: tools::read(declared.unwrap_or_default())?, ..Recording::default() };

    if let Some(chat) = prompt.as_str().filter(|chat| field == "chat" && glaive::is_chat(chat)) {
        let system = glaive::read_system(record.text("system").unwrap_or_default());
        record.remove("system");
        recording.tools.extend(tools::read(system.schemas.into())?);
        recording.entries.extend(system.instructions.map(|text| Entry::new(Role::System, text)));
        recording.entries.extend(glaive::read_chat(chat)?);
        return Ok(recording);
    }
    if prompt.is_string() {
        recording.entries = take_history(record)?;
    }
    let speakers = if ALTERNATING_FIELDS.contains(&field) { Speakers::Alternate } else { Speakers::User };
    let entries =
        match prompt.as_str().and_then(|text| transcript::read(text, PROMPT_FIELDS.contains(&field))) {
            Some(entries) => entries,
            None => dialogue::read(prompt, speakers).map_err(|reason| format!("in `{field}`, {reason}"))?,
        };
    recording.entries.extend(entries);
    Ok(recording)
}

/// As in OLMo's data.
fn tools_in_system_message(dialogue: &Value) -> Option<Value> {
    let declared = TOOL_FIELDS.iter().map(|name| &dialogue[0][name]);
    declared.into_iter().find(|tools| !tools.is_null() && *tools != "").cloned()
}

/// The rounds before the prompt, as pairs or as messages.
fn take_history(record: &mut Record) -> Result<Vec<Entry>, String> {
    for field in HISTORY_FIELDS {
        let history = match record.filled(field) {
            Some(Value::String(text)) => markup::literal(text),
            other => other.cloned(),
        };
        if let Some(rounds) = history.filter(Value::is_array) {
            record.remove(field);
            return dialogue::read(rounds, Speakers::Alternate)
                .map_err(|reason| format!("in `{field}`, {reason}"));
        }
    }
    Ok(Vec::new())
}

/// Puts a record's system text first, unless its system message has it already.
fn add_system(recording: &mut Recording, record: &Record) -> Result<(), String> {
    let Some(system) = SYSTEM_FIELDS.iter().find_map(|name| record.filled(name)) else { return Ok(()) };
    // Gemini keeps its blocks in `parts`.
    let system = match system.get("parts").or(system.get("content")).unwrap_or(system).clone() {
        Value::Array(blocks) => {
            blocks.into_iter().map(dialogue::text).collect::<Result<Vec<_>, _>>()?.join("\n\n")
        }
        single => dialogue::text(single)?,
    };
    match recording.entries.first_mut().filter(|first| first.role == Role::System) {
        Some(first) if first.text.contains(system.trim()) => {}
        Some(first) => first.text = format!("{system}\n\n{}", first.text),
        None => recording.entries.insert(0, Entry::new(Role::System, system)),
    }
    Ok(())
}
