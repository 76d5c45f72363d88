//! A gateway on a task of the test's own.

use std::{future::pending, sync::Arc};

use reqwest::{Client, header::HeaderMap};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use truetoken_codec::Codec;
use truetoken_gateway::{Served, Settings};
use truetoken_testkit::{Reply, Request, Upstream};
use truetoken_turn::{Connector, Driver, Endpoint, ModeChoice, ModelFiles, Policy, Replica};

pub(crate) const GREETING: &str = "Easy.</think>Hi.";

pub(crate) struct Rig {
    pub(crate) url: String,
    pub(crate) upstream: Upstream,
    pub(crate) client: Client,
}

/// A whole reply, and what the upstream was asked on the way.
pub(crate) struct Answer {
    pub(crate) status: u16,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Value,
    pub(crate) sent: Vec<Request>,
}

/// In any mode but chat, the model's files are named.
pub(crate) fn connector(upstream: &Upstream, mode: ModeChoice) -> Connector {
    let mut connector = Connector::default();
    connector.mode = mode;
    if mode != ModeChoice::Chat {
        let codec = Arc::new(Codec::open(upstream.model(), None).unwrap());
        connector.files = Some(ModelFiles { source: upstream.model().display().to_string(), codec });
    }
    connector
}

impl Rig {
    pub(crate) async fn new(upstream: Upstream, mode: ModeChoice) -> Self {
        Self::with(connector(&upstream, mode), upstream, Policy::default()).await
    }

    pub(crate) async fn with(connector: Connector, upstream: Upstream, policy: Policy) -> Self {
        let endpoint = Endpoint::new(&upstream.url(), None).unwrap();
        let replica = Replica::new(move || {
            let connector = connector.clone();
            let endpoint = endpoint.clone();
            async move { connector.connect(endpoint).await.map(Arc::new) }
        });
        let driver = Driver::new(replica.into(), policy);
        driver.pool().connection().await.unwrap();

        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(truetoken_gateway::serve(
            listener,
            Settings::default(),
            vec![Served::new(driver)],
            pending(),
        ));
        Self { url, upstream, client: Client::builder().no_proxy().build().unwrap() }
    }

    /// Asks the chat API, with the model answering "Hi."
    pub(crate) async fn ask(&self, body: &Value) -> Answer {
        self.post("/v1/chat/completions", body, [Reply::writes(GREETING)]).await
    }

    pub(crate) async fn chat(&self, body: &Value, replies: impl IntoIterator<Item = Reply>) -> Answer {
        self.post("/v1/chat/completions", body, replies).await
    }

    pub(crate) async fn post(
        &self,
        route: &str,
        body: &Value,
        replies: impl IntoIterator<Item = Reply>,
    ) -> Answer {
        self.upstream.replies(replies);
        let response = self.client.post(format!("{}{route}", self.url)).json(body).send().await.unwrap();
        let status = response.status().as_u16();
        let headers = response.headers().clone();
        let body: Value = response.json().await.unwrap();
        println!("<- {status} {body}");
        Answer { status, headers, body, sent: self.upstream.requests() }
    }

    /// The sum of the series whose lines begin so.
    pub(crate) async fn metric(&self, start: &str) -> f64 {
        let page =
            self.client.get(format!("{}/metrics", self.url)).send().await.unwrap().text().await.unwrap();
        let series = page.lines().filter(|line| line.starts_with(start));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }
}

impl Answer {
    pub(crate) fn message(&self) -> &Value {
        &self.body["choices"][0]["message"]
    }

    pub(crate) fn fallback(&self) -> Option<&str> {
        self.headers.get("x-truetoken-fallback").map(|reason| reason.to_str().unwrap())
    }
}

/// A chat request with one question, and these fields.
pub(crate) fn question(fields: Value) -> Value {
    let mut body = json!({"messages": [{"role": "user", "content": "What files are here?"}]});
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body
}

pub(crate) fn glob() -> Value {
    let parameters = json!({"type": "object", "properties": {"pattern": {"type": "string"}}});
    json!({"type": "function", "function": {"name": "glob", "parameters": parameters}})
}
