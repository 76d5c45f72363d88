//! Picks the answer's log-probabilities from a turn's.
//!
//! The chat API has one list for a turn. From most servers it holds the reasoning, the markup and the calls too,
//! and from some hosts the answer alone. So the answer's tokens are found by what they spell.

use serde_json::{Value, json};
use truetoken_turn::{Output, Record};

/// How much text may be missing from the list where tokens split a character.
const LONGEST_GAP_BYTES: usize = 64;

/// The entries for an `output_text` part. There are none if the turn's list does not spell the answer.
pub(super) fn of_answer(record: &Record) -> Vec<Value> {
    let Some(entries) = record.logprobs() else { return Vec::new() };
    // After a retry in chat mode, the reasoning that was delivered can be an earlier attempt's.
    let reasoning = match &record.output {
        Output::Chat(written) if written.reasoning.is_some() => &written.reasoning,
        _ => &record.message.reasoning,
    };
    pick(entries, reasoning.as_deref().unwrap_or_default(), &record.message.text())
}

fn pick(entries: &[Value], reasoning: &str, answer: &str) -> Vec<Value> {
    let reasoning_end = find_tokens(entries, reasoning).and_then(|places| places.last().map(|last| last + 1));
    for candidates in [&entries[reasoning_end.unwrap_or(0)..], entries] {
        if let Some(places) = find_tokens(candidates, answer) {
            return places.into_iter().map(|place| entry_json(&candidates[place])).collect();
        }
    }
    Vec::new()
}

/// The places of the first entries that spell `text`. Markup between them is passed over.
fn find_tokens(entries: &[Value], text: &str) -> Option<Vec<usize>> {
    let mut places = Vec::new();
    let mut rest = text.as_bytes();
    let mut follows_lost_bytes = false;
    for (place, entry) in entries.iter().enumerate() {
        if rest.is_empty() {
            break;
        }
        let token = bytes_of(entry);
        // llama.cpp has no entry for a token that ends inside a character.
        let starts_inside_character = token.first().is_some_and(|byte| (0x80..0xC0).contains(byte));
        let mut after = after_token(rest, &token);
        if after.is_none() && (follows_lost_bytes || starts_inside_character) {
            after = after_gap(rest, &token);
        }
        if let Some(after) = after {
            rest = after;
            follows_lost_bytes = false;
            places.push(place);
        } else if has_lost_bytes(&token)
            && rest.trim_ascii_start().first().is_some_and(|byte| !byte.is_ascii())
        {
            follows_lost_bytes = true;
            places.push(place);
        }
    }
    let ends_in_lost_bytes = follows_lost_bytes && rest.len() <= LONGEST_GAP_BYTES;
    (rest.trim_ascii().is_empty() || ends_in_lost_bytes).then_some(places)
}

/// What is left of `text` if it begins with the token. White space beside markup is not part of a text.
fn after_token<'a>(text: &'a [u8], token: &[u8]) -> Option<&'a [u8]> {
    if let Some(rest) = text.strip_prefix(token) {
        return Some(rest);
    }
    let word = token.trim_ascii();
    if word.is_empty() {
        return None;
    }
    let text = text.trim_ascii_start();
    text.strip_prefix(token.trim_ascii_start()).or_else(|| text.strip_prefix(word))
}

/// What is left of `text` if the token comes soon after its beginning.
fn after_gap<'a>(text: &'a [u8], token: &[u8]) -> Option<&'a [u8]> {
    (1..text.len().min(LONGEST_GAP_BYTES)).find_map(|gap| text[gap..].strip_prefix(token))
}

/// Some chat APIs decode each token alone, and so give U+FFFD for a part of a character.
fn has_lost_bytes(token: &[u8]) -> bool {
    str::from_utf8(token).is_ok_and(|text| text.contains(char::REPLACEMENT_CHARACTER))
}

fn bytes_of(entry: &Value) -> Vec<u8> {
    match entry["bytes"].as_array() {
        Some(bytes) => bytes.iter().filter_map(|byte| u8::try_from(byte.as_u64()?).ok()).collect(),
        None => entry["token"].as_str().unwrap_or_default().into(),
    }
}

/// The chat API lets `bytes` and `top_logprobs` be null, and this one does not.
fn entry_json(entry: &Value) -> Value {
    let alternatives = entry["top_logprobs"].as_array().into_iter().flatten();
    let mut json = token_json(entry);
    json["top_logprobs"] = alternatives.map(token_json).collect();
    json
}

fn token_json(entry: &Value) -> Value {
    json!({"token": entry["token"], "logprob": entry["logprob"], "bytes": bytes_of(entry)})
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The places of the answer's tokens, among tokens that are separated by `¦`.
    fn picked(tokens: &str, reasoning: &str, answer: &str) -> Vec<u64> {
        let tokens = tokens.split('¦').enumerate();
        let entries: Vec<_> =
            tokens.map(|(place, token)| json!({"token": token, "logprob": place})).collect();
        pick(&entries, reasoning, answer).iter().map(|entry| entry["logprob"].as_u64().unwrap()).collect()
    }

    #[test]
    fn the_same_words_in_the_reasoning_the_markup_or_a_call_are_not_the_answers() {
        assert_eq!(picked("Say¦ Hi¦.¦</think>¦Hi¦.¦<call>¦Hi¦.¦<end>", "Say Hi.", "Hi."), [4, 5]);
        assert_eq!(picked("So¦</think>¦think¦<end>", "So", "think"), [2]);
    }

    #[test]
    fn white_space_beside_markup_is_passed_over() {
        assert_eq!(picked("\n¦So¦.\n¦</think>¦\n\n¦ A¦\n¦b¦.\n\n¦<call>", "So.", "A\nb."), [5, 6, 7, 8]);
    }

    #[test]
    fn a_list_may_lack_the_reasoning() {
        assert_eq!(picked("Hi¦.", "Hi there.", "Hi."), [0, 1]);
        assert_eq!(picked("Hi¦.", "Hi.", "Hi."), [0, 1]);
    }

    #[test]
    fn a_list_that_does_not_spell_the_answer_gives_nothing() {
        assert!(picked("Hi¦!", "", "Hi.").is_empty());
    }

    #[test]
    fn tokens_may_split_a_character() {
        assert_eq!(picked("\u{fffd}¦\u{fffd}¦!¦</think>¦A¦\u{fffd}¦\u{fffd}¦<end>", "北!", "A京"), [4, 5, 6]);

        let without_the_first_part =
            [json!({"bytes": b"A"}), json!({"bytes": [0x97]}), json!({"bytes": b"!"})];
        assert_eq!(pick(&without_the_first_part, "", "A北!").len(), 3);
    }
}
