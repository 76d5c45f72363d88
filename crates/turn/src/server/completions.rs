//! Reads ids from the completions API, in vLLM's form.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::Value;

use super::{
    catalog::positive,
    token_route::{ReplyReader, TokenRoute, no_ids},
};
use crate::{Error, JobEnd, Logprob, Sampled};

pub(super) const COMPLETIONS: TokenRoute = TokenRoute { path: "/v1/completions", prompt_field: "prompt" };

#[derive(Deserialize)]
pub(super) struct Reply {
    pub(super) choices: Vec<Choice>,
    #[serde(default)]
    pub(super) usage: Value,
}

#[derive(Deserialize)]
pub(super) struct Choice {
    #[serde(default)]
    text: String,
    pub(super) token_ids: Option<Vec<u32>>,
    logprobs: Option<Logprobs>,
    pub(super) finish_reason: Option<String>,
}

/// Tokens are spelled `token_id:N` in both forms.
#[derive(Deserialize)]
#[serde(untagged)]
enum Logprobs {
    Completions { token_logprobs: Vec<Option<f64>>, top_logprobs: Vec<Option<HashMap<String, f64>>> },
    Generate { content: Vec<GenerateLogprob> },
}

#[derive(Deserialize)]
struct GenerateLogprob {
    token: String,
    logprob: f64,
    #[serde(default)]
    top_logprobs: Vec<GenerateLogprob>,
}

impl Logprobs {
    fn of(self, ids: &[u32]) -> Vec<Logprob> {
        let mut logprobs = Vec::new();
        match self {
            Self::Completions { token_logprobs, top_logprobs } => {
                for ((&id, value), top) in ids.iter().zip(token_logprobs).zip(top_logprobs) {
                    let Some(value) = value else { continue };
                    let top =
                        top.into_iter().flatten().filter_map(|(token, value)| Some((id_in(&token)?, value)));
                    logprobs.push(Logprob::new(id, value, top));
                }
            }
            Self::Generate { content } => {
                for (&id, entry) in ids.iter().zip(content) {
                    let top = entry
                        .top_logprobs
                        .iter()
                        .filter_map(|other| Some((id_in(&other.token)?, other.logprob)));
                    logprobs.push(Logprob::new(id, entry.logprob, top));
                }
            }
        }
        logprobs
    }
}

fn id_in(token: &str) -> Option<u32> {
    token.strip_prefix("token_id:")?.parse().ok()
}

#[derive(Default)]
pub(super) struct Reader {
    has_finished: bool,
    end: JobEnd,
}

impl ReplyReader for Reader {
    type Reply = Reply;

    fn read(&mut self, reply: Reply) -> Result<Vec<Sampled>, Error> {
        if reply.usage.is_object() {
            let cached = reply.usage["prompt_tokens_details"]["cached_tokens"].as_u64();
            self.end.cached_tokens = cached.and_then(|count| count.try_into().ok());
            self.end.prompt_tokens = positive(&reply.usage["prompt_tokens"]);
        }
        let Some(choice) = reply.choices.into_iter().next() else { return Ok(Vec::new()) };
        match choice.finish_reason.as_deref() {
            Some("abort" | "error") => return Err(Error::aborted()),
            Some(reason) => {
                self.has_finished = true;
                self.end.cut = reason != "stop";
            }
            None => {}
        }
        let Some(ids) = choice.token_ids else {
            return if choice.text.is_empty() { Ok(Vec::new()) } else { Err(no_ids()) };
        };
        Ok(match choice.logprobs {
            Some(logprobs) => vec![Sampled::Logprobs(logprobs.of(&ids)), Sampled::Ids(ids)],
            None => vec![Sampled::Ids(ids)],
        })
    }

    fn end(self) -> Option<JobEnd> {
        self.has_finished.then_some(self.end)
    }
}
