//! The ways in which turns break, by the names that logs, metrics and reports share.

use std::fmt;

use serde::{Serialize, Serializer};

/// A kind of failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum FaultKind {
    /// Reasoning is lost on its way back to the model.
    ReasoningHistory,
    /// A call id is foreign or damaged.
    ToolId,
    /// Markup arrives as text.
    MarkersLeak,
    /// The turn ends with neither text nor a call.
    EmptyTurn,
    /// The turn ends inside its reasoning.
    ReasoningOnly,
    /// Streaming loses what a whole reply keeps.
    DeltaBoundary,
    /// The reply's framing or finish reason is wrong.
    WireShape,
    /// Arguments are not JSON, or break their schema.
    BadArguments,
    /// The answer is not in the format that the caller asked for.
    BadFormat,
    /// A sound call is written in an unusual way.
    GrammarVariant,
    /// The token limit cut the turn.
    Truncation,
    /// The output repeats without end.
    Loop,
    /// Reasoning and the answer are in each other's place.
    ThinkingMode,
    /// Text that quotes a marker is taken for markup.
    QuotedMarker,
    /// The server refuses a request that others accept.
    RequestRejected,
    /// The calls are not the ones that the caller allowed or required.
    ToolChoice,
    /// The server's prompt is not the one that the model's own template gives.
    WrongTemplate,
    /// An image never reaches the model.
    LostImage,
    /// Part of a long prompt never reaches the model, or the model cannot use it.
    LostContext,
    /// A later turn finds nothing of the earlier ones in the server's prefix cache.
    CacheMiss,
    /// A turn breaks only with an agent's long prompt and many tools.
    AgentPrompt,
    /// A turn breaks only in the server's Messages API.
    MessagesApi,
    /// A turn breaks only in the server's Responses API.
    ResponsesApi,
}

impl FaultKind {
    /// The name in logs, metrics and reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::ReasoningHistory => "reasoning-history",
            Self::ToolId => "tool-id",
            Self::MarkersLeak => "markers-leak",
            Self::EmptyTurn => "empty-turn",
            Self::ReasoningOnly => "reasoning-only",
            Self::DeltaBoundary => "delta-boundary",
            Self::WireShape => "wire-shape",
            Self::BadArguments => "bad-arguments",
            Self::BadFormat => "bad-format",
            Self::GrammarVariant => "grammar-variant",
            Self::Truncation => "truncation",
            Self::Loop => "loop",
            Self::ThinkingMode => "thinking-mode",
            Self::QuotedMarker => "quoted-marker",
            Self::RequestRejected => "request-rejected",
            Self::ToolChoice => "tool-choice",
            Self::WrongTemplate => "wrong-template",
            Self::LostImage => "lost-image",
            Self::LostContext => "lost-context",
            Self::CacheMiss => "cache-miss",
            Self::AgentPrompt => "agent-prompt",
            Self::MessagesApi => "messages-api",
            Self::ResponsesApi => "responses-api",
        }
    }
}

impl fmt::Display for FaultKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

impl Serialize for FaultKind {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

/// One thing that was wrong with a turn or its history.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Fault {
    /// Its kind.
    pub kind: FaultKind,
    /// What exactly happened. Being static, it cannot hold a user's text, and so is safe to log.
    pub detail: &'static str,
}

/// A list of faults in which each stands once, however often it happened.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(transparent)]
pub struct Faults(Vec<Fault>);

impl Faults {
    /// Adds a fault, unless it is already listed.
    pub fn note(&mut self, kind: FaultKind, detail: &'static str) {
        self.extend([Fault { kind, detail }]);
    }
}

impl Extend<Fault> for Faults {
    fn extend<I: IntoIterator<Item = Fault>>(&mut self, faults: I) {
        for fault in faults {
            if !self.0.contains(&fault) {
                self.0.push(fault);
            }
        }
    }
}

impl std::ops::Deref for Faults {
    type Target = [Fault];

    fn deref(&self) -> &[Fault] {
        &self.0
    }
}
