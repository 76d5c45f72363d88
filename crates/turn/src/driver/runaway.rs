//! Notices output that repeats itself without end.

use crate::Error;

/// Each rule is a span of bytes, and the longest period at which filling it is a runaway. They are generous,
/// since tables and test data repeat too: one character 4,096 times, or one paragraph 16 times.
const RULES: [(usize, usize); 2] = [(4 << 10, 4), (LONGEST_SPAN, 1 << 10)];
const LONGEST_SPAN: usize = 16 << 10;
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
                self.has_run_away = RULES.iter().any(|&(span, period)| repeats(&self.tail, span, period));
                self.tail.drain(..self.tail.len().saturating_sub(LONGEST_SPAN - CHECK_EVERY));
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

fn repeats(text: &[u8], span: usize, longest_period: usize) -> bool {
    let Some(start) = text.len().checked_sub(span) else { return false };
    let tail = &text[start..];
    (1..=longest_period).any(|period| tail[period..] == tail[..span - period])
}
