//! The traps of each server. The scripted servers refuse what the real ones do, so a plain success says much.

use serde_json::json;
use truetoken_testkit::{Reply, Request, Server, Upstream};

use super::rig::{Mode, Rig};
use super::script::*;

#[test]
fn token_mode_always_sends_the_limit() {
    let long = "x".repeat(150) + &"y".repeat(150);
    for rig in Rig::each_server(Mode::Tokens) {
        assert_eq!(
            rig.ask(&question(), writes(&format!("So.</think>{long}"))).outcome(),
            [&long, "", "stop"]
        );
    }
}

#[test]
fn the_callers_sampling_values_reach_self_hosted_servers() {
    let values = json!({"temperature": 0.25, "top_p": 0.5, "top_k": 7, "presence_penalty": 0.5, "frequency_penalty": -0.5});
    let body = with(&with(&question(), values.clone()), json!({"seed": 5, "max_completion_tokens": 99}));
    for rig in Rig::all() {
        let answer = rig.ask(&body, writes(GREETING));
        let sent = &answer.sent[0];
        assert_eq!((answer.status, sent.limit()), (200, Some(99)));
        if sent.server != Server::Moonshot {
            assert_eq!(with(sent.sampling(), values.clone()), *sent.sampling());
            assert_eq!(sent.seed(), Some(5));
        }
    }
}

#[test]
fn values_that_one_server_spells_differently_are_accepted_by_all() {
    for rig in Rig::each_server(Mode::Tokens) {
        for values in
            [json!({"top_k": 0}), json!({"top_k": -1}), json!({"seed": -1}), json!({"seed": i64::MAX})]
        {
            assert_eq!(rig.ask(&with(&task(), values), once(reply("PLAN</think>"))).finish, "tool_calls");
        }
    }
}

#[test]
fn the_limit_fits_the_context_and_an_overflow_is_refused() {
    for server in Server::WITH_TOKENS {
        println!("{server:?}");
        let rig = Rig::in_mode(Mode::Tokens, Upstream::of(server).context(200).start(), &[]);
        for body in [question(), with(&question(), json!({"max_tokens": 32_000}))] {
            rig.both_ways(&body, writes(GREETING)).for_each(|answer| assert_eq!(answer.finish, "stop"));
            for answer in rig.both_ways(&body, writes(&"So. ".repeat(100))) {
                assert_eq!((&*answer.finish, answer.sent.last().unwrap().number), ("length", 0));
            }
        }
        let long = with(&question(), json!({"messages": [{"role": "user", "content": "x".repeat(300)}]}));
        for answer in rig.both_ways(&long, writes(GREETING)) {
            assert_eq!(answer.status, 400);
            answer.assert_fails(400, "context");
        }
    }
}

#[test]
fn a_refusal_inside_a_200_gets_its_status() {
    for mode in [Mode::Tokens, Mode::Chat] {
        let rig = Rig::new(mode, Server::VllmSpeculative, &[]);
        for answer in rig.both_ways(&with(&question(), json!({"min_p": 0.25})), writes(GREETING)) {
            assert_eq!(answer.status, 400);
            answer.assert_fails(400, "min_p");
        }
    }
    let refusal = Reply::json(200, &json!({"error": {"code": 429, "message": "Provider busy"}}));
    Rig::new(Mode::Chat, Server::OpenRouter, &[])
        .ask(&question(), always(refusal))
        .assert_fails(429, "Provider busy");
}

#[test]
fn a_schema_that_the_server_cannot_enforce_does_not_end_the_recovery() {
    let bad = once(reply("PLAN</think>«‹functions.glob:0¦{›»"));
    let script = move |request: &Request| match request.schema() {
        Some(_) => Reply::error(400, "The schema has features that the grammar engine lacks."),
        None => bad(request),
    };
    for rig in Rig::each_server(Mode::Tokens) {
        assert_eq!(rig.ask(&task(), script.clone()).turn(), [PLAN, "", GLOB, "tool_calls"]);
    }
}

#[test]
fn a_continuation_keeps_the_characters_whose_ids_llama_cpp_lost() {
    let rig = Rig::new(Mode::Tokens, Server::LlamaCpp, &[]);
    let answer = rig.stream(&task(), once(reply("🦀 in 北京</think>")));
    assert_eq!(answer.turn(), ["🦀 in 北京", "", GLOB, "tool_calls"]);
    assert_eq!(prefill(&answer.sent[1]), "🦀 in 北京</think>");
}

/// It takes Kimi's `[EOT]` for one by its spelling, and a model often picks that once a schema is satisfied.
#[test]
fn an_end_token_that_only_llama_cpp_knows_is_no_text() {
    const END: &str = "<|reserved_token_300|>";
    let rig = Rig::new(Mode::Tokens, Server::LlamaCpp, &[]);
    let bad = once(reply("PLAN</think>«‹functions.glob:0¦{›»"));
    for answer in rig.both_ways(&task(), move |request: &Request| bad(request).ended_by(END)) {
        assert_eq!(answer.turn(), [PLAN, "", GLOB, "tool_calls"]);
        assert!(answer.sent.iter().all(|sent| !sent.prompt.contains(END)));
    }
    for answer in rig.both_ways(&question(), always(reply(GREETING).ended_by(END))) {
        assert_eq!(answer.turn(), ["Easy.", "Hi.", "", "stop"]);
    }
}

