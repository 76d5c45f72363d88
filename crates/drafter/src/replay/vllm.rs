//! vLLM's `ngram` and `suffix` methods.
//!
//! They follow `speculator.py` in `vllm/v1/worker/gpu/spec_decode/ngram/` and `suffix/` of vLLM 0.36. The older
//! n-gram method follows `vllm/v1/spec_decode/ngram_proposer.py` of 0.32.

use std::{cmp::Reverse, collections::HashMap, ops::RangeInclusive, sync::OnceLock};

use super::request::Request;

/// The default of `suffix_decoding_max_tree_depth`: the longest match.
const SUFFIX_DEPTH: usize = 24;
/// The default of `suffix_decoding_corpus_tokens`.
const CORPUS_TOKENS: usize = 1 << 20;
/// The corpus has a hash table for each of these numbers of tokens before a place.
const KEY_LENGTHS: [usize; 2] = [4, 2];
const BUCKETS: usize = CORPUS_TOKENS / 4;
/// A bucket has a slot for each output, by its number modulo this.
const SLOTS: usize = 8;
/// The prompt's tokens that are stored before an output.
const LEAD_IN: usize = 3;
const SEPARATOR: u32 = u32::MAX;

/// An earlier place before which the last `length` tokens stand too.
#[derive(Clone, Copy)]
struct Match {
    place: usize,
    length: usize,
}

/// The best matches for one place in an output. Every length of chain asks for the same ones.
#[derive(Clone, Default)]
struct Matches {
    ngram: OnceLock<Option<Match>>,
    older_ngram: OnceLock<Option<Match>>,
    suffix: OnceLock<Option<Match>>,
}

/// Searches a request's own tokens.
pub(super) struct Lookup<'a> {
    request: &'a Request,
    ngram_lengths: RangeInclusive<usize>,
    /// The places that follow each token of the output, in order.
    places_after: HashMap<u32, Vec<usize>>,
    matches: Vec<Matches>,
}

impl<'a> Lookup<'a> {
    pub(super) fn new(request: &'a Request, ngram_lengths: RangeInclusive<usize>) -> Self {
        let output = &request.ids[request.prompt_length..];
        let mut places_after: HashMap<_, _> = output.iter().map(|&token| (token, Vec::new())).collect();
        for (place, token) in (1..).zip(&request.ids) {
            if let Some(places) = places_after.get_mut(token) {
                places.push(place);
            }
        }
        Self { request, ngram_lengths, places_after, matches: vec![Matches::default(); output.len()] }
    }

    /// What followed the longest match, and the latest of those.
    pub(super) fn ngram(&self, known: usize, count: usize) -> Vec<u32> {
        let search = || self.longest(self.places(known).iter().rev(), known, &self.ngram_lengths);
        let found = *self.matches(known).ngram.get_or_init(search);
        self.padded(self.copy(found, known, count), known, count)
    }

    /// What followed the longest match, and the earliest of those. Without one, nothing is drafted.
    pub(super) fn older_ngram(&self, known: usize, count: usize) -> Vec<u32> {
        let search = || self.longest(self.places(known).iter(), known, &self.ngram_lengths);
        self.copy(*self.matches(known).older_ngram.get_or_init(search), known, count)
    }

    /// As [`Self::ngram`], unless the `corpus` has a chain with a longer match.
    pub(super) fn suffix(&self, known: usize, count: usize, corpus: &Corpus) -> Vec<u32> {
        let search = || self.longest(self.places(known).iter().rev(), known, &(1..=SUFFIX_DEPTH));
        let own = *self.matches(known).suffix.get_or_init(search);
        let drafts = match corpus.chain(&self.request.ids[..known], count) {
            Some(chain) if chain.match_length > own.map_or(0, |own| own.length) => chain.drafts,
            _ => self.copy(own, known, count),
        };
        self.padded(drafts, known, count)
    }

    fn matches(&self, known: usize) -> &Matches {
        &self.matches[known - self.request.prompt_length]
    }

    /// The earlier places that follow the last known token.
    fn places(&self, known: usize) -> &[usize] {
        let places = &self.places_after[&self.request.ids[known - 1]];
        &places[..places.partition_point(|&place| place < known)]
    }

    /// The first of the `places` whose match is longest.
    fn longest<'p>(
        &self,
        places: impl Iterator<Item = &'p usize>,
        known: usize,
        lengths: &RangeInclusive<usize>,
    ) -> Option<Match> {
        let ids = &self.request.ids;
        let mut best = Match { place: 0, length: 0 };
        for &place in places {
            let length = match_length(&ids[..place], &ids[..known], *lengths.end());
            if length > best.length {
                best = Match { place, length };
            }
            if length == *lengths.end() {
                break;
            }
        }
        (best.length >= (*lengths.start()).max(1)).then_some(best)
    }

    fn copy(&self, found: Option<Match>, known: usize, count: usize) -> Vec<u32> {
        found.map_or(Vec::new(), |found| self.request.ids[found.place..known.min(found.place + count)].into())
    }

    /// Every slot is checked, and those without a draft hold the last token.
    fn padded(&self, mut drafts: Vec<u32>, known: usize, count: usize) -> Vec<u32> {
        drafts.resize(count, self.request.ids[known - 1]);
        drafts
    }
}

