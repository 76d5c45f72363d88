//! The Messages and Responses APIs, and the agents that speak them.

mod agents;
mod attachments;
mod hosted;
mod messages;
mod responses;

use serde_json::{Value, json};
use truetoken_testkit::{Reply, Request, Server};

use super::answer::Answer;
use super::rig::{Mode, Rig, fetch};
use super::script::{Script, reply, with};

const MESSAGES: &str = "/v1/messages";
const RESPONSES: &str = "/v1/responses";
const PDF: &str = "data:application/pdf;base64,AAAA";
const QUESTION: &str = "What files are here?";
const PICTURE: &str = "data:image/png;base64,AAAA";

fn user(content: impl Into<Value>) -> Value {
    json!({"role": "user", "content": content.into()})
}

fn glob_schema() -> Value {
    json!({"type": "object", "properties": {"pattern": {"type": "string"}}, "required": ["pattern"]})
}

fn post(rig: &Rig, route: &str, body: &Value, script: impl Script) -> Answer {
    rig.upstream.script(script);
    let answer = fetch(rig.post(route, body));
    println!("<- {} {:.4000}", answer.status, answer.body);
    answer
}

fn json_of(answer: &Answer, status: u16) -> Value {
    assert_eq!(answer.status, status);
    serde_json::from_str(&answer.body).expect("a JSON body")
}

/// Asks for a stream, in which each event must be named after its type.
fn events(rig: &Rig, route: &str, body: &Value, script: impl Script) -> Vec<Value> {
    let answer = post(rig, route, &with(body, json!({"stream": true})), script);
    assert_eq!((answer.status, answer.headers["content-type"].to_str().unwrap()), (200, "text/event-stream"));
    let read = |event: &str| {
        let (name, data) = event.strip_prefix("event: ").unwrap().split_once("\ndata: ").unwrap();
        let data: Value = serde_json::from_str(data).unwrap();
        assert_eq!(data["type"], name);
        data
    };
    answer.body.split_terminator("\n\n").map(read).collect()
}

fn types(events: &[Value]) -> Vec<&str> {
    events.iter().map(|event| event["type"].as_str().unwrap()).collect()
}

/// What the upstream is asked for this request, which must be served.
fn sent(rig: &Rig, route: &str, body: &Value) -> Request {
    let asks_for_json = body.to_string().contains("json_schema");
    let turn = if asks_for_json { "Easy.</think>ARGS" } else { super::script::GREETING };
    assert_eq!(post(rig, route, body, super::script::writes(turn)).status, 200);
    rig.upstream.requests().remove(0)
}

/// Asserts that the fields for vLLM and SGLang reach them in both modes, and that no other unknown field does.
fn assert_sends_server_fields(route: &str, body: &Value) {
    let body = with(body, json!({"cache_salt": "team-a", "priority": 3, "next_years": true}));
    for server in [Server::Vllm, Server::Sglang] {
        for mode in [Mode::Tokens, Mode::Chat] {
            let sent = sent(&Rig::new(mode, server, &[]), route, &body).body;
            assert_eq!(
                json!([sent["cache_salt"], sent["priority"], sent["next_years"]]),
                json!(["team-a", 3, null])
            );
        }
    }
}

/// A model that answers in prose unless a schema binds it.
fn reluctant_to_write_json(request: &Request) -> Reply {
    if request.schema().is_some() { reply("ARGS") } else { reply("PLAN</think>No JSON today.") }
}

/// The names of the tools that a chat request declares.
fn tool_names(request: &Request) -> Vec<&str> {
    let tools = request.body["tools"].as_array().into_iter().flatten();
    tools.map(|tool| tool["function"]["name"].as_str().unwrap()).collect()
}

fn extend(text: &mut Value, more: &Value) {
    *text = format!("{}{}", text.as_str().unwrap(), more.as_str().unwrap()).into();
}

/// Blanks the ids and times, which differ from reply to reply.
fn without_ids(mut value: Value) -> Value {
    match &mut value {
        Value::Array(items) => items.iter_mut().for_each(|item| *item = without_ids(item.take())),
        Value::Object(fields) => {
            fields
                .retain(|name, _| !["id", "call_id", "created_at", "completed_at"].contains(&name.as_str()));
            fields.values_mut().for_each(|field| *field = without_ids(field.take()));
        }
        _ => {}
    }
    value
}
