//! Runs a check once.

mod agent_loop;
mod history;
mod image;
mod prefix_cache;
mod prompts;
mod recall;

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
    Turn(Box<Reply>),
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
            Script::AgentLoop(script) => agent_loop::run(script, mode, session, builder).await,
            Script::Image => image::run(mode, session, builder).await,
            Script::Recall => recall::run(None, mode, session, builder).await,
            Script::LongPrompt(tokens) => recall::run(Some(*tokens), mode, session, builder).await,
            Script::PrefixCache(tokens) => prefix_cache::run(*tokens, mode, session, builder).await,
            Script::ReasoningHistory(conversation) => {
                history::run(conversation, mode, session, builder).await
            }
            Script::Prompts(conversations) if builder.target.is_gateway() => {
                prompts::compare_lengths(conversations, mode, session, builder).await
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

    pub(crate) fn applies(&self) -> bool {
        !matches!(self.outcome, Outcome::Inapplicable(_))
    }

    /// The reply that it kept, if any.
    pub(crate) fn reply(&self) -> Option<&Reply> {
        match self.wire.as_ref()? {
            WireRecord::Turn(reply) => Some(reply),
            WireRecord::Lookup { .. } => None,
        }
    }

    fn of(outcome: Outcome, mut reply: Reply) -> Self {
        let mode = reply.mode;
        let calls_fit = (reply.finish() == "tool_calls").then(|| all_fit(&reply));
        // The transcript says the same in far less memory.
        reply.exchange.events = Vec::new();
        let wire = (!matches!(outcome, Outcome::Passed)).then(|| WireRecord::Turn(reply.into()));
        Self { mode, outcome, calls_fit, wire }
    }
}
