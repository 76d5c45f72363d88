use truetoken_codec::FaultKind;
use truetoken_turn::{Constraint, Error, ErrorKind, Output, Policy, ToolChoice};

use crate::scripted::*;

#[tokio::test]
async fn a_sound_turn_takes_one_job_and_no_repair() {
    let outcome = Scripted::writing(&[&format!("Plan.</think>Looking.{CALL}")]).run(task()).await;
    assert_eq!(outcome.turn(), ["Plan.", "Looking.", "tool_calls"]);
    assert_eq!(outcome.turns_so_far(), [""]);
    assert!(outcome.record().repairs.is_empty() && outcome.record().defects.is_empty());
}

#[tokio::test]
async fn an_empty_turn_goes_on_from_its_own_ids_with_stopping_barred() {
    let outcome = Scripted::writing(&["Plan.</think>", CALL]).run(task()).await;
    assert_eq!(outcome.turn(), ["Plan.", "", "tool_calls"]);
    assert_eq!(outcome.turns_so_far(), ["", "Plan.</think>"]);
    assert_eq!(outcome.asked[1].job.constraint, Some(Constraint::NotBlank));
}

#[tokio::test]
async fn the_log_has_every_attempt_and_the_usage_only_the_delivered_turn() {
    let outcome = Scripted::writing(&["ab</think>", "cd"]).run(question()).await;
    let prompt_tokens = outcome.asked[0].job.prompt.len();
    let usage = outcome.record().usage.as_ref().unwrap();
    // Four letters, `</think>` and the end token.
    assert_eq!([usage.prompt_tokens, usage.completion_tokens], [prompt_tokens, 6]);

    let attempts = &outcome.log.as_ref().unwrap().attempts;
    let faults: Vec<_> = attempts.iter().map(|attempt| attempt.fault.map(|fault| fault.kind)).collect();
    assert_eq!(faults, [Some(FaultKind::EmptyTurn), None]);
    assert_eq!([attempts[0].tokens.completion, attempts[1].tokens.completion], [4, 3]);
    assert_eq!(attempts[1].tokens.prompt, prompt_tokens + 3);
}

#[tokio::test]
async fn markup_that_we_wrote_is_not_recorded_as_chosen() {
    let outcome = Scripted::writing(&["ab", "cd"]).run(question()).await;
    assert_eq!(outcome.turn(), ["ab", "cd", "stop"]);
    let Output::Tokens(tokens) = &outcome.record().output else { panic!("no ids") };
    assert_eq!(tokens.chosen, [true, true, false, true, true, true]);
}

#[tokio::test]
async fn a_call_sketched_in_reasoning_is_not_the_turns_call() {
    let output = format!("I could send {CALL} but I won't.</think>Shall I?");
    let outcome = Scripted::writing(&[&output]).run(task()).await;
    assert_eq!(outcome.turn(), [&format!("I could send {CALL} but I won't."), "Shall I?", "stop"]);
}

#[tokio::test]
async fn a_refused_retry_is_the_turns_error_and_is_in_the_log() {
    let busy = Error::new(ErrorKind::Overloaded, "busy");
    let outcome = Scripted::writing(&["Plan.</think>"]).then_failing(busy).run(task()).await;
    assert_eq!(outcome.error().kind, ErrorKind::Overloaded);
    assert_eq!(outcome.log.unwrap().attempts.len(), 2);
}

#[tokio::test]
async fn the_callers_limit_covers_all_attempts() {
    let mut request = question();
    request.max_tokens = Some(10);
    let outcome = Scripted::writing(&["ab</think>", "cdfgjkmnopq"]).run(request).await;
    assert_eq!(outcome.turn(), ["ab", "cdfgjk", "length"]);
}

#[tokio::test]
async fn a_call_that_breaks_its_schema_is_better_than_a_retry_that_is_cut() {
    let first = format!("Plan.</think>{}", CALL.replace("\"*\"", "7"));
    let mut limited = task();
    limited.max_tokens = Some(60);
    let cut =
        Scripted::writing(&[&first, &format!("{{\"pattern\": \"{}", "x".repeat(60))]).run(limited).await;
    assert_eq!(cut.asked.len(), 2);
    assert_eq!(cut.record().message.tool_calls[0].arguments, r#"{"pattern": 7}"#);
}

#[tokio::test]
async fn only_a_call_under_none_is_sampled_again_without_the_tools() {
    let mut request = task();
    request.tool_choice = ToolChoice::None;
    let mut toolless = request.clone();
    toolless.conversation.tools.clear();
    let expected = Scripted::writing(&["Hm.</think>I cannot."]).run(toolless).await;

    let outcome = Scripted::writing(&[&format!("</think>{CALL}"), "Hm.</think>I cannot."]).run(request).await;
    assert_eq!(outcome.turn(), ["Hm.", "I cannot.", "stop"]);
    assert_ne!(outcome.asked[0].job.prompt, expected.asked[0].job.prompt);
    assert_eq!(outcome.asked[1].job.prompt, expected.asked[0].job.prompt);
    assert!(outcome.record().conversation.tools.is_empty());
}

#[tokio::test]
async fn a_second_call_under_none_is_barred() {
    let mut request = task();
    request.tool_choice = ToolChoice::None;
    let call = format!("Plan.</think>{CALL}");
    let outcome = Scripted::writing(&[&call, &call, "I cannot."]).run(request).await;
    assert_eq!(outcome.turn(), ["Plan.", "I cannot.", "stop"]);
    assert_eq!(outcome.asked[2].job.constraint, Some(Constraint::NoCall));
}

#[tokio::test]
async fn a_loop_is_left_from_before_it_began() {
    let looping = format!("Plan. {}", "Wait. ".repeat(4000));
    let outcome = Scripted::writing(&[&looping, " Done.</think>Hi."]).run(question()).await;
    assert_eq!(outcome.turn()[1..], ["Hi.", "stop"]);
    assert!("Plan. ".starts_with(outcome.turns_so_far()[1]), "{:.40}", outcome.turns_so_far()[1]);
}

#[tokio::test]
async fn under_greedy_sampling_a_loop_is_closed_since_it_would_come_again() {
    let mut request = question();
    request.sampling.temperature = Some(0.0);
    let outcome = Scripted::writing(&[&"Wait. ".repeat(4000), "Hi."]).run(request).await;
    assert_eq!(outcome.turn(), ["Wait. ", "Hi.", "stop"]);
}

#[tokio::test]
async fn without_recovery_a_fault_is_only_recorded() {
    let outcome = Scripted::writing(&["Plan.</think>"]).under(Policy::without_recovery()).run(task()).await;
    assert_eq!(outcome.turn(), ["Plan.", "", "stop"]);
    assert_eq!(outcome.record().defects[0].kind, FaultKind::EmptyTurn);
    assert_eq!(outcome.asked.len(), 1);
}
