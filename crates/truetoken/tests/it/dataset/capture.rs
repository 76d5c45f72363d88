//! `serve --capture`.

use std::{fs, os::unix::fs::PermissionsExt};

use serde_json::{Value, json};
use truetoken_testkit::{Gateway, Reply, Server, eventually};

use super::rig::{ANSWER, Ended, Rig, masked};

fn chat(gateway: &Gateway, mut body: Value) {
    if body["messages"].is_null() {
        body["messages"] = json!([{"role": "user", "content": "A secret"}]);
    }
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let request = client.post(format!("{}/v1/chat/completions", gateway.url())).json(&body);
        request.send().await.unwrap().error_for_status().unwrap().text().await.unwrap();
    });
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
        Ended::of(serve().args(["--port", "0"])).failed("another process is writing");
        rig.generate("").failed("it holds captured traffic");
        assert!(!gateway.log().contains("secret"));
    }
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
fn nothing_is_captured_unless_asked_or_without_a_tokenizer() {
    let rig = Rig::new(Server::Moonshot, 0);
    chat(&Gateway::start(&mut rig.on_upstream("serve")), json!({}));
    assert_eq!(fs::read_dir(rig.path("")).unwrap().count(), 1);
    let url = rig.upstream.url();
    rig.run(&format!("serve --capture run --port 0 --upstream {url}")).failed("name it with --model");
}
