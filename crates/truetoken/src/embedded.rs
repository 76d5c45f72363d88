//! The embedded engine as a [`Backend`].

use std::sync::Arc;

use async_stream::try_stream;
use futures_util::stream::BoxStream;
use truetoken_codec::Tokenizer;
use truetoken_engine::{self as engine, Engine, Event, Finish};
use truetoken_turn::{Backend, Constraint, Error, ErrorKind, Job, JobEnd, Sampled, Sampling};

pub(crate) struct Embedded {
    pub(crate) engine: Engine,
    pub(crate) tokenizer: Arc<Tokenizer>,
}

impl Embedded {
    fn request(&self, job: Job) -> Result<engine::Request, Error> {
        let mut request = engine::Request {
            max_tokens: job.max_tokens.or(self.room(job.prompt.len())).unwrap_or_default(),
            prompt: job.prompt,
            sampling: sampling(&job.sampling.or(&job.model_sampling)),
            stop_ids: job.stop_ids,
            ..Default::default()
        };
        match job.constraint {
            None => {}
            Some(Constraint::NotBlank | Constraint::NoCall) => {
                let tokenizer = Arc::clone(&self.tokenizer);
                let is_visible = move |id| !tokenizer.bytes(id).unwrap_or_default().trim_ascii().is_empty();
                request.bar_stop_until = Some(Arc::new(is_visible));
            }
            Some(_) => return Err(Error::new(ErrorKind::Refused, "the embedded engine has no grammars")),
        }
        Ok(request)
    }
}

impl Backend for Embedded {
    fn room(&self, prompt_tokens: usize) -> Option<usize> {
        Some(self.engine.context_length().saturating_sub(prompt_tokens))
    }

    fn generate(&self, job: Job) -> BoxStream<'static, Result<Sampled, Error>> {
        let generation =
            self.request(job).and_then(|request| self.engine.generate(request).map_err(turn_error));
        Box::pin(try_stream! {
            let mut generation = generation?;
            loop {
                match generation.next().await.ok_or_else(|| turn_error(engine::Error::Stopped))? {
                    // One at a time, so that a stop string ends a turn at the same id with a drafter as without.
                    Event::Tokens(ids) => for id in ids {
                        yield Sampled::Ids(vec![id]);
                    },
                    Event::Finished { reason, cached_tokens } => {
                        let cut = reason == Finish::Length;
                        yield Sampled::End(JobEnd { cut, prompt_tokens: None, cached_tokens: Some(cached_tokens) });
                        break;
                    }
                    _ => {}
                }
            }
        })
    }

    fn gives_logprobs(&self) -> bool {
        false
    }

    fn is_alive(&self) -> bool {
        self.engine.is_alive()
    }
}

fn sampling(given: &Sampling) -> engine::Sampling {
    let neutral = engine::Sampling::default();
    let or = |value: Option<f64>, neutral| value.map_or(neutral, |value| value as f32);
    engine::Sampling {
        logit_bias: given.logit_bias.iter().map(|(&id, &bias)| (id, bias as f32)).collect(),
        repetition_penalty: or(given.repetition_penalty, neutral.repetition_penalty),
        presence_penalty: or(given.presence_penalty, neutral.presence_penalty),
        frequency_penalty: or(given.frequency_penalty, neutral.frequency_penalty),
        temperature: or(given.temperature, neutral.temperature),
        min_p: or(given.min_p, neutral.min_p),
        top_k: given.top_k.filter(|&count| count > 0).and_then(|count| count.try_into().ok()),
        top_p: or(given.top_p, neutral.top_p),
        seed: given.seed.map_or_else(rand::random, i64::cast_unsigned),
    }
}

fn turn_error(error: engine::Error) -> Error {
    let kind = match error {
        engine::Error::BadRequest(_) => ErrorKind::Refused,
        engine::Error::Overloaded => ErrorKind::Overloaded,
        _ => ErrorKind::Unavailable,
    };
    Error::new(kind, error.to_string())
}