#[test]
fn vllm_without_parser_flags_is_asked_for_raw_text() {
    let rig = Rig::new(Mode::Chat, Server::VllmWithoutParsers, &[]);
    for choice in
        [json!("auto"), json!("required"), json!({"type": "function", "function": {"name": "glob"}})]
    {
        for answer in rig.both_ways(&with(&task(), json!({"tool_choice": choice})), writes(CALL)) {
            assert_eq!(answer.turn(), [PLAN, "", GLOB, "tool_calls"]);
            let sent = &answer.sent.last().unwrap().body;
            assert_eq!([&sent["tool_choice"], &sent["tools"][0]], [&json!("none"), &task()["tools"][0]]);
        }
    }
}

#[test]
fn moonshot_gets_only_what_it_accepts() {
    let rig = Rig::new(Mode::Chat, Server::Moonshot, &[]);
    for choice in [json!("required"), json!({"type": "function", "function": {"name": "glob"}})] {
        let fields = json!({"temperature": 0.2, "top_p": 1, "presence_penalty": 1, "max_tokens": 300, "tool_choice": choice});
        let answer = rig.ask(&with(&task(), fields), writes(CALL));
        let sent = &answer.sent[0].body;
        assert_eq!(answer.finish, "tool_calls");
        assert!(
            ["temperature", "top_p", "presence_penalty", "max_tokens"]
                .iter()
                .all(|key| sent.get(key).is_none())
        );
        assert_eq!([&sent["max_completion_tokens"], &sent["tool_choice"]], [&json!(300), &json!("auto")]);
    }
}

#[test]
fn llama_cpp_gets_a_named_tool_as_the_only_one() {
    let body = with(&task(), json!({"tool_choice": {"type": "function", "function": {"name": "glob"}}}));
    let sent = &Rig::new(Mode::Chat, Server::LlamaCpp, &[]).ask(&body, writes(CALL)).sent[0].body;
    assert_eq!([&sent["tool_choice"], &sent["tools"]], [&json!("required"), &json!([task()["tools"][0]])]);
}

#[test]
fn unknown_fields_pass_through_chat_mode_both_ways() {
    let rig = Rig::new(Mode::Chat, Server::OpenRouter, &[]);
    let mut body = with(&task(), json!({"provider": {"order": ["a"]}, "novelty": 1}));
    body["tools"][0]["function"]["strict"] = true.into();
    body["messages"][0]["cache_control"] = json!({"type": "ephemeral"});
    for answer in rig.both_ways(&body, writes(GREETING)) {
        for key in ["provider", "novelty", "tools", "messages"] {
            assert_eq!(answer.sent[0].body[key], body[key]);
        }
        assert!(answer.body.contains(r#""provider":"Scripted""#) && answer.usage["cost"].is_f64());
    }
}

#[test]
fn what_clients_send_by_habit_stays_in_token_mode() {
    let habit = json!({
        "n": 1, "user": "u", "store": false, "logprobs": false, "stop": null, "tools": null, "temperature": null,
        "logit_bias": {}, "response_format": {"type": "text"}, "metadata": {"a": "b"}, "prompt_cache_key": "k",
    });
    let rig = Rig::new(Mode::Tokens, Server::Sglang, &[]);
    for (key, value) in habit.as_object().unwrap() {
        assert!(
            !rig.ask(&with(&question(), json!({key: value})), writes(GREETING)).sent[0].is_chat(),
            "{key}"
        );
    }
}

#[test]
fn a_refusal_is_an_answer() {
    let choice = json!({"message": {"content": null, "refusal": "No."}, "finish_reason": "stop"});
    let refusal = Reply::json(200, &json!({"choices": [choice]}));
    let answer = Rig::new(Mode::Chat, Server::OpenAi, &[]).ask(&question(), always(refusal));
    assert!(answer.body.contains(r#""refusal":"No.""#) && answer.sent.len() == 1);
}

#[test]
fn one_refusal_of_a_forced_call_does_not_decide_the_next() {
    let rig = Rig::new(Mode::Chat, Server::OpenAi, &[]);
    let script = |request: &Request| match request.body["tool_choice"].is_object() {
        true => Reply::error(400, "a named tool_choice is incompatible with thinking"),
        false => reply(CALL),
    };
    for (choice, last) in [(json!({"function": {"name": "glob"}}), "auto"), (json!("required"), "required")] {
        let answer = rig.ask(&with(&task(), json!({"tool_choice": choice})), script);
        assert_eq!(answer.outcome(), ["", GLOB, "tool_calls"]);
        assert_eq!(answer.sent.last().unwrap().body["tool_choice"], last);
    }
}
