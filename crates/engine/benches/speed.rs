//! Times the engine, and llama.cpp beside it, on the same work in one run.
//!
//!     cargo bench -p truetoken-engine -- MODEL_FOLDER [LLAMA_BATCHED_BENCH MODEL_GGUF]
//!
//! `THREADS` and `ROUNDS` in the environment override the defaults: every CPU, and 5. The two take turns, and
//! each figure is the median of the rounds.

use std::error::Error;
use std::num::NonZeroUsize;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::Instant;
use std::{env, thread};

use serde::Deserialize;
use truetoken_engine::{Engine, Event, Generation, ModelConfig, Options, Request, Sampling};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

#[derive(Clone, Copy)]
struct Case {
    streams: usize,
    prompt: usize,
    output: usize,
}

const CASES: [Case; 4] = [
    Case { streams: 1, prompt: 64, output: 128 },
    Case { streams: 4, prompt: 64, output: 128 },
    Case { streams: 32, prompt: 64, output: 128 },
    Case { streams: 1, prompt: 2048, output: 128 },
];

/// Tokens a second over all streams, under the names that `llama-batched-bench` gives them.
#[derive(Clone, Copy, Deserialize)]
struct Speed {
    #[serde(rename = "speed_pp")]
    prefill: f64,
    #[serde(rename = "speed_tg")]
    decode: f64,
}

fn main() -> Result<ExitCode> {
    let arguments: Vec<String> = env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let (folder, peer) = match &arguments[..] {
        [folder] => (Path::new(folder), None),
        [folder, program, gguf] => (Path::new(folder), Some((program, gguf))),
        _ => {
            eprintln!(
                "usage: cargo bench -p truetoken-engine -- MODEL_FOLDER [LLAMA_BATCHED_BENCH MODEL_GGUF]"
            );
            return Ok(ExitCode::from(2));
        }
    };
    let threads = setting("THREADS", thread::available_parallelism()?)?;
    let rounds = setting("ROUNDS", 5.try_into()?)?;

    println!("Tokens a second on {threads} threads, median of {rounds}\n");
    println!("| Streams | Prompt | Decode | llama.cpp | Ratio | Prefill | llama.cpp | Ratio |");
    println!("|---|---|---|---|---|---|---|---|");
    let mut decode = Vec::new();
    for case in CASES {
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for _ in 0..rounds.get() {
            ours.push(time_engine(folder, threads, case)?);
            theirs.extend(peer.map(|(program, gguf)| time_llama(program, gguf, threads, case)).transpose()?);
        }
        let columns = |figure: fn(&Speed) -> f64| match (median(&ours, figure), median(&theirs, figure)) {
            (ours, theirs) if theirs.is_nan() => format!("{ours:.0} | - | -"),
            (ours, theirs) => format!("{ours:.0} | {theirs:.0} | {:.2}", ours / theirs),
        };
        let (decoding, prefilling) = (columns(|speed| speed.decode), columns(|speed| speed.prefill));
        println!("| {} | {} | {decoding} | {prefilling} |", case.streams, case.prompt);
        decode.push(median(&ours, |speed| speed.decode));
    }
    println!("\n32 streams decode {:.2} times as many tokens a second as one.", decode[2] / decode[0]);
    println!("A pass of four rows takes {:.2} times as long as a pass of one.", 4.0 * decode[0] / decode[1]);
    Ok(ExitCode::SUCCESS)
}

fn setting(name: &str, default: NonZeroUsize) -> Result<NonZeroUsize> {
    env::var(name).map_or(Ok(default), |text| text.parse().map_err(|cause| format!("{name}: {cause}").into()))
}

fn median(speeds: &[Speed], figure: fn(&Speed) -> f64) -> f64 {
    let mut figures: Vec<f64> = speeds.iter().map(figure).collect();
    figures.sort_by(f64::total_cmp);
    figures.get(figures.len() / 2).copied().unwrap_or(f64::NAN)
}

/// Reads the prompts and then generates from them, in two timed phases as `llama-batched-bench` does. Ours
/// include the queue and greedy sampling; llama.cpp's are bare passes.
fn time_engine(folder: &Path, threads: NonZeroUsize, case: Case) -> Result<Speed> {
    let vocab_size = ModelConfig::read(folder)?.vocab_size;
    let engine = Engine::load(folder, Options { threads: Some(threads), ..Default::default() })?;
    let phase = |max_tokens: usize| -> Result<f64> {
        let start = Instant::now();
        let request = |stream: usize| Request {
            // The prompts differ from their first token on, so that none is spared any work by another.
            prompt: (0..case.prompt).map(|i| ((stream + i * 7919) % vocab_size) as u32).collect(),
            max_tokens,
            sampling: Sampling { temperature: 0.0, ..Default::default() },
            ..Default::default()
        };
        let generations: Vec<_> = (0..case.streams).map(|stream| engine.generate(request(stream))).collect();
        for generation in generations {
            assert_eq!(count_tokens(generation?), max_tokens);
        }
        Ok(start.elapsed().as_secs_f64())
    };
    let prefill = (case.streams * case.prompt) as f64 / phase(1)?;
    // The prompts are cached now, so each token takes one row of one pass.
    let decode = (case.streams * case.output) as f64 / phase(case.output)?;
    Ok(Speed { prefill, decode })
}

fn count_tokens(mut generation: Generation) -> usize {
    let mut count = 0;
    while let Some(Event::Tokens(tokens)) = generation.blocking_next() {
        count += tokens.len();
    }
    count
}

fn time_llama(program: &str, gguf: &str, threads: NonZeroUsize, case: Case) -> Result<Speed> {
    let Case { streams, prompt, output } = case;
    let context = streams * (prompt + output).next_multiple_of(256);
    let flags = format!("-t {threads} -tb {threads} -c {context} -npl {streams} -npp {prompt} -ntg {output}");
    let run = Command::new(program)
        .args(["-m", gguf, "--output-format", "jsonl"])
        .args(flags.split(' '))
        .output()
        .map_err(|cause| format!("cannot run {program}: {cause}"))?;
    let printed = String::from_utf8_lossy(&[run.stdout, run.stderr].concat()).into_owned();
    let speed = printed.lines().find_map(|line| serde_json::from_str(line).ok());
    speed.ok_or_else(|| format!("{program} printed no result:\n{printed}").into())
}
