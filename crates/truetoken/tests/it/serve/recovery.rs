//! Each row of the recovery table, in both modes, and the rules that bound it.

use std::collections::HashSet;

use serde_json::{Value, json};
use truetoken_testkit::{Fault, Field, Reply, Request, Server, eventually};

use super::rig::{Mode, Rig};
use super::script::*;

const EMPTY: &str = "PLAN</think> ";
const UNCLOSED_JSON: &str = r#"PLAN</think>«‹functions.glob:0¦{"pattern": "*"›»"#;
const BREAKS_SCHEMA: &str = r#"PLAN</think>«‹functions.glob:0¦{"pattern": 7}›»"#;
const UNDECLARED_TOOL: &str = "PLAN</think>«‹functions.globe:0¦ARGS›»";
const NO_TOOL: &str = "PLAN</think>«‹functions.:0¦ARGS›»";

/// A model that writes the same turn whenever it is asked, from wherever it is resumed.
fn insists(shorthand: &'static str) -> impl Script {
    move |request: &Request| resume(request, shorthand)
}

#[test]
fn one_bad_attempt_never_shows() {
    for rig in Rig::all() {
        for bad in [
            EMPTY,
            "PLAN</think>",
            "PLAN</think>\n\n",
            "PLAN",
            "",
            UNCLOSED_JSON,
            BREAKS_SCHEMA,
            r#"PLAN</think>«‹functions.glob:0¦{}›»"#,
            r#"PLAN</think>«‹functions.glob:0¦["*"]›»"#,
            r#"PLAN</think>«‹functions.glob:0¦{"pattern": "#,
            "PLAN</think>«‹functions.gl",
            "PLAN</think>«‹call_1¦ARGS›»",
        ] {
            println!("{bad}");
            for answer in rig.both_ways(&task(), once(reply(bad).in_chunks_of(4))) {
                assert_eq!(answer.turn(), [PLAN, "", GLOB, "tool_calls"]);
                assert!(answer.sent[1..].iter().all(|retry| !retry.is_streamed()));
            }
        }
    }
}

#[test]
fn token_mode_continues_an_empty_turn_from_the_same_ids_with_stopping_barred() {
    let stops_if_it_may = |request: &Request| {
        if request.bars_stopping() { resume(request, CALL) } else { resume(request, EMPTY) }
    };
    for rig in Rig::each_server(Mode::Tokens) {
        for answer in rig.both_ways(&task(), stops_if_it_may) {
            assert_eq!(answer.turn(), [PLAN, "", GLOB, "tool_calls"]);
            let [first, second] = &answer.sent[..] else { panic!("{} requests", answer.sent.len()) };
            let so_far = [first.prompt_ids.clone(), rig.upstream.encode(&kimi("PLAN</think>"))].concat();
            assert!(second.prompt_ids.starts_with(&so_far));
            assert_eq!(prefill(second).trim_end(), kimi("PLAN</think>"));
        }
    }
}

#[test]
fn token_mode_goes_on_from_before_an_empty_section() {
    let answer = Rig::new(Mode::Tokens, Server::Vllm, &[]).ask(&task(), once(reply("PLAN</think>«»")));
    assert_eq!(answer.turn(), [PLAN, "", GLOB, "tool_calls"]);
    assert_eq!(prefill(&answer.sent[1]), kimi("PLAN</think>"));
}

#[test]
fn token_mode_closes_reasoning_and_continues() {
    for rig in Rig::each_server(Mode::Tokens) {
        for answer in rig.both_ways(&question(), in_order(&["Hmm.", "Hi."])) {
            assert_eq!(answer.turn(), ["Hmm.", "Hi.", "", "stop"]);
            assert_eq!(prefill(&answer.sent[1]), "Hmm.</think>");
        }
    }
}

#[test]
fn token_mode_samples_only_the_bad_call_again_under_its_schema() {
    let before = "PLAN</think>One moment.«‹functions.clock.now:0¦{}›‹functions.glob:1¦";
    for rig in Rig::each_server(Mode::Tokens) {
        for bad in [r#"{"pattern": "*"›»"#, r#"{"pattern": 7}›»"#, r#"{"patt"#] {
            for answer in rig.both_ways(&task(), in_order(&[&format!("{before}{bad}"), "ARGS", "»"])) {
                assert_eq!(
                    answer.turn(),
                    [PLAN, "One moment.", &format!("clock.now{{}}{GLOB}"), "tool_calls"]
                );
                let [_, arguments, rest] = &answer.sent[..] else { panic!("{} requests", answer.sent.len()) };
                assert_eq!(prefill(arguments), kimi(before));
                assert_eq!(arguments.schema().unwrap()["required"], json!(["pattern"]));
                assert_eq!((prefill(rest), rest.schema()), (&*kimi(&format!("{before}ARGS›")), None));
            }
        }
    }
}

