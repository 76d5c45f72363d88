//! SGLang. Paths in comments are under `sglang/srt/` in version 1.0.1.

mod hidden_states;
mod tokens;

use std::sync::Arc;

use futures_util::future::BoxFuture;
use reqwest::Method;
use serde_json::{Map, Value, json};
use truetoken_codec::Family;

use super::{
    Capabilities, Description, DraftSummary, HiddenStatesApi, PromptIds, ServedModel, Server, ServerApi,
    Settings, Signs, Version,
    catalog::{if_present, positive, text},
    prompt_ids::tokenize,
};
use crate::{Backend, Endpoint, Error, Sampling, chat::ChatAttempt};

/// The oldest version whose `/generate` we have checked our client against.
const OLDEST_SUPPORTED: Version = Version(0, 5, 9);

/// The oldest that we have seen take a limit on whitespace with a request.
const OLDEST_WITH_WHITESPACE_LIMIT: Version = Version(1, 0, 1);

/// The oldest that we have seen answer `return_cached_tokens_details`.
const OLDEST_WITH_CACHE_DETAILS: Version = Version(1, 0, 1);

/// What a report keeps of `/server_info`. Its `launch_command` can hold keys, as can `api_key` in older versions.
const SETTINGS: &[&str] = &[
    "model_path",
    "tokenizer_path",
    "chat_template",
    "trust_remote_code",
    "tool_call_parser",
    "reasoning_parser",
    "grammar_backend",
    "preferred_sampling_params",
    "dtype",
    "quantization",
    "kv_cache_dtype",
    "attention_backend",
    "tp_size",
    "dp_size",
    "disable_radix_cache",
    "allow_auto_truncate",
    "speculative_algorithm",
    "speculative_num_draft_tokens",
];

pub(super) struct Sglang;

impl ServerApi for Sglang {
    fn name(&self) -> &'static str {
        "sglang"
    }

    fn title(&self) -> &'static str {
        "SGLang"
    }

    fn recognises(&self, signs: &Signs<'_>) -> bool {
        signs.card["owned_by"] == "sglang"
    }

    fn capabilities(&self) -> Capabilities {
        // An id goes to the embedding as it is, and the index error ends the scheduler.
        Capabilities { trusts_token_ids: true, ..Capabilities::ENGINE }
    }

    fn chat_body(&self, attempt: &ChatAttempt) -> Value {
        let mut body = attempt.common_body(&["reasoning_content"]);
        // It lists an adapter under its own name, but takes that for the base model (`_parse_model_parameter` in
        // entrypoints/openai/serving_base.py).
        let model = attempt.model();
        if let Some(base) = &model.base {
            body["model"] = format!("{base}:{}", model.name).into();
        }
        attempt.write_sampling(&mut body, Some(-1));
        attempt.write_template_variables(&mut body);
        if attempt.has_prefill() {
            body["continue_final_message"] = true.into();
        }
        body
    }

    fn backend(&self, server: &Server, model: &ServedModel) -> Option<Arc<dyn Backend>> {
        Some(Arc::new(tokens::SglangBackend::new(server, model)))
    }

    fn describe<'a>(
        &self,
        endpoint: &'a Endpoint,
        _: &'a [Value],
    ) -> BoxFuture<'a, Result<Description, Error>> {
        Box::pin(async {
            let model = info(endpoint, "model_info").await?;
            // This one waits for the scheduler, and can be done without.
            let server = info(endpoint, "server_info").await.unwrap_or_default();
            let mut description = describe(&model, &server);
            if description.family.is_none() && description.continues_raw_text {
                description.vocabulary_family = family_of_vocabulary(endpoint).await;
            }
            Ok(description)
        })
    }

    fn prompt_ids<'a>(
        &self,
        endpoint: &'a Endpoint,
        chat_body: &'a Value,
    ) -> BoxFuture<'a, Option<PromptIds>> {
        Box::pin(tokenize(endpoint, chat_body))
    }

    fn settings<'a>(&self, endpoint: &'a Endpoint) -> BoxFuture<'a, Settings> {
        Box::pin(async {
            let server = info(endpoint, "server_info").await.unwrap_or_default();
            let mut settings = Settings::of_version(&server["version"]);
            settings.pick(&server, SETTINGS);
            settings
        })
    }

    fn ask_for_cache_hits(&self, chat_body: &mut Value) {
        chat_body["return_cached_tokens_details"] = true.into();
    }

    /// The details are left out when nothing was cached (`get_cached_tokens_details`, under managers/).
    fn cache_hits_in(&self, events: &[Value], description: &Description) -> Option<u64> {
        let Some(details) =
            events.iter().find_map(|event| event["sglext"]["cached_tokens_details"].as_object())
        else {
            return (description.version >= Some(OLDEST_WITH_CACHE_DETAILS)).then_some(0);
        };
        Some(details.values().filter_map(Value::as_u64).fold(0, u64::saturating_add))
    }

    fn drafter_flags(&self) -> Option<&'static str> {
        Some("--speculative-algorithm EAGLE3 and --speculative-draft-model-path")
    }

    fn draft_summary<'a>(&self, endpoint: &'a Endpoint) -> BoxFuture<'a, Option<DraftSummary>> {
        Box::pin(async {
            let server = info(endpoint, "server_info").await.ok()?;
            Some(DraftSummary {
                algorithm: server["speculative_algorithm"].as_str()?.into(),
                acceptance_length: server["internal_states"][0]["avg_spec_accept_length"].as_f64(),
            })
        })
    }

    fn hidden_states(&self) -> Option<&'static dyn HiddenStatesApi> {
        Some(&Self)
    }

    fn health_route(&self) -> Option<&'static str> {
        Some("/health")
    }

    fn adapter_in<'a>(&self, name: &'a str, base: &str) -> Option<&'a str> {
        name.strip_prefix(base)?.strip_prefix(':').filter(|adapter| !adapter.is_empty())
    }
}

