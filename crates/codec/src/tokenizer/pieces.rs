//! A prompt that is encoded piece by piece, with markers only in the pieces that are markup.

use super::{StretchCache, Tokenizer};
use crate::Error;

#[derive(Default)]
pub(crate) struct Pieces {
    pub(crate) text: String,
    /// The text, with all but its markup blanked out.
    masked: String,
    /// Where each piece ends.
    ends: Vec<usize>,
}

impl Pieces {
    pub(crate) fn push_markup(&mut self, markup: &str) {
        self.masked.push_str(markup);
        self.push(markup);
    }

    pub(crate) fn push_text(&mut self, text: &str) {
        self.masked.push_str(&"\0".repeat(text.len()));
        self.push(text);
    }

    fn push(&mut self, piece: &str) {
        self.text.push_str(piece);
        self.ends.push(self.text.len());
    }
}

impl Tokenizer {
    pub(crate) fn encode_pieces(
        &self,
        pieces: &Pieces,
        cache: Option<&StretchCache>,
    ) -> Result<Vec<u32>, Error> {
        let mut cuts = Vec::new();
        let mut start = 0;
        for &end in &pieces.ends {
            cuts.extend(self.cuts(&pieces.text[start..end]).into_iter().map(|cut| start + cut));
            cuts.push(end);
            start = end;
        }
        cuts.dedup();
        self.encode_marked(&pieces.text, Some(&pieces.masked), cuts, cache)
    }
}
