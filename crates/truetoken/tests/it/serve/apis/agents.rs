//! Real agents, from their makers' packages, read a file and report on it through the gateway.
//!
//! The model is scripted, with Kimi K2.5's real vocabulary and template. Each agent has a scratch home folder,
//! its telemetry and updates off, and a proxy that refuses connections for every host but ours.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use serde_json::{Value, json};
use tempfile::TempDir;
use truetoken_testkit::{Reply, Request, Server, Upstream, shared_data};

use crate::serve::rig::{Mode, Rig};
use crate::serve::script::kimi;

const TASK: &str = "Read notes.txt and tell me the word in it.";
const WORD: &str = "marzipan";
const ANSWER: &str = "The word is marzipan.";

/// Where an agent runs.
struct Desk {
    folder: TempDir,
    gateway: String,
    dead_end: Upstream,
}

impl Desk {
    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn write(&self, name: &str, text: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
    }

    fn command(&self, program: &str) -> Command {
        let program =
            Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/node/node_modules/.bin").join(program);
        assert!(program.exists(), "run `npm ci --prefix tests/node` first");
        let mut command = Command::new("timeout");
        command.arg("180").arg(program).current_dir(self.path("work")).stdin(Stdio::null()).env_clear();
        command.env("PATH", env::var_os("PATH").unwrap()).env("HOME", self.path("home"));
        command.envs(["HTTP_PROXY", "HTTPS_PROXY"].map(|name| (name, self.dead_end.url())));
        command.env("NO_PROXY", "127.0.0.1");
        command
    }
}

/// A tool, its arguments, and a part of the result that shows that the agent ran it.
type Call = (&'static str, Value, &'static str);

/// The model makes `calls` one a turn, and then answers. The agent must print that answer.
fn finishes_the_task(agent: impl Fn(&Desk) -> Command, calls: &[Call]) {
    let write = |(turn, (name, arguments, _)): (usize, &Call)| {
        kimi(&format!("PLAN</think>«‹functions.{name}:{turn}¦{arguments}›»"))
    };
    let turns = calls.iter().enumerate().map(write).chain([format!("Found it.</think>{ANSWER}")]);
    for (mode, server) in [(Mode::Tokens, Server::Sglang), (Mode::Chat, Server::VllmWithoutParsers)] {
        let upstream = Upstream::of(server).model(shared_data().join("models/kimi-k2.5")).start();
        let rig = Rig::in_mode(mode, upstream, &[]);
        rig.upstream.replies(turns.clone().map(Reply::writes));
        let desk = Desk {
            folder: TempDir::new().unwrap(),
            gateway: rig.gateway.url().into(),
            dead_end: Upstream::of(Server::OpenAi).absent(),
        };
        desk.write("work/notes.txt", WORD);
        fs::create_dir(desk.path("home")).unwrap();

        let output = agent(&desk).arg(TASK).output().unwrap();
        println!("{}", String::from_utf8_lossy(&output.stderr));
        assert_eq!(String::from_utf8_lossy(&output.stdout).trim(), ANSWER);
        assert!(output.status.success());

        let requests = rig.upstream.requests();
        assert!(requests.iter().all(|request| request.is_chat() == (mode == Mode::Chat)));
        let results = results(requests.last().unwrap());
        assert_eq!(results.len(), calls.len());
        for (result, (_, _, expected)) in results.iter().zip(calls) {
            assert!(result.contains(expected), "{result}");
        }
        assert_eq!(rig.metric("truetoken_requests_total", &[]), calls.len() as f64 + 1.0);
        assert_eq!(rig.repairs("reasoning-history"), 0.0, "the agent did not send the reasoning back");
    }
}

/// The results of calls that the model is shown.
fn results(request: &Request) -> Vec<&str> {
    let messages = request.messages().iter().filter(|message| message["role"] == "tool");
    let in_prompt = request.prompt.split("## Return of ").skip(1);
    messages.map(|message| message["content"].as_str().unwrap()).chain(in_prompt).collect()
}

#[test]
#[ignore = "needs TRUETOKEN_DATA and tests/node"]
fn claude_code() {
    let agent = |desk: &Desk| {
        let mut command = desk.command("claude");
        command.arg("--print").envs([
            ("ANTHROPIC_BASE_URL", desk.gateway.as_str()),
            ("ANTHROPIC_AUTH_TOKEN", "unused"),
            ("ANTHROPIC_MODEL", "kimi-k2.5"),
            ("CLAUDE_CODE_MAX_CONTEXT_TOKENS", "262144"),
            ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"),
            ("DISABLE_TELEMETRY", "1"),
            ("DISABLE_AUTOUPDATER", "1"),
        ]);
        command
    };
    let calls = [
        ("ToolSearch", json!({"query": "select:CronList", "max_results": 1}), "CronList is loaded"),
        ("CronList", json!({}), "No scheduled jobs"),
        ("Read", json!({"file_path": "notes.txt"}), WORD),
    ];
    finishes_the_task(agent, &calls);
}

fn codex_as(model: &'static str) -> impl Fn(&Desk) -> Command {
    move |desk| {
        let config = format!(
            r#"
            model = "{model}"
            model_provider = "truetoken"
            model_context_window = 262144
            check_for_update_on_startup = false
            analytics.enabled = false
            feedback.enabled = false
            features.plugins = false

            [model_providers.truetoken]
            name = "truetoken"
            base_url = "{}/v1"
            wire_api = "responses"
            "#,
            desk.gateway
        );
        desk.write("home/.codex/config.toml", &config);
        let mut command = desk.command("codex");
        command.args(["exec", "--skip-git-repo-check", "--sandbox", "workspace-write"]);
        command
    }
}

#[test]
#[ignore = "needs TRUETOKEN_DATA and tests/node"]
fn codex() {
    let calls = [
        ("goals__get_goal", json!({}), "remainingTokens"),
        ("exec_command", json!({"cmd": "cat notes.txt"}), WORD),
    ];
    finishes_the_task(codex_as("kimi-k2.5"), &calls);
}

/// Under the name of a model that it knows, Codex declares custom tools and defers others.
#[test]
#[ignore = "needs TRUETOKEN_DATA and tests/node"]
fn codex_with_custom_and_deferred_tools() {
    let patch = "*** Begin Patch\n*** Add File: read.sh\n+cat notes.txt\n*** End Patch\n";
    let calls = [
        ("tool_search", json!({"query": "get_goal"}), "goals__get_goal"),
        ("goals__get_goal", json!({}), "remainingTokens"),
        ("apply_patch", json!({"input": patch}), "Success"),
        ("exec_command", json!({"cmd": "sh read.sh"}), WORD),
    ];
    finishes_the_task(codex_as("gpt-5.5"), &calls);
}

#[test]
#[ignore = "needs TRUETOKEN_DATA and tests/node"]
fn opencode() {
    let agent = |desk: &Desk| {
        let provider = json!({
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": format!("{}/v1", desk.gateway)},
            "models": {"kimi-k2.5": {"reasoning": true, "limit": {"context": 262_144, "output": 32_768}}},
        });
        let config =
            json!({"model": "truetoken/kimi-k2.5", "provider": {"truetoken": provider}, "share": "disabled"});
        desk.write("work/opencode.json", &config.to_string());
        let mut command = desk.command("opencode");
        let switches = ["AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD"];
        command.envs(switches.map(|name| (format!("OPENCODE_DISABLE_{name}"), "1")));
        command.args(["run", "--title", "Test"]);
        command
    };
    finishes_the_task(agent, &[("read", json!({"filePath": "notes.txt"}), WORD)]);
}
