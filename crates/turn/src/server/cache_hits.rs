//! How much of a prompt a server found in its prefix cache. By default, vLLM and SGLang leave that out of `usage`.

use serde_json::Value;

use super::Server;
use crate::{Exchange, Usage};

impl Server {
    /// Has a chat request ask for what [`Server::cache_hits_in`] reads.
    pub fn ask_for_cache_hits(&self, chat_body: &mut Value) {
        self.dialect.0.ask_for_cache_hits(chat_body);
    }

    /// The cached tokens of the prompt that this answers, if the answer says.
    pub fn cache_hits_in(&self, exchange: &Exchange) -> Option<u64> {
        let in_usage = exchange.usage.as_ref().and_then(Usage::cached_tokens);
        in_usage.or_else(|| self.dialect.0.cache_hits_in(&exchange.events, &self.description))
    }

    /// The cached tokens of all its requests so far, if it counts them.
    pub async fn cache_hit_counter(&self) -> Option<u64> {
        self.dialect.0.cache_hit_counter(&self.endpoint).await
    }
}
