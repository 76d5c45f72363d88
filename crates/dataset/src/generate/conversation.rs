//! Follows one script, and has the model write each of its assistant turns anew.

use serde_json::Value;
use truetoken_codec::{Conversation, Message, Role, ToolCall};
use truetoken_turn::Affinity;

use super::{
    CallMatch, HistorySource, Session,
    history::History,
    request::{MIN_EXTENDED_TOKENS, Turn},
};
use crate::{
    Error, Row,
    folder::RecentLines,
    prompts::{Cue, Pick, Prompt, RecordedCall, Script},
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
        let cues = &prompt.script.cues;
        let mut last_row = history.last_row(pick).map(|place| self.run.row_at(place)).transpose()?;
        let mut affinity = Affinity::default();
        let mut earlier_rows = RecentLines::extending_from(MIN_EXTENDED_TOKENS);
        for number in history.turns_done(pick)..cues.len() {
            let conversation = match &last_row {
                None => Ok(prompt.opening()),
                Some(row) => self.go_on_from(conversation_of(row)?, &prompt.script, number),
            };
            let conversation = match conversation {
                Ok(conversation) => conversation,
                Err(reason) => {
                    self.end_early(reason, cues.len() - number);
                    break;
                }
            };
            let turn = Turn { prompt: &prompt, number, conversation };
            last_row = self.generate(turn, &mut affinity, &mut earlier_rows).await?;
            if last_row.is_none() {
                break;
            }
        }
        Ok(())
    }

    /// The prompt of turn `number`, given the conversation that ends with the model's last turn.
    fn go_on_from(
        &self,
        mut conversation: Conversation,
        script: &Script,
        number: usize,
    ) -> Result<Conversation, &'static str> {
        if self.run.manifest().history.unwrap_or_default() == HistorySource::Recorded
            && let Some(recorded) = script.recorded_messages_before(number)
        {
            conversation.messages.pop();
            conversation.messages.extend(recorded);
            return Ok(conversation);
        }
        append_cue(conversation, &script.cues[number], self.job.settings.call_match)
    }

    fn end_early(&self, reason: &'static str, turns_left: usize) {
        let report = &mut self.state().report;
        *report.ended_early.entry(reason).or_default() += 1;
        report.expected_rows -= turns_left;
    }
}

impl Prompt {
    /// How many turns it asks of the model.
    pub fn turns(&self) -> usize {
        self.script.cues.len()
    }

    /// The conversation before `turn`, from one that ends with the model's turn before. `None` if that turn has no
    /// answer, or calls other tools than the recording did.
    pub fn continued(&self, conversation: Conversation, turn: usize) -> Option<Conversation> {
        append_cue(conversation, self.script.cues.get(turn)?, CallMatch::Name).ok()
    }
}

fn conversation_of(row: &Row) -> Result<Conversation, Error> {
    row.conversation()
        .map_err(|reason| Error::Refused(format!("row {} is damaged: {reason}; delete it", row.id)))
}

/// The conversation with the next cue added, or the reason why the recording no longer fits it.
fn append_cue(
    mut conversation: Conversation,
    cue: &Cue,
    rule: CallMatch,
) -> Result<Conversation, &'static str> {
    let turn = conversation.messages.last().ok_or(NO_ANSWER)?;
    if turn.content.is_empty() && turn.tool_calls.is_empty() {
        return Err(NO_ANSWER);
    }
    let results = replay_results(&turn.tool_calls, &cue.results, rule).ok_or(OTHER_CALLS)?;
    conversation.messages.extend(results);
    conversation.messages.extend(cue.said());
    Ok(conversation)
}

/// The recorded result for each call, in the calls' order, if every call has one and every one has a call.
fn replay_results(calls: &[ToolCall], recorded: &[RecordedCall], rule: CallMatch) -> Option<Vec<Message>> {
    let mut unused: Vec<_> = recorded.iter().map(Candidate::new).collect();
    let mut results = vec![None; calls.len()];
    // Exact matches go first, so that a looser one cannot take their results.
    for rule in [CallMatch::Arguments, rule] {
        for (call, result) in calls.iter().zip(&mut results) {
            if result.is_some() {
                continue;
            }
            let arguments = serde_json::from_str(&call.arguments).ok()?;
            if let Some(index) = unused.iter().position(|other| other.matches(&call.name, &arguments, rule)) {
                let message = Message::new(Role::Tool, &unused.remove(index).call.result);
                *result = Some(Message { tool_call_id: Some(call.id.clone()), ..message });
            }
        }
    }
    if !unused.is_empty() {
        return None;
    }
    results.into_iter().collect()
}

/// A recorded call whose result may answer one of the model's.
struct Candidate<'a> {
    call: &'a RecordedCall,
    /// `None` if they are not JSON.
    arguments: Option<Value>,
}

impl<'a> Candidate<'a> {
    fn new(call: &'a RecordedCall) -> Self {
        Self { call, arguments: serde_json::from_str(&call.arguments).ok() }
    }

    fn matches(&self, name: &str, arguments: &Value, rule: CallMatch) -> bool {
        if self.call.name != name {
            return false;
        }
        match rule {
            CallMatch::Name => true,
            CallMatch::Arguments => self.arguments.as_ref().is_some_and(|own| is_same(own, arguments)),
        }
    }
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
