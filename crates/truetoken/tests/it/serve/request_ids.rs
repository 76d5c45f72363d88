//! Following a request through replies, the log and the upstream.

use std::collections::HashSet;

use serde_json::{Value, json};
use truetoken_testkit::{Fault, Reply, Server, Upstream, eventually};

use super::rig::{CHAT_ROUTE, Mode, Rig, block_on, fetch, serve};
use super::script::*;

const HEADER: &str = "x-request-id";

#[test]
fn every_reply_has_an_id_which_is_the_clients_if_that_is_sound() {
    let rig = Rig::new(Mode::Chat, Server::Vllm, &[]);
    let mut made = HashSet::new();
    for route in ["/health", "/nowhere", "/v1/models", CHAT_ROUTE, "/v1/messages"] {
        let headers = fetch(rig.get(route).header(HEADER, "Trace_7.a:b-c")).headers;
        assert_eq!(headers[HEADER], "Trace_7.a:b-c");
        assert_eq!(headers.get("request-id"), headers.get(HEADER).filter(|_| route == "/v1/messages"));
        let unsound = ["", "two words", "../up", "\"quoted\"", "é", &"a".repeat(129)];
        let requests = unsound.map(|id| rig.get(route).header(HEADER, id.as_bytes()));
        for request in requests.into_iter().chain([rig.get(route)]) {
            let id = fetch(request).headers[HEADER].to_str().unwrap().to_owned();
            assert!(id.starts_with("req_") && made.insert(id));
        }
    }
}

#[test]
fn the_upstream_gets_the_id_but_never_the_same_one_twice() {
    for rig in Rig::each_mode(&[]) {
        let mut sent =
            rig.send(rig.post(CHAT_ROUTE, &task()).header(HEADER, "mine"), false, once(reply(""))).sent;
        rig.upstream.replies([Reply::json(200, &json!({}))]);
        fetch(rig.post("/v1/embeddings", &json!({})).header(HEADER, "mine"));
        sent.extend(rig.upstream.requests());
        let ids: HashSet<_> = sent.iter().map(|sent| sent.headers[HEADER].to_str().unwrap()).collect();
        assert!(ids.len() == 3 && ids.iter().all(|id| id.starts_with("mine-")), "{ids:?}");
    }
}

#[test]
fn a_json_log_says_what_became_of_each_request() {
    let rig = Rig::new(Mode::Tokens, Server::Vllm, &["--log-format", "json"]);
    let post = |id, fields| rig.post(CHAT_ROUTE, &with(&question(), fields)).header(HEADER, id);
    rig.send(post("sound", json!({"unheard_of": 1})), false, writes(GREETING));
    rig.send(post("invalid", json!({"n": 2})), false, writes(GREETING));
    rig.send(post("failed", json!({})), false, always(Reply::error(400, "No.")));
    fetch(post("foreign", json!({})).header("origin", "https://elsewhere.example"));
    rig.upstream.replies([reply(GREETING).then(Fault::Stall)]);
    drop(block_on(async { post("left", json!({"stream": true})).send().await }));
    eventually("the last is logged", || rig.gateway.log().contains("turn cancelled"));

    let lines: Vec<Value> =
        rig.gateway.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().all(|line| line["timestamp"].is_string() && line["level"].is_string()));
    let requests = lines.iter().skip_while(|line| line["message"] != "connected").skip(1);
    let requests: Vec<_> = requests.map(|line| json!([line["request_id"], line["message"]])).collect();
    let expected = json!([
        ["sound", "ignoring a field that token mode does not know"],
        ["sound", "turn"],
        ["invalid", "request refused"],
        ["failed", "turn failed"],
        ["foreign", "request refused"],
        ["left", "turn cancelled"],
    ]);
    assert_eq!(json!(requests), expected);
    assert!(lines.iter().any(|line| line["finish"] == "stop" && line["attempts"] == 1));
}

#[test]
fn a_json_log_ends_in_json_when_the_gateway_cannot_start() {
    let upstream = Upstream::of(Server::Vllm).start();
    let flags =
        ["--log-format", "json", "--port", "0", "--served-model", "absent", "--upstream", &upstream.url()];
    let output = serve().args(flags).output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    let last: Value = serde_json::from_str(log.lines().last().unwrap()).unwrap();
    assert_eq!((output.status.code(), last["level"].as_str()), (Some(1), Some("ERROR")));
    assert!(last["message"].as_str().unwrap().contains("--served-model"));
}
