//! Asks for a turn, and checks that all of it came.

use std::time::Instant;

use anyhow::{Result, ensure};
use bytes::Bytes;
use serde_json::{Value, json};

use super::upstream::{ARGUMENTS, CHUNK_BYTES, MODEL, words};

pub(super) fn request(seed: u64, question: &str) -> Bytes {
    let parameters =
        json!({"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]});
    let tool = json!({"type": "function", "function": {"name": "read_file", "parameters": parameters}});
    let messages = json!([{"role": "user", "content": question}]);
    json!({"model": MODEL, "seed": seed, "stream": true, "tools": [tool], "messages": messages})
        .to_string()
        .into()
}

/// A response's body as it arrived. It is read only afterwards, so that reading adds nothing to the times.
pub(super) struct Received(Vec<(Instant, Vec<u8>)>);

pub(super) async fn ask(client: &reqwest::Client, port: u16, body: Bytes) -> Result<Received> {
    let request = client.post(format!("http://127.0.0.1:{port}/v1/chat/completions"));
    let mut response =
        request.header("content-type", "application/json").body(body).send().await?.error_for_status()?;
    let mut pieces = Vec::new();
    while let Some(piece) = response.chunk().await? {
        pieces.push((Instant::now(), piece.to_vec()));
    }
    Ok(Received(pieces))
}

impl Received {
    /// When each word arrived. Fails unless the text and the call are whole.
    pub(super) fn arrivals(&self) -> Result<Vec<Instant>> {
        let mut unread = String::new();
        let mut text = String::new();
        let mut arguments = String::new();
        let mut arrivals = Vec::new();
        for (time, piece) in &self.0 {
            unread += str::from_utf8(piece)?;
            let complete = unread.rfind('\n').map_or(0, |end| end + 1);
            for data in unread[..complete].lines().filter_map(|line| line.strip_prefix("data: ")) {
                let event: Value = serde_json::from_str(data).unwrap_or_default();
                let delta = &event["choices"][0]["delta"];
                text.extend(delta["reasoning_content"].as_str());
                text.extend(delta["content"].as_str());
                arguments.extend(delta["tool_calls"][0]["function"]["arguments"].as_str());
            }
            unread.drain(..complete);
            arrivals.resize(text.len() / CHUNK_BYTES, *time);
        }
        ensure!(text == words().collect::<String>() && arguments == ARGUMENTS, "a turn arrived damaged");
        Ok(arrivals)
    }
}
