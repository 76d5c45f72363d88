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
    /// A token without text, until the next event shows whether it ended the output. llama.cpp picks its own end
    /// tokens by their spelling, such as Kimi's `[EOT]`.
    held: Option<u32>,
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

    fn settings(mut job: Job, model: &str) -> Value {
        let repetition_penalty = job.sampling.repetition_penalty.take();
        job.sampling.top_k = job.sampling.top_k.map(|count| count.max(0));
        let mut body = Value::Object(job.sampling.to_json());
        body["model"] = model.into();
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
            Some(Constraint::Grammar(grammar)) => body["grammar"] = grammar.into(),
            None => {}
        }
        body
    }

    fn read(&mut self, reply: Reply) -> Result<Vec<Sampled>, Error> {
        let Reply { content, tokens: mut ids, stop, stop_type, .. } = reply;
        if stop {
            let cached_tokens = reply.timings["cache_n"].as_u64().and_then(|count| count.try_into().ok());
            self.end = Some(Sampled::End { cut: stop_type.as_deref() == Some("limit"), cached_tokens });
        }
        let tokens = reply.tokens_predicted.saturating_sub(self.received).max(ids.len());
        self.received = self.received.saturating_add(tokens);
        // A token that leaves a character unfinished gets no event. The next event has its text, but not its id.
        if tokens > ids.len() && (ids.is_empty() || !content.is_empty()) {
            return Ok(vec![
                Sampled::Ids(Vec::from_iter(self.held.take())),
                Sampled::Gap { text: content, tokens },
            ]);
        }

        ids.splice(..0, self.held.take());
        let mut end_token = None;
        if stop_type.as_deref() == Some("eos") {
            end_token = ids.pop().map(Sampled::EndToken);
        } else if !stop && content.is_empty() {
            self.held = ids.pop();
        }
        Ok([Sampled::Ids(ids)].into_iter().chain(end_token).collect())
    }

    fn end(self) -> Option<Sampled> {
        self.end
    }
}
