//! What was settled about one server, and which model a request's name stands for there.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use truetoken_codec::{Codec, Family};

use super::{ModeChoice, Model, template::TemplateTraits};
use crate::{Backend, Error, ErrorKind, Hosting, Mode, ServedModel, Server, chat::LearnedQuirks};

/// A server with its model, family and mode settled, or the embedded engine.
pub struct Connection {
    server: Option<Arc<Server>>,
    /// Absent where each request must name its own.
    served: Option<Arc<Model>>,
    setup: Setup,
}

/// What holds for as long as the server has the same weights.
#[derive(Clone, Default)]
pub(super) struct Setup {
    /// The operator's choice.
    family: Option<Family>,
    mode: ModeChoice,
    context: Option<usize>,
    has_token_mode: bool,
    codec: Option<Arc<Codec>>,
    template: TemplateTraits,
    quirks: Arc<LearnedQuirks>,
    was_replaced: Arc<AtomicBool>,
}

impl Setup {
    pub(super) fn new(
        codec: Option<Arc<Codec>>,
        family: Option<Family>,
        mode: ModeChoice,
        has_token_mode: bool,
    ) -> Self {
        let template = codec.as_deref().map(TemplateTraits::of).unwrap_or_default();
        Self { family, mode, has_token_mode, codec, template, ..Self::default() }
    }

    pub(super) fn within_context(self, context: Option<usize>) -> Self {
        Self { context, ..self }
    }

    /// A model that the files are for.
    fn model(&self, mut listed: ServedModel, server: Option<&Arc<Server>>) -> Model {
        listed.context = listed.context.into_iter().chain(self.context).min();
        let of_files = self.codec.as_ref().map(|codec| codec.family());
        let chosen =
            self.family.map(|family| family.for_model_name(listed.source.as_ref().unwrap_or(&listed.name)));
        let with_token_mode = server.filter(|_| self.has_token_mode);
        Model {
            family: of_files.or(chosen).unwrap_or(listed.family),
            backend: with_token_mode.and_then(|server| server.dialect.0.backend(server, &listed)),
            listed: Arc::new(listed),
            codec: self.codec.clone(),
            template: self.template,
            server: server.cloned(),
            mode: self.mode,
            is_beside_token_mode: false,
            quirks: Arc::clone(&self.quirks),
            was_replaced: Arc::clone(&self.was_replaced),
        }
    }

    /// Another of the server's models, of which we know only what the server says.
    fn other_model(&self, listed: ServedModel, server: &Arc<Server>) -> Model {
        let bare = Self { mode: self.mode, quirks: Arc::clone(&self.quirks), ..Self::default() };
        Model { is_beside_token_mode: self.has_token_mode, ..bare.model(listed, Some(server)) }
    }
}

/// What a server has become since it was connected to.
pub(super) enum Change {
    None,
    /// It has the same weights, but another context or other models beside them.
    Details(Box<Connection>),
    /// It must be connected to anew.
    Replaced,
}

impl Connection {
    /// Token mode alone, on any backend.
    pub fn to_backend(backend: Arc<dyn Backend>, name: &str, codec: Arc<Codec>) -> Result<Self, Error> {
        codec.tokenizer()?;
        let setup = Setup::new(Some(codec), None, ModeChoice::Tokens, true);
        let model = Model { backend: Some(backend), ..setup.model(ServedModel::named(name), None) };
        Ok(Self { server: None, served: Some(Arc::new(model)), setup })
    }

    pub(super) fn to_server(server: Server, served_name: Option<&str>, setup: Setup) -> Self {
        let server = Arc::new(server);
        let served =
            served_name.map(|name| Arc::new(setup.model(listed_or_named(&server, name), Some(&server))));
        Self { server: Some(server), served, setup }
    }

    /// The server, unless this is the embedded engine.
    pub fn server(&self) -> Option<&Server> {
        self.server.as_deref()
    }

    /// The model that is served, unless each request must name its own.
    pub fn model(&self) -> Option<&Arc<Model>> {
        self.served.as_ref()
    }

