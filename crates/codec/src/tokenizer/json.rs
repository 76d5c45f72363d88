//! `tokenizer.json`, for byte-level and SentencePiece-style BPE.
//!
//! These files spell tokens in stand-in characters, such as `Ġ` or `▁` for a space, and translate the text to
//! match. We translate the tokens once instead, so that the table holds the bytes of running text.

use std::sync::Mutex;

use foldhash::{HashMap, HashMapExt, HashSet};
use serde::Deserialize;
use serde_json::Value;

use super::{
    Tokenizer,
    bpe::{Bpe, Merge, Merges, Unknown},
    markers::{AddedToken, Markers},
    split::{Matches, Pattern, Splitter, Step},
    vocabulary::Vocabulary,
};
use crate::folder;

/// What a `ByteLevel` step splits by, unless told not to.
pub(super) const GPT2_PATTERN: &str =
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
/// SentencePiece's space.
const METASPACE: &str = "▁";

#[derive(Deserialize)]
struct File {
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(default)]
    decoder: Value,
    model: Model,
}

#[derive(Deserialize)]
struct Model {
    vocab: HashMap<String, u32>,
    merges: Vec<Pair>,
    unk_token: Option<String>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    #[serde(default)]
    fuse_unk: bool,
    #[serde(default)]
    byte_fallback: bool,
    #[serde(default)]
    ignore_merges: bool,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Pair {
    Apart(String, String),
    /// The older form, with a space between the two.
    Spaced(String),
}

/// `named` adds the tokens that only `tokenizer_config.json` lists, as transformers does.
pub(super) fn load(text: &str, named: Vec<AddedToken>) -> Result<Tokenizer, String> {
    let File { mut added_tokens, normalizer, pre_tokenizer, decoder, model } =
        serde_json::from_str(text).map_err(|error| format!("it is not a BPE tokenizer: {error}"))?;
    if [&model.continuing_subword_prefix, &model.end_of_word_suffix]
        .into_iter()
        .flatten()
        .any(|affix| !affix.is_empty())
    {
        return Err("vocabularies that mark the parts of words are not supported".into());
    }
    let listed: HashSet<u32> = added_tokens.iter().map(|token| token.id).collect();
    added_tokens.extend(named.into_iter().filter(|token| !listed.contains(&token.id)));
    // Text must not merge into markup that `vocab` lists too. Added words and runs of spaces are no markup.
    let markup: HashSet<u32> =
        added_tokens.iter().filter(|token| is_markup(&token.content)).map(|token| token.id).collect();

    let stages = [flatten(&normalizer, "normalizers"), flatten(&pre_tokenizer, "pretokenizers")].concat();
    let byte_level = stages.iter().any(|stage| stage["type"] == "ByteLevel");
    let mut steps = Vec::new();
    if !byte_level {
        steps.push(Step::Replace(METASPACE.into(), " ".into()));
    }
    for stage in stages {
        add_steps(stage, byte_level, &mut steps)?;
    }

    let (mut vocabulary, bytes) = read_vocabulary(&model, byte_level, &markup)?;
    let unknown = model.unk_token.as_ref().and_then(|token| model.vocab.get(token));
    Ok(Tokenizer {
        markers: Markers::new(added_tokens, &mut vocabulary)?,
        vocabulary,
        splitter: Splitter(steps),
        bpe: Bpe {
            bytes,
            starts_from_characters: !byte_level,
            unknown: unknown.map(|&id| Unknown { id, fuses: model.fuse_unk }),
            takes_whole_pieces: model.ignore_merges,
            merges: Merges::Listed(merges(&model, &markup)?),
        },
        recent: Mutex::default(),
        cuts_long_text: false,
        strips_first_space: flatten(&decoder, "decoders").into_iter().any(strips_space),
        fingerprint: folder::fingerprint(text),
    })
}

fn is_markup(text: &str) -> bool {
    text.len() > 1 && text.contains(|character: char| character.is_ascii_punctuation())
}

fn strips_space(decoder: &Value) -> bool {
    (decoder["type"] == "Strip" && decoder["start"] != 0)
        || (decoder["type"] == "Metaspace" && prepend_scheme(decoder) != "never")
}

/// The tokens as the bytes of running text, and the token of each single byte.
fn read_vocabulary(
    model: &Model,
    byte_level: bool,
    markup: &HashSet<u32>,
) -> Result<(Vocabulary, [Option<u32>; 256]), String> {
    let mut vocabulary = Vocabulary::default();
    let mut byte_tokens = [None; 256];
    for (token, &id) in &model.vocab {
        let fallback = fallback_byte(token).filter(|_| model.byte_fallback);
        let spelled = match fallback {
            Some(byte) => Some(vec![byte]),
            None if byte_level => token.chars().map(byte_of).collect(),
            None => Some(token.replace(METASPACE, " ").into_bytes()),
        };
        if let Some(&[byte]) = spelled.as_deref()
            && byte_level != fallback.is_some()
        {
            byte_tokens[usize::from(byte)] = Some(id);
        }
        let can_be_merged_into = fallback.is_none() && !markup.contains(&id) && !token.contains(' ');
        match spelled {
            Some(spelled) if can_be_merged_into => vocabulary.add(id, &spelled)?,
            spelled => vocabulary.add_hidden(id, spelled.as_deref().unwrap_or(token.as_bytes()))?,
        };
    }
    if vocabulary.len() == 0 {
        return Err("its vocabulary is empty".into());
    }
    Ok((vocabulary, byte_tokens))
}

fn merges(model: &Model, markup: &HashSet<u32>) -> Result<HashMap<(u32, u32), Merge>, String> {
    let mut merges = HashMap::with_capacity(model.merges.len());
    for (pair, rank) in model.merges.iter().zip(0..) {
        let (left, right) = match pair {
            Pair::Apart(left, right) => (left.as_str(), right.as_str()),
            Pair::Spaced(both) => {
                both.split_once(' ').ok_or_else(|| format!("the merge `{both}` is not a pair"))?
            }
        };
        let merge = Merge { rank, id: merged_id(model, &[left, right].concat())? };
        if !markup.contains(&merge.id) {
            merges.insert((merged_id(model, left)?, merged_id(model, right)?), merge);
        }
    }
    Ok(merges)
}

fn merged_id(model: &Model, token: &str) -> Result<u32, String> {
    model.vocab.get(token).copied().ok_or_else(|| format!("a merge needs the missing token `{token}`"))
}

/// The stages of a normalizer, pre-tokenizer or decoder, whose sequences list them under `key`.
fn flatten<'a>(stage: &'a Value, key: &str) -> Vec<&'a Value> {
    match stage[key].as_array() {
        Some(stages) => stages.iter().flat_map(|stage| flatten(stage, key)).collect(),
        None if stage.is_null() => Vec::new(),
        None => vec![stage],
    }
}

