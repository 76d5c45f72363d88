//! Adds to a prompt the fields that belong to it, such as its passage and its choices, and refuses those that might.

use serde_json::Value;
use truetoken_codec::Role;

use super::{
    Unreadable, choices,
    columns::{Column, PROMPT_FIELDS},
    record::{Record, is_filled, scalar_text},
};
use crate::prompts::{container::is_binary, dialogue::Recording, markup};

/// The keys under which a structured passage has its text: HotpotQA's, PubMedQA's, MS MARCO's and MuSiQue's.
const PASSAGE_KEYS: [&str; 8] =
    ["text", "content", "sentences", "contexts", "passage_text", "paragraph_text", "passage", "context"];
/// Fields that name an attachment if their value has one of these endings, as in `datasets`' image folders.
const FILE_FIELDS: [&str; 6] = ["file", "file_name", "filename", "file_path", "path", "url"];
const MEDIA_ENDINGS: [&str; 9] = [".png", ".jpg", ".jpeg", ".webp", ".gif", ".wav", ".mp3", ".flac", ".mp4"];
/// The fewest words of a text that is more than a label, of a sentence, and of prose that has no punctuation.
const PHRASE_WORDS: usize = 3;
const SENTENCE_WORDS: usize = 5;
const UNPUNCTUATED_WORDS: usize = 12;
/// In scripts without spaces.
const LETTERS_PER_WORD: usize = 3;

/// The field that the prompt came from.
pub(super) struct Lead<'a> {
    pub(super) field: &'a str,
    /// Whether the user named it, which settles the doubts about the others.
    pub(super) is_chosen: bool,
    /// Whether it is a recorded conversation, which should hold all that the model was told.
    pub(super) has_roles: bool,
    pub(super) is_one_text: bool,
}

/// What becomes of one field.
enum Use {
    Before(String),
    After(String),
    Choices(String),
    /// Only the user can say whether it belongs to the prompt.
    Doubtful,
    /// It is probably an answer, and the user is told that it was not sent.
    Noted,
    None,
}

/// What is known of a record when one of its fields is judged.
struct Evidence<'a> {
    lead: &'a Lead<'a>,
    /// All that the recording's messages say.
    said: String,
    /// Whether another field has the answer, or its choices.
    has_answer: bool,
}

pub(super) fn add(
    recording: &mut Recording,
    record: &mut Record,
    lead: &Lead,
    added: &[String],
) -> Result<(), Unreadable> {
    let mut before = take_added(record, added);
    let mut after = Vec::new();
    let mut listed_choices = None;
    for (name, field_use) in judge_fields(recording, record, lead)? {
        match field_use {
            Use::Before(text) if !lead.has_roles => before.push(text),
            Use::After(text) if !lead.has_roles => after.push(text),
            Use::Choices(list) if !lead.has_roles => listed_choices = listed_choices.or(Some(list)),
            Use::None => {}
            Use::Noted => recording.notes.push(not_sent(name)),
            _ if lead.is_chosen => recording.notes.push(not_sent(name)),
            _ => {
                return Err(Unreadable::File(format!(
                    "`{name:.40}` may belong to the prompt in `{}`; send it with --with-field {name:.40}, or leave \
                     it out with --ignore-field {name:.40}",
                    lead.field
                )));
            }
        }
    }
    after.extend(listed_choices);

    // A prompt that is one text comes after its history. A list of turns opens with the one that the fields are for.
    let mut asked = recording.entries.iter_mut().filter(|entry| entry.role == Role::User);
    if let Some(prompt) = if lead.is_one_text { asked.next_back() } else { asked.next() }
        && !prompt.text.trim().is_empty()
    {
        before.push(std::mem::take(&mut prompt.text));
        before.append(&mut after);
        prompt.text = before.join("\n\n");
    }
    Ok(())
}

fn not_sent(name: &str) -> String {
    format!("`{name:.40}` is not sent; if it belongs to the prompt, give --with-field {name:.40}")
}

/// The texts of the fields that the user added, in the order of the flags.
fn take_added(record: &mut Record, added: &[String]) -> Vec<String> {
    let mut texts = Vec::new();
    for path in added {
        let Some(value) = record.at(path).map(Value::take).filter(has_content) else { continue };
        let listed = choices::read(&value)
            .filter(|_| Column::of(path) == Column::Choices)
            .map(|all| choices::list(&all));
        texts.push(listed.or_else(|| passage(&value)).unwrap_or_else(|| value.to_string()));
    }
    texts
}

