//! The one decision on how a request is served: in token mode, in chat mode, or not at all.

use std::fmt;

use truetoken_codec::Family;

use crate::{
    Error, HistoryForm, Model, Request, ToolChoice,
    history::attachments::{self, Kind, Takes},
    request::FieldEffect,
};

/// A way to reach a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Prompt ids out, and sampled ids back.
    Tokens,
    /// The server's chat API.
    Chat,
}

impl Mode {
    /// The name in logs and metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tokens => "tokens",
            Self::Chat => "chat",
        }
    }
}

/// The way that one request takes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Route {
    /// Token mode.
    Tokens,
    /// Chat mode, since there is no other.
    Chat,
    /// Chat mode, for the sake of something that token mode cannot honour.
    Fallback(Fallback),
}

impl Route {
    /// Its mode.
    pub fn mode(&self) -> Mode {
        match self {
            Self::Tokens => Mode::Tokens,
            Self::Chat | Self::Fallback(_) => Mode::Chat,
        }
    }
}

/// Why token mode cannot serve a request. It holds none of the caller's text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fallback {
    /// The request's field.
    pub field: String,
    /// What it asks for, as the rest of a sentence.
    pub reason: &'static str,
}

impl Fallback {
    fn new(field: &str, reason: &'static str) -> Self {
        Self { field: field.into(), reason }
    }
}

impl fmt::Display for Fallback {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "`{}` {}", self.field, self.reason)
    }
}

/// The ways to a model, and what each can carry.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ways {
    pub(crate) family: Family,
    pub(crate) tokens: TokenWay,
    pub(crate) chat: ChatWay,
    /// The attachments that one of the ways may get to the model.
    pub(crate) attachments: Takes,
    /// Whether a note may stand in for any other.
    pub(crate) allows_notes: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum TokenWay {
    Open {
        takes_images: bool,
        forwarded_fields: &'static [&'static str],
        dropped_fields: &'static [&'static str],
    },
    /// Token mode is set up for another of the server's models.
    ForAnotherModel,
    Absent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ChatWay {
    Open {
        continues_turns: bool,
    },
    /// The operator asked for token mode alone.
    Forbidden,
    /// There is no server.
    Absent,
}

impl Ways {
    /// Asks the server only about what this request needs.
    pub(crate) async fn to(model: &Model, request: &Request, allows_notes: bool) -> Result<Self, Error> {
        let chat = model.chat_way();
        let may_see_images = model.sees_images() != Some(false);
        let mut takes_images = false;
        let tokens = match model.backend() {
            Some(backend) => {
                if may_see_images
                    && model.template.shows_images
                    && attachments::has_any(&request.conversation.messages)
                {
                    takes_images = backend.takes_images().await?;
                }
                TokenWay::Open {
                    takes_images,
                    forwarded_fields: backend.forwarded_fields(),
                    dropped_fields: backend.dropped_fields(),
                }
            }
            None if model.is_beside_token_mode() => TokenWay::ForAnotherModel,
            None => TokenWay::Absent,
        };
        let has_chat = matches!(chat, ChatWay::Open { .. });
        let attachments = Takes {
            images: may_see_images && (has_chat || takes_images),
            recordings: has_chat,
            files: has_chat && model.server().is_some_and(|server| server.capabilities().takes_files),
        };
        Ok(Self { family: model.family(), tokens, chat, attachments, allows_notes })
    }
}

/// Whether the request's last message is to be continued by us. A server whose way of doing that we don't know gets
/// a chat request as it was written, and makes of it what it would without us.
pub(crate) fn is_prefill(request: &Request, ways: &Ways) -> bool {
    let is_left_to_server = !matches!(ways.tokens, TokenWay::Open { .. })
        && ways.chat == ChatWay::Open { continues_turns: false }
        && request.history_form == HistoryForm::Chat;
    request.prefill && !is_left_to_server
}

/// Token mode if it can serve the request, else chat mode if that is allowed, else a refusal that names the field.
pub(crate) fn route(request: &Request, ways: &Ways) -> Result<Route, Error> {
    attachments::check(&request.conversation.messages, ways.attachments, ways.allows_notes)?;
    let fallback = match ways.tokens {
        TokenWay::Open { .. } => match beyond_token_mode(request, ways) {
            Some(fallback) => Some(fallback),
            None => return Ok(Route::Tokens),
        },
        TokenWay::ForAnotherModel => {
            Some(Fallback::new("model", "names another model than token mode is set up for"))
        }
        TokenWay::Absent => None,
    };
    match (ways.chat, fallback) {
        (ChatWay::Open { continues_turns }, fallback) => {
            check_chat_prefill(request, continues_turns)?;
            Ok(fallback.map_or(Route::Chat, Route::Fallback))
        }
        (ChatWay::Forbidden, Some(fallback)) => {
            Err(refuse(fallback, "or start the gateway with --mode auto"))
        }
        (ChatWay::Absent, Some(fallback)) => Err(refuse(fallback, "or serve a model server with --upstream")),
        (ChatWay::Forbidden | ChatWay::Absent, None) => {
            Err(Error::misconfigured("there is no way to the model"))
        }
    }
}

/// The fields that we don't know, and that this route does not send on.
pub(crate) fn ignored_fields<'a>(request: &'a Request, ways: &Ways, route: &Route) -> Vec<&'a str> {
    let (Route::Tokens, TokenWay::Open { forwarded_fields, .. }) = (route, ways.tokens) else {
        return Vec::new();
    };
    let unknown = request.passthrough.effects().filter(|&(_, effect)| effect == FieldEffect::Unknown);
    unknown.map(|(name, _)| name).filter(|name| !forwarded_fields.contains(name)).collect()
}