/// Older versions and the routers have these routes only with `get_` before their names.
async fn info(endpoint: &Endpoint, name: &str) -> Result<Value, Error> {
    if let Some(info) = if_present(endpoint.get(&format!("/{name}")).await)? {
        return Ok(info);
    }
    Ok(if_present(endpoint.get(&format!("/get_{name}")).await)?.unwrap_or_default())
}

fn describe(model: &Value, server: &Value) -> Description {
    let version = server["version"].as_str().and_then(Version::read);
    let outdated = version.filter(|&version| version < OLDEST_SUPPORTED);
    let parser = text(&model["tool_call_parser"]).or(text(&server["tool_call_parser"]));
    let architecture = text(&model["model_type"]).and_then(Family::of_architecture);
    let preferred = preferred_sampling(&model["preferred_sampling_params"])
        .or_else(|| preferred_sampling(&server["preferred_sampling_params"]));
    Description {
        version,
        no_token_mode: None,
        dropped_fields: &[],
        warning: outdated.map(|version| {
            format!(
                "SGLang {version} is older than {OLDEST_SUPPORTED}, the oldest that is supported. Upgrade it"
            )
        }),
        source: text(&model["tokenizer_path"]).or(text(&model["model_path"])).map(Into::into),
        // `max_model_len` ignores the KV pool, which may be smaller (`get_request_length_limits` in
        // managers/utils.py). Older versions show only the limit on the prompt, which is a few tokens less.
        context: positive(&server["max_req_len"]).or(positive(&server["max_req_input_len"])),
        family: parser.and_then(Family::of_parser_name).or(architecture),
        sees_images: model["has_image_understanding"].as_bool(),
        sampling: preferred.as_ref().map(Sampling::from_defaults).unwrap_or_default(),
        ignores_model_sampling: server["sampling_defaults"] == "openai",
        // `_append_assistant_prefix_to_prompt_ids` in entrypoints/openai/serving_chat.py.
        continues_raw_text: [model, server].into_iter().any(has_no_parsers),
        takes_whitespace_limit: version >= Some(OLDEST_WITH_WHITESPACE_LIMIT)
            && leaves_whitespace_free(server),
        vocabulary_family: None,
    }
}

/// The one family whose marker for calls is a single token here, if there is just one.
async fn family_of_vocabulary(endpoint: &Endpoint) -> Option<Family> {
    let families: Vec<_> = Family::all().filter(|family| family.call_marker().is_some()).collect();
    let markers: Vec<_> = families.iter().map(|family| family.call_marker()).collect();
    let request = endpoint.request(Method::POST, "/tokenize");
    let reply = endpoint
        .look_up(request.json(&json!({"prompt": markers, "add_special_tokens": false})))
        .await
        .ok()?;
    let counted = families.into_iter().zip(reply["count"].as_array()?);
    let mut matching = counted.filter(|&(_, count)| count == 1).map(|(family, _)| family);
    matching.next().filter(|_| matching.next().is_none())
}

fn leaves_whitespace_free(server: &Value) -> bool {
    server["grammar_backend"] == "xgrammar"
        && server["constrained_json_disable_any_whitespace"] != true
        && server["constrained_json_max_whitespace_cnt"].is_null()
}

fn has_no_parsers(info: &Value) -> bool {
    ["tool_call_parser", "reasoning_parser"].iter().all(|&name| info.get(name) == Some(&Value::Null))
}

/// `--preferred-sampling-params`, which some versions show as the text that was given.
fn preferred_sampling(setting: &Value) -> Option<Map<String, Value>> {
    match setting {
        Value::String(json) => serde_json::from_str(json).ok(),
        other => other.as_object().cloned(),
    }
}
