//! The embedded engine as a [`Backend`].

mod grammar;

use std::sync::Arc;

use async_stream::try_stream;
use futures_util::stream::BoxStream;
use serde_json::Value;
use truetoken_codec::Tokenizer;
use truetoken_engine::{self as engine, Engine, Event, Finish, Generation};
use truetoken_turn::{Backend, Constraint, Error, ErrorKind, Job, JobEnd, Logprob, Sampled, Sampling};

use self::grammar::{JsonMask, SchemaCompiler};

#[derive(Clone)]
pub(crate) struct Embedded {
    engine: Arc<Engine>,
    tokenizer: Arc<Tokenizer>,
    schemas: Arc<SchemaCompiler>,
}

impl Embedded {
    /// `end_ids` are the tokens that end a turn.
    pub(crate) fn new(engine: Engine, tokenizer: &Arc<Tokenizer>, end_ids: &[u32]) -> Self {
        Self {
            engine: Arc::new(engine),
            tokenizer: Arc::clone(tokenizer),
            schemas: Arc::new(SchemaCompiler::new(Arc::clone(tokenizer), end_ids)),
        }
    }

    async fn start(&self, job: Job) -> Result<Generation, Error> {
        let mut request = engine::Request {
            prompt: job.prompt,
            max_tokens: job.max_tokens.unwrap_or(usize::MAX),
            sampling: sampling(&job.sampling.or(&job.model_sampling)),
            stop_ids: job.stop_ids,
            logprobs: job.logprobs,
            caller: job.caller.unwrap_or_default(),
            ..Default::default()
        };
        let generation = match job.constraint {
            None => self.engine.generate(request),
            Some(Constraint::NotBlank | Constraint::NoCall) => {
                let tokenizer = Arc::clone(&self.tokenizer);
                request.bar_stop_until = Some(Arc::new(move |id| is_visible(&tokenizer, id)));
                self.engine.generate(request)
            }
            Some(Constraint::Json(schema)) => {
                let mask = self.compile(schema).await?;
                self.engine.generate_masked(request, Box::new(mask))
            }
            // llguidance reads GBNF only through a converter in Python.
            Some(_) => return Err(Error::new(ErrorKind::Refused, "the embedded engine cannot follow GBNF")),
        };
        generation.map_err(turn_error)
    }

    /// Compiles on a thread of its own, so that neither the gateway nor the engine waits for it.
    async fn compile(&self, schema: Value) -> Result<JsonMask, Error> {
        let schemas = Arc::clone(&self.schemas);
        let compiling = tokio::task::spawn_blocking(move || schemas.compile(schema));
        let mask = compiling.await.unwrap_or_else(|error| Err(error.into()));
        mask.map_err(|error| {
            Error::new(ErrorKind::Refused, format!("the embedded engine cannot follow this schema: {error}"))
        })
    }
}

impl Backend for Embedded {
    fn room(&self, prompt_tokens: usize) -> Option<usize> {
        Some(self.engine.context_length().saturating_sub(prompt_tokens))
    }

    fn generate(&self, job: Job) -> BoxStream<'static, Result<Sampled, Error>> {
        let embedded = self.clone();
        Box::pin(try_stream! {
            let mut generation = embedded.start(job).await?;
            loop {
                match generation.next().await.ok_or_else(|| turn_error(engine::Error::Stopped))? {
                    Event::Logprobs(steps) => yield Sampled::Logprobs(steps.iter().map(logprob).collect()),
                    // One at a time, so that a stop string ends a turn at the same id with drafts as without.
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

    fn is_alive(&self) -> bool {
        self.engine.is_alive()
    }
}

fn is_visible(tokenizer: &Tokenizer, id: u32) -> bool {
    !tokenizer.bytes(id).unwrap_or_default().trim_ascii().is_empty()
}

fn logprob(step: &engine::Logprobs) -> Logprob {
    let top = step.top.iter().map(|token| (token.id, token.logprob.into()));
    Logprob::new(step.sampled.id, step.sampled.logprob.into(), top)
}

fn sampling(given: &Sampling) -> engine::Sampling {
    let neutral = engine::Sampling::default();
    engine::Sampling {
        logit_bias: given.logit_bias.iter().map(|(&id, &bias)| (id, bias as f32)).collect(),
        repetition_penalty: f32_or(given.repetition_penalty, neutral.repetition_penalty),
        presence_penalty: f32_or(given.presence_penalty, neutral.presence_penalty),
        frequency_penalty: f32_or(given.frequency_penalty, neutral.frequency_penalty),
        temperature: f32_or(given.temperature, neutral.temperature),
        min_p: f32_or(given.min_p, neutral.min_p),
        top_k: given.top_k.filter(|&count| count > 0).and_then(|count| count.try_into().ok()),
        top_p: f32_or(given.top_p, neutral.top_p),
        seed: given.seed.map_or_else(rand::random, i64::cast_unsigned),
    }
}

fn f32_or(value: Option<f64>, default: f32) -> f32 {
    value.map_or(default, |value| value as f32)
}

fn turn_error(error: engine::Error) -> Error {
    let kind = match error {
        engine::Error::BadRequest(_) => ErrorKind::Refused,
        engine::Error::Overloaded => ErrorKind::Overloaded,
        _ => ErrorKind::Unavailable,
    };
    Error::new(kind, error.to_string())
}
