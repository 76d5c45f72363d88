//! The routes that the gateway forwards, and those that it keeps from the upstream.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};
use truetoken_testkit::{Reply, Server, Upstream};

use super::answer::Answer;
use super::rig::{CHAT_ROUTE, Mode, Rig, fetch, serve};

const COMPLETIONS: &str = "/v1/completions";

fn accept_everything(rig: &Rig) {
    rig.upstream.script(|_| Reply::json(200, &json!({})));
}

/// Sends the path as it is written, which an HTTP client would normalise. Returns the whole response.
fn send_raw(rig: &Rig, method: &str, path: &str) -> String {
    let mut stream = TcpStream::connect(rig.gateway.url().trim_start_matches("http://")).unwrap();
    let request = format!("{method} {path} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\r\n");
    stream.write_all(request.as_bytes()).unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    response
}

fn post_text(rig: &Rig, route: &str, body: impl Into<reqwest::Body>) -> Answer {
    fetch(rig.post(route, &json!({})).body(body))
}

#[test]
fn inference_routes_pass_through_unchanged() {
    for rig in Rig::each_mode(&[]) {
        for (route, status, content_type, body) in [
            ("/v1/embeddings?dimensions=2", 200, "application/json", r#"{"data" : [1.50]}"#),
            ("/v1/completions", 200, "text/event-stream", "data: </think>\n\ndata: [DONE]\n\n"),
            ("/v1/rerank", 418, "text/plain", "No."),
        ] {
            rig.upstream.replies([Reply::bytes(status, content_type, body).in_chunks_of(3)]);
            let answer = fetch(rig.post(route, &json!({"prompt": "Hi."})));
            assert_eq!((answer.status, &*answer.body), (status, body));
            assert_eq!(answer.headers["content-type"], content_type);
            let sent = rig.upstream.requests().remove(0);
            assert_eq!((&*sent.route, sent.body), (route, json!({"prompt": "Hi."})));
        }
    }
}

#[test]
fn other_routes_never_reach_the_upstream_however_they_are_spelled() {
    let rig = Rig::new(Mode::Chat, Server::Vllm, &[]);
    accept_everything(&rig);
    for (method, path) in [
        ("POST", "/v1/load_lora_adapter"),
        ("GET", "/v1/files"),
        ("POST", "/v1/..%2fsleep"),
        ("POST", "/v1/../sleep"),
        ("POST", "/v1/%2e%2e/sleep"),
        ("POST", "/v1/completions/../load_lora_adapter"),
        ("POST", "/v1/completions%2f..%2fload_lora_adapter"),
        ("POST", "/v1//completions"),
        ("POST", "/v1/load_lora_adapter?/v1/completions"),
        ("DELETE", "/v1/completions"),
    ] {
        let response = send_raw(&rig, method, path);
        assert!(response.starts_with("HTTP/1.1 404") && response.contains("--pass-route"), "{response}");
    }
    assert!(rig.upstream.requests().is_empty());
}

#[test]
fn a_models_name_is_looked_up_and_never_sent() {
    let rig = Rig::start(Upstream::of(Server::OpenRouter).names(&["lab/a", "lab/b"]).start(), &[], &[]);
    accept_everything(&rig);
    for path in ["/v1/models/lab/b", "/v1/models/lab%2Fb"] {
        let card: Value = serde_json::from_str(&fetch(rig.get(path)).body).unwrap();
        assert_eq!(card["id"], "lab/b");
    }
    for path in ["/v1/models/../x", "/v1/models/..%2f..%2fsleep", "/v1/models/%2e%2e/files", "/v1/models/c"] {
        assert!(send_raw(&rig, "GET", path).starts_with("HTTP/1.1 404"), "{path}");
    }
    assert!(send_raw(&rig, "DELETE", "/v1/models/lab/a").starts_with("HTTP/1.1 405"));
    assert!(rig.upstream.requests().is_empty());
}

#[test]
fn the_operator_adds_exact_routes() {
    let by_flag =
        Rig::new(Mode::Chat, Server::Vllm, &["--pass-route", "/v1/files", "--pass-route", "/v1/batches"]);
    let variable = [("TRUETOKEN_PASS_ROUTE", "/v1/files,/v1/batches")];
    let by_variable = Rig::start(Upstream::of(Server::Vllm).start(), &["--mode", "chat"], &variable);
    for rig in [by_flag, by_variable] {
        accept_everything(&rig);
        assert_eq!(fetch(rig.get("/v1/files")).status, 200);
        assert_eq!(fetch(rig.post("/v1/batches", &json!({}))).status, 200);
        assert_eq!(fetch(rig.get("/v1/files/a")).status, 404);
        let routes: Vec<_> = rig.upstream.requests().into_iter().map(|sent| sent.route).collect();
        assert_eq!(routes, ["/v1/files", "/v1/batches"]);
    }
    for path in ["files", "/sleep", "/v1/../sleep", "/v1/files/*"] {
        let output = serve().args(["--pass-route", path, "--model", "/no/such/model"]).output().unwrap();
        assert_eq!(output.status.code(), Some(2));
        assert!(String::from_utf8_lossy(&output.stderr).contains("--pass-route"), "{output:?}");
    }
}

#[test]
fn ids_outside_the_vocabulary_are_refused() {
    let rig = Rig::new(Mode::Tokens, Server::Sglang, &[]);
    accept_everything(&rig);
    for (route, field, body) in [
        (COMPLETIONS, "prompt", r#"{"prompt": [999999]}"#),
        (COMPLETIONS, "prompt", r#"{"prompt": [[1], [2, 999999]]}"#),
        (COMPLETIONS, "prompt", r#"{"prompt": [-1]}"#),
        (COMPLETIONS, "prompt", r#"{"prompt": [9.99999e5]}"#),
        (COMPLETIONS, "prompt", r#"{"prompt": ["999999", 1]}"#),
        (COMPLETIONS, "prompt", r#"{"prompt": [["999_999"]]}"#),
        (COMPLETIONS, "prompt", r#"{"prompt": [999999], "prompt": "Hi."}"#),
        (COMPLETIONS, "prompt", r#"{"prompt": "Hi.", "pr\u006fmpt": [999999]}"#),
        (COMPLETIONS, "prompt", "\u{feff}{\"prompt\": [999999]}"),
        (COMPLETIONS, "input_ids", r#"{"input_ids": [999999]}"#),
        (COMPLETIONS, "logit_bias", r#"{"prompt": "Hi.", "logit_bias": {"999999": 1}}"#),
        (COMPLETIONS, "stop_token_ids", r#"{"prompt": "Hi.", "stop_token_ids": ["999999"]}"#),
        (
            CHAT_ROUTE,
            "input_ids",
            r#"{"messages": [{"role": "user", "content": "a"}], "input_ids": [999999]}"#,
        ),
        ("/v1/embeddings", "input", r#"{"input": [[999999]]}"#),
        ("/v1/score", "query", r#"{"query": [999999], "items": [[1]]}"#),
        ("/v1/score", "items", r#"{"query": [1], "items": [[999999]]}"#),
        ("/v1/score", "label_token_ids", r#"{"query": "a", "label_token_ids": [999999]}"#),
    ] {
        let answer = post_text(&rig, route, body);
        let error: Value = serde_json::from_str(&answer.body).unwrap();
        assert_eq!(answer.status, 400, "{body}");
        assert_eq!(error["error"]["param"], field, "{body}");
    }
    assert!(rig.upstream.requests().is_empty());
    for body in [
        json!({"prompt": [[0, 1], [2]], "logit_bias": {"3": -100}, "max_tokens": 999999}),
        json!({"prompt": ["999999", "Hi."]}),
    ] {
        accept_everything(&rig);
        assert_eq!(fetch(rig.post(COMPLETIONS, &body)).status, 200);
        assert_eq!(rig.upstream.requests()[0].body, body);
    }
}

#[test]
fn a_body_whose_ids_cannot_be_read_is_refused() {
    let rig = Rig::new(Mode::Tokens, Server::Sglang, &[]);
    accept_everything(&rig);
    let utf16: Vec<u8> = r#"{"prompt": [999999]}"#.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(post_text(&rig, COMPLETIONS, utf16).status, 400);
    assert_eq!(post_text(&rig, COMPLETIONS, r#"{"a": NaN, "prompt": [999999]}"#).status, 400);
    let compressed = fetch(rig.post(COMPLETIONS, &json!({})).header("content-encoding", "gzip"));
    assert_eq!(compressed.status, 400);
    assert!(compressed.body.contains("Content-Encoding"));
    assert!(rig.upstream.requests().is_empty());
    assert_eq!(post_text(&rig, "/v1/audio/transcriptions", "--boundary\r\n").status, 200);
}

#[test]
fn without_a_vocabulary_only_sglang_is_kept_from_ids() {
    for (server, status) in [(Server::Sglang, 400), (Server::Vllm, 200), (Server::OpenAi, 200)] {
        let rig = Rig::new(Mode::Chat, server, &[]);
        accept_everything(&rig);
        let answer = fetch(rig.post("/v1/embeddings", &json!({"input": [1]})));
        assert_eq!(answer.status, status);
        assert_eq!(answer.body.contains("--model"), status == 400);
        assert_eq!(fetch(rig.post("/v1/embeddings", &json!({"input": "Hi."}))).status, 200);
    }
}
