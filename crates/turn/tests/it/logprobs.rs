use serde_json::json;
use truetoken_turn::{Format, Request};

use crate::scripted::*;

fn scored(mut request: Request) -> Request {
    request.logprobs = Some(1);
    request
}

/// The text of the scored tokens, job by job.
fn scored_text(outcome: &Outcome) -> Vec<String> {
    let mut texts = vec![String::new(); outcome.asked.len()];
    for entry in outcome.record().logprobs().unwrap() {
        let job = -entry["logprob"].as_f64().unwrap() as usize - 1;
        texts[job] += entry["token"].as_str().unwrap();
    }
    texts
}

#[tokio::test]
async fn each_token_has_its_bytes_and_as_many_alternatives_as_were_asked_for() {
    let outcome = Scripted::writing(&["a</think>é"]).run(scored(question())).await;
    let entries = outcome.record().logprobs().unwrap();
    let best = json!({"token": "a", "logprob": -1.0, "bytes": [97]});
    assert_eq!(entries[0], json!({"token": "a", "logprob": -1.0, "bytes": [97], "top_logprobs": [best]}));
    assert_eq!([&entries[2]["bytes"], &entries[3]["bytes"]], [&json!([0xC3]), &json!([0xA9])]);
}

#[tokio::test]
async fn a_recovery_joins_what_was_kept_to_what_was_sampled_anew() {
    let outcome = Scripted::writing(&["Plan.</think>", "Hi."]).run(scored(question())).await;
    assert_eq!(scored_text(&outcome), ["Plan.</think>", "Hi.<|im_end|>"]);
}

#[tokio::test]
async fn markup_that_we_wrote_has_none() {
    let outcome = Scripted::writing(&["Plan.", "Hi."]).run(scored(question())).await;
    assert_eq!(scored_text(&outcome), ["Plan.", "Hi.<|im_end|>"]);
}

#[tokio::test]
async fn what_was_thrown_away_has_none() {
    let mut request = scored(question());
    request.format = Format::JsonObject;
    let outcome = Scripted::writing(&["Plan.</think>", "Prose.", "{}"]).run(request).await;
    assert_eq!(scored_text(&outcome), ["Plan.</think>", "", "{}<|im_end|>"]);
}
