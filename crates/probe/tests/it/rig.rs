//! Starts a scripted server with an obedient model, and probes it.

use std::sync::Arc;

use serde_json::Value;
use truetoken_codec::Codec;
use truetoken_probe::{Costly, Error, Options, Probe, Report, Target};
use truetoken_testkit::{Reply, Request, Server, Setup, Turn, Upstream};
use truetoken_turn::Endpoint;

/// A server whose `fault` may replace the right turn's reply.
pub(crate) fn faulty(
    server: Server,
    fault: impl FnMut(&Request, Turn) -> Option<Reply> + Send + 'static,
) -> Upstream {
    started(Upstream::of(server), fault)
}

pub(crate) fn healthy(server: Server) -> Upstream {
    faulty(server, |_, _| None)
}

pub(crate) fn started(
    setup: Setup,
    fault: impl FnMut(&Request, Turn) -> Option<Reply> + Send + 'static,
) -> Upstream {
    let upstream = setup.start();
    plant(&upstream, fault);
    upstream
}

/// Turns that are meant to be cut are spared, since a reply of fixed fields would ignore the limit.
pub(crate) fn plant(
    upstream: &Upstream,
    mut fault: impl FnMut(&Request, Turn) -> Option<Reply> + Send + 'static,
) {
    upstream.script(move |request| {
        let turn = Turn::for_request(request);
        let planted = if is_cut(request) { None } else { fault(request, turn.clone()) };
        planted.unwrap_or_else(|| turn.written())
    });
}

/// A server with all three APIs and a prefix cache, whose context keeps the long prompts small.
pub(crate) fn capable(server: Server) -> Upstream {
    let upstream = Upstream::of(server).with_other_apis().context(5000).start();
    plant_with_cache(&upstream, |_, _| None);
    upstream
}

/// Like [`plant`], on a server that has cached the first message of every later turn.
pub(crate) fn plant_with_cache(
    upstream: &Upstream,
    mut fault: impl FnMut(&Request, Turn) -> Option<Reply> + Send + 'static,
) {
    upstream.script(move |request| {
        let turn = Turn::for_request(request);
        let planted =
            if is_cut(request) && !is_second_turn(request) { None } else { fault(request, turn.clone()) };
        let cached =
            if is_second_turn(request) { text(&request.messages()[0]["content"]).len() / 4 } else { 0 };
        planted.unwrap_or_else(|| turn.written().cached(cached))
    });
}

/// Whether it is the second turn of `prefix-cache`.
pub(crate) fn is_second_turn(request: &Request) -> bool {
    request.messages().last().is_some_and(|question| question["content"] == r#"Say "goodbye""#)
}

pub(crate) fn is_cut(request: &Request) -> bool {
    request.limit().is_some_and(|limit| limit < 64)
}

/// What a sound model and server do now and then: no call, a wrong fact or colour, a miss in the cache.
pub(crate) fn stray(request: &Request, turn: Turn) -> Option<Reply> {
    if is_second_turn(request) {
        return Some(turn.written().cached(0));
    }
    let is_quiz = turn.content.starts_with("The codes") || turn.content.contains(" over ");
    let strays = is_quiz || request.body["tool_choice"] == "auto";
    strays.then(|| saying("Which one?", turn))
}

pub(crate) fn saying(answer: &str, turn: Turn) -> Reply {
    Turn { content: answer.into(), calls: Vec::new(), ..turn }.written()
}

/// The turn, with its calls gone.
pub(crate) fn dropped(turn: Turn) -> Option<Reply> {
    (!turn.calls.is_empty()).then(|| Turn { calls: Vec::new(), ..turn }.written())
}

/// The turn, with its calls left as markup in the content.
pub(crate) fn leaked(turn: Turn) -> Option<Reply> {
    let content = Turn { reasoning: None, ..turn.clone() }.text();
    (!turn.calls.is_empty()).then(|| Turn { content, calls: Vec::new(), ..turn }.delivered())
}

pub(crate) async fn targets(upstreams: &[&Upstream], names: &[&str]) -> Result<Vec<Target>, Error> {
    let mut servers = Vec::new();
    for upstream in upstreams {
        servers.push(truetoken_turn::Server::detect(Endpoint::new(&upstream.url(), None)?, None).await?);
    }
    Target::pair(servers, &names.iter().map(ToString::to_string).collect::<Vec<_>>())
}

pub(crate) async fn run(targets: Vec<Target>, options: Options) -> Report {
    Probe::new(targets, options).run(&|_, _| {}).await.unwrap()
}

pub(crate) async fn report(upstream: &Upstream, options: Options) -> Report {
    run(targets(&[upstream], &[]).await.unwrap(), options).await
}

pub(crate) async fn probe(upstream: &Upstream) -> Value {
    json(&report(upstream, cheap()).await)
}

/// Every check but those with long prompts.
pub(crate) fn cheap() -> Options {
    let mut options = Options::default();
    options.costly = Costly::Nowhere;
    options
}

/// One request at a time, so that a seed decides the whole run.
pub(crate) async fn seeded_run(upstream: &Upstream, mut options: Options) -> Value {
    options.concurrency = 1.try_into().unwrap();
    json(&report(upstream, options).await)
}

/// As with `--model`.
pub(crate) async fn probe_with_files(upstream: &Upstream, checks: &[&str]) -> Value {
    let mut targets = targets(&[upstream], &[]).await.unwrap();
    targets[0].files = Some(("kimi".into(), Arc::new(Codec::open(upstream.model(), None).unwrap())));
    targets[0].compares_prompts = true;
    let mut options = only(checks);
    options.costly = Costly::Nowhere;
    json(&run(targets, options).await)
}

pub(crate) fn only(checks: &[&str]) -> Options {
    let mut options = Options::default();
    options.checks = checks.iter().map(ToString::to_string).collect();
    options
}

pub(crate) fn json(report: &Report) -> Value {
    serde_json::from_str(&report.to_json()).unwrap()
}

pub(crate) fn kinds(report: &Value) -> Vec<&str> {
    let mut kinds: Vec<_> = list(&report["findings"]).iter().map(|finding| text(&finding["kind"])).collect();
    kinds.sort_unstable();
    kinds
}

/// The one finding, which must be of this kind.
#[track_caller]
pub(crate) fn sole<'a>(report: &'a Value, kind: &str) -> &'a Value {
    let evidence: Vec<_> =
        list(&report["findings"]).iter().map(|found| (&found["checks"], &found["evidence"])).collect();
    assert_eq!(kinds(report), [kind], "{evidence:#?}");
    assert_eq!(report["passed"], false);
    &report["findings"][0]
}

pub(crate) fn check<'a>(report: &'a Value, name: &str) -> &'a Value {
    list(&report["targets"][0]["checks"]).iter().find(|check| check["name"] == name).unwrap()
}

pub(crate) fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

#[track_caller]
pub(crate) fn assert_says(value: &Value, phrase: &str) {
    assert!(text(value).contains(phrase), "no {phrase:?} in {value}");
}
