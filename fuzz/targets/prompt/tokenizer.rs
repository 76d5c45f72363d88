//! Text decodes to itself, and its ids are those of a backtracking regex and the textbook's merging.

use std::collections::HashMap;
use std::fs;
use std::sync::LazyLock;

use base64::{Engine, prelude::BASE64_STANDARD};
use fancy_regex::Regex;
use libfuzzer_sys::arbitrary::{Result, Unstructured};
use truetoken_codec::Tokenizer;
use truetoken_fuzz::text;
use truetoken_testkit::{toy_kimi, toy_plain};

const WORDS: [&str; 24] = [
    "the",
    " think",
    "Hello",
    "aaaa",
    "abab",
    "'s",
    "'LL",
    "'ſ",
    "  ",
    "\r\n",
    "\u{a0}",
    "\u{3000}",
    "\u{85}",
    "1234",
    "٣",
    "é",
    "É",
    "\u{301}",
    "ǅ",
    "北京",
    "々",
    "🦀",
    "<|im_end|>",
    "<|im_",
];

/// Kimi's split pattern, in the form that needs backtracking.
static PATTERN: LazyLock<Regex> = LazyLock::new(|| {
    let (upper, lower) =
        (r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]");
    let (lead, clitic) = (r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?");
    let words = format!("{lead}{upper}*{lower}+{clitic}|{lead}{upper}+{lower}*{clitic}");
    let rest = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    Regex::new(&format!(r"\p{{Han}}+|{words}|{rest}")).unwrap()
});

/// Every pair of bytes in a scrambled order, so that a split in the wrong place shows, and then longer runs.
static RANKS: LazyLock<HashMap<Vec<u8>, u32>> = LazyLock::new(|| {
    let bytes = (0..=u8::MAX).map(|byte| vec![byte]);
    let pairs = (0..=u16::MAX).map(|pair| pair.wrapping_mul(40_503).to_be_bytes().to_vec());
    let runs = (3..20)
        .flat_map(|length| ["a", "ab", "ba", " "].map(|unit| unit.bytes().cycle().take(length).collect()));
    bytes.chain(pairs).chain(runs).zip(0..).collect()
});

static TOKENIZERS: LazyLock<[Tokenizer; 2]> = LazyLock::new(|| {
    let mut ranks = Vec::from_iter(RANKS.iter());
    ranks.sort_by_key(|(_, rank)| **rank);
    let lines = ranks.iter().map(|(token, rank)| format!("{} {rank}\n", BASE64_STANDARD.encode(token)));
    let kimi = toy_kimi();
    fs::write(kimi.path().join("tiktoken.model"), String::from_iter(lines)).unwrap();
    let config = format!(r#"{{"added_tokens_decoder": {{"{}": {{"content": "<|im_end|>"}}}}}}"#, RANKS.len());
    fs::write(kimi.path().join("tokenizer_config.json"), config).unwrap();
    [kimi, toy_plain()].map(|folder| Tokenizer::open(folder.path()).unwrap())
});

fn merged(piece: &[u8]) -> Vec<u32> {
    if let Some(&rank) = RANKS.get(piece) {
        return vec![rank];
    }
    let mut edges = Vec::from_iter(0..=piece.len());
    let rank = |from: usize, to: usize| RANKS.get(&piece[from..to]).copied();
    while let Some((_, at)) =
        (2..edges.len()).filter_map(|at| Some((rank(edges[at - 2], edges[at])?, at))).min()
    {
        edges.remove(at - 1);
    }
    edges.windows(2).map(|edge| RANKS[&piece[edge[0]..edge[1]]]).collect()
}

fn reference(text: &str) -> Vec<u32> {
    PATTERN.find_iter(text).flat_map(|piece| merged(piece.unwrap().as_str().as_bytes())).collect()
}

pub fn check(input: &mut Unstructured) -> Result<()> {
    let text = text(input, &WORDS, 255)?;
    for tokenizer in &*TOKENIZERS {
        let plain = tokenizer.encode_text(&text).unwrap();
        assert!(!plain.iter().any(|&id| tokenizer.is_marker(id)), "{text:?}");
        assert_eq!(tokenizer.decode(&plain).unwrap(), text);
        assert_eq!(tokenizer.decode(&tokenizer.encode(&text).unwrap()).unwrap(), text);
    }
    let kimi = &TOKENIZERS[0];
    assert_eq!(kimi.encode_text(&text).unwrap(), reference(&text), "{text:?}");
    if !text.contains("<|reserved_token_") {
        let stretches = Vec::from_iter(text.split("<|im_end|>").map(reference));
        assert_eq!(kimi.encode(&text).unwrap(), stretches.join(&(RANKS.len() as u32)), "{text:?}");
    }
    Ok(())
}
