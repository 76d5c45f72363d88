//! Reads arguments that are written as an object literal, and writes them as JSON.
//!
//! Keys are bare, and a string stands unescaped between two quote markers. A quote ends a string only if punctuation
//! follows it, and it is not one of an example call's within the string.

use std::{collections::HashSet, mem::take};

use super::{
    body::Step,
    value::{DEEPEST_NESTING, as_json, escape},
    verdict::Form,
};
use crate::family::Marker;

/// More bytes than this are no key, number or constant.
const LONGEST_WORD: usize = 512;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Due {
    #[default]
    Object,
    Key,
    Value,
    /// A comma or a closing bracket.
    Separator,
    /// The object has ended.
    Nothing,
}

/// An object or list that is still open.
struct Container {
    closer: char,
    is_empty: bool,
    keys: HashSet<String>,
}

#[derive(Default)]
struct OpenString {
    /// A quote that may end it, and the whitespace since.
    held: String,
    last: Option<char>,
    /// How many calls have begun within it, and not ended.
    examples: usize,
    is_in_examples_string: bool,
    has_unpaired_quote: bool,
}

#[derive(Default)]
pub(super) struct LiteralReader {
    due: Due,
    open: Vec<Container>,
    /// The key or bare value so far.
    word: String,
    string: Option<OpenString>,
    has_string: bool,
    is_malformed: bool,
    is_ambiguous: bool,
    /// Whether a letter has come since the literal ended or broke.
    has_prose: bool,
}

impl LiteralReader {
    /// Whether nothing but the opening brace has been read.
    pub(super) fn is_blank(&self) -> bool {
        self.word.is_empty() && !self.is_malformed && matches!(&self.open[..], [only] if only.is_empty)
    }

    pub(super) fn has_string(&self) -> bool {
        self.has_string
    }

    pub(super) fn is_followed_by_prose(&self) -> bool {
        self.has_prose || (self.string.is_none() && self.word.trim().contains(' '))
    }

    pub(super) fn text(&mut self, mut text: &str, json: &mut String) {
        while let Some(next) = text.chars().next() {
            if self.string.as_ref().is_some_and(|string| string.held.is_empty()) {
                return self.write_in_string(text, json);
            }
            text = &text[next.len_utf8()..];
            let ends_string = self.ends_string(next);
            match &mut self.string {
                None => self.read(next, json),
                Some(string) if next.is_whitespace() => string.held.push(next),
                Some(_) if ends_string => {
                    self.end_string(json);
                    self.read(next, json);
                }
                Some(_) => {
                    self.release_quote(json);
                    self.write_in_string(next.encode_utf8(&mut [0; 4]), json);
                }
            }
        }
    }

    pub(super) fn marker(&mut self, marker: Marker, spelling: &str, json: &mut String) -> Step {
        if self.string.is_some() {
            self.marker_in_string(marker, spelling, json);
            return Step::Taken;
        }
        match marker {
            Marker::Quote if matches!(self.due, Due::Key | Due::Value) && self.word.trim().is_empty() => {
                self.begin_string(json);
            }
            Marker::CallClose => return Step::Closed,
            Marker::CallOpen | Marker::ThinkClose | Marker::TurnClose => return Step::Abandoned,
            _ => self.is_malformed = true,
        }
        Step::Taken
    }

    /// Tells how a closed call's arguments were written.
    pub(super) fn finish(self) -> Form {
        if self.is_malformed || !self.open.is_empty() {
            Form::Malformed
        } else if self.is_ambiguous {
            Form::Ambiguous
        } else {
            Form::Sound
        }
    }

    /// Reads a character outside the strings.
    fn read(&mut self, next: char, json: &mut String) {
        if self.is_malformed {
            self.has_prose |= next.is_alphabetic();
            return;
        }
        let is_before_word = self.word.is_empty();
        match (self.due, next) {
            (Due::Object | Due::Value, '{') if is_before_word => self.open_container('{', '}', json),
            (Due::Value, '[') if is_before_word => self.open_container('[', ']', json),
            (Due::Key, '}') | (Due::Value, ']') if is_before_word => self.close_container(next, json),
            (Due::Key, ':') => self.end_key(json),
            (Due::Value, ',' | '}' | ']') => {
                self.end_bare_value(json);
                self.read(next, json);
            }
            (Due::Separator, ',') => self.due = self.due_in_container(),
            (Due::Separator, '}' | ']') => self.close_container(next, json),
            _ if is_before_word && next.is_whitespace() => {}
            (Due::Key | Due::Value, _) if self.word.len() < LONGEST_WORD => self.word.push(next),
            _ => {
                self.is_malformed = true;
                self.has_prose = next.is_alphabetic();
            }
        }
    }

