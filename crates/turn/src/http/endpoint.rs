//! A server's address and key, and the requests that go there.

use std::{fmt, net::IpAddr, sync::Arc, time::Duration};

use async_stream::try_stream;
use bytes::Bytes;
use futures_util::stream::BoxStream;
use reqwest::{Client, Method, RequestBuilder, Url, header::CONTENT_TYPE, redirect};
use serde::Serialize;
use serde_json::Value;

use super::{Replies, failure, replies};
use crate::{Error, ErrorKind};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// vLLM and llama.cpp close an idle connection after five seconds.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
/// For requests that only describe the server. SGLang's health check generates a token.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(30);
/// A reply that is not streamed is silent until the model has finished, so it gets this many stall timeouts.
const WHOLE_REPLY_PATIENCE: u32 = 10;

/// Where a server is. Clones share their connections.
#[derive(Clone)]
pub struct Endpoint {
    http: Client,
    /// The address of the OpenAI-compatible routes, which usually ends in `/v1`.
    api: Arc<str>,
    key: Option<Arc<str>>,
    stall_timeout: Duration,
    request_id: Option<Arc<str>>,
}

impl Endpoint {
    /// The default for [`Endpoint::with_stall_timeout`].
    pub const STALL_TIMEOUT: Duration = Duration::from_secs(300);

    /// The server at `url`, with or without `/v1`. Nothing is sent yet.
    pub fn new(url: &str, key: Option<&str>) -> Result<Self, Error> {
        let wrong = |reason: &str| Error::new(ErrorKind::Misconfigured, reason);
        let url = if url.contains("://") { url.trim().into() } else { format!("http://{}", url.trim()) };
        let url = Url::parse(&url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or_else(|| wrong("the upstream must be a URL such as http://127.0.0.1:30000"))?;
        if !url.username().is_empty()
            || url.password().is_some()
            || url.query().is_some()
            || url.fragment().is_some()
        {
            return Err(wrong(
                "the upstream's URL may have only a host and a path; give a key in TRUETOKEN_UPSTREAM_KEY",
            ));
        }
        let key = key.map(str::trim).filter(|key| !key.is_empty());
        if key.is_some_and(|key| !key.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic())) {
            return Err(wrong(
                "the upstream's key has a character that a header cannot carry; copy it again",
            ));
        }

        let mut http = Client::builder()
            .user_agent(concat!("truetoken/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_idle_timeout(IDLE_TIMEOUT)
            .redirect(redirect::Policy::none());
        if is_loopback(&url) {
            http = http.no_proxy();
        }
        if url.scheme() == "http" {
            // Plain HTTP must work in a container that has no root certificates.
            http = http.tls_certs_only([]);
        }
        let http = http
            .build()
            .map_err(|error| wrong(&format!("cannot set up TLS: {}", failure::root_cause(&error))))?;
        Ok(Self {
            http,
            api: api_base(&url).into(),
            key: key.map(Arc::from),
            stall_timeout: Self::STALL_TIMEOUT,
            request_id: None,
        })
    }

    /// Sets how long a stream may be silent. A reply that is not streamed may take ten times as long.
    pub fn with_stall_timeout(self, stall_timeout: Duration) -> Self {
        Self { stall_timeout, ..self }
    }

    /// A clone that sends `X-Request-Id`: this id, and a suffix that differs each time. vLLM keys its work by that
    /// header, so neither a retry nor a client that repeats its id may send the same one twice.
    pub fn on_behalf_of(&self, request_id: Option<Arc<str>>) -> Self {
        Self { request_id, ..self.clone() }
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
        let (endpoint, patience) = (self.clone(), self.patience(false));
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
        let failed = || Error::new(ErrorKind::Misconfigured, "writing the request failed; see the log");
        let mut replies =
            self.post_unchecked(route, stream, written.ok().flatten().ok_or_else(failed)?).await?;
        replies.accept().await?;
        Ok(replies)
    }

    /// Like [`Endpoint::post`], whatever the answer's status.
    pub(crate) async fn post_unchecked(
        &self,
        route: &str,
        stream: bool,
        json: Vec<u8>,
    ) -> Result<Replies, Error> {
        let request = self.request(Method::POST, route).header(CONTENT_TYPE, "application/json");
        self.open(request.body(json), stream, self.patience(stream)).await
    }

    async fn open(
        &self,
        request: RequestBuilder,
        stream: bool,
        patience: Duration,
    ) -> Result<Replies, Error> {
        Ok(Replies::new(self.send_within(request, patience).await?, stream, patience, self.key.clone()))
    }

    async fn send_within(
        &self,
        request: RequestBuilder,
        patience: Duration,
    ) -> Result<reqwest::Response, Error> {
        let sent =
            tokio::time::timeout(patience, request.send()).await.map_err(|_| failure::stalled(patience))?;
        sent.map_err(|error| failure::from_transport(&error, self))
    }

    fn patience(&self, stream: bool) -> Duration {
        self.stall_timeout.saturating_mul(if stream { 1 } else { WHOLE_REPLY_PATIENCE })
    }

    pub(crate) fn host(&self) -> Option<String> {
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

/// People paste the server's root, its API's base, or the whole chat route. Some hosts' version is not `v1`.
fn api_base(url: &Url) -> String {
    let base = url.as_str().trim_end_matches('/');
    let base = base.strip_suffix("/chat/completions").unwrap_or(base);
    let is_version = |segment: &str| matches!(segment.as_bytes(), [b'v', b'0'..=b'9', ..]);
    if url.path().split('/').any(is_version) { base.into() } else { format!("{base}/v1") }
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}
