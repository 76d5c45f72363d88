//! Hidden states against the reference's.

use futures_util::future::try_join_all;
use truetoken_engine::{Error, Options};

use crate::tiny::{PAGE_BYTES, Tiny, prompt};
use crate::{reference, threads};

#[tokio::test]
async fn every_tap_is_the_stream_that_enters_its_block() {
    let model = Tiny::new();
    let tokens = prompt(3, 150);
    let taps = [2, 0, 1, 2];
    let states = model.engine(threads(2)).hidden_states(tokens.clone(), &taps).await.unwrap();
    let streams = reference::streams(&model, &tokens);
    let expected: Vec<f64> =
        (0..tokens.len()).flat_map(|t| taps.map(|tap| streams[tap][t].clone())).flatten().collect();
    assert_eq!(states.len(), expected.len());
    for (index, (state, expected)) in states.into_iter().zip(expected).enumerate() {
        assert!((f64::from(state) - expected).abs() < 2e-4, "{index}: {state}, not {expected}");
    }
}

#[tokio::test]
async fn states_are_whole_whatever_else_is_running_or_cached() {
    let model = Tiny::new();
    let alone = model.engine(threads(1));
    let crowded = model.engine(Options { cache_bytes: 5 * PAGE_BYTES, ..threads(2) });
    let prompts = [1, 64, 130, 200, 130, 7].map(|length| prompt(1, length));
    let _generations = prompts.each_ref().map(|prompt| crowded.generate(crate::greedy(prompt, 100)).unwrap());
    let together = try_join_all(prompts.iter().map(|prompt| crowded.hidden_states(prompt.clone(), &[1, 2])));
    for (prompt, states) in prompts.iter().zip(together.await.unwrap()) {
        assert_eq!(states, alone.hidden_states(prompt.clone(), &[1, 2]).await.unwrap());
    }
}

#[tokio::test]
async fn states_after_a_cached_prefix_are_those_of_a_whole_reading() {
    let model = Tiny::new();
    let tokens = prompt(3, 200);
    let whole = model.engine(threads(1)).hidden_states(tokens.clone(), &[1, 2]).await.unwrap();
    let width = whole.len() / tokens.len();
    let engine = model.engine(threads(1));
    // The cache has none of the prefix, then some of it, and then more than all.
    for (start, end) in [(110, 120), (150, 200), (70, 130)] {
        let part = engine.hidden_states_from(tokens[..end].into(), start, &[1, 2]).await.unwrap();
        assert_eq!(part, whole[start * width..end * width]);
    }
    assert!(engine.hidden_states_from(tokens, 200, &[1]).await.is_err());
}

#[tokio::test]
async fn impossible_taps_and_ids_are_refused() {
    let engine = Tiny::new().engine(threads(1));
    for (ids, tap, words) in [(vec![1], 3, "no tap 3"), (vec![150], 0, "token id 150"), (vec![], 0, "empty")]
    {
        let error = engine.hidden_states(ids, &[tap]).await.unwrap_err();
        assert!(matches!(&error, Error::BadRequest(reason) if reason.contains(words)), "{error}");
    }
}
