//! Turns that are sound but oddly written or oddly delivered: all are read rightly, with no retry.

use serde_json::json;
use truetoken_testkit::{Field, Reply, Request, Server};

use super::rig::{Mode, Rig};
use super::script::*;

/// What the model writes, and the reasoning, content and calls that it means.
const READINGS: &[(&str, &str, &str, &str)] = &[
    (CALL, PLAN, "", GLOB),
    ("PLAN</think>Looking.«‹functions.glob:0¦ARGS›»", PLAN, "Looking.", GLOB),
    ("想一想 🦀</think>北京 🦀🦀 é", "想一想 🦀", "北京 🦀🦀 é", ""),
    // A call ends reasoning.
    ("PLAN«‹functions.glob:0¦ARGS›»", PLAN, "", GLOB),
    ("PLAN«‹functions.glob:0¦ARGS›»</think>", PLAN, "", GLOB),
    // Variants of the grammar.
    ("PLAN</think>‹functions.glob:0¦ARGS›", PLAN, "", GLOB),
    ("PLAN</think>«‹functions.glob:0¦ARGS›", PLAN, "", GLOB),
    ("PLAN</think>«\n‹\nfunctions.glob:0\n¦\nARGS\n›\n»", PLAN, "", GLOB),
    (
        "PLAN</think><|tool_call_section_begin|>‹functions.glob:0¦ARGS›<|tool_call_section_end|>",
        PLAN,
        "",
        GLOB,
    ),
    ("PLAN</think>«‹functions.clock.now:0¦›»", PLAN, "", "clock.now{}"),
    // Damaged headers that fit one tool.
    ("PLAN</think>«‹glob:0¦ARGS›»", PLAN, "", GLOB),
    ("PLAN</think>«‹functions_glob_3¦ARGS›»", PLAN, "", GLOB),
    // The model's bytes are kept.
    (
        r#"PLAN</think>«‹functions.glob:0¦{ "z":1.50, "pattern" : "\u00e9"}›»"#,
        PLAN,
        "",
        r#"glob{ "z":1.50, "pattern" : "\u00e9"}"#,
    ),
    // Quoted markers.
    ("PLAN</think>It ends with </think>, you see.", PLAN, "It ends with </think>, you see.", ""),
    ("PLAN</think>Calls follow « in Kimi.", PLAN, "Calls follow « in Kimi.", ""),
    (
        r#"PLAN</think>«‹functions.glob:0¦{"pattern": "› </think>"}›»"#,
        PLAN,
        "",
        r#"glob{"pattern": "› </think>"}"#,
    ),
    ("PLAN</think>a <| b </ c <", PLAN, "a <| b </ c <", ""),
];

fn assert_reads(rig: &Rig, chunks: &[usize], deliver: impl Fn(String) -> Reply) {
    for &(written, reasoning, content, calls) in READINGS {
        println!("{written}");
        let finish = if calls.is_empty() { "stop" } else { "tool_calls" };
        for &chunk in chunks {
            for answer in rig.both_ways(&task(), always(deliver(kimi(written)).in_chunks_of(chunk))) {
                assert_eq!(answer.turn(), [reasoning, &kimi(content), &kimi(calls), finish]);
                assert_eq!(answer.sent.len(), 1);
            }
        }
    }
}

#[test]
fn ids_read_the_same_in_any_chunking() {
    Rig::each_server(Mode::Tokens).for_each(|rig| assert_reads(&rig, &[1, 4, 1000], Reply::writes));
}

#[test]
fn unparsed_text_reads_the_same_in_any_chunking() {
    let rig = Rig::new(Mode::Chat, Server::OpenAi, &[]);
    assert_reads(&rig, &[1, 7, 1000], |text| Reply::fields([Field::Content(text)]));
}

#[test]
fn text_with_only_its_reasoning_parsed_reads_the_same_in_any_chunking() {
    assert_reads(&Rig::new(Mode::Chat, Server::Vllm, &[]), &[1, 7, 1000], |text| {
        let (reasoning, content) = text.split_once("</think>").unwrap_or((&text, ""));
        Reply::fields([Field::Reasoning(reasoning.into()), Field::Content(content.into())])
    });
}

#[test]
fn a_servers_parsed_calls_are_delivered_once_under_the_right_label() {
    let rig = Rig::new(Mode::Chat, Server::Sglang, &[]);
    let (plan, glob) = (Field::Reasoning(PLAN.into()), parsed_call("glob", ARGUMENTS));
    let also_leaked = Field::Content(kimi("«‹functions.glob:0¦ARGS›»"));
    for (reply, calls) in [
        (Reply::fields([plan.clone(), also_leaked, glob.clone()]), GLOB),
        (Reply::fields([plan.clone(), glob.clone()]).labelled("stop"), GLOB),
        (Reply::fields([plan.clone(), glob.clone(), glob]), &GLOB.repeat(2)),
        (Reply::fields([plan, parsed_call("clock.now", "")]), "clock.now{}"),
    ] {
        for answer in rig.both_ways(&task(), always(reply)) {
            assert_eq!(answer.turn(), [PLAN, "", calls, "tool_calls"]);
        }
    }
    for answer in rig.both_ways(&task(), always(reply(GREETING).labelled("tool_calls"))) {
        assert_ne!(answer.finish, "tool_calls");
    }
}

#[test]
fn doubly_encoded_arguments_are_decoded_once() {
    for rig in Rig::each_mode(&[]) {
        for arguments in [json!({"terms": r#"["a"]"#}), json!(r#"{"terms": ["a"]}"#)] {
            for answer in
                rig.both_ways(&task(), writes(&format!("PLAN</think>«‹functions.web-search:0¦{arguments}›»")))
            {
                assert_eq!(answer.turn()[2].replace(' ', ""), r#"web-search{"terms":["a"]}"#);
                assert_eq!(answer.sent.len(), 1);
            }
        }
        assert_eq!(rig.repairs("bad-arguments"), 4.0);
    }
}

#[test]
fn every_switch_for_thinking_reaches_every_server() {
    for rig in Rig::all() {
        for switch in [
            json!({"chat_template_kwargs": {"thinking": false}}),
            json!({"chat_template_kwargs": {"enable_thinking": false}}),
            json!({"thinking": {"type": "disabled"}}),
            json!({"reasoning": {"enabled": false}}),
            json!({"reasoning_effort": "none"}),
        ] {
            let hi = |request: &Request| match request.is_chat() {
                true => Reply::fields([Field::Content("Hi.".into())]),
                false => reply("Hi."),
            };
            for answer in rig.both_ways(&with(&question(), switch), hi) {
                assert_eq!(answer.turn(), ["", "Hi.", "", "stop"]);
                match &answer.sent[0] {
                    // There is no switch that an unknown server is sure to follow.
                    sent if sent.server == Server::OpenAi => {}
                    sent if sent.is_chat() => assert!(!sent.thinks(), "{}", sent.body),
                    sent => assert_eq!(prefill(sent), "</think>"),
                }
            }
        }
    }
}

#[test]
fn the_plain_family_has_no_markup() {
    let text = kimi("a </think> «‹functions.glob:0¦ARGS›»");
    let rig = Rig::new(Mode::Chat, Server::OpenAi, &["--family", "plain"]);
    for answer in rig.both_ways(&task(), always(Reply::fields([Field::Content(text.clone())]))) {
        assert_eq!(answer.turn(), ["", &text, "", "stop"]);
    }
}
