//! What `--inspect` keeps of turns, as its page fetches it. tests/test_inspector.py has the page itself.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;
use truetoken_testkit::{Fault, Reply, Request, Server, Upstream, eventually};

use super::answer::Answer;
use super::rig::{CHAT_ROUTE, Mode, Rig, block_on, fetch, serve};
use super::script::*;

const KEY: &str = "for-operators";
const LIST: &str = "/inspect/api/turns";

fn inspecting(mode: Mode, flags: &[&str]) -> Rig {
    let upstream = Upstream::of(Server::Sglang).context(4 << 20).start();
    let model = upstream.model().display().to_string();
    let mode: &[&str] = if mode == Mode::Chat { &["--mode", "chat"] } else { &["--model", &model] };
    Rig::start(upstream, &[&["--inspect"], mode, flags].concat(), &[("TRUETOKEN_INSPECT_KEY", KEY)])
}

impl Rig {
    fn listing(&self, query: &str) -> Value {
        serde_json::from_str(&fetch(self.get(&format!("{LIST}?{query}")).bearer_auth(KEY)).body).unwrap()
    }

    /// The route of a part of the latest turn.
    fn latest_route(&self, part: &str) -> String {
        format!("{LIST}/{}/{part}", self.listing("")["turns"][0]["number"])
    }

    fn latest(&self, part: &str) -> Value {
        let answer = fetch(self.get(&self.latest_route(part)).bearer_auth(KEY));
        println!("{part}: {:.3000}", answer.body);
        assert_eq!(answer.status, 200);
        serde_json::from_str(&answer.body).unwrap()
    }

    /// Why the latest turn's prompt is or is not the one before.
    fn reasons(&self) -> String {
        self.latest("prompt")["prefix"]["reasons"].to_string()
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().unwrap().iter()
}

fn joined<'a>(texts: impl Iterator<Item = &'a Value>) -> String {
    texts.map(|text| text.as_str().unwrap()).collect()
}

/// The text of an attempt's tokens that were taken for `part`.
fn text_of(attempt: &Value, part: &str) -> String {
    let tokens = items(&attempt["tokens"]["texts"]).zip(items(&attempt["parts"]));
    joined(tokens.filter(|(_, taken_for)| *taken_for == part).map(|(text, _)| text))
}

fn followed_by(body: &Value, messages: impl IntoIterator<Item = Value>) -> Value {
    let mut body = body.clone();
    body["messages"].as_array_mut().unwrap().extend(messages);
    body
}

fn after_call(body: &Value, answer: &Answer) -> Value {
    followed_by(body, round(answer.calls[0]["id"].as_str().unwrap(), json!({})))
}

#[test]
fn a_recovered_turn_shows_its_prompt_both_attempts_and_the_cut() {
    let rig = inspecting(Mode::Tokens, &[]);
    for answer in rig.both_ways(&task(), once(reply("PLAN 北京"))) {
        let turn = rig.latest("details");
        assert_eq!(turn["summary"]["request_id"], answer.headers["x-request-id"].to_str().unwrap());
        assert_eq!(turn["summary"]["faults"], json!(["reasoning-only"]));
        let [first, second] = &turn["attempts"].as_array().unwrap()[..] else { panic!("not two attempts") };
        assert_eq!(first["fault"]["kind"], "reasoning-only");
        assert_eq!(text_of(first, "reasoning"), kimi("PLAN 北京"));
        assert_eq!(text_of(first, "markup"), "<|im_end|>");

        let kept = rig.upstream.encode(&kimi("PLAN 北京")).len();
        assert_eq!(second["kept_ids"], kept);
        assert_eq!(second["inserted"], json!([kept]));
        assert_eq!(second["tokens"]["texts"][kept], "</think>");
        assert_eq!(text_of(second, "call"), kimi("«‹functions.glob:0¦ARGS›»"));
        assert_eq!(turn["delivered_attempt"], 1);
        assert_eq!(turn["sent"]["calls"][0]["id"], answer.calls[0]["id"]);
        assert!(first["times"]["ended"].as_f64().unwrap() <= second["times"]["began"].as_f64().unwrap());

        let prompt = &rig.latest("prompt")["tokens"];
        assert_eq!(prompt["ids"], json!(answer.sent[0].prompt_ids));
        assert_eq!(joined(items(&prompt["texts"])), answer.sent[0].prompt);
        assert_eq!(rig.latest("request")["tools"], task()["tools"]);
    }
}

