//! Asks for a turn in any of the three APIs, and reads the reply into one form.

use reqwest::{Client, RequestBuilder, Response};
use serde_json::{Value, json};

use crate::Turn;

/// One of the gateway's APIs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    /// `/v1/chat/completions`
    Chat,
    /// `/v1/messages`
    Messages,
    /// `/v1/responses`
    Responses,
}

impl Api {
    /// All three.
    pub const ALL: [Self; 3] = [Self::Chat, Self::Messages, Self::Responses];

    /// A request to the gateway at `url`, with one question and the tool `glob`.
    pub fn request(self, client: &Client, url: &str, question: &str, streams: bool) -> RequestBuilder {
        let schema =
            json!({"type": "object", "properties": {"pattern": {"type": "string"}}, "required": ["pattern"]});
        let messages = json!([{"role": "user", "content": question}]);
        let (route, mut body) = match self {
            Self::Chat => {
                let tool = json!({"type": "function", "function": {"name": "glob", "parameters": schema}});
                ("chat/completions", json!({"messages": messages, "tools": [tool]}))
            }
            Self::Messages => {
                let tool = json!({"name": "glob", "input_schema": schema});
                ("messages", json!({"messages": messages, "tools": [tool], "max_tokens": 100_000}))
            }
            Self::Responses => {
                let tool = json!({"type": "function", "name": "glob", "parameters": schema, "strict": false});
                ("responses", json!({"input": messages, "tools": [tool]}))
            }
        };
        body["stream"] = streams.into();
        client.post(format!("{url}/v1/{route}")).json(&body)
    }
}

/// All that a client was told of a turn.
#[derive(Debug, Default)]
pub struct Heard {
    /// The text and the calls, as far as they came.
    pub turn: Turn,
    /// Each call's id.
    pub call_ids: Vec<String>,
    /// The error that the reply ended in. Without one, it ended as a finished turn.
    pub error: Option<String>,
    endings: usize,
}

impl Heard {
    /// Reads a reply to its end. Panics unless it ends once, in a finish or an error of its API's shape.
    pub async fn read(api: Api, response: Response) -> Self {
        let status = response.status();
        let is_stream = response.headers()["content-type"] == "text/event-stream";
        let body = response.text().await.expect("a reply that ends");
        let mut heard = Self::default();
        if is_stream {
            let events = body.lines().filter_map(|line| line.strip_prefix("data: "));
            for event in events.filter(|event| *event != "[DONE]").map(parse) {
                assert!(heard.endings == 0 || event["type"] == "response.failed", "{body}");
                heard.event(api, &event);
            }
            assert_eq!(
                body.ends_with("data: [DONE]\n\n"),
                api == Api::Chat && heard.error.is_none(),
                "{body}"
            );
        } else {
            heard.whole(api, &parse(&body));
            assert_eq!(status.is_success(), heard.error.is_none(), "{body}");
        }
        assert_eq!(heard.endings, 1, "{body}");
        heard
    }

    fn whole(&mut self, api: Api, reply: &Value) {
        match api {
            _ if reply["error"].is_object() => self.fail(&reply["error"]),
            Api::Chat => self.choice(&reply["choices"][0], "message"),
            Api::Messages => {
                for block in items(&reply["content"]) {
                    self.add_text(&block["thinking"], &block["text"]);
                    if block["type"] == "tool_use" {
                        self.call(&block["id"], &block["name"], &block["input"].to_string());
                    }
                }
                self.finish(api, &reply["stop_reason"]);
            }
            Api::Responses => {
                for item in items(&reply["output"]) {
                    match text(&item["type"]) {
                        "reasoning" => self.add_text(&item["content"][0]["text"], &Value::Null),
                        "message" => self.add_text(&Value::Null, &item["content"][0]["text"]),
                        _ => self.call(&item["call_id"], &item["name"], text(&item["arguments"])),
                    }
                }
                self.finish(api, &reply["status"]);
            }
        }
    }

    fn event(&mut self, api: Api, event: &Value) {
        let delta = &event["delta"];
        let block = &event["content_block"];
        let item = &event["item"];
        match text(&event["type"]) {
            _ if event["error"].is_object() => self.fail(&event["error"]),
            _ if api == Api::Chat => self.choice(&event["choices"][0], "delta"),
            "content_block_start" if block["type"] == "tool_use" => {
                self.call(&block["id"], &block["name"], "")
            }
            "content_block_delta" if delta["partial_json"].is_string() => {
                self.add_arguments(&delta["partial_json"])
            }
            "content_block_delta" => self.add_text(&delta["thinking"], &delta["text"]),
            "message_delta" => assert_eq!(delta["stop_reason"], self.expected_finish(api)),
            "message_stop" | "response.completed" => self.endings += 1,
            "response.reasoning_summary_text.delta" => self.add_text(delta, &Value::Null),
            "response.output_text.delta" => self.add_text(&Value::Null, delta),
            "response.output_item.added" if item["type"] == "function_call" => {
                self.call(&item["call_id"], &item["name"], "");
            }
            "response.function_call_arguments.delta" => self.add_arguments(delta),
            _ => {}
        }
    }

    fn choice(&mut self, choice: &Value, field: &str) {
        self.add_text(&choice[field]["reasoning_content"], &choice[field]["content"]);
        for call in items(&choice[field]["tool_calls"]) {
            self.call(&call["id"], &call["function"]["name"], text(&call["function"]["arguments"]));
        }
        if !choice["finish_reason"].is_null() {
            self.finish(Api::Chat, &choice["finish_reason"]);
        }
    }

    fn add_text(&mut self, reasoning: &Value, content: &Value) {
        self.turn.reasoning.get_or_insert_default().push_str(text(reasoning));
        self.turn.content += text(content);
    }

    fn call(&mut self, id: &Value, name: &Value, arguments: &str) {
        self.call_ids.push(text(id).into());
        self.turn.calls.push((text(name).into(), arguments.into()));
    }

    fn add_arguments(&mut self, more: &Value) {
        let (_, arguments) = self.turn.calls.last_mut().expect("a call");
        *arguments += text(more);
    }

    fn expected_finish(&self, api: Api) -> &'static str {
        let has_calls = !self.turn.calls.is_empty();
        match api {
            Api::Chat if has_calls => "tool_calls",
            Api::Chat => "stop",
            Api::Messages if has_calls => "tool_use",
            Api::Messages => "end_turn",
            Api::Responses => "completed",
        }
    }

    fn finish(&mut self, api: Api, reason: &Value) {
        assert_eq!(reason, self.expected_finish(api));
        self.endings += 1;
    }

    fn fail(&mut self, error: &Value) {
        self.error = Some(text(&error["message"]).into());
        self.endings += 1;
    }
}

fn parse(json: &str) -> Value {
    serde_json::from_str(json).expect("JSON")
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
