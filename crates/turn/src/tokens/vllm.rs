//! vLLM's `/v1/completions`.

use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Constraint, Job, Sampled,
    remote::{NOT_BLANK_TOKENS, Protocol, no_ids},
};
use crate::Error;

#[derive(Default)]
pub(super) struct Vllm {
    cut: Option<bool>,
    cached_tokens: Option<usize>,
}

#[derive(Deserialize)]
pub(super) struct Reply {
    choices: Vec<Choice>,
    #[serde(default)]
    usage: Value,
}

#[derive(Deserialize)]
struct Choice {
    #[serde(default)]
    text: String,
    token_ids: Option<Vec<u32>>,
    finish_reason: Option<String>,
}

impl Protocol for Vllm {
    const ROUTE: &'static str = "/v1/completions";

    type Reply = Reply;

    fn settings(job: Job, model: &str) -> Value {
        let mut body = Value::Object(job.sampling.to_json());
        body["model"] = model.into();
        body["max_tokens"] = job.max_tokens.into();
        body["stop_token_ids"] = job.stop_ids.into();
        body["return_token_ids"] = true.into();
        body["skip_special_tokens"] = false.into();
        body["stream"] = job.stream.into();
        if job.stream {
            body["stream_options"] = json!({"include_usage": true});
        }
        match job.constraint {
            // Unlike `logit_bias`, this is allowed under speculative decoding.
            Some(Constraint::NotBlank) => body["min_tokens"] = NOT_BLANK_TOKENS.min(job.max_tokens).into(),
            Some(Constraint::Json(schema)) => body["structured_outputs"] = json!({"json": schema}),
            Some(Constraint::Grammar(grammar)) => body["structured_outputs"] = json!({"grammar": grammar}),
            None => {}
        }
        body
    }

    fn read(&mut self, reply: Reply) -> Result<Vec<Sampled>, Error> {
        let cached = reply.usage["prompt_tokens_details"]["cached_tokens"].as_u64();
        self.cached_tokens = cached.and_then(|count| count.try_into().ok()).or(self.cached_tokens);
        let Some(choice) = reply.choices.into_iter().next() else { return Ok(Vec::new()) };
        match choice.finish_reason.as_deref() {
            Some("abort" | "error") => return Err(Error::aborted()),
            Some(reason) => self.cut = Some(reason != "stop"),
            None => {}
        }
        match choice.token_ids {
            None if !choice.text.is_empty() => Err(no_ids()),
            ids => Ok(Vec::from_iter(ids.map(Sampled::Ids))),
        }
    }

    fn end(self) -> Option<Sampled> {
        Some(Sampled::End { cut: self.cut?, cached_tokens: self.cached_tokens })
    }
}
