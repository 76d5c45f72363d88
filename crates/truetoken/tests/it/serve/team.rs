//! Several models on one port, and named keys.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;
use truetoken_testkit::{Gateway, Reply, Server, Upstream, eventually};

use super::rig::{CHAT_ROUTE, Rig, fetch, serve};
use super::script::*;

/// The rig's own upstream is the large model.
fn two_models() -> (Rig, Upstream) {
    let large = Upstream::of(Server::Sglang).key("large-key").start();
    let small = Upstream::of(Server::Vllm).names(&["Qwen/small", "other"]).start();
    let config = format!(
        "[models.large]\nupstream = {:?}\nkey-variable = 'LARGE_KEY'\naliases = ['claude-*']\ntemperature = 0.6\n\
         [models.small]\nupstream = {:?}\nserved-model = 'Qwen/small'\nmode = 'chat'\naliases = ['claude-haiku-*']\n\
         thinking = false\nchat_template_kwargs = {{ terse = true }}\n",
        large.url(),
        small.url(),
    );
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("a.toml"), config).unwrap();
    let mut command = serve();
    command.current_dir(&folder).args(["--config", "a.toml"]);
    command.env("LARGE_KEY", "large-key").env("TRUETOKEN_UPSTREAM_KEY", "for-nobody");
    small.script(writes("Small."));
    (Rig { gateway: Gateway::start(&mut command), upstream: large }, small)
}

fn asking(model: &str) -> Value {
    with(&question(), json!({"model": model}))
}

#[test]
fn each_name_reaches_its_own_upstream_with_its_own_key_and_defaults() {
    let (rig, small) = two_models();
    for (name, content) in
        [("large", "Hi."), ("claude-opus-5", "Hi."), ("small", "Small."), ("claude-haiku-4-5", "Small.")]
    {
        let answer = rig.ask(&asking(name), writes(GREETING));
        assert_eq!(answer.content, content, "{name}");
        assert!(answer.sent.iter().all(|sent| sent.sampling()["temperature"] == 0.6));
    }
    let sent = &small.requests()[0];
    assert!(sent.body["temperature"].is_null() && !sent.headers.contains_key("authorization"));
    assert_eq!(
        [&sent.body["model"], &sent.body["chat_template_kwargs"]["terse"]],
        [&json!("Qwen/small"), &json!(true)]
    );
    assert_eq!(rig.metric("truetoken_requests_total", &[("model", "small"), ("mode", "chat")]), 2.0);

    rig.ask(&asking("gpt-5"), writes(GREETING)).assert_fails(404, "choose one of large, small");
    let list: Value = serde_json::from_str(&fetch(rig.get("/v1/models")).body).unwrap();
    assert_eq!([&list["data"][0]["id"], &list["data"][1]["id"]], ["large", "small"]);
}

#[test]
fn a_route_that_is_passed_through_goes_by_its_model_too() {
    let (rig, small) = two_models();
    small.replies([Reply::json(200, &json!({"data": []}))]);
    assert_eq!(fetch(rig.post("/v1/embeddings", &json!({"model": "small", "input": "a"}))).status, 200);
    assert_eq!(small.requests()[0].body["model"], "Qwen/small");
}

#[test]
fn one_upstream_that_is_down_does_not_affect_the_other() {
    let (rig, small) = two_models();
    small.go_down();
    rig.ask(&asking("small"), writes(GREETING)).assert_fails(503, "cannot reach");
    assert_eq!(rig.stream(&asking("large"), writes(GREETING)).content, "Hi.");
    let health = fetch(rig.get("/health"));
    assert_eq!(health.status, 200);
    assert!(health.body.contains(r#""small":{"status":"upstream_unavailable"}"#), "{}", health.body);
    assert_eq!(
        ["large", "small"].map(|name| rig.metric("truetoken_upstream_up", &[("model", name)])),
        [1.0, 0.0]
    );
    assert_eq!(rig.metric("truetoken_first_token_seconds_count", &[("model", "large")]), 1.0);
}

/// What `serve` says of a file that it will not start with.
fn complaint(flag: &str, text: &str) -> String {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("a.toml"), text).unwrap();
    let output = serve().current_dir(&folder).args([flag, "a.toml", "--port", "0"]).output().unwrap();
    assert!(!output.status.success());
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn a_wrong_file_is_refused_at_the_start_with_its_cause_and_without_its_keys() {
    let model = "[models.a]\nupstream = 'http://127.0.0.1:1'\n";
    for (flag, text, cause) in [
        ("--config", "[model.a]".into(), "expected `models`"),
        ("--config", "[models.a]".into(), "give it an `upstream`"),
        ("--config", format!("{model}temprature = 1"), "temprature"),
        ("--config", format!("{model}top-p = 7"), "top-p"),
        ("--config", format!("{model}key = 'sk-secret'"), "'key"),
        ("--config", format!("{model}key-variable = 'sk-secret'"), "must name an environment variable"),
        ("--config", format!("{model}aliases = ['a']"), "given twice"),
        ("--config", format!("{model}aliases = ['*-mini']"), "only at its end"),
        ("--config", format!("{model}mode = chat"), "line 3"),
        ("--keys", "ann = 'a'\nbob = sk-secret".into(), "line 2"),
        ("--keys", "ann = 'sk-secret'\nbob = 'sk-secret'".into(), "the same key"),
        ("--keys", "ann = ''".into(), "not empty"),
        ("--keys", "'a\"b' = 'sk-secret'".into(), "a name must be"),
    ] {
        let said = complaint(flag, &text);
        assert!(
            said.contains(cause) && said.contains("a.toml") && !said.contains("sk-secret"),
            "{text}\n{said}"
        );
    }
}

#[test]
fn keys_are_counted_by_name_and_follow_their_file() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("keys.toml");
    // As Notepad saves it.
    fs::write(&path, "\u{feff}ann = 'sk-ann'\r\nbob = 'sk-bob'\r\n").unwrap();
    let rig = Rig::start(Upstream::of(Server::Vllm).start(), &["--keys", path.to_str().unwrap()], &[]);
    let ask = |key| rig.send(rig.post(CHAT_ROUTE, &question()).bearer_auth(key), false, writes(GREETING));
    assert_eq!(["sk-ann", "sk-bob", "sk-cy", ""].map(|key| ask(key).status), [200, 200, 401, 401]);
    let tokens = ask("sk-ann").usage["completion_tokens"].as_f64().unwrap();
    assert_eq!(rig.metric("truetoken_key_requests_total", &[("key", "ann")]), 2.0);
    assert_eq!(
        rig.metric("truetoken_key_tokens_total", &[("key", "ann"), ("kind", "completion")]),
        2.0 * tokens
    );

    fs::write(&path, "ann = 'sk-ann'\ncy = 'sk-cy'\n").unwrap();
    eventually("the removed key stops working", || ask("sk-bob").status == 401);
    assert_eq!(ask("sk-cy").status, 200);

    fs::write(&path, "ann = sk-ann").unwrap();
    eventually("the mistake is logged", || rig.gateway.log().contains("the earlier keys stay in force"));
    assert_eq!(ask("sk-cy").status, 200);
    assert!(rig.gateway.log().contains("ann") && !rig.gateway.log().contains("sk-"));

    fs::write(&path, "").unwrap();
    eventually("an empty file lets nobody in", || ask("sk-cy").status == 401);
}
