//! `truetoken probe`: its exit codes, messages, files and keys. Its findings are tested in its own crate.

use std::{
    fs,
    io::{BufRead, BufReader},
    process::{Command, Output, Stdio},
};

use serde_json::{Value, json};
use tempfile::TempDir;
use truetoken_testkit::{Gateway, Server, Setup, Turn, Upstream};

const KEY: &str = "sk-first-secret";

fn obedient(setup: Setup) -> Upstream {
    let upstream = setup.start();
    upstream.script(|request| Turn::for_request(request).written());
    upstream
}

fn truetoken(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_truetoken"));
    command.env_clear().args(arguments);
    command
}

fn probe(arguments: &[&str]) -> Command {
    truetoken(&[&["probe"], arguments].concat())
}

/// The exit code, stdout and stderr.
fn run(command: &mut Command) -> (i32, String, String) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    (status.code().unwrap(), String::from_utf8(stdout).unwrap(), String::from_utf8(stderr).unwrap())
}

#[test]
fn the_verdict_comes_first_and_sets_the_exit_code() {
    let (code, out, log) = run(&mut probe(&[&obedient(Upstream::of(Server::Vllm)).url()]));
    assert!(code == 0 && out.starts_with("PASS  No fault in "), "{out}");
    assert!(log.contains("sending about 320 requests"), "{log}");
    assert!(log.contains("gets about 260,000 prompt tokens"), "{log}");

    let (code, out, _) = run(&mut probe(&[&obedient(Upstream::of(Server::VllmWithoutParsers)).url()]));
    assert!(code == 1 && out.starts_with("FAIL  1 fault in "), "{out}");
    assert!(out.contains("--enable-auto-tool-choice --tool-call-parser kimi_k2 --reasoning-parser kimi_k2"));
    assert!(!out.contains('\u{1b}'));
}

#[test]
fn the_gateway_passes_in_front_of_a_server_that_fails() {
    let upstream = obedient(Upstream::of(Server::VllmWithoutParsers));
    // vLLM is asked under `none`, which is how it hands over the calls that it cannot parse.
    upstream.script(|request| {
        let mut request = request.clone();
        if request.body["skip_special_tokens"] == false {
            request.body["tool_choice"] = "auto".into();
        }
        Turn::for_request(&request).written()
    });
    let gateway = Gateway::start(&mut truetoken(&["serve", "--mode", "chat", "--upstream", &upstream.url()]));
    let checks = "reasoning,call,parallel-calls,foreign-ids,agent-loop,cut-call,shape,usage";
    let (code, out, _) = run(&mut probe(&[&upstream.url(), gateway.url(), "--check", checks]));
    assert_eq!(code, 1);
    assert!(out.lines().next().unwrap().ends_with("markers-leak on A; none on B"), "{out}");
    assert!(out.contains(&format!("B: {} on truetoken at", Upstream::MODEL)));
}

#[test]
fn a_saved_report_is_a_baseline_and_the_page_is_written() {
    let folder = TempDir::new().unwrap();
    let broken = obedient(Upstream::of(Server::VllmWithoutParsers));
    let (_, saved, _) = run(&mut probe(&[&broken.url(), "--check", "call", "--json"]));
    let finding = &serde_json::from_str::<Value>(&saved).unwrap()["findings"][0];
    assert_eq!((&finding["kind"], &finding["streaming_only"]), (&json!("markers-leak"), &json!(false)));
    fs::write(folder.path().join("old.json"), saved).unwrap();

    let mended = obedient(Upstream::of(Server::Vllm));
    let arguments = [&mended.url(), "--check", "call", "--baseline", "old.json", "--html", "new.html"];
    let (code, out, _) = run(probe(&arguments).current_dir(&folder));
    assert!(code == 0 && out.contains("fixed       markers-leak: 8/8, now 0/8 failed"), "{out}");
    assert!(fs::read_to_string(folder.path().join("new.html")).unwrap().contains("Since the baseline"));
}

#[test]
fn own_requests_are_scored_against_a_reference() {
    let folder = TempDir::new().unwrap();
    let tool = json!({"type": "function", "function": {"name": "glob"}});
    let request = json!({"messages": [{"role": "user", "content": "List all files"}], "tools": [tool]});
    fs::write(folder.path().join("own.jsonl"), request.to_string()).unwrap();
    let [first, second] = [Server::Vllm, Server::Sglang].map(|server| obedient(Upstream::of(server)));
    let arguments =
        [&first.url(), &second.url(), "--requests", "own.jsonl", "--reference", &(second.url() + "/v1")];
    let (code, out, _) = run(probe(&arguments).current_dir(&folder));
    assert!(code == 0 && out.contains("100.0% streamed") && out.contains("accuracy 100.0%"), "{out}");
}

