//! A drafter changes how many passes a completion takes, and nothing else.

use std::sync::Arc;

use serde_json::json;
use truetoken_engine::{Engine, Finish, Options, Request, Sampling};

use crate::reference::{self, softmax};
use crate::tiny::{PAGE_BYTES, Tiny, VOCAB, prompt};
use crate::{Completion, complete, complete_together, greedy, threads, without_speculation};

/// With model and drafter both held to two tokens, chance alone gives accepted runs of every length.
pub(crate) const PAIR: [u32; 2] = [17, 90];

pub(crate) fn drafter() -> Tiny {
    Tiny::drafter(&PAIR, json!({}))
}

pub(crate) fn held_to(tokens: &[u32], mut request: Request) -> Request {
    let others = (0..VOCAB as u32).filter(|token| !tokens.contains(token));
    request.sampling.logit_bias.extend(others.map(|token| (token, -1000.0)));
    Request { report_drafts: true, ..request }
}

pub(crate) fn sampled(seed: u64, prompt: &[u32], max_tokens: usize) -> Request {
    let sampling = Sampling { seed, temperature: 2.0, ..Default::default() };
    held_to(&PAIR, Request { sampling, ..greedy(prompt, max_tokens) })
}

pub(crate) fn outcomes(completions: &[Completion]) -> Vec<(&[u32], Finish)> {
    completions.iter().map(|completion| (&completion.tokens[..], completion.reason)).collect()
}

pub(crate) fn complete_in_turn(engine: &Engine, requests: &[Request]) -> Vec<Completion> {
    requests.iter().map(|request| complete(engine, request.clone())).collect()
}

/// Runs the requests one at a time, with a drafter and without. Returns the former's completions.
fn same_with_a_drafter(model: &Tiny, draft_tokens: usize, requests: Vec<Request>) -> Vec<Completion> {
    let speculating = model.speculating(&drafter(), Options { draft_tokens, ..threads(2) });
    let plain = complete_in_turn(&model.engine(without_speculation()), &requests);
    let drafted = complete_in_turn(&speculating, &requests);
    assert_eq!(outcomes(&drafted), outcomes(&plain));
    drafted
}

pub(crate) fn run_lengths(completions: &[Completion]) -> impl Iterator<Item = usize> {
    completions.iter().flat_map(|completion| &completion.passes).map(|&(_, accepted)| accepted)
}

#[test]
fn greedy_output_is_the_same_to_the_bit() {
    for draft_tokens in [1, 3, 8] {
        let requests =
            [1, 2, 60, 63, 64, 65, 130].map(|length| held_to(&PAIR, greedy(&prompt(1, length), 150)));
        let completions = same_with_a_drafter(&Tiny::bit_sensitive(), draft_tokens, requests.into());
        for length in 0..=draft_tokens.min(4) {
            assert!(
                run_lengths(&completions).any(|accepted| accepted == length),
                "{length} of {draft_tokens}"
            );
        }
    }
}

#[test]
fn a_seed_gives_the_same_tokens_under_every_setting() {
    let plain = Sampling::default;
    let settings = [
        Sampling { temperature: 3.0, ..plain() },
        Sampling { top_p: 0.8, min_p: 0.1, ..plain() },
        Sampling { frequency_penalty: 0.7, repetition_penalty: 1.3, temperature: 0.0, ..plain() },
    ];
    for settings in settings {
        let mut requests = Vec::new();
        for seed in 0..8 {
            let sampling = Sampling { seed, ..settings.clone() };
            requests.push(held_to(&PAIR, Request { sampling, ..greedy(&prompt(seed, 9), 80) }));
        }
        assert!(run_lengths(&same_with_a_drafter(&Tiny::new(), 3, requests)).any(|accepted| accepted == 3));
    }
}

