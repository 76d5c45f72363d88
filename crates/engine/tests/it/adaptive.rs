//! The engine's default: suffix drafts beside any drafter, as far as they pay.

use serde_json::json;
use truetoken_engine::{Event, Options, Request, Sampling, SimulatedPass, Simulation};

use crate::speculation::{
    PAIR, complete_in_turn, drafter, held_to, outcomes, run_lengths, sampled, varied_request,
};
use crate::tiny::{PAGE_BYTES, Tiny, VOCAB, prompt};
use crate::{Completion, complete, complete_together, greedy, reference, threads, without_speculation};

/// A request whose answer is noise, and the same every time.
fn noise(caller: u64) -> Request {
    let sampling = Sampling { seed: 3, temperature: 50.0, ..Default::default() };
    Request { sampling, caller, report_drafts: true, ..greedy(&prompt(1, 130), 100) }
}

fn accepted(completion: &Completion) -> usize {
    completion.passes.iter().map(|(_, accepted)| accepted).sum()
}

#[test]
fn greedy_and_seeded_output_is_that_of_plain_decoding() {
    let model = Tiny::bit_sensitive();
    let mut requests = Vec::new();
    for (seed, length) in (0..).zip([1, 2, 63, 64, 65, 130]) {
        requests.push(held_to(&PAIR, greedy(&prompt(seed, length), 150)));
        requests.push(sampled(seed, &prompt(seed, length), 5 + 20 * seed as usize));
        requests.push(Request { stop_ids: vec![seed as u32], ..noise(0) });
    }
    // The second round drafts from the first.
    requests.extend(requests.clone());
    let plain = complete_in_turn(&model.engine(without_speculation()), &requests);
    assert_eq!(run_lengths(&plain).count(), 0);
    for engine in [model.engine(threads(2)), model.with_drafter(&drafter(), threads(2))] {
        let drafted = complete_in_turn(&engine, &requests);
        assert_eq!(outcomes(&drafted), outcomes(&plain));
        assert!(run_lengths(&drafted).any(|accepted| accepted > 3));
    }
}

#[test]
fn batches_and_a_short_cache_change_nothing() {
    let model = Tiny::bit_sensitive();
    for (count, pages) in [(3, 100), (20, 100), (2, 7), (9, 7), (9, 11)] {
        let requests = (0..count).map(varied_request);
        let expected = complete_together(&model.engine(without_speculation()), requests.clone());
        let options = Options { cache_bytes: pages * PAGE_BYTES, ..threads(2) };
        for engine in [model.engine(options.clone()), model.with_drafter(&drafter(), options)] {
            let drafted = complete_together(&engine, requests.clone());
            assert_eq!(outcomes(&drafted), outcomes(&expected), "{count} requests in {pages} pages");
        }
    }
}

#[test]
fn a_caller_drafts_from_its_own_outputs_and_caches_and_from_no_others() {
    let engine = Tiny::new().engine(threads(1));
    let first = complete(&engine, noise(1));
    let stranger = complete(&engine, noise(2));
    let again = complete(&engine, noise(1));
    assert_eq!([&stranger.tokens, &again.tokens], [&first.tokens; 2]);
    assert_eq!([first.cached_tokens, stranger.cached_tokens, again.cached_tokens], [0, 0, 129]);
    assert!(accepted(&stranger) < 10 && accepted(&again) > 60, "{stranger:?} {again:?}");

    let together = complete_together(&engine, [3, 4, 3].map(noise));
    let cached = together.iter().map(|completion| completion.cached_tokens > 0);
    assert_eq!(cached.collect::<Vec<_>>(), [false, false, true]);
}

#[test]
fn a_drafter_that_was_idle_drafts_as_if_it_had_kept_up() {
    let model = Tiny::new();
    // The answer is noise, so this drafter is soon run only now and then.
    let all: Vec<u32> = (0..VOCAB as u32).collect();
    let drafter = Tiny::drafter(&all, json!({}));
    let engine = model.with_drafter(&drafter, threads(1));
    let mut tokens = vec![1];
    let mut generation =
        engine.generate(Request { prompt: tokens.clone(), max_tokens: 250, ..noise(0) }).unwrap();
    let mut chains = Vec::new();
    while let Some(event) = generation.blocking_next() {
        match event {
            Event::Drafted { drafts, .. } => chains.push((tokens.len(), drafts)),
            Event::Tokens(more) => tokens.extend(more),
            _ => {}
        }
    }
    let streams = reference::streams(&model, &tokens);
    chains.retain(|(known, drafts)| {
        *known > 120
            && *drafts == reference::drafts(&model, &drafter, &streams, &tokens[..*known], drafts.len())
    });
    assert!((3..20).contains(&chains.len()), "{chains:?}");
}

fn simulate(simulation: &mut Simulation, prompt: &[u32], output: &[u32], right: usize) -> Vec<SimulatedPass> {
    simulation.request(&[prompt, output].concat(), prompt.len(), |_| right)
}

fn drafted(passes: &[SimulatedPass]) -> usize {
    passes.iter().map(|pass| pass.drafted).sum()
}

#[test]
fn a_copy_is_drafted_in_long_chains_and_taken_up_again_after_an_edit() {
    let file: Vec<u32> = (0..400).collect();
    let mut edited = file.clone();
    edited[200] = 999;
    let passes = simulate(&mut Simulation::default(), &file, &edited, 0);
    assert!(passes.len() < 40, "{passes:?}");
    assert!(passes[0].drafted < 6 && passes[10].accepted == Options::MAX_DRAFT_TOKENS, "{passes:?}");
}

#[test]
fn drafts_stop_where_matches_mislead() {
    // Every token has occurred before, and never with the same one after it.
    let misleading: Vec<u32> = (1..30).flat_map(|step| (0..101).map(move |at| at * step % 101)).collect();
    let passes = simulate(&mut Simulation::default(), &[0], &misleading, 0);
    assert!(drafted(&passes[1000..]) < 20, "{}", drafted(&passes[1000..]));
}

#[test]
fn a_drafter_is_dropped_while_it_fails_and_taken_up_again_when_it_is_right() {
    let mut simulation = Simulation::with_drafter(3);
    let fresh = |start: u32| (start..start + 1000).collect::<Vec<_>>();
    let failing = simulate(&mut simulation, &[0], &fresh(1000), 0);
    assert!(drafted(&failing[199..]) <= 800 / 32 + 1, "{}", drafted(&failing[199..]));
    let right = simulate(&mut simulation, &[0], &fresh(2000), 3);
    assert!(right.len() < 270, "{}", right.len());
    // A strong match promises more than three drafts can.
    assert!(simulate(&mut simulation, &[0], &fresh(2000), 3).len() < 80);
}
