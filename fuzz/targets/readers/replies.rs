//! A turn depends on what the events say, never on how they are framed or cut into chunks. What is streamed adds up
//! to the record, and its calls are JSON.

use std::fmt::Write;
use std::num::NonZeroU32;
use std::sync::{Arc, LazyLock};

use futures_util::StreamExt;
use libfuzzer_sys::arbitrary::{Result, Unstructured};
use serde_json::{Value, json, value::RawValue};
use tokio::runtime::{self, Runtime};
use truetoken_codec::{Codec, Message, Role, Tool};
use truetoken_fuzz::{text, value};
use truetoken_testkit::{self as testkit, Reply, Upstream};
use truetoken_turn::{Connector, Driver, Endpoint, Event, ModeChoice, ModelFiles, Policy, Request, Server};

const FIELDS: [&str; 32] = [
    "choices",
    "delta",
    "message",
    "content",
    "reasoning",
    "reasoning_content",
    "reasoning_details",
    "tool_calls",
    "function",
    "name",
    "arguments",
    "index",
    "id",
    "finish_reason",
    "usage",
    "completion_tokens",
    "error",
    "text",
    "type",
    "token_ids",
    "output_ids",
    "meta_info",
    "tokens",
    "stop",
    "length",
    "abort",
    "eos",
    "glob",
    "{}",
    "",
    "</think>",
    "é\"\n",
];
const LINES: [&str; 14] = [
    "data: ",
    "\n",
    "\n\n",
    "\r\n",
    ": ping",
    "event: error",
    "event: ping",
    "[DONE]",
    "\u{feff}",
    "{\"choices\":[",
    r#"{"delta":{"content":"é"},"token_ids":[97]}]}"#,
    r#"{"finish_reason":"stop","token_ids":[98]}]}"#,
    r#"{"content":"a","tokens":[97],"stop":true}"#,
    r#"{"output_ids":[97],"meta_info":{"completion_tokens":1,"finish_reason":{"type":"stop"}}}"#,
];

static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| runtime::Builder::new_current_thread().enable_all().build().unwrap());

struct Setup {
    upstream: Upstream,
    server: Server,
    /// Absent in chat mode.
    codec: Option<Arc<Codec>>,
}

static SETUPS: LazyLock<[Setup; 5]> = LazyLock::new(|| {
    use testkit::Server::{LlamaCpp, OpenAi, Sglang, Vllm};
    [(OpenAi, false), (Vllm, false), (Vllm, true), (Sglang, true), (LlamaCpp, true)].map(
        |(kind, has_tokens)| {
            let upstream = Upstream::of(kind).without_record().start();
            let server = RUNTIME
                .block_on(Server::detect(Endpoint::new(&upstream.url(), None).unwrap(), None))
                .unwrap();
            let codec = has_tokens.then(|| Arc::new(Codec::open(upstream.model(), None).unwrap()));
            Setup { upstream, server, codec }
        },
    )
});

impl Setup {
    fn connector(&self) -> Connector {
        let mut connector = Connector::default();
        connector.served_model = Some(Upstream::MODEL.into());
        connector.files =
            self.codec.clone().map(|codec| ModelFiles { source: Upstream::MODEL.into(), codec });
        connector.mode = if self.codec.is_some() { ModeChoice::Tokens } else { ModeChoice::Chat };
        connector
    }

    /// All that a caller learns of the turn in which the upstream sends `reply`.
    fn outcome(&self, reply: Reply) -> String {
        let mut policy = Policy::default();
        policy.attempts = NonZeroU32::MIN;
        policy.resume_timeout = std::time::Duration::ZERO;
        let mut request = Request::default();
        request.stream = true;
        request.conversation.messages.push(Message::new(Role::User, "Well?"));
        request
            .conversation
            .tools
            .extend(Tool::new(json!({"type": "function", "function": {"name": "glob"}})));
        let (mut reasoning, mut content) = (String::new(), String::new());
        let events = RUNTIME.block_on(async {
            // A new connection each time, since one learns from what it reads.
            let connection = self.connector().connect_to(self.server.clone()).await.unwrap();
            let driver = Driver::new(connection.into(), policy);
            let plan = driver.plan(request).await.unwrap();
            self.upstream.replies([reply]);
            driver.run(plan, None).collect::<Vec<_>>().await
        });
        for event in events {
            match event {
                Ok(Event::Reasoning(text)) => reasoning += &text,
                Ok(Event::Content(text)) => content += &text,
                Ok(Event::Done(record)) => {
                    let message = &record.message;
                    assert_eq!(
                        (message.reasoning.clone().unwrap_or_default(), message.text()),
                        (reasoning, content)
                    );
                    for call in &message.tool_calls {
                        assert!(serde_json::from_str::<&RawValue>(&call.arguments).is_ok());
                    }
                    return format!("{message:?} {:?} {:?} {:?}", record.finish, record.usage, record.extras);
                }
                Ok(_) => {}
                Err(error) => return format!("{:?}", error.kind),
            }
        }
        panic!("the turn had no end")
    }

