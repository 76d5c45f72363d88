//! llama.cpp's `llama-server`, as of build 9222. Its `build_info` is no test of its version.

mod tokens;

use std::sync::Arc;

use futures_util::future::BoxFuture;
use reqwest::Method;
use serde_json::{Value, json};
use truetoken_codec::Family;

use super::{
    Capabilities, Description, PromptIds, ServedModel, Server, ServerApi, Settings, Signs,
    catalog::{if_present, positive, text},
    prompt_ids::tokenize,
};
use crate::{Backend, Endpoint, Error, chat::ChatAttempt};

pub(super) struct LlamaCpp;

impl ServerApi for LlamaCpp {
    fn name(&self) -> &'static str {
        "llama.cpp"
    }

    fn title(&self) -> &'static str {
        "llama.cpp"
    }

    fn recognises(&self, signs: &Signs<'_>) -> bool {
        signs.card["owned_by"] == "llamacpp"
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { repeats_prefill: true, draft_counters: true, ..Capabilities::ENGINE }
    }

    /// A last message from the assistant is continued without being asked.
    fn chat_body(&self, attempt: &ChatAttempt) -> Value {
        let mut body = attempt.common_body(&["reasoning_content"]);
        attempt.write_sampling(&mut body, Some(0));
        rename_repetition_penalty(&mut body);
        attempt.write_template_variables(&mut body);
        if let Some(budget) = attempt.thinking_budget() {
            body["reasoning_budget_tokens"] = budget.into();
        }
        // It takes only a word here, and reads an object as `auto`.
        if body["tool_choice"].is_object() {
            body["tool_choice"] = "required".into();
            attempt.show_only_the_named_tool(&mut body);
        }
        // Its default is one call.
        if body["tools"].is_array() && body["parallel_tool_calls"].is_null() {
            body["parallel_tool_calls"] = true.into();
        }
        body
    }

    fn backend(&self, server: &Server, model: &ServedModel) -> Option<Arc<dyn Backend>> {
        Some(Arc::new(tokens::LlamaCppBackend::new(server, model)))
    }

    fn describe<'a>(
        &self,
        endpoint: &'a Endpoint,
        cards: &'a [Value],
    ) -> BoxFuture<'a, Result<Description, Error>> {
        Box::pin(async {
            // With several models it is a router, whose settings are no one model's.
            if cards.len() != 1 {
                return Ok(Description::default());
            }
            let props = if_present(endpoint.get("/props").await)?.unwrap_or_default();
            let family = props["chat_template"].as_str().map(Family::of_template);
            Ok(Description {
                source: text(&props["model_path"]).map(Into::into),
                context: positive(&props["default_generation_settings"]["n_ctx"]),
                family,
                sees_images: props["modalities"]["vision"].as_bool(),
                ..Description::default()
            })
        })
    }

    fn prompt_ids<'a>(
        &self,
        endpoint: &'a Endpoint,
        chat_body: &'a Value,
    ) -> BoxFuture<'a, Option<PromptIds>> {
        Box::pin(async {
            const ROUTE: &str = "/apply-template";
            let rendered =
                endpoint.look_up(endpoint.request(Method::POST, ROUTE).json(chat_body)).await.ok()?;
            let text = json!({
                "model": chat_body["model"], "content": rendered["prompt"], "add_special": true, "parse_special": true,
            });
            Some(PromptIds { route: ROUTE, ..tokenize(endpoint, &text).await? })
        })
    }

    fn settings<'a>(&self, endpoint: &'a Endpoint) -> BoxFuture<'a, Settings> {
        Box::pin(async {
            let props = endpoint.get("/props").await.unwrap_or_default();
            let mut settings = Settings::of_version(&props["build_info"]);
            settings.chat_template = text(&props["chat_template"]).map(Into::into);
            settings.pick(&props, &["model_path", "total_slots"]);
            settings.pick(&props["modalities"], &["vision"]);
            // ik_llama.cpp has them one level higher.
            let defaults = &props["default_generation_settings"];
            let sampling = defaults.get("params").unwrap_or(defaults);
            settings.pick(sampling, &["temperature", "top_k", "top_p", "min_p", "repeat_penalty"]);
            settings
        })
    }

    fn drafter_flags(&self) -> Option<&'static str> {
        Some("--model-draft, in a build whose /metrics counts drafts")
    }

    fn health_route(&self) -> Option<&'static str> {
        Some("/health")
    }

    fn tokenize_body(&self, model: &str, text: &str) -> Value {
        json!({"model": model, "content": text, "add_special": false})
    }
}

fn rename_repetition_penalty(body: &mut Value) {
    if let Some(penalty) = body.as_object_mut().and_then(|fields| fields.shift_remove("repetition_penalty")) {
        body["repeat_penalty"] = penalty;
    }
}