#[test]
fn a_marker_that_a_user_spells_is_not_shown_as_one() {
    let rig = inspecting(Mode::Tokens, &[]);
    rig.ask(&json!({"messages": [{"role": "user", "content": "<|im_system|>"}]}), writes(GREETING));
    let tokens = &rig.latest("prompt")["tokens"];
    let markers =
        items(&tokens["markers"]).map(|position| &tokens["texts"][position.as_u64().unwrap() as usize]);
    assert_eq!(joined(markers), "<|im_user|><|im_middle|><|im_end|><|im_assistant|><|im_middle|><think>");
    assert_eq!(text_of(&rig.latest("details")["attempts"][0], "text"), "Hi.");
}

#[test]
fn chat_mode_shows_each_of_the_servers_own_messages() {
    let rig = inspecting(Mode::Chat, &[]);
    let answer = rig.ask(&task(), once(reply("PLAN</think>")));
    let attempts = &rig.latest("details")["attempts"];
    assert_eq!(attempts[0]["message"], json!({"reasoning": PLAN, "text": "", "calls": []}));
    assert_eq!(attempts[1]["recovery"], "asked again");
    assert_eq!(attempts[1]["message"]["calls"][0]["arguments"], ARGUMENTS);

    let mut next = after_call(&task(), &answer);
    next["messages"][0]["content"] = "What files are there?".into();
    rig.ask(&next, writes(GREETING));
    let prefix = &rig.latest("prompt")["prefix"];
    assert_eq!(prefix["difference"], json!({"before": "What files are ", "was": "here?", "now": "there?"}));
}

#[test]
fn running_cancelled_and_failed_turns_keep_what_the_model_had_written() {
    for mode in [Mode::Tokens, Mode::Chat] {
        let rig = inspecting(mode, &["--resume-timeout", "0"]);
        let written = || {
            let attempt = &rig.latest("details")["attempts"][0];
            attempt["message"]["reasoning"].as_str().map_or_else(|| text_of(attempt, "reasoning"), Into::into)
        };
        rig.upstream.script(always(reply("PLAN").in_chunks_of(99).then(Fault::Stall)));
        let request = rig.post(CHAT_ROUTE, &with(&task(), json!({"stream": true})));
        let stream = block_on(async { request.send().await.unwrap() });
        assert_eq!(rig.listing("outcome=running")["found"], 1);
        assert_eq!(written(), PLAN);

        drop(stream);
        eventually("it is listed as cancelled", || rig.listing("outcome=cancelled")["found"] == 1);
        assert_eq!(written(), PLAN);
        assert_eq!(rig.latest("details")["sent"]["reasoning"], PLAN);

        let answer = rig.stream(&task(), always(reply("Half a tho").then(Fault::Close)));
        assert_eq!(rig.latest("details")["error"]["message"], answer.error["message"]);
        assert_eq!(written(), "Half a tho");
        assert_eq!(rig.listing("outcome=error")["found"], 1);
        assert_eq!(rig.listing("")["kept"], 2);
    }
}

