//! With only `--upstream`, the gateway works out the server, the mode and the model.

use std::fs;

use serde_json::{Value, json};
use truetoken_testkit::{Gateway, Server, Upstream, eventually, toy_kimi, toy_plain};

use super::rig::{CHAT_ROUTE, Mode, Rig, fetch, serve};
use super::script::*;

/// The route by which the upstream is asked for a turn, which must succeed.
fn route(rig: &Rig) -> String {
    let mut answer = rig.ask(&task(), writes(CALL));
    assert_eq!(answer.turn(), [PLAN, "", GLOB, "tool_calls"]);
    answer.sent.remove(0).route
}

#[test]
fn auto_takes_tokens_where_it_finds_the_models_files() {
    for (server, unaided, with_model) in [
        (Server::Vllm, "/v1/completions", "/v1/completions"),
        (Server::Sglang059, "/generate", "/generate"),
        (Server::Sglang, "/generate", "/generate"),
        (Server::LlamaCpp, CHAT_ROUTE, "/completion"),
        (Server::OpenRouter, CHAT_ROUTE, CHAT_ROUTE),
        (Server::Moonshot, CHAT_ROUTE, CHAT_ROUTE),
        (Server::OpenAi, CHAT_ROUTE, CHAT_ROUTE),
    ] {
        let start = || Upstream::of(server).names(&["kimi-k2.5"]).start();
        assert_eq!(route(&Rig::start(start(), &[], &[])), unaided, "{server:?}");
        let upstream = start();
        let model = upstream.model().display().to_string();
        assert_eq!(route(&Rig::start(upstream, &["--model", &model], &[])), with_model, "{server:?}");
    }
}

#[test]
fn auto_falls_back_to_chat_and_says_why() {
    let upstream =
        Upstream::of(Server::Vllm).names(&["kimi-k2.5"]).reporting_path("/on/another/host").start();
    let rig = Rig::start(upstream, &[], &[]);
    assert_eq!(route(&rig), CHAT_ROUTE);
    eventually("the log names the way to token mode", || rig.gateway.log().contains("--model"));
}

#[test]
fn ids_are_never_sent_to_a_server_with_another_vocabulary() {
    let other = toy_kimi();
    let vocabulary = other.path().join("tiktoken.model");
    // `o` and `r`, in base64, trade ids.
    let swapped = fs::read_to_string(&vocabulary)
        .unwrap()
        .replace("bw== 111", "cg== 111")
        .replace("cg== 114", "bw== 114");
    fs::write(vocabulary, swapped).unwrap();
    let rig =
        Rig::start(Upstream::of(Server::Vllm).start(), &["--model", other.path().to_str().unwrap()], &[]);
    assert_eq!(route(&rig), CHAT_ROUTE);
}

#[test]
fn a_server_without_tokenize_is_taken_on_trust() {
    let rig = Rig::in_mode(Mode::Tokens, Upstream::of(Server::Sglang059).without_tokenize().start(), &[]);
    assert_eq!(route(&rig), "/generate");
}

#[test]
fn a_plain_model_is_served_by_tokens_with_a_warning() {
    let rig = Rig::start(Upstream::of(Server::Vllm).names(&["toy"]).model(toy_plain()).start(), &[], &[]);
    for answer in rig.both_ways(&question(), writes("Hi.")) {
        assert_eq!(answer.turn(), ["", "Hi.", "", "stop"]);
        assert!(answer.sent[0].prompt.ends_with("<|im_end|>\n<|im_start|>assistant\n"));
    }
    eventually("the log warns", || rig.gateway.log().contains("plain"));
}

#[test]
fn tokens_from_a_server_that_has_none_ends_the_gateway() {
    let upstream = Upstream::of(Server::OpenAi).start();
    let ended =
        serve().args(["--upstream", &upstream.url(), "--mode", "tokens", "--port", "0"]).output().unwrap();
    assert_eq!(ended.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&ended.stderr).contains("cannot use token mode"));
}

