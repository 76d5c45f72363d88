//! Run folders of format 1. The fixtures must never be edited: they stand for the runs that people already have.

use std::{
    fs,
    path::{Path, PathBuf},
};

use serde_json::{Value, json};
use truetoken_testkit::{Gateway, Server, Upstream};

use super::{
    capture::{post, stop},
    rig::{Ended, Rig},
};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/run-v1").join(name)
}

/// A rig whose `run` is a copy of the fixture of this name.
fn rig_with(run: &str, server: Server) -> Rig {
    let rig = Rig::with(Upstream::of(server).model(fixture("model")).start());
    for name in ["manifest.json", "rows/0-of-1.jsonl", "failures/0-of-1.jsonl"] {
        let copy = rig.path("run").join(name);
        fs::create_dir_all(copy.parent().unwrap()).unwrap();
        fs::write(copy, fs::read(fixture(run).join(name)).unwrap_or_default()).unwrap();
    }
    rig
}

fn verified_summary(rig: &Rig) -> Value {
    Ended::of(rig.truetoken("inspect run --json --model").arg(rig.upstream.model())).succeeded()
}

#[track_caller]
fn assert_old_rows_are_untouched(rig: &Rig, run: &str) {
    let old = fs::read(fixture(run).join("rows/0-of-1.jsonl")).unwrap();
    assert!(fs::read(rig.path("run/rows/0-of-1.jsonl")).unwrap().starts_with(&old));
}

#[test]
fn rebuilt_rows_are_verified_judged_by_their_counts_and_continued() {
    let rig = rig_with("run", Server::OpenRouter);
    fs::copy(fixture("prompts.jsonl"), rig.path("prompts.jsonl")).unwrap();
    let summary = verified_summary(&rig);
    assert_eq!([&summary["rows"], &summary["calls"]], [3, 1]);
    // Their prompts are 14 to 163 tokens longer than the provider counted.
    assert_eq!(summary["defects"], json!({"miscounted": 3}));
    assert_eq!(rig.run("inspect run --json").succeeded()["verified"], false);
    assert_eq!(rig.run("export run --out a.jsonl --json --keep-defective").succeeded()["merged"], 1);
    assert_eq!(rig.generate("").succeeded()["new_rows"], 1);
    rig.assert_rows(4);
    assert_old_rows_are_untouched(&rig, "run");
}

#[test]
fn a_finished_run_asks_nothing_again_until_it_is_given_the_recorded_history() {
    let rig = rig_with("generated", Server::Sglang);
    fs::copy(fixture("trajectories.jsonl"), rig.path("prompts.jsonl")).unwrap();
    assert_eq!(rig.rows(), rig.lines("run/rows"));
    for _ in 0..2 {
        assert_eq!(rig.generate("").succeeded()["rows"], 3);
    }
    assert!(rig.upstream.requests().is_empty());

    assert_eq!(rig.generate("--history recorded").succeeded()["new_rows"], 1);
    assert!(rig.upstream.requests()[0].prompt.contains(r#"{"city": "Rome"}"#));
    rig.assert_rows(4);
    assert_old_rows_are_untouched(&rig, "generated");
}

#[test]
fn a_capture_is_exported_and_takes_more_turns() {
    let rig = rig_with("captured", Server::Sglang);
    assert_eq!(rig.rows(), rig.lines("run/rows"));
    assert_eq!(verified_summary(&rig)["rows"], 2);
    assert_eq!(rig.run("export run --out a.jsonl --json").succeeded()["files"][0]["rows"], 2);

    let last = rig.rows().pop().unwrap();
    let mut messages = last["messages"].as_array().unwrap().clone();
    messages.push(json!({"role": "user", "content": "Thanks"}));
    let mut gateway = Gateway::start(&mut rig.on_upstream("serve --capture run"));
    post(&gateway, &json!({"messages": messages, "tools": last["tools"]}), "any");
    stop(&mut gateway);
    rig.assert_rows(3);
    assert_eq!(rig.rows()[2]["conversation"], last["conversation"]);
    assert_old_rows_are_untouched(&rig, "captured");
}
