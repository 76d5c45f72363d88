//! Plays a well-behaved agent, which sends each turn back exactly as it came.

use std::collections::HashSet;

use truetoken_codec::{Conversation, Message, Role, ToolCall};

use super::Trial;
use crate::{
    checks::{Author, Expect},
    judge::{Outcome, Symptom, judge, summary},
    session::Session,
    stats::Mode,
    text::quoted,
};

pub(crate) const MOST_ROUNDS: usize = 5;

pub(super) async fn run(
    mut conversation: Conversation,
    mode: Mode,
    session: &Session<'_>,
    author: Author<'_>,
) -> Option<Trial> {
    let mut made: Vec<ToolCall> = Vec::new();
    let mut round = 0;
    loop {
        round += 1;
        let reply = session.ask(&author.body(conversation.clone()).into(), mode).await?;
        let outcome = judge(&reply, &Expect::Anything, author.profile);
        if !matches!(outcome, Outcome::Passed) {
            return Some(Trial::of(outcome, reply));
        }
        made.extend_from_slice(reply.calls());
        if reply.calls().is_empty() || round == MOST_ROUNDS {
            let mut ids = HashSet::new();
            let repeated = made.iter().find(|call| !call.id.is_empty() && !ids.insert(&call.id));
            let is_stuck = made
                .windows(2)
                .all(|pair| (&pair[0].name, &pair[0].arguments) == (&pair[1].name, &pair[1].arguments));
            let outcome = match (reply.calls(), repeated) {
                ([_, ..], _) if is_stuck => {
                    Symptom::SameCall.shown_by(format!("{round} times: {}", summary(&reply))).into()
                }
                (_, Some(call)) => Symptom::RepeatedId.shown_by(format!("id {}", quoted(&call.id))).into(),
                ([_, ..], _) => Outcome::Otherwise("it went on calling", summary(&reply)),
                _ if made.len() < 2 => {
                    Outcome::Otherwise("it answered before the second call", summary(&reply))
                }
                _ => Outcome::Passed,
            };
            return Some(Trial::of(outcome, reply));
        }
        conversation.messages.push(reply.exchange.message.clone());
        conversation.messages.extend(reply.calls().iter().map(|call| {
            let result = if call.name == "glob" { "src/main.rs" } else { "fn main() {}" };
            Message { tool_call_id: Some(call.id.clone()), ..Message::new(Role::Tool, result) }
        }));
    }
}
