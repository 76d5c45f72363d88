//! Notices output that repeats itself without end.

use crate::Error;

/// A runaway fills one of these spans with one character, or with one paragraph. They are generous, since tables
/// and test data repeat too.
const CHARACTER_SPAN: usize = 4 << 10;
const PARAGRAPH_SPAN: usize = 16 << 10;
const LONGEST_PARAGRAPH: usize = 1 << 10;
/// Checks fall on multiples of this many bytes, so that chunking cannot change the verdict.
const CHECK_EVERY: usize = 1 << 10;
const MAX_OUTPUT_BYTES: usize = 64 << 20;

#[derive(Default)]
pub(crate) struct RunawayWatch {
    tail: Vec<u8>,
    total: usize,
    has_run_away: bool,
}

impl RunawayWatch {
    /// Fails if the output passes the limit on its size.
    pub(crate) fn push(&mut self, mut bytes: &[u8]) -> Result<(), Error> {
        while !bytes.is_empty() && !self.has_run_away {
            let (piece, rest) = bytes.split_at(bytes.len().min(CHECK_EVERY - self.total % CHECK_EVERY));
            self.tail.extend_from_slice(piece);
            self.total += piece.len();
            if self.total.is_multiple_of(CHECK_EVERY) {
                self.has_run_away = is_runaway(&self.tail);
                self.tail.drain(..self.tail.len().saturating_sub(PARAGRAPH_SPAN - CHECK_EVERY));
            }
            bytes = rest;
        }
        if self.total > MAX_OUTPUT_BYTES {
            return Err(Error::broken(format!(
                "the upstream sent over {} MiB in one turn",
                MAX_OUTPUT_BYTES >> 20
            )));
        }
        Ok(())
    }

    pub(crate) fn has_run_away(&self) -> bool {
        self.has_run_away
    }
}

fn is_runaway(text: &[u8]) -> bool {
    let repeats = |span: usize, period: usize| {
        let tail = text.len().checked_sub(span).map(|start| &text[start..]);
        tail.is_some_and(|tail| tail[period..] == tail[..span - period])
    };
    let last_characters = text[text.len() - 2 * char::MAX_LEN_UTF8..].utf8_chunks();
    let width = last_characters.flat_map(|chunk| chunk.valid().chars()).next().map_or(1, char::len_utf8);
    repeats(CHARACTER_SPAN, width) || (1..=LONGEST_PARAGRAPH).any(|period| repeats(PARAGRAPH_SPAN, period))
}
