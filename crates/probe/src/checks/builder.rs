//! Writes the checks' requests in a target's dialect.

use std::sync::Arc;

use serde_json::{Map, Value, json};
use truetoken_codec::{Conversation, Message, Role, Tool, ToolCall};
use truetoken_turn::Request;

use crate::{
    Options, Target,
    api::{Api, Opening},
    profile::Profile,
};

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

    /// The greeting in the Messages or Responses API.
    pub(crate) fn greeting_in(&self, api: Api) -> Option<Value> {
        self.translated(api, &self.question(GREETING, &[]))
    }

    pub(crate) fn call_request(&self) -> Arc<Value> {
        self.body(self.question(LIST_FILES, &[glob()])).into()
    }

    /// A conversation of one question, after the user's own system message if there is one.
    pub(crate) fn question(&self, question: &str, tools: &[Tool]) -> Conversation {
        let mut messages = Vec::new();
        if let Some(system) = &self.options.system {
            messages.push(Message::new(Role::System, system));
        }
        messages.push(Message::new(Role::User, question));
        Conversation { messages, tools: tools.into(), ..Conversation::default() }
    }

    /// Like [`RequestBuilder::question`], with `prompt` at the very start of the system message.
    pub(crate) fn instructed(&self, prompt: &str, question: &str, tools: &[Tool]) -> Conversation {
        let system = match &self.options.system {
            Some(users_own) => format!("{prompt} {users_own}"),
            None => prompt.into(),
        };
        let messages = vec![Message::new(Role::System, system), Message::new(Role::User, question)];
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

    /// `tokens`, or as many as fit the context. Three eighths of that are left for the turn, and for a vocabulary
    /// that needs more tokens than we reckon.
    pub(super) fn fitted(&self, tokens: usize) -> usize {
        const FEWEST_BYTES_PER_TOKEN: usize = 3;
        let Some(context) = self.target.context() else { return tokens };
        let system = self.options.system.as_ref().map_or(0, |text| text.len() / FEWEST_BYTES_PER_TOKEN);
        tokens.min((context / 8 * 5).saturating_sub(system))
    }

    /// After a long prompt, the turn gets at most a quarter of the context.
    pub(crate) fn body_for_length(&self, conversation: Conversation, is_long: bool) -> Value {
        let room = self.target.context().filter(|_| is_long).map_or(usize::MAX, |context| context / 4);
        self.body_with_limit(conversation, self.profile.max_tokens.min(room))
    }

    /// The first request of a conversation in the Messages or Responses API.
    pub(crate) fn translated(&self, api: Api, conversation: &Conversation) -> Option<Value> {
        api.first_request(&Opening {
            model: &self.target.model,
            conversation,
            max_tokens: self.profile.max_tokens,
            thinks: self.profile.reasons && self.options.max_tokens.is_none(),
        })
    }

    /// For a request of which only the prompt matters. Some hosts refuse a smaller limit.
    pub(crate) fn body_to_count(&self, conversation: Conversation) -> Value {
        self.body_with_limit(conversation, 16)
    }

    pub(super) fn body_with_limit(&self, conversation: Conversation, max_tokens: usize) -> Value {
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
