//! Runs a check once.

mod agent_loop;
mod history;
mod prompts;

use serde_json::Value;

pub(crate) use self::agent_loop::MOST_ROUNDS;
use crate::{
    checks::{Author, Check, Script},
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
    pub(crate) witness: Option<Witness>,
}

pub(crate) enum Witness {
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
        author: Author<'_>,
    ) -> Option<Self> {
        match &check.script {
            Script::Turn(body, expect) => {
                let reply = session.ask(body, mode).await?;
                Some(Self::of(judge(&reply, expect, author.profile), reply))
            }
            Script::AgentLoop(start) => agent_loop::run(start.clone(), mode, session, author).await,
            Script::ReasoningHistory(conversation) => history::run(conversation, mode, session, author).await,
            Script::Prompts(conversations) => {
                let (outcome, witness) = prompts::compare(conversations, author).await;
                Some(Self { mode, outcome, calls_fit: None, witness })
            }
            Script::Skip(_) => None,
        }
    }

    pub(crate) fn is_streamed(&self) -> bool {
        self.mode == Mode::Streamed
    }

    fn of(outcome: Outcome, mut reply: Reply) -> Self {
        let (mode, calls_fit) = (reply.mode, (reply.finish() == "tool_calls").then(|| all_fit(&reply)));
        // The transcript says the same in far less memory.
        reply.exchange.events = Vec::new();
        let witness = (!matches!(outcome, Outcome::Passed)).then(|| Witness::Chat(reply.into()));
        Self { mode, outcome, calls_fit, witness }
    }
}
