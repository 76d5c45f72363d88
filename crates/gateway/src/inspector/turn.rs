//! What the inspector has of one turn.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use serde::Serialize;
use truetoken_codec::{Codec, Faults, Message, Part, Reading, ToolCall};
use truetoken_turn::{Output, Request, Trace};

use super::paged::Paged;
use crate::{
    body::{self, Fields},
    failure::Failure,
};

/// The outcome of a turn that has none yet.
pub(super) const RUNNING: &str = "running";
/// What a turn costs beside its texts and ids, with its summary.
const TURN_BYTES: usize = 2048;
/// What an attempt or a call costs likewise.
const PART_BYTES: usize = 512;
const EXCERPT_CHARACTERS: usize = 120;

/// A turn's line in the list.
#[derive(Clone, Default, Serialize)]
pub(super) struct Summary {
    /// Ours. Clients may give several requests one id.
    pub(super) number: u64,
    pub(super) request_id: Arc<str>,
    /// When it came, in milliseconds since 1970.
    pub(super) time: u64,
    /// How long it took, or has taken so far.
    pub(super) ms: f64,
    pub(super) api: &'static str,
    /// The name of its key, or else the user that it names.
    pub(super) caller: Option<String>,
    pub(super) model: Option<String>,
    pub(super) session: Option<String>,
    /// What the client calls the session.
    pub(super) session_name: Option<String>,
    pub(super) mode: Option<&'static str>,
    pub(super) is_streamed: bool,
    /// As in the metrics, or [`RUNNING`].
    pub(super) outcome: &'static str,
    /// Every kind that was seen, repaired or not.
    pub(super) faults: BTreeSet<&'static str>,
    pub(super) attempts: usize,
    pub(super) prompt_tokens: Option<usize>,
    pub(super) cached_tokens: Option<u64>,
    pub(super) completion_tokens: Option<usize>,
    /// The start of the request's last message.
    pub(super) asked: String,
    /// The start of the reply or the error.
    pub(super) answered: String,
}

impl Summary {
    /// Adds what only the turn's trace knows.
    pub(super) fn note_trace(&mut self, trace: &Trace) {
        self.attempts = trace.attempts.len();
        self.prompt_tokens = self.prompt_tokens.or(trace.prompt.as_ref().map(Vec::len));
        let of_attempts = trace.attempts.iter().filter_map(|attempt| attempt.fault.as_ref());
        self.faults.extend(trace.request_repairs.iter().chain(of_attempts).map(|fault| fault.kind.name()));
    }
}

/// A request for a turn, and what came of it.
#[derive(Clone)]
pub(super) struct Turn {
    pub(super) summary: Arc<Summary>,
    /// Known once the request has been read.
    pub(super) caller_id: Option<u64>,
    pub(super) began: Instant,
    pub(super) times: Times,
    /// As the client sent it.
    pub(super) body: Paged<u8>,
    /// How its API reads a body.
    pub(super) read: fn(Fields) -> Result<Request, Failure>,
    /// The trace's prompt, which is taken out of it. It is empty in chat mode.
    pub(super) prompt: Paged<u32>,
    pub(super) trace: Trace,
    /// Why it went by chat mode, where the gateway has token mode.
    pub(super) fallback: Option<String>,
    /// The reply, or as much as had been streamed of one that broke off.
    pub(super) sent: Option<Message>,
    /// The place among the trace's attempts of the one that was delivered.
    pub(super) delivered_attempt: Option<usize>,
    pub(super) repairs: Faults,
    pub(super) defects: Faults,
    pub(super) error: Option<ClientError>,
    /// Whether its texts and ids were dropped for their size.
    pub(super) is_too_large: bool,
}

/// When the steps around a turn's attempts came, counted from its beginning.
#[derive(Clone, Copy, Default)]
pub(super) struct Times {
    pub(super) read: Option<Duration>,
    /// The first text or call was handed to the client's stream.
    pub(super) first_sent: Option<Duration>,
    pub(super) ended: Option<Duration>,
}

