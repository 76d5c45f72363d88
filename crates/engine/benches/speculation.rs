//! Times speculation on one stream, beside plain decoding and llama.cpp, on the prompts of a run.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `MODEL` | The model's folder. Without it, nothing is timed. |
//! | `ROWS` | A run's file of rows. Only their prompts and sources are read. |
//! | `DRAFTER` | A drafter's folder, to time it beside the suffix drafts too |
//! | `MAX_TOKENS`, `TEMPERATURE` | By default 512 and 0 |
//! | `LLAMA_SERVERS` | `NAME=URL,…` of `llama-server`s with the same model, each with its own `--spec-type` |
//!
//! Each prompt goes to every decoder in turn, so that other load on the machine falls on all alike. Speed is that of
//! decoding, from an answer's first token to its last. Answers that reach the limit, which a small model's loops do,
//! are left out of the second table.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Instant;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};
use truetoken_engine::{Engine, Event, Options, Request, Sampling, Simulation, Speculation};

#[derive(Deserialize)]
struct Row {
    source: String,
    input_ids: Vec<u32>,
    loss_mask: Vec<u8>,
}

/// One or more answers, less their first tokens.
#[derive(Clone, Copy, Default)]
struct Decoding {
    answers: usize,
    tokens: usize,
    passes: usize,
    seconds: f64,
}

struct Answer {
    source: String,
    decoder: String,
    was_cut: bool,
    decoding: Decoding,
}

fn main() -> Result<()> {
    let Ok(model) = env::var("MODEL") else {
        eprintln!("Set MODEL and ROWS to time speculation; see docs/speculation.md.");
        return Ok(());
    };
    let model = Path::new(&model);
    let plain = Engine::load(model, Options { speculation: Speculation::Off, ..Default::default() })?;
    let speculating = Engine::load(model, Options::default())?;
    let with_drafter = env::var_os("DRAFTER")
        .map(|folder| Engine::load(model, Options { drafter: Some(folder.into()), ..Default::default() }))
        .transpose()?;
    let mut simulation = Simulation::default();
    let servers = env::var("LLAMA_SERVERS").unwrap_or_default();

    let mut answers = Vec::new();
    let rows = fs::read_to_string(env::var("ROWS").context("set ROWS")?)?;
    for (seed, line) in (0..).zip(rows.lines()) {
        let row: Row = serde_json::from_str(line)?;
        let request = request_for(&row, model, seed)?;
        let (expected, plain_decoding) = decode(&plain, &request)?;
        let (tokens, drafted_decoding) = decode(&speculating, &request)?;
        ensure!(tokens == expected, "speculation changed the answer to row {seed}");
        let whole = [&request.prompt[..], &tokens].concat();
        let passes = simulation.request(&whole, request.prompt.len(), |_| 0).len();

        let mut decodings = vec![
            ("plain", plain_decoding),
            ("suffix drafts", drafted_decoding),
            ("suffix drafts, replayed", Decoding { passes, seconds: f64::NAN, ..drafted_decoding }),
        ];
        if let Some(engine) = &with_drafter {
            let (tokens, decoding) = decode(engine, &request)?;
            ensure!(tokens == expected, "the drafter changed the answer to row {seed}");
            decodings.push(("suffix drafts and a drafter", decoding));
        }
        for (name, url) in servers.split(',').filter_map(|server| server.split_once('=')) {
            decodings.push((name, decode_on_llama(url, &request)?));
        }
        for (decoder, decoding) in decodings {
            let was_cut = decoding.tokens + 1 >= request.max_tokens;
            answers.push(Answer { source: row.source.clone(), decoder: decoder.into(), was_cut, decoding });
        }
        eprintln!("{} of {} prompts", seed + 1, rows.lines().count());
    }
    print_table("All answers", answers.iter());
    print_table("Answers that ended by themselves", answers.iter().filter(|answer| !answer.was_cut));
    Ok(())
}

fn request_for(row: &Row, model: &Path, seed: u64) -> Result<Request> {
    let config: Value = serde_json::from_slice(&fs::read(model.join("config.json"))?)?;
    let prompt_length = row.loss_mask.iter().take_while(|&&bit| bit == 0).count();
    let temperature = env::var("TEMPERATURE").map_or(Ok(0.0), |text| text.parse())?;
    Ok(Request {
        prompt: row.input_ids[..prompt_length].to_vec(),
        max_tokens: env::var("MAX_TOKENS").map_or(Ok(512), |text| text.parse())?,
        sampling: Sampling { temperature, seed, ..Default::default() },
        stop_ids: vec![u32::deserialize(&config["eos_token_id"]).context("eos_token_id")?],
        ..Default::default()
    })
}

fn decode(engine: &Engine, request: &Request) -> Result<(Vec<u32>, Decoding)> {
    let mut generation = engine.generate(request.clone())?;
    let mut tokens = Vec::new();
    let mut decoding = Decoding { answers: 1, ..Default::default() };
    let mut started = Instant::now();
    while let Some(Event::Tokens(more)) = generation.blocking_next() {
        if tokens.is_empty() {
            started = Instant::now();
        } else {
            decoding.tokens += more.len();
            decoding.passes += 1;
        }
        tokens.extend(more);
    }
    decoding.seconds = started.elapsed().as_secs_f64();
    Ok((tokens, decoding))
}

#[derive(Deserialize)]
struct LlamaTimings {
    predicted_n: usize,
    predicted_ms: f64,
    #[serde(default)]
    draft_n_accepted: usize,
}

fn decode_on_llama(server: &str, request: &Request) -> Result<Decoding> {
    let Sampling { temperature, seed, .. } = request.sampling;
    let body = json!({
        "prompt": request.prompt, "n_predict": request.max_tokens, "temperature": temperature, "seed": seed,
        "top_k": 0, "top_p": 1, "min_p": 0,
    });
    let url = format!("{}/completion", server.trim_end_matches('/'));
    let response = ureq::post(&url).content_type("application/json").send(body.to_string()).context(url)?;
    let reply: Value = serde_json::from_reader(response.into_body().into_reader())?;
    let timings = LlamaTimings::deserialize(&reply["timings"])?;
    let tokens = timings.predicted_n.saturating_sub(1);
    let passes = tokens.saturating_sub(timings.draft_n_accepted);
    Ok(Decoding { answers: 1, tokens, passes, seconds: timings.predicted_ms / 1e3 })
}

fn print_table<'a>(title: &str, answers: impl Iterator<Item = &'a Answer>) {
    let mut sums = BTreeMap::<_, Decoding>::new();
    for Answer { source, decoder, decoding, .. } in answers {
        let sum = sums.entry((source, decoder)).or_default();
        sum.answers += decoding.answers;
        sum.tokens += decoding.tokens;
        sum.passes += decoding.passes;
        sum.seconds += decoding.seconds;
    }
    println!("{title}\n");
    println!("| Source | Decoder | Answers | Tokens | Passes | Seconds | Tokens a pass | Tokens a second |");
    println!("|---|---|---|---|---|---|---|---|");
    for ((source, decoder), Decoding { answers, tokens, passes, seconds }) in sums {
        let per_pass = tokens as f64 / passes as f64;
        let per_second = tokens as f64 / seconds;
        println!(
            "| {source} | {decoder} | {answers} | {tokens} | {passes} | {seconds:.2} | {per_pass:.2} | {per_second:.1} |"
        );
    }
    println!();
}
