//! OpenRouter, by its documentation of August 2026.

use serde_json::Value;

use super::{Capabilities, Hosting, ServerApi, Signs};
use crate::chat::ChatAttempt;

pub(super) struct OpenRouter;

impl ServerApi for OpenRouter {
    fn name(&self) -> &'static str {
        "openrouter"
    }

    fn title(&self) -> &'static str {
        "OpenRouter"
    }

    fn recognises(&self, signs: &Signs<'_>) -> bool {
        signs.host == "openrouter.ai" || signs.card["top_provider"].is_object()
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            hosting: Hosting::Service,
            routes_providers: true,
            continues_turns: true,
            ..Capabilities::UNKNOWN
        }
    }

    /// A last message from the assistant is continued without being asked.
    fn chat_body(&self, attempt: &ChatAttempt) -> Value {
        let mut body = attempt.common_body(&["reasoning"]);
        attempt.restore_reasoning_details(&mut body);
        attempt.write_sampling(&mut body, Some(0));
        // The caller's own `reasoning` may hold more than we read of it, such as `exclude`.
        attempt.passthrough().forward_spellings(&["reasoning", "chat_template_kwargs"], &mut body);
        if let Some(thinks) = attempt.thinks() {
            body["reasoning"]["enabled"] = thinks.into();
        }
        // It takes an effort or a budget, but not both.
        if let Some(effort) = attempt.asked_effort() {
            body["reasoning"]["effort"] = if effort == "max" { "xhigh" } else { effort }.into();
        } else if let Some(budget) = attempt.thinking_budget() {
            body["reasoning"]["max_tokens"] = budget.into();
        }
        body
    }

    /// Its list of models is public, and so says nothing of our key.
    fn health_route(&self) -> Option<&'static str> {
        Some("/v1/key")
    }
}
