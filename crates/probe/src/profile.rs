//! The first few requests: whether the target answers at all, and what its model can do.

use std::sync::Arc;

use serde_json::Value;
use truetoken_codec::Family;
use truetoken_turn::ErrorKind;

use crate::{
    Error, Options, Target,
    api::Api,
    checks::{RequestBuilder, wants},
    judge::markup,
    session::{Question, Reply, Session},
    stats::Mode,
    target::choose_a_model,
    text::excerpt,
};

/// Up to this many requests go to each of the two questions.
const TRIES: usize = 4;
pub(crate) const MAX_REQUESTS: usize = 2 * TRIES + 1;

/// The APIs that a server may lack, each with its check.
const OTHER_APIS: [(Api, &str); 2] = [(Api::Messages, "messages-api"), (Api::Responses, "responses-api")];

/// A turn gets ten times the tokens of the first ones, within these bounds, so that a runaway costs little.
const MIN_TOKEN_LIMIT: usize = 256;
const MAX_TOKEN_LIMIT: usize = 4096;

/// What decides which checks apply, and how they are worded.
#[derive(Clone, Debug)]
pub(crate) struct Profile {
    pub(crate) family: Family,
    /// Why the checks with tools do not apply, if they don't.
    pub(crate) without_tools: Option<&'static str>,
    pub(crate) reasons: bool,
    pub(crate) max_tokens: usize,
    /// The server's count for the greeting's prompt.
    pub(crate) greeting_tokens: usize,
    /// The `system_fingerprint` of its first reply.
    pub(crate) fingerprint: Option<String>,
    /// The APIs that the server does not answer, each with the reason.
    absent_apis: Vec<(Api, String)>,
}

impl Profile {
    /// Of a model that can do everything.
    pub(crate) fn assumed(target: &Target, options: &Options) -> Self {
        let context = target.context().unwrap_or(usize::MAX);
        let max_tokens = options.max_tokens.map_or(MAX_TOKEN_LIMIT.min(context / 2), usize::from);
        Self {
            family: target.known_family(),
            without_tools: None,
            reasons: true,
            max_tokens,
            greeting_tokens: 0,
            fingerprint: None,
            absent_apis: Vec::new(),
        }
    }

    pub(crate) async fn find(session: &Session<'_>, options: &Options) -> Result<Self, Error> {
        let target = session.target;
        let mut profile = Self::assumed(target, options);
        let builder = RequestBuilder { target, profile: &profile, options };
        let mut replies = vec![greet(session, &builder).await?];
        let calls = try_tools(session, &builder).await?;
        let is_toolless = !calls.iter().any(tries_to_call);
        let lacks_parser = calls.iter().any(markup::needs_call_parser);
        replies.extend(calls);

        profile.greeting_tokens = replies[0].prompt_tokens();
        let mut events = replies[0].exchange.events.iter();
        profile.fingerprint = events.find_map(|event| event["system_fingerprint"].as_str()).map(Into::into);

        if profile.family == Family::PLAIN && target.family.is_none() {
            profile.family = replies.iter().find_map(markup::family_of_calls).unwrap_or(Family::PLAIN);
        }
        if profile.family == Family::PLAIN && is_toolless {
            profile.without_tools = Some(if lacks_parser {
                "the server has no parser for calls, and the model wrote no markup that is known"
            } else {
                "the model called no tool, and has no known markup for calls"
            });
        }
        profile.reasons = profile.family.thinks_by_default(&target.model)
            || replies.iter().any(|reply| !reply.reasoning.is_empty() || markup::has_inline_reasoning(reply));
        let finished = replies.iter().filter(|reply| reply.finish() != "length");
        let longest = finished.filter_map(Reply::completion_tokens).max();
        if options.max_tokens.is_none()
            && let Some(longest) = longest
        {
            profile.max_tokens = longest.saturating_mul(10).max(MIN_TOKEN_LIMIT).min(profile.max_tokens);
        }
        for api in other_apis(options) {
            let absence = try_api(api, session, RequestBuilder { target, profile: &profile, options }).await;
            profile.absent_apis.extend(absence.map(|reason| (api, reason)));
        }
        Ok(profile)
    }

