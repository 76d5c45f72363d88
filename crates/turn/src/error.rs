//! Why a turn failed, sorted by what the caller can do about it.

use std::time::Duration;

use truetoken_codec::Fault;

/// A turn that could not be delivered.
///
/// The message may quote the server, and so a prompt: show it to the caller, and log [`Error::loggable`].
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct Error {
    /// What went wrong.
    pub kind: ErrorKind,
    /// The cause and, where there is one, the next step.
    pub message: String,
    /// The request's field that is to blame.
    pub param: Option<String>,
    /// The server's own status, if the error is its answer.
    pub status: Option<u16>,
    /// How long the server asked us to wait.
    pub retry_after: Option<Duration>,
    /// What the server objected to, where its words show that.
    pub refusal: Option<Refusal>,
    pub(crate) quotes_server: bool,
    /// Whether the reply just ended, with nothing wrong in what had come of it.
    pub(crate) is_cut_off: bool,
}

/// What a server objected to in a request. Its words are sorted once, where its error is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Refusal {
    /// It was started without a parser for calls.
    NoCallParser,
    /// It cannot force a call, or not with this request.
    ToolChoice,
    /// It takes only a subset of JSON Schema in tools.
    ToolSchema,
    /// It does not know `stream_options`.
    StreamOptions,
    /// The limit on the output is more than its context has left, though the prompt may fit.
    TokenLimit,
    /// It does not take this `reasoning_effort`.
    ReasoningEffort,
    /// It cannot limit the reasoning.
    ThinkingBudget,
    /// It does not take reasoning in the history under this name.
    ReasoningField(&'static str),
    /// It does not take this way to switch thinking.
    ThinkingSwitch,
    /// Its model cannot see images.
    Images,
    /// It was started without the template engine that tools need.
    NoTemplateEngine,
    /// It cannot hold an answer to a `response_format`.
    Format,
}

/// The kinds of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// This request will never be accepted.
    Refused,
    /// The prompt leaves no room in the model's context.
    ContextOverflow,
    /// The server does not accept our key.
    Unauthorized,
    /// The account has run out of money.
    OutOfCredit,
    /// The server is busy, or a rate limit was reached. Later, the same request may work.
    Overloaded,
    /// The server is down, or still loading.
    Unavailable,
    /// The server went silent.
    Stalled,
    /// The server failed, broke off, or sent what cannot be read.
    Broken,
    /// The model's turn had this fault, and no attempt mended it.
    Unrecovered(Fault),
    /// Our own settings or the model's files are wrong, so no request will work.
    Misconfigured,
}

impl ErrorKind {
    /// The name in logs, metrics and error codes.
    pub fn name(self) -> &'static str {
        match self {
            Self::Refused => "refused",
            Self::ContextOverflow => "context_length_exceeded",
            Self::Unauthorized => "upstream_unauthorized",
            Self::OutOfCredit => "out_of_credit",
            Self::Overloaded => "overloaded",
            Self::Unavailable => "upstream_unavailable",
            Self::Stalled => "upstream_stalled",
            Self::Broken => "upstream_broken",
            Self::Unrecovered(_) => "unrecovered",
            Self::Misconfigured => "misconfigured",
        }
    }
}

impl Error {
    /// An error of our own, rather than a server's.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            param: None,
            status: None,
            retry_after: None,
            refusal: None,
            quotes_server: false,
            is_cut_off: false,
        }
    }

    /// A refusal that names the request's field.
    pub fn refused(param: impl Into<String>, message: impl Into<String>) -> Self {
        Self { param: Some(param.into()), ..Self::new(ErrorKind::Refused, message) }
    }

    /// Whether the server itself reported the failure, with a status or inside its reply.
    pub fn is_servers_report(&self) -> bool {
        self.quotes_server
    }

    /// The message, unless it could hold a user's text.
    pub fn loggable(&self) -> Option<&str> {
        (!self.quotes_server && self.kind != ErrorKind::Refused).then_some(&self.message)
    }

    pub(crate) fn misconfigured(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Misconfigured, message)
    }

    pub(crate) fn broken(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Broken, message)
    }

    pub(crate) fn cut_off(message: impl Into<String>) -> Self {
        Self { is_cut_off: true, ..Self::broken(message) }
    }

    pub(crate) fn broke_off() -> Self {
        Self::cut_off("the upstream broke off before the end of the turn; try again, and see its log")
    }

    pub(crate) fn aborted() -> Self {
        Self::cut_off("the upstream aborted the turn; try again, and see its log")
    }
}

impl From<truetoken_codec::Error> for Error {
    fn from(error: truetoken_codec::Error) -> Self {
        if error.is_callers_fault() {
            Self::refused("messages", error.to_string())
        } else {
            Self::misconfigured(error.to_string())
        }
    }
}
