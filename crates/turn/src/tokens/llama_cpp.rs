//! llama.cpp's `/completion`.

use serde::Deserialize;
use serde_json::{Value, json};

use super::{Constraint, Job, Sampled, remote::Protocol};
use crate::Error;

/// llama.cpp allows an end token only where a grammar may end. A marker matches as its spelling.
const NOT_BLANK_GRAMMAR: &str = r"root ::= [ \t\r\n]{0,8} [^ \t\r\n] [^\x00]*";

#[derive(Default)]
pub(super) struct LlamaCpp {
    received: usize,
    end: Option<Sampled>,
}

#[derive(Deserialize)]
pub(super) struct Reply {
    content: String,
    #[serde(default)]
    tokens: Vec<u32>,
    #[serde(default)]
    tokens_predicted: usize,
    #[serde(default)]
    stop: bool,
    stop_type: Option<String>,
    #[serde(default)]
    timings: Value,
}

impl Protocol for LlamaCpp {
    const ROUTE: &'static str = "/completion";

    type Reply = Reply;

    fn body(mut job: Job, model: &str) -> Value {
        let repetition_penalty = job.sampling.repetition_penalty.take();
        job.sampling.top_k = job.sampling.top_k.map(|count| count.max(0));
        let mut body = Value::Object(job.sampling.to_json());
        body["model"] = model.into();
        body["prompt"] = job.prompt.into();
        body["n_predict"] = job.max_tokens.into();
        body["repeat_penalty"] = repetition_penalty.into();
        body["return_tokens"] = true.into();
        body["stream"] = job.stream.into();
        if let Some(marker) = job.pause_at {
            // A marker has no text to match unless it is preserved.
            body["stop"] = json!([marker]);
            body["preserved_tokens"] = json!([marker]);
        }
        match job.constraint {
            Some(Constraint::NotBlank) => body["grammar"] = NOT_BLANK_GRAMMAR.into(),
            Some(Constraint::Json(schema)) => body["json_schema"] = schema,
            None => {}
        }
        body
    }

    fn read(&mut self, reply: Reply) -> Result<Option<Sampled>, Error> {
        if reply.stop {
            let cached_tokens = reply.timings["cache_n"].as_u64().and_then(|count| count.try_into().ok());
            self.end = Some(Sampled::End { cut: reply.stop_type.as_deref() == Some("limit"), cached_tokens });
        }
        // A token that leaves a character unfinished gets no event. The next event has its text, but not its id.
        let tokens = reply.tokens_predicted.saturating_sub(self.received).max(reply.tokens.len());
        self.received = self.received.saturating_add(tokens);
        let has_gap = tokens > reply.tokens.len() && (reply.tokens.is_empty() || !reply.content.is_empty());
        Ok(Some(if has_gap {
            Sampled::Gap { text: reply.content, tokens }
        } else {
            Sampled::Ids(reply.tokens)
        }))
    }

    fn end(self) -> Option<Sampled> {
        self.end
    }
}
