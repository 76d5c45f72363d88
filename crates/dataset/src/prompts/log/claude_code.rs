//! Reads Claude Code's session files, `~/.claude/projects/PROJECT/SESSION.jsonl`.
//!
//! Anthropic does not document them; this follows what version 2.1.358 writes. Each line names its parent. A
//! subagent and a compacted history each start from a new root, and rewinding starts a new branch.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value, json};
use truetoken_gateway::RecordedApi;

use super::{Assembled, opening_text, with_called_tools};
use crate::prompts::{dialogue::Recording, request};

/// How the messages begin that Claude Code writes in the user's name.
const OWN_MESSAGES: [&str; 5] =
    ["<command-name>", "<command-message>", "<local-command-", "<bash-", "[Request interrupted"];
const REWOUND: &str = "the user went back to before this message, and only the session's last branch is read";

/// Whether text that may not parse is one of a log's messages.
pub(in crate::prompts) fn is_claude_code_text(json: &str) -> bool {
    json.contains("\"parentUuid\"")
}

#[derive(Default)]
pub(in crate::prompts) struct ClaudeCodeLog {
    nodes: Vec<Node>,
    node_by_uuid: HashMap<String, usize>,
    /// The nodes of each assistant turn, by `message.id`. Each holds one block.
    nodes_by_turn: HashMap<String, Vec<usize>>,
    /// The node that holds each call's result.
    result_by_call: HashMap<String, usize>,
    /// The `system` and `tools` of requests, by their hash. Older versions record none.
    shapes: HashMap<String, Value>,
    shape_by_request: HashMap<String, String>,
}

struct Node {
    line: u64,
    parent: Option<usize>,
    root: usize,
    /// In the Messages API's form, or null if the model saw nothing of this line.
    message: Value,
    /// Whether Claude Code added it for context, so that it asks for no answer.
    is_context: bool,
    /// The request that an assistant's message answers.
    request: Option<String>,
}

impl ClaudeCodeLog {
    pub(in crate::prompts) fn takes(&self, record: &Value) -> bool {
        let Some(kind) = record["type"].as_str() else { return false };
        let is_linked = record.get("parentUuid").is_some() && record["uuid"].is_string();
        // A log opens with lines such as `file-history-snapshot`, `queue-operation` and `summary`.
        let has_log_id = ["sessionId", "leafUuid", "messageId"].iter().any(|key| record[key].is_string());
        let is_bookkeeping = has_log_id && (kind.contains('-') || matches!(kind, "summary" | "mode" | "tag"));
        is_linked || is_bookkeeping || !self.nodes.is_empty()
    }

    pub(in crate::prompts) fn add(&mut self, line: u64, mut record: Value) {
        match record["type"].as_str() {
            Some("api-request-shape") => {
                self.shapes.insert(string(&record["shapeHash"]), record["shape"].take());
            }
            Some("api-request") => {
                self.shape_by_request.insert(string(&record["id"]), string(&record["shapeHash"]));
            }
            _ if record["uuid"].is_string() => self.add_node(line, record),
            _ => {}
        }
    }

    fn add_node(&mut self, line: u64, mut record: Value) {
        let uuid = string(&record["uuid"]);
        // A resumed session may repeat earlier lines.
        if self.node_by_uuid.contains_key(&uuid) {
            return;
        }
        let index = self.nodes.len();
        let parent = record["parentUuid"].as_str().and_then(|uuid| self.node_by_uuid.get(uuid)).copied();
        self.node_by_uuid.insert(uuid, index);

        let message = take_message(&mut record);
        if let Some(turn) = message["id"].as_str() {
            self.nodes_by_turn.entry(turn.into()).or_default().push(index);
        }
        for call in block_fields(&message, "tool_use_id") {
            self.result_by_call.insert(call.into(), index);
        }
        let is_context = record["type"] == "attachment"
            || record["isMeta"] == true
            || record["isCompactSummary"] == true
            || OWN_MESSAGES.iter().any(|start| opening_text(&message).starts_with(start));
        let root = parent.map_or(index, |parent| self.nodes[parent].root);
        let request = record["requestRef"].as_str().map(str::to_owned);
        self.nodes.push(Node { line, parent, root, message, is_context, request });
    }

