//! What the model writes for one request, and how it reaches the client.

use std::ops::Range;
use std::time::Duration;

use serde_json::Value;
use tokio::sync::watch;

/// One scripted answer. Start from [`Reply::writes`], or another constructor, and chain the rest.
#[derive(Clone, Debug)]
pub struct Reply {
    pub(super) output: Output,
    pub(super) chunk: usize,
    /// Which of the text's ids are written.
    pub(super) part: Range<usize>,
    pub(super) spells_out: bool,
    pub(super) end_token: &'static str,
    pub(super) finish: Option<String>,
    pub(super) completion_tokens: Option<usize>,
    pub(super) prompt_tokens: Option<usize>,
    pub(super) cached_tokens: Option<usize>,
    pub(super) omitted_event: Option<&'static str>,
    pub(super) delay: Duration,
    pub(super) pace: Duration,
    pub(super) fault: Option<Fault>,
    pub(super) damage: Option<(Damage, f64)>,
    pub(super) gate: Option<Gate>,
    pub(super) headers: Vec<(String, String)>,
}

#[derive(Clone, Debug)]
pub(super) enum Output {
    Written(String),
    Fields(Vec<Field>),
    Error { status: u16, message: String },
    Raw { status: u16, content_type: &'static str, body: Vec<u8> },
    Endless(fn(usize) -> String),
}

/// A part of an assistant message, as a server's parsers deliver it.
#[derive(Clone, Debug)]
pub enum Field {
    /// Reasoning, under the name that the server uses for it.
    Reasoning(String),
    /// Text in `content`.
    Content(String),
    /// An entry of `tool_calls`.
    Call {
        /// The tool.
        name: String,
        /// The arguments' text, valid or not.
        arguments: String,
    },
}

/// What happens after the output, in place of the finish.
#[derive(Clone, Debug)]
pub enum Fault {
    /// Nothing more is sent, and the connection stays open.
    Stall,
    /// The connection is dropped in the middle of the body.
    Cut,
    /// The body ends in good order, but with no finish reason.
    Close,
    /// An error event inside the 200; unstreamed, whatever the server makes of a failure.
    Error(String),
    /// The server's scheduler gives the request up, with the finish reason `abort`.
    Abort,
}

/// What befalls a response at one of its bytes, whatever that byte is a part of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Damage {
    /// The connection is reset.
    Reset,
    /// The connection is closed.
    HangUp,
    /// Nothing more arrives, and the connection stays open.
    Silence,
    /// The body ends here in good order, as when a proxy has lost its own upstream.
    Truncation,
    /// These bytes come between those of the body.
    Garbage(&'static [u8]),
    /// The body's line goes on for ever.
    Flood,
}

/// Holds replies halfway until it is opened.
#[derive(Clone, Debug, Default)]
pub struct Gate(watch::Sender<bool>);

impl Gate {
    /// Lets the replies go on.
    pub fn open(&self) {
        self.0.send_replace(true);
    }

    pub(super) async fn pass(&self) {
        _ = self.0.subscribe().wait_for(|is_open| *is_open).await;
    }
}

impl Reply {
    fn new(output: Output) -> Self {
        Self {
            output,
            chunk: 1,
            part: 0..usize::MAX,
            spells_out: false,
            end_token: "<|im_end|>",
            finish: None,
            completion_tokens: None,
            prompt_tokens: None,
            cached_tokens: None,
            omitted_event: None,
            delay: Duration::ZERO,
            pace: Duration::ZERO,
            fault: None,
            damage: None,
            gate: None,
            headers: Vec::new(),
        }
    }

    /// The model writes `text` after the prompt, markers and all, then its end token.
    ///
    /// The request's token limit cuts it short. In chat mode the server's parsers split it into fields.
    pub fn writes(text: impl Into<String>) -> Self {
        Self::new(Output::Written(text.into()))
    }