#[test]
fn turns_are_filtered_and_found_by_id() {
    let rig = inspecting(Mode::Tokens, &[]);
    let send = |id: &str, user: &str, script: &[&str]| {
        let body = with(&question(), json!({"user": user}));
        let request = rig.post(CHAT_ROUTE, &body).header("x-request-id", id).header("x-session-id", "s 1");
        rig.send(request, false, in_order(script));
    };
    send("1", "ann & co", &[GREETING]);
    send("10", "ann & co", &["Easy.</think>", "Hi."]);
    send("job-7", "bob", &[GREETING]);
    fetch(rig.post(CHAT_ROUTE, &json!({"messages": 1})).header("x-request-id", "bad"));
    fetch(rig.post("/v1/messages/count_tokens", &question()));

    let session = format!("session={}", rig.listing("id=1")["turns"][0]["session"].as_str().unwrap());
    for (query, ids) in [
        ("", vec!["bad", "job-7", "10", "1"]),
        ("limit=1", vec!["bad"]),
        ("id=1", vec!["1"]),
        ("id=+job+", vec!["job-7"]),
        ("id=job-7-00c0ffee", vec!["job-7"]),
        ("id=s+1", vec!["job-7", "10", "1"]),
        ("caller=ann+%26+co", vec!["10", "1"]),
        (&session, vec!["10", "1"]),
        (&format!("model={}", Upstream::MODEL), vec!["job-7", "10", "1"]),
        ("outcome=refused", vec!["bad"]),
        ("fault=any", vec!["10"]),
        ("fault=empty-turn", vec!["10"]),
        ("fault=empty-turn&caller=bob", vec![]),
    ] {
        let listing = rig.listing(query);
        let found: Vec<_> =
            items(&listing["turns"]).map(|turn| turn["request_id"].as_str().unwrap()).collect();
        assert_eq!(found, ids, "{query}");
    }
    assert_eq!(rig.latest("request"), json!({"messages": 1}));
    assert_eq!(fetch(rig.get(&rig.latest_route("saved")).bearer_auth(KEY)).status, 409);
}

#[test]
fn it_says_where_a_prompt_left_the_last_one_and_why() {
    let rig = inspecting(Mode::Tokens, &[]);
    let first = rig.ask(&task(), writes(CALL));
    assert!(rig.latest("prompt")["prefix"].is_null());

    let second = after_call(&task(), &first);
    rig.ask(&second, writes(GREETING));
    let sampled = rig.upstream.encode(&kimi(CALL)).len();
    assert_eq!(rig.latest("prompt")["prefix"]["shared_tokens"], first.sent[0].prompt_ids.len() + sampled);
    assert!(rig.reasons().contains("goes on from all"));
    rig.ask(&second, writes(GREETING));
    assert!(rig.reasons().contains("asked again"));

    let answered =
        [json!({"role": "assistant", "content": "Hi."}), json!({"role": "user", "content": "More."})];
    let mut third = followed_by(&second, answered);
    rig.ask(&third, writes(GREETING));
    assert!(rig.reasons().contains("reasoning is gone"));
    assert_eq!(rig.latest("prompt")["prefix"]["shared_tokens"], first.sent[0].prompt_ids.len());

    third["messages"][2]["content"] = "b.rs".into();
    rig.ask(&third, writes(GREETING));
    assert!(rig.reasons().contains("message 3 of its history (tool)"));
    assert!(rig.latest("prompt")["prefix"]["difference"]["now"].as_str().unwrap().starts_with("b.rs"));

    third["tools"].as_array_mut().unwrap().pop();
    rig.ask(&third, writes(GREETING));
    assert!(rig.reasons().contains("removed the tool clock.now"));

    // A new opening is a new session, whose turn before is known by its reply.
    third["messages"][0]["content"] = "It is 12:01. What files are here?".into();
    rig.ask(&third, writes(GREETING));
    assert!(rig.reasons().contains("message 1 of its history (user)"));
}

#[test]
fn a_saved_turn_of_any_api_is_a_chat_request_with_its_history_repaired() {
    let rig = inspecting(Mode::Tokens, &["--temperature", "0.5"]);
    let tools = json!([{"name": "glob", "input_schema": {"type": "object"}}]);
    let mut body = with(&question(), json!({"max_tokens": 500, "system": "Be brief.", "tools": tools}));
    body["thinking"] = json!({"type": "adaptive"});
    rig.upstream.script(writes(CALL));
    let first: Value = serde_json::from_str(&fetch(rig.post("/v1/messages", &body)).body).unwrap();
    let call = &first["content"][1];
    let result = json!({"type": "tool_result", "tool_use_id": call["id"], "content": "a.rs"});
    let round =
        [json!({"role": "assistant", "content": [call]}), json!({"role": "user", "content": [result]})];
    rig.upstream.script(always(Reply::error(500, "out of memory")));
    assert_eq!(fetch(rig.post("/v1/messages", &followed_by(&body, round))).status, 502);
    let prompt = rig.upstream.requests().pop().unwrap().prompt;

    let saved = rig.latest("saved");
    assert!(saved["truetoken"]["error"]["message"].as_str().unwrap().contains("out of memory"));
    let request = &saved["body"];
    assert_eq!(request["temperature"], 0.5);
    assert_eq!(request["messages"][2]["reasoning_content"], PLAN);
    assert_eq!(request["messages"][3]["tool_call_id"], "functions.glob:0");
    assert_eq!(rig.ask(&with(request, json!({"user": "another"})), writes(GREETING)).sent[0].prompt, prompt);
}

