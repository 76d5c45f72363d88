//! Moonshot's own API, by its documentation and Kimi-Vendor-Verifier 3dad65a.

use serde_json::Value;

use super::{Capabilities, Hosting, ServerApi, Signs};
use crate::chat::{ChatAttempt, remove_field, simplify_tool_schemas};

pub(super) struct Moonshot;

impl ServerApi for Moonshot {
    fn name(&self) -> &'static str {
        "moonshot"
    }

    fn title(&self) -> &'static str {
        "Moonshot"
    }

    fn recognises(&self, signs: &Signs<'_>) -> bool {
        matches!(signs.host, "api.moonshot.ai" | "api.moonshot.cn") || signs.card["owned_by"] == "moonshot"
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            hosting: Hosting::Service,
            forces_calls: false,
            fixed_sampling: true,
            takes_files: false,
            continues_turns: true,
            token_limit_field: "max_completion_tokens",
            ..Capabilities::UNKNOWN
        }
    }

    fn chat_body(&self, attempt: &ChatAttempt) -> Value {
        let mut body = attempt.common_body(&["reasoning_content"]);
        if let Some(limit) = remove_field(&mut body, "max_tokens") {
            body[self.capabilities().token_limit_field] = limit;
        }
        remove_field(&mut body, "parallel_tool_calls");
        simplify_tool_schemas(&mut body);
        write_thinking(attempt, &mut body);

        let Some(messages) = body["messages"].as_array_mut() else { return body };
        for message in messages.iter_mut().filter(|message| message["tool_calls"].is_array()) {
            complete_calling_turn(message, attempt.thinks() != Some(false));
        }
        if let Some(prefill) = messages.last_mut().filter(|_| attempt.has_prefill()) {
            prefill["partial"] = true.into();
        }
        body
    }
}

fn write_thinking(attempt: &ChatAttempt, body: &mut Value) {
    attempt.passthrough().forward_spellings(&["thinking"], body);
    if let Some(thinks) = attempt.thinks() {
        body["thinking"]["type"] = if thinks { "enabled" } else { "disabled" }.into();
    }
    if let Some(effort) = attempt.model_effort() {
        body["reasoning_effort"] = effort.clone();
    }
}

/// It refuses a turn with calls if that has empty content, or no reasoning while thinking is on.
fn complete_calling_turn(message: &mut Value, thinks: bool) {
    if message["content"].as_str().is_some_and(|text| text.trim().is_empty()) {
        remove_field(message, "content");
    }
    if thinks && message["reasoning_content"].is_null() {
        message["reasoning_content"] = " ".into();
    }
}
