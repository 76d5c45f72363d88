//! The kinds of server: how each introduces itself and words an error.

use serde_json::{Value, json};

use super::Setup;

/// Which server is imitated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Server {
    /// vLLM 0.32 with Kimi's parsers.
    Vllm,
    /// vLLM started without its parser flags.
    VllmWithoutParsers,
    /// vLLM with Kimi's parsers and EAGLE-3.
    VllmSpeculative,
    /// SGLang 0.5.9 with EAGLE-3. Streams repeat all text and ids so far.
    Sglang059,
    /// SGLang 0.5.9 with `--stream-output`: ids become deltas, but text does not.
    Sglang059StreamOutput,
    /// SGLang 1.0.1 with EAGLE-3. Streams repeat all text and ids so far.
    Sglang,
    /// SGLang 1.0.1 with `--incremental-streaming-output`: text and ids are deltas.
    SglangIncremental,
    /// llama.cpp, build 9222.
    LlamaCpp,
    /// OpenRouter.
    OpenRouter,
    /// Moonshot's own API, serving K2.6.
    Moonshot,
    /// Any other OpenAI-compatible server.
    OpenAi,
}

impl Server {
    /// Every kind that takes and returns token ids.
    pub const WITH_TOKENS: [Self; 8] = [
        Self::Vllm,
        Self::VllmWithoutParsers,
        Self::VllmSpeculative,
        Self::Sglang059,
        Self::Sglang059StreamOutput,
        Self::Sglang,
        Self::SglangIncremental,
        Self::LlamaCpp,
    ];

    /// Every distinct dialect of the chat API that can call tools.
    pub const WITH_CHAT: [Self; 7] = [
        Self::Vllm,
        Self::Sglang059,
        Self::Sglang,
        Self::LlamaCpp,
        Self::OpenRouter,
        Self::Moonshot,
        Self::OpenAi,
    ];

    /// Whether this is vLLM, however it was started.
    pub fn is_vllm(self) -> bool {
        matches!(self, Self::Vllm | Self::VllmWithoutParsers | Self::VllmSpeculative)
    }

    /// Whether this is SGLang, of either version.
    pub fn is_sglang(self) -> bool {
        self.is_old_sglang() || matches!(self, Self::Sglang | Self::SglangIncremental)
    }

    pub(super) fn is_old_sglang(self) -> bool {
        matches!(self, Self::Sglang059 | Self::Sglang059StreamOutput)
    }

    pub(super) fn token_route(self) -> Option<&'static str> {
        match self {
            Self::LlamaCpp => Some("/completion"),
            _ if self.is_vllm() => Some("/v1/completions"),
            _ if self.is_sglang() => Some("/generate"),
            _ => None,
        }
    }

    /// The body of an error response.
    pub(super) fn error(self, route: &str, status: u16, message: &str) -> Value {
        let kind = if status < 500 { "invalid_request_error" } else { "server_error" };
        match self {
            _ if self.is_sglang() && route == "/generate" && status == 400 => {
                json!({"error": {"message": message}})
            }
            _ if self.is_sglang() => {
                json!({"object": "error", "message": message, "type": status.to_string(), "param": null, "code": status})
            }
            _ if self.is_vllm() && status == 401 => json!({"error": "Unauthorized"}),
            _ if self.is_vllm() => {
                let kind = if status < 500 { "BadRequestError" } else { "InternalServerError" };
                json!({"error": {"message": message, "type": kind, "param": null, "code": status}})
            }
            Self::LlamaCpp => json!({"error": {"code": status, "message": message, "type": kind}}),
            Self::OpenRouter => json!({"error": {"code": status, "message": message, "metadata": {}}}),
            Self::Moonshot => json!({"error": {"type": kind, "message": message}}),
            _ => json!({"error": {"message": message, "type": kind, "param": null, "code": null}}),
        }
    }

    /// The event that reports an error once a stream has begun.
    pub(super) fn error_event(self, route: &str, status: u16, message: &str) -> Value {
        let mut event = self.error(route, status, message);
        if self.is_old_sglang() && route == "/generate" {
            event = json!({"error": {"message": message}});
        } else if self.is_sglang() && route == "/generate" {
            let kind = "invalid_request_error";
            event = json!({"error": {"message": message, "type": kind, "code": status, "retryable": false}});
        } else if self.is_sglang() {
            event = json!({"error": event});
        } else if self == Self::OpenRouter {
            event["choices"] = json!([{"index": 0, "delta": {"content": ""}, "finish_reason": "error"}]);
        }
        event
    }
}

/// The answer on a route that only describes the server, if it has that route.
pub(super) fn describe(setup: &Setup, route: &str) -> Option<Value> {
    let server = setup.server;
    let path = setup.reported_path();
    Some(match route {
        "/v1/models" => {
            let cards: Vec<_> = setup.names.iter().map(|name| model_card(setup, name)).collect();
            if server == Server::OpenRouter {
                json!({"data": cards})
            } else {
                json!({"object": "list", "data": cards})
            }
        }
        "/health" if server.token_route().is_some() => json!({"status": "ok"}),
        "/version" if server.is_vllm() => json!({"version": "0.32.0"}),
        "/model_info" | "/get_model_info" if server.is_sglang() => {
            json!({"model_path": path, "tokenizer_path": path, "is_generation": true, "preferred_sampling_params": null})
        }
        "/props" if server == Server::LlamaCpp => json!({
            "default_generation_settings": {"n_ctx": setup.context},
            "total_slots": 4,
            "model_alias": setup.names[0],
            "model_path": "model-f16.gguf",
        }),
        "/v1/key" if server == Server::OpenRouter => json!({"data": {"limit_remaining": null}}),
        _ => return None,
    })
}

fn model_card(setup: &Setup, name: &str) -> Value {
    let context = setup.context;
    let path = setup.reported_path();
    match setup.server {
        server if server.is_vllm() => {
            json!({"id": name, "object": "model", "owned_by": "vllm", "root": path, "max_model_len": context})
        }
        // SGLang's `root` is the served name again; only `/model_info` has the path.
        server if server.is_sglang() => {
            json!({"id": name, "object": "model", "owned_by": "sglang", "root": name, "max_model_len": context})
        }
        Server::LlamaCpp => {
            json!({"id": name, "object": "model", "owned_by": "llamacpp", "meta": {"n_ctx": context}})
        }
        Server::OpenRouter => json!({
            "id": name,
            "canonical_slug": name,
            "name": name,
            "context_length": context,
            "architecture": {"input_modalities": ["text"], "output_modalities": ["text"], "tokenizer": "Other"},
            "pricing": {"prompt": "0.000001", "completion": "0.000002"},
            "top_provider": {"context_length": context, "is_moderated": false},
            "supported_parameters": ["max_tokens", "reasoning", "seed", "temperature", "tool_choice", "tools"],
        }),
        Server::Moonshot => {
            json!({"id": name, "object": "model", "owned_by": "moonshot", "context_length": context})
        }
        _ => json!({"id": name, "object": "model", "owned_by": "system"}),
    }
}
