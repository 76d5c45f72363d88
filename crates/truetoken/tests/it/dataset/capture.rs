//! `serve --capture`.

use std::{
    fs::{self, File},
    os::unix::fs::{PermissionsExt, symlink},
    process::Command,
};

use serde_json::{Value, json};
use truetoken_testkit::{Gateway, Reply, Server, eventually};

use super::rig::{ANSWER, Rig, call, masked, section, weather_tool};

fn chat(gateway: &Gateway, mut body: Value) {
    if body["messages"].is_null() {
        body["messages"] = json!([{"role": "user", "content": "A secret"}]);
    }
    let (_, reply) = post(gateway, &body, "any");
    assert!(reply["error"].is_null(), "{reply}");
}

/// The request's id, and the reply if that is JSON.
pub(super) fn post(gateway: &Gateway, body: &Value, key: &str) -> (String, Value) {
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        let request = client.post(format!("{}/v1/chat/completions", gateway.url())).bearer_auth(key);
        let response = request.json(body).send().await.unwrap();
        let id = response.headers()["x-request-id"].to_str().unwrap().to_owned();
        (id, serde_json::from_str(&response.text().await.unwrap()).unwrap_or_default())
    })
}

fn captured(rig: &Rig, count: usize) -> Value {
    eventually("the turn is on disk", || rig.rows().len() == count);
    rig.rows().pop().unwrap()
}

#[test]
fn live_turns_become_private_rows_in_either_mode() {
    for (mode, origin) in [("tokens", "sampled"), ("chat", "rebuilt")] {
        let rig = Rig::new(Server::Vllm, 1);
        let serve = || rig.on_upstream(&format!("serve --capture run --mode {mode}"));
        let gateway = Gateway::start(&mut serve());
        chat(&gateway, json!({"stream": true}));
        let first = captured(&rig, 1);
        assert_eq!(masked(&first, 1), rig.upstream.encode(&format!("{ANSWER}<|im_end|>")));
        assert_eq!([&first["origin"], &first["source"]], [origin, "capture"]);

        let mut messages = first["messages"].as_array().unwrap().clone();
        messages.push(json!({"role": "user", "content": "More"}));
        chat(&gateway, json!({"messages": messages, "chat_template_kwargs": {"thinking": false}}));
        let second = captured(&rig, 2);
        assert_eq!((&second["conversation"], &second["turn"]), (&first["conversation"], &json!(1)));
        rig.assert_rows(2);

        rig.run("export run --out a.jsonl --keep-defective").succeeded();
        for name in ["run", "run/manifest.json", "run/rows", "run/rows/0-of-1.jsonl", "a.jsonl"] {
            assert_eq!(fs::metadata(rig.path(name)).unwrap().permissions().mode() & 0o077, 0, "{name}");
        }
        rig.generate("").failed("it holds captured traffic");
        assert!(!gateway.log().contains("secret"));
    }
}

