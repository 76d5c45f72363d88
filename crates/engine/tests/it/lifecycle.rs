//! How requests are refused, end, and are cancelled.

use std::sync::{Arc, Barrier};

use truetoken_engine::{Engine, Error, Event, Finish, Generation, Options, Request, Sampling};

use crate::tiny::{Tiny, VOCAB, prompt};
use crate::{complete, finish, greedy, threads};

/// Starts a request, and holds the engine still at its first token until the caller waits at the barrier.
fn hold(engine: &Engine, max_tokens: usize) -> (Generation, Arc<Barrier>) {
    let barrier = Arc::new(Barrier::new(2));
    let inside = Arc::clone(&barrier);
    let mut request = greedy(&[1], max_tokens);
    request.bar_stop_until = Some(Arc::new(move |_| {
        inside.wait();
        inside.wait();
        true
    }));
    let generation = engine.generate(request).unwrap();
    barrier.wait();
    (generation, barrier)
}

#[test]
fn a_stop_id_is_delivered_and_ends_the_completion() {
    let engine = Tiny::new().engine(threads(1));
    let free = complete(&engine, greedy(&prompt(1, 9), 30));
    assert_eq!((free.tokens.len(), free.reason), (30, Finish::Length));

    let stop = free.tokens[10];
    let length = free.tokens.iter().position(|&token| token == stop).unwrap() + 1;
    for max_tokens in [length, 30] {
        let stopped =
            complete(&engine, Request { stop_ids: vec![stop], ..greedy(&prompt(1, 9), max_tokens) });
        assert_eq!((&stopped.tokens[..], stopped.reason), (&free.tokens[..length], Finish::Stop));
    }
}

#[test]
fn the_context_length_and_a_limit_of_zero_end_a_completion() {
    let engine = Tiny::new().engine(threads(1));
    for (prompt_length, max_tokens, expected) in [(1020, usize::MAX, 4), (1023, 9, 1), (5, 0, 0)] {
        let completion = complete(&engine, greedy(&prompt(1, prompt_length), max_tokens));
        assert_eq!((completion.tokens.len(), completion.reason), (expected, Finish::Length));
    }
}

#[test]
fn stop_ids_are_barred_until_the_awaited_token() {
    let engine = Tiny::new().engine(threads(1));
    for temperature in [0.0, 1.0] {
        // Left alone it would stop at once, and otherwise say 7, 8, 9 and so on, each once.
        let logit_bias = vec![(5, 500.0), (6, 400.0), (7, 300.0), (8, 200.0), (9, 100.0)];
        let sampling = Sampling { logit_bias, temperature, presence_penalty: 1000.0, ..Default::default() };
        let mut request = Request { sampling, stop_ids: vec![5, 6], ..greedy(&[1], 9) };
        assert_eq!(complete(&engine, request.clone()).tokens, [5]);
        request.bar_stop_until = Some(Arc::new(|token| token == 8));
        let completion = complete(&engine, request);
        assert_eq!((completion.tokens, completion.reason), (vec![7, 8, 5], Finish::Stop));
    }
}

#[test]
fn dropping_a_generation_stops_its_work_and_keeps_its_prefix() {
    let model = Tiny::new();
    let whole = [vec![1], complete(&model.engine(threads(1)), greedy(&[1], 50)).tokens].concat();
    let engine = model.engine(threads(1));
    let (running, barrier) = hold(&engine, usize::MAX);
    let waiting = engine.generate(greedy(&[2; 30], usize::MAX)).unwrap();
    drop((running, waiting));
    barrier.wait();

    complete(&engine, greedy(&[3], 60));
    assert_eq!(complete(&engine, greedy(&whole, 1)).cached_tokens, 1);
    assert_eq!(complete(&engine, greedy(&[2; 30], 1)).cached_tokens, 0);
}

#[test]
fn a_full_queue_refuses_until_a_request_finishes() {
    let engine = Tiny::new().engine(Options { max_requests: 1, ..threads(1) });
    let (generation, barrier) = hold(&engine, 3);
    let refused = engine.generate(greedy(&[1], 1));
    barrier.wait();
    assert!(matches!(refused, Err(Error::Overloaded)));
    assert_eq!(finish(generation).tokens.len(), 3);
    assert_eq!(complete(&engine, greedy(&[1], 1)).tokens.len(), 1);
}

#[test]
fn a_short_prompt_does_not_wait_behind_a_long_one() {
    let engine = Tiny::new().engine(threads(1));
    let (_held, barrier) = hold(&engine, 1);
    let (sender, first_tokens) = std::sync::mpsc::channel();
    let generations = [1000, 10].map(|length| {
        let sender = sender.clone();
        let bar_stop_until = Some(Arc::new(move |_| sender.send(length).is_ok()) as _);
        engine.generate(Request { bar_stop_until, ..greedy(&prompt(length as u64, length), 1) }).unwrap()
    });
    barrier.wait();
    drop(generations.map(finish));
    assert_eq!(first_tokens.try_iter().collect::<Vec<_>>(), [10, 1000]);
}

#[test]
fn a_panic_in_the_scheduler_ends_requests_instead_of_hanging_them() {
    let engine = Tiny::new().engine(threads(2));
    assert!(engine.is_alive());
    let request = Request { bar_stop_until: Some(Arc::new(|_| panic!("on purpose"))), ..greedy(&[1], 5) };
    assert_eq!(engine.generate(request).unwrap().blocking_next(), None::<Event>);
    while engine.is_alive() {
        std::thread::yield_now();
    }
    assert!(matches!(engine.generate(greedy(&[1], 1)), Err(Error::Stopped)));
}

fn sampled_with(sampling: Sampling) -> Request {
    Request { sampling, ..greedy(&[1], 1) }
}

#[test]
fn a_bad_request_is_refused_by_the_name_of_its_field() {
    let engine = Tiny::new().engine(threads(1));
    let plain = Sampling::default;
    let unknown = VOCAB as u32;
    for (expected, request) in [
        ("prompt is empty", greedy(&[], 1)),
        ("maximum context length is 1024", greedy(&[1; 1024], 1)),
        ("prompt has the token id 150", greedy(&[1, unknown], 1)),
        ("stop_ids", Request { stop_ids: vec![unknown], ..greedy(&[1], 1) }),
        ("logprobs must be at most 100", Request { logprobs: Some(101), ..greedy(&[1], 1) }),
        ("logit_bias", sampled_with(Sampling { logit_bias: vec![(unknown, 1.0)], ..plain() })),
        ("logit_bias", sampled_with(Sampling { logit_bias: vec![(1, f32::NAN)], ..plain() })),
        ("repetition_penalty", sampled_with(Sampling { repetition_penalty: 0.0, ..plain() })),
        ("presence_penalty", sampled_with(Sampling { presence_penalty: f32::INFINITY, ..plain() })),
        ("frequency_penalty", sampled_with(Sampling { frequency_penalty: f32::NAN, ..plain() })),
        ("temperature", sampled_with(Sampling { temperature: -1.0, ..plain() })),
        ("temperature", sampled_with(Sampling { temperature: f32::NAN, ..plain() })),
        ("min_p", sampled_with(Sampling { min_p: 1.5, ..plain() })),
        ("top_k", sampled_with(Sampling { top_k: Some(0), ..plain() })),
        ("top_p", sampled_with(Sampling { top_p: -0.1, ..plain() })),
    ] {
        let error = engine.generate(request).unwrap_err();
        assert!(matches!(&error, Error::BadRequest(reason) if reason.contains(expected)), "{error}");
    }
}
