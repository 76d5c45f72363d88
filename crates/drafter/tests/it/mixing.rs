//! Several runs, and the filters of an export.

use std::{fs, ops::ControlFlow};

use truetoken_dataset::{Origin, Run, export::export};
use truetoken_drafter::{Corpus, Selection, Training};

use crate::support::{PROMPT, World, assert_fails, edit_json, options, text, with};

#[tokio::test]
async fn several_runs_keep_their_own_states_and_train_as_one() {
    let world = World::new(0);
    let rows: Vec<_> = (0..6).map(|row| (row, text(row.into(), 30), PROMPT)).collect();
    world.write_run(&rows);
    world.train("together", &options(2)).await.unwrap();
    fs::remove_dir_all(world.path("run")).unwrap();
    for (name, part) in [("a", &rows[..4]), ("b", &rows[4..])] {
        world.write_run(part);
        fs::rename(world.path("run"), world.path(name)).unwrap();
    }

    // A run that is named twice counts once.
    let runs = ["a", "b", "a"].map(|name| world.path(name));
    let training =
        Training::prepare(&runs, world.target(), &world.codec(), &world.path("mixed"), &options(2));
    let training = training.unwrap();
    assert_eq!(world.extract(training.corpus()).await.unwrap(), 6);
    training.run(|_| ControlFlow::Continue(())).unwrap();
    let weights =
        ["together", "mixed"].map(|out| fs::read(world.path(out).join("model.safetensors")).unwrap());
    assert!(weights[0] == weights[1]);

    let alone = Corpus::open(&runs[1..2], world.target(), &world.codec(), &Selection::default()).unwrap();
    assert_eq!(world.extract(&alone).await.unwrap(), 0);
    edit_json(&world.path("b/manifest.json"), |manifest| manifest["tokenizer_sha256"] = "other".into());
    assert_fails(Corpus::open(&runs, world.target(), &world.codec(), &Selection::default()), "tokenizer");
}

#[tokio::test]
async fn the_rows_are_those_of_an_export_with_the_same_filters() {
    let world = World::new(0);
    let session = text(0, 90);
    let mut rows: Vec<_> = [30, 60, 90].map(|end| (0, session[..end].to_vec(), end - 10)).into();
    rows.extend((1..=4).map(|row| (row, text(row.into(), 40), PROMPT)));
    world.write_run(&rows);
    let stored = fs::read_to_string(world.path("run/rows/0.jsonl")).unwrap();
    let mut lines: Vec<String> = stored.split_inclusive('\n').map(str::to_owned).collect();
    lines[3] = lines[3].replacen('{', r#"{"defects": [{"kind": "runaway", "detail": ""}],"#, 1);
    lines[4] = lines[4].replace("sampled", "rebuilt");
    lines[5] = lines[5].replace(r#""length""#, r#""stop""#);
    fs::write(world.path("run/rows/0.jsonl"), lines.concat()).unwrap();

    let all = Selection::default();
    let cases = [
        (all.clone(), 4),
        (with(all.clone(), |selection| selection.filters.keep_turns_apart = true), 6),
        (with(all.clone(), |selection| selection.filters.keep_defective = true), 5),
        (with(all.clone(), |selection| selection.filters.drop_cut = true), 1),
        (with(all.clone(), |selection| selection.filters.min_length = 50), 1),
        (with(all, |selection| selection.filters.origin = Some(Origin::Sampled)), 3),
    ];
    for (selection, expected) in cases {
        let runs = [Run::open(&world.path("run")).unwrap()];
        let exported = export(&runs, &world.path("rows.jsonl"), &selection.filters).unwrap().files[0].rows;
        assert_eq!([world.corpus(&selection).unwrap().rows(), exported], [expected; 2], "{selection:?}");
    }
}
