//! A request as the scripted server received it, read the way that server reads it.

use axum::http::HeaderMap;
use serde_json::Value;

use super::Server;

/// One request to a scripted server.
#[derive(Clone, Debug)]
pub struct Request {
    /// The server that received it.
    pub server: Server,
    /// The path, with any query.
    pub route: String,
    /// Its headers.
    pub headers: HeaderMap,
    /// The JSON body, or null.
    pub body: Value,
    /// How many requests the current script answered before this one.
    pub number: usize,
    /// The prompt's ids in token mode; empty otherwise.
    pub prompt_ids: Vec<u32>,
    /// Those ids, decoded.
    pub prompt: String,
}

impl Request {
    /// Whether it came to `/v1/chat/completions`.
    pub fn is_chat(&self) -> bool {
        self.route == "/v1/chat/completions"
    }

    /// Whether it asks for a stream.
    pub fn is_streamed(&self) -> bool {
        self.body["stream"] == true
    }

    /// The object that holds the sampling values.
    pub fn sampling(&self) -> &Value {
        if self.route == "/generate" { &self.body["sampling_params"] } else { &self.body }
    }

    /// The seed, if sent under the name that the server reads.
    pub fn seed(&self) -> Option<i64> {
        self.sampling()[if self.route == "/generate" { "sampling_seed" } else { "seed" }].as_i64()
    }

    /// The most tokens that the server will write, its default included. `None` is up to the context.
    pub fn limit(&self) -> Option<usize> {
        match self.route.as_str() {
            "/generate" => self.count_under(&["max_new_tokens"], Some(128)),
            "/v1/completions" => self.count_under(&["max_tokens"], Some(16)),
            "/completion" => self.count_under(&["n_predict", "max_tokens"], None),
            _ => self.count_under(&["max_completion_tokens", "max_tokens"], None),
        }
    }

    /// The count under the first of these names that was sent. A null there overrides `default`.
    fn count_under(&self, names: &[&str], default: Option<usize>) -> Option<usize> {
        match names.iter().find_map(|name| self.sampling().get(name)) {
            Some(sent) => sent.as_u64().map(|count| count as usize),
            None => default,
        }
    }

    /// Whether the model cannot end its turn at once, or straight after one space.
    pub fn bars_stopping(&self) -> bool {
        match self.server {
            Server::LlamaCpp => self.body["grammar"].as_str().is_some_and(|text| text.contains("root")),
            // SGLang bars the ids listed here and the tokenizer's `[EOS]`, which is not Kimi's end of turn.
            server if server.is_sglang() => {
                self.sampling()["min_new_tokens"].as_u64() >= Some(2)
                    && self.sampling()["stop_token_ids"][0].is_u64()
            }
            _ => self.sampling()["min_tokens"].as_u64() >= Some(2),
        }
    }

    /// The JSON schema that constrains the output in token mode.
    pub fn schema(&self) -> Option<Value> {
        let schema = match self.route.as_str() {
            "/v1/completions" => &self.body["structured_outputs"]["json"],
            _ => &self.sampling()["json_schema"],
        };
        match schema {
            Value::Null => None,
            Value::String(text) => serde_json::from_str(text).ok(),
            schema => Some(schema.clone()),
        }
    }

    /// The grammar that constrains the output in token mode.
    pub fn grammar(&self) -> Option<&str> {
        match self.route.as_str() {
            "/v1/completions" => self.body["structured_outputs"]["grammar"].as_str(),
            "/generate" => self.sampling()["ebnf"].as_str(),
            _ => self.body["grammar"].as_str(),
        }
    }

    /// Whether Kimi's prompt opens `<think>`, by the one switch that this server follows in chat mode.
    pub fn thinks(&self) -> bool {
        let body = &self.body;
        match self.server {
            Server::Moonshot => body["thinking"]["type"] != "disabled",
            Server::OpenRouter => {
                body["reasoning"]["enabled"] != false && body["reasoning"]["effort"] != "none"
            }
            _ => body["chat_template_kwargs"]["thinking"] != false,
        }
    }

    /// The chat messages.
    pub fn messages(&self) -> &[Value] {
        self.body["messages"].as_array().map_or(&[], Vec::as_slice)
    }

    /// The reasoning of each assistant message, as far as it is under a name that this server reads.
    pub fn history_reasoning(&self) -> Vec<Option<&str>> {
        let names: &[&str] = match self.server {
            server if server.is_vllm() => &["reasoning", "reasoning_content"],
            Server::Sglang | Server::SglangIncremental | Server::OpenRouter => {
                &["reasoning_content", "reasoning"]
            }
            _ => &["reasoning_content"],
        };
        let turns = self.messages().iter().filter(|message| message["role"] == "assistant");
        turns.map(|turn| names.iter().find_map(|name| turn[name].as_str())).collect()
    }

    /// Whether tools are declared and `tool_choice` lets the model use them.
    pub(super) fn allows_calls(&self) -> bool {
        self.body["tools"][0].is_object() && self.body["tool_choice"] != "none"
    }
}
