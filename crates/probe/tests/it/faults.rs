//! Each kind of fault gets its own finding, and no other.

use serde_json::{Value, json};
use truetoken_testkit::{Fault, Reply, Request, Server, Turn, Upstream};

use crate::rig::*;

fn has_foreign_id(request: &Request) -> bool {
    request.messages().iter().any(|message| message["tool_call_id"] == "call_1")
}

fn with_arguments(mut turn: Turn, change: impl Fn(&str) -> String) -> Option<Reply> {
    let (_, arguments) = turn.calls.first_mut()?;
    *arguments = change(arguments);
    Some(turn.delivered())
}

#[tokio::test]
async fn reasoning_that_never_reaches_the_prompt() {
    let upstream = Upstream::of(Server::Vllm).start();
    upstream.script(|request| {
        let read = request.messages().iter().flat_map(|message| [&message["content"], &message["reasoning"]]);
        Turn::for_request(request).written().prompted_with(read.map(|text| text.to_string().len() / 4).sum())
    });
    let report = probe(&upstream).await;
    assert_says(&sole(&report, "reasoning-history")["evidence"], "in `reasoning_content`");
    assert_eq!(report["targets"][0]["reasoning_field"], "reasoning");
}

#[tokio::test]
async fn reasoning_that_must_be_sent_back() {
    let upstream = faulty(Server::OpenAi, |request, _| {
        let lacks = |turn: &Value| turn["tool_calls"].is_array() && turn["reasoning_content"].is_null();
        request.messages().iter().any(lacks).then(|| Reply::error(400, "reasoning_content is missing"))
    });
    assert_eq!(sole(&probe(&upstream).await, "reasoning-history")["checks"], json!(["reasoning-absent"]));
}

