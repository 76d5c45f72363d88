//! The same command finishes a run, whatever ended it, with every row once.

use std::{
    fs,
    io::Write,
    process::{Child, Command, Stdio},
    time::Duration,
};

use serde_json::json;
use truetoken_testkit::{Reply, Server, eventually};

use super::rig::{ANSWER, Ended, Rig};

const NEVER: Duration = Duration::from_secs(600);

/// A `generate` in the background, killed when dropped.
struct Running(Child);

impl Running {
    /// Returns once the server has had `requests`.
    fn until(rig: &Rig, flags: &str, requests: usize) -> Self {
        let running = Self(rig.generator(flags).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
        eventually("the requests came", || rig.upstream.requests().len() >= requests);
        running
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

fn answer_only(rig: &Rig, count: usize) {
    let delay = move |number| if number < count { Duration::ZERO } else { NEVER };
    rig.upstream.script(move |request| Reply::writes(ANSWER).after(delay(request.number)));
}

#[test]
fn a_killed_run_pays_again_only_for_what_was_in_flight() {
    let rig = Rig::new(Server::Sglang, 0);
    rig.prompts((0..50).map(|number| json!({"turns": [format!("Prompt {number}"), "And?", "So?"]})));
    for kills in 1..=2 {
        answer_only(&rig, 41);
        drop(Running::until(&rig, "--concurrency 4", 45));
        assert_eq!(rig.rows().len(), 41 * kills);
        let mut rows = fs::File::options().append(true).open(rig.path("run/rows/0-of-1.jsonl")).unwrap();
        write!(rows, "{{\"id\": \"torn\", \"input_ids\": [{}", "1,".repeat(9000)).unwrap();
    }
    answer_only(&rig, usize::MAX);
    assert_eq!(rig.generate("").succeeded()["new_rows"], 68);
    rig.assert_rows(150);
    assert!(
        rig.rows()
            .iter()
            .all(|row| row["messages"].as_array().unwrap().len() as u64
                == 2 * row["turn"].as_u64().unwrap() + 2)
    );
    assert_eq!(rig.generate("").succeeded()["new_rows"], 0);
    assert_eq!(rig.upstream.requests().len(), 68);
}

#[test]
fn ctrl_c_keeps_the_replies_in_flight() {
    let rig = Rig::new(Server::Sglang, 40);
    rig.upstream.replies([Reply::writes(ANSWER).after(Duration::from_secs(2))]);
    let mut running = Running::until(&rig, "--concurrency 4", 4);
    Command::new("sh").args(["-c", &format!("kill -INT {}", running.0.id())]).status().unwrap();
    assert_eq!(running.0.wait().unwrap().code(), Some(1));
    assert_eq!(rig.rows().len(), rig.upstream.requests().len());
    assert!(rig.rows().len() < 40);
}

#[test]
fn a_full_disk_stops_the_run_between_rows() {
    let rig = Rig::new(Server::Sglang, 100);
    // A limit on file size fails a write part of the way through, as a full disk does.
    let generate = rig.generator("--concurrency 4");
    let mut limited = Command::new("sh");
    limited.args(["-c", "trap '' XFSZ; ulimit -f 32; exec \"$@\"", "sh"]).arg(generate.get_program());
    Ended::of(limited.args(generate.get_args()).current_dir(rig.path(""))).failed("cannot write run/rows/");
    assert!(fs::read(rig.path("run/rows/0-of-1.jsonl")).unwrap().ends_with(b"\n"));

    rig.generate("").succeeded();
    rig.assert_rows(100);
    assert!(rig.upstream.requests().len() <= 104);
}

#[test]
fn only_a_sibling_shard_may_write_beside_a_writer() {
    let rig = Rig::new(Server::Sglang, 30);
    answer_only(&rig, 0);
    let running = Running::until(&rig, "--shard 0/2 --concurrency 1", 1);
    answer_only(&rig, usize::MAX);
    for flags in ["--shard 0/2", "--shard 1/3", ""] {
        rig.generate(flags).failed("another process is writing");
    }
    rig.generate("--shard 1/2 --seed 5").failed("`seed` is 0, not 5");
    let sibling = rig.generate("--shard 1/2").succeeded()["rows"].as_u64().unwrap();
    drop(running);
    assert_eq!(rig.generate("").succeeded()["new_rows"], 30 - sibling);
    rig.assert_rows(30);
}

#[test]
fn what_decides_the_rows_cannot_change_but_the_rest_can() {
    let rig = Rig::new(Server::OpenRouter, 20);
    rig.generate("--limit 5").succeeded();
    for (flags, reason) in [
        ("--temperature 0.5", "`temperature` is 1.0, not 0.5"),
        ("--max-tokens 9 --dry-run", "`max_tokens` is 16384, not 9"),
        ("--thinking off", "cannot be continued"),
        (
            "--served-model moonshotai/kimi-k2.6",
            "its model is moonshotai/Kimi-K2.5, not moonshotai/kimi-k2.6",
        ),
    ] {
        rig.generate(flags).failed(reason);
    }
    let flags = "--limit 12 --budget 5 --concurrency 3 --provider-ignore x --temperature 1";
    assert_eq!(rig.generate(flags).succeeded()["new_rows"], 7);
    rig.assert_rows(12);

    let mut template =
        fs::File::options().append(true).open(rig.upstream.model().join("chat_template.jinja")).unwrap();
    write!(template, "{{# revised #}}").unwrap();
    rig.generate("").failed("chat template is not that of");
}

#[test]
fn a_run_without_rows_takes_new_settings() {
    let rig = Rig::new(Server::OpenRouter, 2);
    rig.upstream.replies([Reply::error(400, "max_tokens is too large")]);
    rig.generate("").failed("2 turns failed");
    rig.upstream.replies([Reply::writes(ANSWER)]);
    rig.generate("--max-tokens 100").succeeded();
    rig.assert_rows(2);
}
