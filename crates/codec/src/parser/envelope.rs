//! Reads `{"name": …, "arguments": …}` as it is written, and keeps the bytes of the arguments.

use serde::de::IgnoredAny;

use super::{
    json::{JsonPlace, JsonReader, has_words_outside},
    verdict::Form,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Field {
    /// Before a key's colon.
    #[default]
    Key,
    Name,
    Arguments,
    Other,
}

impl Field {
    fn of_key(quoted: &str) -> Self {
        match quoted {
            r#""name""# => Self::Name,
            // Models that were also trained on Llama's format use its word now and then.
            r#""arguments""# | r#""parameters""# => Self::Arguments,
            _ => Self::Other,
        }
    }
}

#[derive(Default)]
pub(super) struct EnvelopeReader {
    pub(super) place: JsonPlace,
    raw: String,
    depth: usize,
    field: Field,
    /// Where in `raw` the current key or value begins.
    start: usize,
    arguments: JsonReader,
    has_arguments: bool,
    has_other_fields: bool,
}

impl EnvelopeReader {
    /// Adds any arguments in `text` to `json`. Returns the name, if it ended there.
    pub(super) fn text(&mut self, text: &str, json: &mut String) -> Option<String> {
        let mut name = None;
        for character in text.split_inclusive(|_| true) {
            let is_outside = self.place == JsonPlace::Outside;
            self.place.advance(character);
            self.raw.push_str(character);
            let depth = self.depth;
            match character {
                "{" | "[" if is_outside => self.depth += 1,
                "}" | "]" if is_outside => self.depth = depth.saturating_sub(1),
                _ => {}
            }
            let written = &self.raw[self.start..self.raw.len() - character.len()];
            let is_in_envelope = is_outside && depth == 1;
            match character {
                _ if is_outside && depth == 0 => self.begin(Field::Key),
                "," | "}" if is_in_envelope => {
                    if self.field == Field::Name {
                        name = serde_json::from_str(written).ok();
                    }
                    self.begin(Field::Key);
                }
                ":" if is_in_envelope && self.field == Field::Key => {
                    self.begin(Field::of_key(written.trim()))
                }
                " " | "\n" | "\r" | "\t" if is_in_envelope => {}
                _ if self.field == Field::Arguments => self.arguments.text(character, json),
                _ => {}
            }
        }
        name
    }

    fn begin(&mut self, field: Field) {
        self.field = field;
        self.start = self.raw.len();
        self.has_arguments |= field == Field::Arguments;
        self.has_other_fields |= field == Field::Other;
    }

    /// Whether the arguments are due, and have not begun.
    pub(super) fn is_before_arguments(&self) -> bool {
        self.field == Field::Arguments && self.arguments.is_blank()
    }

    pub(super) fn is_complete(&self) -> bool {
        self.depth == 0
    }

    pub(super) fn is_followed_by_prose(&self) -> bool {
        has_words_outside(&self.raw)
    }

    /// Ends a closed call's arguments. It is sound if the envelope was JSON, and had them in their place.
    pub(super) fn finish(self, json: &mut String) -> Form {
        self.arguments.finish(json);
        let is_json = serde_json::from_str::<IgnoredAny>(&self.raw).is_ok();
        if is_json && (self.has_arguments || !self.has_other_fields) { Form::Sound } else { Form::Malformed }
    }
}
