//! What a caller sends to a model: messages, tools and the switches of the template.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

/// Everything that decides a prompt.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Conversation {
    /// The history, oldest first.
    pub messages: Vec<Message>,
    /// The tools that the model may call.
    pub tools: Vec<Tool>,
    /// Whether the model should reason first. `None` leaves it to the model's template.
    pub thinking: Option<bool>,
    /// Further template variables, such as `preserve_thinking`.
    pub variables: Map<String, Value>,
}

impl Conversation {
    /// Every tool that the model may call: `tools`, then those that messages declare in a `tools` field of their
    /// own, as Kimi K3's do. Of two with one name, the later declaration takes the earlier's place.
    pub fn declared_tools(&self) -> Vec<Tool> {
        let mut tools = self.tools.clone();
        let mut places: HashMap<String, usize> =
            tools.iter().map(|tool| tool.name().into()).zip(0..).collect();
        let declarations = self.messages.iter().filter_map(|message| message.extra.get("tools")?.as_array());
        for tool in declarations.flatten().cloned().filter_map(Tool::new) {
            match places.entry(tool.name().into()) {
                Entry::Occupied(place) => tools[*place.get()] = tool,
                Entry::Vacant(place) => {
                    place.insert(tools.len());
                    tools.push(tool);
                }
            }
        }
        tools
    }
}

/// Who wrote a message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// The operator. Open models know no `developer` role, so that name reads as this one.
    #[serde(alias = "developer")]
    System,
    /// The person or agent that asks.
    #[default]
    User,
    /// The model.
    Assistant,
    /// The result of a call.
    Tool,
}

/// One message of a conversation.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Message {
    /// Who wrote it.
    pub role: Role,
    /// Its visible parts. Plain text is one part, and no text is none.
    pub content: Vec<Part>,
    /// The speaker's name, which some templates print in place of the role.
    pub name: Option<String>,
    /// An assistant's reasoning, whichever field it came in.
    pub reasoning: Option<String>,
    /// An assistant's calls.
    pub tool_calls: Vec<ToolCall>,
    /// The call that a tool message answers.
    pub tool_call_id: Option<String>,
    /// Fields that we don't know, kept for servers that do.
    pub extra: Map<String, Value>,
}

/// A piece of a message's content.
#[derive(Clone, Debug, PartialEq)]
pub enum Part {
    /// Text, with any fields beside it that we don't know, such as `cache_control`.
    Text(String, Map<String, Value>),
    /// An image or other attachment, in the chat API's form. Only a server can turn it into tokens.
    Media(Value),
}

/// A call that the model made.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ToolCall {
    /// The id that pairs the call with its result.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// JSON text, byte for byte as it was written.
    pub arguments: String,
}

/// A tool's declaration in the chat API's form, kept whole because templates print all of it.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(transparent)]
pub struct Tool(Arc<Value>);

impl Tool {
    /// Wraps `{"type": "function", "function": {"name": …}}`. Returns `None` if it names no function.
    pub fn new(declaration: Value) -> Option<Self> {
        let named = declaration["function"]["name"].as_str().is_some_and(|name| !name.is_empty());
        named.then(|| Self(Arc::new(declaration)))
    }

    /// The name that calls use.
    pub fn name(&self) -> &str {
        self.0["function"]["name"].as_str().unwrap_or_default()
    }

    /// The JSON Schema of the arguments, if one was given.
    pub fn parameters(&self) -> Option<&Value> {
        self.0["function"].get("parameters").filter(|schema| !schema.is_null())
    }

    /// Whether the caller counts on arguments that fit the schema.
    pub fn is_strict(&self) -> bool {
        self.0["function"]["strict"] == true
    }

    /// The function's declaration on one line, as templates print it.
    pub fn function_text(&self) -> String {
        crate::template::json_text(&self.0["function"])
    }

    /// The declaration as it was given.
    pub fn as_json(&self) -> &Value {
        &self.0
    }
}

impl Part {
    /// A part of text alone.
    pub fn text(text: impl Into<String>) -> Self {
        Self::Text(text.into(), Map::new())
    }

    pub(crate) fn to_json(&self) -> Value {
        match self {
            Self::Text(text, extra) => {
                let mut part = extra.clone();
                part.extend([("type".into(), "text".into()), ("text".into(), text.as_str().into())]);
                part.into()
            }
            Self::Media(part) => part.clone(),
        }
    }
}

impl Message {
    /// A message of text alone.
    pub fn new(role: Role, text: impl Into<String>) -> Self {
        let text = text.into();
        let content = if text.is_empty() { Vec::new() } else { vec![Part::text(text)] };
        Self { role, content, ..Self::default() }
    }

    /// The text parts, joined with nothing between them.
    pub fn text(&self) -> String {
        let texts = self.content.iter().filter_map(|part| match part {
            Part::Text(text, _) => Some(text.as_str()),
            Part::Media(_) => None,
        });
        texts.collect()
    }

    /// Whether any part is an image or other attachment.
    pub fn has_media(&self) -> bool {
        self.content.iter().any(|part| matches!(part, Part::Media(_)))
    }

    /// The chat API's form, with reasoning under `reasoning_content`.
    ///
    /// Nothing in it is null, which several templates would print as `None`.
    pub fn to_json(&self) -> Map<String, Value> {
        let only_text =
            self.content.iter().all(|part| matches!(part, Part::Text(_, extra) if extra.is_empty()));
        let content =
            if only_text { self.text().into() } else { self.content.iter().map(Part::to_json).collect() };
        let mut message = Map::from_iter([("role".into(), json!(self.role)), ("content".into(), content)]);
        let optional = [
            ("name", &self.name),
            ("reasoning_content", &self.reasoning),
            ("tool_call_id", &self.tool_call_id),
        ];
        message.extend(
            optional.into_iter().filter_map(|(key, value)| Some((key.into(), value.clone()?.into()))),
        );
        if !self.tool_calls.is_empty() {
            message.insert("tool_calls".into(), self.tool_calls.iter().map(ToolCall::to_json).collect());
        }
        message.extend(self.extra.clone());
        message
    }
}

impl ToolCall {
    /// The chat API's form.
    pub fn to_json(&self) -> Value {
        json!({"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}})
    }
}
