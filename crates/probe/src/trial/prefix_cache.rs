//! Finds whether a conversation's second turn is spared the work of its first.

use truetoken_codec::{Conversation, Message, Role};

use super::Trial;
use crate::{
    checks::{Expect, RequestBuilder, filler},
    judge::{Outcome, Symptom, judge_failure},
    session::{Question, Reply, Session},
    stats::Mode,
};

/// It stands for the model's own answer, which is then no part of the test and may be cut short.
const ANSWER: &str = "hello there";
const UNREPORTED: &str = "the server does not say how many tokens it had cached";

pub(super) async fn run(
    tokens: usize,
    mode: Mode,
    session: &Session<'_>,
    builder: RequestBuilder<'_>,
) -> Option<Trial> {
    let server = &builder.target.server;
    let notes = filler::sentences(tokens).join(" ");
    let mut conversation = builder.instructed(&notes, &format!(r#"Say "{ANSWER}""#), &[]);
    let first = ask(&conversation, mode, session, builder).await?;
    if let Some(outcome) = judge_failure(&first, &Expect::Anything) {
        return Some(Trial::of(outcome, first));
    }

    conversation.messages.push(Message::new(Role::Assistant, ANSWER));
    conversation.messages.push(Message::new(Role::User, r#"Say "goodbye""#));
    let counted_before = server.cache_hit_counter().await;
    let second = ask(&conversation, mode, session, builder).await?;
    if let Some(outcome) = judge_failure(&second, &Expect::Anything) {
        return Some(Trial::of(outcome, second));
    }
    // Other callers add to a server's counter, so it can hide a miss but never feign one.
    let cached = match (server.cache_hits_in(&second.exchange), counted_before) {
        (None, Some(before)) => server.cache_hit_counter().await.and_then(|after| after.checked_sub(before)),
        (reported, _) => reported,
    };
    Some(Trial::of(judge_hits(cached, first.prompt_tokens()), second))
}

async fn ask(
    conversation: &Conversation,
    mode: Mode,
    session: &Session<'_>,
    builder: RequestBuilder<'_>,
) -> Option<Reply> {
    let mut body = builder.body_to_count(conversation.clone());
    builder.target.server.ask_for_cache_hits(&mut body);
    session.put(Question { is_long: true, ..Question::chat(body.into()) }, mode).await
}

/// Caches keep whole blocks, of up to about 2,000 tokens, so a hit need not be exact.
fn judge_hits(cached: Option<u64>, first_prompt: usize) -> Outcome {
    match cached {
        None => Outcome::Inapplicable(UNREPORTED.into()),
        Some(cached) if cached >= first_prompt as u64 / 3 => Outcome::Passed,
        Some(cached) => {
            let evidence =
                format!("the second turn found {cached} of the first turn's {first_prompt} tokens");
            Outcome::suspect(Symptom::CacheMissed, "the cache missed now and then", evidence)
        }
    }
}
