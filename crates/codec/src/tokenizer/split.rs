//! Normalizing text, and splitting it into the pieces that are merged one by one.

use std::{borrow::Cow, ops::Range};

use regex_automata::{Anchored, Input, meta::Regex};
use serde::Deserialize;
use unicode_normalization::{IsNormalized, UnicodeNormalization, is_nfc_quick};

use super::{ascii::AsciiTable, windows::WindowSplitter};

/// The one use that split patterns have for look-ahead: a run of whitespace leaves its last character to
/// the word after it.
const SPACES_BEFORE_WORD: &str = r"|\s+(?!\S)|";

/// Steps that each turn a piece into any number of pieces.
pub(super) struct Splitter(pub(super) Vec<Step>);

pub(super) enum Step {
    Nfc,
    Nfkc,
    Replace(String, String),
    Prepend(String),
    /// Puts a space before a piece that has none.
    PrefixSpace {
        /// Whether to leave out pieces that follow a marker or another piece.
        first_only: bool,
    },
    Split(Pattern, Matches),
}

/// What a split does with the text that its pattern matches.
#[derive(Clone, Copy, PartialEq, Deserialize)]
pub(super) enum Matches {
    Isolated,
    Removed,
    MergedWithPrevious,
    MergedWithNext,
    /// Isolated, and all else removed.
    #[serde(skip)]
    Kept,
}

impl Splitter {
    /// Emits each piece as a range of the text that it stands in.
    pub(super) fn split(&self, text: &str, opens_text: bool, emit: &mut impl FnMut(&str, Range<usize>)) {
        apply(&self.0, text, opens_text, emit);
    }
}

fn apply(steps: &[Step], text: &str, mut first: bool, emit: &mut impl FnMut(&str, Range<usize>)) {
    if text.is_empty() {
        return;
    }
    let Some((step, rest)) = steps.split_first() else { return emit(text, 0..text.len()) };
    let changed: Cow<'_, str> = match step {
        Step::Nfc if is_nfc_quick(text.chars()) == IsNormalized::Yes => text.into(),
        Step::Nfc => text.nfc().collect(),
        Step::Nfkc => text.nfkc().collect(),
        Step::Replace(from, to) => text.replace(from, to).into(),
        Step::Prepend(prefix) => [prefix, text].concat().into(),
        Step::PrefixSpace { first_only } if text.starts_with(' ') || (*first_only && !first) => text.into(),
        Step::PrefixSpace { .. } => [" ", text].concat().into(),
        Step::Split(pattern, matches) if rest.is_empty() => {
            return pattern.split(text, *matches, |piece| emit(text, piece));
        }
        Step::Split(pattern, matches) => {
            return pattern.split(text, *matches, |piece| {
                apply(rest, &text[piece], first, emit);
                first = false;
            });
        }
    };
    apply(rest, &changed, first, emit);
}

/// A split pattern, run by a finite automaton so that no input makes it backtrack.
pub(super) struct Pattern {
    regex: Regex,
    ascii: Option<Box<AsciiTable>>,
    windows: Option<WindowSplitter>,
}

impl Pattern {
    /// The index of the alternative whose last character only stands for a look-ahead.
    const LOOKS_AHEAD: usize = 1;

    pub(super) fn new(source: &str) -> Result<Self, String> {
        // These two possessive forms match what the plain ones do, as the classes beside them are disjoint.
        let plain = source.replace(r"\p{L}\p{N}]?+\p{L}", r"\p{L}\p{N}]?\p{L}");
        let plain = plain.replace(r"[^\s\p{L}\p{N}]++[\r\n]*", r"[^\s\p{L}\p{N}]+[\r\n]*");
        let unsupported = format!("its split pattern `{source}` needs backtracking, which is not supported");
        if ["]?+", "]++", "]*+", "}++", "}*+", "s++"].iter().any(|possessive| plain.contains(possessive)) {
            return Err(unsupported);
        }
        let alternatives = match plain.split_once(SPACES_BEFORE_WORD) {
            Some((before, after)) => vec![format!(r"{before}|\s+\z"), r"\s+\s".into(), after.into()],
            None => vec![plain],
        };
        // Unicode's letter classes make many states, and a cache that overflows is many times slower.
        let config = Regex::config().hybrid_cache_capacity(8 << 20);
        let regex = Regex::builder().configure(config).build_many(&alternatives).map_err(|_| unsupported)?;
        let ascii = AsciiTable::new(&alternatives, Self::LOOKS_AHEAD).map(Box::new);
        Ok(Self { regex, ascii, windows: WindowSplitter::for_pattern(source) })
    }

    pub(super) fn literal(text: &str) -> Result<Self, String> {
        Self::new(
            &text.chars().map(|character| format!(r"\x{{{:x}}}", u32::from(character))).collect::<String>(),
        )
    }

    #[inline]
    fn find(&self, text: &str, from: usize) -> Option<Range<usize>> {
        let length = self.ascii.as_ref().and_then(|table| table.match_length(&text.as_bytes()[from..]));
        length.map(|length| from..from + length).or_else(|| self.search(text, from))
    }