fn judge_fields<'a>(
    recording: &Recording,
    record: &'a Record,
    lead: &Lead,
) -> Result<Vec<(&'a str, Use)>, String> {
    let fields = record.fields();
    if !fields.values().any(has_content) {
        return Ok(Vec::new());
    }
    let columns: Vec<_> = fields.keys().map(|name| Column::of(name)).collect();
    let choice_columns = choices::columns(fields);
    let evidence = Evidence {
        lead,
        said: recording.entries.iter().flat_map(|entry| ["\n", &entry.text]).collect(),
        has_answer: !choice_columns.is_empty()
            || columns.iter().any(|column| matches!(column, Column::Answer | Column::Choices)),
    };
    let mut uses = Vec::new();
    if let Some(first) = choice_columns.first() {
        uses.push((*first, evidence.judge_choices(&choices::from_columns(fields, &choice_columns))));
    }
    let mut precedes_prompt = true;
    for ((name, value), column) in fields.iter().zip(columns) {
        precedes_prompt &= name != lead.field;
        if !has_content(value) || choice_columns.contains(&name.as_str()) {
            continue;
        }
        if is_attachment(name, value, column) {
            return Err(format!(
                "`{name:.40}` holds an image or other attachment, whose ids only a server knows; to send the text \
                 alone, give --ignore-field {name:.40}"
            ));
        }
        uses.push((name, evidence.judge(name, value, column, precedes_prompt)));
    }
    Ok(uses)
}

impl Evidence<'_> {
    fn judge(&self, name: &str, value: &Value, column: Column, precedes_prompt: bool) -> Use {
        match column {
            Column::Choices => choices::read(value).map_or(Use::None, |all| self.judge_choices(&all)),
            Column::Prompt if self.lead.has_roles && PROMPT_FIELDS.contains(&name) => {
                self.new_text(value).map_or(Use::None, |_| Use::Noted)
            }
            Column::Passage => self.judge_passage(value),
            // Beside a conversation, the rest is what the conversation was made from.
            _ if self.lead.has_roles => Use::None,
            Column::Input => self.judge_input(name, value),
            Column::Text { .. } => self.judge_text(value),
            // Such as the `data` or the `dialog` that an instruction is about.
            Column::Prompt => self.judge_unknown(name, value, true),
            Column::Unknown => self.judge_unknown(name, value, precedes_prompt),
            Column::Label if value.as_str().is_some_and(is_prose) && self.refers_to(name) => Use::Doubtful,
            _ => Use::None,
        }
    }

    fn judge_choices(&self, all: &[choices::Choice]) -> Use {
        if choices::are_listed(all, &self.said) { Use::None } else { Use::Choices(choices::list(all)) }
    }

    fn judge_input(&self, name: &str, value: &Value) -> Use {
        // Self-Instruct has a list of inputs with their outputs.
        let input = if name == "instances" { &value[0]["input"] } else { value };
        match scalar_text(input) {
            Some(text) if text.trim().is_empty() => Use::None,
            Some(text) if self.is_instruction() || !self.has_said(&text) => Use::After(text),
            None if self.is_instruction() && is_filled(input) => {
                Use::After(passage(input).unwrap_or_else(|| input.to_string()))
            }
            None if is_filled(input) => Use::Noted,
            _ => Use::None,
        }
    }

    fn judge_passage(&self, value: &Value) -> Use {
        match passage(value) {
            // As in Dolly.
            Some(text) if self.is_instruction() => Use::After(text),
            Some(text) if self.has_said(&text) => Use::None,
            Some(text) => Use::Before(text),
            None if is_filled(value) && !value[0].is_number() => Use::Doubtful,
            None => Use::None,
        }
    }

    fn judge_text(&self, value: &Value) -> Use {
        match passage(value) {
            Some(text) if self.has_said(&text) || self.is_rendered_in(&text) => Use::None,
            Some(text) if self.has_answer && self.is_instruction() => Use::After(text),
            Some(text) if self.has_answer => Use::Before(text),
            _ if is_filled(value) => Use::Doubtful,
            _ => Use::None,
        }
    }

    /// What a prompt is about is named by it, or is prose in an `is_likely_place`. An answer comes after the prompt.
    fn judge_unknown(&self, name: &str, value: &Value, is_likely_place: bool) -> Use {
        let is_structured = is_filled(value) && passage(value).is_none();
        let Some(text) = self.new_text(value) else {
            return if is_structured && self.refers_to(name) { Use::Doubtful } else { Use::None };
        };
        if self.refers_to(name) || (is_likely_place && is_prose(&text)) {
            Use::Doubtful
        } else if has_words(&text, PHRASE_WORDS) {
            Use::Noted
        } else {
            Use::None
        }
    }

    /// A field's text, unless the prompt has it or it only repeats the prompt.
    fn new_text(&self, value: &Value) -> Option<String> {
        passage(value).filter(|text| !self.has_said(text) && !self.is_rendered_in(text))
    }

    fn is_instruction(&self) -> bool {
        self.lead.field == "instruction"
    }

    fn has_said(&self, text: &str) -> bool {
        self.said.contains(text.trim())
    }

    /// Alpaca's `text` is its other fields in a template.
    fn is_rendered_in(&self, text: &str) -> bool {
        text.contains(self.said.trim())
    }

    fn refers_to(&self, name: &str) -> bool {
        let said = self.said.to_lowercase();
        let name = name.replace('_', " ");
        let is_pointed_at = |(at, _): (usize, &str)| {
            let before = &said[..at];
            let after = &said[at + name.len()..];
            let is_whole_word = !after.starts_with(char::is_alphanumeric);
            is_whole_word
                && (["this ", "these ", "following ", "attached ", "{"]
                    .iter()
                    .any(|word| before.ends_with(word))
                    || [" below", " above"].iter().any(|word| after.starts_with(word)))
        };
        name.len() > 2 && said.match_indices(&name).any(is_pointed_at)
    }
}

