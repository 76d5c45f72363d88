//! A server's address and key, and the requests that go there.

use std::{
    fmt,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use async_stream::try_stream;
use bytes::Bytes;
use futures_util::stream::BoxStream;
use reqwest::{Client, Method, RequestBuilder, Url, header::CONTENT_TYPE, redirect};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{Replies, failure, replies};
use crate::Error;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// vLLM and llama.cpp close an idle connection after five seconds.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
/// A request whose connection ends this soon, with no answer, has met one that the server was already closing.
/// llama.cpp 9222 closes each after a stream, though its `Keep-Alive` header says otherwise.
const CLOSING_RACE: Duration = Duration::from_secs(1);
/// The next connection in the pool may be closing too.
const MOST_RESENDS: usize = 2;
/// For requests that only describe the server. SGLang's health check generates a token.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(30);
/// A reply that is not streamed is silent until the model has finished, so it gets this many stall timeouts.
const WHOLE_REPLY_PATIENCE: u32 = 10;

/// What SMG, vllm-router and Dynamo keep a session on one worker by. A router may show no sign of itself.
const SESSION_HEADERS: [&str; 3] = ["x-smg-routing-key", "x-session-id", "x-dynamo-session-id"];

/// Where a server is. Clones share their connections.
#[derive(Clone)]
pub struct Endpoint {
    http: Client,
    /// The address of the OpenAI-compatible routes, which usually ends in `/v1`.
    api: Arc<str>,
    pub(super) key: Option<Arc<str>>,
    /// Where the key was read from, for the message when it is refused.
    pub(super) key_variable: Arc<str>,
    stall_timeout: Duration,
    request_id: Option<Arc<str>>,
    session_key: Option<u64>,
}

impl Endpoint {
    /// The default for [`Endpoint::with_stall_timeout`].
    pub const STALL_TIMEOUT: Duration = Duration::from_secs(300);

    /// The default for [`Endpoint::with_key_variable`].
    pub const KEY_VARIABLE: &str = "TRUETOKEN_UPSTREAM_KEY";

    /// The server at `url`, with or without `/v1`. Nothing is sent yet.
    pub fn new(url: &str, key: Option<&str>) -> Result<Self, Error> {
        let url = parse_url(url)?;
        let key = key.map(str::trim).filter(|key| !key.is_empty());
        if key.is_some_and(|key| !key.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic())) {
            return Err(Error::misconfigured(
                "the upstream's key has a character that a header cannot carry; copy it again",
            ));
        }
        Ok(Self {
            http: client_for(&url)?,
            api: api_base(&url).into(),
            key: key.map(Arc::from),
            key_variable: Self::KEY_VARIABLE.into(),
            stall_timeout: Self::STALL_TIMEOUT,
            request_id: None,
            session_key: None,
        })
    }

    /// Sets how long a stream may be silent. A reply that is not streamed may take ten times as long.
    pub fn with_stall_timeout(self, stall_timeout: Duration) -> Self {
        Self { stall_timeout, ..self }
    }

    /// Names the environment variable that an error blames when the server refuses the key.
    pub fn with_key_variable(self, name: &str) -> Self {
        Self { key_variable: name.into(), ..self }
    }

    /// A clone that sends `X-Request-Id`: this id, and a suffix that differs each time. vLLM keys its work by that
    /// header, so neither a retry nor a client that repeats its id may send the same one twice.
    pub fn on_behalf_of(&self, request_id: Option<Arc<str>>) -> Self {
        Self { request_id, ..self.clone() }
    }

    /// Tells any router on the way which session its requests belong to.
    pub(crate) fn in_session(self, session_key: Option<u64>) -> Self {
        Self { session_key, ..self }
    }

    /// The URL of a route. One under `/v1` is found under the version that the server's URL has.
    pub fn url(&self, route: &str) -> String {
        match route.strip_prefix("/v1/") {
            Some(rest) => format!("{}/{rest}", self.api),
            None => format!("{self}{route}"),
        }
    }

    /// A request to a route, with the key. Send it with [`Endpoint::send`].
    pub fn request(&self, method: Method, route: &str) -> RequestBuilder {
        let mut request = self.http.request(method, self.url(route));
        if let Some(id) = &self.request_id {
            request = request.header("x-request-id", format!("{id}-{:08x}", rand::random::<u32>()));
        }
        if let Some(key) = self.session_key {
            for name in SESSION_HEADERS {
                request = request.header(name, format!("{key:016x}"));
            }
        }
        match &self.key {
            Some(key) => request.bearer_auth(key),
            None => request,
        }
    }

    /// Sends a request, and waits for the head of the answer, whatever its status.
    pub async fn send(&self, request: RequestBuilder) -> Result<reqwest::Response, Error> {
        self.send_within(request, self.patience(false)).await
    }

    /// The body of an answer to [`Endpoint::send`], which fails if it stalls.
    pub fn body(&self, mut response: reqwest::Response) -> BoxStream<'static, Result<Bytes, Error>> {
        let endpoint = self.clone();
        let patience = self.patience(false);
        Box::pin(try_stream! {
            loop {
                let chunk = tokio::time::timeout(patience, response.chunk()).await;
                let chunk = chunk.map_err(|_| failure::stalled(patience))?;
                let Some(chunk) = chunk.map_err(|error| failure::from_transport(&error, &endpoint))? else { break };
                yield chunk;
            }
        })
    }

    /// The JSON at a route that describes the server. An empty answer is null.
    pub async fn get(&self, route: &str) -> Result<Value, Error> {
        self.look_up(self.request(Method::GET, route)).await
    }

    /// The text at a route that describes the server.
    pub(crate) async fn get_text(&self, route: &str) -> Result<String, Error> {
        self.open_lookup(self.request(Method::GET, route)).await?.whole().await
    }

    /// The JSON answer to a request that does not make the model generate.
    pub async fn look_up(&self, request: RequestBuilder) -> Result<Value, Error> {
        let mut replies = self.open_lookup(request).await?;
        Ok(replies.next().await?.unwrap_or_default())
    }

    /// Like [`Endpoint::look_up`], for a caller that needs the answer's head too.
    pub(crate) async fn open_lookup(&self, request: RequestBuilder) -> Result<Replies, Error> {
        let mut replies = self.open(request, false, LOOKUP_TIMEOUT.min(self.patience(false))).await?;
        replies.accept().await?;
        Ok(replies)
    }

    /// Whether its requests carry a key.
    pub fn has_key(&self) -> bool {
        self.key.is_some()
    }

    /// `text` with `[key]` in place of the key.
    pub fn without_key(&self, text: &str) -> String {
        replies::without_key(text, self.key.as_deref())
    }

    /// Asks the model to generate. `body` is made on a thread of its own, where a long prompt holds up no stream.
    pub(crate) async fn post<B: Serialize>(
        &self,
        route: &str,
        stream: bool,
        body: impl FnOnce() -> B + Send + 'static,
    ) -> Result<Replies, Error> {
        let written = tokio::task::spawn_blocking(move || serde_json::to_vec(&body()).ok()).await;
        let Ok(Some(json)) = written else {
            return Err(Error::misconfigured("writing the request failed; see the log"));
        };
        let mut replies = self.post_unchecked(route, &[], stream, json).await?;
        replies.accept().await?;
        Ok(replies)
    }

    /// Like [`Endpoint::post`], with no limit on the reply: as JSON, one prompt's hidden states can take gigabytes.
    pub(crate) async fn post_for_states<T: DeserializeOwned>(
        &self,
        route: &str,
        body: &Value,
    ) -> Result<T, Error> {
        let response = self.send(self.request(Method::POST, route).json(body)).await?;
        let status = response.status();
        if !status.is_success() {
            return Err(Replies::new(response, false, self.patience(false), self).read_failure().await);
        }
        let json = response.bytes().await.map_err(|error| failure::from_transport(&error, self))?;
        serde_json::from_slice(&json).map_err(|error| Error {
            status: Some(status.as_u16()),
            ..Error::broken(format!("the upstream's reply is unexpected: {error}"))
        })
    }

    /// Like [`Endpoint::post`], whatever the answer's status.
    pub(crate) async fn post_unchecked(
        &self,
        route: &str,
        headers: &[(&str, &str)],
        stream: bool,
        json: Vec<u8>,
    ) -> Result<Replies, Error> {
        let mut request = self.request(Method::POST, route).header(CONTENT_TYPE, "application/json");
        for &(name, value) in headers {
            request = request.header(name, value);
        }
        self.open(request.body(json), stream, self.patience(stream)).await
    }

    async fn open(
        &self,
        request: RequestBuilder,
        stream: bool,
        patience: Duration,
    ) -> Result<Replies, Error> {
        let response = self.send_within(request, patience).await?;
        Ok(Replies::new(response, stream, patience, self))
    }

    async fn send_within(
        &self,
        request: RequestBuilder,
        patience: Duration,
    ) -> Result<reqwest::Response, Error> {
        let sent = tokio::time::timeout(patience, send_past_closing_connections(request)).await;
        sent.map_err(|_| failure::stalled(patience))?.map_err(|error| failure::from_transport(&error, self))
    }

    fn patience(&self, stream: bool) -> Duration {
        self.stall_timeout.saturating_mul(if stream { 1 } else { WHOLE_REPLY_PATIENCE })
    }

    /// The host in its URL.
    pub fn host(&self) -> Option<String> {
        Url::parse(&self.api).ok()?.host_str().map(Into::into)
    }
}

