//! The trainer and the engine were written apart, and must run the same network.

use truetoken_drafter::unroll;
use truetoken_engine::{DrafterConfig, Engine, Error, Event, Options, Request, Sampling, Speculation};

use crate::support::{HIDDEN, SLOTS, World, options};

/// The trainer rounds the model's states to bf16, and the engine does not.
const TOLERANCE: f32 = 0.03;

#[tokio::test]
async fn the_engine_drafts_what_the_trainer_ranks_first() {
    let world = World::new(1);
    world.generate(40).await;
    world.train("drafter", &options(6)).await.unwrap();
    let folder = world.path("drafter");
    let vocabulary = DrafterConfig::read(&folder).unwrap().vocabulary().unwrap();
    let with_drafter =
        Options { drafter: Some(folder.clone()), speculation: Speculation::Fixed, ..Default::default() };
    let engine = Engine::load(world.model.path(), with_drafter.clone()).unwrap();

    let mut ids: Vec<u32> = (0..50).map(|at| at * 31 % 256).collect();
    let sampling = Sampling { seed: 1, ..Default::default() };
    let request =
        Request { prompt: ids.clone(), max_tokens: 60, sampling, report_drafts: true, ..Default::default() };
    let mut generation = engine.generate(request).unwrap();
    let mut drafts_checked = 0;
    let mut exact = 0;
    while let Some(event) = generation.next().await {
        match event {
            Event::Tokens(more) => ids.extend(more),
            Event::Drafted { drafts, .. } => {
                // Given the drafts as the tokens that follow, the trainer's steps are the engine's chain.
                let chain = [&ids[..], &drafts].concat();
                let mut states = engine.hidden_states(ids[..ids.len() - 1].into(), &SLOTS).await.unwrap();
                states.resize(chain.len() * SLOTS.len() * HIDDEN, 0.0);
                let steps = unroll(&folder, &world.target(), &chain, &states, drafts.len()).unwrap();
                for (rows, draft) in steps.iter().zip(&drafts) {
                    let logits = &rows[ids.len() - 2];
                    let best = logits.iter().copied().fold(f32::MIN, f32::max);
                    let gap = best - logits[vocabulary.binary_search(draft).unwrap()];
                    assert!(gap < TOLERANCE, "{gap} after {} tokens", ids.len());
                    drafts_checked += 1;
                    exact += usize::from(gap == 0.0);
                }
            }
            _ => {}
        }
    }
    assert!(drafts_checked > 100 && exact * 100 >= drafts_checked * 97, "{exact} of {drafts_checked}");

    let error = Engine::load(World::new(2).model.path(), with_drafter).unwrap_err();
    assert!(matches!(&error, Error::Drafter { problem, .. } if problem.contains("other weights")), "{error}");
}
