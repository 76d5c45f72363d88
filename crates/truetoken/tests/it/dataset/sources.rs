//! Prompts from files and from the hub, and the flags that choose among them.

use std::fs;

use axum::{Json, Router, extract::Path, routing::get};
use serde_json::{Value, json};
use tokio::{net::TcpListener, runtime::Runtime};
use truetoken_testkit::Server;

use super::rig::{Ended, Rig};

fn selected(report: &Value) -> Vec<(&str, u64)> {
    let sources = report["sources"].as_array().unwrap().iter();
    sources.map(|source| (source["source"].as_str().unwrap(), source["selected"].as_u64().unwrap())).collect()
}

#[test]
fn caps_are_general_or_named_and_rows_name_their_source() {
    let rig = Rig::new(Server::Vllm, 20);
    fs::write(rig.path("sheet.csv"), "ID;Frage\n1;Eins\n2;Zwei\n3;Drei\n").unwrap();
    let report = rig.generate("sheet.csv --field frage --cap prompts=7 --cap 2").succeeded();
    assert_eq!(selected(&report), [("prompts.jsonl", 7), ("sheet.csv", 2)]);
    assert_eq!(rig.rows().iter().filter(|row| row["source"] == "sheet.csv").count(), 2);
}

#[test]
fn a_doubtful_column_is_settled_by_a_flag_and_what_is_left_out_is_named() {
    let rig = Rig::new(Server::Vllm, 1);
    fs::create_dir(rig.path("own")).unwrap();
    fs::write(rig.path("own/tales.csv"), "prompt,story\nGo on.,Once upon a time\n").unwrap();
    fs::write(rig.path("own/notices.yaml"), "- prompt: Hello\n").unwrap();
    let dry_run =
        |flags: &str| Ended::of(&mut rig.on_upstream(&format!("generate own --out run --dry-run {flags}")));

    dry_run("").failed("send it with --with-field story, or leave it out with --ignore-field story");
    dry_run("--ignore-field story --with-field storey").failed("check the spelling of --with-field");
    let with = dry_run("--with-field story");
    assert!(with.stdout.contains("Once upon a time") && with.stderr.contains("notices.yaml"), "{with:#?}");
    let without = dry_run("--ignore-field story");
    assert!(without.stdout.contains("Go on.") && !without.stdout.contains("Once"), "{without:#?}");
    assert!(dry_run("--field prompt").stderr.contains("`story` is not sent"));
}

#[test]
fn wrong_usage_exits_with_2_and_a_missing_file_with_1() {
    let rig = Rig::new(Server::Vllm, 1);
    for flags in ["--cap nope=1", "--shard 2/2", "--limit 0", "--temperature NaN", "--budget=-1", "--price 3"]
    {
        assert_eq!(rig.generate(flags).code, Some(2), "{flags}");
    }
    assert_eq!(rig.run("export run --out rows.csv").code, Some(2));
    rig.generate("data/promts.jsonl").failed("cannot read data/promts.jsonl");
    rig.run("inspect .").failed("it has no manifest.json");
}

#[test]
fn a_hub_dataset_gives_its_training_files_or_those_that_are_named() {
    let files = [
        "README.md",
        "../train.txt",
        "data/test-00000-of-00001.txt",
        "data/train-00000-of-00002.txt",
        "data/train-00001-of-00002.txt",
    ];
    let listing = json!({"sha": "abc", "siblings": files.map(|name| json!({"rfilename": name}))});
    let routes = Router::new()
        .route("/api/datasets/toy/blend/revision/main", get(async move || Json(listing)))
        .route("/datasets/toy/blend/resolve/abc/{*name}", get(async |Path(name): Path<String>| name));
    let hub = Runtime::new().unwrap();
    let listener = hub.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    hub.spawn(async { axum::serve(listener, routes).await });

    let rig = Rig::new(Server::Vllm, 0);
    let dry_run = |name: &str, offline: &str| {
        let mut command = rig.on_upstream(&format!("generate {name} --out run --dry-run --json"));
        Ended::of(command.envs([
            ("HF_ENDPOINT", &*endpoint),
            ("HF_HUB_OFFLINE", offline),
            ("NO_PROXY", "127.0.0.1"),
        ]))
    };
    for offline in ["0", "1"] {
        assert_eq!(selected(&dry_run("toy/blend", offline).succeeded()), [("toy/blend/data/train.txt", 2)]);
    }
    assert_eq!(
        selected(&dry_run("hf:toy/blend/data/test", "0").succeeded()),
        [("toy/blend/data/test.txt", 1)]
    );
    assert!(dry_run("toy/blend", "0").stderr.contains("data/test-00000-of-00001.txt"));
    dry_run("toy/blend/other", "0").failed("whose path begins with other");
    dry_run("toy/missing", "0").failed("nor a dataset on the Hugging Face hub");
}
