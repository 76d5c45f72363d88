//! SGLang's `/generate`.

use std::future::ready;

use futures_util::{future::BoxFuture, stream::BoxStream};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json, value::RawValue};
use truetoken_codec::ImagePlaceholder;

use crate::{
    Backend, Constraint, DraftCounts, Endpoint, Error, Job, JobEnd, Logprob, Sampled, ServedModel, Server,
    http,
    server::{
        Description, Version,
        drafts::MAX_POSITIONS,
        token_route::{ReplyReader, TokenRoute, no_ids, not_blank_tokens},
    },
};

const GENERATE: TokenRoute = TokenRoute { path: "/generate", prompt_field: "input_ids" };

/// SGLang refuses a request that could fill its context, and counts a drafter's slots without reporting them.
const CONTEXT_MARGIN: usize = 128;

/// The longest run of whitespace between the parts of constrained JSON.
const MOST_WHITESPACE: usize = 4;

/// Before it, a prompt with an image is decoded and encoded again (multimodal/processors/base_processor.py).
const OLDEST_WITH_IMAGES: Version = Version(0, 5, 14);
/// Before it, `/generate` has `cache_salt` only under the name `extra_key` (managers/io_struct.py).
const OLDEST_WITH_CACHE_SALT: Version = Version(0, 5, 19);

/// The fields that this route reads as the chat API does.
const FORWARDED: [&str; 10] = [
    "cache_salt",
    "extra_key",
    "priority",
    "lora_path",
    "bootstrap_host",
    "bootstrap_port",
    "bootstrap_room",
    "data_parallel_rank",
    "routed_dp_rank",
    "disagg_prefill_dp_rank",
];

pub(super) struct SglangBackend {
    endpoint: Endpoint,
    adapter: Option<String>,
    context: Option<usize>,
    server: Description,
}

impl SglangBackend {
    pub(super) fn new(server: &Server, model: &ServedModel) -> Self {
        Self {
            endpoint: server.endpoint.clone(),
            adapter: model.base.is_some().then(|| model.name.clone()),
            context: model.context,
            server: server.description.clone(),
        }
    }

    fn is_older_than(&self, version: Version) -> bool {
        self.server.version.is_some_and(|own| own < version)
    }

    fn settings(&self, job: &Job) -> Value {
        let mut settings = json!({"sampling_params": self.sampling_params(job), "stream": job.stream});
        job.passthrough.forward(&FORWARDED, &mut settings);
        if self.is_older_than(OLDEST_WITH_CACHE_SALT) && !settings["cache_salt"].is_null() {
            settings["extra_key"] = settings["cache_salt"].clone();
        }
        if let Some(adapter) = &self.adapter {
            settings["lora_path"] = adapter.as_str().into();
        }
        if !job.images.is_empty() {
            settings["image_data"] = json!(job.images);
        }
        if let Some(count) = job.logprobs {
            settings["return_logprob"] = true.into();
            settings["top_logprobs_num"] = count.into();
        }
        settings
    }

    /// Unlike the chat API, this route never reads the model's `generation_config.json`.
    fn sampling_params(&self, job: &Job) -> Value {
        let mut sampling = job.sampling.or(&self.server.sampling);
        if !self.server.ignores_model_sampling {
            sampling = sampling.or(&job.model_sampling);
        }
        let seed = sampling.seed.take();
        let mut params = Value::Object(sampling.with_no_top_k_as(-1).to_json());
        // Null fills the context, whereas no value means 128 tokens.
        params["max_new_tokens"] = job.max_tokens.into();
        params["stop_token_ids"] = job.stop_ids.clone().into();
        params["skip_special_tokens"] = false.into();
        if let Some(seed) = seed {
            params["sampling_seed"] = seed.into();
        }
        match &job.constraint {
            // `min_new_tokens` bars every stop id.
            Some(Constraint::NotBlank | Constraint::NoCall) => {
                params["min_new_tokens"] = not_blank_tokens(job).into()
            }
            // `json_schema` allows any amount of whitespace, and a model that is unsure writes it up to the limit.
            // See `dispatch_structural_tag` in constrained/xgrammar_backend.py.
            Some(Constraint::Json(schema)) if self.server.takes_whitespace_limit => {
                let format = json!({"type": "json_schema", "json_schema": schema, "max_whitespace_cnt": MOST_WHITESPACE});
                params["structural_tag"] =
                    json!({"type": "structural_tag", "format": format}).to_string().into();
            }
            Some(Constraint::Json(schema)) => params["json_schema"] = schema.to_string().into(),
            Some(Constraint::Grammar(grammar)) => params["ebnf"] = grammar.as_str().into(),
            None => {}
        }
        params
    }
}

impl Backend for SglangBackend {
    fn room(&self, prompt_tokens: usize) -> Option<usize> {
        let free = self.context?.saturating_sub(prompt_tokens);
        let margin = (free / 2).clamp(1, CONTEXT_MARGIN);
        Some(free.saturating_sub(margin))
    }

    fn generate(&self, job: Job) -> BoxStream<'static, Result<Sampled, Error>> {
        let settings = self.settings(&job);
        GENERATE.generate(&self.endpoint, job, settings, Reader::default())
    }

    fn dropped_fields(&self) -> &'static [&'static str] {
        self.server.dropped_fields
    }

    fn forwarded_fields(&self) -> &'static [&'static str] {
        &FORWARDED
    }

    fn takes_images(&self) -> BoxFuture<'_, Result<bool, Error>> {
        Box::pin(ready(Ok(!self.is_older_than(OLDEST_WITH_IMAGES))))
    }

    /// For Kimi K3, SGLang 1.0.1 looks for this and not for Moonshot's spelling (multimodal/processors/kimi_k3.py).
    fn image_placeholder(&self) -> ImagePlaceholder {
        ImagePlaceholder::PadToken
    }
}

