//! From an API's message back to the ids that the model wrote.

use serde_json::{Value, json};
use truetoken_codec::{Circumstances, Error, Start};

use crate::support::{KIMI, PLAIN, markers_in, markup, message};

const STOPPED: Circumstances = Circumstances { start: Start::Reasoning, stopped: true, earlier_calls: 3 };
const CUT: Circumstances = Circumstances { stopped: false, ..STOPPED };
const UNOPENED: Circumstances = Circumstances { start: Start::Content, ..STOPPED };

#[track_caller]
fn check(mut fields: Value, circumstances: Circumstances, expected: &str) {
    fields["role"] = "assistant".into();
    let ids = KIMI.rebuild(&message(fields), circumstances).unwrap();
    let tokenizer = KIMI.tokenizer().unwrap();
    assert_eq!(tokenizer.decode(&ids).unwrap(), markup(expected));
    assert_eq!(ids, tokenizer.encode(&markup(expected)).unwrap());
}

#[test]
fn reasoning_is_opened_and_closed_as_the_model_did() {
    check(json!({"reasoning_content": "r\n", "content": " a"}), STOPPED, "r\n</think> a∎");
    check(json!({"reasoning": "r", "content": "a"}), UNOPENED, "<think>r</think>a∎");
    check(json!({"content": "a"}), STOPPED, "</think>a∎");
    check(json!({"content": "a"}), UNOPENED, "a∎");
    check(json!({"reasoning": "r", "content": null}), CUT, "r");
    check(json!({"reasoning": "r", "content": "a"}), CUT, "r</think>a");
    check(json!({"reasoning": "", "content": "a"}), CUT, "</think>a");
}

#[test]
fn markup_that_a_server_left_in_the_text_is_not_doubled() {
    check(json!({"content": "r</think>a"}), STOPPED, "r</think>a∎");
    check(json!({"content": "<think>r</think>a"}), STOPPED, "r</think>a∎");
    check(json!({"content": "a[EOS]"}), UNOPENED, "a[EOS]");
    check(json!({"reasoning": markup("r«‹functions.ls:0¦{}›»")}), STOPPED, "r«‹functions.ls:0¦{}›»∎");
}

#[test]
fn calls_keep_the_models_own_ids_and_bytes() {
    let call = |id: &str| json!({"id": id, "function": {"name": "ls", "arguments": "{\"a\" :1.0}"}});
    check(
        json!({"reasoning": "r", "tool_calls": [call("functions.ls:0"), call("call_9f")]}),
        STOPPED,
        "r</think>«‹functions.ls:0¦{\"a\" :1.0}›‹functions.ls:4¦{\"a\" :1.0}›»∎",
    );
}

#[test]
fn a_quoted_end_of_turn_stays_text() {
    let quoting = message(json!({"role": "assistant", "content": "Turns end with <|im_end|>, always."}));
    for codec in [&*KIMI, &*PLAIN] {
        let ids = codec.rebuild(&quoting, UNOPENED).unwrap();
        assert_eq!(codec.tokenizer().unwrap().decode(&ids).unwrap(), quoting.text() + "<|im_end|>");
        assert_eq!(markers_in(&ids, codec), ["<|im_end|>"]);
    }
}

#[test]
fn what_a_family_cannot_write_is_refused_rather_than_dropped() {
    let calls = json!({"role": "assistant", "tool_calls": [{"function": {"name": "ls"}}]});
    for fields in [calls, json!({"role": "assistant", "reasoning": "r"})] {
        assert!(matches!(PLAIN.rebuild(&message(fields), UNOPENED), Err(Error::NoMarkup(_))));
    }
}

#[test]
fn a_call_that_the_limit_cut_is_left_open() {
    let call = json!({"id": "functions.f:3", "function": {"name": "f", "arguments": "{\"a\": \"b"}});
    let written = "r</think><|tool_calls_section_begin|><|tool_call_begin|>functions.f:3\
                   <|tool_call_argument_begin|>{\"a\": \"b";
    check(json!({"reasoning": "r", "tool_calls": [call]}), CUT, written);
}
