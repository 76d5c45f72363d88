//! Compares greedy tokens with llama.cpp's, on a real model and 20 public prompts.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `MODEL` | The model's folder |
//! | `LLAMA_SERVER_URL` | A `llama-server` with the same model at 16 bits. Without it, nothing is compared. |
//! | `TRUETOKEN_DATA` | A folder with `prompts/gsm8k_test.jsonl` and `prompts/mt_bench_question.jsonl` |

use std::path::Path;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use truetoken_engine::{Engine, Event, Options, Request, Sampling};

const TOKENS: usize = 64;
/// In log-probability. llama.cpp rounds activations and its KV cache to f16, which can swap tokens this close.
const NEAR_TIE: f64 = 0.05;

#[derive(Deserialize)]
struct Answer {
    #[serde(rename = "completion_probabilities")]
    steps: Vec<Choice>,
    tokens_predicted: usize,
}

#[derive(Deserialize)]
struct Choice {
    id: u32,
    logprob: f64,
    #[serde(default)]
    top_logprobs: Vec<Choice>,
}

fn main() -> Result<()> {
    let Ok(server) = env::var("LLAMA_SERVER_URL") else {
        eprintln!("Set LLAMA_SERVER_URL to compare greedy tokens with llama.cpp's; see docs/engine.md.");
        return Ok(());
    };
    let engine = Engine::load(env::var("MODEL").context("set MODEL")?.as_ref(), Options::default())?;
    let questions = questions()?;
    let mut compared = 0;
    let mut equal_answers = 0;
    let mut gaps = Vec::new();
    for question in &questions {
        let mut context = prompt_ids(&server, question)?;
        let request = json!({"prompt": context, "n_predict": TOKENS, "temperature": 0, "n_probs": 5});
        let answer: Answer = post(&server, "completion", request)?;
        ensure!(
            answer.steps.len() == answer.tokens_predicted,
            "llama.cpp left some tokens out of its answer"
        );

        // Each step continues llama.cpp's answer, so the comparison goes on past a tie.
        let earlier_gaps = gaps.len();
        for step in &answer.steps {
            let ours = likeliest(&engine, &context)?;
            if ours != step.id {
                let rival = step.top_logprobs.iter().find(|rival| rival.id == ours);
                gaps.push(rival.map_or(f64::INFINITY, |rival| step.logprob - rival.logprob));
            }
            context.push(step.id);
        }
        compared += answer.steps.len();
        equal_answers += usize::from(gaps.len() == earlier_gaps);
    }
    println!("{equal_answers} of {} answers are equal", questions.len());
    println!("{} of {compared} tokens differ, at gaps in log-probability of {gaps:.4?}", gaps.len());
    ensure!(gaps.iter().all(|&gap| gap < NEAR_TIE), "a gap of {NEAR_TIE} or more is no near tie");
    Ok(())
}

/// Ten questions from GSM8K, and ten from across MT-bench's categories.
fn questions() -> Result<Vec<Value>> {
    let folder = Path::new(&env::var("TRUETOKEN_DATA").context("set TRUETOKEN_DATA")?).join("prompts");
    let mut questions = Vec::new();
    for (file, field) in [("gsm8k_test.jsonl", "/question"), ("mt_bench_question.jsonl", "/turns/0")] {
        for line in fs::read_to_string(folder.join(file)).context(file)?.lines().step_by(8).take(10) {
            questions.push(serde_json::from_str::<Value>(line)?.pointer(field).context(field)?.clone());
        }
    }
    Ok(questions)
}

fn prompt_ids(server: &str, question: &Value) -> Result<Vec<u32>> {
    let text: Value =
        post(server, "apply-template", json!({"messages": [{"role": "user", "content": question}]}))?;
    let ids: Value = post(server, "tokenize", json!({"content": text["prompt"], "parse_special": true}))?;
    Ok(Vec::deserialize(&ids["tokens"])?)
}

fn post<T: DeserializeOwned>(server: &str, route: &str, body: Value) -> Result<T> {
    let url = format!("{}/{route}", server.trim_end_matches('/'));
    let response = ureq::post(&url).content_type("application/json").send(body.to_string()).context(url)?;
    Ok(serde_json::from_reader(response.into_body().into_reader())?)
}

fn likeliest(engine: &Engine, context: &[u32]) -> Result<u32> {
    let sampling = Sampling { temperature: 0.0, ..Default::default() };
    let request = Request { prompt: context.to_vec(), max_tokens: 1, sampling, ..Default::default() };
    match engine.generate(request)?.blocking_next() {
        Some(Event::Tokens(tokens)) => Ok(tokens[0]),
        other => bail!("the engine gave {other:?} instead of a token"),
    }
}
