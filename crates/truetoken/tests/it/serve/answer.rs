//! Reads a reply as the strictest client would. Every test's replies pass these checks.

use reqwest::header::HeaderMap;
use serde_json::{Value, json};
use truetoken_testkit::Request;

/// A reply of the gateway's, streamed or not.
#[derive(Default)]
pub(super) struct Answer {
    pub(super) status: u16,
    pub(super) headers: HeaderMap,
    pub(super) body: String,
    pub(super) is_streamed: bool,
    pub(super) reasoning: String,
    pub(super) content: String,
    pub(super) calls: Vec<Value>,
    pub(super) finish: String,
    pub(super) usage: Value,
    pub(super) error: Value,
    /// What the upstream was asked on the way.
    pub(super) sent: Vec<Request>,
}

impl Answer {
    /// Fills in the turn from the body.
    pub(super) fn read(mut self) -> Self {
        println!("<- {} {:.2000}", self.status, self.body);
        let body = self.body.clone();
        if self.is_streamed && self.status == 200 {
            assert!(self.headers["content-type"].as_bytes().starts_with(b"text/event-stream"));
            self.read_stream(&body);
        } else {
            self.read_whole(&serde_json::from_str(&body).expect("a JSON body"));
        }
        if self.error.is_null() {
            assert!(
                ["stop", "length", "tool_calls", "content_filter"].contains(&&*self.finish),
                "{}",
                self.finish
            );
            assert_eq!(self.finish == "tool_calls", !self.calls.is_empty());
        } else {
            assert!(self.error["message"].is_string() && self.error["type"].is_string(), "{}", self.error);
            assert!(self.finish.is_empty() && self.calls.is_empty(), "an error came with a finished turn");
        }
        self
    }

    fn read_whole(&mut self, body: &Value) {
        self.error = body["error"].clone();
        assert_eq!(self.status == 200, self.error.is_null());
        if self.status == 200 {
            let choice = &body["choices"][0];
            assert_eq!([&body["object"], &choice["message"]["role"]], ["chat.completion", "assistant"]);
            self.take(&choice["message"], &choice["finish_reason"]);
            self.usage = body["usage"].clone();
        }
    }

    fn read_stream(&mut self, body: &str) {
        let lines = body.lines().filter(|line| !line.is_empty() && !line.starts_with(':'));
        let mut data: Vec<_> = lines.map(|line| line.strip_prefix("data: ").expect("a data line")).collect();
        let is_done = data.pop_if(|last| *last == "[DONE]").is_some();
        let events: Vec<Value> =
            data.iter().map(|data| serde_json::from_str(data).expect("a JSON event")).collect();
        for event in &events {
            assert!(self.error.is_null() && self.usage.is_null(), "an event came after the last");
            if event["error"].is_object() {
                self.error = event["error"].clone();
                continue;
            }
            assert_eq!([&event["object"], &event["id"]], [&json!("chat.completion.chunk"), &events[0]["id"]]);
            assert_eq!(events[0]["choices"][0]["delta"]["role"], "assistant");
            match event["choices"].as_array().expect("choices").as_slice() {
                [] => self.usage = event["usage"].clone(),
                [choice] => self.take(&choice["delta"], &choice["finish_reason"]),
                _ => panic!("several choices"),
            }
        }
        assert!(is_done || !self.error.is_null(), "no [DONE]");
    }

    /// Adds a message or a delta. The order is reasoning, content, calls, finish.
    fn take(&mut self, message: &Value, finish: &Value) {
        assert!(self.finish.is_empty(), "a delta came after the finish");
        if let Some(text) = message["reasoning_content"].as_str() {
            assert!(
                !text.is_empty() && self.content.is_empty() && self.calls.is_empty(),
                "stray reasoning {text:?}"
            );
            self.reasoning += text;
        }
        if let Some(text) = message["content"].as_str().filter(|text| !text.is_empty()) {
            assert!(self.calls.is_empty(), "content came after a call");
            self.content += text;
        }
        for call in message["tool_calls"].as_array().into_iter().flatten() {
            let (id, arguments) = (text(&call["id"]), text(&call["function"]["arguments"]));
            assert!(
                id.strip_prefix("call_")
                    .is_some_and(|id| id.len() == 24 && id.chars().all(char::is_alphanumeric))
            );
            assert!(self.calls.iter().all(|earlier| earlier["id"] != id), "{id} came twice");
            assert!(serde_json::from_str::<Value>(arguments).is_ok_and(|arguments| arguments.is_object()));
            assert!(call["type"] == "function" && (!self.is_streamed || call["index"] == self.calls.len()));
            self.calls.push(call.clone());
        }
        self.finish = finish.as_str().unwrap_or_default().into();
    }

    /// Reasoning, content, each call as its name and arguments, and the finish reason or `error`.
    pub(super) fn turn(&self) -> [String; 4] {
        let calls =
            self.calls.iter().flat_map(|call| ["name", "arguments"].map(|key| text(&call["function"][key])));
        let finish = if self.error.is_null() { &self.finish } else { "error" };
        [self.reasoning.clone(), self.content.clone(), calls.collect(), finish.into()]
    }

    /// The same without the reasoning, which after a retry depends on what had been streamed.
    pub(super) fn outcome(&self) -> [String; 3] {
        let [_, outcome @ ..] = self.turn();
        outcome
    }

    /// Asserts an error that mentions `cause`, with `status` unless a stream had begun.
    #[track_caller]
    pub(super) fn assert_fails(&self, status: u16, cause: &str) {
        assert!(self.status == status || (self.is_streamed && self.status == 200), "status {}", self.status);
        assert!(!self.error.is_null(), "no error, but {:?}", self.turn());
        assert!(
            self.error.to_string().to_lowercase().contains(&cause.to_lowercase()),
            "no {cause:?} in {}",
            self.error
        );
    }
}

fn text(value: &Value) -> &str {
    value.as_str().expect("a string")
}