#[tokio::test]
async fn a_foreign_id_loses_leaks_or_misleads_the_next_call() {
    let misled =
        |turn| Some(Turn { calls: vec![("glob".into(), r#"{"pattern":"*"}"#.into())], ..turn }.written());
    for fault in [dropped, leaked, misled] {
        let upstream =
            faulty(Server::Vllm, move |request, turn| fault(turn).filter(|_| has_foreign_id(request)));
        assert_says(&sole(&probe(&upstream).await, "tool-id")["fix"], "functions.NAME:0");
    }
}

#[tokio::test]
async fn calls_that_share_an_id() {
    let upstream = faulty(Server::OpenAi, |request, turn| {
        let call =
            |(name, arguments)| json!({"id": "call_0", "function": {"name": name, "arguments": arguments}});
        let message = json!({"tool_calls": turn.calls.iter().cloned().map(call).collect::<Value>()});
        let reply = json!({"choices": [{"message": message, "finish_reason": "tool_calls"}]});
        (!turn.calls.is_empty() && !request.is_streamed()).then(|| Reply::json(200, &reply))
    });
    assert_eq!(sole(&probe(&upstream).await, "tool-id")["checks"], json!(["parallel-calls", "agent-loop"]));
}

#[tokio::test]
async fn token_mode_shows_that_the_model_ends_its_turn() {
    let upstream = faulty(Server::Sglang, |_, turn| dropped(turn));
    let report = probe_with_files(&upstream, &[]).await;
    let finding = sole(&report, "empty-turn");
    assert_says(&finding["cause"], "The model itself ends the turn.");
    assert_says(&finding["cause"], "24 of 24 turns were empty");
    assert_eq!(finding["streaming_only"], false);
    let command = format!("truetoken serve --upstream {} --mode tokens --model kimi", upstream.url());
    assert_eq!((&finding["serve"]["covers"], &finding["serve"]["command"]), (&json!("yes"), &json!(command)));
}

#[tokio::test]
async fn token_mode_shows_that_the_parser_drops_the_call() {
    for server in [Server::Vllm, Server::Sglang, Server::LlamaCpp] {
        let upstream = faulty(server, |request, turn| dropped(turn).filter(|_| request.is_chat()));
        let report = probe_with_files(&upstream, &["call"]).await;
        let cause = &sole(&report, "empty-turn")["cause"];
        assert_says(cause, "most likely in its parser");
        assert_says(cause, "0 of 24 turns were empty");
    }
}

#[tokio::test]
async fn without_token_mode_an_empty_turn_stays_unsettled() {
    let upstream = faulty(Server::OpenRouter, |_, turn| dropped(turn));
    let report = probe(&upstream).await;
    let finding = sole(&report, "empty-turn");
    assert_says(&finding["cause"], "Either the model");
    assert_eq!(finding["serve"]["covers"], "partly");
}

#[tokio::test]
async fn a_stream_that_loses_the_tail_of_arguments_or_of_an_answer_or_a_call_after_text() {
    let faults: [fn(Turn) -> Option<Reply>; 3] = [
        |turn| with_arguments(turn, |text| text[..text.len() - 1].into()),
        |turn| Some(Turn { content: turn.content.strip_suffix("19,20,")?.into(), ..turn }.delivered()),
        |turn| dropped(Turn { content: "Let me look.".into(), ..turn }),
    ];
    for fault in faults {
        let upstream = faulty(Server::Sglang, move |request, turn| {
            fault(turn).filter(|_| {
                request.is_streamed()
                    && !request.body["tool_choice"].is_object()
                    && request.body["tool_choice"] != "required"
            })
        });
        assert_eq!(sole(&probe(&upstream).await, "delta-boundary")["streaming_only"], true);
    }
}

#[tokio::test]
async fn a_wrong_finish_reason_or_a_broken_stream() {
    type Delivery = fn(Turn) -> Reply;
    let faults: [(Delivery, &str); 4] = [
        (|turn| turn.written().labelled("stop"), "disagrees with the calls"),
        (|turn| turn.written().labelled("eos"), "no standard finish reason"),
        (|turn| turn.written().then(Fault::Close), "no standard finish reason"),
        (|turn| turn.written().then(Fault::Cut), "breaks off"),
    ];
    for (fault, symptom) in faults {
        let upstream = faulty(Server::Vllm, move |request, turn| request.is_streamed().then(|| fault(turn)));
        let report = probe(&upstream).await;
        assert_says(&sole(&report, "wire-shape")["symptom"], symptom);
    }
}

#[tokio::test]
async fn events_that_clients_misread() {
    let delta = |call: Value| json!({"choices": [{"delta": {"tool_calls": [call]}}]});
    let whole = delta(
        json!({"index": 0, "id": "a", "function": {"name": "glob", "arguments": r#"{"pattern":"*"}"#}}),
    );
    let finish = json!({"choices": [{"delta": {}, "finish_reason": "tool_calls"}]});
    let counts = json!({"prompt_tokens": 9, "completion_tokens": 9});
    let usage = json!({"choices": [], "usage": counts});
    let inner_usage = json!({"choices": [{"delta": {}, "usage": counts}]});
    let nameless = delta(json!({"index": 0, "id": "a"}));
    let streams = [
        (vec![&nameless, &whole, &finish, &usage], "[DONE]", "without its name"),
        (vec![&whole, &finish, &usage], "", "without `[DONE]`"),
        (vec![&whole, &finish], "[DONE]", "counts no tokens"),
        (vec![&whole, &finish, &inner_usage], "[DONE]", "inside the choice"),
    ];
    for (events, end, symptom) in streams {
        let body = events.iter().map(|event| format!("data: {event}\n\n")).collect::<String>()
            + &format!("data: {end}\n\n");
        let answer = body
            .replace(&whole.to_string(), r#"{"choices":[{"delta":{"content":"Hi"}}]}"#)
            .replace(r#""tool_calls"}"#, r#""stop"}"#);
        let upstream = faulty(Server::OpenAi, move |request, turn| {
            let is_spared =
                !request.is_streamed() || (turn.calls.is_empty() && symptom == "without its name");
            (!is_spared)
                .then(|| Reply::events(if turn.calls.is_empty() { answer.clone() } else { body.clone() }))
        });
        let report = json(&report(&upstream, only(&["shape", "usage"])).await);
        assert_says(&sole(&report, "wire-shape")["symptom"], symptom);
        assert_eq!(report["findings"][0]["streaming_only"], true);
    }
}

#[tokio::test]
async fn arguments_that_are_broken_encoded_twice_or_off_schema() {
    type Change = fn(&str) -> String;
    let faults: [(Change, &str); 3] = [
        (|text| text[..text.len() - 1].into(), "end before their JSON does"),
        (|text| json!(text).to_string(), "not a JSON object"),
        (|text| text.replace("12", "\"12\""), "break the tool's schema"),
    ];
    for (change, symptom) in faults {
        let upstream = faulty(Server::Sglang, move |_, turn| with_arguments(turn, change));
        assert_says(&sole(&probe(&upstream).await, "bad-arguments")["symptom"], symptom);
    }
}

#[tokio::test]
async fn a_parser_that_rejects_a_hyphen() {
    for fault in [dropped, leaked] {
        let upstream = faulty(Server::Sglang, move |_, turn| {
            turn.calls.first()?.0.contains('-').then(|| fault(turn))?
        });
        sole(&probe(&upstream).await, "grammar-variant");
    }
}

#[tokio::test]
async fn a_cut_turn_that_is_not_labelled_length() {
    let upstream = Upstream::of(Server::Vllm).start();
    upstream.script(|request| {
        let turn = Turn::for_request(request);
        if is_cut(request) && !turn.calls.is_empty() {
            turn.written().labelled("tool_calls")
        } else {
            turn.written()
        }
    });
    assert_eq!(sole(&probe(&upstream).await, "truncation")["checks"], json!(["cut-call"]));
}

#[tokio::test]
async fn endless_output_or_the_same_call_in_every_round() {
    let upstream = faulty(Server::Vllm, |request, _| {
        request.number.is_multiple_of(3).then(|| Reply::writes("!".repeat(5000)).in_chunks_of(500))
    });
    assert_says(&sole(&probe(&upstream).await, "loop")["evidence"], "!!!!!!");

    let upstream = faulty(Server::Vllm, |request, turn| {
        let calls = vec![("glob".into(), r#"{"pattern":"*"}"#.into())];
        request
            .messages()
            .iter()
            .any(|message| message["role"] == "tool")
            .then(|| Turn { calls, ..turn }.written())
    });
    assert_eq!(sole(&probe(&upstream).await, "loop")["checks"], json!(["agent-loop"]));
}

#[tokio::test]
async fn an_answer_that_lands_in_the_reasoning_with_thinking_off() {
    let upstream = faulty(Server::Vllm, |request, turn| {
        (!request.thinks()).then(|| Turn { reasoning: Some(turn.content), ..Turn::default() }.delivered())
    });
    sole(&probe(&upstream).await, "thinking-mode");
}

#[tokio::test]
async fn a_quoted_marker_that_cuts_an_answer_or_destroys_a_call() {
    let upstream = faulty(Server::Vllm, |_, turn| {
        Some(Turn { content: turn.content.split_once("</think>")?.0.into(), ..turn }.delivered())
    });
    assert_eq!(sole(&probe(&upstream).await, "quoted-marker")["checks"], json!(["quoted-marker"]));

    let upstream =
        faulty(Server::Vllm, |_, turn| turn.calls.first()?.1.contains("</think>").then(|| dropped(turn))?);
    assert_eq!(sole(&probe(&upstream).await, "quoted-marker")["checks"], json!(["quoted-in-call"]));

    let upstream = faulty(Server::Vllm, |_, turn| with_arguments(turn, |text| text.replace("</think>", "")));
    assert_eq!(sole(&probe(&upstream).await, "quoted-marker")["checks"], json!(["quoted-in-call"]));
}

#[tokio::test]
async fn a_history_that_is_refused() {
    let upstream = faulty(Server::OpenAi, |request, _| {
        let is_empty = |message: &Value| message["content"] == "" && message["tool_calls"].is_null();
        request.messages().iter().any(is_empty).then(|| Reply::error(400, "content must not be empty"))
    });
    assert_says(&sole(&probe(&upstream).await, "request-rejected")["evidence"], "content must not be empty");
}

#[tokio::test]
async fn a_tool_choice_that_is_ignored() {
    let upstream = faulty(Server::LlamaCpp, |request, _| {
        let mut as_auto = request.clone();
        as_auto.body["tool_choice"] = "auto".into();
        (request.body["tool_choice"] != "required").then(|| Turn::for_request(&as_auto).written())
    });
    let report = probe(&upstream).await;
    assert_eq!(sole(&report, "tool-choice")["checks"], json!(["call-named", "call-none"]));
    assert!(!text(&report["findings"][0]["fix"]).contains("--jinja"));
}

/// As vLLM 0.32 does with Kimi's parsers. No flag is missing.
#[tokio::test]
async fn a_forced_call_that_leaks_in_a_stream() {
    let upstream = faulty(Server::Vllm, |request, turn| {
        leaked(turn).filter(|_| request.is_streamed() && request.body["tool_choice"] != "auto")
    });
    let report = probe(&upstream).await;
    assert_says(&sole(&report, "tool-choice")["cause"], "a call that it forces");
    assert_eq!(report["findings"][0]["streaming_only"], true);
}

#[tokio::test]
async fn two_faults_at_once_are_told_apart() {
    let upstream = faulty(Server::Vllm, |request, turn| {
        if has_foreign_id(request) {
            dropped(turn)
        } else {
            with_arguments(turn, |text| text.replace("12", "\"12\""))
        }
    });
    assert_eq!(kinds(&probe(&upstream).await), ["bad-arguments", "tool-id"]);
}
