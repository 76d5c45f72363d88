//! Greedy tokens against llama.cpp's, on a real model and real prompts.

use std::path::Path;
use std::{env, fs};

use serde_json::{Value, json};
use truetoken_engine::{Engine, Options};

use crate::{complete, greedy};

const TOKENS: usize = 64;
/// llama.cpp rounds activations and its KV cache to f16, which moves a log-probability by less than this.
const NEAR_TIE: f64 = 0.05;

fn setting(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("set {name}; see docs/engine.md"))
}

fn post(route: &str, body: Value) -> Value {
    let url = format!("{}/{route}", setting("LLAMA_SERVER_URL").trim_end_matches('/'));
    let response = ureq::post(url).content_type("application/json").send(body.to_string()).unwrap();
    serde_json::from_reader(response.into_body().into_reader()).unwrap()
}

/// Ten questions from GSM8K, and ten from across MT-bench's categories.
fn questions() -> Vec<Value> {
    let read = |file: &str, field: &str| -> Vec<Value> {
        let text =
            fs::read_to_string(Path::new(&setting("TRUETOKEN_DATA")).join("prompts").join(file)).unwrap();
        let rows = text.lines().step_by(8).take(10).map(|line| serde_json::from_str::<Value>(line).unwrap());
        rows.map(|row| row.pointer(field).unwrap().clone()).collect()
    };
    [read("gsm8k_test.jsonl", "/question"), read("mt_bench_question.jsonl", "/turns/0")].concat()
}

fn prompt_ids(question: &Value) -> Vec<u32> {
    let text = post("apply-template", json!({"messages": [{"role": "user", "content": question}]}));
    let ids = post("tokenize", json!({"content": text["prompt"], "parse_special": true}));
    serde_json::from_value(ids["tokens"].clone()).unwrap()
}

#[test]
#[ignore = "needs TRUETOKEN_DATA, MODEL and LLAMA_SERVER_URL"]
fn greedy_tokens_equal_llama_cpps_apart_from_near_ties() {
    let engine = Engine::load(setting("MODEL").as_ref(), Options::default()).unwrap();
    let (mut compared, mut equal_answers, mut gaps) = (0, 0, Vec::new());
    let questions = questions();
    for question in &questions {
        let mut context = prompt_ids(question);
        let request = json!({"prompt": context, "n_predict": TOKENS, "temperature": 0, "n_probs": 5});
        let answer = post("completion", request);
        let steps = answer["completion_probabilities"].as_array().unwrap();
        assert_eq!(answer["tokens_predicted"], steps.len());

        // Each step continues llama.cpp's answer, so the comparison goes on past a tie.
        let ties = gaps.len();
        for step in steps {
            let ours = complete(&engine, greedy(&context, 1)).tokens[0];
            if step["id"] != ours {
                let rival = step["top_logprobs"].as_array().unwrap().iter().find(|rival| rival["id"] == ours);
                let logprob = |token: &Value| token["logprob"].as_f64().unwrap();
                gaps.push(rival.map_or(f64::INFINITY, |rival| logprob(step) - logprob(rival)));
            }
            context.push(step["id"].as_u64().unwrap() as u32);
        }
        compared += steps.len();
        equal_answers += usize::from(gaps.len() == ties);
    }
    println!("{equal_answers} of {} answers are equal", questions.len());
    println!("{} of {compared} tokens differ, at gaps in log-probability of {gaps:.4?}", gaps.len());
    assert!(gaps.iter().all(|&gap| gap < NEAR_TIE));
}
