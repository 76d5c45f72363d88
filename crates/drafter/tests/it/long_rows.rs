//! Rows that are longer than a file of states, and than a batch.

use std::{fs, num::NonZeroUsize};

use truetoken_drafter::{Curve, Extraction, Selection, Source};

use crate::support::{World, options, read_json, text, with};

#[tokio::test]
async fn no_default_cuts_a_row_and_a_system_prompt_is_computed_once() {
    let world = World::with_context(0, 10_000);
    let system = text(0, 8_500);
    let rows = [1, 2, 3].map(|row| (row, [&system[..], &text(row.into(), 60)].concat(), 8_520));
    world.write_run(&rows);
    let corpus = world.corpus(&Selection::default()).unwrap();
    assert_eq!(Extraction::plan(&corpus).unwrap().tokens(), 8_500 + 3 * 60);

    world.train("out", &options(1)).await.unwrap();
    assert_eq!(Curve::read(&world.path("out")).unwrap().last().unwrap().tokens, 2 * 39);
    assert_eq!(read_json(&world.path("out/config.json"))["sliding_window"], 2048);
    assert_eq!(world.stored_lengths(), [&[60, 60, 368][..], &[1024; 8]].concat());
}

#[tokio::test]
async fn an_extraction_that_is_dropped_inside_a_row_goes_on_from_its_last_file() {
    let world = World::with_context(0, 3_000);
    world.write_run(&[(0, text(0, 2_500), 2_400)]);
    let corpus = world.corpus(&Selection::default()).unwrap();
    let (stored, mut news) = tokio::sync::mpsc::unbounded_channel();
    let job = Extraction::plan(&corpus).unwrap();
    tokio::select! {
        _ = job.run(Source::Engine(&world.engine), |tokens| stored.send(tokens).unwrap()) => {}
        _ = news.recv() => {}
    }
    let kept: usize = world.stored_lengths().iter().sum();
    assert!(kept >= 1024);
    assert_eq!(Extraction::plan(&corpus).unwrap().tokens() as usize, 2_500 - kept);

    world.train("resumed", &options(1)).await.unwrap();
    fs::remove_dir_all(world.path("run/hidden_states")).unwrap();
    world.train("straight", &options(1)).await.unwrap();
    let weights =
        ["resumed", "straight"].map(|out| fs::read(world.path(out).join("model.safetensors")).unwrap());
    assert!(weights[0] == weights[1]);
}

#[tokio::test]
async fn a_lone_session_is_one_row_that_is_learnt_a_batch_at_a_time() {
    let world = World::with_context(0, 3_000);
    let session = text(0, 2_100);
    let turns: Vec<_> = (1..=30).map(|turn| (0, session[..70 * turn].to_vec(), 70 * turn - 41)).collect();
    world.write_run(&turns);
    assert_eq!(world.corpus(&Selection::default()).unwrap().rows(), 1);

    world.train("out", &options(1)).await.unwrap();
    let seen: Vec<u64> = Curve::read(&world.path("out")).unwrap().iter().map(|point| point.tokens).collect();
    // All but the last twentieth, which is held out.
    assert_eq!(seen.last(), Some(&(30 * 40 * 19 / 20)));
    assert!(seen.windows(2).all(|pair| pair[1] - pair[0] <= 150), "{seen:?}");
}

/// With one draft step, cutting a row loses no guess, so the loss on it must stay as it is.
#[tokio::test]
async fn a_piece_sees_what_it_would_see_in_the_whole_row() {
    let world = World::with_context(0, 1_000);
    world.write_run(&[(0, text(0, 600), 200), (1, text(1, 600), 200)]);
    world.train("first", &options(2)).await.unwrap();
    let mut losses = Vec::new();
    for window in [0, 50] {
        for batch_tokens in [1_000, 30] {
            let options = with(options(1), |options| {
                options.init = Some(world.path("first"));
                options.draft_steps = NonZeroUsize::new(1);
                options.window = Some(window);
                options.batch_tokens = NonZeroUsize::new(batch_tokens);
            });
            let report = world.train_until(&format!("{window}-{batch_tokens}"), &options, 1).await.unwrap();
            losses.push(report.before.unwrap().loss);
        }
    }
    let distance = |a: usize, b: usize| (losses[a] / losses[b] - 1.0).abs();
    assert!(distance(0, 1) < 1e-5 && distance(2, 3) < 1e-5 && distance(0, 2) > 1e-4, "{losses:?}");
}