    /// Why the checks in this API do not apply, if they don't.
    pub(crate) fn lacks(&self, api: Api) -> Option<&str> {
        self.absent_apis.iter().find(|(absent, _)| *absent == api).map(|(_, reason)| reason.as_str())
    }

    /// Whether the model has no markup at all. No parser stands between it and the client, so an odd turn is its own.
    pub(crate) fn has_no_markup(&self) -> bool {
        self.without_tools.is_some() && !self.reasons
    }
}

/// Any sign of a model will do, however faulty. Without one, the URL, key or name is wrong.
async fn greet(session: &Session<'_>, builder: &RequestBuilder<'_>) -> Result<Reply, Error> {
    let body = builder.greeting();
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
    Err(no_answer(session.target, failure))
}

fn no_answer(target: &Target, failure: Option<truetoken_turn::Error>) -> Error {
    let url = &target.server.endpoint;
    let model = &target.model;
    let Some(error) = failure else {
        return Error::new(format!("{url} does not answer as a chat API does; check the URL"));
    };
    let lists_only_others = target.listed().is_none() && !target.server.models.is_empty();
    if error.kind == ErrorKind::Refused && lists_only_others {
        return choose_a_model(&target.server, Some(model));
    }
    Error::new(format!(
        "{model} at {url} gave no answer to a plain request; check the URL and the model's name: {}",
        Error::from(error)
    ))
}

/// The APIs beside chat that are to be checked. Each takes one request to find.
pub(crate) fn other_apis(options: &Options) -> impl Iterator<Item = Api> {
    OTHER_APIS.into_iter().filter(|(_, check)| wants(options, check)).map(|(api, _)| api)
}

/// Why the server seems not to have this API, unless it has. Hosts and proxies answer a route that they lack with
/// any status, or with a page, so only a reply in the API's shape counts, or an engine's own failure.
async fn try_api(api: Api, session: &Session<'_>, builder: RequestBuilder<'_>) -> Option<String> {
    let route = api.route();
    let question = Question::in_api(api, Value::clone(&builder.greeting()), builder.greeting_in(api));
    let exchange = session.send(&question, Mode::Whole).await;
    let Some(error) = exchange.error else {
        let is_shaped =
            exchange.events.iter().any(|reply| reply["type"] == "message" || reply["object"] == "response");
        return (!is_shaped).then(|| format!("what answers at {route} is not that API"));
    };
    match error.status {
        Some(500) if builder.target.is_self_hosted() => None,
        Some(404 | 405 | 501) => Some(format!("the server has no {route}")),
        _ => Some(format!("a plain request to {route} fails: {}", excerpt(&error.message, 300))),
    }
}

/// Asks for a call until something other than a plain answer comes.
async fn try_tools(session: &Session<'_>, builder: &RequestBuilder<'_>) -> Result<Vec<Reply>, Error> {
    let mut body = builder.call_request();
    let mut replies = Vec::new();
    for mode in Mode::BOTH.into_iter().cycle().take(TRIES) {
        let reply = session.ask(&body, mode).await.ok_or_else(|| interruption(session))?;
        let is_conclusive = tries_to_call(&reply);
        if markup::needs_call_parser(&reply) {
            // Under `none`, vLLM 0.32 needs no parser, still shows the model its tools, and hands over whatever
            // the model writes.
            let body = Arc::make_mut(&mut body);
            body["tool_choice"] = "none".into();
            body["skip_special_tokens"] = false.into();
        }
        replies.push(reply);
        if is_conclusive {
            break;
        }
    }
    Ok(replies)
}

fn tries_to_call(reply: &Reply) -> bool {
    !reply.was_refused() && !is_plain_answer(reply)
}

fn is_plain_answer(reply: &Reply) -> bool {
    !reply.content.trim().is_empty() && reply.calls().is_empty() && markup::family_of_calls(reply).is_none()
}

fn interruption(session: &Session<'_>) -> Error {
    let cause = session.stats().interruption.clone();
    let cause = cause.map(|error| Error::from(error).to_string()).unwrap_or_default();
    Error::new(format!("{}: {cause}", session.target.server.endpoint))
}
