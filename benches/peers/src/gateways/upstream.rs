//! A stand-in for vLLM that streams the same turn to everyone, and notes when it sent each chunk.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use memchr::memmem;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    time::interval,
};
use truetoken_codec::Tokenizer;

pub(super) const MODEL: &str = "moonshotai/Kimi-K2.5";
pub(super) const ARGUMENTS: &str = r#"{"path": "src/main.rs"}"#;
pub(super) const PACE: Duration = Duration::from_millis(20);
pub(super) const CHUNKS: usize = 1000;
pub(super) const CHUNK_BYTES: usize = 4;
const REASONING_CHUNKS: usize = 700;
/// Each is one token.
const WORDS: [&str; 11] =
    [" the", " and", " for", " not", " you", " are", " can", " but", " all", " was", " one"];

/// A request's `seed` names its stream. Those below this are paced.
pub(super) const FIRST_UNPACED: u64 = 1 << 20;

/// The reasoning and the content, joined.
pub(super) fn words() -> impl Iterator<Item = &'static str> {
    (0..CHUNKS).map(|place| WORDS[(place * place / 7 + place) % WORDS.len()])
}

/// A response's body, each event framed as one HTTP chunk: one part for each word, then the rest.
type Parts = Vec<Vec<u8>>;

pub(super) struct Upstream {
    pub(super) port: u16,
    /// For each paced stream, when each part left.
    pub(super) sent: Mutex<HashMap<u64, Vec<Instant>>>,
    chat: Parts,
    tokens: Parts,
}

impl Upstream {
    pub(super) async fn start(tokenizer: &Tokenizer) -> Result<Arc<Self>> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let port = listener.local_addr()?.port();
        let upstream =
            Arc::new(Self { port, sent: Mutex::default(), chat: chat(), tokens: tokens(tokenizer)? });
        let shared = Arc::clone(&upstream);
        tokio::spawn(async move {
            while let Ok((connection, _)) = listener.accept().await {
                tokio::spawn(Arc::clone(&shared).serve(connection));
            }
        });
        Ok(upstream)
    }

    async fn serve(self: Arc<Self>, mut connection: TcpStream) -> Result<()> {
        connection.set_nodelay(true)?;
        loop {
            let (path, body) = read_request(&mut connection).await?;
            let (status, json) = match path.as_str() {
                "/v1/chat/completions" => {
                    self.stream(&self.chat, seed(&body)?, &mut connection).await?;
                    continue;
                }
                "/v1/completions" => {
                    self.stream(&self.tokens, seed(&body)?, &mut connection).await?;
                    continue;
                }
                "/v1/models" => {
                    let card =
                        json!({"id": MODEL, "object": "model", "owned_by": "vllm", "max_model_len": 1 << 24});
                    (200, json!({"object": "list", "data": [card]}).to_string())
                }
                "/health" => (200, String::new()),
                _ => (404, String::new()),
            };
            let head = format!(
                "HTTP/1.1 {status} \r\ncontent-type: application/json\r\ncontent-length: {}",
                json.len()
            );
            connection.write_all(format!("{head}\r\n\r\n{json}").as_bytes()).await?;
        }
    }

    async fn stream(&self, parts: &Parts, seed: u64, connection: &mut TcpStream) -> Result<()> {
        let head = "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n";
        connection.write_all(head.as_bytes()).await?;
        if seed >= FIRST_UNPACED {
            return Ok(connection.write_all(&parts.concat()).await?);
        }
        let mut ticks = interval(PACE);
        for part in parts {
            ticks.tick().await;
            self.sent.lock().unwrap().entry(seed).or_default().push(Instant::now());
            connection.write_all(part).await?;
        }
        Ok(())
    }
}

async fn read_request(connection: &mut TcpStream) -> Result<(String, Vec<u8>)> {
    let mut bytes = Vec::with_capacity(4096);
    let (path, start, length) = loop {
        anyhow::ensure!(connection.read_buf(&mut bytes).await? > 0, "closed");
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut request = httparse::Request::new(&mut headers);
        if let httparse::Status::Complete(start) = request.parse(&bytes)? {
            let length =
                request.headers.iter().find(|header| header.name.eq_ignore_ascii_case("content-length"));
            let length: usize = str::from_utf8(length.map_or(b"0", |header| header.value))?.parse()?;
            break (request.path.unwrap_or_default().to_owned(), start, length);
        }
    };
    let mut body = bytes.split_off(start);
    body.reserve(length);
    while body.len() < length {
        // In small steps, since the streams that are being timed share this thread.
        anyhow::ensure!((&mut *connection).take(64 << 10).read_buf(&mut body).await? > 0, "closed");
        tokio::task::yield_now().await;
    }
    Ok((path, body))
}

fn seed(body: &[u8]) -> Result<u64> {
    const KEY: &[u8] = br#""seed":"#;
    let start = memmem::find(body, KEY).context("the seed was lost")? + KEY.len();
    let digits = body[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
    Ok(str::from_utf8(&body[start..start + digits])?.parse()?)
}

fn frame(data: impl std::fmt::Display) -> Vec<u8> {
    let event = format!("data: {data}\n\n");
    format!("{:x}\r\n{event}\r\n", event.len()).into()
}

fn event(object: &str, choice: Value) -> Vec<u8> {
    let id = "chatcmpl-b3b3afa0ac1d34af";
    frame(json!({"id": id, "object": object, "created": 1_798_216_127, "model": MODEL, "choices": [choice]}))
}

fn ending(events: [Vec<u8>; 2]) -> Vec<u8> {
    [events.concat(), frame("[DONE]"), b"0\r\n\r\n".into()].concat()
}

fn chat() -> Parts {
    let mut parts = Parts::new();
    for (index, word) in words().enumerate() {
        let field = if index < REASONING_CHUNKS { "reasoning_content" } else { "content" };
        parts.push(chat_event(json!({field: word}), None));
    }
    let function = json!({"name": "read_file", "arguments": ARGUMENTS});
    let call = json!({"index": 0, "id": "functions.read_file:0", "type": "function", "function": function});
    let call_event = chat_event(json!({"tool_calls": [call]}), None);
    parts.push(ending([call_event, chat_event(json!({}), Some("tool_calls"))]));
    parts
}

fn chat_event(delta: Value, finish: Option<&str>) -> Vec<u8> {
    let choice =
        json!({"index": 0, "delta": delta, "logprobs": null, "finish_reason": finish, "token_ids": null});
    event("chat.completion.chunk", choice)
}

fn tokens(tokenizer: &Tokenizer) -> Result<Parts> {
    let mut parts = Parts::new();
    for (index, word) in words().enumerate() {
        let marker = if index == REASONING_CHUNKS { "</think>" } else { "" };
        parts.push(token_event(&format!("{marker}{word}"), None, tokenizer)?);
    }
    let call = format!(
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.read_file:0<|tool_call_argument_begin|>\
         {ARGUMENTS}<|tool_call_end|><|tool_calls_section_end|>"
    );
    let call_event = token_event(&call, None, tokenizer)?;
    parts.push(ending([call_event, token_event("<|im_end|>", Some("stop"), tokenizer)?]));
    Ok(parts)
}

fn token_event(text: &str, finish: Option<&str>, tokenizer: &Tokenizer) -> Result<Vec<u8>> {
    let choice = json!({"index": 0, "text": text, "logprobs": null, "finish_reason": finish, "stop_reason": null,
        "prompt_token_ids": null, "token_ids": tokenizer.encode(text)?});
    Ok(event("text_completion", choice))
}