    fn due_in_container(&self) -> Due {
        if self.open.last().is_some_and(|container| container.closer == ']') { Due::Value } else { Due::Key }
    }

    fn open_container(&mut self, opener: char, closer: char, json: &mut String) {
        self.begin_value(json);
        json.push(opener);
        self.open.push(Container { closer, is_empty: true, keys: HashSet::new() });
        self.is_malformed |= self.open.len() > DEEPEST_NESTING;
        self.due = self.due_in_container();
    }

    fn close_container(&mut self, closer: char, json: &mut String) {
        self.is_malformed |= self.open.pop().is_none_or(|container| container.closer != closer);
        json.push(closer);
        self.due = if self.open.is_empty() { Due::Nothing } else { Due::Separator };
    }

    fn end_key(&mut self, json: &mut String) {
        let word = take(&mut self.word);
        // Models now and then quote a key as JSON does.
        let key = serde_json::from_str(&word).unwrap_or_else(|_| word.trim().to_owned());
        self.is_malformed |= key.is_empty() || key.contains(['"', '\n', '{', '}', ',']);
        self.separate(json);
        json.push('"');
        escape(&key, json);
        json.push_str("\": ");
        self.is_ambiguous |= self.open.last_mut().is_some_and(|object| !object.keys.insert(key));
        self.due = Due::Value;
    }

    fn begin_value(&mut self, json: &mut String) {
        if self.due_in_container() == Due::Value {
            self.separate(json);
        }
    }

    fn separate(&mut self, json: &mut String) {
        if self.open.last_mut().is_some_and(|container| !take(&mut container.is_empty)) {
            json.push_str(", ");
        }
    }

    fn end_bare_value(&mut self, json: &mut String) {
        self.begin_value(json);
        match as_json(take(&mut self.word).trim()) {
            Some(value) => json.push_str(&value),
            None => self.is_malformed = true,
        }
        self.due = Due::Separator;
    }

    fn begin_string(&mut self, json: &mut String) {
        if self.due == Due::Value {
            self.begin_value(json);
            json.push('"');
        }
        self.string = Some(OpenString::default());
        self.has_string = true;
    }

    fn ends_string(&self, after_quote: char) -> bool {
        if self.due == Due::Key { after_quote == ':' } else { matches!(after_quote, ',' | '}' | ']') }
    }

    fn end_string(&mut self, json: &mut String) {
        self.is_ambiguous |= self.string.take().is_some_and(|string| string.has_unpaired_quote);
        if self.due == Due::Value {
            json.push('"');
            self.due = Due::Separator;
        }
    }

    fn marker_in_string(&mut self, marker: Marker, spelling: &str, json: &mut String) {
        self.release_quote(json);
        let Some(string) = &mut self.string else { return };
        let may_open_string = string.examples > 0 && matches!(string.last, Some(':' | '[' | ',' | '{'));
        match marker {
            Marker::Quote if string.is_in_examples_string => string.is_in_examples_string = false,
            Marker::Quote if may_open_string => string.is_in_examples_string = true,
            Marker::Quote => return string.held.push_str(spelling),
            Marker::CallOpen => string.examples += 1,
            Marker::CallClose => string.examples = string.examples.saturating_sub(1),
            _ => {}
        }
        self.write_in_string(spelling, json);
    }

    /// The held quote, if there is one, does not end the string.
    fn release_quote(&mut self, json: &mut String) {
        let Some(string) = self.string.as_mut().filter(|string| !string.held.is_empty()) else { return };
        string.has_unpaired_quote = !string.has_unpaired_quote;
        // It could open the next argument's string, after a closing quote that is missing.
        self.is_ambiguous |= string.last == Some(':');
        let held = take(&mut string.held);
        self.write_in_string(&held, json);
    }

    fn write_in_string(&mut self, text: &str, json: &mut String) {
        if let Some(string) = &mut self.string {
            string.last = text.chars().next_back();
        }
        if self.due == Due::Key { self.word.push_str(text) } else { escape(text, json) }
    }
}
