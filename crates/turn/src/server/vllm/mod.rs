//! vLLM.

mod hidden_states;
mod tokens;

use std::sync::Arc;

use futures_util::future::BoxFuture;
use serde_json::Value;

use super::{
    Capabilities, Description, HiddenStatesApi, PromptIds, ServedModel, Server, ServerApi, Settings, Signs,
    Version, prompt_ids::tokenize,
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

    /// `/server_info` has more, but only in development mode.
    fn settings<'a>(&self, endpoint: &'a Endpoint) -> BoxFuture<'a, Settings> {
        Box::pin(async {
            let version = endpoint.get("/version").await.unwrap_or_default();
            let metrics = endpoint.get_text("/metrics").await.unwrap_or_default();
            let mut settings = Settings::of_version(&version["version"]);
            for name in ["cache_dtype", "block_size", "enable_prefix_caching"] {
                settings.values.extend(cache_setting(&metrics, name).map(|value| (name.into(), value)));
            }
            settings
        })
    }

    fn cache_hit_counter<'a>(&self, endpoint: &'a Endpoint) -> BoxFuture<'a, Option<u64>> {
        Box::pin(async { sum_cache_hits(&endpoint.get_text("/metrics").await.ok()?) })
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

/// A label of `vllm:cache_config_info`, whose values are Python's `str` (`metrics_info` in vllm/config/cache.py).
fn cache_setting(metrics: &str, name: &str) -> Option<Value> {
    let labels = metrics.lines().find_map(|line| line.strip_prefix("vllm:cache_config_info{"))?;
    let quoted = labels.split(',').find_map(|label| label.strip_prefix(name)?.strip_prefix("=\""))?;
    let (text, _) = quoted.split_once('"')?;
    Some(serde_json::from_str(&text.to_lowercase()).unwrap_or_else(|_| text.into()))
}

/// The tokens that its engines found in their own caches or through a KV connector (vllm/v1/metrics/loggers.py).
fn sum_cache_hits(metrics: &str) -> Option<u64> {
    const COUNTERS: [&str; 2] = ["vllm:prefix_cache_hits_total{", "vllm:external_prefix_cache_hits_total{"];
    let samples = metrics.lines().filter(|line| COUNTERS.iter().any(|name| line.starts_with(name)));
    let counts = samples.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok());
    counts.map(|count| count as u64).reduce(u64::saturating_add)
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
