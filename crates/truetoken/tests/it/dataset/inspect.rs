//! Summaries, checks and the view of one row.

use std::fs;

use serde_json::{Value, json};
use truetoken_testkit::{Reply, Server, toy_plain};

use super::rig::{ANSWER, Ended, Rig, call, prompt_number, section, weather_tool};

#[test]
fn the_summary_counts_what_the_rows_hold() {
    let rig = Rig::new(Server::Sglang, 0);
    rig.prompts((0..4).map(|number| json!({"prompt": format!("Prompt {number}"), "tools": weather_tool()})));
    let calls = format!("Go.</think>{}", section(&[call("weather", 0, "{}"), call("weather", 1, "{}")]));
    let long = (0..99).map(|number| format!("{number} ")).collect();
    let texts: [String; 4] = [ANSWER.into(), calls, "Plan.</think>".into(), long];
    rig.upstream.script(move |request| Reply::writes(&texts[prompt_number(request)]));
    let generated = rig.generate("--max-tokens 200").succeeded()["generated_tokens"].take();

    let source = rig.run("inspect run --json").succeeded()["sources"]["prompts.jsonl"].take();
    let figures = ["rows", "calls", "truncated", "defective", "reasoning_tokens"].map(|name| &source[name]);
    assert_eq!(figures, [4, 2, 1, 1, 6 + 4 + 6 + 200]);
    assert_eq!((&source["generated_tokens"], &source["defects"]), (&generated, &json!({"empty-turn": 1})));
    assert_eq!(source["lengths"].as_object().unwrap().values().filter_map(Value::as_u64).sum::<u64>(), 4);
    assert!(rig.run("inspect run").stdout.contains("Every row agrees"));
    assert_eq!(rig.run("export run --out a.parquet --json").succeeded()["dropped"], json!({"defective": 1}));
}

#[test]
fn each_kind_of_damage_fails_the_check() {
    let rig = Rig::new(Server::Sglang, 1);
    rig.generate("").succeeded();
    let sound = rig.rows().remove(0);
    let last = sound["input_ids"].as_array().unwrap().len() - 1;
    let with = |field: &str, at: usize, value: u32| {
        let mut row = sound.clone();
        row[field][at] = value.into();
        format!("{row}\n")
    };
    for (lines, problem) in [
        (with("input_ids", last, 65), "its last token does not end a turn"),
        (with("input_ids", last - 1, 65), "do not spell its last message"),
        (with("input_ids", 3, 65), "departs from the rendered messages at token 3"),
        (with("input_ids", 3, 900_000), "900000 is not in the vocabulary"),
        (with("loss_mask", 3, 1), "inside the prompt"),
        (with("loss_mask", 3, 2), "more than 0 and 1"),
        (format!("{sound}\n{sound}\n"), "the same id"),
        (format!("{sound}\nrubbish\n"), "0-of-1.jsonl:2: this line is not a row"),
    ] {
        fs::write(rig.path("run/rows/0-of-1.jsonl"), lines).unwrap();
        let summary = rig.run("inspect run --json").failed("1 row failed the check");
        assert!(summary["problems"][0].as_str().unwrap().contains(problem), "{summary}");
    }
    let other = toy_plain();
    Ended::of(rig.truetoken("inspect run --model").arg(other.path())).failed("another tokenizer");
}

#[test]
fn one_row_is_shown_token_by_token() {
    let rig = Rig::new(Server::Sglang, 1);
    rig.upstream.replies([Reply::writes("</think>\u{1b}é")]);
    rig.generate("").succeeded();
    let id = rig.rows()[0]["id"].as_str().unwrap().to_owned();
    let plain = rig.run(&format!("inspect run --row {}", &id[..6])).stdout;
    let tail: Vec<_> =
        plain.lines().rev().take(6).map(|line| line.split_whitespace().skip(2).collect::<String>()).collect();
    assert_eq!(tail, ["1<|im_end|>", r#"1"\xa9""#, r#"1"\xc3""#, r#"1"\u{1b}""#, "1</think>", "0<think>"]);
    assert!(!plain.contains('\u{1b}'));

    let coloured =
        Ended::of(rig.truetoken(&format!("inspect run --row {id}")).env("CLICOLOR_FORCE", "1")).stdout;
    assert_eq!(coloured.matches("\u{1b}[32m").count(), 5);
    rig.run("inspect run --row zz").failed(&format!("its first is {id}"));
}
