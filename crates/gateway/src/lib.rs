//! truetoken's HTTP server.
//!
//! This crate owns the client APIs, one module each, and what stands around them: keys, limits, health and
//! metrics. It must not know how a turn is generated or repaired, or where a [`Driver`] comes from.
//!
//! Start reading at `handler.rs`, which holds the life of a request.

mod access;
mod api;
mod body;
mod budget;
mod connections;
mod failure;
mod handler;
mod ids;
mod link;
mod memory;
mod observe;
mod pass_through;
mod request_id;
mod status;
mod stream;

use std::{hash::RandomState, io, sync::Arc, time::Duration};

use axum::{
    Router, middleware,
    routing::{any, get, post},
};
use tokio::{net::TcpListener, sync::Semaphore};
use truetoken_turn::{Driver, Error, Record};

pub use self::pass_through::PassRoute;
use self::{
    api::{Chat, Messages, Responses},
    budget::Budget,
    link::Link,
    memory::ReasoningMemory,
    observe::Metrics,
};

/// The most turns in progress at once.
pub const MAX_TURNS: usize = 4096;
/// The reasoning kept for clients that drop it.
const MEMORY_BYTES: usize = 64 << 20;

/// Sees each turn that is delivered. It is called on the turn's own task, so it must not block.
pub type Observer = Box<dyn Fn(&Record) + Send + Sync>;

/// The gateway's settings.
#[non_exhaustive]
pub struct Settings {
    /// The key that clients must present. Without one, any client but a foreign web page is served.
    pub api_key: Option<String>,
    /// The longest silence in a stream before a keep-alive is sent.
    pub keep_alive: Duration,
    /// How long a client may send or read nothing before its connection is closed.
    pub client_timeout: Duration,
    /// About how many bytes the requests in progress may take together.
    pub request_memory: usize,
    /// The routes that reach the upstream beside those for inference.
    pub pass_routes: Vec<PassRoute>,
    /// Told of every delivered turn.
    pub observer: Option<Observer>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            api_key: None,
            keep_alive: Duration::from_secs(5),
            client_timeout: Duration::from_secs(120),
            request_memory: (4_u64 << 30).try_into().unwrap_or(usize::MAX),
            pass_routes: Vec::new(),
            observer: None,
        }
    }
}

/// What every request shares.
struct Gateway {
    settings: Settings,
    link: Link,
    metrics: Metrics,
    memory: ReasoningMemory,
    /// Turns a key and a user's name into a [`access::Caller`].
    caller_hasher: RandomState,
    turn_slots: Arc<Semaphore>,
    budget: Arc<Budget>,
}

/// Serves on `listener` until `shutdown`, and then until the requests in progress have ended.
///
/// `connect` is called until it gives a driver, and again whenever the upstream has been away, since it may come
/// back as another. Requests meanwhile get its error. If the first upstream to answer does not fit the settings,
/// that error ends the gateway.
pub async fn serve<F>(
    listener: TcpListener,
    settings: Settings,
    connect: impl Fn() -> F + Send + Sync + 'static,
    shutdown: impl Future<Output = ()> + Send + 'static,
) -> io::Result<()>
where
    F: Future<Output = Result<Driver, Error>> + Send + 'static,
{
    let metrics = Metrics::new();
    let gateway = Arc::new(Gateway {
        budget: Budget::new(settings.request_memory),
        settings,
        link: Link::new(move || Box::pin(connect()), metrics.upstream_up.clone()),
        metrics,
        memory: ReasoningMemory::with_capacity(MEMORY_BYTES),
        caller_hasher: RandomState::new(),
        turn_slots: Arc::new(Semaphore::new(MAX_TURNS)),
    });
    let router = router(&gateway);
    tokio::select! {
        () = connections::serve(listener, router, gateway.settings.client_timeout, shutdown) => Ok(()),
        Err(misfit) = gateway.link.wait_for_upstream() => Err(io::Error::other(misfit)),
    }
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
        // The routes from here on need no key.
        .route("/health", get(status::health))
        .route("/metrics", get(status::metrics))
        .fallback(failure::unknown_route)
        .layer(middleware::from_fn(request_id::assign))
        .with_state(Arc::clone(gateway))
}
