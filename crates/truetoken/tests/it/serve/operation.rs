//! What an operator relies on: keys, other routes, metrics and clean logs.

use serde_json::json;
use truetoken_testkit::{Fault, Reply, Server, Upstream, eventually};

use super::rig::{CHAT_ROUTE, Mode, Rig, fetch};
use super::script::*;

const CLIENT_KEY: &str = "client-key-5f2c";
const UPSTREAM_KEY: &str = "upstream-key-9e1d";

fn keyed(flags: &[&str]) -> Rig {
    let keys =
        [("TRUETOKEN_API_KEY", CLIENT_KEY), ("TRUETOKEN_UPSTREAM_KEY", UPSTREAM_KEY), ("RUST_LOG", "trace")];
    Rig::start(Upstream::of(Server::Vllm).key(UPSTREAM_KEY).start(), flags, &keys)
}

#[test]
fn the_client_key_guards_every_v1_route_but_not_health() {
    let rig = keyed(&[]);
    for request in
        [rig.post(CHAT_ROUTE, &question()), rig.get("/v1/models"), rig.post("/v1/embeddings", &json!({}))]
    {
        let copy = || request.try_clone().unwrap();
        for keyless in [copy(), copy().bearer_auth(UPSTREAM_KEY), copy().bearer_auth(&CLIENT_KEY[..6])] {
            let answer = rig.send(keyless, false, writes(GREETING));
            assert_eq!((answer.status, answer.sent.len()), (401, 0));
        }
        rig.upstream.script(|sent| {
            if sent.body == json!({}) { Reply::json(200, &json!({})) } else { reply(GREETING) }
        });
        assert_eq!(fetch(request.bearer_auth(CLIENT_KEY)).status, 200);
        assert!(
            rig.upstream.requests().iter().all(|sent| !format!("{:?}", sent.headers).contains(CLIENT_KEY))
        );
    }
    assert_eq!(rig.health(), 200);
}

#[test]
fn a_missing_upstream_key_is_explained() {
    let rig = Rig::start(Upstream::of(Server::Vllm).key(UPSTREAM_KEY).start(), &[], &[]);
    assert!(rig.ask(&question(), writes(GREETING)).error.to_string().contains("TRUETOKEN_UPSTREAM_KEY"));
    assert_eq!(rig.health(), 503);
}

#[test]
fn a_foreign_web_page_cannot_use_a_keyless_gateway() {
    let (open, keyed) = (Rig::new(Mode::Chat, Server::Vllm, &[]), keyed(&[]));
    let foreign = "https://elsewhere.example";
    for (rig, origin, status) in
        [(&open, foreign, 403), (&open, open.gateway.url(), 200), (&keyed, foreign, 200)]
    {
        let request = rig.post(CHAT_ROUTE, &question()).header("origin", origin).bearer_auth(CLIENT_KEY);
        assert_eq!(rig.send(request, false, writes(GREETING)).status, status);
    }
}

#[test]
fn it_listens_on_loopback() {
    assert!(Rig::new(Mode::Chat, Server::Vllm, &[]).gateway.url().starts_with("http://127.0.0.1:"));
}

#[test]
fn metrics_count_requests_attempts_and_repairs() {
    for (rig, mode) in Rig::each_mode(&[]).zip(["tokens", "chat"]) {
        rig.both_ways(&task(), writes(CALL)).for_each(drop);
        assert_eq!(rig.metric("truetoken_repairs_total", &[]), 0.0);
        rig.ask(&task(), once(reply("PLAN</think> ")));
        rig.ask(&task(), always(Reply::error(400, "No.")));
        assert_eq!(rig.metric("truetoken_requests_total", &[("mode", mode)]), 4.0);
        assert_eq!(rig.metric("truetoken_attempts_total", &[]), 5.0);
        assert_eq!((rig.repairs("empty-turn"), rig.metric("truetoken_repairs_total", &[])), (1.0, 1.0));
        let page = fetch(rig.get("/metrics")).body;
        assert!(
            page.contains("# TYPE truetoken_upstream_up gauge")
                && page.contains("outcome=\"")
                && page.contains("api=\"")
        );
    }
}

#[test]
fn repairs_are_logged_without_anyones_text_or_key() {
    let mut body = task_after(round("secret-id", json!({"reasoning": "secret thought"})));
    body["messages"][0]["content"] = "secret prompt".into();
    for mode in ["tokens", "chat"] {
        let rig = keyed(&["--mode", mode]);
        for (fields, turn) in [
            (json!({"temperature": "secret value"}), reply(GREETING)),
            (json!({}), reply(r#"secret</think>secret«‹functions.glob:0¦{"secret"›»"#)),
            (json!({}), reply(r#"secret</think>«‹functions.glob:0¦{"pattern": ["secret"]}›»"#)),
            (json!({}), reply("secret</think>«‹functions.secret:0¦{}›»")),
            (json!({}), reply("secret").then(Fault::Cut)),
            // Servers quote the request in their errors.
            (json!({}), Reply::error(400, "Cannot parse 'secret prompt'")),
            (json!({}), Reply::error(500, "Failed on 'secret prompt'")),
            (json!({}), Reply::events("data: {\"choices\": \"secret\"}\n\n")),
        ] {
            for streams in [false, true] {
                let body = with(&with(&body, fields.clone()), json!({"stream": streams}));
                rig.send(rig.post(CHAT_ROUTE, &body).bearer_auth(CLIENT_KEY), streams, always(turn.clone()));
            }
        }
        fetch(rig.get("/v1/models").bearer_auth("secret guess"));
        let last = with(&task(), json!({"parallel_tool_calls": false}));
        let surplus = writes("So.</think>«‹functions.glob:0¦ARGS›‹functions.glob:1¦ARGS›»");
        rig.send(rig.post(CHAT_ROUTE, &last).bearer_auth(CLIENT_KEY), false, surplus);
        eventually("the last repair is logged", || rig.gateway.log().contains("tool-choice"));
        let log = rig.gateway.log();
        assert!(log.contains("bad-arguments") && log.contains("tool-id"));
        assert!(["secret", CLIENT_KEY, UPSTREAM_KEY].iter().all(|private| !log.contains(private)));
    }
}

#[test]
fn the_upstreams_key_is_not_passed_on_when_it_quotes_it() {
    let env = [("TRUETOKEN_UPSTREAM_KEY", "upstream-secret")];
    let rig = Rig::start(Upstream::of(Server::OpenAi).start(), &[], &env);
    rig.upstream.replies([Reply::error(401, "upstream-secret has expired")]);
    for route in [CHAT_ROUTE, "/v1/embeddings"] {
        let body = fetch(rig.post(route, &question())).body;
        assert!(body.contains("[key] has expired"), "{body}");
    }
}

#[test]
fn sdks_are_told_not_to_multiply_our_retries() {
    let answer = Rig::new(Mode::Chat, Server::Vllm, &[]).ask(&task(), writes(""));
    assert_eq!((answer.status, answer.headers["x-should-retry"].as_bytes()), (502, &b"false"[..]));
}

#[test]
fn half_an_emoji_in_the_history_is_replaced() {
    let rig = Rig::new(Mode::Chat, Server::Vllm, &[]);
    let body = r#"{"messages": [{"role": "user", "content": "\ud83e\udd80 \ud83e \\ud83e \udd80"}]}"#;
    let answer = rig.send(rig.post(CHAT_ROUTE, &json!({})).body(body), false, writes(GREETING));
    assert_eq!(answer.sent[0].body["messages"][0]["content"], "🦀 \u{fffd} \\ud83e \u{fffd}");
}
