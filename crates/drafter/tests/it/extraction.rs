//! Hidden states from the embedded engine, and their files.

use std::{fs, os::unix::fs::PermissionsExt};

use safetensors::{Dtype, SafeTensors};
use truetoken_drafter::{Corpus, Extraction, Selection};

use crate::support::{
    HIDDEN, PROMPT, SLOTS, World, assert_fails, flip_last_byte, floats, options, rounded, with,
};

fn selection(change: impl FnOnce(&mut Selection)) -> Selection {
    with(Selection::default(), change)
}

fn within(max_disk: u64) -> Selection {
    selection(|selection| selection.max_disk = Some(max_disk))
}

#[tokio::test]
async fn files_have_speculators_layout_and_the_size_that_was_announced() {
    let world = World::new(0);
    let rows = world.generate(3).await;
    fs::set_permissions(world.path("run/manifest.json"), fs::Permissions::from_mode(0o600)).unwrap();
    let corpus = world.corpus(&Selection::default()).unwrap();
    let announced = Extraction::plan(&corpus).unwrap().bytes();
    assert_eq!(world.extract(&corpus).await.unwrap(), 3);

    let mut total = 0;
    for ids in rows {
        let path = world.states_file(&ids);
        let bytes = fs::read(&path).unwrap();
        let file = SafeTensors::deserialize(&bytes).unwrap();
        let states = file.tensor("hidden_states").unwrap();
        assert_eq!((states.dtype(), states.shape()), (Dtype::BF16, &[ids.len(), 4, HIDDEN][..]));
        let expected = world.engine.hidden_states(ids, &SLOTS).await.unwrap();
        assert_eq!(floats(&file, "hidden_states"), rounded(&expected));
        assert_eq!(fs::metadata(path).unwrap().permissions().mode() & 0o777, 0o600);
        total += bytes.len() as u64;
    }
    assert!((announced * 97 / 100..=announced).contains(&total), "{total} bytes, and {announced} announced");
}

#[tokio::test]
async fn only_what_is_missing_or_too_short_is_extracted() {
    let world = World::new(0);
    let rows = world.generate(4).await;
    let short = world.corpus(&selection(|selection| selection.max_length = Some(10))).unwrap();
    let whole = world.corpus(&Selection::default()).unwrap();
    assert_eq!(Extraction::plan(&short).unwrap().tokens(), 40);
    assert_eq!(world.extract(&short).await.unwrap(), 4);
    assert_eq!(world.extract(&whole).await.unwrap(), 4);
    assert_eq!(world.extract(&short).await.unwrap(), 0);
    fs::remove_file(world.states_file(&rows[2])).unwrap();
    assert_eq!(world.extract(&whole).await.unwrap(), 1);
}

