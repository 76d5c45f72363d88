//! Writes the checks' requests in a target's dialect.

use std::sync::Arc;

use serde_json::{Map, Value, json};
use truetoken_codec::{Conversation, Message, Role, Tool, ToolCall};
use truetoken_turn::Request;

use crate::{Options, Target, profile::Profile};

pub(super) const GREETING: &str = r#"Say "hello there""#;
pub(super) const LIST_FILES: &str = "What files are in the current directory?";

/// Builds request bodies that suit one target and the user's options.
#[derive(Clone, Copy)]
pub(crate) struct RequestBuilder<'a> {
    pub(crate) target: &'a Target,
    pub(crate) profile: &'a Profile,
    pub(crate) options: &'a Options,
}

impl RequestBuilder<'_> {
    pub(crate) fn greeting(&self) -> Arc<Value> {
        self.body(self.question(GREETING, &[])).into()
    }

    pub(crate) fn call_request(&self) -> Arc<Value> {
        self.body(self.question(LIST_FILES, &[glob()])).into()
    }

    /// A conversation of one question, after the user's own system message if there is one.
    pub(super) fn question(&self, question: &str, tools: &[Tool]) -> Conversation {
        let mut messages = Vec::new();
        if let Some(system) = &self.options.system {
            messages.push(Message::new(Role::System, system));
        }
        messages.push(Message::new(Role::User, question));
        Conversation { messages, tools: tools.into(), ..Conversation::default() }
    }

    /// Like [`RequestBuilder::question`], after the model has listed the Rust files in a call of this id.
    pub(super) fn after_a_call(&self, question: &str, tools: &[Tool], id: &str) -> Conversation {
        let call =
            ToolCall { id: id.into(), name: "glob".into(), arguments: r#"{"pattern": "*.rs"}"#.into() };
        let reasoning = self.profile.reasons.then(|| "I should use the glob function.".into());
        let mut conversation = self.question(question, tools);
        conversation.messages.extend([
            Message { role: Role::Assistant, reasoning, tool_calls: vec![call], ..Message::default() },
            Message { tool_call_id: Some(id.into()), ..Message::new(Role::Tool, "src/main.rs") },
        ]);
        conversation
    }

    /// Sampling is left to the server, as agents leave it.
    pub(crate) fn body(&self, conversation: Conversation) -> Value {
        self.body_with_limit(conversation, self.profile.max_tokens)
    }

    pub(crate) fn body_with_limit(&self, conversation: Conversation, max_tokens: usize) -> Value {
        let mut request = Request::default();
        request.conversation = conversation;
        request.max_tokens = Some(max_tokens);
        self.target.server.chat_body(&self.target.model, &request)
    }
}

pub(super) fn glob() -> Tool {
    tool("glob", "Find files by pattern", "string", &["pattern"])
}

pub(super) fn read_file() -> Tool {
    tool("read_file", "Read a file", "string", &["path"])
}

pub(super) fn write_file() -> Tool {
    tool("write_file", "Write a file", "string", &["path", "content"])
}

pub(super) fn web_search() -> Tool {
    tool("web-search", "Search the web", "string", &["query"])
}

pub(super) fn get_weather() -> Tool {
    tool("get_weather", "Get the weather in a city", "string", &["city"])
}

pub(super) fn add() -> Tool {
    tool("add", "Add two numbers", "integer", &["a", "b"])
}

/// A tool whose parameters are all required, and all of the JSON type `kind`.
fn tool(name: &str, description: &str, kind: &str, parameters: &[&str]) -> Tool {
    let properties: Map<_, _> = parameters.iter().map(|&name| (name.into(), json!({"type": kind}))).collect();
    let schema = json!({"type": "object", "properties": properties, "required": parameters});
    let function = json!({"name": name, "description": description, "parameters": schema});
    Tool::new(json!({"type": "function", "function": function})).expect("a tool with a name")
}
