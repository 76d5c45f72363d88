//! Reads the choices of a multiple-choice question, from one field or from a column each.

use serde_json::{Map, Value};

use super::record::scalar_text;
use crate::prompts::markup;

/// How the names of single choices begin, each with the fewest columns that make a question of them. Two columns
/// `a` and `b` may as well be two models' answers.
const COLUMN_PREFIXES: [(&str, usize); 9] = [
    ("option", 2),
    ("choice", 2),
    ("op", 2),
    ("ending", 2),
    ("alternative", 2),
    ("sol", 2),
    ("mc_answer", 2),
    ("answer", 3),
    ("", 3),
];
/// How the fields begin that say which choice is right.
const KEY_PREFIXES: [&str; 4] = ["label", "correct", "answerkey", "answer_key"];

pub(super) struct Choice {
    /// The dataset's own letter or number for it.
    label: Option<String>,
    text: String,
}

/// Whether a field of this plain name may be one choice.
pub(super) fn may_be_column(name: &str) -> bool {
    COLUMN_PREFIXES.iter().any(|(prefix, _)| is_column(name, prefix))
}

fn is_column(name: &str, prefix: &str) -> bool {
    match name.strip_prefix(prefix).map(|rest| rest.trim_start_matches('_').as_bytes()) {
        Some([b'a'..=b'j']) => true,
        Some([b'0'..=b'9'] | [b'1', b'0']) => !prefix.is_empty(),
        _ => false,
    }
}

/// The names of the columns that hold one choice each, in the choices' order.
pub(super) fn columns(record: &Map<String, Value>) -> Vec<&str> {
    // Without a key to them, `answer1` and the rest are several right answers.
    let is_key =
        |name: &String| name == "answer" || KEY_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
    for (prefix, fewest) in COLUMN_PREFIXES {
        let mut names: Vec<_> =
            record.keys().map(String::as_str).filter(|name| is_column(name, prefix)).collect();
        if names.len() >= fewest && (prefix != "answer" || record.keys().any(is_key)) {
            names.sort_by_key(|name| (name.len(), *name));
            return names;
        }
    }
    Vec::new()
}

pub(super) fn from_columns(record: &Map<String, Value>, names: &[&str]) -> Vec<Choice> {
    let texts = names.iter().filter_map(|name| scalar_text(&record[*name]));
    texts.filter(|text| !text.trim().is_empty()).map(|text| Choice { label: None, text }).collect()
}

/// The choices in one field. `None` if it holds something else, such as a reply's `choices` or Ollama's `options`.
pub(super) fn read(value: &Value) -> Option<Vec<Choice>> {
    match value {
        Value::String(text) => {
            match markup::literal(text).filter(|inner| inner.is_array() || inner.is_object()) {
                Some(inner) => read(&inner),
                None => Some(vec![Choice { label: None, text: text.clone() }]),
            }
        }
        Value::Array(items) => items.iter().map(read_item).collect(),
        Value::Object(fields) => {
            // ARC has a list of texts and a list of labels.
            if let Some(texts) = fields.get("text").or(fields.get("choices")) {
                let mut choices = read(texts)?;
                for (index, choice) in choices.iter_mut().enumerate() {
                    choice.label = value["label"][index].as_str().map(str::to_owned);
                }
                return Some(choices);
            }
            fields.iter().map(|(label, text)| read_labelled(label, text)).collect()
        }
        _ => None,
    }
}

fn read_item(item: &Value) -> Option<Choice> {
    if !item.is_object() {
        return Some(Choice { label: None, text: scalar_text(item)? });
    }
    if item.get("finish_reason").is_some() || item.get("message").is_some() {
        return None;
    }
    let label = ["label", "key"].iter().find_map(|key| item[key].as_str()).map(str::to_owned);
    Some(Choice { label, text: ["text", "value", "content"].iter().find_map(|key| scalar_text(&item[key]))? })
}

fn read_labelled(label: &str, text: &Value) -> Option<Choice> {
    // TruthfulQA maps each choice to whether it is right.
    if label.contains(' ') && text.is_number() {
        return Some(Choice { label: None, text: label.into() });
    }
    let is_letter_or_number = label.chars().count() == 1 || label.parse::<u8>().is_ok();
    Some(Choice { label: Some(label.into()), text: scalar_text(text).filter(|_| is_letter_or_number)? })
}

/// Whether a prompt lists these choices itself. It may hold a short one such as `2` by chance.
pub(super) fn are_listed(choices: &[Choice], prompt: &str) -> bool {
    let is_listed = |choice: &Choice| {
        ["\n", ") ", ". ", ": ", "- "]
            .iter()
            .any(|before| prompt.contains(&format!("{before}{}", choice.text.trim())))
    };
    choices.iter().all(is_listed)
}

/// One choice a line, each after its letter.
pub(super) fn list(choices: &[Choice]) -> String {
    let has_own_letters =
        choices.iter().zip('A'..='Z').all(|(choice, letter)| opens_with(&choice.text, letter));
    let mut lines = Vec::new();
    for (index, choice) in choices.iter().enumerate() {
        let text = choice.text.trim();
        let letter = ('A'..='Z').nth(index).filter(|_| choices.len() <= 26);
        lines.push(match (&choice.label, letter) {
            // A single text lists the choices in its own way.
            _ if has_own_letters || choices.len() == 1 => text.to_owned(),
            (Some(label), _) => format!("{label}. {text}"),
            (None, Some(letter)) => format!("{letter}. {text}"),
            (None, None) => format!("{}. {text}", index + 1),
        });
    }
    lines.join("\n")
}

/// As `A)`, `(A)`, `A.` and `A:` do.
fn opens_with(text: &str, letter: char) -> bool {
    text.trim_start_matches(['(', ' '])
        .strip_prefix(letter)
        .is_some_and(|rest| rest.starts_with([')', '.', ':']))
}
