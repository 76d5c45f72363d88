//! What the servers' token routes have in common: one POST, answered whole or as events.

use std::collections::BTreeMap;

use async_stream::try_stream;
use futures_util::stream::BoxStream;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{DraftCounts, Endpoint, Error, Job, JobEnd, Sampled};

/// vLLM and SGLang can bar stopping only by a count of tokens. An empty turn is at most one space, and each token
/// more would pad a short answer.
const NOT_BLANK_TOKENS: usize = 2;

/// Reads one response of a token route.
pub(super) trait ReplyReader: Send + 'static {
    /// A whole reply, or an event of a stream.
    type Reply: DeserializeOwned + Send;

    /// The output in a reply.
    fn read(&mut self, reply: Self::Reply) -> Result<Vec<Sampled>, Error>;

    /// What speculation did for this job, if a reply said so.
    fn take_drafts(&mut self) -> Option<DraftCounts> {
        None
    }

    /// How the output ended, if a reply said so.
    fn end(self) -> Option<JobEnd>;
}

/// A token route.
#[derive(Clone, Copy)]
pub(super) struct TokenRoute {
    pub(super) path: &'static str,
    /// The field for the prompt's ids.
    pub(super) prompt_field: &'static str,
}

/// The ids stay out of the JSON tree, in which each would take eighteen times the memory.
#[derive(Serialize)]
struct Body {
    #[serde(flatten)]
    settings: Value,
    #[serde(flatten)]
    prompt: BTreeMap<&'static str, Vec<u32>>,
}

impl TokenRoute {
    /// Posts the job's prompt beside `settings`, and reads the answer with `reader`.
    pub(super) fn generate(
        self,
        endpoint: &Endpoint,
        job: Job,
        settings: Value,
        mut reader: impl ReplyReader,
    ) -> BoxStream<'static, Result<Sampled, Error>> {
        let endpoint = endpoint.on_behalf_of(job.request_id).in_session(job.session_key);
        let body = Body { settings, prompt: [(self.prompt_field, job.prompt)].into() };
        let stream = job.stream;
        Box::pin(try_stream! {
            let mut replies = endpoint.post(self.path, stream, || body).await?;
            while let Some(reply) = replies.next().await? {
                for sampled in reader.read(reply)? {
                    yield sampled;
                }
            }
            if let Some(drafts) = reader.take_drafts() {
                yield Sampled::Drafts(drafts);
            }
            yield Sampled::End(reader.end().ok_or_else(Error::broke_off)?);
        })
    }
}

/// The least count of tokens that keeps a job from being blank. Servers refuse one above the job's limit.
pub(super) fn not_blank_tokens(job: &Job) -> usize {
    job.max_tokens.map_or(NOT_BLANK_TOKENS, |limit| limit.min(NOT_BLANK_TOKENS))
}

pub(super) fn no_ids() -> Error {
    Error::broken("the upstream sent text without its token ids; upgrade it, or use --mode chat")
}
