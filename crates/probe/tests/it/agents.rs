//! The checks of what agents need beyond a short chat. Each planted fault gets its finding, and no other, in at least
//! 99 of 100 seeded runs, while the model also strays in one turn of ten.

use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde_json::{Value, json};
use truetoken_testkit::{Reply, Request, Server, Turn, Upstream};

use crate::rig::*;

type Fault = fn(&Request, Turn, &mut StdRng) -> Option<Reply>;

/// Gives the last run's finding.
async fn caught(check: &str, kind: &str, fault: Fault) -> Value {
    let upstream = capable(Server::Vllm);
    let mut findings = Vec::new();
    for seed in 0..100 {
        let mut chance = StdRng::seed_from_u64(seed);
        plant_with_cache(&upstream, move |request, turn| {
            let planted = fault(request, turn.clone(), &mut chance);
            planted.or_else(|| stray(request, turn).filter(|_| chance.random_bool(0.1)))
        });
        let mut options = only(&[check]);
        options.long_prompt_tokens = 1000.try_into().ok();
        let report = seeded_run(&upstream, options).await;
        if kinds(&report) == [kind] {
            findings.push(report["findings"][0].clone());
        }
    }
    println!("{check}: {kind} in {} of 100", findings.len());
    assert!(findings.len() >= 99, "{} of 100", findings.len());
    findings.pop().unwrap()
}

/// The one finding of one run.
async fn found(
    check: &str,
    kind: &str,
    fault: impl FnMut(&Request, Turn) -> Option<Reply> + Send + 'static,
) -> Value {
    let upstream = capable(Server::Vllm);
    plant_with_cache(&upstream, fault);
    sole(&json(&report(&upstream, only(&[check])).await), kind).clone()
}

fn has_image(request: &Request) -> bool {
    request.messages()[0]["content"].is_array()
}

fn is_long(request: &Request) -> bool {
    request.messages()[0]["content"].as_str().is_some_and(|text| text.len() > 2000)
}

fn has_many_tools(request: &Request) -> bool {
    request.body["tools"].get(19).is_some()
}

/// Right one time in ten, as one pair of the ten is.
fn guess(turn: Turn, chance: &mut StdRng) -> Reply {
    if chance.random_bool(0.1) { turn.written() } else { saying("White over grey.", turn) }
}

#[tokio::test]
async fn an_image_that_is_dropped() {
    let finding = caught("image", "lost-image", |request, turn, chance| {
        let text_alone = json!([{"role": "user", "content": request.messages()[0]["content"][1]["text"]}]);
        has_image(request).then(|| guess(turn, chance).prompted_with(text_alone.to_string().len() / 4))
    });
    assert_says(&finding.await["evidence"], "the image took the prompt from");
}

#[tokio::test]
async fn an_image_that_takes_tokens_but_is_not_seen() {
    let finding = caught("image", "lost-image", |request, turn, chance| {
        has_image(request).then(|| guess(turn, chance))
    });
    assert_says(&finding.await["symptom"], "cannot say what a plain image shows");
}

#[tokio::test]
async fn a_model_without_vision_may_refuse_an_image_unless_the_server_says_that_it_sees() {
    let refusal = |request: &Request, _| has_image(request).then(|| Reply::error(500, "unknown part"));
    let report = json(&report(&faulty(Server::OpenAi, refusal), only(&["image"])).await);
    assert_eq!((kinds(&report).len(), &check(&report, "image")["result"]), (0, &json!("not-applicable")));

    let props = json!({"modalities": {"vision": true}}).to_string();
    let sighted =
        started(Upstream::of(Server::LlamaCpp).answering("/props", move |_| props.clone()), refusal);
    let report = json(&crate::rig::report(&sighted, only(&["image"])).await);
    assert_says(&sole(&report, "lost-image")["fix"], "--mmproj");
}

#[tokio::test]
async fn a_format_that_is_ignored_in_half_of_the_turns() {
    let finding = caught("json-format", "bad-format", |request, turn, chance| {
        (request.body["response_format"].is_object() && chance.random_bool(0.5))
            .then(|| saying("Paris", turn))
    });
    assert_says(&finding.await["evidence"], "it is not JSON");
}

