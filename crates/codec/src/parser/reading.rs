//! What the parser makes of a model's output.

use std::collections::HashSet;

use serde::de::IgnoredAny;
use serde_json::Value;

use crate::{Fault, FaultKind, Faults, ToolCall};

/// A turn as read so far. Every field only grows, so what is in it can be shown at once.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reading {
    /// The reasoning, byte for byte but for newlines that frame it; empty if it was only whitespace.
    pub reasoning: String,
    /// The answer, likewise; empty if it was only whitespace.
    pub content: String,
    /// Every call that the model meant, in order. Markup that was sketched or quoted is in the text instead.
    pub calls: Vec<CallReading>,
    /// Whether the output is still inside its reasoning.
    pub in_reasoning: bool,
    /// Whether a marker closed the reasoning, which shows that no parser has been here before us.
    pub saw_reasoning_marker: bool,
    /// The departures from the grammar that were read without loss.
    pub repairs: Faults,
}

impl Reading {
    /// The calls that are complete, name a tool, declared or not, and have a JSON object for arguments.
    pub fn sound_calls(&self) -> impl Iterator<Item = &ToolCall> {
        self.calls.iter().filter(|reading| reading.defect.is_none()).map(|reading| &reading.call)
    }

    /// Joins the calls found in the text to those that the server parsed, which `self.calls` holds.
    ///
    /// A server that both parses and leaks shows one call twice. Broken markup beside its calls is its debris.
    pub(super) fn merge_leaked(&mut self, leaked: Vec<CallReading>) {
        if self.calls.is_empty() {
            self.calls = leaked;
            return;
        }
        let parsed: HashSet<_> = self.calls.iter().map(|parsed| Identity::of(&parsed.call)).collect();
        if !leaked.is_empty() {
            self.repairs.note(FaultKind::MarkersLeak, "the server both parsed and leaked calls");
        }
        for reading in leaked {
            if reading.defect.is_none() && !parsed.contains(&Identity::of(&reading.call)) {
                self.calls.push(reading);
            }
        }
    }
}

/// What makes two calls the same. Servers serialize arguments again, so they need not have equal bytes.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Identity {
    name: String,
    arguments: String,
}

impl Identity {
    pub(super) fn of(call: &ToolCall) -> Self {
        let mut arguments = serde_json::from_str::<Value>(&call.arguments).unwrap_or_default();
        arguments.sort_all_objects();
        Self { name: call.name.clone(), arguments: arguments.to_string() }
    }
}

/// A call that the model began.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CallReading {
    /// The call, with the model's own id, or `call_N` if it writes none. Its name is empty if it names no tool.
    pub call: ToolCall,
    /// Why it must not be delivered.
    pub defect: Option<Fault>,
    /// Where to sample it again: the number of ids up to its opening marker, included if an id ends with it.
    pub restart_at: usize,
}

/// Makes `arguments` the text of a JSON object, if that takes no guessing. Returns whether it now is.
pub(super) fn settle_arguments(arguments: &mut String, repairs: &mut Faults) -> bool {
    let trimmed = arguments.trim();
    if trimmed.is_empty() {
        repairs.note(FaultKind::GrammarVariant, "empty arguments became {}");
        *arguments = "{}".into();
    } else if !is_object(trimmed) {
        let decoded = serde_json::from_str::<String>(trimmed).unwrap_or_default();
        if !is_object(decoded.trim()) {
            return false;
        }
        repairs.note(FaultKind::BadArguments, "arguments were encoded twice");
        *arguments = decoded.trim().into();
    } else if trimmed.len() < arguments.len() {
        repairs.note(FaultKind::GrammarVariant, "markers were padded with whitespace");
        *arguments = trimmed.into();
    }
    true
}

fn is_object(text: &str) -> bool {
    text.starts_with('{') && serde_json::from_str::<IgnoredAny>(text).is_ok()
}
