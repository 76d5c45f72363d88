//! SGLang behind its routers: SMG 1.13.0, and sglang-router 0.3.2 before it.
//!
//! Both forward `/generate`, and ask a worker for `/get_model_info`. Only SMG asks one for its context.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use serde_json::Value;

use super::{Capabilities, Description, ServedModel, Server, ServerApi, Settings, Signs, sglang::Sglang};
use crate::{Backend, Endpoint, Error, chat::ChatAttempt};

pub(super) struct SglangRouter;

impl ServerApi for SglangRouter {
    fn name(&self) -> &'static str {
        "sglang-router"
    }

    fn title(&self) -> &'static str {
        "SGLang behind a router"
    }

    fn recognises(&self, signs: &Signs<'_>) -> bool {
        signs.card["owned_by"] == "self_hosted" || signs.card["owned_by"] == "local"
    }

    /// Other servers say the same of their models, and these routers may have other workers.
    fn is_confirmed_by(&self, description: &Description) -> bool {
        description.source.is_some()
    }

    fn capabilities(&self) -> Capabilities {
        Sglang.capabilities()
    }

    fn chat_body(&self, attempt: &ChatAttempt) -> Value {
        Sglang.chat_body(attempt)
    }

    fn backend(&self, server: &Server, model: &ServedModel) -> Option<Arc<dyn Backend>> {
        Sglang.backend(server, model)
    }

    fn describe<'a>(
        &self,
        endpoint: &'a Endpoint,
        cards: &'a [Value],
    ) -> BoxFuture<'a, Result<Description, Error>> {
        let of_worker = Sglang.describe(endpoint, cards);
        // They rebuild the request, without `structural_tag` and these. See `GenerateRequest` in their `protocols`.
        let is_smg = cards.first().is_some_and(|card| card["owned_by"] == "self_hosted");
        let dropped_fields: &[&str] = if is_smg { &["logit_bias"] } else { &["logit_bias", "cache_salt"] };
        Box::pin(async move {
            Ok(Description { takes_whitespace_limit: false, dropped_fields, ..of_worker.await? })
        })
    }

    fn settings<'a>(&self, endpoint: &'a Endpoint) -> BoxFuture<'a, Settings> {
        Sglang.settings(endpoint)
    }

    /// Their `/health` speaks only for the router.
    fn health_route(&self) -> Option<&'static str> {
        Some("/readiness")
    }
}
