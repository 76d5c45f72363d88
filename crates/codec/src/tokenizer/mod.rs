//! Text to ids and back, for byte-pair vocabularies.
//!
//! Text is cut at markers, each stretch between them is normalized and split into pieces, and each piece is
//! merged into tokens. Splitting never backtracks, and merging a piece of n bytes takes O(n log n).

mod ascii;
mod bpe;
mod cache;
mod characters;
mod json;
mod markers;
mod pieces;
mod recent;
mod split;
mod tiktoken;
mod vocabulary;
mod windows;

use std::{
    fmt,
    ops::Range,
    path::Path,
    sync::{Mutex, MutexGuard},
};

use self::{
    bpe::{Bpe, Merger},
    markers::Markers,
    recent::RecentPieces,
    split::Splitter,
    vocabulary::Vocabulary,
};
pub(crate) use self::{cache::StretchCache, pieces::Pieces};
use crate::{Error, folder};

/// The longest text that is encoded, about 16 million tokens.
pub(crate) const MAX_TEXT_BYTES: usize = 64 << 20;

/// A model's vocabulary. It adds no token of its own, as the chat template writes any that opens a prompt.
pub struct Tokenizer {
    vocabulary: Vocabulary,
    markers: Markers,
    splitter: Splitter,
    bpe: Bpe,
    recent: Mutex<RecentPieces>,
    /// Whether long text is cut first, as Moonshot's tokenizer does.
    cuts_long_text: bool,
    /// Whether encoding puts a space before the text, which decoding takes away.
    strips_first_space: bool,
    fingerprint: String,
}

impl Tokenizer {
    /// Loads `tiktoken.model` from a model's folder, or else `tokenizer.json`.
    pub fn open(folder: &Path) -> Result<Self, Error> {
        folder::check(folder)?;
        let config = folder::read_json(&folder.join("tokenizer_config.json"))?;
        let named = markers::from_config(&config);
        let path = folder.join("tiktoken.model");
        if let Some(text) = folder::read_text(&path)? {
            return tiktoken::load(&text, named).map_err(|reason| Error::file(&path, reason));
        }
        let path = folder.join("tokenizer.json");
        let text = folder::read_text(&path)?.ok_or_else(|| Error::NoVocabulary(folder.into()))?;
        json::load(&text, named).map_err(|reason| Error::file(&path, reason))
    }

