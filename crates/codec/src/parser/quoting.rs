//! The two places where a marker is only being quoted: JSON strings and Markdown code fences.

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

/// Follows whether prose is inside a code fence.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Fence {
    pub(super) open: bool,
    /// Backticks at the start of this line, or `PAST_START` once anything else has come.
    backticks: u8,
}

const PAST_START: u8 = u8::MAX;

impl Fence {
    /// Returns whether a fence closed in `text`.
    #[inline]
    pub(super) fn advance(&mut self, text: &str) -> bool {
        if self.backticks == PAST_START && text.bytes().all(|byte| byte != b'\n') {
            return false;
        }
        let mut closed = false;
        for byte in text.bytes() {
            self.backticks = match (self.backticks, byte) {
                (_, b'\n') | (0, b' ' | b'\t') => 0,
                (count @ (0 | 1), b'`') => count + 1,
                (2, b'`') => {
                    closed |= self.open;
                    self.open = !self.open;
                    PAST_START
                }
                _ => PAST_START,
            };
        }
        closed
    }
}
