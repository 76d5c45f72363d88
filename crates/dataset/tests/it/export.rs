//! Filtering, merging, splitting and writing.

use std::{fs::File, path::Path};

use parquet::file::reader::SerializedFileReader;
use serde_json::{Value, json};
use tempfile::TempDir;
use truetoken_dataset::{
    Error, Origin, Run,
    export::{Options, Report, export},
};

use crate::support::{json_lines, read_json_lines, write};

/// A row whose last `generated` ids are the model's.
fn row(conversation: &str, turn: usize, ids: &[u32], generated: usize) -> Value {
    let mask: Vec<u8> = (0..ids.len()).map(|at| u8::from(at + generated >= ids.len())).collect();
    json!({
        "id": format!("{conversation}-{turn}"), "conversation": conversation, "turn": turn, "source": "a.txt",
        "input_ids": ids, "loss_mask": mask, "origin": "sampled", "finish_reason": "stop",
        "messages": [{"role": "user", "content": conversation}, {"role": "assistant", "content": "…"}],
    })
}

fn with(mut row: Value, field: &str, value: Value) -> Value {
    row[field] = value;
    row
}

fn run(folder: &Path, tokenizer: &str, rows: impl IntoIterator<Item = Value>) -> Run {
    let manifest = json!({
        "format_version": 1, "model": "m", "model_files": "m", "family": "plain", "tokenizer_sha256": tokenizer,
        "template_sha256": "t", "sampling": {}, "sources": ["a.txt"],
    });
    write(folder, "manifest.json", manifest.to_string());
    write(folder, "rows/all.jsonl", json_lines(rows) + "{\"id\": \"a torn ta");
    Run::open(folder).unwrap()
}

fn exported(
    runs: &[&[Value]],
    adjust: impl FnOnce(&mut Options),
) -> Result<(Report, Vec<Vec<Value>>), Error> {
    let folder = TempDir::new().unwrap();
    let runs: Vec<_> = (0..)
        .zip(runs)
        .map(|(at, rows)| run(&folder.path().join(format!("{at}")), "v", rows.to_vec()))
        .collect();
    let mut options = Options::default();
    adjust(&mut options);
    let report = export(&runs, &folder.path().join("out/train.jsonl"), &options)?;
    let files = report.files.iter().map(|file| read_json_lines(&file.path)).collect();
    Ok((report, files))
}

fn ids(rows: &[Value]) -> Vec<&str> {
    rows.iter().map(|row| row["id"].as_str().unwrap()).collect()
}

#[test]
fn filters_leave_out_what_they_name() {
    let rows = [
        row("sound", 0, &[1, 2, 3], 1),
        with(row("defective", 0, &[1, 2, 3], 1), "defects", json!([{"kind": "loop", "detail": "…"}])),
        with(row("cut", 0, &[1, 2, 3, 4], 1), "finish_reason", json!("length")),
        with(
            with(row("rebuilt", 0, &[1, 2], 1), "origin", json!("rebuilt")),
            "count_difference",
            json!({"prompt": 0, "completion": -2}),
        ),
    ];
    let kept =
        |adjust: fn(&mut Options)| ids(&exported(&[&rows], adjust).unwrap().1[0]).join(" ").replace("-0", "");
    assert_eq!(kept(|_| {}), "sound cut");
    assert_eq!(kept(|options| options.keep_defective = true), "sound defective cut rebuilt");
    assert_eq!(kept(|options| options.drop_cut = true), "sound");
    assert_eq!(kept(|options| (options.min_length, options.max_length) = (3, Some(3))), "sound");
    assert_eq!(kept(|options| options.max_count_difference = Some(2)), "sound cut rebuilt");
    let all_rebuilt = |options: &mut Options| {
        options.keep_defective = true;
        options.origin = Some(Origin::Rebuilt);
    };
    assert_eq!(kept(all_rebuilt), "rebuilt");
    assert_eq!(kept(|options| options.max_count_difference = Some(1)), "sound cut");
    let error = exported(&[&rows], |options| options.min_length = 9).unwrap_err().to_string();
    assert!(error.starts_with("no row is left to export: 4 read, 1 defective, 1 miscounted, 2 too short"));
}

