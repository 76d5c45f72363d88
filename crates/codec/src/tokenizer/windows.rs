//! Splits ASCII text 64 bytes at a time, for the split patterns that most open models have.
//!
//! A window's bytes are sorted into classes, with one bit for each byte. Where a piece starts then depends only on
//! the classes of its neighbours, so a few shifts find all the starts, with no branch for each piece to mispredict.

use wide::i8x16;

use super::tiktoken;

const WINDOW: usize = 64;
const LANES: usize = 16;

/// Llama 3's and GLM's.
pub(super) const CL100K_PATTERN: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
pub(super) const QWEN_PATTERN: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

/// What those patterns differ in, apart from contractions and rare characters.
#[derive(Clone, Copy)]
pub(super) struct WindowSplitter {
    splits_camel_case: bool,
    groups_three_digits: bool,
    /// Whether a run of Chinese characters is a piece by itself.
    isolates_han: bool,
}

impl WindowSplitter {
    pub(super) fn for_pattern(source: &str) -> Option<Self> {
        let is_kimi = source == tiktoken::PATTERN;
        let groups_three_digits = is_kimi || source == CL100K_PATTERN;
        let splitter = Self { splits_camel_case: is_kimi, groups_three_digits, isolates_han: is_kimi };
        (groups_three_digits || source == QWEN_PATTERN).then_some(splitter)
    }

    /// The length of the piece that `text` opens with, in the commonest cases of Chinese prose: a run of characters,
    /// and the comma or stop before one.
    #[inline]
    pub(super) fn chinese_length(self, text: &str) -> Option<usize> {
        let mut characters = text.char_indices();
        let (_, first) = characters.next().filter(|_| self.isolates_han)?;
        if is_common_han(first) {
            let (end, next) = characters.find(|&(_, character)| !is_common_han(character))?;
            return (next.is_ascii() || is_chinese_punctuation(next)).then_some(end);
        }
        let (end, next) = characters.next()?;
        ((first == ' ' || is_chinese_punctuation(first)) && is_common_han(next)).then_some(end)
    }

    /// For `text` that opens with a piece, sets bit n if a piece ends after n bytes. It gives as many of the first
    /// pieces as it can be sure of, which may be none.
    #[inline]
    pub(super) fn ends(self, text: &[u8]) -> u64 {
        let Some(window) = text.first_chunk::<WINDOW>().filter(|window| window[..2].is_ascii()) else {
            return 0;
        };
        let classes = Classes::of(window);
        let symbols = classes.symbols() & !after(classes.symbols() | classes.spaces);
        let starts = symbols
            | self.word_starts(&classes, symbols)
            | self.number_starts(&classes)
            | classes.blank_starts();

        // How whitespace is split depends on what ends it, so that must be in sight.
        let visible = before_first(classes.non_ascii) & !classes.whitespace();
        let settled = visible.checked_ilog2().map_or(0, |last| (1 << last) - 1);
        let contractions = classes.apostrophes & starts & before(classes.letters());
        starts & settled & before_first(contractions) & !1
    }

    /// A word takes the blank or the lone symbol before it.
    fn word_starts(self, classes: &Classes, symbol_starts: u64) -> u64 {
        let bare = classes.letters() & !after(classes.letters() | classes.blanks | symbol_starts);
        if self.splits_camel_case { bare | classes.upper & after(classes.lower) } else { bare }
    }

    fn number_starts(self, classes: &Classes) -> u64 {
        let digits = classes.digits;
        if !self.groups_three_digits {
            return digits;
        }
        let third_in_a_row = digits & digits << 1 & digits << 2;
        let mut groups = digits & !after(digits);
        let mut starts = 0;
        while groups != 0 {
            starts |= groups;
            groups = groups << 3 & third_in_a_row;
        }
        starts
    }
}

/// Bit n stands for a window's byte n.
#[derive(Default)]
struct Classes {
    upper: u64,
    lower: u64,
    digits: u64,
    newlines: u64,
    /// All other whitespace.
    blanks: u64,
    /// Those of the blanks that are U+0020.
    spaces: u64,
    apostrophes: u64,
    non_ascii: u64,
}

impl Classes {
    #[inline]
    fn of(window: &[u8; WINDOW]) -> Self {
        let mut classes = Self::default();
        for (number, lanes) in window.as_chunks::<LANES>().0.iter().enumerate() {
            let bytes = i8x16::from(lanes.map(u8::cast_signed));
            let shift = number * LANES;
            classes.upper |= within(bytes, b'A', b'Z') << shift;
            classes.lower |= within(bytes, b'a', b'z') << shift;
            classes.digits |= within(bytes, b'0', b'9') << shift;
            classes.newlines |= (equal(bytes, b'\n') | equal(bytes, b'\r')) << shift;
            classes.blanks |= within(bytes, b'\t', b'\r') << shift;
            classes.spaces |= equal(bytes, b' ') << shift;
            classes.apostrophes |= equal(bytes, b'\'') << shift;
            classes.non_ascii |= u64::from(bytes.to_bitmask()) << shift;
        }
        classes.blanks = classes.blanks & !classes.newlines | classes.spaces;
        classes
    }

    fn letters(&self) -> u64 {
        self.upper | self.lower
    }

    fn whitespace(&self) -> u64 {
        self.blanks | self.newlines
    }

    fn symbols(&self) -> u64 {
        !(self.letters() | self.digits | self.whitespace())
    }

    /// Symbols take the newlines after them. Other whitespace is cut after its last newline, and before a last blank.
    fn blank_starts(&self) -> u64 {
        let taken = runs_from(self.newlines & after(self.symbols()), self.newlines);
        let free = self.whitespace() & !taken;
        let last_blanks = self.blanks & !before(self.whitespace());
        let closing_runs = runs_from(last_blanks.reverse_bits(), self.blanks.reverse_bits()).reverse_bits();
        free & !after(free) | closing_runs & after(self.newlines) | last_blanks
    }
}

fn is_common_han(character: char) -> bool {
    ('\u{4e00}'..='\u{9fff}').contains(&character)
}

fn is_chinese_punctuation(character: char) -> bool {
    matches!(
        character,
        '，' | '。' | '、' | '：' | '；' | '？' | '！' | '（' | '）' | '“' | '”' | '《' | '》'
    )
}

fn within(bytes: i8x16, first: u8, last: u8) -> u64 {
    let from_first = bytes.simd_gt(i8x16::splat(first.cast_signed() - 1));
    let past_last = bytes.simd_gt(i8x16::splat(last.cast_signed()));
    (from_first & !past_last).to_bitmask().into()
}

fn equal(bytes: i8x16, byte: u8) -> u64 {
    bytes.simd_eq(i8x16::splat(byte.cast_signed())).to_bitmask().into()
}

/// The bytes that directly follow one of these.
fn after(bytes: u64) -> u64 {
    bytes << 1
}

/// The bytes that directly precede one of these.
fn before(bytes: u64) -> u64 {
    bytes >> 1
}

/// All bytes before the first of these.
fn before_first(bytes: u64) -> u64 {
    !bytes & bytes.wrapping_sub(1)
}

/// The runs of `class` that open at `firsts`. The addition's carry runs along each.
fn runs_from(firsts: u64, class: u64) -> u64 {
    class & !class.wrapping_add(firsts)
}
