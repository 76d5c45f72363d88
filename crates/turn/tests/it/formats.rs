use serde_json::{Map, Value, json};
use truetoken_codec::FaultKind;
use truetoken_turn::{Constraint, Error, ErrorKind, Format, Request};

use crate::scripted::*;

const ANSWER: &str = r#"{"count": 2}"#;

fn schema() -> Value {
    json!({"type": "object", "properties": {"count": {"type": "integer"}}, "required": ["count"]})
}

fn in_format(mut request: Request) -> Request {
    request.format = Format::Schema { schema: schema(), labels: Map::new() };
    request
}

fn constraints(outcome: &Outcome) -> Vec<Option<Constraint>> {
    outcome.asked.iter().map(|asked| asked.job.constraint.clone()).collect()
}

#[tokio::test]
async fn reasoning_is_free_and_the_answer_is_held_to_the_schema() {
    let outcome = Scripted::writing(&["Plan.</think>Prose.", ANSWER]).run(in_format(question())).await;
    assert_eq!(outcome.turn(), ["Plan.", ANSWER, "stop"]);
    assert_eq!(outcome.turns_so_far(), ["", "Plan.</think>"]);
    assert_eq!(constraints(&outcome), [None, Some(Constraint::Json(schema()))]);
    assert_eq!(outcome.record().attempts, 1);
}

#[tokio::test]
async fn with_thinking_off_the_first_token_is_held_to_it() {
    let mut request = in_format(question());
    request.conversation.thinking = Some(false);
    let outcome = Scripted::writing(&[ANSWER]).run(request).await;
    assert_eq!(outcome.turn(), ["", ANSWER, "stop"]);
    assert_eq!(constraints(&outcome), [Some(Constraint::Json(schema()))]);
}

#[tokio::test]
async fn an_answer_that_a_server_let_through_is_never_streamed() {
    for wrong in [r#"{"count": "two"}"#, r#"{"count": 2"#, r#"{"count": 2} Done."#, "[]", "Two."] {
        let script = Scripted::writing(&["Plan.</think>", wrong, ANSWER]);
        let outcome = script.run(streamed(in_format(question()))).await;
        assert_eq!(outcome.streamed_content(), ANSWER, "after {wrong}");
        assert_eq!(outcome.turns_so_far()[2], "Plan.</think>");
        assert_eq!(outcome.record().repairs[0].kind, FaultKind::BadFormat);
    }
}

#[tokio::test]
async fn an_answer_that_never_fits_is_an_error() {
    let outcome = Scripted::writing(&["Plan.</think>", "Two."]).run(streamed(in_format(question()))).await;
    assert!(
        matches!(outcome.error().kind, ErrorKind::Unrecovered(fault) if fault.kind == FaultKind::BadFormat)
    );
    assert_eq!(outcome.streamed_content(), "");
}

#[tokio::test]
async fn reasoning_never_stands_in_for_json() {
    let outcome = Scripted::writing(&["Plan.", ""]).run(in_format(question())).await;
    assert!(matches!(outcome.error().kind, ErrorKind::Unrecovered(_)));
}

#[tokio::test]
async fn a_schema_that_the_server_refuses_is_still_checked() {
    let script = Scripted::writing(&["Plan.</think>"])
        .then_failing(Error::new(ErrorKind::Refused, "no such grammar"))
        .then_writing(ANSWER);
    let outcome = script.run(in_format(question())).await;
    assert_eq!(outcome.turn(), ["Plan.", ANSWER, "stop"]);
    assert_eq!(constraints(&outcome), [None, Some(Constraint::Json(schema())), None]);
}

#[tokio::test]
async fn a_format_leaves_the_model_free_to_call() {
    let outcome = Scripted::writing(&[&format!("Plan.</think>{CALL}")]).run(in_format(task())).await;
    assert_eq!(outcome.turn(), ["Plan.", "", "tool_calls"]);

    let outcome = Scripted::writing(&["Plan.</think>Two.", ANSWER]).run(in_format(task())).await;
    assert_eq!(outcome.turn(), ["Plan.", ANSWER, "stop"]);
    assert_eq!(constraints(&outcome), [None, Some(Constraint::Json(schema()))]);
}

#[tokio::test]
async fn json_object_takes_any_object_and_nothing_else() {
    let mut request = question();
    request.format = Format::JsonObject;
    let outcome = Scripted::writing(&["Plan.</think>", "[1]", r#"{"a": [1]}"#]).run(request).await;
    assert_eq!(outcome.turn(), ["Plan.", r#"{"a": [1]}"#, "stop"]);
}

#[tokio::test]
async fn markers_inside_a_json_answer_stay_in_it() {
    let answer = json!({"count": 1, "note": format!("</think> and {CALL}")}).to_string();
    let outcome = Scripted::writing(&["Plan.</think>", &answer]).run(in_format(question())).await;
    assert_eq!(outcome.turn(), ["Plan.", &answer, "stop"]);
}

#[tokio::test]
async fn a_cut_answer_says_so() {
    let mut request = in_format(question());
    request.max_tokens = Some(6);
    let outcome = Scripted::writing(&["ab</think>", ANSWER]).run(request).await;
    assert_eq!(outcome.turn(), ["ab", r#"{"co"#, "length"]);
}
