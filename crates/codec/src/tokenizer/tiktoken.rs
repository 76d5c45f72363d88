//! Kimi's `tiktoken.model`, with the rules that Moonshot's tokenizer class keeps in code.

use std::sync::Mutex;

use base64::{Engine, prelude::BASE64_STANDARD};

use super::{
    Tokenizer,
    bpe::{Bpe, Merges},
    characters::WholeCharacters,
    markers::{AddedToken, Markers},
    split::{Matches, Pattern, Splitter, Step},
    vocabulary::Vocabulary,
};
use crate::folder;

pub(super) const PATTERN: &str = concat!(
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
        let ranks = slots.start;
        let id = stray.id;
        return Err(format!(
            "it has {ranks} tokens, but tokenizer_config.json has a marker at {id}; download both again"
        ));
    }
    let markers = slots.map(|id| match named.iter().find(|token| token.id == id) {
        Some(token) => AddedToken::new(id, token.content.clone(), token.special),
        None => AddedToken::new(id, format!("<|reserved_token_{id}|>"), true),
    });

    let merges = Merges::Spelled(WholeCharacters::new(&vocabulary));
    Ok(Tokenizer {
        markers: Markers::new(markers.collect(), &mut vocabulary)?,
        vocabulary,
        splitter: Splitter(vec![Step::Split(Pattern::new(PATTERN)?, Matches::Kept)]),
        bpe: Bpe { bytes, starts_from_characters: false, unknown: None, takes_whole_pieces: true, merges },
        recent: Mutex::default(),
        cuts_long_text: true,
        strips_first_space: false,
        fingerprint: folder::fingerprint(text),
    })
}

/// Where Moonshot's tokenizer cuts a text before it looks for markers. We need no cuts, but they change the ids.
pub(super) fn cuts(text: &str) -> Vec<usize> {
    if may_have_long_run(text) { cuts_of_runs_and_slices(text) } else { cuts_of_slices(text) }
}

/// A long run covers one of these blocks, and most show in their first few bytes that they are no run.
fn may_have_long_run(text: &str) -> bool {
    text.as_bytes()
        .chunks_exact(RUN_CHARACTERS / 2)
        .any(|block| !(block.iter().any(u8::is_ascii_whitespace) && block.iter().any(u8::is_ascii_graphic)))
}

fn cuts_of_slices(text: &str) -> Vec<usize> {
    let mut cuts = Vec::new();
    let mut rest = text.chars();
    // Unlike that of `char_indices`, this `nth` skips whole blocks.
    while rest.nth(SLICE_CHARACTERS - 1).is_some() && !rest.as_str().is_empty() {
        cuts.push(text.len() - rest.as_str().len());
    }
    cuts
}

fn cuts_of_runs_and_slices(text: &str) -> Vec<usize> {
    let mut cuts = Vec::new();
    let mut slice = 0;
    let mut run = 0;
    let mut in_space = false;
    for (at, character) in text.char_indices() {
        let is_space = crate::template::is_space(character);
        if is_space != in_space {
            run = 0;
        }
        if slice == SLICE_CHARACTERS || run == RUN_CHARACTERS {
            cuts.push(at);
            slice %= SLICE_CHARACTERS;
            run = 0;
        }
        slice += 1;
        run += 1;
        in_space = is_space;
    }
    cuts
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), ..ProptestConfig::with_cases(24) })]

        #[test]
        fn cuts_are_the_same_when_runs_are_ruled_out_first(
            parts in vec((select(&["a b", "é 北", "a b ", "x", " ", "\u{a0}"][..]), select(&[24_999, 25_001, 70_000, 200_000][..])), 1..4),
        ) {
            let text: String = parts.iter().map(|(unit, count)| unit.repeat(*count)).collect();
            prop_assert_eq!(cuts(&text), cuts_of_runs_and_slices(&text));
        }
    }
}
