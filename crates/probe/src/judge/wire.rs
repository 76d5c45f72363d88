//! Checks a reply's framing against what agents' clients need of it.

use std::collections::HashSet;

use serde_json::Value;

use super::{Flaw, Symptom, summary};
use crate::{
    session::{Reply, is_forced},
    stats::Mode,
    text::quoted,
};

pub(super) fn finish(reply: &Reply) -> Option<Flaw> {
    let symptom = match (reply.finish(), reply.calls()) {
        ("tool_calls", []) => Symptom::WrongFinish,
        // OpenAI itself says `stop` after a call that it forced.
        ("stop", [_, ..]) if !is_forced(reply.body()) => Symptom::WrongFinish,
        ("stop" | "tool_calls" | "length" | "content_filter", _) => return None,
        _ => Symptom::NoFinish,
    };
    Some(symptom.with_evidence(summary(reply)))
}

pub(super) fn shape(reply: &Reply) -> Option<Flaw> {
    let exchange = &reply.exchange;
    if reply.mode == Mode::Streamed && !exchange.is_stream {
        return Some(Symptom::NotStreamed.with_evidence(quoted(&exchange.transcript)));
    }
    if let Some(event) = exchange.events.iter().find(|event| !event["choices"].is_array()) {
        return Some(Symptom::NoChoices.with_evidence(quoted(&event.to_string())));
    }
    if let Some(call) = incomplete_call(reply) {
        return Some(Symptom::IncompleteCall.with_evidence(quoted(&call.to_string())));
    }
    (!exchange.is_complete).then(|| Symptom::NoDone.with_evidence(last_event(reply)))
}

/// The first call without its id or name. In a stream, only a call's first delta needs those, and each its index.
fn incomplete_call(reply: &Reply) -> Option<&Value> {
    let is_stream = reply.exchange.is_stream;
    let field = if is_stream { "delta" } else { "message" };
    let lists =
        reply.exchange.events.iter().filter_map(|event| event["choices"][0][field]["tool_calls"].as_array());
    let mut begun = HashSet::new();
    lists.flatten().find(|call| {
        let is_named = is_text(&call["id"]) && is_text(&call["function"]["name"]);
        if !is_stream {
            return !is_named;
        }
        match call["index"].as_u64() {
            Some(index) => begun.insert(index) && !is_named,
            None => true,
        }
    })
}

fn is_text(field: &Value) -> bool {
    field.as_str().is_some_and(|text| !text.is_empty())
}

pub(super) fn usage(reply: &Reply) -> Option<Flaw> {
    let exchange = &reply.exchange;
    let has_counts =
        exchange.usage.as_ref().is_some_and(|usage| usage.prompt_tokens > 0 && usage.completion_tokens > 0);
    if !has_counts {
        return Some(Symptom::NoUsage.with_evidence(last_event(reply)));
    }
    let is_at_top_level = exchange.events.iter().any(|event| event["usage"].is_object());
    (!is_at_top_level).then(|| Symptom::MisplacedUsage.with_evidence(last_event(reply)))
}

fn last_event(reply: &Reply) -> String {
    format!("the last event is {}", quoted(&reply.exchange.events.last().unwrap_or(&Value::Null).to_string()))
}