    /// An event of this server's shape, with anything in its fields.
    fn event(&self, input: &mut Unstructured, count: &mut usize, is_last: bool) -> Result<Value> {
        let words = text(input, &FIELDS[27..], 4)?;
        let ids = self.upstream.encode(&words);
        *count += ids.len();
        let finish = is_last.then_some("stop");
        let mut event = match self.upstream.server() {
            _ if self.codec.is_none() => {
                let call =
                    json!({"tool_calls": [{"index": 0, "function": {"name": "glob", "arguments": words}}]});
                let delta =
                    input.choose(&[json!({"content": words}), json!({"reasoning": words}), call])?.clone();
                json!({"choices": [{"delta": delta, "finish_reason": finish}]})
            }
            testkit::Server::Vllm => {
                json!({"choices": [{"text": words, "token_ids": ids, "finish_reason": finish}]})
            }
            testkit::Server::Sglang => {
                json!({"output_ids": ids, "meta_info": {"completion_tokens": count, "finish_reason": {"type": finish}}})
            }
            _ => json!({"content": words, "tokens": ids, "tokens_predicted": count, "stop": is_last}),
        };
        while input.ratio(1, 3)? && !input.is_empty() {
            let place = ["", "/choices/0", "/choices/0/delta", "/choices/0/delta/tool_calls/0", "/meta_info"];
            if let Some(Value::Object(fields)) = event.pointer_mut(input.choose(&place)?) {
                fields.insert(input.choose(&FIELDS)?.to_string(), value(input, &FIELDS, 3)?);
            }
        }
        Ok(event)
    }
}

pub fn any_bytes(input: &mut Unstructured) -> Result<()> {
    let (setup, chunk) = (input.choose(&*SETUPS)?, input.int_in_range(3..=64)?);
    let content_type = *input.choose(&["text/event-stream", "application/json"])?;
    let mut bytes = text(input, &LINES, 64)?.into_bytes();
    let at = input.int_in_range(0..=bytes.len())?;
    bytes.splice(at..at, input.bytes(input.len().min(4))?.iter().copied());
    let reply = Reply::bytes(200, content_type, &*bytes);
    let (whole, chunked) = (setup.outcome(reply.clone()), setup.outcome(reply.in_chunks_of(chunk)));
    assert_eq!(whole, chunked, "{}", bytes.escape_ascii());
    Ok(())
}

pub fn any_framing(input: &mut Unstructured) -> Result<()> {
    let (setup, chunk) = (input.choose(&*SETUPS)?, input.int_in_range(7..=255)?);
    let (mut plain, mut odd, mut count) = (String::new(), input.choose(&["", "\u{feff}"])?.to_string(), 0);
    for left in (0..input.int_in_range(1..=5)?).rev() {
        let event = setup.event(input, &mut count, left == 0)?;
        _ = write!(plain, "data: {event}\n\n");
        let (start, end) = (input.choose(&["data: ", "data:"])?, input.choose(&["\n", "\r\n", "\r"])?);
        if let Some(aside) = input.choose(&[None, Some(": ping"), Some("id: 1"), Some("event: message")])? {
            _ = write!(odd, "{aside}{end}");
        }
        let data = if input.arbitrary()? { format!("{event:#}") } else { event.to_string() };
        data.lines().for_each(|line| _ = write!(odd, "{start}{line}{end}"));
        odd += end;
    }
    let outcome = |events: &str, chunk| setup.outcome(Reply::events(events).in_chunks_of(chunk));
    assert_eq!(outcome(&plain, usize::MAX), outcome(&odd, chunk), "{odd:?}");
    Ok(())
}
