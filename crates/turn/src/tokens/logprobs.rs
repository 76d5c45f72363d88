//! Log-probabilities, kept beside the ids so that a rewind cuts both.

use serde_json::{Value, json};
use truetoken_codec::Tokenizer;

/// How far ahead a log-probability's id is looked for. llama.cpp gives none for a token that ends inside a
/// character, and a character has at most four.
const LONGEST_SKIP: usize = 8;

/// How likely a sampled token was.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprob {
    chosen: ScoredId,
    /// The likeliest tokens in its place, best first.
    top: Vec<ScoredId>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct ScoredId {
    id: u32,
    logprob: f64,
}

impl Logprob {
    /// `top` has the ids and log-probabilities of the likeliest tokens in its place, in any order.
    pub fn new(id: u32, logprob: f64, top: impl IntoIterator<Item = (u32, f64)>) -> Self {
        let mut top: Vec<_> = top.into_iter().map(|(id, logprob)| ScoredId { id, logprob }).collect();
        top.sort_by(|one, other| other.logprob.total_cmp(&one.logprob));
        Self { chosen: ScoredId { id, logprob }, top }
    }
}

fn entry_json(ids: &[u32], logprob: f64, tokenizer: &Tokenizer) -> Value {
    let bytes: Vec<u8> = ids.iter().filter_map(|&id| tokenizer.bytes(id)).flatten().copied().collect();
    json!({"token": String::from_utf8_lossy(&bytes), "logprob": logprob, "bytes": bytes})
}

/// The log-probabilities of an output's ids. Markup that we put in has none.
#[derive(Default)]
pub(super) struct PlacedLogprobs(Vec<Placed>);

struct Placed {
    /// The place of its id in the output.
    position: usize,
    logprob: Logprob,
    /// Its id, after those before it that have no entry, so that all entries together spell the output.
    spelling: Vec<u32>,
}

impl PlacedLogprobs {
    /// Adds those of a job whose `ids` begin at `start` in the output.
    pub(super) fn add(&mut self, logprobs: Vec<Logprob>, ids: &[u32], start: usize) {
        let mut next = 0;
        for logprob in logprobs {
            let mut ahead = ids.iter().skip(next).take(LONGEST_SKIP);
            // Text that was encoded again may have other ids than the model chose.
            let skipped = ahead.position(|&id| id == logprob.chosen.id).unwrap_or(0);
            if next + skipped < ids.len() {
                let spelling = [&ids[next..next + skipped], &[logprob.chosen.id]].concat();
                self.0.push(Placed { position: start + next + skipped, logprob, spelling });
                next += skipped + 1;
            }
        }
    }

    /// Keeps those of the first `length` ids.
    pub(super) fn truncate(&mut self, length: usize) {
        self.0.truncate(self.0.partition_point(|placed| placed.position < length));
    }

    /// The chat API's `logprobs`, with `top_count` alternatives to each token.
    pub(super) fn to_json(&self, top_count: usize, tokenizer: &Tokenizer) -> Value {
        let mut content = Vec::new();
        for Placed { logprob, spelling, .. } in &self.0 {
            let mut entry = entry_json(spelling, logprob.chosen.logprob, tokenizer);
            let top = logprob.top.iter().take(top_count);
            entry["top_logprobs"] =
                top.map(|other| entry_json(&[other.id], other.logprob, tokenizer)).collect();
            content.push(entry);
        }
        json!({"content": content})
    }
}
