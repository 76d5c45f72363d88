//! Chooses the way to the model for each request, and runs the turn.

mod attempt;
mod check;
mod outlet;
mod recover;
mod run;
mod runaway;
mod schema;
mod stop;

use std::sync::Arc;

use async_stream::try_stream;
use futures_util::{StreamExt, stream::BoxStream};
use truetoken_codec::{Codec, Family, Faults, Prompt};

use self::run::Turn;
pub use self::schema::schema_violation;
pub(crate) use self::{
    attempt::{Allowance, Attempt, Attempts, Ending, calls_in_text},
    recover::Remedy,
    runaway::RunawayWatch,
};
use crate::{
    Backend, Error, ErrorKind, Event, Policy, Record, Request, Server,
    chat::{ChatTurn, Habits},
    history,
    tokens::{self, TokenTurn},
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

/// Runs turns on one server, any number at once. Clones share what they learn of it.
#[derive(Clone)]
pub struct Driver {
    tokens: Option<(Arc<dyn Backend>, Arc<Codec>)>,
    chat: Option<(Arc<Server>, Arc<Habits>)>,
    /// The model's files, which chat mode can do without.
    files: Option<Arc<Codec>>,
    model: Option<String>,
    family: Option<Family>,
    policy: Policy,
}

impl Driver {
    /// Chat mode. Without a `model`, each request names its own. Without a `family`, it is the model's.
    pub fn chat(server: Server, model: Option<String>, family: Option<Family>, policy: Policy) -> Self {
        Self {
            tokens: None,
            chat: Some((Arc::new(server), Arc::default())),
            files: None,
            model,
            family,
            policy,
        }
    }

    /// Chat mode with the model's template at hand, which tells where its output begins better than its name does.
    pub fn chat_with_codec(server: Server, model: Option<String>, codec: Arc<Codec>, policy: Policy) -> Self {
        Self { files: Some(Arc::clone(&codec)), ..Self::chat(server, model, Some(codec.family()), policy) }
    }

    /// Token mode on a server, with chat mode for the requests that it cannot honour.
    pub fn tokens(server: Server, model: String, codec: Arc<Codec>, policy: Policy) -> Result<Self, Error> {
        let driver = Self::with_backend(tokens::connect(&server, &model)?, model, codec, policy)?;
        Ok(Self { chat: Some((Arc::new(server), Arc::default())), ..driver })
    }

    /// Token mode alone, on any backend. A request that it cannot honour is refused.
    pub fn with_backend(
        backend: Arc<dyn Backend>,
        model: String,
        codec: Arc<Codec>,
        policy: Policy,
    ) -> Result<Self, Error> {
        codec.tokenizer()?;
        Ok(Self {
            family: Some(codec.family()),
            files: Some(Arc::clone(&codec)),
            tokens: Some((backend, codec)),
            chat: None,
            model: Some(model),
            policy,
        })
    }

    /// The server, unless the driver has only a backend.
    pub fn server(&self) -> Option<&Server> {
        self.chat.as_ref().map(|(server, _)| &**server)
    }

    /// The name under which the model is asked, unless each request gives its own.
    pub fn model(&self) -> Option<&str> {
        self.model.as_deref()
    }

    /// The model's files, in token mode.
    pub fn codec(&self) -> Option<&Arc<Codec>> {
        self.tokens.as_ref().map(|(_, codec)| codec)
    }

    /// The mode for a request that needs nothing special.
    pub fn mode(&self) -> Mode {
        if self.tokens.is_some() { Mode::Tokens } else { Mode::Chat }
    }

    /// The mode that this request will go by, or its refusal.
    pub fn mode_for(&self, request: &Request) -> Result<Mode, Error> {
        let Some((_, codec)) = &self.tokens else { return Ok(Mode::Chat) };
        match request.beyond_token_mode(codec.family()) {
            None => Ok(Mode::Tokens),
            Some(_) if self.chat.is_some() => Ok(Mode::Chat),
            Some((field, reason)) => {
                let message =
                    format!("`{field}` {reason}; leave it out, or serve a model server with --upstream");
                Err(Error::refused(field, message))
            }
        }
    }

    /// The field that sends this request by chat mode, though the driver has token mode.
    pub fn beyond_token_mode(&self, request: &Request) -> Option<String> {
        request.beyond_token_mode(self.codec()?.family()).map(|(field, _)| field)
    }

    /// Fails unless a turn could be run now.
    pub async fn check_health(&self) -> Result<(), Error> {
        match (self.server(), &self.tokens) {
            (Some(server), _) => server.check_health().await,
            (None, Some((backend, _))) if backend.is_alive() => Ok(()),
            (None, _) => {
                Err(Error::new(ErrorKind::Unavailable, "the model has stopped; restart the program"))
            }
        }
    }

    /// Runs a turn. The stream ends after [`Event::Done`] or an error, and dropping it stops the model.
    pub fn run(&self, request: Request) -> BoxStream<'static, Result<Event, Error>> {
        let driver = self.clone();
        Box::pin(try_stream! {
            let mut events = driver.begin(request).await?;
            while let Some(event) = events.next().await {
                yield event?;
            }
        })
    }

    /// Runs a turn for its record alone.
    pub async fn complete(&self, request: Request) -> Result<Record, Error> {
        let mut events = self.begin(request).await?;
        loop {
            if let Event::Done(record) = events.next().await.ok_or_else(Error::broke_off)?? {
                return Ok(*record);
            }
        }
    }

    /// The length of a request's prompt. Where we cannot render it, the server is asked for one token, and counts.
    pub async fn count_prompt(&self, mut request: Request) -> Result<usize, Error> {
        if let (Mode::Tokens, Some((_, codec))) = (self.mode_for(&request)?, &self.tokens) {
            history::repair(&mut request.conversation.messages, codec.family(), &mut Faults::default())?;
            return Ok(self.render(codec, &Arc::new(request)).await?.ids.len());
        }
        (request.max_tokens, request.stream) = (Some(1), false);
        let driver = Self { policy: Policy { recover: false, ..self.policy }, ..self.clone() };
        let usage = driver.complete(request).await?.usage;
        let uncounted = || Error::refused("messages", "the upstream does not count tokens");
        usage.map(|usage| usage.prompt_tokens).ok_or_else(uncounted)
    }

    /// On a thread of its own, since a long prompt would hold up every other stream on this one.
    async fn render(&self, codec: &Arc<Codec>, request: &Arc<Request>) -> Result<Prompt, Error> {
        let (codec, request, quoting) = (Arc::clone(codec), Arc::clone(request), self.policy.quoting);
        let rendered = tokio::task::spawn_blocking(move || codec.render(&request.conversation, quoting));
        let failed = |_| Error::new(ErrorKind::Misconfigured, "rendering the prompt failed; see the log");
        Ok(rendered.await.map_err(failed)??)
    }

    async fn begin(&self, mut request: Request) -> Result<BoxStream<'static, Result<Event, Error>>, Error> {
        let mode = self.mode_for(&request)?;
        let model = self.model.clone().or_else(|| request.model.clone()).ok_or_else(|| {
            Error::refused(
                "model",
                "`model` is needed, since the upstream does not list exactly one; see /v1/models",
            )
        })?;
        let listed = || self.server()?.model(&model).map(|listed| listed.family);
        let given = self.family.map(|family| family.for_model_name(&model));
        let family = given.or_else(listed).unwrap_or_else(|| Family::of_model_name(&model));
        let mut repairs = Faults::default();
        history::repair(&mut request.conversation.messages, family, &mut repairs)?;
        let request = Arc::new(request);
        let turn = Turn::new(Arc::clone(&request), model.clone(), family, self.policy, repairs);

        if let (Mode::Chat, Some((server, habits))) = (mode, self.chat.clone()) {
            return Ok(turn.run(ChatTurn::begin(
                server,
                habits,
                request,
                model,
                family,
                self.files.as_deref(),
            )));
        }
        let (backend, codec) = self.tokens.clone().expect("a driver without chat mode has token mode");
        let prompt = self.render(&codec, &request).await?;
        Ok(turn.run(TokenTurn::begin(backend, codec, request, prompt, self.policy.recover)?))
    }
}
