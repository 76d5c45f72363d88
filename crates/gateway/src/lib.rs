//! truetoken's HTTP server.
//!
//! This crate owns the client APIs, one module each, and what stands around them: keys, limits, health and
//! metrics. It must not know how a turn is generated or repaired, or where a [`Driver`] comes from.

mod access;
mod api;
mod body;
mod budget;
mod connections;
mod failure;
mod link;
mod memory;
mod metrics;
mod pass_through;
mod request_id;
mod status;
mod stream;
mod turn;

use std::{hash::RandomState, io, sync::Arc, time::Duration};

use axum::{
    Router, middleware,
    routing::{any, get, post},
};
use tokio::{net::TcpListener, sync::Semaphore};
use truetoken_turn::{Driver, Error, Record};

use self::{budget::Budget, link::Link, memory::ReasoningMemory, metrics::Metrics};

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
    /// Turns a caller's key and name into the number that its reasoning is kept under.
    callers: RandomState,
    turns: Arc<Semaphore>,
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
        callers: RandomState::new(),
        turns: Arc::new(Semaphore::new(MAX_TURNS)),
    });
    let router = Router::new()
        .route("/v1/chat/completions", post(api::chat::complete))
        .route("/v1/chat/completions/", post(api::chat::complete))
        .route("/v1/messages", post(api::blocks::answer::<api::Messages>))
        .route("/v1/messages/count_tokens", post(api::blocks::count::<api::Messages>))
        .route("/v1/responses", post(api::blocks::answer::<api::Responses>))
        .route("/v1/responses/input_tokens", post(api::blocks::count::<api::Responses>))
        .route("/v1/responses/{*stored}", any(api::responses::not_stored))
        .route("/v1/models", get(status::models))
        .route("/v1/models/{*name}", get(status::models))
        .route("/v1/{*rest}", any(pass_through::forward))
        .method_not_allowed_fallback(failure::wrong_method)
        .layer(middleware::from_fn_with_state(Arc::clone(&gateway), access::admit))
        .route("/health", get(status::health))
        .route("/metrics", get(status::metrics))
        .fallback(failure::unknown_route)
        .layer(middleware::from_fn(request_id::assign))
        .with_state(Arc::clone(&gateway));

    tokio::select! {
        () = connections::serve(listener, router, gateway.settings.client_timeout, shutdown) => Ok(()),
        Err(misfit) = gateway.link.wait_for_upstream() => Err(io::Error::other(misfit)),
    }
}
