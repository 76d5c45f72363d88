//! Finds whether reasoning in the history reaches the prompt. A server that drops it says nothing, but its count
//! of prompt tokens does.

use std::sync::Arc;

use serde_json::Value;
use truetoken_codec::Conversation;

use super::Trial;
use crate::{
    checks::{Expect, RequestBuilder},
    judge::{Outcome, Symptom, judge_failure},
    session::Session,
    stats::Mode,
};

/// What most clients send, whichever field they were given.
const USUAL_FIELD: &str = "reasoning_content";
/// Repeated until it is well above the few tokens by which a router's providers differ.
const THOUGHT: &str = "The user wants the Rust files, so a search by pattern comes first. ";
const REPEATS: usize = 8;
/// Under half of what the thought takes in any vocabulary.
const MIN_GROWTH: usize = 40;

pub(super) async fn run(
    conversation: &Conversation,
    mode: Mode,
    session: &Session<'_>,
    builder: RequestBuilder<'_>,
) -> Option<Trial> {
    let body = builder.body_to_count(conversation.clone());
    // The conversation ends with a call and its result.
    let call_index = conversation.messages.len() - 2;
    let result_index = conversation.messages.len() - 1;

    let mut last = session.ask(&body.clone().into(), mode).await?;
    if let Some(outcome) = judge_failure(&last, &Expect::Anything) {
        return Some(Trial::of(outcome, last));
    }
    let before = last.prompt_tokens();
    let enough = before.saturating_add(MIN_GROWTH);
    let own_field = session.stats().reasoning_field.filter(|&field| field != USUAL_FIELD);
    for field in own_field.into_iter().chain([USUAL_FIELD]) {
        last = session.ask(&with_thought(&body, call_index, field), mode).await?;
        if let Some(outcome) = judge_failure(&last, &Expect::Anything) {
            return Some(Trial::of(outcome, last));
        }
        let after = last.prompt_tokens();
        if after >= enough {
            continue;
        }
        if !builder.profile.family.serving().keeps_reasoning {
            let reason = "the model's template is not known to keep reasoning";
            return Some(Trial::of(Outcome::Inapplicable(reason.into()), last));
        }
        // As a control, the same words go where every template renders them.
        let control = session.ask(&with_thought(&body, result_index, "content"), mode).await?;
        if control.prompt_tokens() < enough {
            let reason = "the server's count does not follow the prompt";
            return Some(Trial::of(Outcome::Inapplicable(reason.into()), last));
        }
        let words = THOUGHT.split_whitespace().count() * REPEATS;
        let evidence = format!("{words} words in `{field}` took the prompt from {before} to {after} tokens");
        return Some(Trial::of(Symptom::ReasoningDropped.with_evidence(evidence).into(), last));
    }
    Some(Trial::of(Outcome::Passed, last))
}

/// `body` with the long thought in one field of one message, and no other reasoning there.
fn with_thought(body: &Value, message_index: usize, field: &str) -> Arc<Value> {
    let mut body = body.clone();
    if let Some(message) = body["messages"][message_index].as_object_mut() {
        message.retain(|name, _| !name.starts_with("reasoning"));
        message.insert(field.into(), THOUGHT.repeat(REPEATS).into());
    }
    body.into()
}
