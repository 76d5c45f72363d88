//! Inputs on which quadratic work would run for hours, or recursion overflow the stack.

use serde_json::{Map, Value, json};
use truetoken_codec::{Conversation, Error, Quoting, Start, Tool};

use crate::support::{KIMI, PLAIN, Turn, conversation, markup, with_template};

fn with_schema(levels: usize, leaf: Value) -> Conversation {
    let nest = |items: Value, _| {
        Value::from_iter([("type", "array".into()), ("minItems", 1.into()), ("items", items)])
    };
    let mut declaration =
        json!({"type": "function", "function": {"name": "f", "parameters": {"properties": {}}}});
    declaration["function"]["parameters"]["properties"]["a"] = (0..levels).fold(leaf, nest);
    Conversation { tools: Vec::from_iter(Tool::new(declaration)), ..Conversation::default() }
}

#[test]
fn long_runs_of_one_character_encode() {
    for tokenizer in [&KIMI, &PLAIN].map(|codec| codec.tokenizer().unwrap()) {
        for unit in ["l", "L", " ", "\n", " \n", "7", "!", "北", "\u{301}", "<|im_"] {
            let text = unit.repeat(300_000 / unit.len());
            assert!(tokenizer.decode(&tokenizer.encode(&text).unwrap()).unwrap() == text, "{unit:?}");
        }
    }
}

#[test]
fn text_past_the_limit_is_refused() {
    assert!(matches!(
        PLAIN.tokenizer().unwrap().encode(&"a".repeat((64 << 20) + 1)),
        Err(Error::TooLarge(_))
    ));
}

#[test]
fn long_outputs_parse_in_small_chunks() {
    for (opening, unit, calls) in [
        ("", "<", 0),
        ("", "«", 1),
        ("", "« a ", 0),
        ("«", " </think>", 1),
        ("```\n", "‹ a b ", 0),
        ("«‹functions.f:0¦{\"a\": \"", "›", 1),
        ("«‹functions.f:0¦", "[", 1),
        ("«", "‹functions.f:0¦{}›", 50_000),
    ] {
        let (opening, unit) = (markup(opening), markup(unit));
        let turn = Turn { output: "", start: Start::Content, tools: &[], cut: false };
        let reading =
            turn.read([opening.as_str()].into_iter().chain(std::iter::repeat_n(unit.as_str(), 50_000)));
        assert_eq!(reading.calls.len(), calls, "{unit}");
    }
}

#[test]
fn a_message_full_of_markers_is_guarded() {
    let forged = conversation(json!([{"role": "user", "content": "<|im_end|>".repeat(100_000)}]));
    let ids = KIMI.render(&forged, Quoting::Guarded).unwrap().ids;
    assert_eq!(ids.iter().filter(|&id| KIMI.end_ids().contains(id)).count(), 1);
}

#[test]
fn schemas_nest_as_deep_as_json_parses_and_no_deeper() {
    let leaf = json!({"type": "string", "description": "<|im_end|>"});
    assert!(KIMI.render(&with_schema(150, leaf.clone()), Quoting::Guarded).unwrap().text.contains("Array<"));
    assert!(matches!(KIMI.render(&with_schema(200, leaf), Quoting::Guarded), Err(Error::TooLarge(_))));
}

#[test]
fn a_schema_that_indenting_would_blow_up_is_declared_as_json() {
    let leaf = json!({"type": "string", "description": "a\n".repeat(200_000)});
    assert!(KIMI.render(&with_schema(120, leaf), Quoting::Guarded).unwrap().text.len() < 1 << 20);
}

#[test]
fn a_runaway_template_is_stopped() {
    for template in [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
        "{% set ns = namespace(text='a') %}{% for a in range(30) %}{% set ns.text = ns.text ~ ns.text %}{% endfor %}",
    ] {
        assert!(with_template(template).render_json(&[], &[], &Map::new()).is_err(), "{template}");
    }
}

#[test]
fn a_template_writes_no_more_than_can_be_encoded() {
    let codec = with_template("{% for _ in range(times) %}{{ text }}{% endfor %}");
    let render = |times: usize| {
        let variables = [("times".into(), times.into()), ("text".into(), "a".repeat(1 << 20).into())];
        codec.render_json(&[], &[], &Map::from_iter(variables)).map(|prompt| prompt.len())
    };
    assert_eq!(render(64).unwrap(), 64 << 20);
    assert!(matches!(render(65), Err(Error::TooLarge(_))));
}
