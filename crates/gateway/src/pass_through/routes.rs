//! Which routes reach the upstream. They go with its key, so none may manage the server or the account.

use std::str::FromStr;

use axum::http::Method;

/// The routes under `/v1` that only run a model, in vLLM, SGLang, llama.cpp and OpenAI's API. All take POST.
const INFERENCE_ROUTES: [&str; 16] = [
    "/v1/audio/speech",
    "/v1/audio/transcriptions",
    "/v1/audio/translations",
    "/v1/chat/completions/batch",
    "/v1/classify",
    "/v1/completions",
    "/v1/decisions",
    "/v1/detokenize",
    "/v1/embeddings",
    "/v1/images/edits",
    "/v1/images/generations",
    "/v1/moderations",
    "/v1/rerank",
    "/v1/reranking",
    "/v1/score",
    "/v1/tokenize",
];

/// A path under `/v1` that the operator lets through to the upstream, with any method.
#[derive(Clone, Debug)]
pub struct PassRoute(String);

impl FromStr for PassRoute {
    type Err = &'static str;

    fn from_str(path: &str) -> Result<Self, Self::Err> {
        match path.strip_prefix("/v1/") {
            Some(rest) if rest.split('/').all(is_plain_segment) => Ok(Self(path.into())),
            _ => Err("give a whole path under /v1, such as /v1/files, with no query, wildcard or escape"),
        }
    }
}

/// Whether every server reads this part of a path as it is written.
fn is_plain_segment(segment: &str) -> bool {
    !matches!(segment, "" | "." | "..")
        && segment.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:~".contains(&byte))
}

/// The path is compared as the client wrote it, so no other spelling of a route can pass.
pub(super) fn is_allowed(method: &Method, path: &str, added: &[PassRoute]) -> bool {
    let is_inference = method == Method::POST && INFERENCE_ROUTES.contains(&path);
    is_inference || added.iter().any(|route| route.0 == path)
}
