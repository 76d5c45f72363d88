//! The ids that a server itself makes of a conversation.

use reqwest::Method;
use serde::Deserialize;
use serde_json::Value;

use super::Server;
use crate::Endpoint;

/// A prompt as the server's own template and tokenizer give it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PromptIds {
    /// The route that took the conversation.
    pub route: &'static str,
    /// The prompt.
    pub ids: Vec<u32>,
}

impl Server {
    /// The prompt for the `model`, `messages` and `tools` in `chat_body`, if the server shows it.
    pub async fn prompt_ids(&self, chat_body: &Value) -> Option<PromptIds> {
        self.dialect.0.prompt_ids(&self.endpoint, chat_body).await
    }
}

/// The answer of `/tokenize`, which takes messages in vLLM and SGLang, and only text in llama.cpp.
pub(super) async fn tokenize(endpoint: &Endpoint, body: &Value) -> Option<PromptIds> {
    const ROUTE: &str = "/tokenize";
    let answer = endpoint.look_up(endpoint.request(Method::POST, ROUTE).json(body)).await.ok()?;
    let ids = Vec::<u32>::deserialize(&answer["tokens"]).ok()?;
    (!ids.is_empty()).then_some(PromptIds { route: ROUTE, ids })
}
