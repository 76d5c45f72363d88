//! Hidden states from the embedded engine, and their files.

use std::{fs, os::unix::fs::PermissionsExt};

use safetensors::{Dtype, SafeTensors};
use truetoken_drafter::{Corpus, Extraction, Selection};

use crate::support::{
    HIDDEN, PROMPT, SLOTS, World, assert_fails, fixture, flip_last_byte, floats, options, rounded,
};

fn selection(change: impl FnOnce(&mut Selection)) -> Selection {
    let mut selection = Selection::default();
    change(&mut selection);
    selection
}

fn within(max_disk: u64) -> Selection {
    selection(|selection| selection.max_disk = Some(max_disk))
}

/// The ids whose states are in a row's file.
fn stored_ids(world: &World, row: usize) -> Vec<u32> {
    let bytes = fs::read(world.states_file(row)).unwrap();
    let ids = SafeTensors::deserialize(&bytes).unwrap().tensor("token_ids").unwrap().data().as_chunks().0;
    ids.iter().map(|&id| i64::from_le_bytes(id) as u32).collect()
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
    for (row, ids) in rows.into_iter().enumerate() {
        let bytes = fs::read(world.states_file(row)).unwrap();
        let file = SafeTensors::deserialize(&bytes).unwrap();
        let stored_ids = file.tensor("token_ids").unwrap();
        let states = file.tensor("hidden_states").unwrap();
        assert_eq!(
            stored_ids.data(),
            ids.iter().flat_map(|&id| i64::from(id).to_le_bytes()).collect::<Vec<_>>()
        );
        assert_eq!((states.dtype(), states.shape()), (Dtype::BF16, &[ids.len(), 4, HIDDEN][..]));
        let expected = world.engine.hidden_states(ids, &SLOTS).await.unwrap();
        assert_eq!(floats(&file, "hidden_states"), rounded(&expected));
        assert_eq!(fs::metadata(world.states_file(row)).unwrap().permissions().mode() & 0o777, 0o600);
        total += bytes.len() as u64;
    }
    assert!((announced * 98 / 100..=announced).contains(&total), "{total} bytes, and {announced} announced");
}

#[tokio::test]
async fn only_what_is_missing_or_too_short_is_extracted() {
    let world = World::new(0);
    world.generate(4).await;
    let short = world.corpus(&selection(|selection| selection.max_length = 10)).unwrap();
    let whole = world.corpus(&Selection::default()).unwrap();
    assert_eq!(Extraction::plan(&short).unwrap().tokens(), 40);
    assert_eq!(world.extract(&short).await.unwrap(), 4);
    assert_eq!(world.extract(&whole).await.unwrap(), 4);
    assert_eq!(world.extract(&short).await.unwrap(), 0);
    fs::remove_file(world.states_file(2)).unwrap();
    assert_eq!(world.extract(&whole).await.unwrap(), 1);
}

#[tokio::test]
async fn limits_choose_rows_or_say_that_none_is_left() {
    let world = World::new(0);
    world.generate(5).await;
    let one_row = Extraction::plan(&world.corpus(&Selection::default()).unwrap()).unwrap().bytes() / 5;
    assert_eq!(world.corpus(&within(3 * one_row)).unwrap().rows(), 3);
    assert_eq!(world.corpus(&within(3 * one_row - 1)).unwrap().rows(), 2);
    assert_fails(world.corpus(&within(100)), "raise --max-disk");
    assert_fails(
        world.corpus(&selection(|selection| selection.max_length = PROMPT + 1)),
        "nothing to learn from",
    );
    assert_fails(world.corpus(&selection(|selection| selection.taps = Some([2, 3, 7]))), "has 7 blocks");

    let rows = fs::read_to_string(world.path("run/rows/0.jsonl")).unwrap();
    let defective = rows.replacen('{', r#"{"defects": [{"kind": "runaway", "detail": ""}],"#, 1);
    fs::write(world.path("run/rows/0.jsonl"), defective).unwrap();
    assert_eq!(world.corpus(&Selection::default()).unwrap().rows(), 4);

    world.write_run(&[(0, vec![1; 200], 5)]);
    assert_fails(world.extract(&world.corpus(&Selection::default()).unwrap()).await, "--max-length 199");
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

    assert_eq!([0, 1, 2, 3].map(|row| stored_ids(&world, row).len()), [70, 23, 21, 60]);

    // As separate conversations the rows share nothing, and their files then serve the first run too.
    fs::remove_dir_all(world.path("run/hidden_states")).unwrap();
    world.write_run(&[0, 1, 2, 3].map(|row| (row as u32, rows[row].1.clone(), rows[row].2)));
    world.extract(&world.corpus(&Selection::default()).unwrap()).await.unwrap();
    world.write_run(&rows);
    world.train("whole", &options(2)).await.unwrap();
    assert_eq!([0, 1, 2, 3].map(|row| stored_ids(&world, row).len()), [70, 83, 104, 60]);
    let shared = fs::read(world.path("shared/model.safetensors")).unwrap();
    let whole = fs::read(world.path("whole/model.safetensors")).unwrap();
    assert!(shared == whole);
}

#[tokio::test]
async fn states_of_other_taps_models_or_rows_are_refused() {
    let world = World::new(0);
    let other = World::new(1);
    let rows = world.generate(2).await;
    world.extract(&world.corpus(&Selection::default()).unwrap()).await.unwrap();

    let other_taps = world.corpus(&selection(|selection| selection.taps = Some([1, 3, 5]))).unwrap();
    assert_fails(Extraction::plan(&other_taps), "taps [2, 3, 4], not [1, 3, 5]");
    let other_model = Corpus::open(&world.path("run"), other.target(), &other.codec(), &Selection::default());
    assert_fails(Extraction::plan(&other_model.unwrap()), "states of another model");
    world.write_run(&[(0, rows[1].clone(), PROMPT), (1, rows[0].clone(), PROMPT)]);
    assert_fails(Extraction::plan(&world.corpus(&Selection::default()).unwrap()), "other tokens than row 0");
}

#[tokio::test]
async fn a_damaged_file_is_named() {
    let world = World::new(0);
    world.generate(3).await;
    let corpus = world.corpus(&Selection::default()).unwrap();
    world.extract(&corpus).await.unwrap();
    let sound = fs::read(world.states_file(1)).unwrap();

    for bytes in [&[][..], &sound[..100], &sound[..sound.len() - 1], &[0xff; 64]] {
        fs::write(world.states_file(1), bytes).unwrap();
        assert_fails(Extraction::plan(&corpus), "hs_1.safetensors: it is damaged");
    }
    fs::write(world.states_file(1), sound).unwrap();
    flip_last_byte(&world.states_file(1));
    assert_fails(world.train("out", &options(1)).await, "hs_1.safetensors: it is damaged (its checksum");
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

#[tokio::test]
async fn states_of_format_1_are_still_read() {
    let world = World::new(0);
    fs::create_dir_all(world.path("run/hidden_states")).unwrap();
    for row in [0, 1] {
        let bytes = fs::read(fixture(&format!("states-v1/hs_{row}.safetensors"))).unwrap();
        fs::write(world.states_file(row), bytes).unwrap();
    }
    let first = stored_ids(&world, 0);
    let rest = stored_ids(&world, 1);
    world.write_run(&[(0, first.clone(), 50), (0, [&first[..60], &rest[..]].concat(), 63)]);
    assert_eq!(Extraction::plan(&world.corpus(&Selection::default()).unwrap()).unwrap().rows(), 0);
    assert_eq!(world.train("out", &options(1)).await.unwrap().step, 1);
}