    /// The mode for a request that needs nothing special.
    pub fn mode(&self) -> Mode {
        if self.setup.has_token_mode { Mode::Tokens } else { Mode::Chat }
    }

    /// Tells the operator if the served model's markup would stay in its text.
    pub fn warn_if_plain(&self) {
        if let Some(model) = self.served.as_ref().filter(|model| model.family() == Family::PLAIN) {
            tracing::warn!(
                "{:?} is of no known family, so it is read as `plain`, and any markup for reasoning or calls stays in \
                 its text; name its family with --family",
                model.name()
            );
        }
    }

    /// The model that answers to a request's name.
    ///
    /// Agents send names such as `claude-sonnet-4-5` that mean "whatever you have", so a name that the server does not
    /// list stands for the served model. One that it does list is never answered by another.
    pub(crate) fn model_for(&self, asked: Option<&str>) -> Result<Arc<Model>, Error> {
        let (served, server) = match (&self.served, &self.server) {
            (Some(served), Some(server)) => (served, server),
            (Some(served), None) => return Ok(Arc::clone(served)),
            (None, server) => return self.named_model(asked, server.as_ref()),
        };
        let other = asked.and_then(|name| server.resolve(name)).filter(|listed| listed.name != served.name());
        let Some(other) = other else { return Ok(Arc::clone(served)) };

        if base_of(&other) == base_of(served.listed()) {
            return Ok(Arc::new(self.setup.model(other, Some(server))));
        }
        // On the operator's account, it may cost a hundred times as much.
        if server.capabilities().hosting != Hosting::Own {
            let message = format!(
                "`model` names another of the upstream's models, and this gateway serves only {:?}; ask for that, or \
                 start the gateway without --served-model",
                served.name()
            );
            return Err(Error::refused("model", message));
        }
        Ok(Arc::new(self.setup.other_model(other, server)))
    }

    fn named_model(&self, asked: Option<&str>, server: Option<&Arc<Server>>) -> Result<Arc<Model>, Error> {
        let (Some(name), Some(server)) = (asked, server) else {
            let message = "`model` is needed, since the upstream does not list exactly one; see /v1/models";
            return Err(Error::refused("model", message));
        };
        Ok(Arc::new(self.setup.model(listed_or_named(server, name), Some(server))))
    }

    /// Fails unless a turn could be run now.
    pub(super) async fn check_health(&self) -> Result<(), Error> {
        if let Some(server) = &self.server {
            return server.check_health().await;
        }
        if self.served.as_ref().and_then(|model| model.backend()).is_some_and(|backend| backend.is_alive()) {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Unavailable, "the model has stopped; restart the program"))
    }

    /// Asks the server about itself again.
    pub(super) async fn look_for_change(&self) -> Result<Change, Error> {
        let Some(before) = &self.server else { return Ok(Change::None) };
        let now = Server::detect(before.endpoint.clone(), Some(before.dialect)).await?;
        let is_same_list = now.models.len() == before.models.len()
            && now.models.iter().zip(&before.models).all(|(now, before)| now.is_described_as(before));
        if is_same_list && now.description == before.description {
            return Ok(Change::None);
        }
        let Some(served) = &self.served else { return Ok(Change::Replaced) };
        let has_same_weights =
            now.resolve(served.name()).is_some_and(|now| now.has_weights_of(served.listed()));
        if !has_same_weights {
            self.setup.was_replaced.store(true, Ordering::Relaxed);
            return Ok(Change::Replaced);
        }
        Ok(Change::Details(Box::new(Self::to_server(now, Some(served.name()), self.setup.clone()))))
    }
}

fn listed_or_named(server: &Server, name: &str) -> ServedModel {
    server.resolve(name).unwrap_or_else(|| ServedModel::named(name))
}

/// An adapter shares its base model's tokenizer and template.
fn base_of(model: &ServedModel) -> &str {
    model.base.as_ref().unwrap_or(&model.name)
}