/// The first part of the request that only a server's chat API can honour.
fn beyond_token_mode(request: &Request, ways: &Ways) -> Option<Fallback> {
    let TokenWay::Open { takes_images, forwarded_fields, dropped_fields } = ways.tokens else { return None };
    for kind in
        attachments::kinds(&request.conversation.messages).filter(|&kind| ways.attachments.allows(kind))
    {
        match kind {
            Kind::Image if takes_images => {}
            Kind::Image => {
                return Some(Fallback::new("messages", "has an image, which this server takes only as chat"));
            }
            _ => return Some(Fallback::new("messages", "has an attachment that token mode cannot send")),
        }
    }
    let may_call = request.tool_choice != ToolChoice::None && !ways.family.has_calls();
    if may_call && !request.conversation.declared_tools().is_empty() {
        return Some(Fallback::new("tools", "asks for calls from a model that has no known markup for them"));
    }
    let biased = (!request.sampling.logit_bias.is_empty()).then_some("logit_bias");
    let mut given = request.passthrough.effects().map(|(name, _)| name).chain(biased);
    if let Some(name) = given.find(|name| dropped_fields.contains(name)) {
        return Some(Fallback::new(name, "is a parameter that the router drops from requests with ids"));
    }
    let mut changing =
        request.passthrough.effects().filter(|&(_, effect)| effect == FieldEffect::ChangesAnswer);
    let (name, _) = changing.find(|(name, _)| !forwarded_fields.contains(name))?;
    Some(Fallback::new(name, "is a parameter that token mode cannot honour"))
}

/// Chat APIs can continue an answer, but none says what becomes of reasoning before it.
fn check_chat_prefill(request: &Request, continues_turns: bool) -> Result<(), Error> {
    let Some(prefill) = request.conversation.messages.last().filter(|_| request.prefill) else {
        return Ok(());
    };
    let problem = if !continues_turns {
        "ends with a turn to be continued, and we don't know how to ask this server for that"
    } else if prefill.content.is_empty() {
        "ends with reasoning to be continued, which only token mode can do"
    } else {
        return Ok(());
    };
    Err(Error::refused("messages", format!("`messages` {problem}; end with a user's message")))
}

fn refuse(fallback: Fallback, alternative: &str) -> Error {
    let message = format!("{fallback}; leave it out, {alternative}");
    Error::refused(fallback.field, message)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use truetoken_codec::{Message, Part, Role, Tool};

    use super::*;

    fn both_ways() -> Ways {
        Ways {
            family: Family::of_model_name("Kimi-K2.5"),
            tokens: TokenWay::Open {
                takes_images: false,
                forwarded_fields: &["priority"],
                dropped_fields: &[],
            },
            chat: ChatWay::Open { continues_turns: true },
            attachments: Takes { images: true, ..Takes::NOTHING },
            allows_notes: true,
        }
    }

    fn with_field(name: &str, value: Value) -> Request {
        let mut request = Request::default();
        request.passthrough.insert(name, value);
        request
    }

    /// The field for which it falls back, or else the mode.
    fn decision(request: &Request, ways: &Ways) -> String {
        match route(request, ways) {
            Ok(Route::Fallback(fallback)) => format!("chat for {}", fallback.field),
            Ok(route) => route.mode().name().into(),
            Err(error) => format!("refused for {}", error.param.unwrap()),
        }
    }

    #[test]
    fn only_a_field_that_would_change_the_answer_leaves_token_mode() {
        for (name, value, expected) in [
            ("store", json!(true), "tokens"),
            ("next_years_field", json!({"a": 1}), "tokens"),
            ("priority", json!(5), "tokens"),
            ("min_tokens", json!(0), "tokens"),
            ("modalities", json!(["text"]), "tokens"),
            ("min_tokens", json!(9), "chat for min_tokens"),
            ("guided_regex", json!("a+"), "chat for guided_regex"),
        ] {
            assert_eq!(decision(&with_field(name, value), &both_ways()), expected, "{name}");
        }
    }

    #[test]
    fn without_chat_mode_a_fallback_is_a_refusal() {
        for chat in [ChatWay::Forbidden, ChatWay::Absent] {
            let ways = Ways { chat, ..both_ways() };
            assert_eq!(decision(&with_field("regex", json!("a+")), &ways), "refused for regex");
        }
    }

    #[test]
    fn only_unknown_fields_that_are_not_sent_on_count_as_ignored() {
        let mut request = with_field("next_years_field", json!(1));
        request.passthrough.insert("priority", json!(1));
        request.passthrough.insert("store", json!(true));
        assert_eq!(ignored_fields(&request, &both_ways(), &Route::Tokens), ["next_years_field"]);
        assert!(ignored_fields(&request, &both_ways(), &Route::Chat).is_empty());
    }

    #[test]
    fn an_image_goes_by_chat_where_ids_cannot_carry_it() {
        let image =
            Part::Media(json!({"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}}));
        let mut request = Request::default();
        request.conversation.messages.push(Message { content: vec![image], ..Message::new(Role::User, "") });
        assert_eq!(decision(&request, &both_ways()), "chat for messages");
        let blind = Ways { attachments: Takes::NOTHING, ..both_ways() };
        assert_eq!(decision(&request, &blind), "refused for messages");
    }

    #[test]
    fn calls_in_unknown_markup_are_left_to_the_server() {
        let mut request = Request::default();
        request.conversation.tools.extend(Tool::new(json!({"function": {"name": "glob"}})));
        let plain = Ways { family: Family::PLAIN, ..both_ways() };
        assert_eq!(decision(&request, &plain), "chat for tools");
        request.tool_choice = ToolChoice::None;
        assert_eq!(decision(&request, &plain), "tokens");
    }
}
