//! Guesses the next token from the places where the last few tokens have occurred before.
//!
//! Places are found as in LZ77: each is chained to the one before it that follows the same tokens. Every place
//! votes for its own token, and the further back the text before it matches, the more its vote weighs.

use std::collections::HashMap;
use std::iter::successors;

/// The numbers of tokens by which places are chained. A longer key finds a good match behind many poor ones.
const KEY_LENGTHS: [usize; 4] = [1, 2, 4, 8];
/// How many of a chain's latest places vote.
const PLACES_PER_KEY: usize = 16;
/// Matches are not told apart beyond this many tokens.
pub(super) const LONGEST_MATCH: usize = 32;
/// Ends a text, so that no match or draft runs into the next.
pub(super) const SEPARATOR: u32 = u32::MAX;

// These four were fitted to SmolLM2-135M's answers to GSM8K's training set, Self-Instruct and file edits.
/// A place weighs as much as the length of its match, to this power.
const MATCH_EXPONENT: f32 = 1.65;
/// The weight of a place in an earlier output, against one in the request's own text.
const EARLIER_OUTPUT_WEIGHT: f32 = 0.25;
/// The weight of a place, against the one after it that matches as well.
const AGE_WEIGHT: f32 = 0.75;
/// The weight that is left for a token which no place has.
const UNSEEN_WEIGHT: f32 = 1.5;

/// Text that can be searched for the end of a context.
#[derive(Default)]
pub(super) struct SuffixIndex {
    tokens: Vec<u32>,
    /// The latest place that follows each key, by the key's hash.
    latest: HashMap<u32, u32>,
    /// For each place and key length, the place before it that follows the same key. Zero ends a chain.
    previous: Vec<[u32; KEY_LENGTHS.len()]>,
}

/// The token that is likeliest to come next.
#[derive(Clone, Copy, Debug)]
pub(super) struct Guess {
    pub(super) token: u32,
    /// From 0 to 1: roughly the chance that it is right.
    pub(super) confidence: f32,
}

struct Vote {
    token: u32,
    weight: f32,
}

impl SuffixIndex {
    pub(super) fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub(super) fn extend(&mut self, tokens: &[u32]) {
        for &token in tokens {
            let place = self.tokens.len() as u32;
            let mut previous = [0; KEY_LENGTHS.len()];
            for (previous, length) in previous.iter_mut().zip(KEY_LENGTHS) {
                if let Some(key) = key_of(&self.tokens, length).filter(|_| token != SEPARATOR) {
                    *previous = self.latest.insert(key, place).unwrap_or(0);
                }
            }
            self.previous.push(previous);
            self.tokens.push(token);
        }
    }

    /// Adds the votes of the places that follow an end of `context`.
    fn vote(&self, context: &[u32], scale: f32, votes: &mut Vec<Vote>) {
        for (chain, &key_length) in KEY_LENGTHS.iter().enumerate() {
            let Some(&latest) = key_of(context, key_length).and_then(|key| self.latest.get(&key)) else {
                return;
            };
            // A place that matches more is in the next chain, and votes there.
            let lengths = key_length..KEY_LENGTHS.get(chain + 1).copied().unwrap_or(usize::MAX);
            let places =
                successors(Some(latest as usize), |&place| Some(self.previous[place][chain] as usize));
            let mut scale = scale;
            for place in places.take_while(|&place| place > 0).take(PLACES_PER_KEY) {
                let length = match_length(&self.tokens[..place], context);
                if lengths.contains(&length) {
                    add_vote(votes, self.tokens[place], scale * match_weight(length));
                    scale *= AGE_WEIGHT;
                }
            }
        }
    }
}

/// What follows `context`, going by a request's `own` text and its caller's `earlier` outputs.
pub(super) fn guess(context: &[u32], own: &SuffixIndex, earlier: &SuffixIndex) -> Option<Guess> {
    let mut votes = Vec::new();
    own.vote(context, 1.0, &mut votes);
    earlier.vote(context, EARLIER_OUTPUT_WEIGHT, &mut votes);
    let total: f32 = votes.iter().map(|vote| vote.weight).sum();
    let winner = votes.iter().max_by(|a, b| a.weight.total_cmp(&b.weight))?;
    Some(Guess { token: winner.token, confidence: winner.weight / (total + UNSEEN_WEIGHT) })
}

fn add_vote(votes: &mut Vec<Vote>, token: u32, weight: f32) {
    match votes.iter_mut().find(|vote| vote.token == token) {
        Some(vote) => vote.weight += weight,
        None => votes.push(Vote { token, weight }),
    }
}

fn match_weight(length: usize) -> f32 {
    (length as f32).powf(MATCH_EXPONENT)
}

fn match_length(text: &[u32], context: &[u32]) -> usize {
    let pairs = text.iter().rev().zip(context.iter().rev()).take(LONGEST_MATCH);
    pairs.take_while(|(a, b)| a == b).count()
}

/// A hash of the last `length` tokens. A collision costs one comparison, since every match is checked.
fn key_of(tokens: &[u32], length: usize) -> Option<u32> {
    const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
    let key = &tokens[tokens.len().checked_sub(length)?..];
    let mut hash = GOLDEN_RATIO;
    for &token in key {
        hash = (hash.rotate_left(26) ^ u64::from(token)).wrapping_mul(GOLDEN_RATIO);
    }
    Some((hash >> 32) as u32)
}
