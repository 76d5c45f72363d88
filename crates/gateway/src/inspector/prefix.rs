//! Where a turn's prompt leaves that of the turn before, which is what the server can have cached, and why it does.

use std::{collections::HashSet, sync::Arc};

use serde::Serialize;
use truetoken_codec::{Conversation, Message, Part, Role, Tokenizer, Tool, shared_length};
use truetoken_turn::{Output, Request};

use super::{
    store::Store,
    turn::{Summary, Turn, excerpt, texts},
};

/// How much is shown on each side of the place where two prompts part.
const SHOWN_TOKENS: usize = 32;
const SHOWN_CHARACTERS: usize = 100;
/// How much of a turn's reasoning is enough to know it by.
const REASONING_CHARACTERS: usize = 16;
/// Servers cache whole blocks of tokens, so they always lack a few.
const LARGEST_CACHE_BLOCK: usize = 512;

/// How a prompt stands to an earlier turn's.
#[derive(Serialize)]
pub(super) struct Prefix {
    earlier: Arc<Summary>,
    /// How many ids it shares with that turn's prompt and output. Unknown in chat mode.
    shared_tokens: Option<usize>,
    /// Whether it gives up any of them but the output of a turn that is asked for again.
    is_broken: bool,
    /// For people.
    reasons: Vec<String>,
    difference: Option<Difference>,
}

/// The text around the place where two prompts part.
#[derive(Serialize)]
struct Difference {
    before: String,
    was: String,
    now: String,
}

/// Compares `turn` with the earlier one that has most in common with it, if there is any.
pub(super) fn explain(store: &Store, turn: &Turn) -> Option<Prefix> {
    let request = turn.request()?;
    let mut candidates = store.before_in_session(turn);
    let last_reply = request.conversation.messages.iter().rfind(|message| message.role == Role::Assistant);
    if let Some(last_reply) = last_reply.filter(|_| candidates.is_empty()) {
        // Unless the client names its session, a change to the opening makes it another.
        candidates.extend(store.before_in_any_session(turn, |sent| is_copy_of(last_reply, sent)));
    }
    if turn.prompt.is_empty() {
        return compare_requests(turn, &request, &candidates);
    }
    compare_prompts(turn, &request, &candidates)
}

fn is_copy_of(copy: &Message, sent: &Message) -> bool {
    match sent.tool_calls.first() {
        Some(call) => copy.tool_calls.iter().any(|copied| copied.id == call.id),
        None => !sent.content.is_empty() && texts(copy).eq(texts(sent)),
    }
}

/// In chat mode, only the client's side can be seen.
fn compare_requests(turn: &Turn, request: &Request, candidates: &[Arc<Turn>]) -> Option<Prefix> {
    let body = turn.body.to_vec();
    // Of equals, `max_by_key` takes the last.
    let earlier =
        candidates.iter().rev().max_by_key(|earlier| shared_length(&earlier.body.to_vec(), &body))?;
    let earlier_request = earlier.request()?;
    let mut reasons = changes(&earlier_request, request);
    let is_broken = !reasons.is_empty();
    if !is_broken {
        reasons.push("The client changed nothing in its tools or its earlier messages.".into());
    }
    Some(Prefix {
        earlier: Arc::clone(&earlier.summary),
        shared_tokens: None,
        is_broken,
        reasons,
        difference: difference_of_messages(&earlier_request.conversation, &request.conversation),
    })
}

fn compare_prompts(turn: &Turn, request: &Request, candidates: &[Arc<Turn>]) -> Option<Prefix> {
    let tokenizer = turn.codec()?.tokenizer().ok()?;
    let prompt = turn.prompt.to_vec();
    let earlier =
        candidates.iter().rev().max_by_key(|earlier| shared_length(&stream_of(earlier), &prompt))?;
    let stream = stream_of(earlier);
    let shared = shared_length(&stream, &prompt);

    let mut reasons = Vec::new();
    let mut difference = None;
    if shared == prompt.len() && shared == earlier.prompt.len() {
        reasons.push("It is the same prompt: the client asked again.".into());
    } else if shared == stream.len() {
        reasons.push("It goes on from all of that turn's prompt and output.".into());
    } else {
        let parting = difference_of_ids(&stream, &prompt, shared, tokenizer);
        let earlier_request = earlier.request()?;
        reasons = changes(&earlier_request, request);
        reasons.extend(dropped_reasoning(&parting, &earlier_request, request, candidates).map(Into::into));
        if reasons.is_empty() {
            reasons.push(other_reason(shared >= earlier.prompt.len()).into());
        }
        difference = Some(parting);
    }
    if let Some(cached) = turn.summary.cached_tokens
        && shared.saturating_sub(cached as usize) > LARGEST_CACHE_BLOCK
    {
        let reason = "The server had less than that in its cache. It has evicted the rest or restarted, or the turn \
                      went to another replica.";
        reasons.push(reason.into());
    }
    let is_broken = difference.is_some();
    Some(Prefix {
        earlier: Arc::clone(&earlier.summary),
        shared_tokens: Some(shared),
        is_broken,
        reasons,
        difference,
    })
}

/// A turn's prompt and delivered output. Templates may close the turn with another token than the model did.
fn stream_of(turn: &Turn) -> Vec<u32> {
    let mut stream = turn.prompt.to_vec();
    let delivered = turn.delivered_attempt.and_then(|place| turn.trace.attempts.get(place));
    if let (Some(Output::Tokens(output)), Some(codec)) =
        (delivered.map(|attempt| &attempt.output), turn.codec())
    {
        stream.extend(&output.ids);
        stream.pop_if(|id| codec.end_ids().contains(id));
    }
    stream
}