#[test]
fn a_row_merges_into_the_next_that_begins_with_it() {
    let rows = [
        row("a", 0, &[1, 2], 1),
        row("b", 0, &[1, 2], 1),
        row("a", 1, &[1, 2, 3, 4], 1),
        // The template dropped the reasoning of b's first turn.
        row("b", 1, &[1, 9, 3, 4], 1),
        row("a", 2, &[1, 2, 3, 4, 5, 6, 7], 2),
        with(row("b", 2, &[1, 9, 3, 4, 5], 1), "origin", json!("rebuilt")),
    ];
    let (report, files) = exported(&[&rows], |_| {}).unwrap();
    assert_eq!((ids(&files[0]), report.merged), (vec!["b-0", "b-1", "a-2", "b-2"], 2));
    assert_eq!(files[0][2]["loss_mask"], json!([0, 1, 0, 1, 0, 1, 1]));
    assert_eq!(report.files[0].generated_tokens, 7);

    let (_, files) = exported(&[&rows], |options| options.max_length = Some(4)).unwrap();
    assert_eq!(
        (ids(&files[0]), &files[0][1]["loss_mask"]),
        (vec!["b-0", "a-1", "b-1"], &json!([0, 1, 0, 1]))
    );
    assert_eq!(exported(&[&rows], |options| options.keep_turns_apart = true).unwrap().1[0].len(), 6);
}

#[test]
fn overlapping_runs_give_each_row_once_and_other_samples_their_own_ids() {
    let first = [row("a", 0, &[1, 2], 1), row("b", 0, &[1, 3], 1)];
    let second = [row("a", 0, &[1, 2], 1), row("b", 0, &[1, 4], 1)];
    let (report, files) = exported(&[&first, &second], |_| {}).unwrap();
    assert_eq!((ids(&files[0]), report.dropped["repeated"]), (vec!["a-0", "b-0", "b-0.2"], 1));
}

#[test]
fn validation_takes_whole_conversations() {
    let turns =
        |name: u32| [row(&name.to_string(), 0, &[name, 1], 1), row(&name.to_string(), 1, &[name, 2, 3], 1)];
    let rows: Vec<_> = (0..40).flat_map(turns).collect();
    let (report, files) = exported(&[&rows], |options| options.validation = 0.1).unwrap();
    assert!(report.files[1].path.ends_with("train.validation.jsonl"));
    assert_eq!((files[0].len(), files[1].len()), (72, 8));
    assert!(
        files[1].iter().all(|held| files[0].iter().all(|row| row["conversation"] != held["conversation"]))
    );
}

#[test]
fn long_rows_bring_a_warning_for_each_trainer_that_would_cut_them() {
    let rows = [row("a", 0, &[1; 2048], 1), row("b", 0, &[1; 2049], 1)];
    let (report, _) = exported(&[&rows], |_| {}).unwrap();
    assert_eq!(report.warnings.len(), 1);
    assert!(report.warnings[0].contains("SpecForge cuts them by default: 1;"), "{:?}", report.warnings);
}

#[test]
fn parquet_holds_what_json_lines_do() {
    let folder = TempDir::new().unwrap();
    let runs = [run(folder.path(), "v", [row("a", 0, &[163_586, 0, 7], 2), row("b", 3, &[5], 1)])];
    let mut options = Options::default();
    options.with_messages = true;
    let lines = folder.path().join("out.jsonl");
    let table = folder.path().join("out.parquet");
    export(&runs, &lines, &options).unwrap();
    export(&runs, &table, &options).unwrap();
    let table = SerializedFileReader::new(File::open(table).unwrap()).unwrap();
    assert_eq!(
        table.into_iter().map(|row| row.unwrap().to_json_value()).collect::<Vec<_>>(),
        read_json_lines(&lines)
    );
}

#[test]
fn a_refused_export_leaves_the_old_file() {
    let folder = TempDir::new().unwrap();
    let at = |name: &str| folder.path().join(name);
    let out = write(folder.path(), "out.jsonl", "old");
    let refusal = |runs: &[Run], out: &Path| export(runs, out, &Options::default()).unwrap_err().to_string();
    let sound = || run(&at("a"), "v", [row("a", 0, &[1], 1)]);

    assert!(refusal(&[sound(), run(&at("b"), "w", [])], &out).contains("different tokenizers"));
    let damaged =
        run(&at("c"), "v", [row("a", 0, &[1], 1), with(row("b", 0, &[1], 1), "loss_mask", json!([]))]);
    assert!(refusal(&[damaged], &out).contains("all.jsonl:2: this line is not a row"));
    assert!(refusal(&[sound()], &at("a/rows/all.jsonl")).contains("among a run's rows"));
    assert!(refusal(&[sound()], &at("out.csv")).contains(".jsonl or .parquet"));
    assert_eq!(std::fs::read_to_string(out).unwrap(), "old");
}