fn add_steps(stage: &Value, byte_level: bool, steps: &mut Vec<Step>) -> Result<(), String> {
    match stage["type"].as_str().unwrap_or_default() {
        "NFC" => steps.push(Step::Nfc),
        "NFKC" => steps.push(Step::Nfkc),
        "Prepend" => steps.push(Step::Prepend(stage_text(stage, &stage["prepend"], byte_level)?)),
        "Replace" => steps.push(Step::Replace(
            stage_text(stage, &stage["pattern"]["String"], byte_level)?,
            stage_text(stage, &stage["content"], byte_level)?,
        )),
        "Digits" => {
            let digits = if stage["individual_digits"] == true { r"\p{N}" } else { r"\p{N}+" };
            steps.push(Step::Split(Pattern::new(digits)?, Matches::Isolated));
        }
        "ByteLevel" => {
            if stage["add_prefix_space"] == true {
                steps.push(Step::PrefixSpace { first_only: false });
            }
            if stage["use_regex"] != false {
                steps.push(Step::Split(Pattern::new(GPT2_PATTERN)?, Matches::Isolated));
            }
        }
        "Metaspace" if stage["replacement"] == METASPACE && !byte_level => {
            if prepend_scheme(stage) != "never" {
                steps.push(Step::PrefixSpace { first_only: prepend_scheme(stage) == "first" });
            }
            if stage["split"] != false {
                steps.push(Step::Split(Pattern::literal(" ")?, Matches::MergedWithNext));
            }
        }
        // Gemma splits at spaces after it has replaced them all, which splits nothing.
        "Split" if stage["pattern"]["String"] == " " && steps.iter().any(replaces_spaces) => {}
        "Split" => {
            let pattern = match stage["pattern"].get("Regex") {
                Some(regex) => Pattern::new(&stage_text(stage, regex, byte_level)?)?,
                None => Pattern::literal(&stage_text(stage, &stage["pattern"]["String"], byte_level)?)?,
            };
            let matches = match Matches::deserialize(&stage["behavior"]).map_err(|_| unsupported(stage))? {
                matches if stage["invert"] != true => matches,
                Matches::Isolated => Matches::Isolated,
                Matches::Removed => Matches::Kept,
                _ => return Err(unsupported(stage)),
            };
            steps.push(Step::Split(pattern, matches));
        }
        _ => return Err(unsupported(stage)),
    }
    Ok(())
}

/// A string among a stage's settings, as running text.
fn stage_text(stage: &Value, setting: &Value, byte_level: bool) -> Result<String, String> {
    let text = setting.as_str().ok_or_else(|| unsupported(stage))?;
    Ok(if byte_level { text.into() } else { text.replace(METASPACE, " ") })
}

fn unsupported(stage: &Value) -> String {
    format!("its step {stage} is not supported")
}

fn replaces_spaces(step: &Step) -> bool {
    matches!(step, Step::Replace(from, _) if from == " ")
}

/// Which pieces a `Metaspace` stage puts a space before. Older files have a switch instead.
fn prepend_scheme(stage: &Value) -> &str {
    if stage["add_prefix_space"] == false {
        "never"
    } else {
        stage["prepend_scheme"].as_str().unwrap_or("always")
    }
}

/// The byte of a token such as `<0x0A>`.
fn fallback_byte(token: &str) -> Option<u8> {
    let digits = token.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

/// The byte that a character stands for in a byte-level token. Unprintable bytes are numbered from U+0100.
fn byte_of(character: char) -> Option<u8> {
    let byte = match u32::from(character) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => code,
        code @ 0x100..=0x120 => code - 0x100,
        code @ 0x121..=0x142 => code - 0x121 + 0x7f,
        0x143 => 0xad,
        _ => return None,
    };
    Some(byte as u8)
}