fn has_content(value: &Value) -> bool {
    is_filled(value) || value.is_number()
}

fn is_attachment(name: &str, value: &Value, column: Column) -> bool {
    let first = value.get(0).unwrap_or(value);
    let text = first.as_str().unwrap_or_default().trim();
    let names_media = FILE_FIELDS.contains(&name)
        && MEDIA_ENDINGS.iter().any(|ending| text.to_lowercase().ends_with(ending));
    // `datasets` keeps an image as `{"bytes": …, "path": …}`.
    let is_media =
        is_binary(first) || is_binary(&first["bytes"]) || text.starts_with("data:image/") || names_media;
    // Tables spell an empty cell in many ways.
    let is_absent = ["none", "null", "nan", "n/a", "no", "false", "[]", "0"]
        .iter()
        .any(|word| text.eq_ignore_ascii_case(word));
    match column {
        Column::Attachment => !is_absent && (!value.is_number() || name.ends_with("id")),
        Column::Answer => false,
        _ => is_media,
    }
}

/// Whether a text has sentences, or lines of code.
fn is_prose(text: &str) -> bool {
    let is_punctuated = text.contains(['.', '?', '!', ';', '=', '\n', '。', '？', '！']);
    has_words(text, if is_punctuated { SENTENCE_WORDS } else { UNPUNCTUATED_WORDS })
}

fn has_words(text: &str, fewest: usize) -> bool {
    // Han, kana and Thai
    let mut unspaced =
        text.chars().filter(|letter| matches!(letter, '\u{3040}'..='\u{9fff}' | '\u{e00}'..='\u{e7f}'));
    text.split_whitespace().nth(fewest - 1).is_some() || unspaced.nth(fewest * LETTERS_PER_WORD - 1).is_some()
}

/// The text of a passage, or of several.
fn passage(value: &Value) -> Option<String> {
    let text = match value {
        Value::String(text) => {
            match markup::literal(text).filter(|list| list.is_array() && !list[0].is_number()) {
                Some(list) if list[0].is_null() => return None,
                Some(list) => passage(&list).unwrap_or_else(|| text.clone()),
                None => text.clone(),
            }
        }
        Value::Array(items) => items.iter().map(paragraph).collect::<Option<Vec<_>>>()?.join("\n\n"),
        Value::Object(_) => titled_passage(value)?,
        _ => return None,
    };
    (!text.trim().is_empty()).then_some(text)
}

/// One item of a list of passages, which may be a list of sentences.
fn paragraph(item: &Value) -> Option<String> {
    match item {
        Value::String(text) => Some(text.trim().into()),
        Value::Array(sentences) => {
            Some(sentences.iter().map(paragraph).collect::<Option<Vec<_>>>()?.join(" "))
        }
        _ => titled_passage(item),
    }
}

/// An object with a text and perhaps a title, or with a list of each.
fn titled_passage(object: &Value) -> Option<String> {
    let text = PASSAGE_KEYS.iter().find_map(|key| object.get(key))?;
    match (&object["title"], text) {
        (Value::String(title), text) => Some(format!("{title}\n{}", paragraph(text)?)),
        (Value::Array(titles), Value::Array(texts)) if titles.len() == texts.len() => {
            let titled = |(title, text)| Some(format!("{}\n{}", paragraph(title)?, paragraph(text)?));
            Some(titles.iter().zip(texts).map(titled).collect::<Option<Vec<_>>>()?.join("\n\n"))
        }
        _ => passage(text),
    }
}
