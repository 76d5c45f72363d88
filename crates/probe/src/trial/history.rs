//! Finds whether reasoning in the history reaches the prompt. A server that drops it says nothing, but its count
//! of prompt tokens does.

use serde_json::Value;
use truetoken_codec::Conversation;

use super::Trial;
use crate::{
    checks::{Expect, RequestBuilder},
    judge::{Outcome, Symptom, judge_failure},
    session::{Reply, Session},
    stats::Mode,
};

/// What most clients send, whichever field they were given.
const USUAL_FIELD: &str = "reasoning_content";
/// Repeated until it is well above the few tokens by which a router's providers differ.
const THOUGHT: &str = "The user wants the Rust files, so a search by pattern comes first. ";
const REPEATS: usize = 8;
/// Under half of what the thought takes in any vocabulary.
const LEAST_GROWTH: usize = 40;
/// Only the prompt matters, but some hosts refuse a smaller limit.
const MAX_TOKENS: usize = 16;

pub(super) async fn run(
    conversation: &Conversation,
    mode: Mode,
    session: &Session<'_>,
    builder: RequestBuilder<'_>,
) -> Option<Trial> {
    let body = builder.body_with_limit(conversation.clone(), MAX_TOKENS);
    let (caller, result) = (conversation.messages.len() - 2, conversation.messages.len() - 1);
    let ask = async |body: Value| session.ask(&body.into(), mode).await;
    let with_thought = |place: usize, field: &str| {
        let mut body = body.clone();
        if let Some(message) = body["messages"][place].as_object_mut() {
            message.retain(|name, _| !name.starts_with("reasoning"));
            message.insert(field.into(), THOUGHT.repeat(REPEATS).into());
        }
        body
    };
    let count = |reply: &Reply| reply.exchange.usage.as_ref().map_or(0, |usage| usage.prompt_tokens);

    let mut last = ask(body.clone()).await?;
    if let Some(outcome) = judge_failure(&last, &Expect::Anything) {
        return Some(Trial::of(outcome, last));
    }
    let before = count(&last);
    let own_field = session.stats().reasoning_field.filter(|&field| field != USUAL_FIELD);
    for field in own_field.into_iter().chain([USUAL_FIELD]) {
        last = ask(with_thought(caller, field)).await?;
        if let Some(outcome) = judge_failure(&last, &Expect::Anything) {
            return Some(Trial::of(outcome, last));
        }
        let after = count(&last);
        if after >= before.saturating_add(LEAST_GROWTH) {
            continue;
        }
        let outcome = if !builder.profile.family.serving().keeps_reasoning {
            Outcome::Inapplicable("the model's template is not known to keep reasoning".into())
        } else if count(&ask(with_thought(result, "content")).await?) < before.saturating_add(LEAST_GROWTH) {
            Outcome::Inapplicable("the server's count does not follow the prompt".into())
        } else {
            let words = THOUGHT.split_whitespace().count() * REPEATS;
            let evidence =
                format!("{words} words in `{field}` took the prompt from {before} to {after} tokens");
            Symptom::ReasoningDropped.with_evidence(evidence).into()
        };
        return Some(Trial::of(outcome, last));
    }
    Some(Trial::of(Outcome::Passed, last))
}