/// A place in the corpus. Later ones are greater.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Entry {
    output: u32,
    place: u32,
}

/// The outputs of finished requests, in a ring.
pub(super) struct Corpus {
    tokens: Vec<u32>,
    head: usize,
    outputs: u32,
    buckets: HashMap<usize, [Option<Entry>; SLOTS]>,
}

struct Candidate<'a> {
    entry: Entry,
    match_length: usize,
    continuation: &'a [u32],
}

/// The drafts on which some candidates agree most.
struct VotedChain {
    drafts: Vec<u32>,
    match_length: usize,
    /// The votes for its drafts, summed, for each candidate that voted.
    score: f64,
}

impl Corpus {
    pub(super) fn new() -> Self {
        Self { tokens: vec![SEPARATOR; CORPUS_TOKENS], head: 0, outputs: 0, buckets: HashMap::new() }
    }

    pub(super) fn add(&mut self, request: &Request) {
        let start = request.prompt_length.saturating_sub(LEAD_IN);
        let text = &request.ids[start.max(request.ids.len().saturating_sub(CORPUS_TOKENS - 1))..];
        if self.head + text.len() + 1 > CORPUS_TOKENS {
            self.head = 0;
        }
        self.tokens[self.head..][..text.len()].copy_from_slice(text);
        self.tokens[self.head + text.len()] = SEPARATOR;
        for offset in 0..text.len() {
            let entry = Entry { output: self.outputs, place: (self.head + offset) as u32 };
            for bucket in KEY_LENGTHS.into_iter().filter_map(|length| bucket_of(&text[..offset], length)) {
                self.buckets.entry(bucket).or_default()[self.outputs as usize % SLOTS] = Some(entry);
            }
        }
        self.head += text.len() + 1;
        self.outputs += 1;
    }

    /// For each length of match, the candidates that match as much vote for a chain. The best score wins.
    fn chain(&self, context: &[u32], count: usize) -> Option<VotedChain> {
        let candidates = self.candidates(context, count);
        let mut lengths: Vec<usize> = candidates.iter().map(|candidate| candidate.match_length).collect();
        lengths.sort_unstable();
        lengths.dedup();
        // Among equal scores this takes the last, whose match is longest.
        lengths.into_iter().map(|length| vote(&candidates, length)).max_by(|a, b| a.score.total_cmp(&b.score))
    }

    /// The newest first.
    fn candidates(&self, context: &[u32], count: usize) -> Vec<Candidate<'_>> {
        let mut candidates = Vec::<Candidate>::new();
        for key_length in KEY_LENGTHS {
            let slots = bucket_of(context, key_length).and_then(|bucket| self.buckets.get(&bucket));
            for &entry in slots.into_iter().flatten().flatten() {
                let (before, after) = self.tokens.split_at(entry.place as usize);
                let length = after.iter().take(count).take_while(|&&token| token != SEPARATOR).count();
                let match_length = match_length(before, context, SUFFIX_DEPTH);
                let is_new = candidates.iter().all(|known| known.entry.place != entry.place);
                if length > 0 && match_length >= key_length && is_new {
                    candidates.push(Candidate { entry, match_length, continuation: &after[..length] });
                }
            }
        }
        candidates.sort_by_key(|candidate| Reverse(candidate.entry));
        candidates
    }
}

/// Token by token, among the candidates that have agreed so far. A tie goes to the newest.
fn vote(candidates: &[Candidate], match_length: usize) -> VotedChain {
    let voters = candidates.iter().filter(|candidate| candidate.match_length >= match_length);
    let mut voters: Vec<&[u32]> = voters.map(|candidate| candidate.continuation).collect();
    let first_voters = voters.len();
    let mut drafts = Vec::new();
    let mut votes = 0;
    loop {
        let ballots: Vec<u32> = voters.iter().filter_map(|voter| voter.get(drafts.len()).copied()).collect();
        let winner = ballots.iter().min_by_key(|&token| Reverse(occurrences(&ballots, *token)));
        let Some(&winner) = winner else { break };
        voters.retain(|voter| voter.get(drafts.len()) == Some(&winner));
        votes += voters.len();
        drafts.push(winner);
    }
    VotedChain { drafts, match_length, score: votes as f64 / first_voters as f64 }
}

fn occurrences(tokens: &[u32], token: u32) -> usize {
    tokens.iter().filter(|&&other| other == token).count()
}

/// Keys that share a bucket push each other out, so the hash must be vLLM's own.
fn bucket_of(context: &[u32], key_length: usize) -> Option<usize> {
    const MULTIPLIER: i64 = 0x9e37_79b9_7f4a_7c15_u64.cast_signed();
    let key = &context[context.len().checked_sub(key_length)?..];
    let hash =
        key.iter().rev().fold(0, |hash: i64, &token| (hash ^ i64::from(token)).wrapping_mul(MULTIPLIER));
    Some(key_length * BUCKETS + ((hash >> 29) ^ hash) as usize % BUCKETS)
}

fn match_length(text: &[u32], context: &[u32], most: usize) -> usize {
    text.iter().rev().zip(context.iter().rev()).take(most).take_while(|(a, b)| a == b).count()
}
