//! truetoken's HTTP server.
//!
//! This crate owns the client APIs, one module each, and what stands around them: keys, limits, health,
//! metrics and the turn inspector. It must not know how a turn is generated or repaired, or where a
//! [`Driver`](truetoken_turn::Driver) comes from.
//!
//! Start reading at `handler.rs`, which holds the life of a request.

mod access;
mod api;
mod body;
mod budget;
mod connections;
mod failure;
mod handler;
mod inspector;
mod keys;
mod models;
mod observe;
mod pass_through;
mod recorded;
mod request_id;
mod session_key;
mod status;
mod stream;

use std::{hash::RandomState, io, sync::Arc, time::Duration};

use axum::{
    Router, middleware,
    routing::{any, get, post},
};
use futures_util::future::join_all;
use tokio::{net::TcpListener, sync::Semaphore};
use truetoken_turn::{Error, ErrorKind, SessionStore, retry_while};

use self::{
    api::{Chat, Messages, Responses},
    budget::Budget,
    observe::Metrics,
};
pub use self::{
    inspector::Inspector,
    keys::{Key, Keys},
    models::{EndedTurn, Naming, Observer, Served},
    observe::OutsideCounter,
    pass_through::PassRoute,
    recorded::{RecordedApi, mend_surrogates, read_recorded},
};

/// The most turns in progress at once.
pub const MAX_TURNS: usize = 4096;
/// What is remembered of all callers' turns together: their reasoning, and the ids that they were sampled as.
const REASONING_BYTES: usize = 64 << 20;
const SAMPLED_ID_BYTES: usize = 256 << 20;

/// The gateway's settings.
#[non_exhaustive]
pub struct Settings {
    /// The keys of which clients must present one. Without them, any client but a foreign web page is served.
    pub keys: Option<Keys>,
    /// The longest silence in a stream before a keep-alive is sent.
    pub keep_alive: Duration,
    /// How long a client may send or read nothing before its connection is closed.
    pub client_timeout: Duration,
    /// About how many bytes the requests in progress may take together.
    pub request_memory: usize,
    /// The routes that reach the upstream beside those for inference.
    pub pass_routes: Vec<PassRoute>,
    /// Counts that are kept elsewhere in the program, and shown in `/metrics`.
    pub counters: Vec<OutsideCounter>,
    /// What keeps recent turns for `/inspect`. Without it, the gateway keeps no text for people to read.
    pub inspector: Option<Inspector>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            keys: None,
            keep_alive: Duration::from_secs(5),
            client_timeout: Duration::from_secs(120),
            request_memory: (4_u64 << 30).try_into().unwrap_or(usize::MAX),
            pass_routes: Vec::new(),
            counters: Vec::new(),
            inspector: None,
        }
    }
}

/// What every request shares.
struct Gateway {
    settings: Settings,
    models: Vec<Served>,
    metrics: Metrics,
    inspector: Option<Arc<Inspector>>,
    sessions: Arc<SessionStore>,
    /// Turns a key and a user's name into a [`access::Caller`].
    caller_hasher: RandomState,
    turn_slots: Arc<Semaphore>,
    budget: Arc<Budget>,
}

/// Serves on `listener` until `shutdown`, and then until the requests in progress have ended.
///
/// An upstream may be absent at the start, and requests meanwhile get its error. Where there is only one model, and
/// the first upstream to answer does not fit its settings, that error ends the gateway.
pub async fn serve(
    listener: TcpListener,
    mut settings: Settings,
    models: Vec<Served>,
    shutdown: impl Future<Output = ()> + Send + 'static,
) -> io::Result<()> {
    let gateway = Arc::new(Gateway {
        budget: Budget::new(settings.request_memory),
        metrics: Metrics::new(&models, std::mem::take(&mut settings.counters)),
        inspector: settings.inspector.take().map(Arc::new),
        settings,
        models,
        sessions: SessionStore::with_capacity(REASONING_BYTES, SAMPLED_ID_BYTES),
        caller_hasher: RandomState::new(),
        turn_slots: Arc::new(Semaphore::new(MAX_TURNS)),
    });
    let router = router(&gateway);
    tokio::select! {
        () = connections::serve(listener, router, gateway.settings.client_timeout, shutdown) => Ok(()),
        Err(misfit) = wait_for_upstreams(&gateway.models) => Err(io::Error::other(misfit)),
    }
}

/// Tries until each upstream answers, so that the log shows how that went before any request comes.
async fn wait_for_upstreams(models: &[Served]) -> Result<(), Error> {
    let mut waits = Vec::new();
    for model in models {
        waits.push(retry_while(|| model.driver.pool().connection(), may_pass));
    }
    match join_all(waits).await.as_slice() {
        [Err(misfit)] if misfit.kind == ErrorKind::Misconfigured => Err(misfit.clone()),
        _ => Ok(()),
    }
}

/// Trying a wrong key again and again could get the address banned.
fn may_pass(error: &Error) -> bool {
    !matches!(error.kind, ErrorKind::Misconfigured | ErrorKind::Unauthorized)
}

fn router(gateway: &Arc<Gateway>) -> Router {
    Router::new()
        .route("/v1/chat/completions", post(handler::answer::<Chat>))
        .route("/v1/chat/completions/", post(handler::answer::<Chat>))
        .route("/v1/messages", post(handler::answer::<Messages>))
        .route("/v1/messages/count_tokens", post(handler::count_tokens::<Messages>))
        .route("/v1/responses", post(handler::answer::<Responses>))
        .route("/v1/responses/input_tokens", post(handler::count_tokens::<Responses>))
        .route("/v1/models", get(status::list_models))
        .route("/v1/models/", get(status::list_models))
        .route("/v1/models/{*name}", get(status::model))
        .route("/v1/{*rest}", any(pass_through::handle))
        .method_not_allowed_fallback(failure::wrong_method)
        .layer(middleware::from_fn_with_state(Arc::clone(gateway), access::admit))
        // The routes from here on need no client's key.
        .merge(inspector::router(gateway))
        .route("/health", get(status::health))
        .route("/metrics", get(status::metrics))
        .fallback(failure::unknown_route)
        .layer(middleware::from_fn(request_id::assign))
        .with_state(Arc::clone(gateway))
}
