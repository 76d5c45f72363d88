//! Checks the calls that a server parsed against the request.

use std::collections::HashSet;

use serde_json::Value;
use truetoken_codec::{Tool, ToolCall};
use truetoken_turn::schema_violation;

use super::{Flaw, Symptom, summary};
use crate::{
    session::{Reply, tools_of},
    text::{excerpt, quoted},
};

pub(super) fn flaws(reply: &Reply) -> Vec<Flaw> {
    let tools = tools_of(reply.body());
    let mut flaws = Vec::new();
    flaws.extend(reply.calls().iter().find_map(|call| flaw(call, &tools)));
    flaws.extend(repeated_id(reply.calls()));
    flaws
}

pub(crate) fn repeated_id(calls: &[ToolCall]) -> Option<Flaw> {
    let mut ids = HashSet::new();
    let call = calls.iter().find(|call| !call.id.is_empty() && !ids.insert(&call.id))?;
    Some(Symptom::RepeatedId.with_evidence(format!("id {}", quoted(&call.id))))
}

/// Whether every call names a declared tool, parses and satisfies its schema.
pub(crate) fn all_fit(reply: &Reply) -> bool {
    let tools = tools_of(reply.body());
    reply.calls().iter().all(|call| flaw(call, &tools).is_none())
}

pub(super) fn ignored_choice(reply: &Reply) -> Option<Flaw> {
    let choice = &reply.body()["tool_choice"];
    let calls = reply.calls();
    let is_obeyed = match (choice.as_str(), choice["function"]["name"].as_str()) {
        (Some("none"), _) => calls.is_empty(),
        (Some("required"), _) => !calls.is_empty(),
        (_, Some(name)) => !calls.is_empty() && calls.iter().all(|call| call.name == name),
        _ => true,
    };
    (!is_obeyed).then(|| Symptom::ChoiceIgnored.with_evidence(format!("under {choice}: {}", summary(reply))))
}

pub(super) fn quote(call: &ToolCall) -> String {
    format!("call {}", quoted(&format!("{} {}", call.name, call.arguments)))
}

fn flaw(call: &ToolCall, tools: &[Tool]) -> Option<Flaw> {
    let Some(tool) = tools.iter().find(|tool| tool.name() == call.name) else {
        let symptom = if call.name.is_empty() { Symptom::IncompleteCall } else { Symptom::UndeclaredTool };
        return Some(symptom.with_evidence(quote(call)));
    };
    match serde_json::from_str(&call.arguments) {
        Ok(arguments @ Value::Object(_)) => {
            let violation = schema_violation(tool.parameters()?, &arguments)?;
            Some(Symptom::OffSchema.with_evidence(format!("{}: {}", quote(call), excerpt(&violation, 120))))
        }
        Err(error) if error.is_eof() => Some(Symptom::CutArguments.with_evidence(quote(call))),
        _ => Some(Symptom::MalformedArguments.with_evidence(quote(call))),
    }
}
