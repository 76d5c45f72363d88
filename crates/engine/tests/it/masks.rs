//! A mask decides which tokens its own sequence may have.

use truetoken_engine::{Finish, Options, Request, Sampling, TokenMask};

use crate::speculation::{PAIR, drafter, run_lengths};
use crate::tiny::{PAGE_BYTES, Tiny, VOCAB, prompt};
use crate::{complete, finish, greedy, threads};

const STOP: u32 = 2;

/// Allows what `rule` gives for the output so far.
struct Rule<F> {
    rule: F,
    output: Vec<u32>,
    bits: Vec<u32>,
}

impl<F: Fn(&[u32]) -> Option<Vec<u32>> + Send> TokenMask for Rule<F> {
    fn allowed(&mut self) -> Option<&[u32]> {
        let tokens = (self.rule)(&self.output)?;
        // No more words than it takes, so that the tokens beyond them are tried too.
        self.bits = vec![0; *tokens.iter().max().unwrap() as usize / 32 + 1];
        for token in tokens {
            self.bits[token as usize / 32] |= 1 << (token % 32);
        }
        Some(&self.bits)
    }

    fn accept(&mut self, token: u32) {
        self.output.push(token);
    }
}

fn mask(rule: impl Fn(&[u32]) -> Option<Vec<u32>> + Send + 'static) -> Box<dyn TokenMask> {
    Box::new(Rule { rule, output: Vec::new(), bits: Vec::new() })
}

pub(crate) fn only(tokens: &'static [u32]) -> Box<dyn TokenMask> {
    mask(|_| Some(tokens.to_vec()))
}

/// A grammar of 100 tokens from [`PAIR`], never three alike in a row, and then [`STOP`].
fn no_triples(output: &[u32]) -> Option<Vec<u32>> {
    if output.len() == 100 {
        return Some(vec![STOP]);
    }
    Some(PAIR.into_iter().filter(|&token| !output.ends_with(&[token; 2])).collect())
}

fn seeded(seed: u64) -> Request {
    let sampling = Sampling { seed, temperature: 2.0, ..Default::default() };
    Request { sampling, stop_ids: vec![STOP], report_drafts: true, ..greedy(&prompt(seed, 40), 200) }
}

#[test]
fn a_mask_comes_before_every_setting() {
    const ALLOWED: [u32; 3] = [0, 31, 32];
    let engine = Tiny::new().engine(threads(1));
    let plain = Sampling::default;
    for sampling in [
        Sampling { temperature: 0.0, ..plain() },
        Sampling { top_k: Some(1), ..plain() },
        Sampling { top_p: 0.1, min_p: 0.9, ..plain() },
        Sampling { logit_bias: vec![(1, f32::MAX), (VOCAB as u32 - 1, f32::MAX)], ..plain() },
    ] {
        // The penalty has it say each token that it may, once.
        let sampling = Sampling { presence_penalty: 1000.0, ..sampling };
        let request = Request { sampling, ..greedy(&[1], 3) };
        let mut tokens = finish(engine.generate_masked(request, only(&ALLOWED)).unwrap()).tokens;
        tokens.sort_unstable();
        assert_eq!(tokens, ALLOWED);
    }
}

#[test]
fn a_mask_that_allows_everything_changes_nothing() {
    let engine = Tiny::new().engine(threads(1));
    let free = complete(&engine, seeded(1)).tokens;
    for mask in [mask(|_| None), mask(|_| Some((0..VOCAB as u32).collect()))] {
        assert_eq!(finish(engine.generate_masked(seeded(1), mask).unwrap()).tokens, free);
    }
}

#[test]
fn a_grammar_gives_the_same_tokens_with_a_drafter() {
    let model = Tiny::new();
    let plain = model.engine(threads(1));
    let speculating = model.speculating(&drafter(), threads(2));
    let mut drafted = Vec::new();
    for seed in 0..6 {
        let expected = finish(plain.generate_masked(seeded(seed), mask(no_triples)).unwrap());
        assert_eq!(expected.reason, Finish::Stop);
        assert_eq!(expected.tokens.len(), 101);
        for (place, token) in expected.tokens.iter().enumerate() {
            assert!(no_triples(&expected.tokens[..place]).unwrap().contains(token));
        }
        let completion = finish(speculating.generate_masked(seeded(seed), mask(no_triples)).unwrap());
        assert_eq!(completion.tokens, expected.tokens);
        drafted.push(completion);
    }
    for length in 0..=2 {
        assert!(run_lengths(&drafted).any(|accepted| accepted == length), "{length}");
    }
}

#[test]
fn masked_and_free_sequences_share_a_batch_and_a_short_cache() {
    let model = Tiny::new();
    let alone = model.engine(threads(1));
    let crowded = model.engine(Options { cache_bytes: 7 * PAGE_BYTES, ..threads(2) });
    let mut generations = Vec::new();
    for seed in 0..4 {
        let masked = crowded.generate_masked(seeded(seed), mask(no_triples)).unwrap();
        let free = crowded.generate(seeded(seed)).unwrap();
        generations.push((seed, masked, free));
    }
    for (seed, masked, free) in generations {
        let expected = finish(alone.generate_masked(seeded(seed), mask(no_triples)).unwrap());
        assert_eq!(finish(masked).tokens, expected.tokens);
        assert_eq!(finish(free).tokens, complete(&alone, seeded(seed)).tokens);
    }
}
