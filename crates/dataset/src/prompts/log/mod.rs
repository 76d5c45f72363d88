//! Files in which a conversation takes many records: agents' session logs, and tables of single messages.

mod claude_code;
mod codex;
mod message_tree;

use std::collections::BTreeMap;

use serde_json::Value;
use truetoken_codec::ToolCall;

pub(super) use self::{
    claude_code::{ClaudeCodeLog, is_claude_code_text},
    codex::CodexLog,
    message_tree::{MessageTree, is_link},
};
use super::{dialogue::Recording, tools};

/// A conversation that was put together, or the reason why there is none.
pub(super) struct Assembled {
    /// The line on which it begins.
    pub(super) line: u64,
    pub(super) recording: Result<Recording, String>,
}

/// Declares the tools that were called and that the log does not describe. A model calls no tool that it is not shown.
fn with_called_tools(mut recording: Recording) -> Recording {
    let mut calls_by_name = BTreeMap::<&str, Vec<&ToolCall>>::new();
    for call in recording.entries.iter().flat_map(|entry| &entry.calls) {
        calls_by_name.entry(&call.name).or_default().push(call);
    }
    for tool in &recording.tools {
        calls_by_name.remove(tool["function"]["name"].as_str().unwrap_or_default());
    }
    if !calls_by_name.is_empty() {
        recording
            .notes
            .push("tools that a log does not describe are declared from their recorded calls".into());
    }
    recording.tools.extend(calls_by_name.iter().map(|(name, calls)| tools::infer(name, calls)));
    recording
}

/// A message's content, if that is a string, or else its first block's text.
fn opening_text(message: &Value) -> &str {
    message["content"].as_str().or(message["content"][0]["text"].as_str()).unwrap_or_default()
}
