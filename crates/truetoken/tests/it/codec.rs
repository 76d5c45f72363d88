//! `truetoken codec`.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    process::{Child, Command, Output, Stdio},
};

use serde_json::{Value, json};
use tempfile::TempDir;
use truetoken_testkit::{toy_kimi, toy_plain};

const PARSE: [&str; 3] = ["parse", "--family", "kimi-k2"];

fn start(arguments: &[&str]) -> Child {
    let mut command = Command::new(env!("CARGO_BIN_EXE_truetoken"));
    command.arg("codec").args(arguments).env("HF_HUB_OFFLINE", "1").env_remove("RUST_LOG");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

fn run(arguments: &[&str], input: impl AsRef<[u8]>) -> Output {
    let mut child = start(arguments);
    child.stdin.take().unwrap().write_all(input.as_ref()).unwrap();
    child.wait_with_output().unwrap()
}

fn lines(output: &Output) -> Vec<Value> {
    output.stdout.lines().map(|line| line.unwrap().parse().unwrap()).collect()
}

#[track_caller]
fn ask(verb: &str, model: &TempDir, line: &Value) -> Value {
    let output = run(&[verb, "--model", model.path().to_str().unwrap()], line.to_string());
    assert!(output.status.success(), "{output:?}");
    let [answer] = lines(&output).try_into().unwrap();
    answer
}

#[test]
fn the_leaked_example_is_repaired_without_a_model() {
    let output = run(&PARSE, include_str!("../../../../examples/leaked-turn.jsonl"));
    let expected = json!({
        "reasoning": "The user wants to know what is in this folder, so I will list it. ",
        "content": "",
        "tool_calls": [{"id": "functions.glob:0", "name": "glob", "arguments": "{\"pattern\": \"*\"}"}],
        "finish_reason": "tool_calls",
        "repairs": [{"kind": "grammar-variant", "detail": "markers were padded with whitespace"}],
    });
    assert_eq!(lines(&output), [expected]);
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}

#[test]
fn render_encode_and_decode_agree() {
    let model = toy_kimi();
    let request = json!({"messages": [{"role": "user", "content": "hi"}], "tools": null, "options": {"thinking": false}});
    let rendered = ask("render", &model, &request);
    let prompt =
        "<|im_user|>user<|im_middle|>hi<|im_end|><|im_assistant|>assistant<|im_middle|><think></think>";
    assert_eq!(rendered["prompt"], prompt);
    assert_eq!(ask("encode", &model, &json!({"text": prompt})), json!({"ids": rendered["ids"]}));
    assert_eq!(ask("decode", &model, &rendered), json!({"text": prompt}));
}

#[test]
fn each_verb_needs_only_its_own_files() {
    let (no_vocabulary, no_template) = (toy_kimi(), toy_plain());
    fs::remove_file(no_vocabulary.path().join("tiktoken.model")).unwrap();
    fs::remove_file(no_template.path().join("tokenizer_config.json")).unwrap();
    let request = json!({"messages": [], "options": {"add_generation_prompt": false}});
    assert_eq!(ask("render", &no_vocabulary, &request), json!({"prompt": ""}));
    assert_eq!(ask("parse", &no_vocabulary, &json!({"output": "r"}))["reasoning"], "r");
    assert_eq!(ask("encode", &no_template, &json!({"text": "a"})), json!({"ids": [97]}));
}

#[test]
fn a_rebuilt_turn_parses_back_from_ids_text_and_chunks() {
    let model = toy_kimi();
    let call = json!({"id": "call_1", "type": "function", "function": {"name": "ls", "arguments": "{ }"}});
    let message = json!({"reasoning": "r", "content": "a", "tool_calls": [call]});
    let rebuilt = ask(
        "rebuild",
        &model,
        &json!({"message": message, "finish_reason": "tool_calls", "earlier_calls": 2}),
    );
    let text = ask("decode", &model, &rebuilt)["text"].take();
    assert!(text.as_str().unwrap().ends_with("<|im_end|>"));
    let chunks = text.as_str().unwrap().split_inclusive('|').collect();
    let expected = json!({
        "reasoning": "r",
        "content": "a",
        "tool_calls": [{"id": "functions.ls:2", "name": "ls", "arguments": "{ }"}],
        "finish_reason": "tool_calls",
        "repairs": [],
    });
    for output in [&rebuilt["ids"], &text, &chunks] {
        assert_eq!(ask("parse", &model, &json!({"output": output, "tools": [call]})), expected);
    }
    let cut = json!({"message": {"content": "a"}, "finish_reason": "length", "thinking": false});
    assert_eq!(ask("rebuild", &model, &cut), json!({"ids": [97]}));
}

#[test]
fn a_withheld_call_shows_among_the_repairs() {
    let output = "<|tool_calls_section_begin|><|tool_call_begin|>functions.ls:0<|tool_call_argument_begin|>{";
    let answer =
        &lines(&run(&PARSE, json!({"output": output, "thinking": false, "finish": "length"}).to_string()))[0];
    assert_eq!((&answer["tool_calls"], &answer["finish_reason"]), (&json!([]), &json!("length")));
    assert_eq!(answer["repairs"], json!([{"kind": "truncation", "detail": "a call was left open"}]));
}

#[test]
fn marks_line_ends_and_blank_lines_change_nothing() {
    let clean = run(&PARSE, "{\"output\": \"a\"}\n{\"output\": \"b\"}\n");
    assert_eq!(lines(&clean).len(), 2);
    assert_eq!(run(&PARSE, "\u{feff}{\"output\": \"a\"}\r\n\r\n  \n{\"output\": \"b\", \"id\": 2}"), clean);
}

#[test]
fn a_bad_line_gets_an_error_and_the_others_their_answers() {
    let bad: [(&[u8], &str); 8] = [
        (b"{\"output\": ", "not valid JSON"),
        (b"[]", "not a JSON object"),
        (b"\xff\xfe{", "not UTF-8"),
        (b"{}", "`output` is missing"),
        (br#"{"output": ["a", 1]}"#, "`output`: expected a string"),
        (br#"{"output": [1]}"#, "add --model"),
        (br#"{"output": "", "tools": ["ls", {}]}"#, "`tools[1]`"),
        (br#"{"output": "", "thinking": "yes"}"#, "`thinking`"),
    ];
    let mut input = bad.map(|(line, _)| line).join(&b'\n');
    input.extend(b"\n{\"output\": \"fine\"}");
    let output = run(&PARSE, input);
    let answers = lines(&output);
    for (index, (_, expected)) in bad.iter().enumerate() {
        let error = answers[index]["error"].as_str().unwrap();
        assert!(error.starts_with(&format!("line {}: ", index + 1)) && error.contains(expected), "{error}");
    }
    assert_eq!(answers[bad.len()]["content"], "fine");
    assert_eq!(output.status.code(), Some(1));
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(
        log.contains("line 4: ") && log.ends_with("error: 8 lines failed\n") && !log.contains('\u{1b}'),
        "{log}"
    );
}

#[test]
fn it_answers_line_by_line_and_ends_quietly_when_its_reader_leaves() {
    let mut child = start(&PARSE);
    let (mut input, output) = (child.stdin.take().unwrap(), child.stdout.take().unwrap());
    let mut answers = BufReader::new(output).lines();
    for text in ["one", "two"] {
        writeln!(input, "{}", json!({"output": text})).unwrap();
        assert_eq!(answers.next().unwrap().unwrap().parse::<Value>().unwrap()["content"], text);
    }
    drop(answers);
    while writeln!(input, "{}", json!({"output": "more"})).is_ok() {}
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}

#[test]
fn wrong_usage_exits_with_2_and_a_wrong_model_with_1() {
    for (arguments, code, expected) in [
        (&["parse"][..], 2, "--model"),
        (&["render", "--family", "kimi-k2"], 2, "--model"),
        (&["parse", "--family", "kimi"], 2, "kimi-k2"),
        (&["encode", "--model", "./no/such/folder"], 1, "there is no folder ./no/such/folder"),
        (&["encode", "--model", "Cargo.toml"], 1, "is a file"),
        (&["encode", "--model", "src"], 1, "neither tiktoken.model nor tokenizer.json"),
    ] {
        let output = run(arguments, "");
        assert_eq!(output.status.code(), Some(code), "{output:?}");
        assert!(String::from_utf8_lossy(&output.stderr).contains(expected), "{output:?}");
    }
}

#[test]
fn markup_is_text_only_if_no_tool_was_offered() {
    let output = "<|tool_call_begin|>functions.ls:0<|tool_call_argument_begin|>{}<|tool_call_end|>";
    let declaring = json!([{"role": "system", "tools": [{"function": {"name": "ls"}}]}]);
    for (line, is_call) in [
        (json!({"output": output}), true),
        (json!({"output": output, "tools": ["cat"]}), true),
        (json!({"output": output, "tools": [], "messages": declaring}), true),
        (json!({"output": output, "tools": []}), false),
    ] {
        let answer = &lines(&run(&PARSE, line.to_string()))[0];
        assert_eq!(answer["tool_calls"][0]["name"] == "ls", is_call, "{line}");
        assert_eq!(answer["content"], if is_call { "" } else { output }, "{line}");
    }
}
