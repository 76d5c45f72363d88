//! Sorts servers' many ways of failing into our kinds of error. No other code reads a server's words.

use std::time::Duration;

use serde_json::Value;

use super::Endpoint;
use crate::{Error, ErrorKind, Refusal};

/// The most characters of a server's own words that an error quotes. Some echo the whole request.
const LONGEST_QUOTE: usize = 1000;

/// How servers say that the prompt is too long, in lower case. Agents compact their history on this error.
const OVERFLOW_PHRASES: &[&str] = &[
    // OpenAI, vLLM, SGLang, OpenRouter, Mistral and DeepSeek
    "context_length_exceeded",
    "context length exceeded",
    "maximum context length",
    "model's context length",
    "maximum model length",
    "exceeds the maximum allowed length",
    "exceeds the context window",
    "exceed the configured limit",
    // llama.cpp, LM Studio and Ollama
    "exceed_context_size_error",
    "exceeds the available context size",
    "larger than the max context size",
    "greater than the context length",
    "exceeds the context length",
    "exceeded max context length",
    // Moonshot
    "input token length too long",
    "exceeded model token limit",
    // Anthropic, Bedrock, Z.ai, MiniMax, Alibaba, Groq, xAI and Google
    "prompt is too long",
    "prompt too long",
    "input is too long",
    "input too long",
    "prompt exceeds max length",
    "context window exceeds limit",
    "context_window_exceeded",
    "context window exceeded",
    "range of input length",
    "reduce the length of the messages",
    "maximum prompt length",
    "exceeds the maximum number of tokens",
    // TGI and TensorRT-LLM
    "`inputs` tokens + `max_new_tokens` must be",
    "`inputs` must have less than",
    "exceeds maximum input length",
];

/// What a refusal is about, by a phrase of it in lower case. The first that is found counts.
const REFUSALS: &[(&str, Refusal)] = &[
    ("-call-parser", Refusal::NoCallParser),
    ("requires --jinja", Refusal::NoTemplateEngine),
    ("flavored json schema", Refusal::ToolSchema),
    ("tool_choice", Refusal::ToolChoice),
    ("tool choice", Refusal::ToolChoice),
    ("tool-choice", Refusal::ToolChoice),
    ("stream_options", Refusal::StreamOptions),
    ("max_completion_tokens is too large", Refusal::TokenLimit),
    ("'max_completion_tokens' is too large", Refusal::TokenLimit),
    ("not a multimodal model", Refusal::Images),
    ("at most 0 image", Refusal::Images),
    ("image input is not supported", Refusal::Images),
    ("support image", Refusal::Images),
    ("thinking_token_budget", Refusal::ThinkingBudget),
    ("reasoning_effort", Refusal::ReasoningEffort),
    ("reasoning effort", Refusal::ReasoningEffort),
    ("reasoning_content", Refusal::ReasoningField("reasoning_content")),
    ("reasoning", Refusal::ReasoningField("reasoning")),
    ("thinking", Refusal::ThinkingSwitch),
    ("template_kwargs", Refusal::ThinkingSwitch),
    ("template-kwargs", Refusal::ThinkingSwitch),
    ("template kwargs", Refusal::ThinkingSwitch),
    ("response_format", Refusal::Format),
    ("json_schema", Refusal::Format),
];

/// The error that a server reported in `report`. `status` is absent where it came inside a 200.
pub(crate) fn from_report(status: Option<u16>, retry_after: Option<Duration>, report: &Value) -> Error {
    // SGLang's errors under `/v1` are flat, and everyone else's are nested.
    let error = report.get("error").unwrap_or(report);
    let status = status.or_else(|| status_inside(error));
    let words = quote(error);
    let searchable =
        format!("{words} {} {} {}", error["type"], error["code"], error["metadata"]).to_lowercase();

    let mut kind = kind_of(status, retry_after.is_some(), &searchable);
    let refusal = refusal_in(&searchable);
    // llama.cpp 9222 answers an image with 500 when it has no projector, and tools too under `--no-jinja`.
    if kind == ErrorKind::Broken && matches!(refusal, Some(Refusal::Images | Refusal::NoTemplateEngine)) {
        kind = ErrorKind::Refused;
    }
    Error {
        kind,
        message: message(status, &words),
        param: error["param"].as_str().map(Into::into),
        status,
        retry_after,
        refusal: refusal.filter(|_| matches!(kind, ErrorKind::Refused | ErrorKind::ContextOverflow)),
        quotes_server: true,
        is_cut_off: false,
    }
}