    /// One conversation for each root: the branch that was written last.
    pub(in crate::prompts) fn finish(self) -> Vec<Assembled> {
        let mut assembled = Vec::new();
        let mut roots = HashSet::new();
        let mut used = HashSet::new();
        for (index, node) in self.nodes.iter().enumerate().rev() {
            let is_spoken = !node.message.is_null() && !node.is_context;
            if is_spoken && roots.insert(node.root) {
                let branch = self.branch_to(index, &mut used);
                assembled.push(Assembled { line: self.nodes[node.root].line, recording: self.read(&branch) });
            } else if is_spoken && node.is_typed_by_user() && !used.contains(&index) {
                assembled.push(Assembled { line: node.line, recording: Err(REWOUND.into()) });
            }
        }
        assembled.reverse();
        assembled
    }

    /// The nodes from a root to `leaf`. Parallel calls' results hang from their own calls, so that following parents
    /// alone would miss some of each.
    fn branch_to(&self, leaf: usize, used: &mut HashSet<usize>) -> Vec<&Node> {
        let path: Vec<_> = std::iter::successors(Some(leaf), |&index| self.nodes[index].parent).collect();
        let mut branch = Vec::new();
        for &index in path.iter().rev() {
            if used.contains(&index) {
                continue;
            }
            let turn = self.nodes[index].message["id"].as_str().and_then(|id| self.nodes_by_turn.get(id));
            let mut members = turn.cloned().unwrap_or_else(|| vec![index]);
            let calls = members.iter().flat_map(|&member| block_fields(&self.nodes[member].message, "id"));
            let results: Vec<_> = calls.filter_map(|call| self.result_by_call.get(call)).collect();
            members.extend(results);
            members.retain(|&member| self.nodes[member].root == self.nodes[leaf].root && used.insert(member));
            branch.extend(members.into_iter().map(|member| &self.nodes[member]));
        }
        branch
    }

    fn read(&self, branch: &[&Node]) -> Result<Recording, String> {
        let shape = branch.iter().rev().find_map(|node| self.shape_of(node));
        let mut request = shape.cloned().unwrap_or_default();
        let messages = branch.iter().map(|node| &node.message).filter(|message| !message.is_null());
        request.insert("messages".into(), messages.cloned().collect());
        request::read(RecordedApi::Messages, request).map(with_called_tools)
    }

    fn shape_of(&self, node: &Node) -> Option<&Map<String, Value>> {
        let hash = self.shape_by_request.get(node.request.as_ref()?)?;
        self.shapes.get(hash)?.as_object()
    }
}

impl Node {
    fn is_typed_by_user(&self) -> bool {
        self.message["role"] == "user" && block_fields(&self.message, "tool_use_id").next().is_none()
    }
}

fn take_message(record: &mut Value) -> Value {
    match record["type"].as_str() {
        // Claude Code shows an API's error as the assistant's words.
        Some("assistant") if record["message"]["model"] == "<synthetic>" => Value::Null,
        Some("user" | "assistant") => record["message"].take(),
        Some("attachment") => rendered_attachment(record),
        _ => Value::Null,
    }
}

/// What the model was told of the environment, `CLAUDE.md` and the like.
fn rendered_attachment(record: &Value) -> Value {
    let pieces = record["rendered"].as_array().into_iter().flatten();
    let texts: Vec<_> = pieces.filter_map(|piece| piece["content"].as_str()).collect();
    if texts.is_empty() {
        return Value::Null;
    }
    if record["renderedRole"] != "system" {
        return json!({"role": "user", "content": texts.join("\n\n")});
    }
    // The gateway puts these tags around a late system message itself.
    let bare: Vec<_> = texts.into_iter().map(without_reminder_tags).collect();
    json!({"role": "system", "content": bare.join("\n\n")})
}

fn without_reminder_tags(text: &str) -> &str {
    text.trim().trim_start_matches("<system-reminder>").trim_end_matches("</system-reminder>").trim()
}

/// The text under `key` in each of a message's blocks that has one.
fn block_fields<'a>(message: &'a Value, key: &'a str) -> impl Iterator<Item = &'a str> {
    message["content"].as_array().into_iter().flatten().filter_map(move |block| block[key].as_str())
}

fn string(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}
