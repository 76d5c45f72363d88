//! Output that is held back, in a form that can be read again.

use crate::family::Marker;

/// Room for a call's opening markers and header, so that holding them allocates once.
const HEADER_BYTES: usize = 128;

/// Where a marker stands among the ids.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Position {
    /// The number of ids that hold none of it.
    pub(super) before: usize,
    /// The number of ids that end with it. If the last goes on past it, the same as `before`.
    pub(super) through: usize,
}

/// A marker as it was found in the output.
#[derive(Clone, Copy, Debug)]
pub(super) struct Found {
    pub(super) marker: Marker,
    pub(super) spelling: &'static str,
    pub(super) position: Position,
}

/// The field of a server's reply that text came in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Field {
    Reasoning,
    Content,
}

#[derive(Debug)]
pub(super) enum Input {
    Text(String),
    Marker(Found),
    /// What follows came in this field.
    Field(Field),
}

#[derive(Debug, Default)]
pub(super) struct Recording {
    /// The text, with markers as they were spelled.
    text: String,
    /// All but text, each with its offset.
    marks: Vec<(usize, Input)>,
}

impl Recording {
    pub(super) fn text(&self) -> &str {
        &self.text
    }

    pub(super) fn len(&self) -> usize {
        self.text.len()
    }

    pub(super) fn push_text(&mut self, text: &str) {
        self.text.push_str(text);
    }

    pub(super) fn push_marker(&mut self, found: Found) {
        self.text.reserve(HEADER_BYTES);
        self.marks.push((self.text.len(), Input::Marker(found)));
        self.text.push_str(found.spelling);
    }

    pub(super) fn push_field(&mut self, field: Field) {
        self.marks.push((self.text.len(), Input::Field(field)));
    }

    pub(super) fn clear(&mut self) {
        self.text.clear();
        self.marks.clear();
    }

    /// What was recorded from `offset` on, as it was read.
    pub(super) fn inputs_from(self, offset: usize) -> Vec<Input> {
        let mut inputs = Vec::new();
        let mut done = offset;
        for (start, mark) in self.marks.into_iter().filter(|(start, _)| *start >= offset) {
            if start > done {
                inputs.push(Input::Text(self.text[done..start].into()));
            }
            done = match &mark {
                Input::Marker(found) => start + found.spelling.len(),
                _ => start,
            };
            inputs.push(mark);
        }
        if done < self.text.len() {
            inputs.push(Input::Text(self.text[done..].into()));
        }
        inputs
    }
}
