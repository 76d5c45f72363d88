//! What is asked of a server, and what should come of it.

mod agent;
mod builder;
mod catalogue;
pub(crate) mod filler;
mod requests;

use std::{borrow::Cow, sync::Arc};

use serde_json::Value;
use truetoken_codec::{Conversation, FaultKind};

pub(crate) use self::{
    builder::RequestBuilder,
    catalogue::{PREFIX_CACHE, wants},
};
pub use self::{catalogue::check_names, requests::Requests};
use crate::{Options, Target, api::Api, profile::Profile};

/// One row of the report.
pub(crate) struct Check {
    pub(crate) name: String,
    pub(crate) about: String,
    pub(crate) script: Script,
    pub(crate) contrast: Option<Contrast>,
}

/// What one trial of a check does.
pub(crate) enum Script {
    /// One request.
    Turn(Arc<Value>, Expect),
    /// Plays an agent's part until the model answers.
    AgentLoop(AgentLoop),
    /// Asks what an image shows.
    Image,
    /// Asks for facts in a short prompt.
    Recall,
    /// Asks for facts in a prompt of about this many tokens.
    LongPrompt(usize),
    /// Sends two turns of a conversation of about this many tokens, and asks what the second found in the cache.
    PrefixCache(usize),
    /// Finds whether reasoning sent back after this conversation's call lengthens the prompt.
    ReasoningHistory(Conversation),
    /// Compares the server's prompts for these conversations with those of the model's own template.
    Prompts(Vec<Conversation>),
    /// Nothing, for this reason.
    Skip(Cow<'static, str>),
}

pub(crate) struct AgentLoop {
    pub(crate) start: Conversation,
    pub(crate) api: Api,
    /// About how long its prompt is, if it is long.
    pub(crate) long_tokens: Option<usize>,
}

/// A check that differs from its control in one thing, which is then to blame for faults that the control lacks.
#[derive(Clone, Copy)]
pub(crate) struct Contrast {
    pub(crate) control: &'static str,
    pub(crate) blames: FaultKind,
}

/// What a turn should be, beyond free of faults.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Expect {
    /// Nothing more.
    Anything,
    /// An answer that holds this text.
    Answer(&'static str),
    /// An answer, and reasoning in a field of its own.
    Reasoning,
    /// An answer, and no reasoning.
    NoReasoning,
    /// An answer, or a call's `content`, that quotes a marker between two words.
    Quotation { before: &'static str, marker: &'static str, after: &'static str },
    /// These calls, each with at least these arguments.
    Calls(Vec<ExpectedCall>),
    /// An answer that fits the request's `response_format`.
    Format,
    /// A turn that is cut, and says so.
    Cut,
    /// Events that every client can read.
    Shape,
    /// Token counts where every client looks.
    Usage,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ExpectedCall {
    pub(crate) name: &'static str,
    pub(crate) arguments: Value,
}

/// How many generation requests one trial sends.
pub(crate) struct RequestCount {
    pub(crate) usual: usize,
    pub(crate) max: usize,
}

impl Check {
    /// The checks to run on a target.
    pub(crate) fn all(target: &Target, profile: &Profile, options: &Options) -> Vec<Self> {
        match &options.requests {
            Some(requests) => requests.checks(target, options),
            None => catalogue::checks(&RequestBuilder { target, profile, options }),
        }
    }

    /// About how many tokens each of its prompts has, if it is one of the costly checks.
    pub(crate) fn long_prompt_tokens(&self) -> Option<usize> {
        match self.script {
            Script::LongPrompt(tokens) | Script::PrefixCache(tokens) => Some(tokens),
            Script::AgentLoop(AgentLoop { long_tokens, .. }) => long_tokens,
            _ => None,
        }
    }

    pub(crate) fn is_costly(&self) -> bool {
        self.long_prompt_tokens().is_some()
    }

    /// How many of `trials` it gets in each mode. Where nothing is sampled, one says it all.
    pub(crate) fn trials(&self, trials: usize) -> usize {
        match self.script {
            Script::Skip(_) => 0,
            Script::Prompts(_) | Script::ReasoningHistory(_) => trials.min(1),
            _ if self.is_costly() => trials.div_ceil(2),
            _ => trials,
        }
    }

    pub(crate) fn requests(&self) -> RequestCount {
        match &self.script {
            Script::Skip(_) => RequestCount { usual: 0, max: 0 },
            // Only the gateway must generate to show a prompt's length.
            Script::Prompts(conversations) => RequestCount { usual: 0, max: conversations.len() },
            Script::Turn(..) | Script::Recall | Script::LongPrompt(_) => RequestCount { usual: 1, max: 1 },
            Script::Image => RequestCount { usual: 1, max: 2 },
            Script::PrefixCache(_) => RequestCount { usual: 2, max: 2 },
            Script::AgentLoop(_) => RequestCount { usual: 3, max: crate::trial::MAX_ROUNDS },
            Script::ReasoningHistory(_) => RequestCount { usual: 2, max: 4 },
        }
    }
}
