//! Declares a tool where the conversation loaded it. At the top, it would change the prompt from its start.

use std::collections::{BTreeMap, HashMap};

use serde_json::Value;
use truetoken_codec::{Conversation, Message, Part, Role, Tool};

use super::roles::append;
use crate::LoadedTool;

/// Where a model has learnt to find a tool that was loaded midway.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LoadedToolPlace {
    /// In a system message's `tools`, as Kimi K3, DeepSeek V4.1 and MiMo have.
    SystemMessage,
    /// In the result of its search, as GLM-5.2 and Hy4 have.
    SearchResult,
}

pub(crate) fn declare_in_place(
    conversation: &mut Conversation,
    loaded: &[LoadedTool],
    place: LoadedToolPlace,
) {
    let messages = &mut conversation.messages;
    let first_turn =
        messages.iter().position(|message| message.role == Role::Assistant).unwrap_or(messages.len());
    let has_place = |tool: &&LoadedTool| match messages.get(tool.message) {
        Some(message) if tool.message > first_turn => {
            place == LoadedToolPlace::SystemMessage || message.role == Role::Tool
        }
        _ => false,
    };
    let loaded_by: HashMap<&str, usize> =
        loaded.iter().filter(has_place).map(|tool| (tool.name.as_str(), tool.message)).collect();
    // With no tool at the top, a template leaves out its instructions on calling.
    if loaded_by.len() == conversation.tools.len() {
        return;
    }

    let mut by_message: BTreeMap<usize, Vec<Tool>> = BTreeMap::new();
    for tool in conversation.tools.extract_if(.., |tool| loaded_by.contains_key(tool.name())) {
        by_message.entry(loaded_by[tool.name()]).or_default().push(tool);
    }
    for (index, tools) in by_message.into_iter().rev() {
        let holder = match place {
            LoadedToolPlace::SystemMessage => messages.insert_mut(index + 1, Message::new(Role::System, "")),
            LoadedToolPlace::SearchResult => {
                append(&mut messages[index], Part::text(tools_block(&tools)));
                &mut messages[index]
            }
        };
        // Calls are checked against these too.
        holder.extra.insert("tools".into(), tools.iter().map(Tool::as_json).cloned().collect::<Value>());
    }
}

/// What those templates write for a search's result. Given as text, it leaves room for the result's own.
fn tools_block(tools: &[Tool]) -> String {
    let lines: String = tools.iter().map(|tool| tool.function_text() + "\n").collect();
    format!("<tools>\n{lines}</tools>")
}
