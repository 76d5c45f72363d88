//! The requests that each server turns down before its model runs.

use serde_json::{Value, json};

use super::delivery::Delivery;
use super::{Request, Server, Setup};

/// Slots that SGLang keeps for EAGLE's drafts. It counts them as input, and reports them nowhere.
const SGLANG_RESERVED: usize = 4;

/// What both versions of SGLang accept in `sampling_params`.
const SGLANG_SAMPLING: &str = "max_new_tokens min_new_tokens stop stop_token_ids stop_regex temperature top_p \
    top_k min_p frequency_penalty presence_penalty repetition_penalty n json_schema regex ebnf structural_tag \
    ignore_eos skip_special_tokens spaces_between_special_tokens no_stop_trim custom_params stream_interval \
    logit_bias sampling_seed";

/// The server's refusal of `request`, if it has one.
pub(super) fn refusal(setup: &Setup, request: &Request) -> Option<Delivery> {
    match setup.server {
        server if server.is_vllm() => vllm(setup, request),
        server if server.is_sglang() => sglang(setup, request),
        Server::LlamaCpp => llama_cpp(setup, request),
        Server::Moonshot => {
            unknown_model(setup, request).or_else(|| Some(Delivery::error(request, 400, moonshot(request)?)))
        }
        _ => unknown_model(setup, request).or_else(|| empty_tools(request)),
    }
}

/// A refusal from behind the HTTP layer, which by then has answered a stream with 200.
fn in_stream(request: &Request, message: &str) -> Delivery {
    if request.is_streamed() {
        Delivery::events([request.server.error_event(&request.route, 400, message)]).done()
    } else {
        Delivery::error(request, 400, message)
    }
}

fn unknown_model(setup: &Setup, request: &Request) -> Option<Delivery> {
    let name = request.body["model"].as_str()?;
    let is_known = setup.names.iter().any(|known| known == name);
    (!is_known).then(|| Delivery::error(request, 404, &format!("The model `{name}` does not exist.")))
}

fn empty_tools(request: &Request) -> Option<Delivery> {
    (request.body["tools"] == json!([]))
        .then(|| Delivery::error(request, 400, "`tools` must not be an empty array."))
}

fn vllm(setup: &Setup, request: &Request) -> Option<Delivery> {
    let body = &request.body;
    let context = setup.context;
    let prompt = request.prompt_ids.len();
    if let Some(refusal) = unknown_model(setup, request).or_else(|| empty_tools(request)) {
        return Some(refusal);
    }
    if setup.server == Server::VllmWithoutParsers && request.allows_calls() {
        let message = match body["tool_choice"].as_str() {
            None if body["tool_choice"].is_object() => {
                "a named tool_choice requires --tool-call-parser to be set"
            }
            Some("required") => "tool_choice=\"required\" requires --tool-call-parser to be set",
            _ => "\"auto\" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set",
        };
        return Some(Delivery::error(request, 400, message));
    }
    if prompt + request.limit().unwrap_or(1) > context {
        let message =
            format!("This model's maximum context length is {context} tokens. However, you asked for more.");
        return Some(Delivery::error(request, 400, &message));
    }
    if request.limit().is_some_and(|limit| limit == 0 || body["min_tokens"].as_u64() > Some(limit as u64)) {
        return Some(Delivery::error(
            request,
            400,
            "max_tokens must be at least 1, and at least min_tokens.",
        ));
    }
    let is_biased = body["logit_bias"].as_object().is_some_and(|bias| !bias.is_empty());
    if setup.server == Server::VllmSpeculative && (is_biased || body["min_p"].as_f64() > Some(0.0)) {
        let message =
            "The min_p and logit_bias sampling parameters are not yet supported with speculative decoding.";
        return Some(in_stream(request, message));
    }
    None
}

