//! A model server on loopback whose model writes what a test tells it to.
//!
//! ```
//! use truetoken_testkit::{Fault, Reply, Server, Upstream};
//!
//! let upstream = Upstream::of(Server::Sglang).start();
//! // In order, with the last one repeated:
//! upstream.replies([Reply::error(503, "Busy"), Reply::writes("Easy.</think>42")]);
//! // Or by what was asked:
//! upstream.script(|request| {
//!     if request.is_streamed() {
//!         return Reply::writes("Easy.").then(Fault::Cut);
//!     }
//!     Reply::writes("Easy.</think>42")
//! });
//! assert!(upstream.url().starts_with("http://127.0.0.1:"));
//! ```

mod chat;
mod delivery;
mod other_apis;
mod refusals;
mod reply;
mod request;
mod routes;
mod server;
mod tokens;
mod wire;

use std::net::SocketAddr;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use tempfile::TempDir;
use tokio::net::TcpSocket;
use tokio::runtime::{self, Runtime};
use truetoken_codec::Tokenizer;

pub use reply::{Damage, Fault, Field, Gate, Reply};
pub use request::Request;
pub use server::Server;

type Lookup = Box<dyn Fn(&Request) -> String + Send + Sync>;

/// How a scripted server is started. Made by [`Upstream::of`].
pub struct Setup {
    server: Server,
    names: Vec<String>,
    model: Box<dyn AsRef<Path> + Send + Sync>,
    tokenizer: Tokenizer,
    reported_path: Option<String>,
    context: usize,
    key: Option<String>,
    tokenizes: bool,
    records: bool,
    has_other_apis: bool,
    lookups: Vec<(&'static str, Lookup)>,
}

impl Setup {
    /// Serves the vocabulary in this folder, in place of [`toy_kimi`](crate::toy_kimi)'s.
    pub fn model(self, folder: impl AsRef<Path> + Send + Sync + 'static) -> Self {
        let tokenizer = Tokenizer::open(folder.as_ref()).expect("a model folder");
        Self { model: Box::new(folder), tokenizer, ..self }
    }

    /// Lists these models, in place of [`Upstream::MODEL`].
    pub fn names(self, names: &[&str]) -> Self {
        Self { names: names.iter().map(ToString::to_string).collect(), ..self }
    }

    /// Claims to have loaded its model from `path`, in place of the real folder.
    pub fn reporting_path(self, path: &str) -> Self {
        Self { reported_path: Some(path.into()), ..self }
    }

    /// Sets the context length, which only token mode enforces.
    pub fn context(self, context: usize) -> Self {
        Self { context, ..self }
    }

    /// Answers 401 to anyone without this key.
    pub fn key(self, key: &str) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    /// Has no `/tokenize`.
    pub fn without_tokenize(self) -> Self {
        Self { tokenizes: false, ..self }
    }

    /// Serves `/v1/messages` and `/v1/responses` too. The script gets their requests as chat bodies.
    pub fn with_other_apis(self) -> Self {
        Self { has_other_apis: true, ..self }
    }

    /// Keeps no [`Upstream::requests`], for a test that sends many or large ones.
    pub fn without_record(self) -> Self {
        Self { records: false, ..self }
    }

    /// Answers a route that does not generate, such as `/metrics`, with this body.
    pub fn answering(
        mut self,
        route: &'static str,
        body: impl Fn(&Request) -> String + Send + Sync + 'static,
    ) -> Self {
        self.lookups.push((route, Box::new(body)));
        self
    }

    /// Starts the server.
    pub fn start(self) -> Upstream {
        let upstream = self.absent();
        upstream.come_up();
        upstream
    }

    /// Takes a port, but refuses connections until [`Upstream::come_up`].
    pub fn absent(self) -> Upstream {
        let port = TcpSocket::new_v4().expect("a socket");
        port.bind(([127, 0, 0, 1], 0).into()).expect("a free port");
        // Only now, or the system could hand out a port that another test shares in the same way.
        port.set_reuseport(true).expect("a port to share");
        self.at(Arc::new(port))
    }

    /// Takes `other` down, and starts at its address.
    pub fn start_in_place_of(self, other: &Upstream) -> Upstream {
        other.go_down();
        let upstream = self.at(other.port.clone());
        upstream.come_up();
        upstream
    }

    fn at(self, port: Arc<TcpSocket>) -> Upstream {
        let run = Mutex::new(Run::new(|_| Reply::error(500, "The test gave no script.")));
        let shared =
            Arc::new(Shared { setup: self, run, is_loading: false.into(), hang_ups: Arc::default() });
        Upstream { port, runtime: Mutex::default(), shared }
    }

    fn reported_path(&self) -> String {
        self.reported_path.clone().unwrap_or_else(|| (*self.model).as_ref().display().to_string())
    }

    fn encode(&self, text: &str) -> Vec<u32> {
        self.tokenizer.encode(text).expect("text that the vocabulary can spell")
    }

    /// A marker as itself, and any other token as its bytes, which are their own ids in the toy vocabularies.
    fn spell_out(&self, id: u32) -> Vec<u32> {
        if self.tokenizer.is_marker(id) {
            return vec![id];
        }
        self.bytes(id).iter().map(|&byte| byte.into()).collect()
    }