#[test]
fn flags_override_what_is_detected() {
    let upstream = Upstream::of(Server::VllmWithoutParsers).names(&["house-model"]).start();
    assert_eq!(route(&Rig::in_mode(Mode::Chat, upstream, &["--family", "kimi-k2"])), CHAT_ROUTE);
    let rig = Rig::new(Mode::Chat, Server::OpenAi, &["--dialect", "moonshot"]);
    let answer = rig.ask(&with(&question(), json!({"temperature": 0})), writes(GREETING));
    assert_eq!((answer.status, answer.sent[0].body.get("temperature")), (200, None));
}

#[test]
fn the_upstreams_url_may_end_in_v1() {
    for ending in ["/", "/v1", "/v1/"] {
        let upstream = Upstream::of(Server::Sglang).start();
        let gateway = Gateway::start(serve().args(["--upstream", &(upstream.url() + ending)]));
        assert_eq!(route(&Rig { gateway, upstream }), "/generate");
    }
}

#[test]
fn the_model_is_the_only_one_the_chosen_one_or_the_requests_own() {
    let (one, two): (&[&str], &[&str]) = (&["kimi-k2.5"], &["kimi-k2.5", "kimi-k2.6"]);
    for (names, flags, asked, expected, is_chat) in [
        (one, &[][..], "gpt-4o", "kimi-k2.5", false),
        (two, &["--served-model", "kimi-k2.6"], "gpt-4o", "kimi-k2.6", false),
        (two, &[], "kimi-k2.6", "kimi-k2.6", true),
    ] {
        let rig = Rig::start(Upstream::of(Server::Vllm).names(names).start(), flags, &[]);
        let answer = rig.ask(&with(&question(), json!({"model": asked})), writes(GREETING));
        assert_eq!((answer.status, answer.sent[0].is_chat()), (200, is_chat));
        assert_eq!(answer.sent[0].body["model"], expected);
        let models: Value = serde_json::from_str(&fetch(rig.get("/v1/models")).body).unwrap();
        assert!(models["data"].as_array().unwrap().iter().any(|model| model["id"] == expected), "{models}");
    }
}

#[test]
fn a_served_model_that_is_not_there_ends_the_start_with_the_right_name() {
    let upstream = Upstream::of(Server::Vllm).start();
    let flags = ["--upstream", &upstream.url(), "--served-model", "misspelt", "--port", "0"];
    let output = serve().args(flags).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains(Upstream::MODEL), "{output:?}");
}

#[test]
fn another_server_at_the_same_address_is_detected_anew() {
    let mut rig = Rig::start(Upstream::of(Server::Vllm).start(), &[], &[]);
    assert_eq!(route(&rig), "/v1/completions");
    rig.upstream.go_down();
    assert_eq!(rig.ask(&question(), writes(GREETING)).status, 503);
    rig.upstream = Upstream::of(Server::Sglang).start_in_place_of(&rig.upstream);
    eventually("it is healthy", || rig.health() == 200);
    assert_eq!(route(&rig), "/generate");
}

#[test]
fn the_template_outranks_an_alias_that_suggests_no_reasoning() {
    let upstream = Upstream::of(Server::VllmWithoutParsers).names(&["kimi-k2"]).start();
    let model = upstream.model().display().to_string();
    let rig = Rig::in_mode(Mode::Chat, upstream, &["--model", &model]);
    for answer in rig.both_ways(&with(&question(), json!({"model": "kimi-k2"})), writes(GREETING)) {
        assert_eq!(answer.turn(), ["Easy.", "Hi.", "", "stop"]);
    }
}

#[test]
fn where_the_context_is_unknown_the_callers_limit_stands() {
    let rig = Rig::in_mode(Mode::Tokens, Upstream::of(Server::Vllm).context(0).start(), &[]);
    let limit =
        |fields| rig.ask(&with(&question(), fields), writes(GREETING)).sent[0].body["max_tokens"].clone();
    assert_eq!([limit(json!({})), limit(json!({"max_tokens": 100_000}))], [32_768, 100_000]);
}
