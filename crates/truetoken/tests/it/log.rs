//! The gateway's log, when nobody reads it.

use std::{
    io::{self, BufRead, BufReader},
    process::{Command, Stdio},
    time::Duration,
};

use serde_json::json;
use truetoken_testkit::{Reply, Server, Upstream, eventually};

/// Their log lines are several times what a pipe holds.
const TURNS: usize = 1000;

#[test]
fn a_pipe_that_is_never_read_stops_neither_turns_nor_the_exit() {
    let upstream = Upstream::of(Server::Vllm).start();
    upstream.replies([Reply::writes("Easy.</think>Done")]);
    let (reader, writer) = io::pipe().unwrap();
    let mut gateway = Command::new(env!("CARGO_BIN_EXE_truetoken"))
        .args(["serve", "--port", "0", "--mode", "chat", "--upstream", &upstream.url()])
        .env_clear()
        .env("HF_HUB_OFFLINE", "1")
        .stdin(Stdio::null())
        .stdout(writer.try_clone().unwrap())
        .stderr(writer)
        .spawn()
        .unwrap();
    let mut log = BufReader::new(reader).lines().map(Result::unwrap);
    let url = log.find_map(|line| Some(line.split_once("listening on ")?.1.to_owned())).unwrap();

    let served = tokio::runtime::Runtime::new().unwrap().block_on(ask_often(&url));
    Command::new("sh").args(["-c", &format!("kill -TERM {}", gateway.id())]).status().unwrap();
    if served.is_err() {
        gateway.kill().unwrap();
    }
    eventually("the gateway exits", || gateway.try_wait().unwrap().is_some());
    served.unwrap();
    assert!(gateway.wait().unwrap().success());
    assert!(log.count() < TURNS, "the pipe never filled");
}

async fn ask_often(url: &str) -> reqwest::Result<()> {
    let client = reqwest::Client::builder().no_proxy().timeout(Duration::from_secs(60)).build()?;
    let body = json!({"messages": [{"role": "user", "content": "Hello"}]});
    for _ in 0..TURNS {
        let reply = client.post(format!("{url}/v1/chat/completions")).json(&body).send().await?;
        reply.error_for_status()?.text().await?;
    }
    Ok(())
}
