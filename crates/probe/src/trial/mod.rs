//! Runs a check once.

mod agent_loop;
mod history;
mod prompts;

use serde_json::Value;

pub(crate) use self::agent_loop::MAX_ROUNDS;
use crate::{
    checks::{Check, RequestBuilder, Script},
    judge::{Outcome, all_fit, judge},
    session::{Reply, Session},
    stats::Mode,
};

pub(crate) struct Trial {
    pub(crate) mode: Mode,
    pub(crate) outcome: Outcome,
    /// If the turn finished with `tool_calls`, whether they all fit their schemas.
    pub(crate) calls_fit: Option<bool>,
    /// What went over the wire, unless the trial passed.
    pub(crate) wire: Option<WireRecord>,
}

/// A request and its answer, kept to show with a finding.
pub(crate) enum WireRecord {
    Chat(Box<Reply>),
    /// A request to a route that does not generate, and what came of it.
    Lookup {
        route: &'static str,
        body: Value,
        answer: String,
    },
}

impl Trial {
    /// Returns nothing if the run was interrupted.
    pub(crate) async fn run(
        check: &Check,
        mode: Mode,
        session: &Session<'_>,
        builder: RequestBuilder<'_>,
    ) -> Option<Self> {
        match &check.script {
            Script::Turn(body, expect) => {
                let reply = session.ask(body, mode).await?;
                Some(Self::of(judge(&reply, expect, builder.profile), reply))
            }
            Script::AgentLoop(start) => agent_loop::run(start.clone(), mode, session, builder).await,
            Script::ReasoningHistory(conversation) => {
                history::run(conversation, mode, session, builder).await
            }
            Script::Prompts(conversations) => {
                let (outcome, wire) = prompts::compare(conversations, builder).await;
                Some(Self { mode, outcome, calls_fit: None, wire })
            }
            Script::Skip(_) => None,
        }
    }

    pub(crate) fn is_streamed(&self) -> bool {
        self.mode == Mode::Streamed
    }

    /// The chat reply that it kept, if any.
    pub(crate) fn reply(&self) -> Option<&Reply> {
        match self.wire.as_ref()? {
            WireRecord::Chat(reply) => Some(reply),
            WireRecord::Lookup { .. } => None,
        }
    }

    fn of(outcome: Outcome, mut reply: Reply) -> Self {
        let mode = reply.mode;
        let calls_fit = (reply.finish() == "tool_calls").then(|| all_fit(&reply));
        // The transcript says the same in far less memory.
        reply.exchange.events = Vec::new();
        let wire = (!matches!(outcome, Outcome::Passed)).then(|| WireRecord::Chat(reply.into()));
        Self { mode, outcome, calls_fit, wire }
    }
}
