//! Notices output that repeats itself without end.
//!
//! Reasoning that repeats is a loop. An answer or an argument may be a file, and files repeat themselves: silence in
//! base64, a table of zeros, equal rows. There, only a limit far above real files ends a repetition.

use crate::Error;

/// Reasoning is a loop once it fills one of these spans with one character, or with one passage.
const CHARACTER_SPAN: usize = 4 << 10;
const PASSAGE_SPAN: usize = 16 << 10;
const LONGEST_PASSAGE: usize = 1 << 10;
/// Checks fall on multiples of this many bytes, so that chunking cannot change the verdict.
const CHECK_EVERY: usize = 1 << 10;

/// The longest repetition in any output.
const MOST_REPEATED_BYTES: usize = 4 << 20;
const MOST_OUTPUT_BYTES: usize = 64 << 20;

/// Where reasoning goes in circles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Loop {
    /// The bytes of reasoning before the passage that repeats.
    pub(crate) start: usize,
    /// The bytes in that passage.
    pub(crate) period: usize,
}

/// Follows growing reasoning, with the same result however it grows.
#[derive(Default)]
pub(super) struct LoopDetector {
    checked: usize,
}

impl LoopDetector {
    /// The first loop that ends in what is new in `reasoning`.
    pub(super) fn find(&mut self, reasoning: &str) -> Option<Loop> {
        // An attempt whose request was sent again begins anew.
        if reasoning.len() < self.checked {
            self.checked = 0;
        }
        while let Some(text) = reasoning.as_bytes().get(..self.checked + CHECK_EVERY) {
            self.checked = text.len();
            if let Some(period) = character_period(text).or_else(|| passage_period(text)) {
                let repeats = text.iter().rev().zip(text.iter().rev().skip(period));
                let repeated = period + repeats.take_while(|(later, earlier)| later == earlier).count();
                return Some(Loop { start: text.len() - repeated, period });
            }
        }
        None
    }
}

/// Bounds all that a model writes in one attempt.
#[derive(Default)]
pub(crate) struct RunawayGuard {
    /// What has come since the last full span.
    span: Vec<u8>,
    repeated_bytes: usize,
    total_bytes: usize,
}

impl RunawayGuard {
    /// Fails if the output passes the limit on its size.
    pub(crate) fn push(&mut self, mut bytes: &[u8]) -> Result<(), Error> {
        while !bytes.is_empty() && !self.has_run_away() {
            let (piece, rest) = bytes.split_at(bytes.len().min(PASSAGE_SPAN - self.span.len()));
            self.span.extend_from_slice(piece);
            self.total_bytes += piece.len();
            if self.span.len() == PASSAGE_SPAN {
                let repeats = passage_period(&self.span).is_some();
                self.repeated_bytes = if repeats { self.repeated_bytes + PASSAGE_SPAN } else { 0 };
                self.span.clear();
            }
            bytes = rest;
        }
        if self.total_bytes > MOST_OUTPUT_BYTES {
            return Err(Error::broken(format!(
                "the upstream sent over {} MiB in one turn",
                MOST_OUTPUT_BYTES >> 20
            )));
        }
        Ok(())
    }

    pub(crate) fn has_run_away(&self) -> bool {
        self.repeated_bytes > MOST_REPEATED_BYTES
    }
}

/// The width of the one character that `text` ends with a long run of.
fn character_period(text: &[u8]) -> Option<usize> {
    let last_bytes = &text[text.len().checked_sub(2 * char::MAX_LEN_UTF8)?..];
    let character = last_bytes.utf8_chunks().find_map(|chunk| chunk.valid().chars().next())?;
    Some(character.len_utf8()).filter(|&width| ends_periodic(text, CHARACTER_SPAN, width))
}

/// The length of the passage that `text` ends with many copies of.
fn passage_period(text: &[u8]) -> Option<usize> {
    (1..=LONGEST_PASSAGE).find(|&period| ends_periodic(text, PASSAGE_SPAN, period))
}

fn ends_periodic(text: &[u8], span: usize, period: usize) -> bool {
    let Some(start) = text.len().checked_sub(span) else { return false };
    text[start + period..] == text[start..text.len() - period]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn loop_in(reasoning: &str, step: usize) -> Option<Loop> {
        let mut detector = LoopDetector::default();
        let ends = (step..reasoning.len()).step_by(step).chain([reasoning.len()]);
        ends.map(|end| reasoning.floor_char_boundary(end)).find_map(|end| detector.find(&reasoning[..end]))
    }

    #[test]
    fn a_loop_is_found_where_it_began_however_the_text_grew() {
        for (passage, copies) in [("!", 6000), ("北", 2000), ("Wait, no. ", 2000)] {
            let reasoning = format!("Plan:{}", passage.repeat(copies));
            for step in [1, 7, 5000, usize::MAX] {
                assert_eq!(loop_in(&reasoning, step), Some(Loop { start: 5, period: passage.len() }));
            }
        }
    }

    #[test]
    fn rules_tables_and_counting_are_no_loop() {
        let counting: String = (0..10_000).map(|number| format!("{number}, ")).collect();
        for reasoning in ["=".repeat(3000), "0, 0, 0, 0\n".repeat(1000), counting] {
            assert_eq!(loop_in(&reasoning, 100), None);
        }
    }

    #[test]
    fn output_runs_away_only_past_the_limit_on_one_repetition() {
        let nearly = vec![b'A'; MOST_REPEATED_BYTES - PASSAGE_SPAN];
        let mut guard = RunawayGuard::default();
        for piece in [&nearly[..], b"next file", &nearly[..]] {
            guard.push(piece).unwrap();
        }
        assert!(!guard.has_run_away());
        guard.push(&[b'A'; 4 * PASSAGE_SPAN]).unwrap();
        assert!(guard.has_run_away());
    }
}
