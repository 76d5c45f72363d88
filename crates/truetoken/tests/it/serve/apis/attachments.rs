//! A PDF or an image in a tool's result never ends a conversation: the model gets it, or a note in its place.

use serde_json::{Value, json};
use truetoken_testkit::{Request, Server};

use super::{MESSAGES, PDF, PICTURE, QUESTION, RESPONSES, json_of, post, sent, user};
use crate::serve::rig::{Mode, Rig};
use crate::serve::script::{GREETING, writes};

/// A history whose last call has read a file, and where its messages are.
struct History {
    route: &'static str,
    field: &'static str,
    messages: Vec<Value>,
}

impl History {
    /// `results` are the blocks of the user's message that follows the call.
    fn in_messages(results: Value) -> Self {
        let call = json!({"type": "tool_use", "id": "1", "name": "read", "input": {}});
        let messages = vec![user(QUESTION), json!({"role": "assistant", "content": [call]}), user(results)];
        Self { route: MESSAGES, field: "messages", messages }
    }

    fn in_responses(part: Value) -> Self {
        let call = json!({"type": "function_call", "call_id": "1", "name": "read", "arguments": "{}"});
        let result = json!({"type": "function_call_output", "call_id": "1", "output": [part]});
        Self { route: RESPONSES, field: "input", messages: vec![user(QUESTION), call, result] }
    }

    /// Asks for the next turn, and for one more after the user has spoken again.
    fn go_on(mut self, rig: &Rig) -> [Request; 2] {
        let next = sent(rig, self.route, &json!({self.field: self.messages}));
        self.messages.extend([json!({"role": "assistant", "content": "Hi."}), user("Go on.")]);
        [next, sent(rig, self.route, &json!({self.field: self.messages}))]
    }
}

fn base64_block(kind: &str, media_type: &str) -> Value {
    json!({"type": kind, "source": {"type": "base64", "media_type": media_type, "data": "AAAA"}})
}

fn result(content: Value) -> Value {
    json!({"type": "tool_result", "tool_use_id": "1", "content": content})
}

fn histories_with_a_pdf() -> Vec<History> {
    let document = base64_block("document", "application/pdf");
    vec![
        // As Claude Code's Read tool sends it.
        History::in_messages(json!([result("PDF file read: a.pdf".into()), document])),
        History::in_messages(json!([result(json!([document]))])),
        History::in_responses(json!({"type": "input_file", "file_data": PDF})),
    ]
}

fn histories_with_an_image() -> Vec<History> {
    vec![
        History::in_messages(json!([result(json!([base64_block("image", "image/png")]))])),
        History::in_responses(json!({"type": "input_image", "image_url": PICTURE})),
    ]
}

#[track_caller]
fn assert_noted(rig: &Rig, histories: Vec<History>, note: &str) {
    for history in histories {
        let counted = rig.repairs("request-rejected");
        for request in history.go_on(rig) {
            let shown = format!("{}{}", request.prompt, request.body);
            assert!(shown.contains(note) && !shown.contains("AAAA"), "{shown}");
        }
        assert_eq!(rig.repairs("request-rejected"), counted + 2.0);
    }
}

#[track_caller]
fn assert_sent_on(rig: &Rig, histories: Vec<History>, url: &str) {
    let counted = rig.repairs("request-rejected");
    for request in histories.into_iter().flat_map(|history| history.go_on(rig)) {
        assert_eq!(request.body.to_string().matches(url).count(), 1, "{}", request.body);
    }
    assert_eq!(rig.repairs("request-rejected"), counted);
}

#[test]
fn a_pdf_becomes_a_note_where_the_server_takes_no_files() {
    for server in [Server::Vllm, Server::Sglang, Server::LlamaCpp] {
        for mode in [Mode::Tokens, Mode::Chat] {
            assert_noted(&Rig::new(mode, server, &[]), histories_with_a_pdf(), "[Note: a file");
        }
    }
    assert_noted(&Rig::new(Mode::Chat, Server::Moonshot, &[]), histories_with_a_pdf(), "[Note: a file");
}

#[test]
fn a_pdf_reaches_a_host_that_takes_files() {
    for server in [Server::OpenRouter, Server::OpenAi] {
        assert_sent_on(&Rig::new(Mode::Chat, server, &[]), histories_with_a_pdf(), PDF);
    }
}

#[test]
fn an_image_becomes_a_note_where_there_is_no_way_for_it() {
    let rig = Rig::new(Mode::Tokens, Server::LlamaCpp, &[]);
    assert_noted(&rig, histories_with_an_image(), "[Note: an image");
}

#[test]
fn an_image_reaches_a_chat_api() {
    for server in [Server::Vllm, Server::Sglang, Server::OpenRouter, Server::Moonshot] {
        assert_sent_on(&Rig::new(Mode::Chat, server, &[]), histories_with_an_image(), PICTURE);
    }
}

#[test]
fn a_pdf_that_the_user_is_asking_about_is_refused() {
    let body = json!({"messages": [user([base64_block("document", "application/pdf")])]});
    for rig in Rig::each_mode(&[]) {
        let error = json_of(&post(&rig, MESSAGES, &body, writes(GREETING)), 400);
        assert!(error["error"]["message"].as_str().unwrap().contains("has a file"), "{error}");
    }
}
