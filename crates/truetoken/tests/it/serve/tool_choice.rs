//! `tool_choice` and `parallel_tool_calls` hold, whatever the model and the server make of them.

use serde_json::{Value, json};
use truetoken_testkit::{Field, Reply, Request, Server};

use super::rig::{Mode, Rig};
use super::script::*;

const TWO_CALLS: &str = "PLAN</think>«‹functions.glob:0¦ARGS›‹functions.clock.now:1¦{}›»";

fn choosing(choice: Value) -> Value {
    with(&task(), json!({"tool_choice": choice}))
}

fn named() -> Value {
    choosing(json!({"type": "function", "function": {"name": "glob"}}))
}

#[test]
fn auto_leaves_a_text_answer_alone() {
    for rig in Rig::all() {
        for answer in rig.both_ways(&choosing(json!("auto")), writes("PLAN</think>I will now run glob.")) {
            assert_eq!(answer.outcome(), ["I will now run glob.", "", "stop"]);
            assert_eq!(answer.sent.len(), 1);
        }
    }
}

#[test]
fn call_markup_is_text_where_no_tool_is_declared() {
    let markup = "Looking.«‹functions.glob:0¦ARGS›»";
    for rig in Rig::all() {
        for answer in rig.both_ways(&question(), writes(&format!("PLAN</think>{markup}"))) {
            assert_eq!(answer.turn(), [PLAN, &kimi(markup), "", "stop"]);
        }
    }
}

#[test]
fn only_a_call_under_none_becomes_an_answer_or_an_error() {
    let body = choosing(json!("none"));
    for rig in Rig::all() {
        let answers = |request: &Request| reply(if request.number == 0 { CALL } else { GREETING });
        for answer in rig.both_ways(&body, answers) {
            assert_eq!(answer.outcome(), ["Hi.", "", "stop"]);
            let shows_tool = |sent: &Request| sent.prompt.contains("glob") || sent.body["tools"].is_array();
            assert_eq!(answer.sent.iter().map(shows_tool).collect::<Vec<_>>(), [true, false]);
        }
        for answer in rig.both_ways(&body, |request: &Request| resume(request, CALL)) {
            assert_eq!(answer.outcome(), ["", "", "error"]);
        }
    }
}

#[test]
fn calls_are_withheld_under_none() {
    for rig in Rig::all() {
        for answer in
            rig.both_ways(&choosing(json!("none")), writes("PLAN</think>Looking.«‹functions.glob:0¦ARGS›»"))
        {
            assert_eq!(answer.turn(), [PLAN, "Looking.", "", "stop"]);
            assert_eq!(answer.sent.len(), 1);
        }
        assert_eq!(rig.repairs("tool-choice"), 2.0);
    }
    let parsed = Reply::fields([Field::Content("Looking.".into()), parsed_call("glob", ARGUMENTS)]);
    for answer in
        Rig::new(Mode::Chat, Server::OpenAi, &[]).both_ways(&choosing(json!("none")), always(parsed))
    {
        assert_eq!(answer.outcome(), ["Looking.", "", "stop"]);
    }
}

#[test]
fn surplus_calls_are_withheld_unless_parallel() {
    for rig in Rig::all() {
        for (is_parallel, calls) in [(true, format!("{GLOB}clock.now{{}}")), (false, GLOB.into())] {
            for answer in
                rig.both_ways(&with(&task(), json!({"parallel_tool_calls": is_parallel})), writes(TWO_CALLS))
            {
                assert_eq!(answer.outcome(), ["", &calls, "tool_calls"]);
                assert_eq!(answer.sent.len(), 1);
            }
        }
        assert_eq!(rig.repairs("tool-choice"), 2.0);
    }
}

#[test]
fn a_required_call_is_obtained() {
    for rig in Rig::all() {
        for body in [choosing(json!("required")), named()] {
            for first in ["PLAN</think>I would rather not.", "PLAN</think>", CALL] {
                for answer in rig.both_ways(&body, once(reply(first))) {
                    assert_eq!(answer.outcome()[1..], [GLOB, "tool_calls"]);
                }
            }
        }
    }
}

#[test]
fn token_mode_opens_the_required_call() {
    let rig = Rig::new(Mode::Tokens, Server::Vllm, &[]);
    for (body, opening) in [(choosing(json!("required")), "«‹"), (named(), "«‹functions.glob:0¦")] {
        let answer = rig.ask(&body, once(reply("PLAN</think>No.")));
        let prefill = prefill(&answer.sent[1]);
        assert!(prefill.starts_with(&kimi("PLAN</think>")) && prefill.contains(&kimi(opening)), "{prefill}");
    }
}

#[test]
fn only_the_named_tool_is_called() {
    for rig in Rig::all() {
        for first in ["PLAN</think>«‹functions.clock.now:0¦{}›»", TWO_CALLS] {
            for answer in rig.both_ways(&named(), once(reply(first))) {
                assert_eq!(answer.outcome(), ["", GLOB, "tool_calls"]);
            }
        }
    }
}

#[test]
fn a_required_call_that_never_comes_is_an_error() {
    for rig in Rig::each_mode(&[]) {
        for body in [choosing(json!("required")), named()] {
            for answer in rig.both_ways(&body, |request: &Request| resume(request, "Hmm.</think>No.")) {
                answer.assert_fails(502, "call");
            }
        }
    }
}

#[test]
fn strict_and_forced_arguments_are_sampled_under_their_schema_from_the_start() {
    let mut strict = task();
    strict["tools"][0]["function"]["strict"] = true.into();
    for server in Server::WITH_TOKENS {
        let rig = Rig::new(Mode::Tokens, server, &["--attempts", "1"]);
        let script = |request: &Request| resume(request, CALL);
        for body in [&strict, &named(), &choosing(json!("required"))] {
            for answer in rig.both_ways(body, script) {
                assert_eq!(answer.turn(), [PLAN, "", GLOB, "tool_calls"]);
                let schemas: Vec<_> = answer.sent.iter().map(Request::schema).collect();
                assert_eq!(schemas, [None, Some(task()["tools"][0]["function"]["parameters"].clone()), None]);
                assert_eq!(answer.usage["prompt_tokens"], answer.sent[0].prompt_ids.len());
            }
        }
    }
}

#[test]
fn a_call_can_be_forced_inside_a_code_fence_that_was_left_open() {
    let answer =
        Rig::new(Mode::Tokens, Server::Vllm, &[]).ask(&named(), once(reply("PLAN</think>```sh\nls")));
    assert_eq!(answer.outcome(), ["```sh\nls", GLOB, "tool_calls"]);
}

#[test]
fn with_thinking_off_a_forced_call_is_opened_at_once() {
    let body = with(&named(), json!({"thinking": {"type": "disabled"}}));
    let answer =
        Rig::new(Mode::Tokens, Server::Vllm, &[]).ask(&body, |request: &Request| resume(request, CALL));
    assert_eq!(answer.turn(), ["", "", GLOB, "tool_calls"]);
    assert_eq!(prefill(&answer.sent[0]), kimi("</think>«‹functions.glob:0¦"));
}
