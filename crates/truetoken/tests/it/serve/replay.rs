//! Replies recorded from real vLLM and llama.cpp servers, played back to our clients.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use truetoken_testkit::{Gateway, Reply, Server, Upstream, shared_data};

use super::rig::{CHAT_ROUTE, Rig, serve};
use super::script::*;

/// The model that wrote the recorded ids. Only its tokenizer is fetched.
const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

struct Recording {
    name: String,
    route: String,
    request: Value,
    status: u16,
    body: String,
}

impl Recording {
    fn all(folder: &Path) -> impl Iterator<Item = Self> {
        fs::read_dir(folder).unwrap().filter_map(|entry| {
            let name = entry.unwrap().path().to_str()?.strip_suffix(".request.json")?.to_owned();
            let read = |part| fs::read_to_string(format!("{name}.{part}")).unwrap();
            let request: Value = serde_json::from_str(&read("request.json")).unwrap();
            let status = read("response.head").split(' ').nth(1)?.parse().unwrap();
            let (route, body) = (request["path"].as_str()?.into(), read("response.body"));
            Some(Self { name, route, request: request["body"].clone(), status, body })
        })
    }

    /// Every value that the reply has at any of these places, over all its events.
    fn values(&self, pointers: &[&str]) -> Vec<Value> {
        let events =
            self.body.lines().filter_map(|line| serde_json::from_str(line.trim_start_matches("data: ")).ok());
        let found = |event: Value| pointers.iter().find_map(|pointer| event.pointer(pointer).cloned());
        events.filter_map(found).filter(|value| !value.is_null()).collect()
    }

    fn assert_replays(&self, rig: &Rig) {
        println!("{}", self.name);
        let content_type =
            if self.body.starts_with("data:") { "text/event-stream" } else { "application/json" };
        let script = always(Reply::bytes(self.status, content_type, &*self.body).in_chunks_of(61));
        let answer = match self.request["stream"] == true {
            true => rig.stream(&question(), script),
            false => rig.ask(&question(), script),
        };
        assert_eq!(answer.sent[0].route, self.route);
        if let [error] = &self.values(&["/error"])[..] {
            let status = error["code"].as_u64().filter(|&code| code < 500).unwrap_or(502);
            assert_eq!(u64::from(answer.status), status);
            assert!(answer.error["message"].as_str().unwrap().contains(error["message"].as_str().unwrap()));
            return;
        }
        let text = self.values(&[
            "/choices/0/message/content",
            "/choices/0/delta/content",
            "/choices/0/text",
            "/content",
        ]);
        let text: String = text.iter().filter_map(Value::as_str).collect();
        // Servers differ on whether to show the end token and half a character.
        let tidy =
            |text: &str| text.trim_end_matches("<|im_end|>").trim_end_matches('\u{fffd}').trim().to_owned();
        assert_eq!(tidy(&answer.content), tidy(&text));
        let ending = self.values(&["/choices/0/finish_reason", "/stop_type"]);
        assert_eq!(
            answer.finish,
            if ending == [json!("length")] || ending == [json!("limit")] { "length" } else { "stop" }
        );
        if let Some(count) = self.values(&["/usage/completion_tokens", "/tokens_predicted"]).last() {
            assert_eq!(answer.usage["completion_tokens"], *count);
        }
    }
}

#[test]
#[ignore = "needs TRUETOKEN_DATA"]
fn recorded_exchanges_replay() {
    let mut replayed = 0;
    for (folder, server, token_route) in [
        ("vllm", Server::Vllm, "/v1/completions"),
        ("vllm-eagle3", Server::VllmSpeculative, "/v1/completions"),
        ("llamacpp", Server::LlamaCpp, "/completion"),
    ] {
        for (mode, route) in [("tokens", token_route), ("chat", CHAT_ROUTE)] {
            let upstream = Upstream::of(server).names(&["smol"]).without_tokenize().start();
            let flags = ["--upstream", &upstream.url(), "--mode", mode, "--model", MODEL];
            let rig =
                Rig { gateway: Gateway::start(serve().env_remove("HF_HUB_OFFLINE").args(flags)), upstream };
            // We never ask a server to end a turn anywhere but at its end token.
            let is_ours = |recording: &Recording| {
                let has = |key| !recording.request[key].is_null();
                let runs_on = has("ignore_eos") && recording.body.contains("<|im_end|>");
                recording.route == route && !(has("stop") || has("stop_token_ids") || runs_on)
            };
            for recording in Recording::all(&shared_data().join("wire").join(folder)).filter(is_ours) {
                recording.assert_replays(&rig);
                replayed += 1;
            }
        }
    }
    println!("{replayed} recordings replayed");
    assert!(replayed >= 75, "only {replayed} recordings were found");
}
