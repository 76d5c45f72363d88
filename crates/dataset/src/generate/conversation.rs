//! Follows one script, with the model's own turns in the place of the recorded ones.

use serde_json::Value;
use truetoken_codec::{Conversation, Message, Role, ToolCall};

use super::{CallMatch, Session, history::History, replicas::Affinity, request::Turn};
use crate::{
    Error, Row,
    prompts::{Cue, Pick, RecordedCall},
};

const OTHER_CALLS: &str = "its calls were not the recorded ones";
const NO_ANSWER: &str = "a turn had no answer to go on from";

impl Session<'_> {
    pub(super) async fn converse(&self, pick: &Pick, history: &History) {
        if let Err(error) = self.follow(pick, history).await {
            self.stop(error.into());
        }
    }

    async fn follow(&self, pick: &Pick, history: &History) -> Result<(), Error> {
        let prompt = self.job.mix.prompt(pick)?;
        let mut last_row = history.last_row(pick).map(|place| self.run.row_at(place)).transpose()?;
        let mut affinity = Affinity::default();
        for (number, cue) in prompt.script.cues.iter().enumerate().skip(history.turns_done(pick)) {
            let conversation = match &last_row {
                None => Ok(prompt.opening()),
                Some(row) => go_on(said_so_far(row)?, cue, self.job.settings.call_match),
            };
            let conversation = match conversation {
                Ok(conversation) => self.job.template.opening(conversation),
                Err(reason) => {
                    let report = &mut self.state().report;
                    *report.ended_early.entry(reason).or_default() += 1;
                    report.expected_rows -= prompt.script.cues.len() - number;
                    break;
                }
            };
            last_row = self.generate(Turn { prompt: &prompt, number, conversation }, &mut affinity).await?;
            if last_row.is_none() {
                break;
            }
        }
        Ok(())
    }
}

fn said_so_far(row: &Row) -> Result<Conversation, Error> {
    row.conversation()
        .map_err(|reason| Error::Refused(format!("row {} is damaged: {reason}; delete it", row.id)))
}

/// The conversation with the next cue added, or the reason why the recording no longer fits it.
fn go_on(mut conversation: Conversation, cue: &Cue, rule: CallMatch) -> Result<Conversation, &'static str> {
    let turn = conversation.messages.last().ok_or(NO_ANSWER)?;
    if turn.content.is_empty() && turn.tool_calls.is_empty() {
        return Err(NO_ANSWER);
    }
    let results = replay(&turn.tool_calls, &cue.results, rule).ok_or(OTHER_CALLS)?;
    conversation.messages.extend(results.into_iter().chain(cue.said()));
    Ok(conversation)
}

/// The recorded result for each call, in the calls' order, if every call has one and every one has a call.
fn replay(calls: &[ToolCall], recorded: &[RecordedCall], rule: CallMatch) -> Option<Vec<Message>> {
    let parse = |arguments: &str| serde_json::from_str::<Value>(arguments).ok();
    let mut unused: Vec<_> = recorded.iter().map(|call| (call, parse(&call.arguments))).collect();
    let mut results = vec![None; calls.len()];
    // Exact matches go first, so that a looser one cannot take their results.
    for is_exact in [true, rule == CallMatch::Arguments] {
        for (call, result) in calls.iter().zip(&mut results).filter(|(_, result)| result.is_none()) {
            let arguments = parse(&call.arguments)?;
            let fits = |(recorded, its_arguments): &(&RecordedCall, Option<Value>)| {
                let has_same = its_arguments.as_ref().is_some_and(|its| is_same(its, &arguments));
                recorded.name == call.name && (has_same || !is_exact)
            };
            *result = unused.iter().position(fits).map(|at| Message {
                tool_call_id: Some(call.id.clone()),
                ..Message::new(Role::Tool, &unused.remove(at).0.result)
            });
        }
    }
    results.into_iter().collect::<Option<_>>().filter(|_| unused.is_empty())
}

/// JSON equality, but with 5 and 5.0 alike.
fn is_same(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Number(a), Value::Number(b)) if a.is_f64() || b.is_f64() => a.as_f64() == b.as_f64(),
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| is_same(a, b))
        }
        (Value::Object(a), Value::Object(b)) => {
            a.len() == b.len() && a.iter().all(|(key, a)| b.get(key).is_some_and(|b| is_same(a, b)))
        }
        _ => a == b,
    }
}