    /// Encodes as the model's own tokenizer does: a marker's spelling is that marker, wherever it stands.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Error> {
        self.encode_marked(text, Some(text), self.cuts(text), None)
    }

    /// Encodes with markers off, so that their spellings are ordinary text.
    pub fn encode_text(&self, text: &str) -> Result<Vec<u32>, Error> {
        self.encode_marked(text, None, self.cuts(text), None)
    }

    /// The text of these ids, markers included. Broken UTF-8 becomes U+FFFD.
    pub fn decode(&self, ids: &[u32]) -> Result<String, Error> {
        let mut bytes = Vec::new();
        for &id in ids {
            bytes.extend_from_slice(self.bytes(id).ok_or(Error::UnknownId(id))?);
        }
        let stripped = bytes.strip_prefix(b" ").filter(|_| self.strips_first_space);
        Ok(String::from_utf8_lossy(stripped.unwrap_or(&bytes)).into_owned())
    }

    /// What a token adds to running text, which may be part of a character. For a marker, its spelling.
    pub fn bytes(&self, id: u32) -> Option<&[u8]> {
        self.vocabulary.bytes(id)
    }

    /// Whether this id is an added token, rather than one that text merges into.
    pub fn is_marker(&self, id: u32) -> bool {
        self.markers.contains(id)
    }

    /// The id of the marker with this spelling.
    pub fn marker_id(&self, spelling: &str) -> Option<u32> {
        self.markers.id(spelling)
    }

    /// One more than the highest id.
    #[expect(clippy::len_without_is_empty, reason = "a vocabulary is never empty")]
    pub fn len(&self) -> usize {
        self.vocabulary.len()
    }

    pub(crate) fn fingerprint(&self) -> &str {
        &self.fingerprint
    }

    /// Whether this id is a control token, which servers leave out of the text.
    pub(crate) fn is_special(&self, id: u32) -> bool {
        self.markers.is_special(id)
    }

    /// Where `text` spells added tokens.
    pub(crate) fn marker_spans(&self, text: &str) -> impl Iterator<Item = Range<usize>> {
        self.markers.spans(text)
    }

    pub(crate) fn marker_spellings(&self) -> impl Iterator<Item = &str> {
        self.markers.spellings()
    }

    /// [`Self::encode`], which does not encode again what is in `cache`.
    pub(crate) fn encode_cached(&self, text: &str, cache: Option<&StretchCache>) -> Result<Vec<u32>, Error> {
        self.encode_marked(text, Some(text), self.cuts(text), cache)
    }

    /// Encodes `text` with markers only where `masked`, which has as many bytes, spells them.
    ///
    /// Unlike the model's own tokenizer it never cuts a marker in two, so that no length of text can undo one.
    pub(crate) fn encode_guarded(
        &self,
        text: &str,
        masked: &str,
        cache: Option<&StretchCache>,
    ) -> Result<Vec<u32>, Error> {
        let mut cuts = self.cuts(text);
        let mut spans = self.markers.spans(masked).peekable();
        cuts.retain(|&cut| {
            while spans.next_if(|span| span.end <= cut).is_some() {}
            spans.peek().is_none_or(|span| cut <= span.start)
        });
        self.encode_marked(text, Some(masked), cuts, cache)
    }

    /// Whether the ids of `text` from the marker at `place` on are those of that part alone, and `text` is short
    /// enough to have any.
    pub(crate) fn encodes_alone(&self, text: &str, place: usize) -> bool {
        text.len() <= MAX_TEXT_BYTES && self.cuts(text).last().is_none_or(|&cut| cut < place)
    }

    fn cuts(&self, text: &str) -> Vec<usize> {
        if self.cuts_long_text { tiktoken::cuts(text) } else { Vec::new() }
    }

    fn encode_marked(
        &self,
        text: &str,
        masked: Option<&str>,
        cuts: Vec<usize>,
        cache: Option<&StretchCache>,
    ) -> Result<Vec<u32>, Error> {
        if text.len() > MAX_TEXT_BYTES {
            let limit = MAX_TEXT_BYTES >> 20;
            return Err(Error::TooLarge(format!("the text is longer than {limit} MiB; shorten it")));
        }
        let mut ids = Vec::with_capacity(text.len() / 4);
        // Going without the recent pieces is faster than waiting for another thread's long text.
        let recent = self.recent.try_lock().ok();
        let mut encoder = Encoder { tokenizer: self, merger: Merger::default(), recent, cache };
        let mut start = 0;
        for end in cuts.into_iter().chain([text.len()]) {
            let chunk = &text[start..end];
            let masked = masked.map_or(&[][..], |masked| &masked.as_bytes()[start..end]);
            let mut done = 0;
            for (span, id) in self.markers.find(chunk, masked) {
                encoder.stretch(&chunk[done..span.start.max(done)], start + done == 0, &mut ids);
                ids.push(id);
                done = done.max(span.end);
            }
            encoder.stretch(&chunk[done..], start + done == 0, &mut ids);
            start = end;
        }
        Ok(ids)
    }

    /// Whether `text` spells every marker that `masked` does, in the same place.
    pub(crate) fn fits(&self, text: &str, masked: &str) -> bool {
        text.len() == masked.len()
            && self.markers.spans(masked).all(|span| text.get(span.clone()) == masked.get(span))
    }
}

/// What one text is encoded with.
struct Encoder<'a> {
    tokenizer: &'a Tokenizer,
    merger: Merger,
    recent: Option<MutexGuard<'a, RecentPieces>>,
    cache: Option<&'a StretchCache>,
}

impl Encoder<'_> {
    /// Appends the ids of the text between two markers.
    fn stretch(&mut self, stretch: &str, opens_text: bool, ids: &mut Vec<u32>) {
        // Some vocabularies put a space before the first stretch alone, so that one is not cached.
        match self.cache.filter(|_| !opens_text) {
            Some(cache) => cache.append(stretch, ids, |ids| self.split_and_merge(stretch, opens_text, ids)),
            None => self.split_and_merge(stretch, opens_text, ids),
        }
    }

    fn split_and_merge(&mut self, stretch: &str, opens_text: bool, ids: &mut Vec<u32>) {
        self.tokenizer.splitter.split(stretch, opens_text, &mut |text, piece| {
            let recent = self.recent.as_ref();
            if !recent.is_some_and(|recent| recent.append(text.as_bytes(), piece.clone(), ids)) {
                self.merge(text, piece, ids);
            }
        });
    }

    #[inline(never)]
    fn merge(&mut self, text: &str, piece: Range<usize>, ids: &mut Vec<u32>) {
        let Tokenizer { bpe, vocabulary, .. } = self.tokenizer;
        let start = ids.len();
        bpe.encode(&text[piece.clone()], vocabulary, &mut self.merger, ids);
        if let Some(recent) = &mut self.recent {
            recent.keep(text.as_bytes(), piece, &ids[start..]);
        }
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Tokenizer").field("len", &self.len()).finish_non_exhaustive()
    }
}