#[tokio::test]
async fn json_that_breaks_its_schema_or_lands_in_the_reasoning_or_is_declined() {
    let in_format = |request: &Request| request.body["response_format"].is_object();
    let off_schema = found("json-format", "bad-format", move |request, turn| {
        in_format(request).then(|| saying(r#"{"city": "Paris"}"#, turn))
    });
    assert_says(&off_schema.await["evidence"], "is_capital");
    let in_reasoning = found("json-format", "bad-format", move |request, turn| {
        in_format(request).then(|| Turn { reasoning: Some(turn.content), ..Turn::default() }.delivered())
    });
    assert_says(&in_reasoning.await["cause"], "do not work together");

    let declines = faulty(Server::OpenAi, move |request, _| {
        in_format(request).then(|| Reply::error(400, "response_format is not supported"))
    });
    assert!(report(&declines, only(&["json-format"])).await.passed());
}

#[tokio::test]
async fn a_long_prompt_that_is_cut_to_its_second_half() {
    let finding = found("long-prompt", "lost-context", |request, _| {
        let prompt = request.messages()[0]["content"].as_str().filter(|_| is_long(request))?;
        let mut cut = request.clone();
        cut.body["messages"][0]["content"] = prompt[prompt.len() / 2..].into();
        Some(Turn::for_request(&cut).written().prompted_with(500))
    });
    assert_says(&finding.await["evidence"], "was counted as 500 tokens");
}

#[tokio::test]
async fn a_long_prompt_whose_middle_the_model_cannot_use() {
    let finding = caught("long-prompt", "lost-context", |request, turn, _| {
        let codes: Vec<_> = turn.content.split(", ").collect();
        is_long(request).then(|| saying(&format!("{} and {}", codes[0], codes[2]), turn.clone()))
    });
    let finding = finding.await;
    assert_says(&finding["evidence"], "at the middle;");
    assert_says(&finding["fix"], "--kv-cache-dtype");
}

#[tokio::test]
async fn a_model_that_misses_facts_in_a_short_prompt_too_has_no_fault_and_costs_no_more() {
    let upstream = capable(Server::Vllm);
    plant(&upstream, stray);
    let report = json(&report(&upstream, only(&["long-prompt", "image"])).await);
    assert_eq!(kinds(&report), [""; 0]);
    assert_eq!(upstream.requests().iter().filter(|request| is_long(request)).count(), 4);
}

#[tokio::test]
async fn a_cache_that_never_hits() {
    let finding = caught("prefix-cache", "cache-miss", |_, turn, _| Some(turn.written().cached(3)));
    assert_says(&finding.await["evidence"], "the second turn found 3 of the first turn's");
}

#[tokio::test]
async fn an_agents_tools_that_are_refused() {
    let finding = found("agent-prompt", "agent-prompt", |request, _| {
        has_many_tools(request).then(|| Reply::error(400, "$ref is not supported"))
    });
    assert_says(&finding.await["cause"], "but not an agent's");
}

#[tokio::test]
async fn an_agents_tools_that_never_reach_the_model() {
    let finding = caught("agent-prompt", "agent-prompt", |request, turn, _| {
        has_many_tools(request).then(|| saying("I have no tools.", turn))
    });
    assert_says(&finding.await["symptom"], "calls no tool");
}

#[tokio::test]
async fn a_messages_api_that_ends_the_turn_on_a_call() {
    let finding = caught("messages-api", "messages-api", |request, turn, _| {
        (request.route == "/v1/messages").then(|| turn.written().labelled("end_turn"))
    });
    let finding = finding.await;
    assert_says(&finding["evidence"], "`stop_reason` disagrees");
    assert_says(&finding["curl"], "/v1/messages -H 'Content-Type: application/json' -H 'anthropic-version: ");
    assert_eq!(finding["serve"]["covers"], "yes");
}

#[tokio::test]
async fn a_responses_api_whose_streams_finish_no_item() {
    let finding = caught("responses-api", "responses-api", |request, turn, _| {
        (request.route == "/v1/responses").then(|| turn.written().without_events("response.output_item.done"))
    });
    assert_eq!(finding.await["streaming_only"], true);
}

#[tokio::test]
async fn each_event_that_a_client_needs_is_missed() {
    let omissions = [
        ("messages-api", "message_start", "does not begin with"),
        ("messages-api", "content_block_start", "belongs to no block"),
        ("messages-api", "content_block_stop", "gets no `content_block_stop`"),
        ("messages-api", "message_delta", "no standard `stop_reason`"),
        ("messages-api", "message_stop", "no `message_stop`"),
        ("responses-api", "response.completed", "no `response.completed`"),
    ];
    for (api, event, evidence) in omissions {
        let finding = found(api, api, move |_, turn| Some(turn.written().without_events(event))).await;
        assert_says(&finding["evidence"], evidence);
    }
}

#[tokio::test]
async fn a_fault_is_the_apis_own_only_if_chat_is_spared() {
    for api in ["messages-api", "responses-api"] {
        found(api, api, |request, turn| leaked(turn).filter(|_| !request.is_chat())).await;
        found(api, api, |request, turn| (!request.is_chat()).then(|| saying("No tools.", turn))).await;
        found(api, "markers-leak", |_, turn| leaked(turn)).await;
    }
}

#[tokio::test]
async fn a_result_goes_back_under_its_calls_id() {
    for mode in [false, true] {
        let upstream = capable(Server::Vllm);
        assert!(report(&upstream, only(&["messages-api", "responses-api"])).await.passed());
        let requests = upstream.requests();
        let last_rounds: Vec<_> = requests
            .iter()
            .filter(|request| {
                !request.is_chat() && request.is_streamed() == mode && request.messages().len() == 5
            })
            .collect();
        assert_eq!(last_rounds.len(), 8);
        for request in last_rounds {
            let [.., turn, result] = request.messages() else { unreachable!() };
            assert_eq!(turn["tool_calls"][0]["id"], result["tool_call_id"]);
            assert_eq!(turn["tool_calls"][0]["function"]["arguments"], r#"{"path":"src/main.rs"}"#);
        }
    }
}

#[tokio::test]
async fn however_a_host_says_that_it_lacks_an_api_the_run_goes_on() {
    let answers = [
        Reply::error(404, "Not Found"),
        Reply::error(401, "x-api-key is required"),
        Reply::error(500, "No such handler"),
        Reply::error(503, "No backend"),
        Reply::json(200, &json!({"status": "ok"})),
        Reply::bytes(200, "text/html", "<html>Welcome</html>"),
    ];
    for answer in answers {
        let upstream = faulty(Server::OpenAi, move |request, _| (!request.is_chat()).then(|| answer.clone()));
        let report = json(&report(&upstream, only(&["messages-api", "responses-api"])).await);
        assert_eq!(report["passed"], true);
        assert_eq!(check(&report, "responses-api")["result"], "not-applicable");
        assert_eq!(upstream.requests().iter().filter(|request| !request.is_chat()).count(), 2);
    }
}
