//! What a job would take, found without sending anything.

use serde::Serialize;
use truetoken_codec::{Message, Quoting, Role, Tokenizer};

use super::{HistorySource, Job, Price, history::History};
use crate::{Error, prompts::Script};

/// An upper bound on the tokens that a template writes around one message, or one call.
const FRAME_TOKENS: u64 = 32;

/// The most that a job can still take, if no request fails.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Estimate {
    /// The rows that the folder already has.
    pub rows_done: usize,
    /// The turns that are left, if no conversation ends early.
    pub requests: usize,
    /// Their prompts' tokens, if every earlier turn of the model's own is as long as it may be.
    pub max_prompt_tokens: u64,
    /// Their outputs' tokens, if each reaches the limit.
    pub max_completion_tokens: u64,
    /// The price, if one is given or listed.
    pub price: Option<Price>,
    /// What those tokens cost at that price, in US dollars.
    pub max_cost: Option<f64>,
    /// The prompts that the model's template rejects.
    pub rejected: usize,
    /// The first prompt, as the model will see it.
    pub example: Option<String>,
}

impl Estimate {
    pub(super) fn of(job: &Job, history: &History, source: HistorySource) -> Result<Self, Error> {
        let mut estimate = Self { price: job.template.price, ..Self::default() };
        for pick in &job.mix.picks {
            let done = history.turns_done(pick);
            estimate.rows_done += done;
            match estimate.add(job, &job.mix.prompt(pick)?.script, done, source) {
                Ok(()) => {}
                Err(error) if error.is_callers_fault() => estimate.rejected += 1,
                Err(error) => return Err(error.into()),
            }
        }
        estimate.max_cost =
            estimate.price.map(|price| price.of(estimate.max_prompt_tokens, estimate.max_completion_tokens));
        Ok(estimate)
    }

    /// Adds the turns of `script` after the first `done`. Only its opening is rendered, so the work is linear.
    fn add(
        &mut self,
        job: &Job,
        script: &Script,
        done: usize,
        source: HistorySource,
    ) -> Result<(), truetoken_codec::Error> {
        let codec = &job.model.codec;
        let max_tokens = job.template.max_tokens as u64;
        let opening = codec.render(&job.template.with_thinking(script.opening()), Quoting::Guarded)?;
        self.example.get_or_insert(opening.text);
        let mut prompt_tokens = opening.ids.len() as u64;
        for (turn, cue) in script.cues.iter().enumerate() {
            if turn > 0 {
                let recorded =
                    script.recorded_messages_before(turn).filter(|_| source == HistorySource::Recorded);
                if recorded.is_none() {
                    prompt_tokens = prompt_tokens.saturating_add(max_tokens).saturating_add(FRAME_TOKENS);
                }
                let results = cue.results.iter().map(|call| Message::new(Role::Tool, &call.result));
                for message in recorded.unwrap_or_else(|| results.chain(cue.said()).collect()) {
                    prompt_tokens =
                        prompt_tokens.saturating_add(max_tokens_of(&message, codec.tokenizer()?)?);
                }
            }
            if turn >= done {
                self.requests += 1;
                self.max_prompt_tokens = self.max_prompt_tokens.saturating_add(prompt_tokens);
                self.max_completion_tokens = self.max_completion_tokens.saturating_add(max_tokens);
            }
        }
        Ok(())
    }
}

/// The most that a message adds to a prompt.
fn max_tokens_of(message: &Message, tokenizer: &Tokenizer) -> Result<u64, truetoken_codec::Error> {
    let mut text = message.text();
    text.extend(message.reasoning.as_deref());
    for call in &message.tool_calls {
        // Some templates name the tool again in its result.
        text.extend([call.name.as_str(), &call.name, &call.arguments]);
    }
    let frames = 1 + message.tool_calls.len() as u64;
    Ok(tokenizer.encode_text(&text)?.len() as u64 + frames * FRAME_TOKENS)
}
