//! A [`Backend`] over HTTP. Each server supplies only its [`Protocol`].

use std::{collections::BTreeMap, marker::PhantomData, mem, sync::Arc};

use async_stream::try_stream;
use futures_util::stream::BoxStream;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{Backend, Job, Sampled, llama_cpp::LlamaCpp, sglang::Sglang, vllm::Vllm};
use crate::{Dialect, Endpoint, Error, ErrorKind, Server};

/// vLLM and SGLang can bar stopping only by a count. An empty turn is at most one space, and each token more
/// would pad a short answer.
pub(super) const NOT_BLANK_TOKENS: usize = 2;

/// One server's token API. A value reads one response.
pub(super) trait Protocol: Default + Send + 'static {
    const ROUTE: &'static str;
    /// The field for the prompt's ids.
    const PROMPT: &'static str = "prompt";

    /// A whole reply, or an event of a stream.
    type Reply: DeserializeOwned + Send;

    /// The request, but for its prompt.
    fn settings(job: Job, model: &str) -> Value;

    /// The output in a reply.
    fn read(&mut self, reply: Self::Reply) -> Result<Vec<Sampled>, Error>;

    /// The [`Sampled::End`], if a reply said how the output ended.
    fn end(self) -> Option<Sampled>;

    /// How many of the context's `free` places a request may ask for.
    fn usable(free: usize) -> usize {
        free
    }
}

pub(crate) fn connect(server: &Server, model: &str) -> Result<Arc<dyn Backend>, Error> {
    match server.dialect {
        Dialect::Vllm => Ok(Remote::<Vllm>::shared(server, model)),
        Dialect::Sglang => Ok(Remote::<Sglang>::shared(server, model)),
        Dialect::LlamaCpp => Ok(Remote::<LlamaCpp>::shared(server, model)),
        other => Err(Error::new(
            ErrorKind::Misconfigured,
            format!("token mode needs vLLM, SGLang or llama.cpp, and this server's dialect is {other}"),
        )),
    }
}

/// The ids stay out of the JSON tree, in which each would take eighteen times the memory.
#[derive(Serialize)]
struct Body {
    #[serde(flatten)]
    settings: Value,
    #[serde(flatten)]
    prompt: BTreeMap<&'static str, Vec<u32>>,
}

struct Remote<P> {
    endpoint: Endpoint,
    model: String,
    context: Option<usize>,
    protocol: PhantomData<fn() -> P>,
}

impl<P: Protocol> Remote<P> {
    fn shared(server: &Server, model: &str) -> Arc<dyn Backend> {
        // An adapter's card has no context, so the base model's stands in.
        let context = server.model(model).into_iter().chain(&server.models).find_map(|model| model.context);
        Arc::new(Self {
            endpoint: server.endpoint.clone(),
            model: model.into(),
            context,
            protocol: PhantomData,
        })
    }
}

impl<P: Protocol> Backend for Remote<P> {
    fn room(&self, prompt_tokens: usize) -> Option<usize> {
        self.context.map(|context| P::usable(context.saturating_sub(prompt_tokens)))
    }

    fn generate(&self, mut job: Job) -> BoxStream<'static, Result<Sampled, Error>> {
        let (endpoint, stream) = (self.endpoint.on_behalf_of(job.request_id.take()), job.stream);
        let prompt = [(P::PROMPT, mem::take(&mut job.prompt))].into();
        let body = Body { settings: P::settings(job, &self.model), prompt };
        Box::pin(try_stream! {
            let mut replies = endpoint.post(P::ROUTE, stream, || body).await?;
            let mut protocol = P::default();
            while let Some(reply) = replies.next().await? {
                for sampled in protocol.read(reply)? {
                    yield sampled;
                }
            }
            yield protocol.end().ok_or_else(Error::broke_off)?;
        })
    }
}

pub(super) fn no_ids() -> Error {
    Error::broken("the upstream sent text without its token ids; upgrade it, or use --mode chat")
}
