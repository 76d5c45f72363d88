//! What is reused, and what is forgotten when memory is short.

use truetoken_engine::{Finish, Options};

use crate::tiny::{PAGE_BYTES, Tiny, prompt};
use crate::{complete, complete_together, greedy, threads};

fn pages(count: usize) -> Options {
    Options { cache_bytes: count * PAGE_BYTES, ..threads(1) }
}

#[test]
fn an_agents_next_turn_reads_only_what_is_new() {
    let engine = Tiny::new().engine(threads(1));
    let mut history = Vec::new();
    let mut read = 0;
    for turn in 0..4 {
        history.extend(prompt(turn, 50));
        let answer = complete(&engine, greedy(&history, 20));
        assert_eq!(answer.cached_tokens, read);
        history.extend(answer.tokens);
        // The last token was sampled, but never read.
        read = history.len() - 1;
    }
}

#[test]
fn requests_that_arrive_together_read_their_common_start_once() {
    let requests = (0..6).map(|user| greedy(&[prompt(9, 500), vec![user; 10]].concat(), 5));
    let completions = complete_together(&Tiny::new().engine(threads(1)), requests);
    assert!(completions[1..].iter().all(|completion| completion.cached_tokens > 500 - 64), "{completions:?}");
}

#[test]
fn the_oldest_prefix_is_forgotten_first() {
    let engine = Tiny::new().engine(pages(5));
    let cached = [1, 2, 3, 2, 1].map(|token| complete(&engine, greedy(&[token; 100], 1)).cached_tokens);
    assert_eq!(cached, [0, 0, 0, 99, 0]);
}

#[test]
fn a_small_cache_shortens_the_context_and_one_request_can_fill_it() {
    let engine = Tiny::new().engine(pages(2));
    assert_eq!(engine.context_length(), 128);
    for cached_tokens in [0, 99] {
        let full = complete(&engine, greedy(&prompt(1, 100), usize::MAX));
        assert_eq!((full.tokens.len(), full.reason, full.cached_tokens), (28, Finish::Length, cached_tokens));
    }
}

#[test]
fn requests_that_outgrow_the_cache_together_take_turns() {
    let model = Tiny::bit_sensitive();
    let requests = (0..4).map(|seed| greedy(&prompt(seed, 10), 300));
    let cramped = complete_together(&model.engine(pages(8)), requests.clone());
    let roomy = complete_together(&model.engine(pages(100)), requests);
    for (cramped, roomy) in cramped.iter().zip(&roomy) {
        assert_eq!(cramped.tokens, roomy.tokens);
    }
}
