//! The first few requests: whether the target answers at all, and what its model can do.

use std::sync::Arc;

use truetoken_codec::Family;
use truetoken_turn::ErrorKind;

use crate::{
    Error, Options, Target,
    checks::Author,
    judge::markup,
    session::{Reply, Session},
    stats::Mode,
    target::choose_a_model,
};

/// Up to this many requests go to each of the two questions.
const TRIES: usize = 4;
pub(crate) const MOST_REQUESTS: usize = 2 * TRIES + 1;

/// A turn gets ten times the tokens of the first ones, within these bounds, so that a runaway costs little.
const TOKEN_LIMITS: (usize, usize) = (256, 4096);

/// What decides which checks apply, and how they are worded.
#[derive(Clone, Debug)]
pub(crate) struct Profile {
    pub(crate) family: Family,
    /// Why the checks with tools do not apply, if they don't.
    pub(crate) without_tools: Option<&'static str>,
    pub(crate) reasons: bool,
    pub(crate) max_tokens: usize,
}

impl Profile {
    /// Of a model that can do everything.
    pub(crate) fn assumed(target: &Target, options: &Options) -> Self {
        let room =
            target.listed().and_then(|listed| listed.context).map_or(usize::MAX, |context| context / 2);
        let max_tokens = options.max_tokens.map_or(TOKEN_LIMITS.1.min(room), usize::from);
        Self { family: target.known_family(), without_tools: None, reasons: true, max_tokens }
    }

    pub(crate) async fn find(session: &Session<'_>, options: &Options) -> Result<Self, Error> {
        let target = session.target;
        let mut profile = Self::assumed(target, options);
        let author = Author { target, profile: &profile, options };
        let mut replies = vec![greet(session, &author).await?];
        let calls = try_tools(session, &author).await?;
        let never_tries = |reply: &Reply| reply.refusal().is_some() || is_plain_answer(reply);
        let is_toolless = calls.iter().all(never_tries);
        let lacks_parser = calls.iter().any(markup::needs_call_parser);
        replies.extend(calls);

        if profile.family == Family::PLAIN && target.family.is_none() {
            profile.family = replies.iter().find_map(markup::family_of_calls).unwrap_or(Family::PLAIN);
        }
        if profile.family == Family::PLAIN && is_toolless {
            profile.without_tools = Some(match lacks_parser {
                true => "the server has no parser for calls, and the model wrote no markup that is known",
                false => "the model called no tool, and has no known markup for calls",
            });
        }
        profile.reasons = profile.family.thinks_by_default(&target.model)
            || replies.iter().any(|reply| !reply.reasoning.is_empty() || markup::has_inline_reasoning(reply));
        let finished = replies.iter().filter(|reply| reply.finish() != "length");
        let longest = finished.filter_map(Reply::completion_tokens).max();
        if let (Some(longest), None) = (longest, options.max_tokens) {
            profile.max_tokens = longest.saturating_mul(10).max(TOKEN_LIMITS.0).min(profile.max_tokens);
        }
        Ok(profile)
    }

    /// Whether the model has no markup at all. No parser stands between it and the client, so an odd turn is its own.
    pub(crate) fn is_bare(&self) -> bool {
        self.without_tools.is_some() && !self.reasons
    }
}

/// Any sign of a model will do, however faulty. Without one, the URL, key or name is wrong.
async fn greet(session: &Session<'_>, author: &Author<'_>) -> Result<Reply, Error> {
    let (target, body) = (session.target, author.greeting());
    let mut failure = None;
    for mode in Mode::BOTH.into_iter().cycle().take(TRIES) {
        let reply = session.ask(&body, mode).await.ok_or_else(|| interruption(session))?;
        if reply.exchange.events.iter().any(|event| event["choices"][0].is_object()) {
            return Ok(reply);
        }
        failure = failure.or(reply.exchange.error);
        if failure.as_ref().is_some_and(|error| error.kind != ErrorKind::Broken) {
            break;
        }
    }
    let (url, model) = (&target.server.endpoint, &target.model);
    Err(match failure {
        Some(error)
            if error.kind == ErrorKind::Refused
                && target.listed().is_none()
                && !target.server.models.is_empty() =>
        {
            choose_a_model(&target.server, Some(model))
        }
        Some(error) => Error::new(format!(
            "{model} at {url} gave no answer to a plain request; check the URL and the model's name: {}",
            Error::from(error)
        )),
        None => Error::new(format!("{url} does not answer as a chat API does; check the URL")),
    })
}

/// Asks for a call until something other than a plain answer comes.
async fn try_tools(session: &Session<'_>, author: &Author<'_>) -> Result<Vec<Reply>, Error> {
    let mut body = author.first_call();
    let mut replies = Vec::new();
    for mode in Mode::BOTH.into_iter().cycle().take(TRIES) {
        let reply = session.ask(&body, mode).await.ok_or_else(|| interruption(session))?;
        let is_settled = !is_plain_answer(&reply) && reply.refusal().is_none();
        if markup::needs_call_parser(&reply) {
            // vLLM then still shows the model its tools, and hands over whatever it writes.
            let body = Arc::make_mut(&mut body);
            body["tool_choice"] = "none".into();
            body["skip_special_tokens"] = false.into();
        }
        replies.push(reply);
        if is_settled {
            break;
        }
    }
    Ok(replies)
}

fn is_plain_answer(reply: &Reply) -> bool {
    !reply.content.trim().is_empty() && reply.calls().is_empty() && markup::family_of_calls(reply).is_none()
}

fn interruption(session: &Session<'_>) -> Error {
    let cause = session.ledger().interruption.clone().map(|error| Error::from(error).0).unwrap_or_default();
    Error::new(format!("{}: {cause}", session.target.server.endpoint))
}