/// A failure as the client was told it.
#[derive(Clone, Serialize)]
pub(super) struct ClientError {
    pub(super) status: u16,
    pub(super) code: &'static str,
    pub(super) message: String,
}

impl Turn {
    pub(super) fn summary_mut(&mut self) -> &mut Summary {
        Arc::make_mut(&mut self.summary)
    }

    /// Takes over the turn's trace as it stands.
    pub(super) fn adopt(&mut self, mut trace: Trace) {
        self.summary_mut().note_trace(&trace);
        self.prompt = trace.prompt.take().map(Paged::from).unwrap_or_default();
        self.trace = trace;
    }

    /// The request, read again from its body. A body that was refused the first time is not tried.
    pub(super) fn request(&self) -> Option<Request> {
        self.caller_id?;
        body::parse_again(self.body.to_vec()).and_then(self.read).ok()
    }

    /// What its ids are read with.
    pub(super) fn codec(&self) -> Option<&Codec> {
        self.trace.model()?.codec().map(Arc::as_ref)
    }

    pub(super) fn ended_before(&self, other: &Self) -> bool {
        self.times.ended.is_some_and(|elapsed| self.began + elapsed <= other.began)
    }

    /// About what it takes beside the pages of its body and its prompt.
    pub(super) fn own_bytes(&self) -> usize {
        let mut bytes = TURN_BYTES + self.body.own_bytes() + self.prompt.own_bytes();
        bytes += self.sent.as_ref().map_or(0, message_bytes);
        bytes += self.error.as_ref().map_or(0, |error| error.message.len());
        for attempt in &self.trace.attempts {
            bytes += PART_BYTES + output_bytes(&attempt.output) + reading_bytes(&attempt.reading);
        }
        bytes
    }

    /// About what it would take if it shared nothing.
    pub(super) fn bytes(&self) -> usize {
        self.own_bytes() + self.body.len() + self.prompt.len() * size_of::<u32>()
    }

    /// Keeps its summary, its faults and its times.
    pub(super) fn drop_texts(&mut self) {
        self.is_too_large = true;
        self.body = Paged::default();
        self.prompt = Paged::default();
        self.sent = None;
        if let Some(error) = &mut self.error {
            error.message = excerpt(&error.message);
        }
        for attempt in &mut self.trace.attempts {
            attempt.output = Output::Chat(Message::default());
            attempt.reading = Reading::default();
        }
    }
}

fn output_bytes(output: &Output) -> usize {
    match output {
        Output::Tokens(tokens) => tokens.ids.capacity() * size_of::<u32>() + tokens.chosen.capacity(),
        Output::Chat(message) => message_bytes(message),
    }
}

fn reading_bytes(reading: &Reading) -> usize {
    let calls: usize = reading.calls.iter().map(|reading| call_bytes(&reading.call)).sum();
    reading.reasoning.len() + reading.content.len() + calls
}

fn message_bytes(message: &Message) -> usize {
    let calls: usize = message.tool_calls.iter().map(call_bytes).sum();
    let text: usize = texts(message).map(str::len).sum();
    message.reasoning.as_ref().map_or(0, String::capacity) + text + calls
}

fn call_bytes(call: &ToolCall) -> usize {
    PART_BYTES + call.id.len() + call.name.len() + call.arguments.capacity()
}

/// A message's parts of text.
pub(super) fn texts(message: &Message) -> impl DoubleEndedIterator<Item = &str> {
    message.content.iter().filter_map(|part| match part {
        Part::Text(text, _) => Some(text.as_str()),
        Part::Media(_) => None,
    })
}

/// The start of a text.
pub(super) fn excerpt(text: &str) -> String {
    text.trim_start().chars().take(EXCERPT_CHARACTERS).collect()
}

pub(super) fn milliseconds(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1000.0
}