/// The server's address without `/v1`. It never holds a key.
impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.api.strip_suffix("/v1").unwrap_or(&self.api))
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

async fn send_past_closing_connections(request: RequestBuilder) -> reqwest::Result<reqwest::Response> {
    let began = Instant::now();
    for _ in 0..MOST_RESENDS {
        let Some(copy) = request.try_clone() else { break };
        match copy.send().await {
            Err(error) if !error.is_connect() && began.elapsed() < CLOSING_RACE => {}
            outcome => return outcome,
        }
    }
    request.send().await
}

fn parse_url(text: &str) -> Result<Url, Error> {
    let text = text.trim();
    let parsed = if text.contains("://") { Url::parse(text) } else { Url::parse(&format!("http://{text}")) };
    let Some(url) = parsed.ok().filter(|url| matches!(url.scheme(), "http" | "https")) else {
        return Err(Error::misconfigured("the upstream must be a URL such as http://127.0.0.1:30000"));
    };
    let has_login = !url.username().is_empty() || url.password().is_some();
    if has_login || url.query().is_some() || url.fragment().is_some() {
        return Err(Error::misconfigured(
            "the upstream's URL may have only a host and a path; give a key in TRUETOKEN_UPSTREAM_KEY",
        ));
    }
    Ok(url)
}

fn client_for(url: &Url) -> Result<Client, Error> {
    let mut client = Client::builder()
        .user_agent(concat!("truetoken/", env!("CARGO_PKG_VERSION")))
        .connect_timeout(CONNECT_TIMEOUT)
        .pool_idle_timeout(IDLE_TIMEOUT)
        .redirect(redirect::Policy::none());
    if is_loopback(url) {
        client = client.no_proxy();
    }
    if url.scheme() == "http" {
        // Plain HTTP must work in a container that has no root certificates.
        client = client.tls_certs_only([]);
    }
    client
        .build()
        .map_err(|error| Error::misconfigured(format!("cannot set up TLS: {}", failure::root_cause(&error))))
}

/// People paste the server's root, its API's base, or the whole chat route. Some hosts' version is not `v1`.
fn api_base(url: &Url) -> String {
    let base = url.as_str().trim_end_matches('/');
    let base = base.strip_suffix("/chat/completions").unwrap_or(base);
    if url.path().split('/').any(is_version) { base.into() } else { format!("{base}/v1") }
}

fn is_version(segment: &str) -> bool {
    matches!(segment.as_bytes(), [b'v', b'0'..=b'9', ..])
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}
