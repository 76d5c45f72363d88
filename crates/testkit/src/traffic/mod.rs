//! Seeded traffic through a gateway, in which the network, the server, the model and the client all fail at times.

mod client;
mod plan;

use std::collections::{BTreeMap, HashSet};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::{Stream, StreamExt};
use reqwest::Client;
use tokio::time::{sleep, timeout};

pub use self::client::{Api, Heard};
pub use self::plan::Plan;
use crate::{Damage, Upstream};

/// A turn that takes longer has hung.
const PATIENCE: Duration = Duration::from_secs(60);
const DOWNTIME: Duration = Duration::from_millis(20);

/// How many turns there were of each kind.
pub type Tally = BTreeMap<&'static str, usize>;

/// Runs the [`Plan`]s with these numbers, `at_once`, through the gateway at `url` in front of `upstream`.
///
/// Panics unless each turn is right, or is a clear error with a cause and is right when asked again.
pub async fn run(url: &str, upstream: &Upstream, numbers: impl Stream<Item = u64>, at_once: usize) -> Tally {
    upstream.script(|request| Plan::behind(request).reply(request));
    let run = Run {
        client: Client::builder().no_proxy().timeout(PATIENCE).build().expect("a client"),
        url,
        upstream,
        restarts_ended: AtomicUsize::new(0),
        restarts_under_way: AtomicUsize::new(0),
        call_ids: Mutex::default(),
        tally: Mutex::default(),
    };
    numbers.for_each_concurrent(at_once, |number| run.turn(Plan::numbered(number))).await;
    run.tally.into_inner().expect("a sound lock")
}

struct Run<'a> {
    client: Client,
    url: &'a str,
    upstream: &'a Upstream,
    restarts_ended: AtomicUsize,
    restarts_under_way: AtomicUsize,
    call_ids: Mutex<HashSet<String>>,
    tally: Mutex<Tally>,
}

impl Run<'_> {
    async fn turn(&self, plan: Plan) {
        self.count("turns");
        if plan.mishap.restart {
            self.restart().await;
        }
        if let Some(pieces) = plan.mishap.cancel {
            return self.cancel(&plan, pieces).await;
        }
        if plan.mishap.slip.is_some() {
            self.count("with a slip of the model's");
        }
        if let Some((damage, _)) = plan.mishap.damage {
            self.count(match damage {
                Damage::Reset => "with a reset",
                Damage::HangUp => "with a hang-up",
                Damage::Silence => "with a stall",
                Damage::Truncation => "with a truncated body",
                Damage::Garbage(_) => "with garbage",
                Damage::Flood => "with an endless event",
            });
        }
        if self.ask(&plan).await {
            return self.count("right");
        }
        self.count("errors");
        let again = plan.untroubled();
        let until_right = async {
            while !self.ask(&again).await {
                sleep(DOWNTIME).await;
            }
        };
        timeout(PATIENCE, until_right).await.expect("a gateway that is well again");
    }

    /// Whether the turn came. It may fail only for a cause.
    async fn ask(&self, plan: &Plan) -> bool {
        let restarts = self.restarts_ended.load(Ordering::SeqCst);
        let request = plan.api.request(&self.client, self.url, &plan.question(), plan.streams);
        let response = request.send().await.unwrap_or_else(|error| panic!("{plan:?}\ngave {error:?}"));
        let heard = Heard::read(plan.api, response).await;
        plan.check(&heard);
        let mut call_ids = self.call_ids.lock().expect("a sound lock");
        assert!(heard.call_ids.iter().all(|id| call_ids.insert(id.clone())), "{heard:?} repeats an id");
        let Some(error) = &heard.error else { return true };
        let met_restart = self.restarts_under_way.load(Ordering::SeqCst) > 0
            || self.restarts_ended.load(Ordering::SeqCst) > restarts;
        if plan.mishap.damage.is_none() && !met_restart {
            // On a busy machine, the scripted server can really be as late as a short stall timeout.
            assert!(error.contains("stalled"), "{plan:?}\nfailed without cause: {error}");
            self.count("stalled by a busy machine");
        }
        false
    }

    async fn cancel(&self, plan: &Plan, pieces: usize) {
        self.count("cancelled");
        let listen = async {
            let request = plan.api.request(&self.client, self.url, &plan.question(), plan.streams);
            let response = request.send().await.expect("a reply");
            response.bytes_stream().take(pieces).count().await
        };
        _ = timeout(Duration::from_millis(5 << (2 * pieces)), listen).await;
    }

    async fn restart(&self) {
        self.count("restarts");
        self.restarts_under_way.fetch_add(1, Ordering::SeqCst);
        self.upstream.go_down();
        sleep(DOWNTIME).await;
        self.upstream.come_up();
        // The gateway may still be learning of the outage.
        sleep(10 * DOWNTIME).await;
        self.restarts_ended.fetch_add(1, Ordering::SeqCst);
        self.restarts_under_way.fetch_sub(1, Ordering::SeqCst);
    }

    fn count(&self, kind: &'static str) {
        *self.tally.lock().expect("a sound lock").entry(kind).or_default() += 1;
    }
}
