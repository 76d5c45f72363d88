//! Reads Codex's session files, `~/.codex/sessions/YEAR/MONTH/DAY/rollout-*.jsonl`, as version 0.177 writes them.
//!
//! Their `response_item` lines are the `input` of a Responses request. Most other lines only repeat those.

use serde_json::{Map, Value, json};
use truetoken_gateway::RecordedApi;

use super::{Assembled, opening_text, with_called_tools};
use crate::prompts::request;

const LINE_TYPES: [&str; 5] = ["session_meta", "response_item", "event_msg", "turn_context", "compacted"];
/// How the messages begin that Codex writes in the user's name.
const OWN_MESSAGES: [&str; 5] =
    ["<environment_context>", "<user_instructions>", "<turn_aborted>", "<skill>", "# AGENTS.md instructions"];

#[derive(Default)]
pub(in crate::prompts) struct CodexLog {
    has_begun: bool,
    instructions: Value,
    /// The history since the session began or was last compacted, and the line on which that was.
    items: Vec<Value>,
    first_line: u64,
}

impl CodexLog {
    pub(in crate::prompts) fn takes(&self, record: &Value) -> bool {
        let is_known = |kind| self.has_begun || LINE_TYPES.contains(&kind);
        record.get("payload").is_some() && record["type"].as_str().is_some_and(is_known)
    }

    /// Returns the conversation that this line ends, if any.
    pub(in crate::prompts) fn add(&mut self, line: u64, mut record: Value) -> Option<Assembled> {
        if !std::mem::replace(&mut self.has_begun, true) {
            self.first_line = line;
        }
        let payload = record["payload"].take();
        match record["type"].as_str()? {
            "response_item" => self.items.push(payload),
            "session_meta" => {
                let ended = self.restart(line, Vec::new());
                self.instructions = payload["base_instructions"]["text"].clone();
                return ended;
            }
            "compacted" => {
                let summary = json!({"role": "user", "content": payload["message"]});
                let history = payload["replacement_history"].as_array().cloned();
                return self.restart(line, history.unwrap_or_else(|| vec![summary]));
            }
            "event_msg" if payload["type"] == "thread_rolled_back" => {
                self.roll_back(payload["num_turns"].as_u64()?)
            }
            _ => {}
        }
        None
    }

    pub(in crate::prompts) fn finish(mut self) -> Option<Assembled> {
        self.restart(0, Vec::new())
    }

    /// Forgets the user's last `turns` messages, with all that followed them.
    fn roll_back(&mut self, turns: u64) {
        for _ in 0..turns {
            let Some(turn) = self.items.iter().rposition(is_typed_by_user) else { return };
            self.items.truncate(turn);
        }
    }

    /// Goes on from `history`, and returns the conversation until now, if the user asked anything in it.
    fn restart(&mut self, line: u64, history: Vec<Value>) -> Option<Assembled> {
        let mut items = std::mem::replace(&mut self.items, history);
        let line = std::mem::replace(&mut self.first_line, line);
        while items.pop_if(|item| is_context(item)).is_some() {}
        if items.is_empty() {
            return None;
        }
        let mut request = Map::new();
        request.insert("instructions".into(), self.instructions.clone());
        request.insert("input".into(), items.into());
        Some(Assembled {
            line,
            recording: request::read(RecordedApi::Responses, request).map(with_called_tools),
        })
    }
}

fn is_typed_by_user(item: &Value) -> bool {
    item["role"] == "user" && !is_context(item)
}

/// Whether Codex added a message itself, so that it asks for no answer.
fn is_context(item: &Value) -> bool {
    let is_own = OWN_MESSAGES.iter().any(|start| opening_text(item).starts_with(start));
    item["role"] == "developer" || (item["role"] == "user" && is_own)
}
