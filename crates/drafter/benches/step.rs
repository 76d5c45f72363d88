//! A training step beside the PyTorch reference's, on the same drafter and batch. The two take turns.
//!
//!     cargo bench -p truetoken-drafter --bench step -- PYTHON [smol|kimi] [cpu|cuda]
//!
//! `PYTHON` needs `torch`, `transformers` and `safetensors`.

use std::{
    env,
    io::{BufRead, BufReader, Write},
    process::{Command, Stdio},
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use truetoken_drafter::{Device, workbench::Workbench};

const WARM_UP: usize = 2;
const ROUNDS: usize = 11;
const LEARNING_RATE: f64 = 0.01;

fn main() -> Result<()> {
    let mut args = env::args().skip(1).filter(|arg| arg != "--bench");
    let python = args.next().context("name a Python that has torch, transformers and safetensors")?;
    let size = args.next().unwrap_or("smol".into());
    let device = args.next().unwrap_or("cpu".into());

    let case = tempfile::tempdir()?;
    let mut reference = Command::new(python)
        .args([concat!(env!("CARGO_MANIFEST_DIR"), "/reference/eagle3.py"), "serve", &size, &device])
        .arg(case.path())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let mut requests = reference.stdin.take().context("no pipe")?;
    let mut replies = BufReader::new(reference.stdout.take().context("no pipe")?).lines();
    replies.next().context("the reference did not start")??;
    let mut ours = Workbench::open(case.path(), if device == "cuda" { Device::Cuda } else { Device::Cpu })?;

    let mut rounds = Vec::new();
    for round in 0..WARM_UP + ROUNDS {
        writeln!(requests)?;
        let reply = replies.next().context("the reference ended early")??;
        let (their_seconds, their_loss) = reply.split_once(' ').context("the reference gave no loss")?;
        let their_loss: f64 = their_loss.parse()?;
        let start = Instant::now();
        let loss = ours.step(LEARNING_RATE)?;
        rounds.push(Seconds { ours: start.elapsed().as_secs_f64(), theirs: their_seconds.parse()? });
        ensure!(
            round > 0 || (loss / their_loss - 1.0).abs() < 0.01,
            "our loss is {loss}, and theirs {their_loss}"
        );
    }
    drop(requests);
    reference.wait()?;

    println!("{size} on {device}, median of {ROUNDS} steps");
    println!("truetoken, s   {}", summary(&rounds, |round| round.ours));
    println!("PyTorch, s     {}", summary(&rounds, |round| round.theirs));
    println!("ours / theirs  {}", summary(&rounds, |round| round.ours / round.theirs));
    Ok(())
}

/// How long one step took.
struct Seconds {
    ours: f64,
    theirs: f64,
}

/// The median and the range of a figure, after the warm-up.
fn summary(rounds: &[Seconds], figure: fn(&Seconds) -> f64) -> String {
    let mut figures: Vec<f64> = rounds[WARM_UP..].iter().map(figure).collect();
    figures.sort_by(f64::total_cmp);
    format!("{:.3} ({:.3} to {:.3})", figures[ROUNDS / 2], figures[0], figures[ROUNDS - 1])
}
