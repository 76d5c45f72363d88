//! Compares a sound turn with what its check asked for. A model is free to differ.

use serde_json::Value;
use truetoken_codec::ToolCall;
use truetoken_turn::schema_violation;

use super::{Outcome, Symptom, summary};
use crate::{
    checks::{Expect, ExpectedCall},
    session::Reply,
    text::excerpt,
};

pub(super) fn compare(reply: &Reply, expect: &Expect) -> Outcome {
    let has_reasoning = !reply.reasoning.trim().is_empty();
    let instead = match expect {
        Expect::Answer(_) if !reply.calls().is_empty() => "it called a tool",
        Expect::Answer(text) if !reply.content.trim().contains(text) => "it answered something else",
        Expect::Reasoning if !has_reasoning => "no reasoning came",
        Expect::NoReasoning if has_reasoning => "it reasoned all the same",
        Expect::Quotation { before, marker, after } => {
            return compare_quotation(reply, before, marker, after);
        }
        Expect::Calls(wanted) => return compare_calls(reply, wanted),
        Expect::Format => return compare_format(reply),
        Expect::Cut => "it finished before the limit",
        _ => return Outcome::Passed,
    };
    Outcome::otherwise(instead, reply)
}

fn compare_quotation(reply: &Reply, before: &str, marker: &str, after: &str) -> Outcome {
    let arguments = reply.calls().first().map(arguments_of).unwrap_or_default();
    let text = arguments["content"].as_str().unwrap_or(&reply.content);
    if text.contains(marker) {
        return Outcome::Passed;
    }
    // A parser that took the marker for markup leaves the words on one side of it, or on both.
    let words: Vec<_> = text.split_whitespace().collect();
    if words == [before, after] || words == [before] || words == [after] {
        return Symptom::QuotationLost.with_evidence(summary(reply)).into();
    }
    Outcome::otherwise("it wrote something else", reply)
}

/// The format is the API's promise, so the model is not free to differ here.
fn compare_format(reply: &Reply) -> Outcome {
    let schema = &reply.body()["response_format"]["json_schema"]["schema"];
    let problem = match serde_json::from_str(&reply.content) {
        Ok(answer) => schema_violation(schema, &answer),
        Err(_) => Some("it is not JSON".into()),
    };
    let Some(problem) = problem else { return Outcome::Passed };
    Symptom::FormatIgnored.with_evidence(format!("{}: {}", summary(reply), excerpt(&problem, 120))).into()
}

fn compare_calls(reply: &Reply, wanted: &[ExpectedCall]) -> Outcome {
    let calls = reply.calls();
    let instead = if calls.is_empty() {
        "it answered without a call"
    } else if calls.len() < wanted.len() {
        "it made fewer calls"
    } else if !wanted.iter().all(|wanted| calls.iter().any(|call| call.name == wanted.name)) {
        "it called another tool"
    } else if !wanted.iter().all(|wanted| calls.iter().any(|call| has_arguments(call, &wanted.arguments))) {
        "it gave other arguments"
    } else {
        return Outcome::Passed;
    };
    Outcome::otherwise(instead, reply)
}

/// Space at the end of a string is ignored, since models end a file with a newline whether asked to or not.
fn has_arguments(call: &ToolCall, fields: &Value) -> bool {
    let arguments = arguments_of(call);
    fields.as_object().into_iter().flatten().all(|(name, wanted)| {
        arguments[name] == *wanted || arguments[name].as_str().is_some_and(|text| wanted == text.trim_end())
    })
}

fn arguments_of(call: &ToolCall) -> Value {
    serde_json::from_str(&call.arguments).unwrap_or_default()
}
