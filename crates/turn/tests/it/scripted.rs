//! A toy Kimi that writes what a test tells it to, with no server in between.

use std::{
    fs,
    future::ready,
    sync::{Arc, Mutex},
};

use futures_util::{StreamExt, future::BoxFuture, stream, stream::BoxStream};
use serde_json::{Value, json};
use truetoken_codec::{Codec, Message, Role, Tool};
use truetoken_testkit::toy_kimi;
use truetoken_turn::{
    Backend, Connection, Driver, Error, Event, Job, JobEnd, Logprob, Policy, Record, Request, Sampled,
    TurnLog,
};

/// What the toy template writes for an image.
pub(crate) const IMAGE_MARKER: &str = "[BOS]";
pub(crate) const CALL: &str = "<|tool_calls_section_begin|><|tool_call_begin|>functions.glob:0\
                        <|tool_call_argument_begin|>{\"pattern\": \"*\"}<|tool_call_end|>\
                        <|tool_calls_section_end|>";
const TURN_OPENING: &str = "<|im_assistant|>assistant<|im_middle|><think>";

/// A job that the backend was given.
#[derive(Clone)]
pub(crate) struct Asked {
    pub(crate) job: Job,
    pub(crate) prompt: String,
}

impl Asked {
    /// What the prompt holds of the turn being written.
    pub(crate) fn turn_so_far(&self) -> &str {
        self.prompt.rsplit_once(TURN_OPENING).unwrap().1
    }
}

pub(crate) struct Scripted {
    codec: Arc<Codec>,
    /// What each job writes. The last is repeated.
    outputs: Vec<Result<Vec<u32>, Error>>,
    asked: Arc<Mutex<Vec<Asked>>>,
    takes_images: bool,
    policy: Policy,
}

/// How a turn went.
pub(crate) struct Outcome {
    pub(crate) result: Result<Record, Error>,
    /// Its reasoning, content and calls as they were sent, in order.
    pub(crate) events: Vec<Event>,
    pub(crate) log: Option<TurnLog>,
    pub(crate) asked: Vec<Asked>,
}

impl Scripted {
    pub(crate) fn writing(outputs: &[&str]) -> Self {
        let folder = toy_kimi();
        let template = folder.path().join("chat_template.jinja");
        let with_images = format!("{{{{ '{IMAGE_MARKER}' if part.type == 'image' else part.text }}}}");
        fs::write(&template, fs::read_to_string(&template).unwrap().replace("{{ part.text }}", &with_images))
            .unwrap();
        let silent = Self {
            codec: Arc::new(Codec::open(folder.path(), None).unwrap()),
            outputs: Vec::new(),
            asked: Arc::default(),
            takes_images: false,
            policy: Policy::default(),
        };
        outputs.iter().fold(silent, |script, text| script.then_writing(text))
    }

    pub(crate) fn then_failing(mut self, error: Error) -> Self {
        self.outputs.push(Err(error));
        self
    }

    pub(crate) fn then_writing(mut self, text: &str) -> Self {
        self.outputs.push(Ok(self.codec.tokenizer().unwrap().encode(text).unwrap()));
        self
    }

    /// Each byte is its own id in the toy vocabulary.
    pub(crate) fn then_writing_bytes(mut self, bytes: &[u8]) -> Self {
        self.outputs.push(Ok(bytes.iter().map(|&byte| byte.into()).collect()));
        self
    }

    pub(crate) fn taking_images(self) -> Self {
        Self { takes_images: true, ..self }
    }

    pub(crate) fn under(self, policy: Policy) -> Self {
        Self { policy, ..self }
    }

