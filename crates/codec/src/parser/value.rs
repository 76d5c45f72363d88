//! Turns an element's raw value into JSON, as it is written where its type allows.

use serde::de::IgnoredAny;
use serde_json::Value;

use crate::schema::Allowed;

/// The JSON types other than strings, each with the characters that its values can begin with in JSON or Python.
const BEGINNINGS: [(&str, &str); 5] =
    [("null", "nN"), ("boolean", "tfTF"), ("number", "-0123456789"), ("array", "["), ("object", "{")];

/// Lists and objects that nest deeper are not read. `serde_json` parses 128 levels.
pub(super) const DEEPEST_NESTING: usize = 100;

/// The length of `false`.
const LONGEST_WORD: usize = 5;

#[derive(Debug)]
pub(super) struct ValueWriter {
    /// The characters that the value begins with, if it is not a string.
    beginnings: String,
    /// The text so far, until it proves to be a string.
    undecided: Option<String>,
    /// The first visible character, and how many there are.
    first: Option<char>,
    visible: usize,
}

impl ValueWriter {
    /// A value that is a string, is not, or is what the schema allows: text that can be another allowed type is.
    pub(super) fn new(is_string: Option<bool>, allowed: &Allowed<'_>, json: &mut String) -> Self {
        let mut beginnings = String::new();
        for (kind, characters) in BEGINNINGS {
            let is_possible = match is_string {
                Some(is_string) => !is_string,
                None => allowed.has(kind) || !allowed.has("string"),
            };
            if is_possible {
                beginnings.push_str(characters);
            }
        }
        let mut writer = Self { beginnings, undecided: Some(String::new()), first: None, visible: 0 };
        if writer.beginnings.is_empty() {
            writer.become_string(json);
        }
        writer
    }

    pub(super) fn write(&mut self, text: &str, json: &mut String) {
        let Some(undecided) = &mut self.undecided else { return escape(text, json) };
        undecided.push_str(text);
        self.first = self.first.or_else(|| text.trim_start().chars().next());
        self.visible += text.chars().filter(|c| !c.is_whitespace()).count();
        let Some(first) = self.first else { return };
        let is_long_word = first.is_alphabetic() && self.visible > LONGEST_WORD;
        if is_long_word || !self.beginnings.contains(first) {
            self.become_string(json);
        }
    }

    pub(super) fn finish(mut self, json: &mut String) {
        match self.undecided.as_deref().and_then(|text| as_json(text.trim())) {
            Some(value) => json.push_str(&value),
            None => {
                self.become_string(json);
                json.push('"');
            }
        }
    }

    fn become_string(&mut self, json: &mut String) {
        if let Some(text) = self.undecided.take() {
            json.push('"');
            escape(&text, json);
        }
    }
}

/// The JSON that `text` is, or that it spells in Python.
pub fn as_json(text: &str) -> Option<String> {
    if is_json(text) { Some(text.into()) } else { from_python(text).filter(|json| is_json(json)) }
}

fn is_json(text: &str) -> bool {
    serde_json::from_str::<IgnoredAny>(text).is_ok()
}

pub(super) fn escape(text: &str, json: &mut String) {
    if !text.bytes().any(|byte| byte < b' ' || byte == b'"' || byte == b'\\') {
        return json.push_str(text);
    }
    let quoted = Value::from(text).to_string();
    json.push_str(&quoted[1..quoted.len() - 1]);
}

/// Respells Python's constants and strings as JSON's. The result may still not be JSON.
fn from_python(mut text: &str) -> Option<String> {
    const CONSTANTS: [(&str, &str); 3] = [("True", "true"), ("False", "false"), ("None", "null")];
    let mut json = String::new();
    let mut quote = None;
    while let Some(next) = text.chars().next() {
        let constant = CONSTANTS.iter().find(|(python, _)| quote.is_none() && text.starts_with(python));
        let (length, spelling) = match (next, constant) {
            (_, Some((python, spelling))) => (python.len(), *spelling),
            ('\'' | '"', _) if quote.is_none_or(|open| open == next) => {
                quote = quote.xor(Some(next));
                (1, "\"")
            }
            ('"', _) => (1, "\\\""),
            ('\\', _) if text.starts_with("\\'") => (2, "'"),
            ('\\', _) if text.starts_with("\\x") => (2, "\\u00"),
            ('\\', _) => (2, text.get(..2)?),
            _ => (next.len_utf8(), &text[..next.len_utf8()]),
        };
        json.push_str(spelling);
        text = &text[length..];
    }
    Some(json)
}
