//! Ids as the page shows them: each token's text, and which part of the turn it belongs to.

use std::ops::Range;

use memchr::memmem;
use serde::Serialize;
use truetoken_codec::{Codec, Reading, Tokenizer, shared_length};

/// The most pieces in which a reading's text is sought. Each takes a few passes over the output.
const MAX_PIECES: usize = 256;

/// A sequence of tokens.
#[derive(Serialize)]
pub(super) struct Tokens {
    ids: Vec<u32>,
    /// A character that is split among tokens belongs to the one that finishes it.
    texts: Vec<String>,
    /// The positions of the markers. A marker's spelling in ordinary tokens is not one.
    markers: Vec<usize>,
}

/// What the parser took a token for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Part {
    Reasoning,
    Text,
    Call,
    /// The markers and whitespace around those, and anything that was dropped.
    Markup,
}

impl Tokens {
    pub(super) fn new(ids: Vec<u32>, tokenizer: &Tokenizer) -> Self {
        let mut texts = Vec::with_capacity(ids.len());
        let mut pending = Vec::new();
        for (position, &id) in ids.iter().enumerate() {
            pending.extend_from_slice(tokenizer.bytes(id).unwrap_or("\u{fffd}".as_bytes()));
            let is_last = position + 1 == ids.len();
            let whole = if is_last { pending.len() } else { without_unfinished_character(&pending) };
            texts.push(String::from_utf8_lossy(&pending[..whole]).into_owned());
            pending.drain(..whole);
        }
        let markers = (0..ids.len()).filter(|&position| tokenizer.is_marker(ids[position])).collect();
        Self { ids, texts, markers }
    }

    /// The part of each token, by where the `reading` of them all has its text.
    ///
    /// A parser cannot say this as it goes, since later tokens settle what earlier ones were.
    pub(super) fn parts(&self, reading: &Reading, codec: &Codec) -> Vec<Part> {
        let mut parts = vec![Part::Markup; self.ids.len()];
        if let Some(start) = self.start_of_calls(reading, codec) {
            let has_ended = self.ids.last().is_some_and(|id| codec.end_ids().contains(id));
            let end = self.ids.len() - usize::from(has_ended);
            parts.get_mut(start..end).unwrap_or_default().fill(Part::Call);
        }

        let mut search = Search::new(&self.texts);
        for (text, part) in [(&reading.reasoning, Part::Reasoning), (&reading.content, Part::Text)] {
            for tokens in search.find(text) {
                parts[tokens].fill(part);
            }
        }
        parts
    }

    /// The first call's opening marker, or that of the section around it.
    fn start_of_calls(&self, reading: &Reading, codec: &Codec) -> Option<usize> {
        let closing = codec.family().closing_of_reasoning();
        let opens_calls =
            |position: usize| self.markers.contains(&position) && !closing.contains(&self.texts[position]);
        let call = reading.calls.first()?.restart_at.saturating_sub(1);
        Some(call.checked_sub(1).filter(|&before| opens_calls(before)).unwrap_or(call))
    }
}

/// The length of `bytes` less the start of a character at their end.
fn without_unfinished_character(bytes: &[u8]) -> usize {
    let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let may_finish = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
    bytes.len() - if may_finish { tail.len() } else { 0 }
}

/// Finds texts in an output, one after another.
struct Search {
    output: Vec<u8>,
    /// Where each token begins in the output.
    starts: Vec<usize>,
    /// How far the texts so far have reached.
    from: usize,
}

impl Search {
    fn new(texts: &[String]) -> Self {
        let mut output = Vec::new();
        let mut starts = Vec::new();
        for text in texts {
            starts.push(output.len());
            output.extend_from_slice(text.as_bytes());
        }
        Self { output, starts, from: 0 }
    }

    /// The tokens that spell `text`. It comes in several pieces where markup stood within it.
    fn find(&mut self, text: &str) -> Vec<Range<usize>> {
        let mut rest = text.as_bytes();
        let mut pieces = Vec::new();
        while pieces.len() < MAX_PIECES
            && let Some(start) = self.start_of_longest_prefix(rest)
        {
            let length = shared_length(&self.output[start..], rest);
            self.from = start + length;
            rest = &rest[length..];
            pieces
                .push(self.first_token_of(start)..self.starts.partition_point(|&begins| begins < self.from));
        }
        pieces
    }

    /// Where the most of `text` is found, to within a factor of two.
    fn start_of_longest_prefix(&self, text: &[u8]) -> Option<usize> {
        let mut length = text.len();
        while length > 0 {
            let matches = memmem::find_iter(&self.output[self.from..], &text[..length]);
            let mut starts = matches.map(|offset| self.from + offset);
            // A short answer is also found inside a marker, such as `think` in `</think>`.
            let is_distinctive = length > 32;
            if let Some(start) = starts.find(|&start| is_distinctive || self.begins_word(start)) {
                return Some(start);
            }
            length /= 2;
        }
        None
    }

    fn begins_word(&self, at: usize) -> bool {
        let before = self.output[..at].last();
        self.starts.binary_search(&at).is_ok()
            || before.is_some_and(|&byte| byte.is_ascii_whitespace() || byte == b'>')
    }

    /// The token that has this byte, or the first of those that its character is split among.
    fn first_token_of(&self, byte: usize) -> usize {
        let holder = self.starts.partition_point(|&begins| begins <= byte) - 1;
        self.starts.partition_point(|&begins| begins < self.starts[holder])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(tokens: &[&str], texts: &[&str]) -> Vec<Vec<(usize, usize)>> {
        let tokens: Vec<_> = tokens.iter().map(|&text| text.to_owned()).collect();
        let mut search = Search::new(&tokens);
        let ends = |tokens: Range<usize>| (tokens.start, tokens.end);
        texts.iter().map(|text| search.find(text).into_iter().map(ends).collect()).collect()
    }

    #[test]
    fn an_answer_is_found_after_the_reasoning_and_not_in_its_marker() {
        assert_eq!(found(&["think", "</think>", "think"], &["think", "think"]), [[(0, 1)], [(2, 3)]]);
    }

    #[test]
    fn text_around_a_call_is_found_in_pieces() {
        let tokens = ["\nOne", " moment.", "<call>", "{}", "</call>", "", "北", "京"];
        assert_eq!(found(&tokens, &["One moment.北京"]), [[(0, 2), (5, 8)]]);
    }

    #[test]
    fn a_character_waits_for_its_last_byte_unless_it_is_broken() {
        assert_eq!(without_unfinished_character(&"a北".as_bytes()[..3]), 1);
        assert_eq!(without_unfinished_character(b"a\xff"), 2);
    }
}
