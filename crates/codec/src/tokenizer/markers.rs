//! Added tokens, which are found by their spelling before anything else happens to the text.

use std::ops::Range;

use aho_corasick::{AhoCorasick, MatchKind};
use foldhash::HashMap;
use serde::Deserialize;
use serde_json::Value;

use super::vocabulary::Vocabulary;

/// An added token, as `tokenizer.json` and `tokenizer_config.json` describe it.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct AddedToken {
    pub(super) id: u32,
    pub(super) content: String,
    /// Whether decoders skip it when asked to.
    pub(super) special: bool,
    /// Whether it swallows the whitespace before it.
    lstrip: bool,
    /// Whether it swallows the whitespace after it.
    rstrip: bool,
    /// Whether it counts only where no word touches it.
    single_word: bool,
}

impl AddedToken {
    pub(super) fn new(id: u32, content: String, special: bool) -> Self {
        Self { id, content, special, ..Self::default() }
    }
}

/// The tokens that `tokenizer_config.json` names.
pub(super) fn from_config(config: &Value) -> Vec<AddedToken> {
    let named = config["added_tokens_decoder"].as_object().into_iter().flatten();
    named
        .filter_map(|(id, token)| {
            Some(AddedToken { id: id.parse().ok()?, ..AddedToken::deserialize(token).ok()? })
        })
        .collect()
}

pub(super) struct Markers {
    tokens: Vec<AddedToken>,
    finder: AhoCorasick,
    by_spelling: HashMap<String, u32>,
    /// For each id, whether it is special.
    by_id: HashMap<u32, bool>,
}

impl Markers {
    /// Also adds the tokens to the vocabulary, for decoding.
    pub(super) fn new(mut tokens: Vec<AddedToken>, vocabulary: &mut Vocabulary) -> Result<Self, String> {
        tokens.retain(|token| !token.content.is_empty());
        for token in &tokens {
            vocabulary.add_hidden(token.id, token.content.as_bytes())?;
        }
        let spellings = tokens.iter().map(|token| &token.content);
        let finder = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(spellings);
        Ok(Self {
            finder: finder.map_err(|error| error.to_string())?,
            by_spelling: tokens.iter().rev().map(|token| (token.content.clone(), token.id)).collect(),
            by_id: tokens.iter().map(|token| (token.id, token.special)).collect(),
            tokens,
        })
    }

    pub(super) fn contains(&self, id: u32) -> bool {
        self.by_id.contains_key(&id)
    }

    pub(super) fn is_special(&self, id: u32) -> bool {
        self.by_id.get(&id) == Some(&true)
    }

    pub(super) fn id(&self, spelling: &str) -> Option<u32> {
        self.by_spelling.get(spelling).copied()
    }

    pub(super) fn spellings(&self) -> impl Iterator<Item = &str> {
        self.tokens.iter().map(|token| token.content.as_str())
    }

    /// Where markers are spelled.
    pub(super) fn spans(&self, text: &str) -> impl Iterator<Item = Range<usize>> {
        self.finder.find_iter(text).map(|found| found.range())
    }

    /// The markers that `masked` spells, each with the span of `text` that it replaces.
    pub(super) fn find(&self, text: &str, masked: &[u8]) -> impl Iterator<Item = (Range<usize>, u32)> {
        self.finder.find_iter(masked).filter_map(move |found| {
            let token = &self.tokens[found.pattern()];
            let before = text.get(..found.start())?;
            let after = text.get(found.end()..)?;
            if token.single_word && (before.ends_with(in_word) || after.starts_with(in_word)) {
                return None;
            }
            let before = if token.lstrip { before.trim_end() } else { before };
            let after = if token.rstrip { after.trim_start() } else { after };
            Some((before.len()..text.len() - after.len(), token.id))
        })
    }
}

fn in_word(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}
