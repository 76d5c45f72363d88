//! One turn, as the page shows it.

use std::time::Instant;

use serde::Serialize;
use serde_json::{Value, json};
use truetoken_codec::{Codec, Message};
use truetoken_turn::{AttemptTimes, Output, TracedAttempt};

use super::{
    prefix::{self, Prefix},
    store::Store,
    tokens::Tokens,
    turn::{Turn, milliseconds},
};

/// All but the request and the prompt, which may be large, and are fetched when they are looked at.
pub(super) fn details(turn: &Turn) -> Value {
    let attempts: Vec<_> = turn.trace.attempts.iter().map(|attempt| attempt_json(turn, attempt)).collect();
    // A turn that was not delivered has no record to list its repairs.
    let repairs = if turn.delivered_attempt.is_some() { &turn.repairs } else { &turn.trace.request_repairs };
    json!({
        "summary": turn.summary,
        "read_ms": turn.times.read.map(milliseconds),
        "first_sent_ms": turn.times.first_sent.map(milliseconds),
        "fallback": turn.fallback,
        "attempts": attempts,
        "delivered_attempt": turn.delivered_attempt,
        "sent": turn.sent.as_ref().map(message_json),
        "repairs": repairs,
        "defects": turn.defects,
        "error": turn.error,
        "is_too_large": turn.is_too_large,
    })
}

/// A turn's prompt, and how it stands to the turn before.
#[derive(Serialize)]
pub(super) struct Prompt {
    /// Absent in chat mode, where the server renders it.
    tokens: Option<Tokens>,
    /// The positions of the tokens that end a message.
    message_ends: Vec<usize>,
    /// Absent if the inspector has no turn before it.
    prefix: Option<Prefix>,
}

pub(super) fn prompt(store: &Store, turn: &Turn) -> Prompt {
    let tokenizer = turn.codec().and_then(|codec| codec.tokenizer().ok()).filter(|_| !turn.prompt.is_empty());
    let ids = turn.prompt.to_vec();
    let end_ids = turn.codec().map(Codec::end_ids).unwrap_or_default();
    Prompt {
        message_ends: (0..ids.len()).filter(|&position| end_ids.contains(&ids[position])).collect(),
        tokens: tokenizer.map(|tokenizer| Tokens::new(ids, tokenizer)),
        prefix: prefix::explain(store, turn),
    }
}

fn attempt_json(turn: &Turn, attempt: &TracedAttempt) -> Value {
    let mut json = json!({
        "recovery": attempt.recovery,
        "kept_ids": attempt.kept_ids,
        "ending": attempt.ending,
        "fault": attempt.fault,
        "times": times_json(turn, &attempt.times),
    });
    match &attempt.output {
        Output::Chat(message) => json["message"] = message_json(message),
        Output::Tokens(output) => {
            if let Some(codec) = turn.codec()
                && let Ok(tokenizer) = codec.tokenizer()
            {
                let tokens = Tokens::new(output.ids.clone(), tokenizer);
                json["parts"] = json!(tokens.parts(&attempt.reading, codec));
                json["tokens"] = json!(tokens);
                json["inserted"] =
                    (0..output.chosen.len()).filter(|&position| !output.chosen[position]).collect();
                json["are_ids_exact"] = output.exact.into();
            }
        }
    }
    json
}

fn times_json(turn: &Turn, times: &AttemptTimes) -> Value {
    let since_start = |moment: Instant| milliseconds(moment.duration_since(turn.began));
    json!({
        "began": since_start(times.began),
        "first_output": times.first_output.map(since_start),
        "past_reasoning": times.past_reasoning.map(since_start),
        "resumed": times.resumed.iter().copied().map(since_start).collect::<Vec<_>>(),
        "ended": times.ended.map(since_start),
    })
}

pub(super) fn message_json(message: &Message) -> Value {
    json!({"reasoning": message.reasoning, "text": message.text(), "calls": message.tool_calls})
}
