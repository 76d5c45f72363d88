//! A system prompt and a list of tools of a coding agent's size.
//!
//! The tools' schemas use what real agents and MCP servers send, and what templates and grammars choke on: `$ref`,
//! `anyOf`, lists of types, `pattern`, `format`, nested lists, no parameters, and a parameter called `type`.

use serde_json::{Value, json};
use truetoken_codec::Tool;

/// About what the tools and the prompt take without the list of files.
pub(super) const MIN_TOKENS: usize = 3000;
const TOKENS_PER_FILE: usize = 10;

const FOLDERS: [&str; 8] = ["api", "auth", "billing", "cache", "jobs", "search", "storage", "web"];
const SUBJECTS: [&str; 9] =
    ["account", "batch", "config", "event", "index", "order", "query", "report", "user"];
const ROLES: [&str; 7] = ["client", "error", "handler", "model", "parser", "store", "view"];

pub(super) fn tools() -> Vec<Tool> {
    include_str!("tools.jsonl").lines().map(tool).collect()
}

fn tool(line: &str) -> Tool {
    let function: Value = serde_json::from_str(line).expect("a function in JSON");
    Tool::new(json!({"type": "function", "function": function})).expect("a tool with a name")
}

/// The prompt that comes to about `tokens` together with the tools.
pub(super) fn system_prompt(tokens: usize) -> String {
    let mut prompt = include_str!("prompt.md").to_owned();
    // The lists' lengths share no factor, so the paths differ.
    for number in 0..tokens.saturating_sub(MIN_TOKENS) / TOKENS_PER_FILE {
        let folder = FOLDERS[number % FOLDERS.len()];
        let subject = SUBJECTS[number % SUBJECTS.len()];
        let role = ROLES[number % ROLES.len()];
        prompt += &format!("- services/{folder}/lib/{subject}_{role}.py\n");
    }
    prompt
}
