//! Compares the ids that a server makes of a conversation with those of the model's own template.

use truetoken_codec::{Conversation, Quoting, Tokenizer, shared_length};
use truetoken_turn::PromptIds;

use super::{Trial, WireRecord};
use crate::{
    checks::{Expect, RequestBuilder},
    judge::{Outcome, Symptom, judge_failure},
    session::Session,
    stats::Mode,
    text::quoted,
};

/// How many tokens to show on each side of the first difference.
const SHOWN_BEFORE: usize = 3;
const SHOWN_AFTER: usize = 12;

pub(super) async fn compare(
    conversations: &[Conversation],
    builder: RequestBuilder<'_>,
) -> (Outcome, Option<WireRecord>) {
    let server = &builder.target.server;
    let Some(codec) = builder.target.codec() else { return inapplicable("needs --model") };
    for conversation in conversations {
        let ours = match codec.render(conversation, Quoting::Reference) {
            Ok(prompt) => prompt,
            Err(error) => return inapplicable(&error.to_string()),
        };
        let tokenizer = match codec.tokenizer() {
            Ok(tokenizer) => tokenizer,
            Err(error) => return inapplicable(&error.to_string()),
        };
        let mut body = builder.body(conversation.clone());
        if let Some(fields) = body.as_object_mut() {
            fields.retain(|name, _| ["model", "messages", "tools"].contains(&name.as_str()));
        }
        let Some(PromptIds { route, ids: theirs, .. }) = server.prompt_ids(&body).await else {
            return inapplicable("the server does not show its prompt's ids");
        };
        if theirs != ours.ids {
            let evidence = first_difference(&theirs, &ours.ids, tokenizer);
            let answer = format!(
                "The server's prompt:\n{}\n\nThe model's own:\n{}",
                decode(&theirs, tokenizer),
                ours.text
            );
            let symptom = match server.shares_vocabulary(&builder.target.model, tokenizer).await {
                Some(false) => Symptom::OtherVocabulary,
                _ => Symptom::WrongPrompt,
            };
            return (
                symptom.with_evidence(evidence).into(),
                Some(WireRecord::Lookup { route, body, answer }),
            );
        }
    }
    (Outcome::Passed, None)
}

/// For the gateway, which shows no ids, but counts exactly those that the model was given.
pub(super) async fn compare_lengths(
    conversations: &[Conversation],
    mode: Mode,
    session: &Session<'_>,
    builder: RequestBuilder<'_>,
) -> Option<Trial> {
    let codec = builder.target.codec()?;
    let mut trial = None;
    for conversation in conversations {
        let reply = session.ask(&builder.body_to_count(conversation.clone()).into(), mode).await?;
        let theirs = reply.prompt_tokens();
        let outcome = match codec.render(conversation, Quoting::Guarded) {
            _ if let Some(failure) = judge_failure(&reply, &Expect::Anything) => failure,
            Err(error) => Outcome::Inapplicable(error.to_string()),
            Ok(_) if theirs == 0 => Outcome::Inapplicable("the server counts no tokens".into()),
            Ok(ours) if ours.ids.len() == theirs => Outcome::Passed,
            Ok(ours) => {
                let evidence =
                    format!("the prompt has {theirs} tokens, and the model's own {}", ours.ids.len());
                Symptom::WrongPrompt.with_evidence(evidence).into()
            }
        };
        if !matches!(outcome, Outcome::Passed) {
            return Some(Trial::of(outcome, reply));
        }
        trial = Some(Trial::of(outcome, reply));
    }
    trial
}

fn inapplicable(reason: &str) -> (Outcome, Option<WireRecord>) {
    (Outcome::Inapplicable(reason.into()), None)
}

fn first_difference(theirs: &[u32], ours: &[u32], tokenizer: &Tokenizer) -> String {
    let at = shared_length(ours, theirs);
    format!(
        "token {at} is {} in the server's {}, and {} in the model's own {}",
        name_id(theirs.get(at)),
        quote_around(theirs, at, tokenizer),
        name_id(ours.get(at)),
        quote_around(ours, at, tokenizer)
    )
}

fn name_id(id: Option<&u32>) -> String {
    id.map_or("the end".into(), |id| format!("id {id}"))
}

fn quote_around(ids: &[u32], at: usize, tokenizer: &Tokenizer) -> String {
    let start = at.saturating_sub(SHOWN_BEFORE);
    let end = ids.len().min(at + SHOWN_AFTER);
    quoted(&decode(&ids[start..end], tokenizer))
}

/// Ids that the vocabulary lacks are shown by number.
fn decode(ids: &[u32], tokenizer: &Tokenizer) -> String {
    tokenizer.decode(ids).unwrap_or_else(|_| format!("{ids:?}"))
}
