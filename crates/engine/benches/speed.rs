//! Times the engine, and llama.cpp beside it, on the same work in one run.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `MODEL` | The model's folder. Without it, nothing is timed. |
//! | `LLAMA_BATCHED_BENCH`, `GGUF` | llama.cpp's `llama-batched-bench`, and the same model at 16 bits |
//! | `LLAMA_FLAGS` | More flags for it, such as `-fa off` |
//! | `DRAFTER` | A drafter to time too. The prompts are noise, so it and suffix drafts gain little. |
//! | `THREADS`, `ROUNDS` | By default every CPU, and 5 |
//! | `CASES` | Streams times prompt tokens; by default `1x64,4x64,32x64,1x2048` |
//!
//! Each round runs every case on both in turn, so that other load on the machine falls on all alike.

use std::error::Error;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::str::FromStr;
use std::time::Instant;
use std::{env, thread};

use serde::Deserialize;
use truetoken_engine::{Engine, Event, Generation, ModelConfig, Options, Request, Sampling, Speculation};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const OUTPUT_TOKENS: usize = 64;

struct Case {
    streams: usize,
    prompt: usize,
    ours: Vec<Speed>,
    theirs: Vec<Speed>,
    drafted: Vec<Speed>,
}

impl FromStr for Case {
    type Err = Box<dyn Error>;

    fn from_str(text: &str) -> Result<Self> {
        let (streams, prompt) = text.split_once('x').ok_or("CASES must look like 1x64,32x64")?;
        let (ours, theirs, drafted) = Default::default();
        Ok(Self { streams: streams.parse()?, prompt: prompt.parse()?, ours, theirs, drafted })
    }
}

/// Tokens a second over all streams, under the names that `llama-batched-bench` gives them.
#[derive(Clone, Copy, Debug, Deserialize)]
struct Speed {
    #[serde(rename = "speed_pp")]
    prefill: f64,
    #[serde(rename = "speed_tg")]
    decode: f64,
}

fn main() -> Result<()> {
    let Some(folder) = env::var_os("MODEL") else {
        eprintln!("Set MODEL to a model's folder to time the engine; see docs/engine.md.");
        return Ok(());
    };
    let threads = setting("THREADS", thread::available_parallelism()?)?;
    let rounds = setting("ROUNDS", 5.try_into()?)?;
    let cases = env::var("CASES").unwrap_or("1x64,4x64,32x64,1x2048".into());
    let mut cases: Vec<Case> = cases.split(',').map(str::parse).collect::<Result<_>>()?;
    let peer = env::var("LLAMA_BATCHED_BENCH").ok();

    for round in 1..=rounds.get() {
        for case in &mut cases {
            let ours = time_engine(folder.as_ref(), None, threads, case)?;
            let drafted = match env::var_os("DRAFTER") {
                Some(drafter) => Some(time_engine(folder.as_ref(), Some(drafter.into()), threads, case)?),
                None => None,
            };
            let theirs = peer.as_ref().map(|program| time_llama(program, threads, case)).transpose()?;
            let Case { streams, prompt, .. } = case;
            eprintln!(
                "round {round}, {streams}x{prompt}: {ours:.0?}; drafted {drafted:.0?}; llama.cpp {theirs:.0?}"
            );
            case.ours.push(ours);
            case.theirs.extend(theirs);
            case.drafted.extend(drafted);
        }
    }
    println!("Tokens a second on {threads} threads: the median of {rounds} rounds, and the best\n");
    report(&cases);
    Ok(())
}

fn setting(name: &str, default: NonZeroUsize) -> Result<NonZeroUsize> {
    env::var(name).map_or(Ok(default), |text| text.parse().map_err(|cause| format!("{name}: {cause}").into()))
}

fn report(cases: &[Case]) {
    println!("| Streams | Prompt | Decode | llama.cpp | Ratio | Prefill | llama.cpp | Ratio |");
    println!("|---|---|---|---|---|---|---|---|");
    for case in cases {
        println!(
            "| {} | {} | {} | {} |",
            case.streams,
            case.prompt,
            cells(case, decode),
            cells(case, prefill)
        );
    }
    println!();
    for single in cases.iter().filter(|case| case.streams == 1) {
        for case in cases.iter().filter(|case| case.streams > 1 && case.prompt == single.prompt) {
            if let Some((many, one)) = summarise(&case.ours, decode).zip(summarise(&single.ours, decode)) {
                println!("{} streams decode {} times as fast as one.", case.streams, ratio(many, one));
            }
        }
    }
    for case in cases {
        if let Some((decode, prefill)) = drafter_gain(case, decode).zip(drafter_gain(case, prefill)) {
            let Case { streams, prompt, .. } = case;
            println!(
                "With the drafter, {streams}x{prompt} decodes {decode} times as fast, and reads {prefill}."
            );
        }
    }
}

