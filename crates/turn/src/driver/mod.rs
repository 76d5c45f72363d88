//! Runs a turn: [`Driver::plan`] settles the model and the route, and [`Driver::run`] does the rest.
//!
//! | Step | Module |
//! |---|---|
//! | Make the request ready for the model | [`prepared`] |
//! | Attempt, and show what is safe to show | [`run`], [`sent`] |
//! | Judge the attempt | [`check`] |
//! | Choose the next one | [`recover`] |
//! | Send the rest, and the record | [`deliver`] |
//! | Keep what each attempt wrote, if asked to | [`trace`] |

mod attempt;
mod check;
mod deliver;
mod events;
mod prepared;
mod recover;
mod repetition;
mod run;
mod schema;
mod sent;
mod stop;
mod trace;

use std::{sync::Arc, time::Duration};

use async_stream::try_stream;
use futures_util::{StreamExt, stream::BoxStream};

pub(crate) use self::{
    attempt::{Attempt, AttemptSettings, Attempts, Ending, calls_in_text},
    prepared::Prepared,
    recover::Remedy,
    repetition::{Loop, RunawayGuard},
};
pub use self::{
    events::Events,
    schema::schema_violation,
    trace::{AttemptTimes, SharedTrace, Trace, TracedAttempt},
};
use self::{events::SharedLog, run::Context, trace::Setting};
use crate::{
    Affinity, Error, ErrorKind, Event, Lease, Mode, Model, Policy, Pool, Record, Refusal, Request, Route,
    Session,
    chat::ChatTurn,
    history::attachments::{self, Takes},
    route::{self, Ways},
    tokens::{Resumer, TokenTurn, TurnPrompt},
};

/// Runs turns on a pool of servers, any number at once. Clones share the pool.
#[derive(Clone)]
pub struct Driver {
    pool: Pool,
    policy: Arc<Policy>,
}

/// A request whose replica, model and route are settled.
pub struct Plan {
    request: Request,
    lease: Lease,
    model: Arc<Model>,
    ways: Ways,
    route: Route,
    trace: Option<SharedTrace>,
}

impl Plan {
    /// The request, with the operator's defaults.
    pub fn request(&self) -> &Request {
        &self.request
    }

    /// The model that will answer.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The way to it.
    pub fn route(&self) -> &Route {
        &self.route
    }

    /// The names of the request's fields that we don't know, and that this route cannot send on.
    pub fn ignored_fields(&self) -> Vec<&str> {
        route::ignored_fields(&self.request, &self.ways, &self.route)
    }

    /// Has the turn keep its prompt and all that its attempts write.
    pub fn trace(&mut self) -> SharedTrace {
        self.trace.get_or_insert_default().clone()
    }

    /// The plan for a server that refused the request's attachments, if the turn can do without them.
    fn without_attachments(&self) -> Option<Self> {
        let ways = Ways { attachments: Takes::NOTHING, ..self.ways };
        let route = route::route(&self.request, &ways).ok()?;
        Some(Self {
            request: self.request.clone(),
            lease: self.lease.clone(),
            model: Arc::clone(&self.model),
            ways,
            route,
            trace: self.trace.clone(),
        })
    }
}

impl Driver {
    /// A driver for this pool.
    pub fn new(pool: Pool, policy: Policy) -> Self {
        Self { pool, policy: Arc::new(policy) }
    }

    /// The servers.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// Settles how a request will be served, on the least busy replica, or refuses it.
    pub async fn plan(&self, request: Request) -> Result<Plan, Error> {
        self.plan_on(self.pool.lease_any(Affinity::None), request).await
    }

    /// Like [`Driver::plan`], on a replica that the caller chose.
    pub async fn plan_on(&self, lease: Lease, mut request: Request) -> Result<Plan, Error> {
        let connection = lease.connection().await?;
        let model = connection.model_for(request.model.as_deref())?;
        self.policy.defaults.fill(&mut request);
        let ways = Ways::to(&model, &request, self.policy.recover).await?;
        request.prefill = route::is_prefill(&request, &ways);
        let route = route::route(&request, &ways)?;
        Ok(Plan { request, lease, model, ways, route, trace: None })
    }

    /// Runs a turn. With a `session`, its calls get fresh ids, and what the caller drops of it is restored later.
    pub fn run(&self, plan: Plan, session: Option<Session>) -> Events {
        let log = SharedLog::new(plan.route.clone());
        let lease = plan.lease.clone();
        let stream = self.clone().serve(plan, session, log.clone()).inspect(move |event| match event {
            Ok(Event::Done(_)) => lease.observe(None),
            Ok(_) => {}
            Err(error) => lease.observe(Some(error)),
        });
        Events { stream: stream.boxed(), log }
    }