#[test]
fn chat_mode_requires_a_call_last_and_only_on_evidence() {
    let no_calls = with(&task(), json!({"tool_choice": "none"}));
    for (server, body, turn, is_forced) in [
        (Server::Sglang, task(), EMPTY, true),
        (Server::Vllm, task(), "PLAN</think>", true),
        (Server::Sglang, task_after_result(), EMPTY, true),
        (Server::Sglang, task_after_result(), "PLAN", false),
        (Server::Sglang, task(), "No tool is needed.</think> ", false),
        (Server::Sglang, no_calls, EMPTY, false),
        (Server::Moonshot, task(), EMPTY, false),
    ] {
        let script = move |request: &Request| {
            reply(if request.body["tool_choice"] == "required" { CALL } else { turn })
        };
        for answer in Rig::new(Mode::Chat, server, &[]).both_ways(&body, script) {
            let forced: Vec<_> =
                answer.sent.iter().map(|sent| sent.body["tool_choice"] == "required").collect();
            assert_eq!(forced, [false, false, is_forced]);
            assert_eq!(answer.finish, if is_forced { "tool_calls" } else { "stop" });
        }
    }
}

#[test]
fn when_attempts_run_out() {
    for rig in Rig::each_mode(&[]) {
        for (turn, expected) in [
            ("Nothing.</think> ", ["Nothing.", "", "stop"]),
            ("Nothing.", ["Nothing.", "", "stop"]),
            (BREAKS_SCHEMA, ["", r#"glob{"pattern": 7}"#, "tool_calls"]),
        ] {
            for answer in rig.both_ways(&task(), insists(turn)) {
                assert_eq!(answer.outcome(), expected);
                assert!(answer.sent.len() >= 3);
            }
        }
        for (turn, cause) in [("", "nothing"), (UNCLOSED_JSON, "JSON"), (NO_TOOL, "tool")] {
            rig.both_ways(&task(), insists(turn)).for_each(|answer| answer.assert_fails(502, cause));
        }
    }
}

#[test]
fn attempts_counts_all_tries_and_each_has_its_own_seed() {
    for attempts in [1, 2, 5] {
        for rig in Rig::each_mode(&["--attempts", &attempts.to_string()]) {
            for answer in rig.both_ways(&with(&question(), json!({"seed": 11})), insists(EMPTY)) {
                assert_eq!(answer.sent.len(), attempts);
                assert_eq!(answer.sent[0].seed(), Some(11));
                assert_eq!(
                    answer.sent.iter().filter_map(Request::seed).collect::<HashSet<_>>().len(),
                    attempts
                );
            }
        }
    }
}

#[test]
fn usage_is_the_delivered_turns_and_retries_are_counted_apart() {
    for rig in Rig::each_mode(&[]) {
        let count = |shorthand| rig.upstream.encode(&kimi(shorthand)).len() + 1;
        let body = with(&task(), json!({"max_tokens": 500}));
        let healthy = rig.ask(&body, writes(CALL)).usage;
        for answer in rig.both_ways(&body, once(reply("PLAN</think>"))) {
            assert_eq!(answer.usage, healthy);
            assert_eq!(answer.usage["completion_tokens"], count(CALL));
            assert!(answer.sent[1].limit().unwrap() <= 500 - count("PLAN</think>"));
        }
        let retried = |kind| rig.metric("truetoken_retry_tokens_total", &[("kind", kind)]);
        assert!(retried("prompt") >= 2.0 * healthy["prompt_tokens"].as_f64().unwrap());
        assert!(retried("completion") >= 2.0);
        eventually("the cost is logged", || rig.gateway.log().contains("retry_prompt_tokens"));

        let limit = count(EMPTY) + 5;
        for answer in rig.both_ways(&with(&task(), json!({"max_tokens": limit})), once(reply(EMPTY))) {
            assert_eq!((&*answer.finish, answer.sent[1].limit()), ("length", Some(5)));
        }
    }
}

#[test]
fn money_is_summed_over_attempts() {
    let rig = Rig::new(Mode::Chat, Server::OpenRouter, &[]);
    let cost = |script| rig.ask(&task(), in_order(script)).usage["cost"].as_f64().unwrap();
    assert!(cost(&[EMPTY, EMPTY, CALL]) > 2.0 * cost(&[CALL]) - 1e-4 && cost(&[EMPTY, CALL]) > cost(&[CALL]));
}

#[test]
fn a_call_to_an_undeclared_tool_is_delivered_unchanged_and_counted() {
    for rig in Rig::all() {
        for answer in rig.both_ways(&task(), writes(UNDECLARED_TOOL)) {
            assert_eq!(answer.outcome(), ["", r#"globe{"pattern": "*"}"#, "tool_calls"]);
            assert_eq!(answer.sent.len(), 1);
        }
        assert_eq!(rig.metric("truetoken_defects_total", &[("kind", "tool-choice")]), 2.0);
    }
}

#[test]
fn words_that_were_sent_are_never_joined_to_another_attempts_call() {
    let rig = Rig::new(Mode::Chat, Server::Vllm, &[]);
    let bad = "First.</think>Looking.«‹functions.glob:0¦{›»";
    let other_words = "Second.</think>Deleting.«‹functions.glob:0¦ARGS›»";
    let no_words = "Second.</think>«‹functions.glob:0¦ARGS›»";
    let same_words = "Second.</think>Looking.«‹functions.glob:0¦ARGS›»";
    assert_eq!(
        rig.ask(&task(), in_order(&[bad, other_words])).turn(),
        ["Second.", "Deleting.", GLOB, "tool_calls"]
    );
    assert_eq!(rig.ask(&task(), in_order(&[bad, GREETING])).turn(), ["Easy.", "Hi.", "", "stop"]);
    for retry in [other_words, no_words, GREETING, BREAKS_SCHEMA] {
        let answer = rig.stream(&task(), in_order(&[bad, retry]));
        assert_eq!(answer.turn(), ["First.", "Looking.", "", "error"]);
        answer.assert_fails(502, "bad-arguments");
    }
    assert_eq!(
        rig.stream(&task(), in_order(&[bad, same_words])).turn(),
        ["First.", "Looking.", GLOB, "tool_calls"]
    );
    assert_eq!(rig.stream(&task(), in_order(&["First.", GREETING])).turn(), ["First.", "Hi.", "", "stop"]);
}

#[test]
fn a_cut_turn_finishes_with_length_and_no_calls_and_is_not_retried() {
    let turn = "PLAN</think>Two.«‹functions.clock.now:0¦{}›‹functions.glob:1¦ARGS›»";
    for rig in Rig::all() {
        for (end, content) in [("glob.", ""), ("</think>", ""), ("{}›", "Two."), ("glob:1¦", "Two.")] {
            let whole = kimi(turn);
            let kept = &whole[..whole.find(&kimi(end)).unwrap() + kimi(end).len()];
            let body = with(&task(), json!({"max_tokens": rig.upstream.encode(kept).len()}));
            for answer in rig.both_ways(&body, writes(turn)) {
                assert_eq!(answer.turn(), [PLAN, content, "", "length"]);
                assert_eq!(answer.sent.len(), 1);
            }
        }
    }
}

#[test]
fn usage_at_the_limit_means_length_whatever_the_label() {
    let rig = Rig::new(Mode::Chat, Server::Vllm, &[]);
    let body = with(&task(), json!({"max_completion_tokens": 40}));
    let cut = Reply::fields([Field::Reasoning(PLAN.into()), parsed_call("clock.now", "{}")]);
    for (count, expected) in [(40, ["", "", "length"]), (39, ["", "clock.now{}", "tool_calls"])] {
        for answer in rig.both_ways(&body, always(cut.clone().counted_as(count))) {
            assert_eq!(answer.outcome(), expected);
        }
    }
}

#[test]
fn flush_reasoning_says_when_reasoning_becomes_content() {
    let cut = with(&question(), json!({"max_tokens": 3}));
    for (when, on_stop, on_length) in
        [("stop", "abcd", ""), ("stop,length", "abcd", "abc"), ("never", "", "")]
    {
        for rig in Rig::each_mode(&["--flush-reasoning", when]) {
            let cases: [(&Value, _); 2] =
                [(&question(), ["abcd", on_stop, "", "stop"]), (&cut, ["abc", on_length, "", "length"])];
            for (body, expected) in cases {
                rig.both_ways(body, insists("abcd")).for_each(|answer| assert_eq!(answer.turn(), expected));
            }
        }
    }
}

#[test]
fn a_loop_in_reasoning_is_recovered_and_a_retry_can_be_cut_short() {
    for rig in Rig::each_mode(&[]) {
        for runaway in ["!".repeat(6_000), "北".repeat(2_000), "I should check again. ".repeat(1_000)] {
            let runaway = reply(&runaway).in_chunks_of(1_000);
            assert_eq!(rig.ask(&task(), once(runaway.clone())).turn(), [PLAN, "", GLOB, "tool_calls"]);
            rig.ask(&task(), always(runaway.clone())).assert_fails(502, "repe");

            // The upstream never finishes, so only an abort can end these.
            let endless = runaway.then(Fault::Stall);
            let answer = rig.stream(&task(), once(endless.clone()));
            assert_eq!(answer.outcome(), ["", GLOB, "tool_calls"]);
            assert!(answer.reasoning.ends_with(PLAN) && answer.sent[1].limit().unwrap() < 50_000);
            rig.stream(&task(), always(endless)).assert_fails(502, "repe");
            eventually("the upstream is dropped each time", || rig.upstream.hang_ups() == 3);
        }
        assert!(rig.repairs("loop") >= 2.0);
    }
}

#[test]
fn token_mode_goes_back_to_before_a_loop() {
    let rig = Rig::new(Mode::Tokens, Server::Sglang, &[]);
    let looping = format!("So far so good. {}", "!".repeat(6_000));
    for answer in rig.both_ways(&task(), once(reply(&looping).in_chunks_of(1_000))) {
        assert_eq!(prefill(&answer.sent[1]).trim_end(), "So far so good.");
        assert_eq!(answer.outcome(), ["", GLOB, "tool_calls"]);
    }
}

#[test]
fn a_file_that_repeats_itself_is_written_whole() {
    for rig in Rig::each_mode(&[]) {
        for file in ["A".repeat(30_000), "0,0,same\\n".repeat(3_000)] {
            let arguments = format!(r#"{{"pattern": "{file}"}}"#);
            for closing in ["</think>", ""] {
                let turn =
                    reply(&format!("PLAN{closing}«‹functions.glob:0¦{arguments}›»")).in_chunks_of(5_000);
                let body = with(&task(), json!({"max_tokens": 100_000}));
                for answer in rig.both_ways(&body, always(turn)) {
                    assert!(answer.outcome() == ["", &format!("glob{arguments}"), "tool_calls"]);
                    assert_eq!(answer.sent.len(), 1);
                }
            }
        }
    }
}

#[test]
fn a_retry_that_outgrows_its_own_limit_still_ends_whole() {
    let words: String = (0..2_000).map(|number| format!("{number},")).collect();
    let turn = format!("PLAN</think>{words}");
    for rig in Rig::each_mode(&[]) {
        let whole = kimi(&turn);
        let script = move |request: &Request| match request.number {
            0 => reply("PLAN</think>"),
            _ if request.is_chat() => Reply::writes(&whole).in_chunks_of(1_000),
            _ => Reply::writes(&whole[prefill(request).len()..]),
        };
        let answer = rig.ask(&question(), script);
        assert!(answer.outcome() == [&words, "", "stop"]);
        assert!(answer.sent.len() > 2 && answer.sent[1].limit().unwrap() < 5_000);
    }
}

#[test]
fn honest_repetition_is_left_alone() {
    let table: String = (0..1_500).map(|row| format!("| {row} | same |\n")).collect();
    for rig in Rig::each_mode(&[]) {
        for text in ["=".repeat(2_000), "0, ".repeat(2_000) + "end", table.clone() + "end"] {
            for answer in
                rig.both_ways(&question(), always(reply(&format!("Ok.</think>{text}")).in_chunks_of(4_000)))
            {
                assert!(answer.outcome() == [&text, "", "stop"]);
            }
        }
        // Polling is legitimate.
        assert_eq!(rig.ask(&task_after_result(), writes(CALL)).outcome(), ["", GLOB, "tool_calls"]);
    }
}
