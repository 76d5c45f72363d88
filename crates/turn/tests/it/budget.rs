use truetoken_turn::{Constraint, Format, Request};

use crate::scripted::*;

fn with_budget(tokens: usize) -> Request {
    let mut request = question();
    request.thinking.budget = Some(tokens);
    request
}

#[tokio::test]
async fn reasoning_is_closed_when_its_budget_is_spent() {
    for request in [with_budget(4), streamed(with_budget(4))] {
        let outcome = Scripted::writing(&["abcdfgjk</think>No.", "Hi."]).run(request).await;
        assert_eq!(outcome.turn(), ["abcd", "Hi.", "stop"]);
        assert_eq!(outcome.turns_so_far(), ["", "abcd</think>"]);
        assert_eq!(outcome.record().attempts, 1);
    }
}

#[tokio::test]
async fn the_answer_does_not_count_against_it() {
    let outcome = Scripted::writing(&["ab</think>cdfgjk", "dfgjk"]).run(with_budget(4)).await;
    assert_eq!(outcome.turn(), ["ab", "cdfgjk", "stop"]);
    assert_eq!(outcome.turns_so_far(), ["", "ab</think>c"]);
}

#[tokio::test]
async fn a_budget_of_nothing_leaves_only_the_answer() {
    let outcome = Scripted::writing(&["Hi."]).run(with_budget(0)).await;
    assert_eq!(outcome.turn(), ["", "Hi.", "stop"]);
    assert_eq!(outcome.turns_so_far(), ["</think>"]);
}

#[tokio::test]
async fn a_budget_that_ends_inside_a_character_lets_the_model_finish_it() {
    let outcome = Scripted::writing(&["a北京"])
        .then_writing_bytes(&[0xAC])
        .then_writing("Hi.")
        .run(with_budget(6))
        .await;
    assert_eq!(outcome.turn(), ["a北京", "Hi.", "stop"]);
}

#[tokio::test]
async fn a_format_holds_after_a_spent_budget() {
    let mut request = with_budget(2);
    request.format = Format::JsonObject;
    let outcome = Scripted::writing(&["abcd", "{}"]).run(request).await;
    assert_eq!(outcome.turn(), ["ab", "{}", "stop"]);
    assert!(matches!(outcome.asked[1].job.constraint, Some(Constraint::Json(_))));
}