/// This does not lean on plain decoding: the chances come from the reference.
#[test]
fn whole_answers_are_drawn_as_often_as_the_model_says() {
    const DRAWS: u64 = 3000;
    const LENGTH: usize = 5;
    let model = Tiny::new();
    let start = prompt(4, 3);
    let engine = model.speculating(&drafter(), threads(1));
    let completions: Vec<_> =
        (0..DRAWS).map(|seed| complete(&engine, sampled(seed, &start, LENGTH))).collect();
    assert!(
        (0..=3).all(|length| run_lengths(&completions).filter(|&accepted| accepted == length).count() > 30)
    );

    let mut chi_squared = 0.0;
    for bits in 0..1usize << LENGTH {
        let choices = (0..LENGTH).map(|place| bits >> place & 1);
        let answer: Vec<u32> = choices.clone().map(|choice| PAIR[choice]).collect();
        let logits = reference::logits(&model, &[&start[..], &answer].concat());
        let steps = logits[start.len() - 1..].iter().zip(choices);
        let chance: f64 = steps
            .map(|(logits, choice)| softmax(&PAIR.map(|token| logits[token as usize] / 2.0))[choice])
            .product();
        let count = completions.iter().filter(|completion| completion.tokens == answer).count();
        let expected = chance * DRAWS as f64;
        chi_squared += (count as f64 - expected).powi(2) / expected;
    }
    // With 31 degrees of freedom, a fair sampler exceeds this once in a thousand times.
    assert!(chi_squared < 61.1, "{chi_squared}");
}

#[test]
fn a_limit_ends_a_run_of_accepted_drafts() {
    let requests = (0..120).map(|seed| sampled(seed, &prompt(seed, 5), seed as usize % 10)).collect();
    same_with_a_drafter(&Tiny::new(), 3, requests);
    let short = Tiny::new().configured(json!({"max_position_embeddings": 64}));
    let requests = (0..40).map(|seed| sampled(seed, &prompt(seed, 54 + seed as usize % 10), 99)).collect();
    same_with_a_drafter(&short, 3, requests);
}

fn stopped_inside_a_chain(completion: &Completion) -> bool {
    let Some((drafts, accepted)) = completion.passes.last() else { return false };
    (1..drafts.len()).contains(accepted) && completion.tokens.ends_with(&drafts[..*accepted])
}

#[test]
fn a_stop_id_ends_a_run_of_accepted_drafts_unless_it_is_barred() {
    const LIFTS_BAR: u32 = 33;
    let mut free = Vec::new();
    let mut barred = Vec::new();
    for seed in 0..200 {
        let sampling = Sampling { seed, temperature: 3.0, ..Default::default() };
        let stop_ids = vec![PAIR[seed as usize % 2]];
        let request = Request { sampling, stop_ids, ..greedy(&prompt(seed, 5), 50) };
        let request = held_to(&[PAIR[0], PAIR[1], LIFTS_BAR], request);
        free.push(request.clone());
        barred.push(Request { bar_stop_until: Some(Arc::new(|token| token == LIFTS_BAR)), ..request });
    }
    for requests in [free, barred] {
        assert!(same_with_a_drafter(&Tiny::new(), 3, requests).iter().any(stopped_inside_a_chain));
    }
}

/// Prompts of many lengths, some with a common start.
pub(crate) fn varied_request(index: u64) -> Request {
    held_to(&PAIR, greedy(&prompt(index % 3, 1 + index as usize * 23 % 140), 100))
}

#[test]
fn batches_and_a_short_cache_change_nothing() {
    let model = Tiny::bit_sensitive();
    for (count, pages) in [(2, 100), (3, 100), (20, 100), (2, 7), (9, 7), (9, 11)] {
        let expected =
            complete_together(&model.engine(without_speculation()), (0..count).map(varied_request));
        let engine = model.speculating(&drafter(), Options { cache_bytes: pages * PAGE_BYTES, ..threads(2) });
        let drafted = complete_together(&engine, (0..count).map(varied_request));
        assert_eq!(outcomes(&drafted), outcomes(&expected), "{count} requests in {pages} pages");
        assert!(run_lengths(&drafted).any(|accepted| accepted > 0));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reused_prefix_gives_the_drafts_that_reading_it_would() {
    let all: Vec<u32> = (0..VOCAB as u32).collect();
    let model = Tiny::new();
    let drafter = Tiny::drafter(&all, json!({}));
    let engine = model.speculating(&drafter, threads(2));
    // What this reads has no rows of the drafter's, and so must not be reused.
    engine.hidden_states(all.clone(), &[1]).await.unwrap();
    tokio::task::block_in_place(|| {
        let first = complete(&engine, greedy(&all[..100], 40));
        assert_eq!(first.cached_tokens, 0);
        let history = [&all[..100], &first.tokens].concat();
        for shared in [1, 2, 64, 65, 66, 100, 129, 139] {
            let request =
                Request { report_drafts: true, ..greedy(&[&history[..shared], &[0; 2]].concat(), 30) };
            let reused = complete(&engine, request.clone());
            assert_eq!(reused.cached_tokens, shared - 1);
            assert_eq!(reused.passes, complete(&model.speculating(&drafter, threads(1)), request).passes);
        }
    });
}
