//! The four failures that people who host Kimi K2.5 meet first.

use serde_json::json;
use truetoken_testkit::{Field, Reply, Request, Server};

use super::rig::{Mode, Rig};
use super::script::*;

#[test]
fn markers_leaked_by_a_server_without_parsers_become_a_call() {
    let leak = kimi("PLAN </think> « ‹ functions.glob:0 ¦ ARGS › »");
    for (mode, server) in [
        (Mode::Chat, Server::Sglang059),
        (Mode::Chat, Server::OpenAi),
        (Mode::Chat, Server::VllmWithoutParsers),
        (Mode::Tokens, Server::VllmWithoutParsers),
    ] {
        let rig = Rig::new(mode, server, &[]);
        let leak =
            if mode == Mode::Chat { Reply::fields([Field::Content(leak.clone())]) } else { reply(&leak) };
        for chunk in [1, 3, 50, 1000] {
            for answer in rig.both_ways(&task(), always(leak.clone().in_chunks_of(chunk))) {
                assert_eq!(answer.outcome(), ["", GLOB, "tool_calls"]);
                assert_eq!(answer.reasoning.trim_end(), PLAN);
                assert_eq!(answer.sent.last().unwrap().number, 0, "the model ran twice");
            }
        }
        assert_eq!(rig.repairs("markers-leak") > 0.0, mode == Mode::Chat);
    }
}

#[test]
fn a_turn_that_is_empty_only_in_streams_gets_its_call() {
    let fault = |request: &Request| {
        if request.is_streamed() { reply("PLAN</think> ") } else { resume(request, CALL) }
    };
    for rig in Rig::all() {
        for (answer, attempts) in rig.both_ways(&task(), fault).zip([1, 2]) {
            assert_eq!(answer.turn(), [PLAN, "", GLOB, "tool_calls"]);
            assert_eq!(answer.sent.len(), attempts);
        }
        assert_eq!(rig.repairs("empty-turn"), 1.0);
    }
}

#[test]
fn an_answer_that_stays_in_reasoning_reaches_the_content() {
    let stuck = "There is one file.";
    for rig in Rig::all() {
        let heals = move |request: &Request| match request.number {
            0 => reply(stuck),
            _ => resume(request, "Again.</think>Just a.rs."),
        };
        for answer in rig.both_ways(&task_after_result(), heals) {
            assert_eq!(answer.outcome(), ["Just a.rs.", "", "stop"]);
        }
        let never_heals = move |request: &Request| resume(request, stuck);
        for answer in rig.both_ways(&task_after_result(), never_heals) {
            assert_eq!(answer.turn(), [stuck, stuck, "", "stop"]);
        }
    }
}

#[test]
fn reasoning_reaches_the_client_once_whatever_the_server_calls_it() {
    for rig in Rig::all() {
        for answer in rig.both_ways(&question(), writes(GREETING)) {
            assert_eq!(answer.turn(), ["Easy.", "Hi.", "", "stop"]);
        }
    }
}

#[test]
fn reasoning_reaches_the_model_whatever_the_client_calls_it() {
    for rig in Rig::all() {
        for fields in [
            json!({"reasoning_content": "Earlier."}),
            json!({"reasoning": "Earlier."}),
            json!({"reasoning": "Earlier.", "reasoning_content": null}),
            json!({"reasoning": "Earlier.", "reasoning_content": ""}),
            json!({"reasoning": "Earlier.", "reasoning_content": "Earlier."}),
            json!({"reasoning_details": [{"type": "reasoning.text", "text": "Earlier."}]}),
        ] {
            let sent = &rig.ask(&task_after(round("call_1", fields)), writes(GREETING)).sent[0];
            match sent.is_chat() {
                true => assert_eq!(sent.history_reasoning(), [Some("Earlier.")]),
                false => assert!(sent.prompt.contains("<think>Earlier.</think>"), "{}", sent.prompt),
            }
        }
    }
}