    pub(crate) async fn run(self, request: Request) -> Outcome {
        let asked = Arc::clone(&self.asked);
        let codec = Arc::clone(&self.codec);
        let policy = self.policy.clone();
        let connection = Connection::to_backend(Arc::new(self), "toy", codec).unwrap();
        let driver = Driver::new(connection.into(), policy);
        let mut turn = match driver.plan(request).await {
            Ok(plan) => driver.run(plan, None),
            Err(error) => {
                return Outcome { result: Err(error), events: Vec::new(), log: None, asked: Vec::new() };
            }
        };
        let mut events = Vec::new();
        let result = loop {
            match turn.next().await.unwrap() {
                Ok(Event::Done(record)) => break Ok(*record),
                Ok(event) => events.push(event),
                Err(error) => break Err(error),
            }
        };
        let log = Some(turn.stop());
        Outcome { result, events, log, asked: asked.lock().unwrap().clone() }
    }
}

impl Backend for Scripted {
    fn room(&self, prompt_tokens: usize) -> Option<usize> {
        Some(100_000_usize.saturating_sub(prompt_tokens))
    }

    /// The log-probability of every token of the first job is -1, of the second -2, and so on.
    fn generate(&self, job: Job) -> BoxStream<'static, Result<Sampled, Error>> {
        let tokenizer = self.codec.tokenizer().unwrap();
        let mut asked = self.asked.lock().unwrap();
        let output = &self.outputs[asked.len().min(self.outputs.len() - 1)];
        asked.push(Asked { prompt: tokenizer.decode(&job.prompt).unwrap(), job: job.clone() });
        let mut ids = match output {
            Ok(ids) => ids.clone(),
            Err(error) => return stream::iter([Err(error.clone())]).boxed(),
        };

        ids.extend(tokenizer.marker_id("<|im_end|>"));
        let stop = ids.iter().position(|id| job.stop_ids.contains(id)).unwrap();
        ids.truncate(stop + 1);
        let limit = job.max_tokens.unwrap_or(usize::MAX);
        let end = JobEnd { cut: ids.len() > limit, ..JobEnd::default() };
        ids.truncate(limit);

        let logprob = -(asked.len() as f64);
        let mut pieces = Vec::new();
        for id in ids {
            if job.logprobs.is_some() {
                let alternatives = [(u32::from(b'?'), -9.0), (id, logprob)];
                pieces.push(Sampled::Logprobs(vec![Logprob::new(id, logprob, alternatives)]));
            }
            pieces.push(Sampled::Ids(vec![id]));
        }
        pieces.push(Sampled::End(end));
        stream::iter(pieces).map(Ok).boxed()
    }

    fn takes_images(&self) -> BoxFuture<'_, Result<bool, Error>> {
        Box::pin(ready(Ok(self.takes_images)))
    }
}

impl Outcome {
    #[track_caller]
    pub(crate) fn record(&self) -> &Record {
        self.result.as_ref().unwrap()
    }

    #[track_caller]
    pub(crate) fn error(&self) -> &Error {
        self.result.as_ref().unwrap_err()
    }

    /// The reasoning, the content, and the finish reason.
    #[track_caller]
    pub(crate) fn turn(&self) -> [String; 3] {
        let Record { message, finish, .. } = self.record();
        [message.reasoning.clone().unwrap_or_default(), message.text(), finish.name().into()]
    }

    pub(crate) fn streamed_content(&self) -> String {
        let mut content = String::new();
        for event in &self.events {
            if let Event::Content(text) = event {
                content += text;
            }
        }
        content
    }

    /// What each job's prompt held of the turn.
    pub(crate) fn turns_so_far(&self) -> Vec<&str> {
        self.asked.iter().map(Asked::turn_so_far).collect()
    }
}

pub(crate) fn question() -> Request {
    let mut request = Request::default();
    request.conversation.messages.push(Message::new(Role::User, "What files are here?"));
    request
}

/// The question, with the tool `glob`.
pub(crate) fn task() -> Request {
    let parameters =
        json!({"type": "object", "properties": {"pattern": {"type": "string"}}, "required": ["pattern"]});
    let glob = json!({"type": "function", "function": {"name": "glob", "parameters": parameters}});
    let mut request = question();
    request.conversation.tools.extend(Tool::new(glob));
    request
}

pub(crate) fn streamed(mut request: Request) -> Request {
    request.stream = true;
    request
}

pub(crate) fn message(json: Value) -> Message {
    Message::from_json(json.as_object().unwrap().clone()).unwrap()
}
