//! Splits text into markers and what lies between them, whatever the chunking.

use crate::family::Marker;

#[derive(Clone, Copy, Debug)]
pub(super) enum Piece<'a> {
    Text(&'a str),
    Marker(Marker, &'static str),
}

/// A set of the family's markers: bit N stands for entry N of its table.
pub(super) type MarkerSet = u32;

pub(super) struct Scanner {
    markers: &'static [(&'static str, Marker)],
    /// For each byte, the markers that begin with it.
    starting_with: [MarkerSet; 256],
    /// The markers that `held` may still become.
    candidates: MarkerSet,
    /// The start of a marker. It is a slice of the table, so holding it copies nothing.
    held: &'static str,
}

impl Scanner {
    pub(super) fn new(markers: &'static [(&'static str, Marker)]) -> Self {
        assert!(markers.len() <= MarkerSet::BITS as usize, "a family has more markers than a set holds");
        let mut starting_with = [0; 256];
        for (index, (spelling, _)) in markers.iter().enumerate() {
            starting_with[usize::from(spelling.as_bytes()[0])] |= 1 << index;
        }
        Self { markers, starting_with, candidates: 0, held: "" }
    }

    /// The markers whose spelling passes `test`.
    pub(super) fn select(&self, test: impl Fn(&str) -> bool) -> MarkerSet {
        self.markers
            .iter()
            .enumerate()
            .map(|(index, (spelling, _))| MarkerSet::from(test(spelling)) << index)
            .sum()
    }

    /// Emits the pieces of `text`. Only markers in `allowed` may begin in it.
    pub(super) fn scan(&mut self, mut text: &str, allowed: MarkerSet, emit: &mut dyn FnMut(Piece<'_>)) {
        while !text.is_empty() {
            if self.held.is_empty() {
                let begins = |byte: u8| self.starting_with[usize::from(byte)] & allowed;
                let Some(start) = text.bytes().position(|byte| begins(byte) != 0) else {
                    return emit(Piece::Text(text));
                };
                if start > 0 {
                    emit(Piece::Text(&text[..start]));
                }
                self.candidates = begins(text.as_bytes()[start]);
                text = &text[start..];
            }
            let (next, rest) = split_first_char(text);
            if self.extend(next, emit) {
                text = rest;
            } else if self.held.is_empty() {
                emit(Piece::Text(next));
                text = rest;
            } else {
                // Not a marker after all, but another may begin inside what was held.
                let (first, others) = split_first_char(self.take_held());
                emit(Piece::Text(first));
                self.scan(others, allowed, emit);
            }
        }
    }

    /// Gives up the start of a marker that was never finished.
    pub(super) fn take_held(&mut self) -> &'static str {
        std::mem::take(&mut self.held)
    }

    /// Adds one character to the held text, if some marker goes on with it.
    fn extend(&mut self, next: &str, emit: &mut dyn FnMut(Piece<'_>)) -> bool {
        let matched = self.held.len();
        self.candidates &=
            self.select(|spelling| spelling.get(matched..).is_some_and(|rest| rest.starts_with(next)));
        let Some(&(spelling, marker)) = self.markers.get(self.candidates.trailing_zeros() as usize) else {
            return false;
        };
        self.held = &spelling[..matched + next.len()];
        if self.held.len() == spelling.len() {
            self.held = "";
            emit(Piece::Marker(marker, spelling));
        }
        true
    }
}

fn split_first_char(text: &str) -> (&str, &str) {
    text.split_at(text.ceil_char_boundary(1))
}
