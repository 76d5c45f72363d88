//! Plays a well-behaved agent, which sends each turn back exactly as it came.

use truetoken_codec::{Conversation, Message, Role, ToolCall};

use super::Trial;
use crate::{
    checks::{Expect, RequestBuilder},
    judge::{Outcome, Symptom, judge, repeated_id, summary},
    session::{Reply, Session},
    stats::Mode,
};

pub(crate) const MAX_ROUNDS: usize = 5;

pub(super) async fn run(
    mut conversation: Conversation,
    mode: Mode,
    session: &Session<'_>,
    builder: RequestBuilder<'_>,
) -> Option<Trial> {
    let mut made: Vec<ToolCall> = Vec::new();
    let mut round = 0;
    loop {
        round += 1;
        let reply = session.ask(&builder.body(conversation.clone()).into(), mode).await?;
        let outcome = judge(&reply, &Expect::Anything, builder.profile);
        if !matches!(outcome, Outcome::Passed) {
            return Some(Trial::of(outcome, reply));
        }
        made.extend_from_slice(reply.calls());
        if reply.calls().is_empty() || round == MAX_ROUNDS {
            return Some(Trial::of(judge_loop(&made, &reply), reply));
        }
        conversation.messages.push(reply.exchange.message.clone());
        conversation.messages.extend(reply.calls().iter().map(tool_result));
    }
}

/// Judges a loop of sound turns by all the calls that were `made`, and by its `last` reply.
fn judge_loop(made: &[ToolCall], last: &Reply) -> Outcome {
    let is_still_calling = !last.calls().is_empty();
    let is_one_call =
        made.iter().all(|call| call.name == made[0].name && call.arguments == made[0].arguments);
    if is_still_calling && is_one_call {
        Symptom::SameCall.with_evidence(format!("{MAX_ROUNDS} times: {}", summary(last))).into()
    } else if let Some(flaw) = repeated_id(made) {
        flaw.into()
    } else if is_still_calling {
        Outcome::otherwise("it went on calling", last)
    } else if made.len() < 2 {
        Outcome::otherwise("it answered before the second call", last)
    } else {
        Outcome::Passed
    }
}

fn tool_result(call: &ToolCall) -> Message {
    let result = if call.name == "glob" { "src/main.rs" } else { "fn main() {}" };
    Message { tool_call_id: Some(call.id.clone()), ..Message::new(Role::Tool, result) }
}
