//! Splits text into markers and what lies between them, whatever the chunking.

use crate::{Tokenizer, family::Marker};

#[derive(Clone, Copy, Debug)]
pub(super) enum Piece<'a> {
    Text(&'a str),
    Marker { marker: Marker, spelling: &'static str, ends_chunk: bool },
}

/// A set of the family's markers: bit N stands for entry N of its table.
type MarkerSet = u32;

pub(super) struct Scanner {
    markers: &'static [(&'static str, Marker)],
    /// For each byte, the markers that begin with it.
    starting_with: [MarkerSet; 256],
    /// For each offset, the markers in which an added token begins there.
    token_at: Option<Vec<MarkerSet>>,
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
        Self { markers, starting_with, token_at: None, candidates: 0, held: "" }
    }

    /// Notes which parts of the markers are tokens in this vocabulary.
    pub(super) fn learn_tokens(&mut self, tokenizer: &Tokenizer) {
        self.token_at.get_or_insert_with(|| {
            let mut token_at = vec![0; self.markers.iter().map(|(text, _)| text.len()).max().unwrap_or(0)];
            for (index, (spelling, _)) in self.markers.iter().enumerate() {
                tokenizer.marker_spans(spelling).for_each(|span| token_at[span.start] |= 1 << index);
            }
            token_at
        });
    }

    /// The markers that may go on at `offset`. Ordinary tokens cannot stand in for an added one.
    fn allowed(&self, offset: usize, is_ordinary: bool) -> MarkerSet {
        match &self.token_at {
            Some(token_at) if is_ordinary => !token_at.get(offset).unwrap_or(&0),
            _ => MarkerSet::MAX,
        }
    }

    #[inline]
    fn begun_by(&self, byte: u8) -> MarkerSet {
        self.starting_with[usize::from(byte)]
    }

    /// The markers whose spelling passes `test`.
    fn select(&self, test: impl Fn(&str) -> bool) -> MarkerSet {
        self.markers
            .iter()
            .enumerate()
            .map(|(index, (spelling, _))| MarkerSet::from(test(spelling)) << index)
            .sum()
    }

    /// Whether `text` can be no part of a marker, as is true of nearly every chunk.
    #[inline]
    pub(super) fn is_plain(&self, text: &str) -> bool {
        self.held.is_empty() && text.bytes().all(|byte| self.begun_by(byte) == 0)
    }

    /// Emits the pieces of `text`. `is_ordinary` says that it is known not to be an added token.
    pub(super) fn scan(&mut self, mut text: &str, is_ordinary: bool, emit: &mut dyn FnMut(Piece<'_>)) {
        let allowed = self.allowed(0, is_ordinary);
        while !text.is_empty() {
            if self.held.is_empty() {
                let Some(start) = text.bytes().position(|byte| self.begun_by(byte) & allowed != 0) else {
                    return emit(Piece::Text(text));
                };
                if start > 0 {
                    emit(Piece::Text(&text[..start]));
                }
                self.candidates = self.begun_by(text.as_bytes()[start]) & allowed;
                text = &text[start..];
                // Most markers arrive whole.
                if !is_ordinary && let Some((spelling, marker)) = self.whole_marker(text) {
                    text = &text[spelling.len()..];
                    emit(Piece::Marker { marker, spelling, ends_chunk: text.is_empty() });
                    continue;
                }
            }
            let (next, rest) = split_first_char(text);
            self.candidates &= self.allowed(self.held.len(), is_ordinary);
            if self.extend(next, rest.is_empty(), emit) {
                text = rest;
            } else if self.held.is_empty() {
                emit(Piece::Text(next));
                text = rest;
            } else {
                self.give_up(is_ordinary, emit);
            }
        }
    }

    /// The marker that `text` begins with, unless more text could make it a longer one.
    fn whole_marker(&self, text: &str) -> Option<(&'static str, Marker)> {
        let mut candidates = self.candidates;
        while let Some(&(spelling, marker)) = self.markers.get(candidates.trailing_zeros() as usize) {
            let length = spelling.len().min(text.len());
            if spelling.as_bytes()[..length] == text.as_bytes()[..length] {
                return (length == spelling.len()).then_some((spelling, marker));
            }
            candidates &= candidates - 1;
        }
        None
    }

    /// No marker goes on from what is held. It may begin with a shorter one, and another may begin inside it.
    fn give_up(&mut self, is_ordinary: bool, emit: &mut dyn FnMut(Piece<'_>)) {
        let held = self.take_held();
        let rest = match self.markers.iter().find(|(spelling, _)| held.starts_with(spelling)) {
            Some(&(spelling, marker)) => {
                emit(Piece::Marker { marker, spelling, ends_chunk: false });
                &held[spelling.len()..]
            }
            None => {
                let (first, others) = split_first_char(held);
                emit(Piece::Text(first));
                others
            }
        };
        self.scan(rest, is_ordinary, emit);
    }

    /// The start of a marker that the text so far ends with.
    pub(super) fn held(&self) -> &'static str {
        self.held
    }

    /// Gives up the start of a marker that was never finished.
    pub(super) fn take_held(&mut self) -> &'static str {
        std::mem::take(&mut self.held)
    }

    /// Adds one character to the held text, if some marker goes on with it.
    fn extend(&mut self, next: &str, is_last: bool, emit: &mut dyn FnMut(Piece<'_>)) -> bool {
        let matched = self.held.len();
        self.candidates &=
            self.select(|spelling| spelling.get(matched..).is_some_and(|rest| rest.starts_with(next)));
        let Some(&(spelling, marker)) = self.markers.get(self.candidates.trailing_zeros() as usize) else {
            return false;
        };
        self.held = &spelling[..matched + next.len()];
        if self.held.len() == spelling.len() {
            self.held = "";
            emit(Piece::Marker { marker, spelling, ends_chunk: is_last });
        }
        true
    }
}

fn split_first_char(text: &str) -> (&str, &str) {
    text.split_at(text.ceil_char_boundary(1))
}
