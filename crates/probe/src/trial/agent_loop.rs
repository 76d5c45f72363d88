//! Plays a well-behaved agent, which sends each turn back exactly as it came.

use truetoken_codec::{Message, Role, ToolCall};

use super::Trial;
use crate::{
    api::Api,
    checks::{AgentLoop, Expect, RequestBuilder},
    judge::{Outcome, Symptom, judge, repeated_id, summary},
    session::{Question, Reply, Session},
    stats::Mode,
};

pub(crate) const MAX_ROUNDS: usize = 5;

pub(super) async fn run(
    script: &AgentLoop,
    mode: Mode,
    session: &Session<'_>,
    builder: RequestBuilder<'_>,
) -> Option<Trial> {
    let mut conversation = script.start.clone();
    let mut translation = builder.translated(script.api, &conversation);
    let is_long = script.long_tokens.is_some();
    let mut made: Vec<ToolCall> = Vec::new();
    let mut round = 0;
    loop {
        round += 1;
        let chat = builder.body_for_length(conversation.clone(), is_long);
        let question = Question { is_long, ..Question::in_api(script.api, chat, translation.clone()) };
        let reply = session.put(question, mode).await?;
        let outcome = judge(&reply, &Expect::Anything, builder.profile);
        if !matches!(outcome, Outcome::Passed) || conversation.tools.is_empty() {
            return Some(Trial::of(outcome, reply));
        }
        made.extend_from_slice(reply.calls());
        if reply.calls().is_empty() || round == MAX_ROUNDS {
            return Some(Trial::of(judge_loop(script, &made, &reply), reply));
        }
        let results: Vec<_> = reply.calls().iter().map(tool_result).collect();
        if let Some(body) = &mut translation {
            script.api.add_round(body, &reply.frames.items, &results);
        }
        conversation.messages.push(reply.exchange.message.clone());
        conversation.messages.extend(results);
    }
}

/// Judges a loop of sound turns by all the calls that were `made`, and by its `last` reply.
fn judge_loop(script: &AgentLoop, made: &[ToolCall], last: &Reply) -> Outcome {
    let is_still_calling = !last.calls().is_empty();
    let is_one_call =
        made.iter().all(|call| call.name == made[0].name && call.arguments == made[0].arguments);
    let has_control = script.api != Api::Chat || script.long_tokens.is_some();
    if is_still_calling && is_one_call {
        Symptom::SameCall.with_evidence(format!("{MAX_ROUNDS} times: {}", summary(last))).into()
    } else if let Some(flaw) = repeated_id(made) {
        flaw.into()
    } else if is_still_calling {
        Outcome::otherwise("it went on calling", last)
    } else if made.is_empty() && has_control {
        Outcome::suspect(Symptom::ToolsUnused, "it answered without a call", summary(last))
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
