//! Sources, caps, limits, shuffling and shards.

use std::{ops::Range, path::PathBuf};

use serde_json::json;
use tempfile::TempDir;
use truetoken_dataset::prompts::{Mix, Selection, Shard, Source};

use crate::support::{openings, sorted, write};

fn numbered(folder: &TempDir, name: &str, numbers: Range<usize>) -> PathBuf {
    write(folder.path(), name, numbers.map(|number| format!("Prompt {number}\n")).collect::<String>())
}

fn pick(sources: &[Source], adjust: impl FnOnce(&mut Selection)) -> Mix {
    let mut selection = Selection::default();
    adjust(&mut selection);
    Mix::read(sources, &selection).unwrap()
}

#[test]
fn duplicates_are_dropped_and_caps_hold() {
    let folder = TempDir::new().unwrap();
    let mut sources =
        Source::find(&[numbered(&folder, "a.txt", 0..100), numbered(&folder, "b.txt", 90..120)]).unwrap();
    sources[0].cap = Some(7);
    let mix = pick(&sources, |_| {});
    let counts: Vec<_> =
        mix.counts().iter().map(|count| (count.read, count.duplicates, count.selected)).collect();
    assert_eq!(counts, [(100, 0, 7), (30, 10, 20)]);
    assert_eq!(mix.prompts().filter(|prompt| prompt.as_ref().unwrap().source() == "a.txt").count(), 7);
}

#[test]
fn a_capped_source_is_spread_over_the_mix_like_any_other() {
    let folder = TempDir::new().unwrap();
    let files = [numbered(&folder, "a.txt", 0..5000), numbered(&folder, "b.txt", 5000..5200)];
    let mut sources = Source::find(&files).unwrap();
    sources[0].cap = Some(200);
    let head = pick(&sources, |selection| selection.limit = Some(100));
    assert!((35..65).contains(&head.counts()[0].selected), "{:?}", head.counts());
    assert_eq!(openings(&head), openings(&pick(&sources, |_| {}))[..100]);
}

#[test]
fn the_order_follows_the_seed_alone_and_a_higher_limit_extends_a_lower() {
    let folder = TempDir::new().unwrap();
    let a = numbered(&folder, "a.txt", 0..100);
    let b = numbered(&folder, "b.txt", 100..200);
    let sources = Source::find(&[a.clone(), b.clone()]).unwrap();
    let all = openings(&pick(&sources, |_| {}));
    assert_eq!(openings(&pick(&Source::find(&[b, a]).unwrap(), |_| {})), all);
    assert_ne!(openings(&pick(&sources, |selection| selection.seed = 1)), all);

    let few = pick(&sources, |selection| selection.limit = Some(30));
    assert_eq!(openings(&few), all[..30]);
    assert!(few.counts().iter().all(|count| count.selected > 5));
}

#[test]
fn shards_divide_the_limited_mix() {
    let folder = TempDir::new().unwrap();
    let sources = Source::find(&[numbered(&folder, "a.txt", 0..200)]).unwrap();
    let part = |shard: &str| {
        openings(&pick(&sources, |selection| {
            selection.limit = Some(90);
            selection.shard = shard.parse().unwrap();
        }))
    };
    let parts = ["0/3", "1/3", "2/3"].map(part);
    assert!(parts.iter().all(|part| part.len() > 15));
    assert_eq!(sorted(parts.concat()), sorted(part("0/1")));
    assert!(["3/3", "1", "0/0", "-1/2"].iter().all(|text| text.parse::<Shard>().is_err()));
}

#[test]
fn a_folder_gives_its_prompt_files_distinct_names() {
    let folder = TempDir::new().unwrap();
    let kept = ["code/train.txt", "maths/train.txt", "web-00000-of-00002.txt", "web-00001-of-00002.txt"];
    let passed_over = [
        "README.txt",
        ".cache/a.txt",
        "notes.md",
        "run/manifest.json",
        "run/rows/a.jsonl",
        "LICENSE-MIT.txt",
    ];
    for name in kept.iter().chain(&passed_over) {
        write(folder.path(), name, name);
    }
    let sources = Source::find(&[folder.path().into(), folder.path().join(kept[0])]).unwrap();
    let mix = pick(&sources, |_| {});
    let counts: Vec<_> = mix.counts().iter().map(|count| (&*count.source, count.read)).collect();
    assert_eq!(counts, [("code/train.txt", 1), ("maths/train.txt", 1), ("web.txt", 2)]);
}

#[test]
fn a_file_is_not_passed_over_for_how_its_name_begins() {
    let folder = TempDir::new().unwrap();
    let names = ["licence_questions.txt", "manifest.json", "notices.txt", "readme_tasks.jsonl", "state.json"];
    for name in names {
        write(folder.path(), name, format!("{name:?}"));
    }
    let sources = Source::find(&[folder.path().into()]).unwrap();
    assert_eq!(sources.iter().map(|source| &source.name).collect::<Vec<_>>(), names);
}

#[test]
fn the_sessions_in_a_folder_are_one_source() {
    let folder = TempDir::new().unwrap();
    let session = "projects/app/46dd25a8-a71a-42f1-a7a6-65feb751e073";
    let log = |text: &str| {
        let message = json!({"role": "user", "content": text});
        json!({"type": "user", "uuid": "1", "parentUuid": null, "message": message}).to_string()
    };
    write(folder.path(), &format!("{session}.jsonl"), log("A"));
    write(folder.path(), &format!("{session}/subagents/agent-a74f.jsonl"), log("B"));
    write(folder.path(), &format!("{session}/subagents/agent-a74f.meta.json"), "{}");
    write(folder.path(), &format!("{session}/tool-results/1.txt"), "A tool's output");
    let unused_session = "projects/app/00000000-a71a-42f1-a7a6-65feb751e073.jsonl";
    write(folder.path(), unused_session, r#"{"type": "summary", "leafUuid": "1"}"#);

    let mix = pick(&Source::find(&[folder.path().join("projects/")]).unwrap(), |_| {});
    let counts: Vec<_> = mix.counts().iter().map(|count| (&*count.source, count.read, count.bad)).collect();
    assert_eq!(counts, [("projects", 2, 0)]);
    assert_eq!(sorted(openings(&mix)), ["A", "B"]);
}