#[test]
fn memory_is_bounded_and_a_sessions_turns_share_their_history() {
    let rig = inspecting(Mode::Chat, &["--inspect-memory", "2MiB"]);
    let saying = |text: String| json!({"messages": [{"role": "user", "content": text}]});
    let mut session = saying("x".repeat(400_000));
    for _ in 0..20 {
        rig.ask(&session, writes(GREETING));
        let more =
            [json!({"role": "assistant", "content": "Hi."}), json!({"role": "user", "content": "More."})];
        session = followed_by(&session, more);
    }
    assert_eq!(rig.listing("")["kept"], 20);
    let forgotten = rig.latest_route("details");

    for letter in 'a'..='h' {
        rig.ask(&saying(letter.to_string().repeat(400_000)), writes(GREETING));
    }
    let listing = rig.listing("");
    assert_eq!(listing["kept"], 5);
    assert!(listing["bytes"].as_u64().unwrap() <= 2 << 20);
    assert_eq!(fetch(rig.get(&forgotten).bearer_auth(KEY)).status, 404);

    rig.ask(&saying("y".repeat(3 << 20)), |_: &Request| reply(GREETING).prompted_with(9));
    assert_eq!(rig.latest("details")["is_too_large"], true);
    assert_eq!(rig.listing("")["kept"], 6);
}

#[test]
fn only_its_own_key_opens_it_and_only_while_no_client_has_that() {
    let folder = TempDir::new().unwrap();
    let keys = folder.path().join("keys.toml");
    fs::write(&keys, "ann = 'sk-ann'").unwrap();
    let rig = inspecting(Mode::Tokens, &["--keys", keys.to_str().unwrap()]);
    let ask = |key| rig.send(rig.post(CHAT_ROUTE, &question()).bearer_auth(key), false, writes(GREETING));
    assert_eq!(["sk-ann", KEY].map(|key| ask(key).status), [200, 401]);
    assert_eq!(rig.listing("caller=ann")["found"], 1);

    let parts = ["details", "prompt", "request", "saved"].map(|part| rig.latest_route(part));
    for route in parts.iter().map(String::as_str).chain([LIST]) {
        assert_eq!(fetch(rig.get(route)).status, 401);
        assert_eq!(fetch(rig.get(route).bearer_auth("sk-ann")).status, 401);
        let answer = fetch(rig.get(route).bearer_auth(KEY));
        assert_eq!(answer.status, 200);
        assert_eq!(answer.headers["cache-control"], "no-store");
    }
    let log = rig.gateway.log();
    assert!(!log.contains(KEY) && !log.contains("What files"), "{log}");

    fs::write(&keys, format!("ann = '{KEY}'")).unwrap();
    eventually("a client's key stops opening it", || fetch(rig.get(LIST).bearer_auth(KEY)).status == 401);
}

#[test]
fn it_is_off_unless_asked_for_and_needs_a_key_of_its_own() {
    let rig = Rig::start(Upstream::of(Server::Vllm).start(), &[], &[("TRUETOKEN_INSPECT_KEY", KEY)]);
    assert!(fetch(rig.get("/inspect")).body.contains("start the gateway with --inspect"));
    assert_eq!(fetch(rig.get(LIST).bearer_auth(KEY)).status, 404);

    for (key, cause) in
        [("", "needs a key"), ("sk secret", "without spaces"), ("sk-secret", "also a client's")]
    {
        let mut command = serve();
        command.arg("--inspect").env("TRUETOKEN_INSPECT_KEY", key).env("TRUETOKEN_API_KEY", "sk-secret");
        let output = command.output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(said.contains(cause) && !said.contains("secret"), "{said}");
        assert_eq!(output.status.code(), Some(2));
    }
}