    fn search(&self, text: &str, from: usize) -> Option<Range<usize>> {
        // Most patterns match everywhere, and an anchored search need not run backwards to find its start.
        let input = Input::new(text).range(from..);
        let (start, end, alternative) = match self.regex.search_half(&input.clone().anchored(Anchored::Yes)) {
            Some(found) => (from, found.offset(), found.pattern()),
            None => self.regex.search(&input).map(|found| (found.start(), found.end(), found.pattern()))?,
        };
        let looks_ahead = alternative.as_usize() == Self::LOOKS_AHEAD;
        Some(start..if looks_ahead { text.floor_char_boundary(end - 1) } else { end })
    }

    /// Emits no empty piece.
    fn split(&self, text: &str, matches: Matches, mut emit: impl FnMut(Range<usize>)) {
        if let Some(windows) = self.windows.filter(|_| matches!(matches, Matches::Isolated | Matches::Kept)) {
            return self.split_by_windows(text, windows, emit);
        }
        let mut done = 0;
        let mut from = 0;
        while from < text.len()
            && let Some(found) = self.find(text, from)
        {
            from = if found.is_empty() { text.ceil_char_boundary(found.end + 1) } else { found.end };
            let (before, end) = match matches {
                Matches::MergedWithPrevious => (done..found.end, found.end),
                Matches::MergedWithNext => (done..found.start, found.start),
                _ => (done..found.start, found.end),
            };
            if matches != Matches::Kept && !before.is_empty() {
                emit(before);
            }
            if matches!(matches, Matches::Isolated | Matches::Kept) && !found.is_empty() {
                emit(found);
            }
            done = end;
        }
        if matches != Matches::Kept && done < text.len() {
            emit(done..text.len());
        }
    }

    /// These patterns match everywhere, so each piece starts where the last one ends.
    fn split_by_windows(&self, text: &str, windows: WindowSplitter, mut emit: impl FnMut(Range<usize>)) {
        let mut done = 0;
        while done < text.len() {
            let window = done;
            let mut ends = windows.ends(&text.as_bytes()[window..]);
            if ends == 0 {
                done = match windows.chinese_length(&text[window..]) {
                    Some(length) => window + length,
                    None => self.find(text, window).map_or(text.len(), |found| found.end),
                };
                emit(window..done);
            }
            while ends != 0 {
                let end = window + ends.trailing_zeros() as usize;
                emit(done..end);
                done = end;
                ends &= ends - 1;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{
        prelude::*,
        test_runner::{RngSeed, TestRunner},
    };

    use super::{Matches, Pattern};
    use crate::tokenizer::{
        json::GPT2_PATTERN,
        tiktoken,
        windows::{CL100K_PATTERN, QWEN_PATTERN},
    };

    #[test]
    fn windows_split_as_the_regex_does() {
        let words = "[a-z]{1,5}|[A-Z]{1,3}|[0-9]{1,8}| {1,3}|[ \t\r\n\x0b\x0c]{1,4}|[(.'@`{/:\x1c\x7f]{1,2}";
        let texts = [
            format!("({words}){{0,90}}"),
            format!("({words}|'[sSt]|'ll|'re|[éſ北\u{a0}\u{301}²]){{0,90}}"),
            format!("({words}|[北京一\u{9fff}㐀々〇，。、：；？！（）“”《》 ]{{1,9}}){{0,30}}"),
        ];
        for source in [tiktoken::PATTERN, CL100K_PATTERN, QWEN_PATTERN] {
            let pattern = Pattern::new(source).unwrap();
            assert!(pattern.windows.unwrap().ends(&b"one two ".repeat(8)) != 0);
            let agrees = |text: String| {
                let mut done = 0;
                pattern.split(&text, Matches::Isolated, |piece| {
                    assert_eq!(Some(piece.clone()), pattern.search(&text, done), "{text:?}");
                    done = piece.end;
                });
                prop_assert_eq!(done, text.len());
                Ok(())
            };
            for texts in &texts {
                let config =
                    ProptestConfig { rng_seed: RngSeed::Fixed(7), ..ProptestConfig::with_cases(400) };
                TestRunner::new(config).run(&texts.as_str(), agrees).unwrap();
            }
        }
    }

    #[test]
    fn the_ascii_table_finds_what_the_regex_finds() {
        for source in [tiktoken::PATTERN, GPT2_PATTERN, r"\p{N}{1,3}", r"a*|ab"] {
            let pattern = Pattern::new(source).unwrap();
            assert!(pattern.ascii.is_some(), "{source}");
            let config = ProptestConfig { rng_seed: RngSeed::Fixed(7), ..ProptestConfig::with_cases(500) };
            let agrees = |text: String| {
                for (from, _) in text.char_indices() {
                    prop_assert_eq!(pattern.find(&text, from), pattern.search(&text, from));
                }
                Ok(())
            };
            TestRunner::new(config).run(&"[ \t\r\nabelrsSL'1.(éſ北\u{a0}\u{301}]{0,24}", agrees).unwrap();
        }
    }
}