#[test]
fn a_mistake_is_one_message_and_nothing_is_generated() {
    let folder = TempDir::new().unwrap();
    let (open, locked) =
        (obedient(Upstream::of(Server::Vllm)), obedient(Upstream::of(Server::Vllm).key(KEY)));
    let absent = Upstream::of(Server::Vllm).absent();
    let url = open.url();
    let mistakes: [(&[&str], _, _); 12] = [
        (&[&absent.url()], 1, "--wait waits"),
        (&[&absent.url(), "--wait=0.01"], 1, "gave up waiting"),
        (&[&format!("{url}/wrong")], 1, "check that it is the API's URL"),
        (&[&locked.url(), "--wait"], 1, "TRUETOKEN_UPSTREAM_KEY"),
        (&[&url, "--served-model", "kimi"], 1, "one of moonshotai/Kimi-K2.5"),
        (&[&url, "--baseline", "none.json"], 1, "cannot read none.json"),
        (&[&url, "--html", "none/page.html"], 1, "cannot write none/page.html"),
        (&[&url, "--wait", "60"], 2, "--wait=60"),
        (&["ftp://127.0.0.1"], 2, "must be a URL"),
        (&[&url, "--trials", "0"], 2, "--trials"),
        (&[&url, "--long-prompt", "32"], 2, "--long-prompt"),
        (&[&url, "--costly", "--no-costly"], 2, "--no-costly"),
    ];
    for (arguments, expected, advice) in mistakes {
        let (code, out, log) = run(probe(arguments).current_dir(&folder));
        assert_eq!(
            (code, out.as_str(), log.matches("error:").count()),
            (expected, "", 1),
            "{arguments:?}: {log}"
        );
        assert!(log.contains(advice), "{arguments:?}: {log}");
    }
    let (code, out, _) = run(&mut probe(&[&url, "--dry-run"]));
    assert!(code == 0 && out.starts_with("The probe would send about 320 requests"), "{out}");
    assert_eq!(open.requests().len() + locked.requests().len(), 0);
}

#[test]
fn a_host_is_spared_the_long_prompts_until_they_are_asked_for() {
    let host = obedient(Upstream::of(Server::OpenRouter));
    let (_, out, _) = run(&mut probe(&[&host.url(), "--dry-run"]));
    let spared = "may charge, so it is spared agent-prompt, prefix-cache and long-prompt; --costly sends about 260,000";
    assert!(out.contains(spared), "{out}");

    let (_, out, _) =
        run(&mut probe(&[&host.url(), "--dry-run", "--json", "--costly", "--long-prompt", "100000"]));
    let cost = &serde_json::from_str::<Value>(&out).unwrap()["costly"][0];
    assert_eq!((&cost["runs"], &cost["prompt_tokens"]), (&json!(true), &json!(532_000)));
    assert_eq!(host.requests().len(), 0);
}

#[test]
fn it_waits_for_a_server_that_is_loading() {
    let upstream = obedient(Upstream::of(Server::LlamaCpp));
    upstream.set_loading(true);
    let mut command = probe(&["--wait", &upstream.url(), "--check", "answer"]);
    let mut child = command.stderr(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    let mut log = BufReader::new(child.stderr.take().unwrap()).lines();
    assert!(log.next().unwrap().unwrap().contains("waiting for"));
    upstream.set_loading(false);
    assert!(child.wait().unwrap().success());
}

#[test]
fn a_key_goes_only_to_its_own_host() {
    let first = obedient(Upstream::of(Server::Vllm).key(KEY));
    let second = obedient(Upstream::of(Server::Sglang));
    let other_host = second.url().replace("127.0.0.1", "localhost");
    let keys_sent = |own_key: &str| {
        second.script(|request| Turn::for_request(request).written());
        let keys = [("TRUETOKEN_UPSTREAM_KEY", KEY), ("TRUETOKEN_UPSTREAM_KEY_2", own_key)];
        assert_eq!(run(probe(&[&first.url(), &other_host, "--check", "answer"]).envs(keys)).0, 0);
        second.requests()[0].headers.get("authorization").cloned()
    };
    assert_eq!(keys_sent(""), None);
    assert_eq!(keys_sent("sk-second").unwrap(), "Bearer sk-second");
}
