//! States and checkpoints of format 1, as the release that had it wrote them.

use std::{fs, num::NonZeroUsize};

use serde_json::json;
use truetoken_drafter::{Extraction, Selection};

use crate::support::{PROMPT, World, copy_folder, edit_json, fixture, options, stored_ids, text, with};

fn missing_tokens(world: &World) -> u64 {
    Extraction::plan(&world.corpus(&Selection::default()).unwrap()).unwrap().tokens()
}

#[tokio::test]
async fn states_are_found_wherever_their_rows_now_lie() {
    let world = World::new(0);
    copy_folder(&fixture("states-v1"), &world.path("run/hidden_states"));
    let first = stored_ids(&fixture("states-v1/hs_0.safetensors"));
    let second = [&first[..60], &stored_ids(&fixture("states-v1/hs_1.safetensors"))].concat();
    world.write_run(&[(0, first.clone(), 50), (0, second.clone(), 63)]);
    assert_eq!(missing_tokens(&world), 0);
    assert_eq!(world.train("out", &options(1)).await.unwrap().step, 1);

    // A new row takes the place of the first, and the second's conversation goes on.
    world.write_run(&[(1, text(1, 40), PROMPT), (0, first, 50), (0, [second, text(2, 9)].concat(), 85)]);
    assert_eq!(missing_tokens(&world), 40 + 9);
    world.train("grown", &options(1)).await.unwrap();
    for name in ["hs_0.safetensors", "hs_1.safetensors"] {
        let now = fs::read(world.path("run/hidden_states").join(name)).unwrap();
        assert!(now == fs::read(fixture("states-v1").join(name)).unwrap());
    }
}

#[tokio::test]
async fn a_checkpoint_resumes_and_can_be_started_from() {
    let world = World::new(0);
    world.write_run(&[(0, (0..40).collect(), PROMPT), (1, (30..70).collect(), PROMPT)]);
    copy_folder(&fixture("checkpoint-v1"), &world.path("out"));
    assert_eq!(world.prepare("out", &options(4)).unwrap().plan().resumed_steps, 2);
    assert_eq!(world.train("out", &options(4)).await.unwrap().step, 4);
    let further = with(options(1), |options| options.init = Some(fixture("checkpoint-v1")));
    world.train("further", &further).await.unwrap();
}

/// Its run has a defective row, turns that would now be merged, and answers that would now be learnt in pieces.
#[tokio::test]
async fn an_interrupted_training_ends_as_it_would_have_without_extracting_again() {
    let world = World::new(0);
    copy_folder(&fixture("training-v1"), &world.path(""));
    let tokenizer = json!(world.codec().fingerprints().0);
    edit_json(&world.path("run/manifest.json"), |manifest| manifest["tokenizer_sha256"] = tokenizer);
    assert_eq!(missing_tokens(&world), 0);
    let options = with(options(12), |options| {
        options.batch_tokens = NonZeroUsize::new(16);
        options.draft_vocabulary = NonZeroUsize::new(280);
        options.selection.max_disk = Some(80_000);
    });
    assert_eq!(world.prepare("drafter", &options).unwrap().plan().resumed_steps, 7);

    // A kill while the state is first saved in the new format leaves this beside the old one.
    fs::write(world.path("drafter/trainer/state.safetensors.partial"), "half").unwrap();
    world.train_until("drafter", &options, 20).await.unwrap();
    let report = world.train("drafter", &options).await.unwrap();
    let loss = report.after.unwrap().loss;
    assert!(report.step == 60 && (loss - 18.400).abs() < 0.002, "{loss} at step {}", report.step);
    assert_eq!(world.states_files().len(), 8);
}
