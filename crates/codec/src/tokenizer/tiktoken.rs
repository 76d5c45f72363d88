//! Kimi's `tiktoken.model`, with the rules that Moonshot's tokenizer class keeps in code.

use base64::{Engine, prelude::BASE64_STANDARD};

use super::{
    Tokenizer,
    bpe::Bpe,
    markers::{AddedToken, Markers},
    split::{Matches, Pattern, Splitter, Step},
    vocabulary::Vocabulary,
};
use crate::folder;

const PATTERN: &str = concat!(
    r"[\p{Han}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"|\s*[\r\n]+",
    r"|\s+(?!\S)",
    r"|\s+",
);

/// This many ids after the last rank are markers, whether or not they are named.
const MARKER_SLOTS: u32 = 256;
/// Text is cut after every so many characters.
const SLICE_CHARACTERS: usize = 400_000;
/// A run of whitespace, or of anything else, is cut after so many characters.
const RUN_CHARACTERS: usize = 25_000;

/// Reads lines of a token in base64, a space and its rank.
pub(super) fn load(text: &str, named: Vec<AddedToken>) -> Result<Tokenizer, String> {
    let mut vocabulary = Vocabulary::default();
    let mut token = Vec::new();
    for (line, number) in text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty()) {
        token.clear();
        let rank = line.split_once(' ').and_then(|(encoded, rank)| {
            BASE64_STANDARD.decode_vec(encoded, &mut token).ok()?;
            rank.trim().parse().ok()
        });
        let rank =
            rank.ok_or_else(|| format!("line {number} is not a token and its rank; download it again"))?;
        vocabulary.add(rank, &token)?;
    }
    let bytes = std::array::from_fn(|byte| vocabulary.id(&[byte as u8]));
    if bytes.contains(&None) {
        return Err("some bytes have no token; download it again".into());
    }

    let slots = vocabulary.len() as u32..vocabulary.len() as u32 + MARKER_SLOTS;
    if named.is_empty() {
        return Err(
            "its markers are named by tokenizer_config.json; copy that from the model's repository".into()
        );
    }
    if let Some(stray) = named.iter().find(|token| !slots.contains(&token.id)) {
        let (ranks, id) = (slots.start, stray.id);
        return Err(format!(
            "it has {ranks} tokens, but tokenizer_config.json has a marker at {id}; download both again"
        ));
    }
    let markers = slots.map(|id| match named.iter().find(|token| token.id == id) {
        Some(token) => AddedToken::new(id, token.content.clone(), token.special),
        None => AddedToken::new(id, format!("<|reserved_token_{id}|>"), true),
    });

    Ok(Tokenizer {
        markers: Markers::new(markers.collect(), &mut vocabulary)?,
        vocabulary,
        splitter: Splitter(vec![Step::Split(Pattern::new(PATTERN)?, Matches::Kept)]),
        bpe: Bpe {
            bytes,
            starts_from_characters: false,
            unknown: None,
            takes_whole_pieces: true,
            merges: None,
        },
        cuts_long_text: true,
        strips_first_space: false,
        fingerprint: folder::fingerprint(text),
    })
}

/// Where Moonshot's tokenizer cuts a text before it looks for markers. We need no cuts, but they change the ids.
pub(super) fn cuts(text: &str) -> Vec<usize> {
    let mut cuts = Vec::new();
    if text.len() <= RUN_CHARACTERS {
        return cuts;
    }
    let (mut slice, mut run, mut in_space) = (0, 0, false);
    for (at, character) in text.char_indices() {
        let is_space = crate::template::is_space(character);
        run = if is_space == in_space { run } else { 0 };
        if slice == SLICE_CHARACTERS || run == RUN_CHARACTERS {
            cuts.push(at);
            (slice, run) = (slice % SLICE_CHARACTERS, 0);
        }
        (slice, run, in_space) = (slice + 1, run + 1, is_space);
    }
    cuts
}