#[tokio::test]
async fn limits_choose_rows_or_say_that_none_is_left() {
    let world = World::new(0);
    world.generate(5).await;
    let one_row = Extraction::plan(&world.corpus(&Selection::default()).unwrap()).unwrap().bytes() / 5;
    assert_eq!(world.corpus(&within(3 * one_row)).unwrap().rows(), 3);
    assert_eq!(world.corpus(&within(3 * one_row - 1)).unwrap().rows(), 2);
    world.extract(&world.corpus(&within(3 * one_row)).unwrap()).await.unwrap();
    assert_eq!(world.corpus(&within(3 * one_row)).unwrap().rows(), 3);
    assert_fails(world.corpus(&within(100)), "raise --max-disk");
    assert_fails(
        world.corpus(&selection(|selection| selection.max_length = Some(PROMPT + 1))),
        "nothing to learn from",
    );
    assert_fails(world.corpus(&selection(|selection| selection.taps = Some([2, 3, 7]))), "has 7 blocks");

    let rows = fs::read_to_string(world.path("run/rows/0.jsonl")).unwrap();
    let defective = rows.replacen('{', r#"{"defects": [{"kind": "runaway", "detail": ""}],"#, 1);
    fs::write(world.path("run/rows/0.jsonl"), defective).unwrap();
    assert_eq!(world.corpus(&Selection::default()).unwrap().rows(), 4);

    // An answer that the context cut fills it.
    world.write_run(&[(0, vec![1; 200], 5)]);
    let full = world.corpus(&Selection::default()).unwrap();
    assert_eq!([world.extract(&full).await.unwrap(), world.extract(&full).await.unwrap()], [1, 0]);
    world.write_run(&[(0, vec![1; 201], 5)]);
    assert_fails(world.extract(&world.corpus(&Selection::default()).unwrap()).await, "--max-length 200");
    world.write_run(&[(0, vec![1, 2, 600, 4], 1)]);
    assert_fails(world.corpus(&Selection::default()), "token id 600");
    world.write_run(&[]);
    assert_fails(world.corpus(&Selection::default()), "no rows");
}

#[tokio::test]
async fn a_shared_prefix_is_stored_once_and_trains_to_the_same_drafter() {
    let world = World::new(0);
    let first = world.complete((0..50).collect(), 20).await;
    // The second turn drops the end of the first, as templates drop reasoning. The third keeps all of the second.
    let second = world.complete([&first[..60], &[7, 8, 9]].concat(), 20).await;
    let third = world.complete([&second[..], &[5]].concat(), 20).await;
    let other = world.complete((0..50).collect(), 10).await;
    let rows = [(0, first, 50), (0, second, 63), (0, third, 84), (1, other, 50)];
    world.write_run(&rows);
    world.train("shared", &options(2)).await.unwrap();
    // The third turn stands for the second, and the other conversation has no token of its own.
    assert_eq!(world.stored_lengths(), [44, 70]);

    // Extracted in another order, the same states lie in other files.
    fs::remove_dir_all(world.path("run/hidden_states")).unwrap();
    world.write_run(&[3, 2, 1, 0].map(|row| rows[row].clone()));
    world.extract(&world.corpus(&Selection::default()).unwrap()).await.unwrap();
    world.write_run(&rows);
    world.train("reversed", &options(2)).await.unwrap();
    assert_eq!(world.stored_lengths(), [10, 44, 60]);
    let shared = fs::read(world.path("shared/model.safetensors")).unwrap();
    assert!(shared == fs::read(world.path("reversed/model.safetensors")).unwrap());

    // Without the prefix's file, only the prefix is extracted again.
    fs::remove_file(world.states_file(&rows[3].1)).unwrap();
    assert_eq!(Extraction::plan(&world.corpus(&Selection::default()).unwrap()).unwrap().tokens(), 60);
}

#[tokio::test]
async fn a_sharded_run_that_grows_keeps_its_states() {
    let world = World::new(0);
    let rows = world.generate(4).await;
    let all = fs::read_to_string(world.path("run/rows/0.jsonl")).unwrap();
    let lines: Vec<_> = all.split_inclusive('\n').collect();
    fs::write(world.path("run/rows/0.jsonl"), lines[0]).unwrap();
    fs::write(world.path("run/rows/1.jsonl"), lines[2..].concat()).unwrap();
    assert_eq!(world.extract(&world.corpus(&Selection::default()).unwrap()).await.unwrap(), 3);

    fs::write(world.path("run/rows/0.jsonl"), lines[..2].concat()).unwrap();
    let grown = world.corpus(&Selection::default()).unwrap();
    assert_eq!(Extraction::plan(&grown).unwrap().tokens(), rows[1].len() as u64);
    world.train("out", &options(1)).await.unwrap();
}

#[tokio::test]
async fn what_a_killed_job_half_wrote_is_deleted() {
    let world = World::new(0);
    world.generate(2).await;
    let draft = world.path("run/hidden_states/hs_0123456789abcdef.safetensors.partial");
    fs::create_dir(draft.parent().unwrap()).unwrap();
    fs::write(&draft, "half").unwrap();
    assert_eq!(world.extract(&world.corpus(&Selection::default()).unwrap()).await.unwrap(), 2);
    assert!(!draft.exists());
}

#[tokio::test]
async fn states_of_other_taps_or_models_are_refused() {
    let world = World::new(0);
    let other = World::new(1);
    world.generate(2).await;
    world.extract(&world.corpus(&Selection::default()).unwrap()).await.unwrap();

    let other_taps = world.corpus(&selection(|selection| selection.taps = Some([1, 3, 5]))).unwrap();
    assert_fails(Extraction::plan(&other_taps), "taps [2, 3, 4], not [1, 3, 5]");
    let other_model =
        Corpus::open(&[world.path("run")], other.target(), &other.codec(), &Selection::default());
    assert_fails(Extraction::plan(&other_model.unwrap()), "states of another model");
}

#[tokio::test]
async fn a_damaged_file_is_named() {
    let world = World::new(0);
    let rows = world.generate(3).await;
    let corpus = world.corpus(&Selection::default()).unwrap();
    world.extract(&corpus).await.unwrap();
    let path = world.states_file(&rows[1]);
    let sound = fs::read(&path).unwrap();

    for bytes in [&[][..], &sound[..100], &sound[..sound.len() - 1], &[0xff; 64]] {
        fs::write(&path, bytes).unwrap();
        assert_fails(Extraction::plan(&corpus), &format!("{}: it is damaged", path.display()));
    }
    fs::write(&path, sound).unwrap();
    flip_last_byte(&path);
    assert_fails(
        world.train("out", &options(1)).await,
        &format!("{}: it is damaged (its checksum", path.display()),
    );
}

#[tokio::test]
async fn two_jobs_do_not_write_at_once() {
    let world = World::new(0);
    world.generate(2).await;
    let corpus = world.corpus(&Selection::default()).unwrap();
    let _extraction = Extraction::plan(&corpus).unwrap();
    assert_fails(Extraction::plan(&corpus), "another job is writing");
    let _training = world.prepare("out", &options(1)).unwrap();
    assert_fails(world.prepare("out", &options(1)), "another job is writing");
}
