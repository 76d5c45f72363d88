//! What the client asks and what the model writes, in most tests.

use serde_json::{Value, json};
use truetoken_testkit::{Field, Reply, Request, Upstream};

pub(super) const ARGUMENTS: &str = r#"{"pattern": "*"}"#;
/// The right call, as [`Answer::turn`](super::answer::Answer::turn) shows it.
pub(super) const GLOB: &str = r#"glob{"pattern": "*"}"#;
/// Reasoning that names a declared tool.
pub(super) const PLAN: &str = "I will use glob.";
/// A turn that only says "Hi."
pub(super) const GREETING: &str = "Easy.</think>Hi.";

pub(super) trait Script: Fn(&Request) -> Reply + Clone + Send + 'static {}
impl<T: Fn(&Request) -> Reply + Clone + Send + 'static> Script for T {}

/// Kimi's markup from a shorthand: `«` and `»` for the section, `‹header¦arguments›` for a call.
pub(super) fn kimi(shorthand: &str) -> String {
    let markers = [
        ("«", "<|tool_calls_section_begin|>"),
        ("»", "<|tool_calls_section_end|>"),
        ("‹", "<|tool_call_begin|>"),
        ("¦", "<|tool_call_argument_begin|>"),
        ("›", "<|tool_call_end|>"),
        ("PLAN", PLAN),
        ("ARGS", ARGUMENTS),
    ];
    markers.iter().fold(shorthand.into(), |text, (short, marker)| text.replace(short, marker))
}

/// The sound turn that calls `glob`.
pub(super) const CALL: &str = "PLAN</think>«‹functions.glob:0¦ARGS›»";

pub(super) fn reply(shorthand: &str) -> Reply {
    Reply::writes(kimi(shorthand))
}

pub(super) fn always(reply: Reply) -> impl Script {
    move |_: &Request| reply.clone()
}

pub(super) fn writes(shorthand: &str) -> impl Script + use<> {
    always(reply(shorthand))
}

/// These turns in order, with the last one repeated.
pub(super) fn in_order(shorthands: &[&str]) -> impl Script + use<> {
    let replies: Vec<_> = shorthands.iter().map(|shorthand| reply(shorthand)).collect();
    move |request: &Request| replies[request.number.min(replies.len() - 1)].clone()
}

/// `first`, and from then on what a sound model would write.
pub(super) fn once(first: Reply) -> impl Script {
    move |request: &Request| if request.number == 0 { first.clone() } else { resume(request, CALL) }
}

/// The rest of the turn `shorthand`, from the marker at which the prompt ends. A schema leaves only the arguments.
pub(super) fn resume(request: &Request, shorthand: &str) -> Reply {
    let turn = kimi(shorthand);
    let tails = ["›", "¦", "‹functions.", "‹", "«", "</think>"].map(kimi);
    let tail = tails.iter().find(|tail| request.prompt.trim_end().ends_with(*tail));
    let rest = tail.map_or(&*turn, |tail| turn.split_once(tail).map_or("", |(_, rest)| rest));
    Reply::writes(if request.schema().is_some() { rest.split(&kimi("›")).next().unwrap() } else { rest })
}

/// What the prompt holds of the turn being written.
pub(super) fn prefill(request: &Request) -> &str {
    request.prompt.rsplit_once("<|im_middle|><think>").expect("a generation prompt").1
}

pub(super) fn parsed_call(name: &str, arguments: &str) -> Field {
    Field::Call { name: name.into(), arguments: arguments.into() }
}

/// A request without tools.
pub(super) fn question() -> Value {
    json!({"model": Upstream::MODEL, "messages": [{"role": "user", "content": "What files are here?"}]})
}

/// A request with three tools.
pub(super) fn task() -> Value {
    let tool =
        |name, parameters| json!({"type": "function", "function": {"name": name, "parameters": parameters}});
    let list = json!({"type": "array", "items": {"type": "string"}});
    let tools = [
        tool(
            "glob",
            json!({"type": "object", "properties": {"pattern": {"type": "string"}}, "required": ["pattern"]}),
        ),
        tool("web-search", json!({"type": "object", "properties": {"terms": list}, "required": ["terms"]})),
        tool("clock.now", json!({"type": "object", "properties": {}})),
    ];
    with(&question(), json!({"tools": tools}))
}

/// The task, followed by `messages`.
pub(super) fn task_after(messages: impl IntoIterator<Item = Value>) -> Value {
    let mut body = task();
    body["messages"].as_array_mut().unwrap().extend(messages);
    body
}

/// An assistant message that has `fields` and calls `glob`, and the result.
pub(super) fn round(id: &str, fields: Value) -> [Value; 2] {
    let call = json!({"id": id, "type": "function", "function": {"name": "glob", "arguments": ARGUMENTS}});
    let turn = with(&json!({"role": "assistant", "content": null, "tool_calls": [call]}), fields);
    [turn, json!({"role": "tool", "tool_call_id": id, "content": "a.rs"})]
}

/// The task, with its call made and answered.
pub(super) fn task_after_result() -> Value {
    task_after(round("call_1", json!({"reasoning_content": PLAN})))
}

pub(super) fn with(body: &Value, fields: Value) -> Value {
    let (mut body, Value::Object(fields)) = (body.clone(), fields) else {
        panic!("fields must be an object")
    };
    body.as_object_mut().unwrap().extend(fields);
    body
}
