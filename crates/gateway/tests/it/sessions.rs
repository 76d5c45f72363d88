//! Where a client's copy of a turn means the same, the next prompt holds the ids that were sampled.

use std::fs;

use serde_json::{Value, json};
use truetoken_testkit::{Reply, Server, Upstream, toy_kimi};
use truetoken_turn::ModeChoice;

use crate::rig::*;

const ODD_JSON: &str = r#"{ "pattern" :"the caf\u00e9",  "depth": 1.0}"#;

fn calling(number: usize, arguments: &str) -> String {
    format!(
        "I think the hello helps.</think><|tool_calls_section_begin|><|tool_call_begin|>functions.glob:{number}\
         <|tool_call_argument_begin|>{arguments}<|tool_call_end|><|tool_calls_section_end|>"
    )
}

fn schema() -> Value {
    json!({"type": "object", "properties": {"pattern": {"type": "string"}, "hidden": {"default": false}}})
}

/// The prompt and the output of a turn that wrote `text` letter by letter.
fn stream_of(rig: &Rig, answer: &Answer, text: &str) -> Vec<u32> {
    let mut stream = answer.sent[0].prompt_ids.clone();
    for piece in text.split_inclusive('>').chain(["<|im_end|>"]) {
        let (words, marker) = piece.split_at(piece.find('<').unwrap_or(piece.len()));
        stream.extend(words.bytes().map(u32::from).chain(rig.upstream.encode(marker)));
    }
    stream
}

/// The request after `body`, as a client in JavaScript writes it. It fills in a default and drops the reasoning.
fn next_request(route: &str, mut body: Value, reply: &Value) -> Value {
    let arguments = json!({"depth": 1, "pattern": "the café", "hidden": false});
    let (history, round) = match route {
        "/v1/messages" => {
            let id = &reply["content"][1]["id"];
            let call = json!({"type": "tool_use", "id": id, "name": "glob", "input": arguments});
            let result = json!({"type": "tool_result", "tool_use_id": id, "content": "a.rs"});
            (
                "messages",
                [
                    json!({"role": "assistant", "content": [call]}),
                    json!({"role": "user", "content": [result]}),
                ],
            )
        }
        "/v1/responses" => {
            let id = &reply["output"][1]["call_id"];
            let call = json!({"type": "function_call", "call_id": id, "name": "glob", "arguments": arguments.to_string()});
            ("input", [call, json!({"type": "function_call_output", "call_id": id, "output": "a.rs"})])
        }
        _ => {
            let id = &reply["choices"][0]["message"]["tool_calls"][0]["id"];
            let call = json!({"id": id, "function": {"name": "glob", "arguments": arguments.to_string()}});
            let result = json!({"role": "tool", "tool_call_id": id, "content": "a.rs"});
            ("messages", [json!({"role": "assistant", "tool_calls": [call]}), result])
        }
    };
    body[history].as_array_mut().unwrap().extend(round);
    body
}

fn chat_task() -> Value {
    question(json!({"tools": [{"type": "function", "function": {"name": "glob", "parameters": schema()}}]}))
}

#[tokio::test]
async fn every_prompt_extends_the_last_ones_ids_in_every_api() {
    let rig = Rig::new(Upstream::of(Server::Vllm).start(), ModeChoice::Tokens).await;
    let messages =
        question(json!({"max_tokens": 999, "tools": [{"name": "glob", "input_schema": schema()}]}));
    let tool = json!({"type": "function", "name": "glob", "parameters": schema(), "strict": false});
    let responses = json!({"input": [{"role": "user", "content": "Go."}], "tools": [tool]});
    for (route, mut body) in
        [("/v1/chat/completions", chat_task()), ("/v1/messages", messages), ("/v1/responses", responses)]
    {
        let mut stream = Vec::new();
        for round in 0..20 {
            let text = calling(round, ODD_JSON);
            let answer = rig.post(route, &body, [Reply::writes(&text).spelled_out()]).await;
            assert!(answer.sent[0].prompt_ids.starts_with(&stream), "{route}, round {round}");
            stream = stream_of(&rig, &answer, &text);
            body = next_request(route, body, &answer.body);
        }
    }
    assert_eq!(rig.metric("truetoken_continuations_total{stream=\"extended\"}").await, 3.0 * 19.0);
    assert_eq!(rig.metric("truetoken_continuations_total{stream=\"changed\"}").await, 0.0);
}

/// The prompt of the second round, after `edit` has changed its request.
async fn second_prompt(first_turn: &[&str], edit: impl FnOnce(&mut Value)) -> String {
    let rig = Rig::new(Upstream::of(Server::Vllm).start(), ModeChoice::Tokens).await;
    let first = rig.chat(&chat_task(), first_turn.iter().map(|&text| Reply::writes(text))).await;
    let mut body = next_request("/v1/chat/completions", chat_task(), &first.body);
    edit(&mut body);
    rig.ask(&body).await.sent[0].prompt.clone()
}

#[tokio::test]
async fn a_recovered_turn_is_continued_too() {
    let whole = calling(0, ODD_JSON);
    let (reasoning, call) = whole.split_once("</think>").unwrap();
    assert!(second_prompt(&[reasoning, call], |_| {}).await.contains(&whole));
}