#[test]
fn a_session_is_one_row_however_its_client_writes_json() {
    let rig = Rig::new(Server::Vllm, 0);
    let gateway = Gateway::start(&mut rig.on_upstream("serve --capture run"));
    let mut messages = vec![json!({"role": "user", "content": "Go"})];
    for round in 0..3 {
        let written = section(&[call("weather", round, r#"{ "city" :"the Hague"}"#)]);
        rig.upstream.replies([Reply::writes(format!("I think.</think>{written}")).spelled_out()]);
        chat(
            &gateway,
            json!({"messages": messages, "tools": [{"type": "function", "function": weather_tool()[0]}]}),
        );
        captured(&rig, round + 1);

        let function = json!({"name": "weather", "arguments": r#"{"city":"the Hague"}"#});
        let calls = json!([{"id": "a", "type": "function", "function": function}]);
        messages.push(json!({"role": "assistant", "reasoning_content": "I think.", "tool_calls": calls}));
        messages.push(json!({"role": "tool", "tool_call_id": "a", "content": "Rain"}));
    }
    rig.assert_rows(3);
    rig.run("export run --out a.jsonl").succeeded();
    assert_eq!(fs::read_to_string(rig.path("a.jsonl")).unwrap().lines().count(), 1);
}

#[test]
fn turns_that_wait_for_the_disk_are_written_before_the_program_ends() {
    for (signal, status) in [("TERM", 0), ("INT", 130)] {
        let rig = Rig::new(Server::Vllm, 0);
        let mut gateway = Gateway::start(&mut rig.on_upstream("serve --capture run --mode chat"));
        // In chat mode a turn is tokenized after its reply, so a long one is still queued when the signal comes.
        chat(&gateway, json!({"messages": [{"role": "user", "content": "word ".repeat(100_000)}]}));
        gateway.signal(signal);
        eventually("the gateway exits", || gateway.exit_code() == Some(status));
        assert_eq!(rig.rows().len(), 1);
    }
}

#[test]
fn tokens_that_recovery_put_in_are_masked_out() {
    let rig = Rig::new(Server::Sglang, 0);
    rig.upstream.replies([Reply::writes("Unclosed"), Reply::writes("Done")]);
    let gateway = Gateway::start(&mut rig.on_upstream("serve --capture run"));
    chat(&gateway, json!({}));
    let row = captured(&rig, 1);
    assert_eq!(masked(&row, 1), rig.upstream.encode("UnclosedDone<|im_end|>"));
    assert!(masked(&row, 0).ends_with(&rig.upstream.encode("<think></think>")));
    rig.assert_rows(1);
}

#[test]
fn a_stop_string_adds_no_end_token_and_an_image_no_row() {
    let rig = Rig::new(Server::OpenRouter, 0);
    let gateway = Gateway::start(&mut rig.on_upstream("serve --capture run"));
    let image = json!([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}]);
    chat(&gateway, json!({"messages": [{"role": "user", "content": image}]}));
    chat(&gateway, json!({"stop": ["ne"]}));
    let row = captured(&rig, 1);
    assert_eq!(
        (masked(&row, 1), &row["finish_reason"]),
        (rig.upstream.encode(ANSWER), &json!("stop_string"))
    );
    eventually("the miss is logged", || {
        gateway.log().contains("a turn was not captured (1 so far): it has an image")
    });
}

#[test]
fn nothing_is_captured_unless_asked() {
    let rig = Rig::new(Server::Moonshot, 0);
    chat(&Gateway::start(&mut rig.on_upstream("serve")), json!({}));
    assert_eq!(fs::read_dir(rig.path("")).unwrap().count(), 1);
}

#[track_caller]
pub(super) fn await_log(gateway: &Gateway, words: &str) {
    eventually(words, || gateway.log().contains(words));
}

pub(super) fn stop(gateway: &mut Gateway) {
    gateway.terminate();
    eventually("the gateway exits", || gateway.exit_code() == Some(0));
}

#[test]
fn without_a_tokenizer_turns_are_served_and_counted() {
    let rig = Rig::new(Server::Moonshot, 0);
    let url = rig.upstream.url();
    let mut gateway = Gateway::start(&mut rig.truetoken(&format!("serve --capture run --upstream {url}")));
    for _ in 0..3 {
        chat(&gateway, json!({}));
    }
    await_log(&gateway, "tokenizer and template with --model");
    stop(&mut gateway);
    await_log(&gateway, "turns that were not captured: 3");
}

#[test]
fn capture_begins_once_the_tokenizer_can_be_had() {
    let rig = Rig::new(Server::Moonshot, 0);
    let url = rig.upstream.url();
    let gateway = Gateway::start(&mut rig.truetoken(&format!("serve --capture run --upstream {url}")));
    await_log(&gateway, " is neither a folder nor in the cache");
    let log = gateway.log();
    let (before, _) = log.split_once(" is neither a folder").unwrap();
    let id = before.split(' ').next_back().unwrap();

    let cache = rig.path(&format!("hub/hub/models--{}", id.replace('/', "--")));
    fs::create_dir_all(cache.join("snapshots")).unwrap();
    symlink(rig.upstream.model(), cache.join("snapshots/0123")).unwrap();
    fs::create_dir(cache.join("refs")).unwrap();
    fs::write(cache.join("refs/main"), "0123").unwrap();
    eventually("a turn is captured", || {
        chat(&gateway, json!({}));
        !rig.rows().is_empty()
    });
}

#[test]
fn capture_begins_once_its_folder_can_be_written_and_again_if_that_is_deleted() {
    let rig = Rig::new(Server::Vllm, 0);
    fs::write(rig.path("run"), "a file in the folder's place").unwrap();
    let gateway = Gateway::start(&mut rig.on_upstream("serve --capture run"));
    chat(&gateway, json!({}));
    await_log(&gateway, "a turn was not captured (1 so far): cannot write");

    fs::remove_file(rig.path("run")).unwrap();
    chat(&gateway, json!({}));
    captured(&rig, 1);

    fs::remove_dir_all(rig.path("run")).unwrap();
    chat(&gateway, json!({}));
    captured(&rig, 1);
    rig.assert_rows(1);
}

/// A limit on the size of files fails a write halfway, as a full disk does.
#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_costs_only_the_turns_that_meet_it() {
    use rlimit::{INFINITY, Resource, prlimit};

    let rig = Rig::new(Server::Vllm, 0);
    let serve = rig.on_upstream("serve --capture run");
    let mut shell = Command::new("sh");
    shell.args(["-c", "trap '' XFSZ; ulimit -S -f 0; echo pid $$ >&2; exec \"$@\"", "sh"]);
    shell.arg(serve.get_program()).args(serve.get_args()).current_dir(rig.path("")).env_clear();
    let mut gateway = Gateway::start(&mut shell);
    let pid = gateway.log().split_whitespace().nth(1).unwrap().parse().unwrap();
    chat(&gateway, json!({}));
    await_log(&gateway, "a turn was not captured (1 so far): cannot write");

    prlimit(pid, Resource::FSIZE, Some((INFINITY, INFINITY)), None).unwrap();
    chat(&gateway, json!({}));
    captured(&rig, 1);

    let size = fs::metadata(rig.path("run/rows/0-of-1.jsonl")).unwrap().len();
    prlimit(pid, Resource::FSIZE, Some((size + 10, INFINITY)), None).unwrap();
    chat(&gateway, json!({}));
    await_log(&gateway, "a turn was not captured (2 so far): cannot write");

    prlimit(pid, Resource::FSIZE, Some((INFINITY, INFINITY)), None).unwrap();
    chat(&gateway, json!({}));
    stop(&mut gateway);
    rig.assert_rows(2);
}

#[test]
fn a_second_gateway_records_in_a_run_of_its_own() {
    let rig = Rig::new(Server::Vllm, 0);
    let first = Gateway::start(&mut rig.on_upstream("serve --capture run"));
    chat(&first, json!({}));
    captured(&rig, 1);

    let mut second = Gateway::start(&mut rig.on_upstream("serve --capture run"));
    chat(&second, json!({}));
    await_log(&second, "another process is writing");
    stop(&mut second);
    assert_eq!(rig.lines("run/capture-2/rows").len(), 1);
    rig.assert_rows(1);
    assert!(rig.run("inspect run").stderr.contains("capture-2 is a run of its own"));
}

#[test]
fn a_lock_that_is_never_freed_does_not_hold_up_capture() {
    let rig = Rig::new(Server::Vllm, 0);
    fs::create_dir(rig.path("run")).unwrap();
    let lock = File::create(rig.path("run/.lock")).unwrap();
    lock.lock().unwrap();
    let mut gateway = Gateway::start(&mut rig.on_upstream("serve --capture run"));
    chat(&gateway, json!({}));
    stop(&mut gateway);
    assert_eq!(rig.lines("run/capture-2/rows").len(), 1);
}

fn capture_one_turn(rig: &Rig) {
    let mut gateway = Gateway::start(&mut rig.on_upstream("serve --capture run"));
    chat(&gateway, json!({}));
    stop(&mut gateway);
}

#[test]
fn rows_of_another_template_or_model_go_on_in_a_run_of_their_own() {
    let rig = Rig::new(Server::Vllm, 0);
    capture_one_turn(&rig);
    let template = rig.upstream.model().join("chat_template.jinja");
    let original = fs::read_to_string(&template).unwrap();
    fs::write(&template, format!("{{# revised #}}{original}")).unwrap();
    capture_one_turn(&rig);
    capture_one_turn(&rig);
    assert_eq!(rig.rows().len(), 1);
    assert_eq!(rig.lines("run/capture-2/rows").len(), 2);
    assert_eq!(rig.run("inspect run/capture-2 --json").succeeded()["verified"], true);
    assert_eq!(fs::metadata(rig.path("run/capture-2")).unwrap().permissions().mode() & 0o077, 0);
    rig.run("export run run/capture-2 --out both.jsonl").succeeded();

    fs::write(&template, original).unwrap();
    capture_one_turn(&rig);
    rig.assert_rows(2);

    let path = rig.path("run/manifest.json");
    let mut manifest: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    manifest["model"] = json!("an earlier model");
    fs::write(path, manifest.to_string()).unwrap();
    capture_one_turn(&rig);
    assert_eq!(rig.lines("run/capture-3/rows").len(), 1);
}