    /// Runs a turn for its record alone.
    pub async fn complete(&self, request: Request) -> Result<Record, Error> {
        self.run(self.plan(request).await?, None).into_record().await
    }

    /// The length of a request's prompt. Where we cannot render it, the server is asked for one token, and counts.
    pub async fn count_prompt(&self, mut plan: Plan, session: Option<Session>) -> Result<usize, Error> {
        plan.request.max_tokens = Some(1);
        plan.request.stream = false;
        let counter = Self::new(self.pool.clone(), Policy { recover: false, ..Policy::clone(&self.policy) });
        if plan.route == Route::Tokens && !attachments::has_any(&plan.request.conversation.messages) {
            let turn = Arc::new(Prepared::new(plan.request, &plan.model, Mode::Tokens, session.as_ref())?);
            let codec = plan.model.token_mode()?.codec;
            let prompt = self.render(&plan.model, &turn, session).await?;
            return TokenTurn::count_prompt(&codec, &turn, &prompt);
        }
        match counter.run(plan, session).into_record().await?.usage {
            Some(usage) => Ok(usage.prompt_tokens),
            None => Err(Error::refused("messages", "the upstream does not count tokens")),
        }
    }

    /// The turn's events. If the server refuses a request that has attachments, it is sent again without them: a
    /// conversation would otherwise end for good at the first one.
    fn serve(
        self,
        plan: Plan,
        session: Option<Session>,
        log: SharedLog,
    ) -> BoxStream<'static, Result<Event, Error>> {
        Box::pin(try_stream! {
            let has_attachments = attachments::has_taken(&plan.request.conversation.messages, plan.ways.attachments);
            let second_plan = if has_attachments { plan.without_attachments() } else { None };
            let mut events = self.begin(plan, session.clone(), log.clone()).await?;
            let mut next = events.next().await;
            if let (Some(Err(error)), Some(plan)) = (&next, second_plan)
                && error.kind == ErrorKind::Refused
            {
                if error.refusal == Some(Refusal::Images) {
                    plan.model.quirks.learn_that_images_are_refused(plan.model.name());
                }
                log.lock().route = plan.route.clone();
                events = self.begin(plan, session, log).await?;
                next = events.next().await;
            }
            while let Some(event) = next {
                yield event?;
                next = events.next().await;
            }
        })
    }

    async fn begin(
        &self,
        plan: Plan,
        session: Option<Session>,
        log: SharedLog,
    ) -> Result<BoxStream<'static, Result<Event, Error>>, Error> {
        let Plan { mut request, lease, model, ways, route, trace } = plan;
        attachments::replace_with_notes(
            &mut request.conversation.messages,
            ways.attachments,
            &mut request.repairs,
        );
        let turn = Arc::new(Prepared::new(request, &model, route.mode(), session.as_ref())?);
        let policy = Arc::clone(&self.policy);
        if let Some(trace) = &trace {
            let setting = Setting {
                model: Arc::clone(&model),
                policy: Arc::clone(&policy),
                session: session.clone(),
                ways,
            };
            trace.note_request(setting, &turn);
        }
        let mut context = Context {
            turn: Arc::clone(&turn),
            model: Arc::clone(&model),
            policy,
            session,
            place: None,
            log,
            trace,
        };

        if route.mode() == Mode::Chat {
            return Ok(run::run(context, ChatTurn::begin(model.chat_mode()?, model, turn)));
        }
        let prompt = self.render(&model, &turn, context.session.clone()).await?;
        context.place = prompt.place;
        if let Some(trace) = &context.trace {
            trace.lock().prompt = Some(prompt.ids.clone());
        }
        let recovers = self.policy.recover;
        let patience = if recovers { self.policy.resume_timeout } else { Duration::ZERO };
        let resumer = Resumer::new(lease, Arc::clone(&model), patience);
        let attempts = TokenTurn::begin(model.token_mode()?, &model, turn, prompt, resumer, recovers)?;
        context
            .log
            .note_prompt(attempts.prompt_tokens(), context.place.and_then(|place| place.extends_stream));
        Ok(run::run(context, attempts))
    }

    /// On a thread of its own, since a long prompt would hold up every other stream on this one.
    async fn render(
        &self,
        model: &Arc<Model>,
        turn: &Arc<Prepared>,
        session: Option<Session>,
    ) -> Result<TurnPrompt, Error> {
        let model = Arc::clone(model);
        let turn = Arc::clone(turn);
        let quoting = self.policy.quoting;
        let rendered =
            tokio::task::spawn_blocking(move || TurnPrompt::render(&model, &turn, quoting, session.as_ref()))
                .await;
        rendered.map_err(|_| Error::misconfigured("rendering the prompt failed; see the log"))?
    }
}
