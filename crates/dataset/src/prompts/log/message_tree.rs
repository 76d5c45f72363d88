//! Joins records that are one message each: by their parents' ids as in OpenAssistant, or by a conversation's id.

use std::collections::HashMap;

use serde_json::{Map, Value};
use truetoken_codec::Role;

use super::Assembled;
use crate::prompts::dialogue::{self, Entry, ROLE_KEYS, Recording, TEXT_KEYS};

const ID_KEYS: [&str; 2] = ["message_id", "id"];
const PARENT_KEYS: [&str; 2] = ["parent_id", "parent_message_id"];
/// OpenAssistant's roots may have only this to show that they are in a tree.
const TREE_KEY: &str = "message_tree_id";
const CONVERSATION_KEYS: [&str; 7] =
    ["conversation_id", "conv_id", "thread_id", "session_id", "chat_id", "dialog_id", "dialogue_id"];
const DELETED_KEY: &str = "deleted";

/// Whether a field of this plain name may tie messages together.
pub(in crate::prompts) fn is_link(field: &str) -> bool {
    ID_KEYS
        .iter()
        .chain(&PARENT_KEYS)
        .chain(&CONVERSATION_KEYS)
        .chain(&[DELETED_KEY])
        .any(|key| *key == field)
}

#[derive(Default)]
pub(in crate::prompts) struct MessageTree {
    nodes: Vec<Node>,
    node_by_id: HashMap<String, usize>,
    last_by_conversation: HashMap<String, usize>,
}

struct Node {
    line: u64,
    parent: Parent,
    entry: Result<Entry, String>,
}

enum Parent {
    None,
    Node(usize),
    /// It may come later in the file.
    Id(String),
}

impl MessageTree {
    /// Whether a record, whose fields have their plain names, is one message among others or a whole tree.
    pub(in crate::prompts) fn takes(record: &Map<String, Value>) -> bool {
        let is_linked = is_in_tree(record) || id(record, &CONVERSATION_KEYS).is_some();
        let is_message = speaker(record).is_some() && TEXT_KEYS.iter().any(|key| record.contains_key(*key));
        (is_linked && is_message) || record.get("prompt").is_some_and(|root| root["replies"].is_array())
    }

    pub(in crate::prompts) fn add(&mut self, line: u64, mut record: Map<String, Value>) {
        if let Some(Value::Object(root)) = record.shift_remove("prompt") {
            return self.add_with_replies(line, Parent::None, root);
        }
        let index = self.nodes.len();
        let parent = if is_in_tree(&record) {
            self.node_by_id.extend(id(&record, &ID_KEYS).map(|id| (id, index)));
            id(&record, &PARENT_KEYS).map_or(Parent::None, Parent::Id)
        } else {
            let conversation = id(&record, &CONVERSATION_KEYS).unwrap_or_default();
            self.last_by_conversation.insert(conversation, index).map_or(Parent::None, Parent::Node)
        };
        self.nodes.push(Node { line, parent, entry: read_entry(record) });
    }

    /// OpenAssistant's other export nests each message's replies in it.
    fn add_with_replies(&mut self, line: u64, parent: Parent, mut message: Map<String, Value>) {
        let index = self.nodes.len();
        let replies = message.shift_remove("replies");
        self.nodes.push(Node { line, parent, entry: read_entry(message) });
        let Some(Value::Array(replies)) = replies else { return };
        for reply in replies {
            if let Value::Object(reply) = reply {
                self.add_with_replies(line, Parent::Node(index), reply);
            }
        }
    }

    /// One conversation for each message to the model that no later one follows. Answers that only differ from each
    /// other make no more, since the model writes the last turn itself.
    pub(in crate::prompts) fn finish(self) -> impl Iterator<Item = Assembled> {
        let parents: Vec<_> = self.nodes.iter().map(|node| self.parent_of(node)).collect();
        let order = self.reachable(&parents);
        let mut is_reached = vec![false; self.nodes.len()];
        let mut is_followed = vec![false; self.nodes.len()];
        for &index in order.iter().rev() {
            is_reached[index] = true;
            if let Some(parent) = parents[index] {
                is_followed[parent] |= is_followed[index] || self.nodes[index].asks();
            }
        }
        (0..self.nodes.len()).filter_map(move |index| {
            let node = &self.nodes[index];
            let recording = match &node.entry {
                Err(reason) => Err(reason.clone()),
                Ok(_) if !is_reached[index] => Err("the message that it follows is missing or bad".into()),
                Ok(_) if is_followed[index] => return None,
                Ok(_) if node.asks() || parents[index].is_none() => Ok(self.path_to(index, &parents)),
                Ok(_) => return None,
            };
            Some(Assembled { line: node.line, recording })
        })
    }

    fn parent_of(&self, node: &Node) -> Option<usize> {
        match &node.parent {
            Parent::None => None,
            Parent::Node(index) => Some(*index),
            Parent::Id(id) => self.node_by_id.get(id).copied(),
        }
    }

    /// The sound messages that a root leads to, each after its parent.
    fn reachable(&self, parents: &[Option<usize>]) -> Vec<usize> {
        let mut children = vec![Vec::new(); self.nodes.len()];
        let mut waiting = Vec::new();
        for (index, node) in self.nodes.iter().enumerate().filter(|(_, node)| node.entry.is_ok()) {
            match parents[index] {
                Some(parent) => children[parent].push(index),
                None if matches!(node.parent, Parent::None) => waiting.push(index),
                None => {}
            }
        }
        let mut order = Vec::new();
        while let Some(index) = waiting.pop() {
            order.push(index);
            waiting.append(&mut children[index]);
        }
        order
    }

    fn path_to(&self, last: usize, parents: &[Option<usize>]) -> Recording {
        let path = std::iter::successors(Some(last), |&index| parents[index]);
        let mut entries: Vec<_> = path.filter_map(|index| self.nodes[index].entry.clone().ok()).collect();
        entries.reverse();
        Recording { entries, ..Recording::default() }
    }
}

impl Node {
    fn asks(&self) -> bool {
        self.entry.as_ref().is_ok_and(|entry| matches!(entry.role, Role::User | Role::Tool))
    }
}

fn is_in_tree(record: &Map<String, Value>) -> bool {
    record.contains_key(TREE_KEY) || PARENT_KEYS.iter().any(|key| record.contains_key(*key))
}

fn speaker(record: &Map<String, Value>) -> Option<&str> {
    ROLE_KEYS.iter().find_map(|key| record.get(*key)?.as_str())
}

/// The first of `keys` that holds an id, which is the same as text and as a number.
fn id(record: &Map<String, Value>, keys: &[&str]) -> Option<String> {
    keys.iter().find_map(|key| match record.get(*key)? {
        Value::String(text) if !text.trim().is_empty() => Some(text.trim().into()),
        // pandas makes floats of a column of numbers that has gaps.
        Value::Number(number) => Some(number.to_string().trim_end_matches(".0").into()),
        _ => None,
    })
}

fn read_entry(message: Map<String, Value>) -> Result<Entry, String> {
    let is_deleted =
        |flag: &Value| flag == true || flag.as_str().is_some_and(|text| text.eq_ignore_ascii_case("true"));
    if message.get(DELETED_KEY).is_some_and(is_deleted) {
        return Err("it is marked as deleted".into());
    }
    let speaker = speaker(&message).ok_or("a message has no `role`")?.to_owned();
    dialogue::read_message(&speaker, message)
}