    fn bytes(&self, id: u32) -> &[u8] {
        self.tokenizer.bytes(id).unwrap_or_default()
    }
}

/// A scripted server. It runs on a thread of its own, so tests may be async or not, and ends when dropped.
pub struct Upstream {
    /// Bound but never listening, which keeps the port ours while the server is down.
    port: Arc<TcpSocket>,
    runtime: Mutex<Option<Runtime>>,
    shared: Arc<Shared>,
}

struct Shared {
    setup: Setup,
    run: Mutex<Run>,
    is_loading: AtomicBool,
    hang_ups: Arc<AtomicUsize>,
}

impl Shared {
    fn run(&self) -> MutexGuard<'_, Run> {
        self.run.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A script, and the requests since it was given.
struct Run {
    script: Box<dyn FnMut(&Request) -> Reply + Send>,
    requests: Vec<Request>,
    answered: usize,
}

impl Run {
    fn new(script: impl FnMut(&Request) -> Reply + Send + 'static) -> Self {
        Self { script: Box::new(script), requests: Vec::new(), answered: 0 }
    }
}

impl Upstream {
    /// The name that the model is served under.
    pub const MODEL: &str = "moonshotai/Kimi-K2.5";

    /// Sets up a server of this kind, with the toy Kimi vocabulary.
    pub fn of(server: Server) -> Setup {
        let folder: TempDir = crate::toy_kimi();
        Setup {
            server,
            names: vec![Self::MODEL.into()],
            tokenizer: Tokenizer::open(folder.path()).expect("the toy model"),
            model: Box::new(folder),
            reported_path: None,
            context: 262_144,
            key: None,
            tokenizes: true,
            records: true,
            has_other_apis: false,
            lookups: Vec::new(),
        }
    }

    /// Which server it imitates.
    pub fn server(&self) -> Server {
        self.shared.setup.server
    }

    /// Its address, without `/v1`.
    pub fn url(&self) -> String {
        format!("http://{}", self.address())
    }

    /// The folder with its model's tokenizer and template.
    pub fn model(&self) -> &Path {
        (*self.shared.setup.model).as_ref()
    }

    /// The ids of `text` in its vocabulary, with markers as single tokens.
    pub fn encode(&self, text: &str) -> Vec<u32> {
        self.shared.setup.encode(text)
    }

    /// Answers by `script` from now on, and forgets earlier requests.
    ///
    /// The script gets each request to generate that the server accepts, and any to an unknown `/v1` route.
    pub fn script(&self, script: impl FnMut(&Request) -> Reply + Send + 'static) {
        *self.shared.run() = Run::new(script);
        self.shared.hang_ups.store(0, Ordering::SeqCst);
    }

    /// Like [`Upstream::script`], with these replies in order and the last one repeated.
    pub fn replies(&self, replies: impl IntoIterator<Item = Reply>) {
        let replies: Vec<_> = replies.into_iter().collect();
        self.script(move |request| replies[request.number.min(replies.len() - 1)].clone());
    }

    /// The requests meant for the current script, those that the server refused included.
    pub fn requests(&self) -> Vec<Request> {
        self.shared.run().requests.clone()
    }

    /// How many requests the current script has been given.
    pub fn answered(&self) -> usize {
        self.shared.run().answered
    }

    /// How many clients have left before the end of a reply.
    pub fn hang_ups(&self) -> usize {
        self.shared.hang_ups.load(Ordering::SeqCst)
    }

    /// While loading, it answers everything with 503.
    pub fn set_loading(&self, is_loading: bool) {
        self.shared.is_loading.store(is_loading, Ordering::SeqCst);
    }

    /// Starts to accept connections, if it was [absent](Setup::absent) or [down](Upstream::go_down).
    pub fn come_up(&self) {
        self.runtime.lock().expect("a sound lock").get_or_insert_with(|| self.listen());
    }

    fn listen(&self) -> Runtime {
        let runtime =
            runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().expect("a runtime");
        let _inside = runtime.enter();
        let socket = TcpSocket::new_v4().expect("a socket");
        socket.set_reuseport(true).expect("a port to share");
        socket.bind(self.address()).expect("our own port");
        let listener = wire::BreakableListener(socket.listen(1024).expect("a listener"));
        let router = Router::new().fallback(routes::handle).layer(DefaultBodyLimit::disable());
        let service = router
            .with_state(self.shared.clone())
            .into_make_service_with_connect_info::<wire::PlannedDamage>();
        runtime.spawn(axum::serve(listener, service).into_future());
        runtime
    }

    /// Drops every connection and refuses new ones, as a server that crashed.
    pub fn go_down(&self) {
        let runtime = self.runtime.lock().unwrap_or_else(PoisonError::into_inner).take();
        // Dropping a runtime blocks, which panics on the thread of an async test.
        _ = thread::spawn(|| drop(runtime)).join();
    }

    fn address(&self) -> SocketAddr {
        self.port.local_addr().expect("a bound socket")
    }
}

impl Drop for Upstream {
    fn drop(&mut self) {
        self.go_down();
    }
}
