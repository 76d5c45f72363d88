//! A gateway in front of a scripted server, and a blocking client for it.

use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use reqwest::{Client, RequestBuilder};
use serde_json::{Value, json};
use tokio::runtime::Runtime;
use truetoken_testkit::{Gateway, Server, Upstream};

use super::answer::Answer;
use super::script::{Script, with};

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());
static CLIENT: LazyLock<Client> = LazyLock::new(|| {
    // No pool, since a port may pass from one test's gateway to the next.
    Client::builder().no_proxy().pool_max_idle_per_host(0).timeout(Duration::from_secs(90)).build().unwrap()
});

pub(super) const CHAT_ROUTE: &str = "/v1/chat/completions";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Mode {
    Tokens,
    Chat,
}

pub(super) struct Rig {
    pub(super) gateway: Gateway,
    pub(super) upstream: Upstream,
}

impl Rig {
    /// A gateway with `flags` and the variables in `env`, and no other advice.
    pub(super) fn start(upstream: Upstream, flags: &[&str], env: &[(&str, &str)]) -> Self {
        println!("== {flags:?}");
        let mut command = serve();
        command.args(["--upstream", &upstream.url()]).args(flags).envs(env.iter().copied());
        Self { gateway: Gateway::start(&mut command), upstream }
    }

    pub(super) fn in_mode(mode: Mode, upstream: Upstream, flags: &[&str]) -> Self {
        let model = upstream.model().display().to_string();
        let mode: &[&str] =
            if mode == Mode::Chat { &["--mode", "chat"] } else { &["--mode", "tokens", "--model", &model] };
        Self::start(upstream, &[mode, flags].concat(), &[])
    }

    pub(super) fn new(mode: Mode, server: Server, flags: &[&str]) -> Self {
        println!("== {server:?}");
        Self::in_mode(mode, Upstream::of(server).start(), flags)
    }

    /// One rig for each mode.
    pub(super) fn each_mode(flags: &[&str]) -> impl Iterator<Item = Self> {
        [Mode::Tokens, Mode::Chat].into_iter().map(|mode| Self::new(mode, Server::Sglang, flags))
    }

    /// One rig for each server that has this mode.
    pub(super) fn each_server(mode: Mode) -> impl Iterator<Item = Self> {
        let servers = if mode == Mode::Chat { &Server::WITH_CHAT[..] } else { &Server::WITH_TOKENS[..] };
        servers.iter().map(move |&server| Self::new(mode, server, &[]))
    }

    /// One rig for each server in each of its modes.
    pub(super) fn all() -> impl Iterator<Item = Self> {
        Self::each_server(Mode::Tokens).chain(Self::each_server(Mode::Chat))
    }

    /// Asks for a whole reply, with the upstream following `script`.
    pub(super) fn ask(&self, body: &Value, script: impl Script) -> Answer {
        self.send(self.post(CHAT_ROUTE, body), body["stream"] == true, script)
    }

    /// Asks for a stream.
    pub(super) fn stream(&self, body: &Value, script: impl Script) -> Answer {
        self.ask(&with(body, json!({"stream": true, "stream_options": {"include_usage": true}})), script)
    }

    /// Asks for a whole reply, and then for a stream, starting the script afresh each time.
    pub(super) fn both_ways(&self, body: &Value, script: impl Script) -> impl Iterator<Item = Answer> {
        let ask = move |streams| {
            if streams { self.stream(body, script.clone()) } else { self.ask(body, script.clone()) }
        };
        [false, true].into_iter().map(ask)
    }

    pub(super) fn send(&self, request: RequestBuilder, is_streamed: bool, script: impl Script) -> Answer {
        self.upstream.script(script);
        let answer = fetch(request);
        Answer { is_streamed, sent: self.upstream.requests(), ..answer }.read()
    }

    pub(super) fn get(&self, route: &str) -> RequestBuilder {
        CLIENT.get(format!("{}{route}", self.gateway.url()))
    }

    pub(super) fn post(&self, route: &str, body: &Value) -> RequestBuilder {
        println!("-> {:.600}", body.to_string());
        CLIENT.post(format!("{}{route}", self.gateway.url())).json(body)
    }

    pub(super) fn health(&self) -> u16 {
        fetch(self.get("/health")).status
    }

    /// The sum of the series called `name` that have all these labels.
    pub(super) fn metric(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        let page = fetch(self.get("/metrics")).body;
        let series = page.lines().filter(|line| line.split(['{', ' ']).next() == Some(name));
        let series = series
            .filter(|line| labels.iter().all(|(key, value)| line.contains(&format!("{key}=\"{value}\""))));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }

    pub(super) fn repairs(&self, kind: &str) -> f64 {
        self.metric("truetoken_repairs_total", &[("kind", kind)])
    }
}

/// `truetoken serve`, with none of the developer's own keys, and no way to the model hub.
pub(super) fn serve() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_truetoken"));
    command.arg("serve").env_remove("TRUETOKEN_API_KEY").env_remove("TRUETOKEN_UPSTREAM_KEY");
    command.env("HF_HUB_OFFLINE", "1").env("NO_PROXY", "127.0.0.1");
    command
}

pub(super) fn block_on<T>(future: impl Future<Output = T>) -> T {
    RUNTIME.block_on(future)
}

/// Status, headers and body, unread.
pub(super) fn fetch(request: RequestBuilder) -> Answer {
    block_on(async {
        let response = request.send().await.unwrap();
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        Answer { status, headers, body: response.text().await.unwrap(), ..Answer::default() }
    })
}