fn refusal_in(words: &str) -> Option<Refusal> {
    let (_, refusal) = REFUSALS.iter().find(|(phrase, _)| words.contains(phrase))?;
    Some(*refusal)
}

fn status_inside(error: &Value) -> Option<u16> {
    let code = error["code"].as_u64().or(error["status_code"].as_u64())?;
    u16::try_from(code).ok().filter(|code| (400..600).contains(code))
}

fn quote(error: &Value) -> String {
    let text = error.as_str().or(error["message"].as_str()).or(error["detail"].as_str());
    let text = text.map_or_else(|| error.to_string(), String::from);
    text.trim().chars().take(LONGEST_QUOTE).collect()
}

fn kind_of(status: Option<u16>, has_retry_after: bool, words: &str) -> ErrorKind {
    match status {
        Some(401) => ErrorKind::Unauthorized,
        // OpenRouter reserves credit for requests in flight, and frees it when they end.
        Some(402) if has_retry_after || words.contains("in_flight_budget") => ErrorKind::Overloaded,
        Some(402) => ErrorKind::OutOfCredit,
        Some(429) if has_any(words, &["exceeded_current_quota", "insufficient_quota"]) => {
            ErrorKind::OutOfCredit
        }
        Some(429 | 529) => ErrorKind::Overloaded,
        // Proxies pass an overflow on under any status.
        _ if has_any(words, OVERFLOW_PHRASES) => ErrorKind::ContextOverflow,
        Some(503) if has_retry_after || has_any(words, &["queue", "overloaded"]) => ErrorKind::Overloaded,
        Some(503) => ErrorKind::Unavailable,
        Some(408 | 504) => ErrorKind::Stalled,
        Some(400..500) => ErrorKind::Refused,
        _ => ErrorKind::Broken,
    }
}

fn has_any(words: &str, phrases: &[&str]) -> bool {
    phrases.iter().any(|phrase| words.contains(phrase))
}

fn message(status: Option<u16>, words: &str) -> String {
    let mut message = match status {
        Some(status) => format!("the upstream answered {status}"),
        None => "the upstream failed".into(),
    };
    if !words.is_empty() {
        message += &format!(": {words}");
    }
    if matches!(status, Some(300..400)) {
        message += " (give the URL that it redirects to)";
    }
    message
}

pub(super) fn from_transport(error: &reqwest::Error, endpoint: &Endpoint) -> Error {
    let cause = root_cause(error);
    if error.is_connect() {
        // This is how TLS reads the answer of a server that speaks plain HTTP.
        let advice = if cause.contains("InvalidContentType") {
            "try http://"
        } else {
            "check that it is running there"
        };
        let message = format!("cannot reach the upstream at {endpoint}: {cause}; {advice}");
        Error::new(ErrorKind::Unavailable, message)
    } else {
        Error::cut_off(format!("the upstream at {endpoint} broke off: {cause}; try again, and see its log"))
    }
}

pub(super) fn stalled(silence: Duration) -> Error {
    let message =
        format!("the upstream stalled: it sent nothing for {silence:?}; try again, and see its log");
    Error::new(ErrorKind::Stalled, message)
}

pub(super) fn root_cause(error: &dyn std::error::Error) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_refusal_is_sorted_by_the_feature_that_it_names() {
        let cases = [
            ("\"auto\" tool choice requires --tool-call-parser to be set", Some(Refusal::NoCallParser)),
            ("Tool choice must be auto", Some(Refusal::ToolChoice)),
            ("tool_choice 'required' is incompatible with thinking enabled", Some(Refusal::ToolChoice)),
            ("Unknown field: chat_template_kwargs", Some(Refusal::ThinkingSwitch)),
            ("thinking cannot be disabled", Some(Refusal::ThinkingSwitch)),
            ("tools param requires --jinja flag", Some(Refusal::NoTemplateEngine)),
            ("This response_format type is unavailable now", Some(Refusal::Format)),
            ("content must not be empty", None),
        ];
        for (words, expected) in cases {
            let error = from_report(Some(400), None, &json!({"error": {"message": words}}));
            assert_eq!(error.refusal, expected, "{words}");
        }
    }
}
