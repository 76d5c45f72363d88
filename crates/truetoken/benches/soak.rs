//! Runs light, faulty traffic through a gateway in each mode for a long time, and fails if it leaks. Linux only.
//!
//! `TRUETOKEN_SOAK_MINUTES` (20) sets how long, and `TRUETOKEN_SOAK_RATE` (10) the turns a second in each mode.

use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};
use std::{env, thread};

use futures_util::{StreamExt, stream};
use tokio::runtime::Runtime;
use tokio::time::sleep;
use truetoken_testkit::{Gateway, Server, Upstream, eventually, traffic};

const SAMPLES: u32 = 80;
/// Allocators keep some of what a burst has freed.
const MOST_GROWTH: f64 = 0.05;
const MIB: f64 = (1 << 20) as f64;

fn setting(name: &str, default: f64) -> f64 {
    let number = |text: String| text.parse().ok().filter(|&number: &f64| number > 0.0 && number < 1e6);
    env::var(name).map_or(Some(default), number).unwrap_or_else(|| panic!("{name} must be a positive number"))
}

fn main() -> ExitCode {
    // `cargo test --all-targets` runs benchmarks too, but without this flag.
    if !env::args().any(|argument| argument == "--bench") {
        return ExitCode::SUCCESS;
    }
    let duration = Duration::from_secs_f64(60.0 * setting("TRUETOKEN_SOAK_MINUTES", 20.0));
    let pace = Duration::from_secs_f64(1.0 / setting("TRUETOKEN_SOAK_RATE", 10.0));
    let soaks = ["tokens", "chat"].map(|mode| thread::spawn(move || soak(mode, duration, pace)));
    if soaks.map(|soak| soak.join().unwrap_or(false)) == [true; 2] {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

/// Whether memory stayed flat.
fn soak(mode: &str, duration: Duration, pace: Duration) -> bool {
    let upstream = Upstream::of(Server::Vllm).without_record().start();
    let mut command = Command::new(env!("CARGO_BIN_EXE_truetoken"));
    command.args(["serve", "--upstream", &upstream.url(), "--mode", mode, "--stall-timeout", "1"]);
    let gateway = Gateway::start(command.env_remove("TRUETOKEN_API_KEY"));
    eventually("the gateway has connected", || gateway.log().contains(" connected"));
    let (files, began) = (gateway.open_files(), Instant::now());

    let numbers = stream::iter(0..).then(|number| async move {
        sleep((pace * number).saturating_sub(began.elapsed())).await;
        u64::from(number)
    });
    let numbers = numbers.take_until(async { sleep(duration).await });
    let sample = |number: u32| {
        thread::sleep((duration * number / SAMPLES).saturating_sub(began.elapsed()));
        let memory = gateway.memory() as f64 / MIB;
        if number.is_multiple_of(4) {
            let (seconds, files) = (began.elapsed().as_secs(), gateway.open_files());
            println!("{mode:6} {seconds:5} s {memory:6.1} MiB {files:3} files");
        }
        memory
    };
    let (tally, memory) = thread::scope(|scope| {
        let memory = scope.spawn(|| Vec::from_iter((1..=SAMPLES).map(sample)));
        let runtime = Runtime::new().expect("a runtime");
        let tally = runtime.block_on(traffic::run(gateway.url(), &upstream, numbers, 64));
        (tally, memory.join().expect("samples"))
    });
    upstream.go_down();
    eventually("every connection is closed", || gateway.open_files() <= files);

    // The first quarter warms up.
    let quarters = Vec::from_iter(memory.chunks(memory.len() / 4).map(median));
    let is_flat = quarters[3] <= quarters[1] * (1.0 + MOST_GROWTH);
    let verdict = if is_flat { "flat" } else { "GROWING" };
    println!("{mode}: {tally:?}\n{mode}: median MiB by quarter {quarters:.1?}: {verdict}");
    is_flat
}

fn median(samples: &[f64]) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[sorted.len() / 2]
}
