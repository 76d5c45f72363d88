//! Reads arguments that are written as JSON, in whose strings a marker is only data.

/// Follows whether JSON text is inside a string.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum JsonPlace {
    #[default]
    Outside,
    InString,
    AfterBackslash,
}

impl JsonPlace {
    #[inline]
    pub(super) fn advance(&mut self, text: &str) {
        for byte in text.bytes() {
            *self = match (*self, byte) {
                (Self::Outside, b'"') | (Self::AfterBackslash, _) => Self::InString,
                (Self::InString, b'"') => Self::Outside,
                (Self::InString, b'\\') => Self::AfterBackslash,
                (place, _) => place,
            };
        }
    }
}

/// Finds where a JSON object ends, for a call that has no closing marker.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct JsonEnd {
    place: JsonPlace,
    depth: usize,
    pub(super) is_reached: bool,
}

impl JsonEnd {
    /// Returns the length of the part of `text` that comes before the end.
    pub(super) fn advance(&mut self, text: &str) -> usize {
        for (at, character) in text.char_indices() {
            if self.is_reached {
                return at;
            }
            match character {
                '{' if self.place == JsonPlace::Outside => self.depth += 1,
                '}' if self.place == JsonPlace::Outside && self.depth > 0 => {
                    self.depth -= 1;
                    self.is_reached = self.depth == 0;
                }
                _ => self.place.advance(character.encode_utf8(&mut [0; 4])),
            }
        }
        text.len()
    }
}

/// Reads JSON arguments. Those that are no object are held back, since they may yet be decoded into one.
#[derive(Default)]
pub(super) struct JsonReader {
    pub(super) place: JsonPlace,
    /// Unknown until the first visible character.
    is_object: Option<bool>,
    held: String,
}

impl JsonReader {
    pub(super) fn text(&mut self, mut text: &str, json: &mut String) {
        self.place.advance(text);
        if self.is_blank() {
            let visible = text.trim_start();
            json.push_str(&text[..text.len() - visible.len()]);
            self.is_object = visible.chars().next().map(|first| first == '{');
            text = visible;
        }
        if self.is_in_object() {
            json.push_str(text);
        } else {
            self.held.push_str(text);
        }
    }

    pub(super) fn is_blank(&self) -> bool {
        self.is_object.is_none()
    }

    #[inline]
    pub(super) fn is_in_object(&self) -> bool {
        self.is_object == Some(true)
    }

    /// Whether words stand where the arguments `json` should begin or end.
    pub(super) fn is_followed_by_prose(&self, json: &str) -> bool {
        has_words_outside(json) || has_words_outside(&self.held)
    }

    pub(super) fn finish(self, json: &mut String) {
        json.push_str(&self.held);
    }
}

/// Whether a letter stands outside all the strings and brackets of `json`.
pub(super) fn has_words_outside(json: &str) -> bool {
    let mut place = JsonPlace::Outside;
    let mut depth = 0_usize;
    for character in json.split_inclusive(|_| true) {
        if place == JsonPlace::Outside {
            match character {
                "{" | "[" => depth += 1,
                "}" | "]" => depth = depth.saturating_sub(1),
                _ if depth == 0 && character.contains(char::is_alphabetic) => return true,
                _ => {}
            }
        }
        place.advance(character);
    }
    false
}