fn sglang(setup: &Setup, request: &Request) -> Option<Delivery> {
    let sampling = request.sampling();
    let is_old = setup.server.is_old_sglang();
    if request.is_chat() {
        let effort = sampling["reasoning_effort"].as_str().filter(|_| is_old)?;
        let message = "reasoning_effort: Input should be 'low', 'medium' or 'high'";
        return (!["low", "medium", "high"].contains(&effort))
            .then(|| Delivery::error(request, 400, message));
    }
    let mut keys = sampling.as_object().into_iter().flat_map(|values| values.keys());
    if let Some(key) = keys.find(|key| !SGLANG_SAMPLING.split(' ').any(|known| known == *key)) {
        // 0.5.9 passes the keys straight to a constructor, and nothing catches the `TypeError`.
        if is_old {
            return Some(Delivery::bytes(500, "text/plain", vec!["Internal Server Error".into()]));
        }
        return Some(Delivery::json(400, &json!({"error": format!("unknown field `{key}`")})));
    }
    let context = setup.context;
    let input = request.prompt_ids.len() + SGLANG_RESERVED;
    let limit = sampling["max_new_tokens"].as_u64().map(|limit| limit as usize);
    let message = if is_old && input >= context {
        format!("The input ({input} tokens) is longer than the model's context length ({context} tokens).")
    } else if !is_old && input + 6 > context {
        format!(
            "Input length exceeds the maximum allowed length. This model's maximum context length is {context} tokens."
        )
    } else if limit.is_some_and(|limit| input + limit + usize::from(is_old) > context) {
        format!("Requested token count exceeds the model's maximum context length of {context} tokens.")
    } else if limit.is_some_and(|limit| sampling["min_new_tokens"].as_u64() > Some(limit as u64)) {
        "min_new_tokens must be in [0, max_new_tokens]".into()
    } else if sampling["top_k"] == 0 {
        "top_k must be -1 (disable) or at least 1, got 0.".into()
    } else if sampling["json_schema"].is_object() {
        "json_schema must be a string".into()
    } else if sampling["sampling_seed"].is_number() && request.seed().is_none() {
        "sampling_seed must fit in a signed 64-bit integer".into()
    } else {
        return None;
    };
    Some(in_stream(request, &message))
}

fn llama_cpp(setup: &Setup, request: &Request) -> Option<Delivery> {
    let context = setup.context;
    let prompt = request.prompt_ids.len();
    if request.allows_calls() && request.body["grammar"].is_string() {
        return Some(Delivery::error(request, 400, "Cannot use custom grammar constraints with tools."));
    }
    (prompt >= context).then(|| {
        let message = format!("request ({prompt} tokens) exceeds the available context size ({context} tokens)");
        let kind = "exceed_context_size_error";
        let error = json!({"code": 400, "message": message, "type": kind, "n_prompt_tokens": prompt, "n_ctx": context});
        Delivery::json(400, &json!({"error": error}))
    })
}

fn moonshot(request: &Request) -> Option<&'static str> {
    let body = &request.body;
    let thinks = request.thinks();
    let temperature = if thinks { 1.0 } else { 0.6 };
    let fixed = [
        ("temperature", temperature),
        ("top_p", 0.95),
        ("presence_penalty", 0.0),
        ("frequency_penalty", 0.0),
    ];
    let turns: Vec<_> = request.messages().iter().filter(|message| message["role"] == "assistant").collect();
    let mut parts = request.messages().iter().filter_map(|message| message["content"].as_array()).flatten();
    Some(if fixed.iter().any(|(name, only)| body[name].as_f64().is_some_and(|value| value != *only)) {
        "invalid sampling value: only one is allowed for this model"
    } else if body["tool_choice"] == "required" {
        "tool_choice 'required' is not supported by this model"
    } else if body["tool_choice"].is_object() && thinks {
        "tool_choice 'specified' is incompatible with thinking enabled"
    } else if body["stop"].get(5).is_some() {
        "stop takes at most five strings"
    } else if thinks && turns.iter().any(|turn| has_calls(turn) && is_empty(&turn["reasoning_content"])) {
        "thinking is enabled but reasoning_content is missing in assistant tool call message"
    } else if turns.iter().any(|turn| !has_calls(turn) && is_empty(&turn["content"])) {
        "the message with role 'assistant' must not be empty"
    } else if parts.any(|part| part["text"] == "") {
        "text content is empty"
    } else {
        return None;
    })
}

fn has_calls(turn: &Value) -> bool {
    turn["tool_calls"][0].is_object()
}

fn is_empty(text: &Value) -> bool {
    text.is_null() || text == ""
}
