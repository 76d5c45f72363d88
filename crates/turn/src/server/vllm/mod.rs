//! vLLM.

mod hidden_states;
mod tokens;

use std::sync::Arc;

use futures_util::future::BoxFuture;
use serde_json::Value;

use super::{
    Capabilities, Description, HiddenStatesApi, PromptIds, ServedModel, Server, ServerApi, Signs, Version,
    prompt_ids::tokenize,
};
use crate::{Backend, Endpoint, Error, chat::ChatAttempt};

/// The first version with both `return_token_ids` and `structured_outputs`.
const OLDEST_WITH_TOKEN_MODE: Version = Version(0, 11, 0);
/// Before it, `min_tokens` is refused under speculative decoding. See `vllm/sampling_params.py`.
const OLDEST_SUPPORTED: Version = Version(0, 17, 0);

pub(super) struct Vllm;

impl ServerApi for Vllm {
    fn name(&self) -> &'static str {
        "vllm"
    }

    fn title(&self) -> &'static str {
        "vLLM"
    }

    fn recognises(&self, signs: &Signs<'_>) -> bool {
        signs.card["owned_by"] == "vllm"
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { draft_counters: true, ..Capabilities::ENGINE }
    }

    fn chat_body(&self, attempt: &ChatAttempt) -> Value {
        // Older versions read the first name and newer ones the second, and each ignores the other.
        let mut body = attempt.common_body(&["reasoning_content", "reasoning"]);
        attempt.write_sampling(&mut body, Some(0));
        attempt.write_template_variables(&mut body);
        if let Some(budget) = attempt.thinking_budget() {
            body["thinking_token_budget"] = budget.into();
        }
        if attempt.has_prefill() {
            body["continue_final_message"] = true.into();
            body["add_generation_prompt"] = false.into();
        }
        body
    }

    fn backend(&self, server: &Server, model: &ServedModel) -> Option<Arc<dyn Backend>> {
        Some(Arc::new(tokens::VllmBackend::new(server, model)))
    }

    fn describe<'a>(
        &self,
        endpoint: &'a Endpoint,
        _: &'a [Value],
    ) -> BoxFuture<'a, Result<Description, Error>> {
        Box::pin(async {
            let answer = endpoint.get("/version").await.unwrap_or_default();
            Ok(describe_version(answer["version"].as_str().and_then(Version::read)))
        })
    }

    fn prompt_ids<'a>(
        &self,
        endpoint: &'a Endpoint,
        chat_body: &'a Value,
    ) -> BoxFuture<'a, Option<PromptIds>> {
        Box::pin(tokenize(endpoint, chat_body))
    }

    fn drafter_flags(&self) -> Option<&'static str> {
        Some("--speculative-config")
    }

    fn hidden_states(&self) -> Option<&'static dyn HiddenStatesApi> {
        Some(&Self)
    }

    fn health_route(&self) -> Option<&'static str> {
        Some("/health")
    }
}

fn describe_version(version: Option<Version>) -> Description {
    let mut description = Description { version, ..Description::default() };
    let Some(version) = version else { return description };
    if version < OLDEST_WITH_TOKEN_MODE {
        description.no_token_mode =
            Some(format!("it needs vLLM {OLDEST_WITH_TOKEN_MODE} or later, and the upstream is {version}"));
    }
    if version < OLDEST_SUPPORTED {
        description.warning = Some(format!(
            "vLLM {version} is older than {OLDEST_SUPPORTED}, the oldest that is supported: under speculative decoding \
             it cannot be kept from ending a turn empty. Upgrade it"
        ));
    }
    description
}
