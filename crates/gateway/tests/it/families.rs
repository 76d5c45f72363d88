//! In every family, a constrained or continued answer begins where the model's own would.

use serde_json::{Value, json};
use truetoken_testkit::{Reply, Request, SPECIMENS, Server, Specimen, Upstream};
use truetoken_turn::{ModeChoice, Policy};

use crate::rig::*;

async fn rig(specimen: &Specimen) -> Rig {
    println!("== {}", specimen.model);
    let upstream = Upstream::of(Server::Vllm).model(specimen.toy()).names(&[specimen.model]).start();
    let mut policy = Policy::default();
    policy.defaults.thinks = Some(true);
    Rig::with(connector(&upstream, ModeChoice::Tokens), upstream, policy).await
}

fn writes(specimen: &Specimen, text: &str) -> Reply {
    Reply::writes(text).ended_by(specimen.end_after_answer)
}

/// What stands between the specimen's reasoning and its answer.
fn lead_to_answer(specimen: &Specimen) -> &'static str {
    specimen.answer.split_once("Plan.").unwrap().1.split_once("Hi.").unwrap().0
}

fn after_reasoning(sent: &Request) -> &str {
    sent.prompt.rsplit_once("Plan.").unwrap().1
}

#[tokio::test]
async fn a_format_binds_the_answer_at_once_and_in_a_retry() {
    let format = json!({"type": "json_object"});
    for specimen in SPECIMENS {
        let rig = rig(specimen).await;
        // With tools, the first answer is free.
        for fields in
            [json!({"response_format": format}), json!({"response_format": format, "tools": [glob()]})]
        {
            let answer =
                rig.chat(&question(fields), [specimen.answer, "{}"].map(|text| writes(specimen, text))).await;
            assert_eq!(
                [&answer.message()["reasoning_content"], &answer.message()["content"]],
                ["Plan.", "{}"]
            );
            assert_eq!(after_reasoning(&answer.sent[1]), lead_to_answer(specimen));
            assert!(answer.sent[1].schema().is_some());
        }
    }
}

#[tokio::test]
async fn a_spent_budget_leads_to_the_answer() {
    for specimen in SPECIMENS {
        let rig = rig(specimen).await;
        let up_to_reasoning = &specimen.answer[..specimen.answer.find("Plan.").unwrap()];
        let budget = rig.upstream.encode(up_to_reasoning).len() + 40;
        let endless = format!("{up_to_reasoning}Plan.{}", "x".repeat(200));
        rig.upstream.script(move |sent| match sent.number {
            0 => writes(specimen, &endless),
            _ if sent.prompt.ends_with('x') => writes(specimen, &"x".repeat(200)),
            _ => writes(specimen, "Hi."),
        });
        let body = question(json!({"thinking": {"type": "enabled", "budget_tokens": budget}}));
        let request = rig.client.post(format!("{}/v1/chat/completions", rig.url)).json(&body);
        let reply: Value = request.send().await.unwrap().json().await.unwrap();
        assert_eq!(reply["choices"][0]["message"]["content"], "Hi.", "{reply}");
        assert!(reply["choices"][0]["message"]["reasoning_content"].as_str().unwrap().len() <= budget);
        let last = rig.upstream.requests().pop().unwrap();
        assert_eq!(after_reasoning(&last).trim_start_matches('x'), lead_to_answer(specimen));
    }
}

#[tokio::test]
async fn a_prefill_keeps_the_whitespace_at_its_end_and_none_is_sent_back() {
    for specimen in SPECIMENS {
        let rig = rig(specimen).await;
        let messages =
            json!([{"role": "user", "content": "Go."}, {"role": "assistant", "content": "Answer: \n"}]);
        // With a stop string, the upstream is asked for a stream.
        let answer =
            rig.chat(&json!({"messages": messages, "stop": ["END"]}), [writes(specimen, "été")]).await;
        assert!(answer.sent[0].prompt.ends_with("Answer: \n"), "{:?}", answer.sent[0].prompt);
        assert_eq!(answer.message()["content"], "été");
    }
}
