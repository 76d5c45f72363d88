//! One model as a turn reaches it: what it is, and the ways to it.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use truetoken_codec::{Codec, Family, Start};

use super::template::TemplateTraits;
use crate::{
    Backend, Error, ErrorKind, Hosting, ModeChoice, ServedModel, Server, chat::LearnedQuirks, route::ChatWay,
};

/// A model on one server, or in the embedded engine.
pub struct Model {
    pub(crate) listed: Arc<ServedModel>,
    pub(super) family: Family,
    /// Its tokenizer and template, which chat mode can do without.
    pub(super) codec: Option<Arc<Codec>>,
    pub(crate) template: TemplateTraits,
    pub(super) backend: Option<Arc<dyn Backend>>,
    pub(super) server: Option<Arc<Server>>,
    pub(super) mode: ModeChoice,
    /// Whether token mode is set up for another of the server's models.
    pub(super) is_beside_token_mode: bool,
    pub(crate) quirks: Arc<LearnedQuirks>,
    /// Set once the server is found to have restarted with other weights.
    pub(super) was_replaced: Arc<AtomicBool>,
}

/// What token mode runs on.
pub(crate) struct TokenMode {
    pub(crate) backend: Arc<dyn Backend>,
    pub(crate) codec: Arc<Codec>,
}

impl Model {
    /// The name under which it is asked.
    pub fn name(&self) -> &str {
        &self.listed.name
    }

    /// What its server says of it.
    pub fn listed(&self) -> &ServedModel {
        &self.listed
    }

    /// The family by which its output is read.
    pub fn family(&self) -> Family {
        self.family
    }

    /// Its tokenizer and template, if they are at hand.
    pub fn codec(&self) -> Option<&Arc<Codec>> {
        self.codec.as_ref()
    }

    /// Its server, unless it is in the embedded engine.
    pub fn server(&self) -> Option<&Server> {
        self.server.as_deref()
    }

    pub(crate) fn backend(&self) -> Option<&Arc<dyn Backend>> {
        self.backend.as_ref()
    }

    pub(crate) fn is_beside_token_mode(&self) -> bool {
        self.is_beside_token_mode
    }

    pub(crate) fn hosting(&self) -> Hosting {
        self.server().map_or(Hosting::Own, |server| server.capabilities().hosting)
    }

    pub(crate) fn token_mode(&self) -> Result<TokenMode, Error> {
        let (Some(backend), Some(codec)) = (self.backend.clone(), self.codec.clone()) else {
            return Err(Error::misconfigured("the model has no token mode"));
        };
        Ok(TokenMode { backend, codec })
    }

    pub(crate) fn chat_mode(&self) -> Result<Arc<Server>, Error> {
        self.server.clone().ok_or_else(|| Error::misconfigured("the model has no chat mode"))
    }

    pub(crate) fn chat_way(&self) -> ChatWay {
        match self.server() {
            None => ChatWay::Absent,
            Some(_) if self.mode == ModeChoice::Tokens => ChatWay::Forbidden,
            Some(server) => ChatWay::Open { continues_turns: server.capabilities().continues_turns },
        }
    }

    /// What the server says, or has shown by refusing one.
    pub(crate) fn sees_images(&self) -> Option<bool> {
        if self.quirks.of(self.name()).refuses_images { Some(false) } else { self.listed.sees_images }
    }

    /// The nearest effort to `asked` that the model takes, if it takes any.
    pub(crate) fn effort(&self, asked: &str) -> Option<String> {
        match &self.codec {
            Some(codec) => codec.effort(asked),
            // The server's template may read one that we don't know of, and otherwise ignores it.
            None => self.family.effort(asked).or_else(|| Some(asked.into())),
        }
    }

    /// Whether the prompt ends inside the reasoning. The template knows; without it, the name must tell.
    pub(crate) fn opens_reasoning(&self, thinking: Option<bool>) -> bool {
        match self.codec.as_ref().and_then(|codec| codec.start(thinking).ok()) {
            Some(start) => start == Start::Reasoning,
            None => self.family.opens_reasoning(self.telling_name(), thinking),
        }
    }

    /// Clients switch thinking on for models that have none, too.
    pub(crate) fn may_reason(&self, thinking: Option<bool>) -> bool {
        let by_default = self.family.thinks_by_default(self.telling_name());
        let template = self.codec.as_ref().map(|codec| codec.template_source()).unwrap_or_default();
        thinking.unwrap_or(by_default)
            && (by_default || template.contains("think") || template.contains("THINK"))
    }

    /// Fails if the server has other weights than when the turn began, whose ids would be misread.
    pub(crate) fn check_is_current(&self) -> Result<(), Error> {
        if self.backend.is_some() && self.was_replaced.load(Ordering::Relaxed) {
            return Err(Error::new(
                ErrorKind::Unavailable,
                "the upstream has restarted with another model; try again",
            ));
        }
        Ok(())
    }

    /// An operator's alias may say less than where the model came from.
    fn telling_name(&self) -> &str {
        let source = self.listed.source.as_deref();
        source.filter(|source| Family::of_model_name(source) == self.family).unwrap_or(self.name())
    }
}