fn other_reason(is_in_output: bool) -> &'static str {
    if is_in_output {
        "That turn's sampled ids could not be used: the client's copy of it says something else, or the template \
         writes it otherwise."
    } else {
        "The client only added to its history, but the template now writes an earlier part otherwise."
    }
}

/// What the client changed between two requests, beside adding messages.
fn changes(earlier: &Request, request: &Request) -> Vec<String> {
    let was = &earlier.conversation;
    let now = &request.conversation;
    let mut changes = Vec::new();
    changes.extend(change_of_tools(&was.tools, &now.tools));
    if was.thinking != now.thinking || earlier.thinking.effort != request.thinking.effort {
        changes.push("The client changed whether or how much the model thinks.".into());
    }
    if was.variables != now.variables {
        changes.push("The client changed the template's variables.".into());
    }
    if let Some((place, message, _)) = first_changed_message(was, now) {
        let role = format!("{:?}", message.role).to_lowercase();
        changes.push(format!("The client changed or removed message {} of its history ({role}).", place + 1));
    } else if now.messages.len() < was.messages.len() {
        changes.push("The client removed the end of its history.".into());
    }
    changes
}

fn change_of_tools(was: &[Tool], now: &[Tool]) -> Option<String> {
    if let Some(added) = first_missing(now, was) {
        return Some(format!("The client added the tool {}.", excerpt(added)));
    }
    if let Some(removed) = first_missing(was, now) {
        return Some(format!("The client removed the tool {}.", excerpt(removed)));
    }
    // As text, since templates print a declaration's fields in their order.
    let printed = |tool: &Tool| tool.as_json().to_string();
    let (was, now) = was.iter().zip(now).find(|(was, now)| printed(was) != printed(now))?;
    Some(if was.name() == now.name() {
        format!("The client changed the tool {}.", excerpt(now.name()))
    } else {
        "The client put its tools in another order.".into()
    })
}

/// The first name among `tools` that `others` lack.
fn first_missing<'a>(tools: &'a [Tool], others: &[Tool]) -> Option<&'a str> {
    let names: HashSet<_> = others.iter().map(Tool::name).collect();
    tools.iter().map(Tool::name).find(|name| !names.contains(name))
}

/// Its place, what it was and what it is.
fn first_changed_message<'a>(
    was: &'a Conversation,
    now: &'a Conversation,
) -> Option<(usize, &'a Message, &'a Message)> {
    let place = was.messages.iter().zip(&now.messages).position(|(was, now)| !reads_the_same(was, now))?;
    Some((place, &was.messages[place], &now.messages[place]))
}

/// Clients move `cache_control` from message to message, and drop reasoning that we restore.
fn reads_the_same(was: &Message, now: &Message) -> bool {
    let is_media = |part: &&Part| matches!(part, Part::Media(_));
    let is_reasoning_edited =
        matches!((&was.reasoning, &now.reasoning), (Some(was), Some(now)) if was != now);
    was.role == now.role
        && was.name == now.name
        && texts(was).eq(texts(now))
        && was.content.iter().filter(is_media).eq(now.content.iter().filter(is_media))
        && was.tool_calls == now.tool_calls
        && !is_reasoning_edited
}

/// Says so if what the earlier prompt has at the parting is a turn's reasoning, and this one lacks it.
fn dropped_reasoning(
    parting: &Difference,
    earlier: &Request,
    request: &Request,
    turns: &[Arc<Turn>],
) -> Option<&'static str> {
    let is_dropped = |message: &Message| {
        let reasoning = message.reasoning.as_deref().unwrap_or_default();
        let opening: String = reasoning.trim().chars().take(REASONING_CHARACTERS).collect();
        parting.was.contains(&opening) && !parting.now.contains(&opening)
    };
    if request.conversation.messages.iter().any(is_dropped) {
        return Some("The template drops an earlier turn's reasoning, which the client did send.");
    }
    let delivered = turns.iter().filter_map(|turn| turn.sent.as_ref());
    let is_known = delivered.chain(&earlier.conversation.messages).any(is_dropped);
    is_known.then_some(
        "An earlier turn's reasoning is gone: the template drops it, or the gateway could not restore it.",
    )
}

fn difference_of_ids(was: &[u32], now: &[u32], shared: usize, tokenizer: &Tokenizer) -> Difference {
    let text = |ids: &[u32]| tokenizer.decode(&ids[..ids.len().min(SHOWN_TOKENS)]);
    Difference {
        before: text(&now[shared.saturating_sub(SHOWN_TOKENS)..shared]).unwrap_or_default(),
        was: text(&was[shared..]).unwrap_or_default(),
        now: text(&now[shared..]).unwrap_or_default(),
    }
}

fn difference_of_messages(was: &Conversation, now: &Conversation) -> Option<Difference> {
    let (_, was, now) = first_changed_message(was, now)?;
    let was: Vec<char> = was.text().chars().collect();
    let now: Vec<char> = now.text().chars().collect();
    let shared = shared_length(&was, &now);
    (was != now).then(|| Difference {
        before: now[shared.saturating_sub(SHOWN_CHARACTERS)..shared].iter().collect(),
        was: was[shared..].iter().take(SHOWN_CHARACTERS).collect(),
        now: now[shared..].iter().take(SHOWN_CHARACTERS).collect(),
    })
}