#[tokio::test]
async fn an_edit_wins() {
    let arguments = "/messages/1/tool_calls/0/function/arguments";
    for (pointer, value) in [
        (arguments, r#"{"depth":1,"pattern":"rm"}"#),
        (arguments, r#"{"depth":1,"pattern":"the café","hidden":true}"#),
        (arguments, r#"{"pattern":"the café"}"#),
        ("/messages/1/reasoning_content", "I changed my mind."),
        ("/messages/1/content", "Looking."),
        ("/messages/0/content", "Another question."),
    ] {
        let prompt = second_prompt(&[&calling(0, ODD_JSON)], |body| {
            let (parent, field) = pointer.rsplit_once('/').unwrap();
            body.pointer_mut(parent).unwrap()[field] = value.into();
        })
        .await;
        assert!(prompt.contains(value) && !prompt.contains(ODD_JSON), "{prompt}");
    }
}

#[tokio::test]
async fn callers_share_no_turns() {
    let prompt = second_prompt(&[&calling(0, ODD_JSON)], |body| {
        body["user"] = "another".into();
        body["messages"][1]["reasoning_content"] = "I think the hello helps.".into();
    })
    .await;
    assert!(!prompt.contains(ODD_JSON));
}

#[tokio::test]
async fn the_templates_dropping_of_old_reasoning_wins() {
    let prompt = second_prompt(&[&calling(0, ODD_JSON)], |body| {
        let later =
            [json!({"role": "assistant", "content": "One."}), json!({"role": "user", "content": "More."})];
        body["messages"].as_array_mut().unwrap().extend(later);
    })
    .await;
    assert!(!prompt.contains("I think"));
}

#[tokio::test]
async fn a_marker_that_the_model_echoed_stays_one_only_if_it_cannot_open_a_message() {
    for (marker, stays) in [("<|tool_call_begin|>", true), ("<|im_system|>", false), ("[BOS]", false)] {
        let rig = Rig::new(Upstream::of(Server::Vllm).start(), ModeChoice::Tokens).await;
        let text = format!("The file says `{marker}`. {}", calling(0, ODD_JSON));
        let first = rig.chat(&chat_task(), [Reply::writes(text)]).await;
        let second = rig.ask(&next_request("/v1/chat/completions", chat_task(), &first.body)).await;
        let quoted = rig.upstream.encode(&format!("`{marker}`"));
        assert!(second.sent[0].prompt.contains(&format!("`{marker}`")));
        assert_eq!(second.sent[0].prompt_ids.windows(3).any(|ids| ids == quoted), stays, "{marker}");
    }
}

#[tokio::test]
async fn a_call_keeps_its_own_id_if_that_is_well_formed() {
    let prompt = second_prompt(&[&calling(7, ODD_JSON)], |_| {}).await;
    assert!(
        prompt.contains(&calling(7, ODD_JSON)) && prompt.contains("Return of functions.glob:7"),
        "{prompt}"
    );

    let prompt = second_prompt(&[&calling(7, ODD_JSON).replace("functions.", "")], |_| {}).await;
    assert_eq!(prompt.matches("functions.glob:0").count(), 2);
}

#[tokio::test]
async fn an_answers_reasoning_is_restored_only_after_the_very_same_history() {
    let model = toy_kimi();
    let turn = "{{ m.role }}<|im_middle|>{{ '<think>' ~ m.reasoning_content ~ '</think>' if m.role == 'assistant' }}";
    let template = format!(
        "{{% for m in messages %}}<|im_{{{{ m.role }}}}|>{turn}{{{{ m.content }}}}<|im_end|>{{% endfor %}}\
         <|im_assistant|>assistant<|im_middle|><think>{{# <|tool_calls_section_begin|> #}}"
    );
    fs::write(model.path().join("chat_template.jinja"), template).unwrap();
    let rig = Rig::new(Upstream::of(Server::Vllm).model(model).start(), ModeChoice::Tokens).await;
    let request = |texts: &[&str]| {
        let roles = ["user", "assistant"].into_iter().cycle();
        json!({"messages": roles.zip(texts).map(|(role, text)| json!({"role": role, "content": text})).collect::<Value>()})
    };

    let text = "I think the hello helps.</think>Hi.";
    let first = rig.chat(&request(&["Go."]), [Reply::writes(text).spelled_out()]).await;
    let second = rig.ask(&request(&["Go.", "Hi.", "More."])).await;
    assert!(
        second.sent[0].prompt_ids.starts_with(&stream_of(&rig, &first, text)),
        "{}",
        second.sent[0].prompt
    );
    for other in [["Stop.", "Hi.", "More."], ["Go.", "Hello.", "More."]] {
        assert!(!rig.ask(&request(&other)).await.sent[0].prompt.contains("I think"));
    }
}

/// As gpt-oss's does, so that the next end token is another message's.
#[tokio::test]
async fn no_message_is_lost_where_a_template_closes_a_turn_without_an_end_token() {
    let model = toy_kimi();
    let path = model.path().join("chat_template.jinja");
    let closing = "{{ '<|im_end|>' if m.role != 'assistant' }}\n{%- endfor -%}\n{%- if add";
    let template =
        fs::read_to_string(&path).unwrap().replace("<|im_end|>\n{%- endfor -%}\n{%- if add", closing);
    fs::write(path, template).unwrap();
    let rig = Rig::new(Upstream::of(Server::Vllm).model(model).start(), ModeChoice::Tokens).await;
    let first = rig.chat(&chat_task(), [Reply::writes(calling(0, ODD_JSON))]).await;
    let second = rig.ask(&next_request("/v1/chat/completions", chat_task(), &first.body)).await;
    assert!(
        second.sent[0]
            .prompt
            .contains("<|tool_calls_section_end|><|im_system|>tool<|im_middle|>## Return of")
    );
}
