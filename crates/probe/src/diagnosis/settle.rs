//! Settles who empties a turn. In a chat reply, a model that stops and a parser that drops its call look the same;
//! in token mode no parser is in the way.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::Value;
use truetoken_codec::{FaultKind, Message};
use truetoken_turn::{Driver, Policy, Request, Sampling};

use crate::{
    checks::Author,
    session::{Session, tools_of},
    stats::{Rate, Support},
};

pub(crate) const TOKEN_TRIALS: usize = 24;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Culprit {
    Model,
    Server,
}

/// What the same request gave in token mode.
pub(super) struct Settlement {
    pub(super) empty: Rate,
    /// Whether most of the empty turns ended inside their reasoning.
    pub(super) in_reasoning: bool,
    /// Whether token mode also gave the history's calls the model's own ids.
    pub(super) renamed_ids: bool,
    pub(super) culprit: Option<Culprit>,
}

/// `in_chat` is how often the chat request `body` gave an empty turn.
pub(super) async fn settle(
    body: &Value,
    in_chat: Rate,
    session: &Session<'_>,
    author: Author<'_>,
) -> Option<Settlement> {
    let target = author.target;
    let mut policy = Policy::default();
    policy.recover = false;
    let codec = Arc::clone(target.codec()?);
    let driver = Driver::tokens(target.server.clone(), target.model.clone(), codec, policy).ok()?;
    let request = request_of(body)
        .filter(|request| driver.mode_for(request).is_ok_and(|mode| mode == driver.mode()))?;
    if session.ledger().interruption.is_some() {
        return None;
    }
    let turns = stream::repeat_with(|| driver.complete(request.clone())).take(TOKEN_TRIALS);
    let turns: Vec<_> = turns.buffer_unordered(author.options.concurrency.get()).collect().await;
    session.ledger().requests += TOKEN_TRIALS;

    let records: Vec<_> = turns.into_iter().flatten().collect();
    let count = |kinds: &[FaultKind]| {
        Rate::of(records.iter().map(|record| record.defects.iter().any(|fault| kinds.contains(&fault.kind))))
    };
    let empty = count(&[FaultKind::EmptyTurn, FaultKind::ReasoningOnly]);
    let culprit = match in_chat.exceeds(empty) >= Support::Supported {
        true => Some(Culprit::Server),
        false => (empty.count > 0).then_some(Culprit::Model),
    };
    Some(Settlement {
        empty,
        in_reasoning: 2 * count(&[FaultKind::ReasoningOnly]).count > empty.count,
        renamed_ids: records.first()?.repairs.iter().any(|fault| fault.kind == FaultKind::ToolId),
        culprit,
    })
}

fn request_of(body: &Value) -> Option<Request> {
    let mut request = Request::default();
    let messages = body["messages"]
        .as_array()?
        .iter()
        .map(|message| Message::from_json(message.as_object()?.clone()).ok());
    request.conversation.messages = messages.collect::<Option<_>>()?;
    request.conversation.tools = tools_of(body);
    request.conversation.variables = body["chat_template_kwargs"].as_object().cloned().unwrap_or_default();
    request.sampling = Sampling::deserialize(body).ok()?;
    let limit = body["max_completion_tokens"].as_u64().or(body["max_tokens"].as_u64());
    request.max_tokens = limit.and_then(|limit| limit.try_into().ok());
    Some(request)
}
