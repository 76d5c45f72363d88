//! A scripted server, a folder to work in, and the binary.

use std::{
    collections::HashSet,
    fs,
    path::PathBuf,
    process::{Command, Stdio},
};

use serde_json::{Value, json};
use tempfile::TempDir;
use truetoken_dataset::Run;
use truetoken_testkit::{Reply, Request, Server, Upstream};

pub(super) const ANSWER: &str = "Easy.</think>Done";

pub(super) struct Rig {
    pub(super) upstream: Upstream,
    folder: TempDir,
}

/// How a command ended.
#[derive(Debug)]
pub(super) struct Ended {
    pub(super) code: Option<i32>,
    pub(super) stdout: String,
    pub(super) stderr: String,
}

impl Ended {
    pub(super) fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { code: output.status.code(), stdout, stderr }
    }

    /// The JSON result of a success.
    #[track_caller]
    pub(super) fn succeeded(self) -> Value {
        assert_eq!(self.code, Some(0), "{self:#?}");
        serde_json::from_str(&self.stdout).unwrap_or_default()
    }

    /// The JSON result, if any, of a failure whose log has `reason`.
    #[track_caller]
    pub(super) fn failed(self, reason: &str) -> Value {
        assert!(
            self.code == Some(1) && self.stderr.contains(reason),
            "not a failure with {reason:?}: {self:#?}"
        );
        serde_json::from_str(&self.stdout).unwrap_or_default()
    }
}

impl Rig {
    /// A server that gives [`ANSWER`] to everything, and `count` prompts `Prompt N`.
    pub(super) fn new(server: Server, count: usize) -> Self {
        let rig = Self::with(Upstream::of(server).start());
        rig.prompts((0..count).map(|number| json!({"prompt": format!("Prompt {number}")})));
        rig
    }

    pub(super) fn with(upstream: Upstream) -> Self {
        upstream.replies([Reply::writes(ANSWER)]);
        Self { upstream, folder: TempDir::new().unwrap() }
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(super) fn prompts(&self, records: impl IntoIterator<Item = Value>) {
        let lines: String = records.into_iter().map(|record| format!("{record}\n")).collect();
        fs::write(self.path("prompts.jsonl"), lines).unwrap();
    }

    /// The binary with these words, in the rig's folder and cut off from the real hub.
    pub(super) fn truetoken(&self, words: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_truetoken"));
        command.args(words.split_whitespace()).current_dir(self.folder.path()).stdin(Stdio::null());
        for name in
            ["RUST_LOG", "NO_COLOR", "CLICOLOR_FORCE", "HF_HUB_CACHE", "HF_TOKEN", "TRUETOKEN_API_KEY"]
        {
            command.env_remove(name);
        }
        command
            .envs([("HF_HUB_OFFLINE", "1"), ("TRUETOKEN_UPSTREAM_KEY", "")])
            .env("HF_HOME", self.path("hub"));
        command
    }

    /// As [`Rig::truetoken`], with the flags that name the server and its model.
    pub(super) fn on_upstream(&self, words: &str) -> Command {
        let mut command = self.truetoken(words);
        command.args(["--upstream", &self.upstream.url(), "--model"]).arg(self.upstream.model());
        command
    }

    pub(super) fn generator(&self, flags: &str) -> Command {
        self.on_upstream(&format!("generate prompts.jsonl --out run --json {flags}"))
    }

    pub(super) fn generate(&self, flags: &str) -> Ended {
        Ended::of(&mut self.generator(flags))
    }

    pub(super) fn run(&self, words: &str) -> Ended {
        Ended::of(&mut self.truetoken(words))
    }

    /// The whole lines of every file in a folder.
    pub(super) fn lines(&self, folder: &str) -> Vec<Value> {
        let files = fs::read_dir(self.path(folder)).into_iter().flatten();
        let texts: Vec<_> = files.map(|file| fs::read(file.unwrap().path()).unwrap()).collect();
        let lines = texts.iter().flat_map(|text| text.split_inclusive(|&byte| byte == b'\n'));
        lines.filter(|line| line.ends_with(b"\n")).map(|line| serde_json::from_slice(line).unwrap()).collect()
    }

    /// The run's rows as readers get them, if there is a run yet.
    pub(super) fn rows(&self) -> Vec<Value> {
        let Ok(run) = Run::open(&self.path("run")) else { return Vec::new() };
        run.rows().map(|row| json!(row.unwrap())).collect()
    }

    /// The length of all first prompts together.
    pub(super) fn prompt_tokens(&self) -> usize {
        self.generate("--dry-run").succeeded()["max_prompt_tokens"].as_u64().unwrap() as usize
    }

    /// Asserts that the run has this many rows, each once, and that `inspect` finds them sound.
    #[track_caller]
    pub(super) fn assert_rows(&self, count: usize) {
        let rows = self.rows();
        let ids: HashSet<_> = rows.iter().map(|row| &row["id"]).collect();
        assert_eq!((rows.len(), ids.len()), (count, count));
        assert_eq!(self.run("inspect run --json").succeeded()["verified"], true);
    }
}

/// A row's ids whose mask is `bit`.
pub(super) fn masked(row: &Value, bit: u64) -> Vec<u32> {
    let pairs = row["input_ids"].as_array().unwrap().iter().zip(row["loss_mask"].as_array().unwrap());
    pairs.filter(|(_, mask)| **mask == bit).map(|(id, _)| id.as_u64().unwrap() as u32).collect()
}

/// The number of the `Prompt N` that a request is for, in either mode.
pub(super) fn prompt_number(request: &Request) -> usize {
    let text = format!("{}{}", request.prompt, request.body["messages"]);
    let digits: String =
        text.split_once("Prompt ").unwrap().1.chars().take_while(char::is_ascii_digit).collect();
    digits.parse().unwrap()
}

/// A whole chat reply with exactly this message, as OpenRouter sends it, but without a count of the prompt.
pub(super) fn routed(provider: &str, message: Value, finish: &str, tokens: usize) -> Reply {
    let usage = json!({"completion_tokens": tokens, "cost": 0.25});
    let choice = json!({"index": 0, "message": message, "finish_reason": finish});
    Reply::json(200, &json!({"id": "gen-1", "provider": provider, "choices": [choice], "usage": usage}))
}

pub(super) fn call(name: &str, index: usize, arguments: &str) -> String {
    format!(
        "<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>{arguments}<|tool_call_end|>"
    )
}

pub(super) fn section(calls: &[String]) -> String {
    format!("<|tool_calls_section_begin|>{}<|tool_calls_section_end|>", calls.concat())
}

pub(super) fn weather_tool() -> Value {
    json!([{"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}])
}
