//! ik_llama.cpp, a fork of llama.cpp, as of 8337e4c.
//!
//! Its `/completion` returns no ids and leaves markers out of the text (`examples/server/`), so it has no token mode.

use futures_util::future::BoxFuture;
use serde_json::Value;

use super::{Capabilities, Description, PromptIds, ServerApi, Settings, Signs, llama_cpp::LlamaCpp};
use crate::{Endpoint, Error, chat::ChatAttempt};

pub(super) struct IkLlamaCpp;

impl ServerApi for IkLlamaCpp {
    fn name(&self) -> &'static str {
        "ik_llama.cpp"
    }

    fn title(&self) -> &'static str {
        "ik_llama.cpp"
    }

    /// It claims to be llama.cpp, whose cards have no `max_model_len`. A proxy may replace the header.
    fn recognises(&self, signs: &Signs<'_>) -> bool {
        signs.software == "ik_llama.cpp"
            || (LlamaCpp.recognises(signs) && signs.card["max_model_len"].is_u64())
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { token_ids: false, draft_counters: false, ..LlamaCpp.capabilities() }
    }

    fn chat_body(&self, attempt: &ChatAttempt) -> Value {
        LlamaCpp.chat_body(attempt)
    }

    fn describe<'a>(
        &self,
        endpoint: &'a Endpoint,
        cards: &'a [Value],
    ) -> BoxFuture<'a, Result<Description, Error>> {
        LlamaCpp.describe(endpoint, cards)
    }

    fn prompt_ids<'a>(
        &self,
        endpoint: &'a Endpoint,
        chat_body: &'a Value,
    ) -> BoxFuture<'a, Option<PromptIds>> {
        LlamaCpp.prompt_ids(endpoint, chat_body)
    }

    fn settings<'a>(&self, endpoint: &'a Endpoint) -> BoxFuture<'a, Settings> {
        LlamaCpp.settings(endpoint)
    }

    fn health_route(&self) -> Option<&'static str> {
        LlamaCpp.health_route()
    }

    fn tokenize_body(&self, model: &str, text: &str) -> Value {
        LlamaCpp.tokenize_body(model, text)
    }
}
