//! One chat request and the server's own answer, for callers that judge a server rather than mend it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use serde::Deserialize;
use serde_json::Value;
use truetoken_codec::Message;

use super::{ChatAttempt, chunk::Chunk, reply::Reply};
use crate::{Error, Request, ServedModel, Server, Usage, driver::Prepared, http::Replies};

/// What a server answered, as far as it got. Nothing in it is repaired.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Exchange {
    /// The HTTP status, if there was an answer.
    pub status: Option<u16>,
    /// The body as it came, less the key.
    pub transcript: String,
    /// The whole reply, or each event of the stream.
    pub events: Vec<Value>,
    /// Whether the answer was an event stream.
    pub is_stream: bool,
    /// Whether the server marked the end: with `[DONE]`, or by sending all of a whole reply.
    pub is_complete: bool,
    /// The message that the events add up to.
    pub message: Message,
    /// The field that its reasoning came in.
    pub reasoning_field: Option<&'static str>,
    /// The server's word for why the turn ended.
    pub finish_reason: Option<String>,
    /// The server's counts.
    pub usage: Option<Usage>,
    /// The time until the first text or argument.
    pub first_text: Option<Duration>,
    /// The time until the last event.
    pub elapsed: Duration,
    /// What ended the exchange, if it failed.
    pub error: Option<Error>,
}

impl Server {
    /// The chat API's form of a request in this server's dialect, with its history as it stands.
    pub fn chat_body(&self, model: &str, request: &Request) -> Value {
        let model = self.resolve(model).unwrap_or_else(|| ServedModel::named(model));
        let turn = Prepared::as_given(request.clone(), model.family);
        self.dialect.0.chat_body(&ChatAttempt::first(turn, Arc::new(model)))
    }

    /// Sends `body` to the chat API once, and reads the answer to its end.
    pub async fn exchange(&self, body: &Value) -> Exchange {
        let mut reply = Reply::default();
        let mut exchange = self.send("/v1/chat/completions", &[], body, Some(&mut reply)).await;
        exchange.reasoning_field = reply.reasoning_field;
        exchange.finish_reason = reply.finish_reason.take();
        exchange.usage = reply.usage.take();
        let (message, extras) = reply.into_message();
        exchange.message = Message { extra: extras.message, ..message };
        exchange
    }

    /// Like [`Server::exchange`], for another API. The caller reads the turn out of the events.
    pub async fn exchange_at(&self, route: &str, headers: &[(&str, &str)], body: &Value) -> Exchange {
        self.send(route, headers, body, None).await
    }

    async fn send(
        &self,
        route: &str,
        headers: &[(&str, &str)],
        body: &Value,
        chat_reply: Option<&mut Reply>,
    ) -> Exchange {
        let start = Instant::now();
        let stream = body["stream"] == true;
        let json = body.to_string().into();
        let mut replies = match self.endpoint.post_unchecked(route, headers, stream, json).await {
            Ok(replies) => replies,
            Err(error) => return Exchange { error: Some(error), ..Exchange::default() },
        };
        replies.transcript = Some(Vec::new());
        let mut exchange = Exchange::default();
        exchange.error = exchange.read(&mut replies, chat_reply, start).await.err();
        let transcript = replies.transcript.take().unwrap_or_default();
        Exchange {
            status: Some(replies.status()),
            transcript: self.endpoint.without_key(&String::from_utf8_lossy(&transcript)),
            is_stream: replies.is_stream(),
            is_complete: replies.is_complete(),
            ..exchange
        }
    }
}

impl Exchange {
    async fn read(
        &mut self,
        replies: &mut Replies,
        mut chat_reply: Option<&mut Reply>,
        start: Instant,
    ) -> Result<(), Error> {
        replies.accept().await?;
        while let Some(event) = replies.next::<Value>().await? {
            self.elapsed = start.elapsed();
            if let Some(reply) = &mut chat_reply {
                self.add_chunk(&event, reply)?;
            }
            self.events.push(event);
        }
        Ok(())
    }

    fn add_chunk(&mut self, event: &Value, reply: &mut Reply) -> Result<(), Error> {
        let chunk = Chunk::deserialize(event)
            .map_err(|error| Error::broken(format!("the upstream's reply cannot be read: {error}")))?;
        let delta = reply.add(chunk)?;
        if [delta.reasoning, delta.content, delta.arguments].iter().any(|text| !text.is_empty()) {
            self.first_text.get_or_insert(self.elapsed);
        }
        Ok(())
    }
}
