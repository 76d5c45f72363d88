//! The engine through its public interface, on tiny random models that the tests write.

mod adaptive;
mod cache;
mod drafters;
mod forward;
mod lifecycle;
mod loading;
mod logprobs;
mod masks;
mod reference;
mod reproducibility;
mod sampling;
mod speculation;
mod states;
mod tiny;

use std::num::NonZeroUsize;

use truetoken_engine::{
    Engine, Event, Finish, Generation, Logprobs, Options, Request, Sampling, Speculation,
};

#[derive(Debug, PartialEq)]
struct Completion {
    tokens: Vec<u32>,
    logprobs: Vec<Logprobs>,
    reason: Finish,
    cached_tokens: usize,
    /// The drafts of each pass that had any, and how many were accepted, if the request asked.
    passes: Vec<(Vec<u32>, usize)>,
}

fn finish(mut generation: Generation) -> Completion {
    let mut tokens = Vec::new();
    let mut logprobs = Vec::new();
    let mut passes = Vec::new();
    loop {
        match generation.blocking_next().expect("a generation ends with Finished") {
            Event::Tokens(more) => tokens.extend(more),
            Event::Logprobs(more) => {
                assert_eq!(logprobs.len(), tokens.len(), "log-probabilities come just before their tokens");
                logprobs.extend(more);
            }
            Event::Finished { reason, cached_tokens } => {
                return Completion { tokens, logprobs, reason, cached_tokens, passes };
            }
            Event::Drafted { drafts, accepted } => passes.push((drafts, accepted)),
            other => panic!("{other:?} is new"),
        }
    }
}

fn complete(engine: &Engine, request: Request) -> Completion {
    finish(engine.generate(request).unwrap())
}

/// Queues all of the requests before it reads any answer.
fn complete_together(engine: &Engine, requests: impl IntoIterator<Item = Request>) -> Vec<Completion> {
    let generations: Vec<_> = requests.into_iter().map(|request| engine.generate(request).unwrap()).collect();
    generations.into_iter().map(finish).collect()
}

fn greedy(prompt: &[u32], max_tokens: usize) -> Request {
    let sampling = Sampling { temperature: 0.0, ..Default::default() };
    Request { prompt: prompt.to_vec(), max_tokens, sampling, ..Default::default() }
}

fn threads(count: usize) -> Options {
    Options { threads: NonZeroUsize::new(count), ..Default::default() }
}

fn without_speculation() -> Options {
    Options { speculation: Speculation::Off, ..threads(1) }
}
