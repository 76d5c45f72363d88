//! A prompt that is not the model's own gets the fix for its cause.

use serde_json::{Value, json};
use truetoken_codec::{Codec, Conversation, Message, Quoting, Tool};
use truetoken_testkit::{Request, Server, Upstream, toy_kimi};

use crate::rig::*;

/// A vLLM whose `/tokenize` renders a conversation after `change`, and adds `shift` to every id.
async fn probe_vllm(change: fn(&mut Message), shift: u32) -> Value {
    let codec = Codec::open(toy_kimi().path(), None).unwrap();
    let setup = Upstream::of(Server::Vllm).answering("/tokenize", move |request| {
        let ids = match request.body["prompt"].as_str() {
            Some(text) => codec.tokenizer().unwrap().encode(text).unwrap(),
            None => codec.render(&conversation(request, change), Quoting::Reference).unwrap().ids,
        };
        json!({"tokens": ids.iter().map(|id| id + shift).collect::<Value>()}).to_string()
    });
    probe_with_files(&started(setup, |_, _| None), &["template"]).await
}

fn conversation(request: &Request, change: fn(&mut Message)) -> Conversation {
    let mut conversation = Conversation::default();
    for message in request.messages() {
        conversation.messages.push(Message::from_json(message.as_object().unwrap().clone()).unwrap());
    }
    conversation.messages.iter_mut().for_each(change);
    let tools = request.body["tools"].as_array().into_iter().flatten();
    conversation.tools = tools.cloned().filter_map(Tool::new).collect();
    conversation
}

#[tokio::test]
async fn the_models_own_prompt_passes() {
    assert_eq!(check(&probe_vllm(|_| {}, 0).await, "template")["result"], "pass");
}

#[tokio::test]
async fn a_template_that_drops_reasoning_is_shown_where_it_differs() {
    let report = probe_vllm(|message| message.reasoning = None, 0).await;
    let finding = sole(&report, "wrong-template");
    assert_says(&finding["evidence"], "<think>I should");
    assert_says(&finding["fix"], "without `--chat-template`");
    assert_eq!(finding["serve"]["covers"], "yes");
}

#[tokio::test]
async fn another_vocabulary_is_no_matter_of_templates_or_of_the_gateway() {
    let report = probe_vllm(|_| {}, 1).await;
    let finding = sole(&report, "wrong-template");
    assert_says(&finding["cause"], "another model's tokenizer");
    assert_eq!(finding["serve"]["covers"], "no");
}
