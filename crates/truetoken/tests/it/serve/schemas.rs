//! Schemas are checked, and none can hold up or end the gateway.

use serde_json::{Map, Value, json};
use truetoken_testkit::{Reply, Server};

use super::rig::{Mode, Rig};
use super::script::*;

/// The arguments that are delivered for a call with these, and how many attempts that took.
fn deliver(rig: &Rig, schema: &Value, arguments: &str) -> (String, usize) {
    let tools = json!([{"type": "function", "function": {"name": "f", "parameters": schema}}]);
    let answer = rig.ask(
        &with(&question(), json!({"tools": tools})),
        always(Reply::fields([parsed_call("f", arguments)])),
    );
    (answer.calls[0]["function"]["arguments"].as_str().unwrap().into(), answer.sent.len())
}

fn chain(links: usize, width: usize) -> Value {
    let link =
        |index: usize| json!({"allOf": vec![json!({"$ref": format!("#/$defs/{}", index + 1)}); width]});
    let mut definitions: Map<_, _> = (0..links).map(|index| (index.to_string(), link(index))).collect();
    definitions.insert(links.to_string(), json!({"required": ["a"]}));
    json!({"$defs": definitions, "$ref": "#/$defs/0"})
}

fn expression_tree() -> Value {
    let variant =
        |name| json!({"properties": {"of": {"$ref": "#"}, "op": {"const": name}}, "required": ["op"]});
    json!({"anyOf": (["and", "or", "not", "xor"].map(variant))})
}

fn nested(depth: usize) -> String {
    (0..depth).fold(json!({"op": "nand"}), |inner, _| json!({"of": inner, "op": "xor"})).to_string()
}

#[test]
fn references_and_patterns_are_checked() {
    let rig = Rig::new(Mode::Chat, Server::OpenAi, &[]);
    let no_dot_first = json!({"properties": {"a": {"pattern": "^(?!\\.)"}}});
    for (schema, sound, unsound) in [
        (chain(200, 1), r#"{"a": 1}"#, "{}".into()),
        (expression_tree(), r#"{"op": "or"}"#, nested(5)),
        (
            json!({"$defs": {"<a>": {"required": ["a"]}}, "$ref": "#/$defs/%3Ca%3E"}),
            r#"{"a": 1}"#,
            "{}".into(),
        ),
        (no_dot_first, r#"{"a": "b"}"#, r#"{"a": ".b"}"#.into()),
    ] {
        assert_eq!([deliver(&rig, &schema, sound).1, deliver(&rig, &schema, &unsound).1], [1, 3]);
    }
}

#[test]
fn a_schema_that_would_cost_too_much_is_passed_over() {
    let rig = Rig::new(Mode::Chat, Server::OpenAi, &[]);
    let backtracks = json!({"additionalProperties": {"items": {"pattern": "^(a+)+\\1$"}}});
    let mut misleading = chain(60, 2);
    (misleading["$ref"], misleading["$defs"]["%30"]) = ("#/$defs/%30".into(), json!({}));
    let long_keys = Map::from_iter((0..1000).map(|end| (format!("{}{end}", "a".repeat(40)), 0.into())));
    let cases = [
        (misleading, "{}".into()),
        (json!({"patternProperties": {"^(a+)+\\1$": {}}}), Value::from(long_keys).to_string()),
        (chain(10_000, 1), "{}".into()),
        (chain(60, 2), "{}".into()),
        (json!({"$ref": "#"}), "{}".into()),
        (json!({"$ref": format!("{}/v1/schema", rig.upstream.url())}), "{}".into()),
        (expression_tree(), nested(40)),
        (
            backtracks,
            json!({"a": Vec::from_iter((0..1000).map(|end| format!("{}{end}", "a".repeat(40))))}).to_string(),
        ),
    ];
    for (schema, arguments) in &cases {
        assert_eq!(deliver(&rig, schema, arguments), (arguments.clone(), 1));
    }
    assert_eq!(rig.repairs("request-rejected"), cases.len() as f64);
    assert!(!cfg!(target_os = "linux") || rig.gateway.peak_memory() < 128 << 20);
}

#[test]
fn only_what_was_encoded_twice_is_decoded() {
    let rig = Rig::new(Mode::Chat, Server::OpenAi, &[]);
    let schema = json!({"properties": {"list": {"type": "array"}, "text": {"type": "string"}}});
    let delivered = deliver(&rig, &schema, r#"{"text":  "[1]", "list": "[ 2.50 ]"}"#);
    assert_eq!(delivered, (r#"{"text":  "[1]", "list": [ 2.50 ]}"#.into(), 1));
}
