//! Replays a request in token mode, to find who empties its turns. In a chat reply, a model that stops and a parser
//! that drops its call look the same; in token mode no parser is in the way.

use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::Value;
use truetoken_codec::{FaultKind, Message};
use truetoken_turn::{Connector, Driver, ModelFiles, Policy, Record, Request, Sampling};

use crate::{
    checks::RequestBuilder,
    session::{Session, token_limit, tools_of},
    stats::{Rate, Support},
};

pub(crate) const TOKEN_TRIALS: usize = 24;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Culprit {
    Model,
    Server,
}

/// What the same request gave in token mode.
pub(super) struct TokenModeResult {
    pub(super) empty: Rate,
    /// Whether most of the empty turns ended inside their reasoning.
    pub(super) in_reasoning: bool,
    /// Whether token mode also gave the history's calls the model's own ids.
    pub(super) renamed_ids: bool,
    pub(super) culprit: Option<Culprit>,
}

/// `in_chat` is how often the chat request `body` gave an empty turn.
pub(super) async fn replay(
    body: &Value,
    in_chat: Rate,
    session: &Session<'_>,
    builder: RequestBuilder<'_>,
) -> Option<TokenModeResult> {
    let target = builder.target;
    let (source, codec) = target.files.clone()?;
    let connector = Connector::for_token_mode(ModelFiles { source, codec }, Some(target.model.clone()));
    let connection = connector.connect_to(target.server.clone()).await.ok()?;
    let driver = Driver::new(connection.into(), Policy::without_recovery());
    let request = request_of(body)?;
    if driver.plan(request.clone()).await.is_err() || session.stats().interruption.is_some() {
        return None;
    }
    let turns = stream::repeat_with(|| driver.complete(request.clone())).take(TOKEN_TRIALS);
    let turns: Vec<_> = turns.buffer_unordered(builder.options.concurrency.get()).collect().await;
    session.stats().requests += TOKEN_TRIALS;

    let records: Vec<_> = turns.into_iter().flatten().collect();
    let empty = defect_rate(&records, &[FaultKind::EmptyTurn, FaultKind::ReasoningOnly]);
    let reasoning_only = defect_rate(&records, &[FaultKind::ReasoningOnly]);
    let culprit = if in_chat.exceeds(empty) >= Support::Supported {
        Some(Culprit::Server)
    } else if empty.count > 0 {
        Some(Culprit::Model)
    } else {
        None
    };
    Some(TokenModeResult {
        empty,
        in_reasoning: 2 * reasoning_only.count > empty.count,
        renamed_ids: records.first()?.repairs.iter().any(|fault| fault.kind == FaultKind::ToolId),
        culprit,
    })
}

/// How many of the turns have a defect of one of these kinds.
fn defect_rate(records: &[Record], kinds: &[FaultKind]) -> Rate {
    Rate::of(records.iter().map(|record| record.defects.iter().any(|fault| kinds.contains(&fault.kind))))
}

fn request_of(body: &Value) -> Option<Request> {
    let mut request = Request::default();
    for message in body["messages"].as_array()? {
        request.conversation.messages.push(Message::from_json(message.as_object()?.clone()).ok()?);
    }
    request.conversation.tools = tools_of(body);
    request.conversation.variables = body["chat_template_kwargs"].as_object().cloned().unwrap_or_default();
    request.sampling = Sampling::deserialize(body).ok()?;
    request.max_tokens = token_limit(body).and_then(|limit| limit.try_into().ok());
    Some(request)
}