fn decode(speed: &Speed) -> f64 {
    speed.decode
}

fn prefill(speed: &Speed) -> f64 {
    speed.prefill
}

fn drafter_gain(case: &Case, figure: fn(&Speed) -> f64) -> Option<String> {
    Some(ratio(summarise(&case.drafted, figure)?, summarise(&case.ours, figure)?))
}

fn cells(case: &Case, figure: fn(&Speed) -> f64) -> String {
    let ours = summarise(&case.ours, figure);
    let theirs = summarise(&case.theirs, figure);
    let cells =
        [ours.map(show), theirs.map(show), ours.zip(theirs).map(|(ours, theirs)| ratio(ours, theirs))];
    cells.map(|cell| cell.unwrap_or("-".into())).join(" | ")
}

#[derive(Clone, Copy)]
struct Summary {
    median: f64,
    best: f64,
}

fn summarise(speeds: &[Speed], figure: fn(&Speed) -> f64) -> Option<Summary> {
    let mut figures: Vec<f64> = speeds.iter().map(figure).collect();
    figures.sort_by(f64::total_cmp);
    Some(Summary { median: *figures.get(figures.len() / 2)?, best: *figures.last()? })
}

fn show(summary: Summary) -> String {
    format!("{:.0} ({:.0})", summary.median, summary.best)
}

fn ratio(a: Summary, b: Summary) -> String {
    format!("{:.2} ({:.2})", a.median / b.median, a.best / b.best)
}

/// Reads the prompts and then generates from them, in two timed phases as `llama-batched-bench` does. Ours
/// include the queue and greedy sampling; llama.cpp's are bare passes.
fn time_engine(folder: &Path, drafter: Option<PathBuf>, threads: NonZeroUsize, case: &Case) -> Result<Speed> {
    let vocab_size = ModelConfig::read(folder)?.vocab_size;
    // llama.cpp drafts nothing here, and answers to noise repeat themselves.
    let speculation = if drafter.is_some() { Speculation::Adaptive } else { Speculation::Off };
    let engine =
        Engine::load(folder, Options { threads: Some(threads), speculation, drafter, ..Default::default() })?;
    // The prompts differ from their first token on, so that none is spared any work by another.
    let prompts: Vec<Vec<u32>> = (0..case.streams)
        .map(|stream| (0..case.prompt).map(|i| ((stream + i * 7919) % vocab_size) as u32).collect())
        .collect();
    let prefill = (case.streams * case.prompt) as f64 / seconds_to_generate(&engine, &prompts, 1)?;
    // The prompts are cached now, so each token takes one row of one pass.
    let decode =
        (case.streams * OUTPUT_TOKENS) as f64 / seconds_to_generate(&engine, &prompts, OUTPUT_TOKENS)?;
    Ok(Speed { prefill, decode })
}

fn seconds_to_generate(engine: &Engine, prompts: &[Vec<u32>], max_tokens: usize) -> Result<f64> {
    let start = Instant::now();
    let mut generations = Vec::new();
    for prompt in prompts {
        let sampling = Sampling { temperature: 0.0, ..Default::default() };
        let request = Request { prompt: prompt.clone(), max_tokens, sampling, ..Default::default() };
        generations.push(engine.generate(request)?);
    }
    for generation in generations {
        assert_eq!(count_tokens(generation), max_tokens);
    }
    Ok(start.elapsed().as_secs_f64())
}

fn count_tokens(mut generation: Generation) -> usize {
    let mut count = 0;
    while let Some(Event::Tokens(tokens)) = generation.blocking_next() {
        count += tokens.len();
    }
    count
}

fn time_llama(program: &str, threads: NonZeroUsize, case: &Case) -> Result<Speed> {
    let gguf = env::var_os("GGUF").ok_or("set GGUF to the model's file for llama.cpp")?;
    let Case { streams, prompt, .. } = case;
    let context = streams * (prompt + OUTPUT_TOKENS).next_multiple_of(256);
    let flags = format!(
        "--output-format jsonl -t {threads} -tb {threads} -c {context} -npl {streams} -npp {prompt} \
         -ntg {OUTPUT_TOKENS} {}",
        env::var("LLAMA_FLAGS").unwrap_or_default()
    );
    let run = Command::new(program)
        .arg("-m")
        .arg(gguf)
        .args(flags.split_whitespace())
        .output()
        .map_err(|cause| format!("cannot run {program}: {cause}"))?;
    let printed = String::from_utf8_lossy(&[run.stdout, run.stderr].concat()).into_owned();
    let speed = printed.lines().find_map(|line| serde_json::from_str(&line[line.find('{')?..]).ok());
    speed.ok_or_else(|| format!("{program} printed no result:\n{printed}").into())
}
