//! SGLang's `/generate`.

use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use super::{
    Constraint, Job, Sampled,
    remote::{NOT_BLANK_TOKENS, Protocol, no_ids},
};
use crate::{Error, upstream};

/// SGLang refuses a request that could fill its context, and counts a drafter's slots without reporting them.
const CONTEXT_MARGIN: usize = 128;

#[derive(Default)]
pub(super) struct Sglang {
    received: usize,
    end: Option<Sampled>,
}

#[derive(Deserialize)]
pub(super) struct Reply {
    /// Left unparsed, because each event of a default stream repeats all the ids so far.
    output_ids: Option<Box<RawValue>>,
    meta_info: Meta,
}

#[derive(Deserialize)]
struct Meta {
    #[serde(default)]
    completion_tokens: usize,
    cached_tokens: Option<usize>,
    #[serde(default)]
    finish_reason: Value,
}

impl Protocol for Sglang {
    const ROUTE: &'static str = "/generate";
    const PROMPT: &'static str = "input_ids";

    type Reply = Reply;

    fn settings(mut job: Job, _model: &str) -> Value {
        let seed = job.sampling.seed.take();
        let mut sampling = Value::Object(job.sampling.to_json());
        sampling["max_new_tokens"] = job.max_tokens.into();
        sampling["stop_token_ids"] = job.stop_ids.into();
        sampling["skip_special_tokens"] = false.into();
        if let Some(seed) = seed {
            sampling["sampling_seed"] = seed.into();
        }
        match job.constraint {
            Some(Constraint::NotBlank) => {
                sampling["min_new_tokens"] = NOT_BLANK_TOKENS.min(job.max_tokens).into()
            }
            Some(Constraint::Json(schema)) => sampling["json_schema"] = schema.to_string().into(),
            Some(Constraint::Grammar(grammar)) => sampling["ebnf"] = grammar.into(),
            None => {}
        }
        json!({"sampling_params": sampling, "stream": job.stream})
    }

    fn read(&mut self, reply: Reply) -> Result<Vec<Sampled>, Error> {
        let Meta { completion_tokens, cached_tokens, finish_reason } = reply.meta_info;
        match finish_reason["type"].as_str() {
            Some("abort") => return Err(upstream::from_report(None, None, &finish_reason)),
            Some(reason) => self.end = Some(Sampled::End { cut: reason != "stop", cached_tokens }),
            None => {}
        }
        // Whether the stream is cumulative or incremental, the new ids are the last ones.
        let count = completion_tokens.saturating_sub(self.received);
        if count == 0 {
            return Ok(Vec::new());
        }
        self.received = completion_tokens;
        let ids = reply.output_ids.and_then(|list| last_ids(list.get(), count));
        ids.map(|ids| vec![Sampled::Ids(ids)]).ok_or_else(no_ids)
    }

    fn end(self) -> Option<Sampled> {
        self.end
    }

    fn usable(free: usize) -> usize {
        free.saturating_sub((free / 2).clamp(1, CONTEXT_MARGIN))
    }
}

fn last_ids(list: &str, count: usize) -> Option<Vec<u32>> {
    let items = list.strip_prefix('[')?.strip_suffix(']')?.rsplit(',');
    let mut ids = items.take(count).map(|id| id.trim().parse().ok()).collect::<Option<Vec<u32>>>()?;
    ids.reverse();
    (ids.len() == count).then_some(ids)
}
