//! llama.cpp's `/completion`.

use futures_util::stream::BoxStream;
use serde::Deserialize;
use serde_json::{Value, json};

use super::rename_repetition_penalty;
use crate::{
    Backend, Constraint, Endpoint, Error, Job, JobEnd, Logprob, Sampled, ServedModel, Server,
    server::token_route::{ReplyReader, TokenRoute},
};

const COMPLETION: TokenRoute = TokenRoute { path: "/completion", prompt_field: "prompt" };

/// The fields that this route reads as the chat API does. See `tools/server/server-schema.cpp`.
const FORWARDED: [&str; 21] = [
    "cache_prompt",
    "dry_allowed_length",
    "dry_base",
    "dry_multiplier",
    "dry_penalty_last_n",
    "dry_sequence_breakers",
    "dynatemp_exponent",
    "dynatemp_range",
    "id_slot",
    "lora",
    "min_keep",
    "mirostat",
    "mirostat_eta",
    "mirostat_tau",
    "repeat_last_n",
    "repeat_penalty",
    "samplers",
    "top_n_sigma",
    "typical_p",
    "xtc_probability",
    "xtc_threshold",
];

pub(super) struct LlamaCppBackend {
    endpoint: Endpoint,
    model: String,
    context: Option<usize>,
}

impl LlamaCppBackend {
    pub(super) fn new(server: &Server, model: &ServedModel) -> Self {
        Self { endpoint: server.endpoint.clone(), model: model.name.clone(), context: model.context }
    }

    fn settings(&self, job: &Job) -> Value {
        // What is left out, it takes from its flags.
        let mut settings = Value::Object(job.sampling.clone().with_no_top_k_as(0).to_json());
        rename_repetition_penalty(&mut settings);
        job.passthrough.forward(&FORWARDED, &mut settings);
        settings["model"] = self.model.as_str().into();
        settings["return_tokens"] = true.into();
        settings["stream"] = job.stream.into();
        if let Some(limit) = job.max_tokens {
            settings["n_predict"] = limit.into();
        }
        if let Some(count) = job.logprobs {
            // At zero it gives not even the chosen token's.
            settings["n_probs"] = count.max(1).into();
        }
        if let Some(marker) = &job.pause_at {
            // It stops only at text, and a marker has none unless it is preserved.
            settings["stop"] = json!([marker]);
            settings["preserved_tokens"] = json!([marker]);
        }
        match &job.constraint {
            Some(Constraint::NotBlank) => settings["grammar"] = not_blank_grammar(None).into(),
            Some(Constraint::NoCall) => {
                let marker_start = job.pause_at.as_deref().and_then(|marker| marker.chars().next());
                settings["grammar"] = not_blank_grammar(marker_start).into();
            }
            Some(Constraint::Json(schema)) => settings["json_schema"] = schema.clone(),
            Some(Constraint::Grammar(grammar)) => settings["grammar"] = grammar.as_str().into(),
            None => {}
        }
        settings
    }
}

impl Backend for LlamaCppBackend {
    fn room(&self, prompt_tokens: usize) -> Option<usize> {
        Some(self.context?.saturating_sub(prompt_tokens))
    }

    fn generate(&self, job: Job) -> BoxStream<'static, Result<Sampled, Error>> {
        let settings = self.settings(&job);
        COMPLETION.generate(&self.endpoint, job, settings, Reader::default())
    }

    fn forwarded_fields(&self) -> &'static [&'static str] {
        &FORWARDED
    }
}

/// Any text whose first visible character is not `barred`. llama.cpp allows an end token only where a grammar may
/// end, and matches a marker as its spelling.
fn not_blank_grammar(barred: Option<char>) -> String {
    let barred = barred.map(|character| format!(r"\U{:08X}", u32::from(character))).unwrap_or_default();
    format!(r"root ::= [ \t\r\n]{{0,8}} [^ \t\r\n{barred}] [^\x00]*")
}

#[derive(Deserialize)]
struct Reply {
    content: String,
    #[serde(default)]
    tokens: Vec<u32>,
    #[serde(default)]
    tokens_predicted: usize,
    #[serde(default)]
    completion_probabilities: Vec<ScoredToken>,
    #[serde(default)]
    stop: bool,
    stop_type: Option<String>,
    #[serde(default)]
    timings: Value,
}

#[derive(Deserialize)]
struct ScoredToken {
    id: u32,
    logprob: f64,
    #[serde(default)]
    top_logprobs: Vec<ScoredToken>,
}

impl ScoredToken {
    fn to_logprob(&self) -> Logprob {
        Logprob::new(self.id, self.logprob, self.top_logprobs.iter().map(|other| (other.id, other.logprob)))
    }
}

#[derive(Default)]
struct Reader {
    received: usize,
    /// A token without text, until the next event shows whether it ended the output. llama.cpp picks its own end
    /// tokens by their spelling, such as Kimi's `[EOT]`.
    held: Option<u32>,
    end: Option<JobEnd>,
}

impl ReplyReader for Reader {
    type Reply = Reply;

    fn read(&mut self, reply: Reply) -> Result<Vec<Sampled>, Error> {
        let mut pieces = Vec::new();
        if !reply.completion_probabilities.is_empty() {
            let logprobs = reply.completion_probabilities.iter().map(ScoredToken::to_logprob);
            pieces.push(Sampled::Logprobs(logprobs.collect()));
        }
        let stop_type = reply.stop_type.as_deref();
        if reply.stop {
            let cached_tokens = reply.timings["cache_n"].as_u64().and_then(|count| count.try_into().ok());
            self.end = Some(JobEnd { cut: stop_type == Some("limit"), prompt_tokens: None, cached_tokens });
        }

        let new_tokens = reply.tokens_predicted.saturating_sub(self.received).max(reply.tokens.len());
        self.received = self.received.saturating_add(new_tokens);
        let mut ids = Vec::from_iter(self.held.take());
        // A token that leaves a character unfinished gets no event. The next event has its text, but not its id.
        let lacks_ids =
            new_tokens > reply.tokens.len() && (reply.tokens.is_empty() || !reply.content.is_empty());
        if lacks_ids {
            pieces.extend([Sampled::Ids(ids), Sampled::Gap { text: reply.content, tokens: new_tokens }]);
            return Ok(pieces);
        }

        ids.extend(reply.tokens);
        let mut end_token = None;
        if stop_type == Some("eos") {
            end_token = ids.pop();
        } else if !reply.stop && reply.content.is_empty() {
            self.held = ids.pop();
        }
        pieces.push(Sampled::Ids(ids));
        pieces.extend(end_token.map(Sampled::EndToken));
        Ok(pieces)
    }

    fn end(self) -> Option<JobEnd> {
        self.end
    }
}
