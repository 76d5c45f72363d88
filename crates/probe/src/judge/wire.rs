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
        ("stop", [_, ..]) if !is_forced(&reply.body) => Symptom::WrongFinish,
        ("stop" | "tool_calls" | "length" | "content_filter", _) => return None,
        _ => Symptom::NoFinish,
    };
    Some(symptom.shown_by(summary(reply)))
}

pub(super) fn shape(reply: &Reply) -> Option<Flaw> {
    let exchange = &reply.exchange;
    if reply.mode == Mode::Streamed && !exchange.is_stream {
        return Some(Symptom::NotStreamed.shown_by(quoted(&exchange.transcript)));
    }
    if let Some(event) = exchange.events.iter().find(|event| !event["choices"].is_array()) {
        return Some(Symptom::NoChoices.shown_by(quoted(&event.to_string())));
    }
    let pieces = exchange.events.iter().flat_map(|event| {
        let place = if exchange.is_stream { "delta" } else { "message" };
        event["choices"][0][place]["tool_calls"].as_array().into_iter().flatten()
    });
    let mut begun = HashSet::new();
    let is_text = |field: &Value| field.as_str().is_some_and(|text| !text.is_empty());
    for piece in pieces {
        let is_first = !exchange.is_stream || begun.insert(piece["index"].as_u64());
        let has_index = !exchange.is_stream || piece["index"].is_u64();
        if !has_index || (is_first && !(is_text(&piece["id"]) && is_text(&piece["function"]["name"]))) {
            return Some(Symptom::IncompleteCall.shown_by(quoted(&piece.to_string())));
        }
    }
    (!exchange.is_complete).then(|| Symptom::NoDone.shown_by(last_event(reply)))
}

pub(super) fn usage(reply: &Reply) -> Option<Flaw> {
    let symptom = match &reply.exchange.usage {
        Some(usage) if usage.prompt_tokens > 0 && usage.completion_tokens > 0 => {
            let is_at_top = reply.exchange.events.iter().any(|event| event["usage"].is_object());
            (!is_at_top).then_some(Symptom::MisplacedUsage)?
        }
        _ => Symptom::NoUsage,
    };
    Some(symptom.shown_by(last_event(reply)))
}

fn last_event(reply: &Reply) -> String {
    format!("the last event is {}", quoted(&reply.exchange.events.last().unwrap_or(&Value::Null).to_string()))
}