    /// Chat mode only: the server delivers exactly these fields, as a faulty parser might.
    pub fn fields(fields: impl IntoIterator<Item = Field>) -> Self {
        Self::new(Output::Fields(fields.into_iter().collect()))
    }

    /// An error status, with a body of the server's own shape.
    pub fn error(status: u16, message: impl Into<String>) -> Self {
        Self::new(Output::Error { status, message: message.into() })
    }

    /// Exactly this JSON.
    pub fn json(status: u16, body: &Value) -> Self {
        Self::bytes(status, "application/json", body.to_string())
    }

    /// Exactly these bytes, as an event stream.
    pub fn events(body: impl Into<Vec<u8>>) -> Self {
        Self::bytes(200, "text/event-stream", body)
    }

    /// Exactly these bytes, in one piece unless [`Reply::in_chunks_of`] says otherwise.
    pub fn bytes(status: u16, content_type: &'static str, body: impl Into<Vec<u8>>) -> Self {
        Self::new(Output::Raw { status, content_type, body: body.into() }).in_chunks_of(usize::MAX)
    }

    /// An event stream without end, whose events are made from their numbers as fast as the client takes them.
    pub fn endless(event: fn(usize) -> String) -> Self {
        Self::new(Output::Endless(event))
    }

    /// Sets how many tokens (token mode), characters (chat mode) or raw bytes go out at once. The default is 1.
    pub fn in_chunks_of(self, chunk: usize) -> Self {
        Self { chunk, ..self }
    }

    /// Writes only these of the text's ids, which may begin or end inside a character.
    pub fn only_ids(self, part: Range<usize>) -> Self {
        Self { part, ..self }
    }

    /// Writes words letter by letter, as no tokenizer would split them.
    pub fn spelled_out(self) -> Self {
        Self { spells_out: true, ..self }
    }

    /// Ends on this marker in place of `<|im_end|>`. A server may have more end tokens than the model's files name.
    pub fn ended_by(self, end_token: &'static str) -> Self {
        Self { end_token, ..self }
    }

    /// Chat mode only: reports this finish reason, true or not.
    pub fn labelled(self, finish: &str) -> Self {
        Self { finish: Some(finish.into()), ..self }
    }

    /// Chat mode only: reports this many completion tokens, true or not.
    pub fn counted_as(self, completion_tokens: usize) -> Self {
        Self { completion_tokens: Some(completion_tokens), ..self }
    }

    /// Chat mode only: reports this many prompt tokens, in place of a quarter of the messages' bytes.
    pub fn prompted_with(self, prompt_tokens: usize) -> Self {
        Self { prompt_tokens: Some(prompt_tokens), ..self }
    }

    /// Chat mode only: reports that this many of the prompt's tokens were cached.
    pub fn cached(self, cached_tokens: usize) -> Self {
        Self { cached_tokens: Some(cached_tokens), ..self }
    }

    /// The Messages and Responses APIs only: leaves the events of this type out of a stream.
    pub fn without_events(self, kind: &'static str) -> Self {
        Self { omitted_event: Some(kind), ..self }
    }

    /// Waits before the response's head.
    pub fn after(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    /// Waits before each piece of the body.
    pub fn paced(self, pace: Duration) -> Self {
        Self { pace, ..self }
    }

    /// Ends in a fault.
    pub fn then(self, fault: Fault) -> Self {
        Self { fault: Some(fault), ..self }
    }

    /// Suffers `damage` at a `place` from 0, its first byte, to 1, about its last.
    pub fn damaged(self, damage: Damage, place: f64) -> Self {
        Self { damage: Some((damage, place)), ..self }
    }

    /// Waits at `gate` after half of its pieces.
    pub fn held_by(self, gate: &Gate) -> Self {
        Self { gate: Some(gate.clone()), ..self }
    }

    /// Adds a response header, such as `Retry-After`.
    pub fn with_header(mut self, name: &str, value: &str) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }
}
