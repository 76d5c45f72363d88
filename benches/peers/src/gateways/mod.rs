//! Many streams at once through each gateway: its CPU time, its memory, and the delay that it adds.

mod client;
mod proxy;
mod upstream;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use bytes::Bytes;
use futures::future::try_join_all;
use tokio::time::sleep;
use truetoken_codec::Tokenizer;

use self::{
    client::{ask, request},
    proxy::{Kind, Proxy},
    upstream::{CHUNKS, FIRST_UNPACED, PACE, Upstream},
};
use crate::{Setup, percentile, print_head, tokenizers::read_corpus};

const STREAMS: u32 = 128;
const UNPACED_ROUNDS: u32 = 8;
const QUESTION: &str = "Read the file src/main.rs";
const START_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) fn compare(setup: &Setup) -> Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(compare_all(setup))
}

async fn compare_all(setup: &Setup) -> Result<()> {
    let upstream = Upstream::start(&Tokenizer::open(&setup.model)?).await?;
    let load = Load { client: reqwest::Client::builder().no_proxy().build()?, upstream };
    let direct = load.paced(load.upstream.port).await?;
    let huge = request(FIRST_UNPACED, &read_corpus(setup, "Code")?.repeat(4));

    let columns =
        ["Gateway", "Paced, µs a chunk", "Unpaced", "Peak MB, paced", "Added µs, median", "99th percentile"];
    print_head(&format!("Gateways, with {STREAMS} streams"), &columns);
    let mut costs = Vec::new();
    let mut notes = Vec::new();
    for kind in [Kind::Nginx, Kind::Smg, Kind::ChatMode, Kind::TokenMode] {
        let proxy = Proxy::start(kind, load.upstream.port, setup)?;
        load.wait_for(proxy.port).await.with_context(|| format!("{} does not answer", kind.name()))?;
        let (delays, paced) = microseconds_a_chunk(&proxy, 1, load.paced(proxy.port)).await?;
        let megabytes = proxy.peak_megabytes()?;
        let ((), unpaced) = microseconds_a_chunk(&proxy, UNPACED_ROUNDS, load.unpaced(proxy.port)).await?;
        let median = delays.median - direct.median;
        let high = delays.p99 - direct.p99;
        println!(
            "| {} | {paced:.1} | {unpaced:.2} | {megabytes:.0} | {median:.0} | {high:.0} |",
            kind.name()
        );
        costs.push(CpuCost { paced, unpaced });

        // The gateways after the first two are truetoken's.
        if let [nginx, smg, _, ..] = costs.as_slice() {
            let beside_huge = load.paced_beside(proxy.port, &huge).await?;
            let high = beside_huge.p99 / 1e3;
            let longest = beside_huge.longest / 1e3;
            notes.push(format!(
                "{}: paced, {:.2} times nginx's CPU and {:.2} times SMG's; unpaced, {:.1} times less than SMG. Beside \
                 a prompt of {} MB every second, its delay is {high:.1} ms at the 99th percentile, and at most \
                 {longest:.0} ms.",
                kind.name(),
                paced / nginx.paced,
                paced / smg.paced,
                smg.unpaced / unpaced,
                huge.len() / 1_000_000
            ));
        }
    }
    let Delays { median, p99, longest } = direct;
    println!(
        "\nWith no gateway: {median:.0} µs at the median, {p99:.0} at the 99th percentile, {longest:.0} at most."
    );
    for note in notes {
        println!("{note}");
    }
    Ok(())
}

async fn microseconds_a_chunk<T>(
    proxy: &Proxy,
    rounds: u32,
    work: impl Future<Output = Result<T>>,
) -> Result<(T, f64)> {
    let before = proxy.cpu()?;
    let outcome = work.await?;
    let microseconds = (proxy.cpu()? - before).as_secs_f64() * 1e6;
    let chunks = f64::from(rounds * STREAMS) * CHUNKS as f64;
    Ok((outcome, microseconds / chunks))
}

struct Load {
    client: reqwest::Client,
    upstream: Arc<Upstream>,
}

/// A gateway's CPU time for one chunk, in µs.
struct CpuCost {
    paced: f64,
    unpaced: f64,
}

/// From the upstream's write to the client's read, in µs.
struct Delays {
    median: f64,
    p99: f64,
    longest: f64,
}

impl Load {
    async fn wait_for(&self, port: u16) -> Result<()> {
        let began = Instant::now();
        while let Err(error) = ask(&self.client, port, request(FIRST_UNPACED, QUESTION)).await {
            anyhow::ensure!(began.elapsed() < START_TIMEOUT, error);
            sleep(Duration::from_millis(100)).await;
        }
        Ok(())
    }

    async fn paced(&self, port: u16) -> Result<Delays> {
        self.upstream.sent.lock().unwrap().clear();
        let streams = (0..STREAMS).map(|stream| {
            let client = self.client.clone();
            tokio::spawn(async move {
                // Out of step, which leaves a gateway the least to batch.
                sleep(PACE * (stream + 50 * (stream % 4)) / 32).await;
                ask(&client, port, request(stream.into(), QUESTION)).await
            })
        });
        let mut delays = Vec::new();
        for (received, seed) in try_join_all(streams).await?.into_iter().zip(0..) {
            let sent = &self.upstream.sent.lock().unwrap()[&seed];
            delays.extend(received?.arrivals()?.into_iter().zip(sent).map(|(arrived, &sent)| arrived - sent));
        }
        Ok(Delays {
            median: percentile(&mut delays, 50).as_secs_f64() * 1e6,
            p99: percentile(&mut delays, 99).as_secs_f64() * 1e6,
            longest: percentile(&mut delays, 100).as_secs_f64() * 1e6,
        })
    }

    async fn paced_beside(&self, port: u16, huge: &Bytes) -> Result<Delays> {
        let others = async {
            loop {
                sleep(Duration::from_secs(1)).await;
                ask(&self.client, port, huge.clone()).await?;
            }
        };
        tokio::select! {
            delays = self.paced(port) => delays,
            failure = others => failure,
        }
    }

    async fn unpaced(&self, port: u16) -> Result<()> {
        for _ in 0..UNPACED_ROUNDS {
            let streams = (0..STREAMS).map(|_| ask(&self.client, port, request(FIRST_UNPACED, QUESTION)));
            for received in try_join_all(streams).await? {
                received.arrivals()?;
            }
        }
        Ok(())
    }
}
