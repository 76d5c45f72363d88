//! Compares a sound turn with what its check asked for. A model is free to differ.

use serde_json::Value;
use truetoken_codec::ToolCall;

use super::{Outcome, Symptom, summary};
use crate::{checks::Expect, session::Reply};

pub(super) fn compare(reply: &Reply, expect: &Expect) -> Outcome {
    let (content, calls) = (reply.content.trim(), reply.calls());
    let choice = match expect {
        Expect::Answer(_) if !calls.is_empty() => "it called a tool",
        Expect::Answer(text) if !content.contains(text) => "it answered something else",
        Expect::Reasoning if reply.reasoning.trim().is_empty() => "no reasoning came",
        Expect::NoReasoning if !reply.reasoning.trim().is_empty() => "it reasoned all the same",
        Expect::Quotation([before, marker, after]) => {
            let written = calls.first().map(arguments_of).unwrap_or_default();
            let text = written["content"].as_str().unwrap_or(content);
            if text.contains(marker) {
                return Outcome::Passed;
            }
            let words: Vec<_> = text.split_whitespace().collect();
            if words == [*before, *after] || words == [*before] || words == [*after] {
                return Symptom::QuotationLost.shown_by(summary(reply)).into();
            }
            "it wrote something else"
        }
        Expect::Calls(_) if calls.is_empty() => "it answered without a call",
        Expect::Calls(wanted) if calls.len() < wanted.len() => "it made fewer calls",
        Expect::Calls(wanted)
            if !wanted.iter().all(|(name, _)| calls.iter().any(|call| call.name == *name)) =>
        {
            "it called another tool"
        }
        Expect::Calls(wanted)
            if !wanted.iter().all(|(_, fields)| calls.iter().any(|call| has(call, fields))) =>
        {
            "it gave other arguments"
        }
        Expect::Cut => "it finished before the limit",
        _ => return Outcome::Passed,
    };
    Outcome::Otherwise(choice, summary(reply))
}

/// Models end a file with a newline, whether asked to or not.
fn has(call: &ToolCall, fields: &Value) -> bool {
    let arguments = arguments_of(call);
    fields.as_object().into_iter().flatten().all(|(name, wanted)| {
        arguments[name] == *wanted || arguments[name].as_str().is_some_and(|text| wanted == text.trim_end())
    })
}

fn arguments_of(call: &ToolCall) -> Value {
    serde_json::from_str(&call.arguments).unwrap_or_default()
}
