use serde_json::{Map, Value, json};
use truetoken_turn::{Format, Output, Request};

use crate::scripted::*;

fn continuing(mut turn: Value) -> Request {
    turn["role"] = "assistant".into();
    let mut request = question();
    request.conversation.messages.push(message(turn));
    request.prefill = true;
    request
}

#[tokio::test]
async fn an_answer_is_continued_and_only_the_rest_is_sent() {
    let request = continuing(json!({"content": "There are"}));
    for request in [request.clone(), streamed(request)] {
        let outcome = Scripted::writing(&[" two."]).run(request).await;
        assert_eq!(outcome.turns_so_far(), ["</think>There are"]);
        assert_eq!(outcome.turn(), ["", " two.", "stop"]);
        assert_eq!(outcome.streamed_content(), " two.");
    }
}

#[tokio::test]
async fn reasoning_is_continued_in_either_spelling() {
    for turn in [json!({"reasoning_content": "First,"}), json!({"content": "<think>First,"})] {
        let outcome = Scripted::writing(&[" look.</think>Two."]).run(continuing(turn)).await;
        assert_eq!(outcome.turns_so_far(), ["First,"]);
        assert_eq!(outcome.turn(), [" look.", "Two.", "stop"]);
    }
}

#[tokio::test]
async fn a_prefill_counts_as_prompt_and_not_as_chosen() {
    let outcome = Scripted::writing(&["c"]).run(continuing(json!({"content": "ab"}))).await;
    let usage = outcome.record().usage.as_ref().unwrap();
    assert_eq!([usage.prompt_tokens, usage.completion_tokens], [outcome.asked[0].job.prompt.len(), 2]);
    let Output::Tokens(tokens) = &outcome.record().output else { panic!("no ids") };
    assert_eq!(tokens.chosen, [false, false, false, true, true]);
}

#[tokio::test]
async fn a_stop_string_in_the_prefill_does_not_end_the_turn() {
    let mut request = continuing(json!({"content": "```json\n"}));
    request.stop = vec!["```".into()];
    let outcome = Scripted::writing(&["{}\n```\nDone."]).run(request).await;
    assert_eq!(outcome.turn(), ["", "{}\n", "stop"]);
}

#[tokio::test]
async fn a_format_is_checked_over_the_prefill_and_the_rest_together() {
    let mut request = continuing(json!({"content": "{\"count\":"}));
    request.format = Format::Schema { schema: json!({"required": ["count"]}), labels: Map::new() };
    let outcome = Scripted::writing(&[" two", " 2}"]).run(request).await;
    assert_eq!(outcome.turns_so_far(), ["</think>{\"count\":"; 2]);
    assert_eq!(outcome.turn(), ["", " 2}", "stop"]);
}

#[tokio::test]
async fn a_marker_spelled_in_a_prefill_cannot_end_the_turn() {
    let outcome = Scripted::writing(&["b"]).run(continuing(json!({"content": "<|im_end|>a"}))).await;
    let job = &outcome.asked[0].job;
    let end_tokens = job.prompt.iter().filter(|id| job.stop_ids.contains(id));
    // The one that ends the user's message.
    assert_eq!(end_tokens.count(), 1);
    assert_eq!(outcome.turn(), ["", "b", "stop"]);
}
