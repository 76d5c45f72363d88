//! Any other server with OpenAI's chat API. We don't know what it reads, so it gets the caller's own spellings.

use serde_json::Value;

use super::{Capabilities, ServerApi, Signs};
use crate::chat::{ChatAttempt, remove_field};

/// The ways in which callers switch thinking.
const THINKING_FIELDS: [&str; 5] =
    ["thinking", "reasoning", "reasoning_effort", "enable_thinking", "chat_template_kwargs"];

pub(super) struct OpenAi;

impl ServerApi for OpenAi {
    fn name(&self) -> &'static str {
        "openai"
    }

    fn title(&self) -> &'static str {
        "an OpenAI-compatible server"
    }

    fn recognises(&self, _: &Signs<'_>) -> bool {
        true
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::UNKNOWN
    }

    fn chat_body(&self, attempt: &ChatAttempt) -> Value {
        let mut body = match attempt.learned_reasoning_field() {
            Some(field) => attempt.common_body(&[field]),
            None => attempt.common_body(&["reasoning_content", "reasoning"]),
        };
        attempt.restore_reasoning_details(&mut body);
        attempt.write_sampling(&mut body, None);

        let passthrough = attempt.passthrough();
        if passthrough.has_spelling(&["max_completion_tokens"])
            && let Some(limit) = remove_field(&mut body, "max_tokens")
        {
            body["max_completion_tokens"] = limit;
        }
        passthrough.forward_spellings(&["continue_final_message", "add_generation_prompt"], &mut body);
        if passthrough.has_spelling(&THINKING_FIELDS) {
            passthrough.forward_spellings(&THINKING_FIELDS, &mut body);
        } else if attempt.asked_effort().is_none() {
            attempt.write_template_variables(&mut body);
        }
        write_effort(attempt, &mut body);
        body
    }
}

/// The standard field is likelier to be taken than template variables.
fn write_effort(attempt: &ChatAttempt, body: &mut Value) {
    let is_spelled_otherwise =
        body["reasoning_effort"].is_null() && attempt.passthrough().has_spelling(&THINKING_FIELDS);
    if attempt.was_effort_refused() {
        remove_field(body, "reasoning_effort");
    } else if let Some(asked) = attempt.asked_effort().filter(|_| !is_spelled_otherwise) {
        body["reasoning_effort"] = attempt.model_effort().cloned().unwrap_or_else(|| asked.into());
    }
}