#[derive(Deserialize)]
struct Reply {
    /// Left unparsed, because each event of a default stream repeats all the ids so far.
    output_ids: Option<Box<RawValue>>,
    meta_info: MetaInfo,
}

#[derive(Deserialize)]
struct MetaInfo {
    #[serde(default)]
    completion_tokens: usize,
    prompt_tokens: Option<usize>,
    cached_tokens: Option<usize>,
    #[serde(default)]
    finish_reason: Value,
    output_token_logprobs: Option<Vec<ScoredToken>>,
    output_top_logprobs: Option<Vec<Option<Vec<ScoredToken>>>>,
    spec_verify_ct: Option<Value>,
    spec_num_correct_drafts: Option<Value>,
    spec_num_proposed_drafts: Option<Value>,
    /// How many passes accepted no draft, one draft, and so on.
    spec_correct_drafts_histogram: Option<Value>,
    // The names of the last three in version 0.5.
    spec_accept_token_num: Option<Value>,
    spec_draft_token_num: Option<Value>,
    spec_accept_histogram: Option<Value>,
}

impl MetaInfo {
    fn drafts(&self) -> Option<DraftCounts> {
        let passes = self.spec_verify_ct.as_ref()?.as_u64()?;
        let accepted = self.spec_num_correct_drafts.as_ref().or(self.spec_accept_token_num.as_ref());
        let drafted = self.spec_num_proposed_drafts.as_ref().or(self.spec_draft_token_num.as_ref());
        let histogram = self.spec_correct_drafts_histogram.as_ref().or(self.spec_accept_histogram.as_ref());
        let mut counts = DraftCounts {
            passes,
            drafted: drafted.and_then(Value::as_u64).unwrap_or(0),
            accepted: accepted.and_then(Value::as_u64).unwrap_or(0),
            by_position: Vec::new(),
        };
        if let Some(histogram) = histogram.and_then(Value::as_array) {
            let chain_length = (counts.drafted / passes.max(1)) as usize;
            let mut positions = DraftCounts::for_chains_of(chain_length.min(MAX_POSITIONS));
            for (accepted, passes) in (0..MAX_POSITIONS).zip(histogram) {
                positions.count(passes.as_u64().unwrap_or(0), accepted);
            }
            counts.by_position = positions.by_position;
        }
        Some(counts)
    }
}

/// `[logprob, id, text]`. The first is null for a token that a grammar ruled out.
#[derive(Deserialize)]
struct ScoredToken(Option<f64>, u32, IgnoredAny);

impl ScoredToken {
    fn id_and_logprob(&self) -> Option<(u32, f64)> {
        let Self(logprob, id, _) = *self;
        Some((id, logprob?))
    }
}

#[derive(Default)]
struct Reader {
    received: usize,
    drafts: Option<DraftCounts>,
    end: Option<JobEnd>,
}

impl ReplyReader for Reader {
    type Reply = Reply;

    fn read(&mut self, reply: Reply) -> Result<Vec<Sampled>, Error> {
        let meta = reply.meta_info;
        match meta.finish_reason["type"].as_str() {
            // The event's ids are no output: a refused grammar comes with a false id 0.
            Some("abort") => return Err(http::from_report(None, None, &meta.finish_reason)),
            Some(reason) => {
                self.drafts = meta.drafts();
                self.end = Some(JobEnd {
                    cut: reason != "stop",
                    prompt_tokens: meta.prompt_tokens,
                    cached_tokens: meta.cached_tokens,
                });
            }
            None => {}
        }
        // Whether the stream is cumulative or incremental, the new ids are the last ones.
        let count = meta.completion_tokens.saturating_sub(self.received);
        if count == 0 {
            return Ok(Vec::new());
        }
        self.received = meta.completion_tokens;
        let ids = reply.output_ids.and_then(|list| last_ids(list.get(), count)).ok_or_else(no_ids)?;
        Ok(match last_logprobs(&meta, count) {
            Some(logprobs) => vec![Sampled::Logprobs(logprobs), Sampled::Ids(ids)],
            None => vec![Sampled::Ids(ids)],
        })
    }

    fn take_drafts(&mut self) -> Option<DraftCounts> {
        self.drafts.take()
    }

    fn end(self) -> Option<JobEnd> {
        self.end
    }
}

fn last_ids(list: &str, count: usize) -> Option<Vec<u32>> {
    let items = list.strip_prefix('[')?.strip_suffix(']')?.rsplit(',');
    let mut ids = items.take(count).map(|id| id.trim().parse().ok()).collect::<Option<Vec<u32>>>()?;
    ids.reverse();
    (ids.len() == count).then_some(ids)
}

fn last_logprobs(meta: &MetaInfo, count: usize) -> Option<Vec<Logprob>> {
    let chosen = meta.output_token_logprobs.as_ref()?;
    let alternatives = meta.output_top_logprobs.as_deref().unwrap_or_default();
    let mut logprobs = Vec::new();
    for (index, token) in chosen.iter().enumerate().skip(chosen.len().saturating_sub(count)) {
        let Some((id, value)) = token.id_and_logprob() else { continue };
        let top = alternatives.get(index).into_iter().flatten().flatten();
        logprobs.push(Logprob::new(id, value, top.filter_map(ScoredToken::id_and_logprob)));
    }
    Some(logprobs)
}
