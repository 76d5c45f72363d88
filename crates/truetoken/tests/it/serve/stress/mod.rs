//! The gateway under load, under faults and at its limits. Memory is read from `/proc`.

mod clients;
mod faults;
mod load;
mod replies;
mod requests;
mod strangers;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use reqwest::Client;
use serde_json::{Value, json};
use truetoken_testkit::{Server, Upstream, eventually};

use super::rig::{CHAT_ROUTE, Mode, Rig};
use super::script::{GREETING, question, writes};

const MIB: usize = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(90);
const MODES: [Mode; 2] = [Mode::Tokens, Mode::Chat];

/// A rig in front of vLLM that has served a turn, so that what it takes from here on is the test's doing.
fn warm(mode: Mode, flags: &[&str]) -> Rig {
    let rig = Rig::in_mode(mode, Upstream::of(Server::Vllm).without_record().start(), flags);
    assert_serves(&rig);
    rig
}

fn assert_serves(rig: &Rig) {
    assert_eq!(rig.ask(&question(), writes(GREETING)).content, "Hi.");
}

/// Runs `work`, in which the gateway's memory may grow by `most` bytes at its peak, and sees it idle and well after.
#[track_caller]
fn within(rig: &Rig, most: usize, work: impl FnOnce()) {
    let before = rig.gateway.memory();
    work();
    let growth = rig.gateway.peak_memory().saturating_sub(before);
    println!("memory grew by {} MiB, of {} allowed", growth / MIB, most / MIB);
    assert!(growth <= most);
    await_turns(rig, 0);
    assert_serves(rig);
}

fn await_turns(rig: &Rig, count: usize) {
    let has_them = || rig.metric("truetoken_turns_in_progress", &[]) == count as f64;
    eventually(&format!("{count} turns are in progress"), has_them);
}

/// Thousands of connections need more files than a shell allows by default.
fn allow_many_files() {
    assert!(rlimit::increase_nofile_limit(20_000).unwrap() >= 10_000, "raise `ulimit -Hn` to 10000");
}

fn client() -> Client {
    Client::builder().no_proxy().timeout(PATIENCE).build().unwrap()
}

/// A connection on which `start` has been sent.
fn connect(rig: &Rig, start: &str) -> TcpStream {
    let mut stream = TcpStream::connect(rig.gateway.url().trim_start_matches("http://")).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(start.as_bytes()).unwrap();
    stream
}

/// The head of a chat request whose body has this length.
fn head(length: usize) -> String {
    format!("POST {CHAT_ROUTE} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {length}\r\n\r\n")
}

/// All that comes until the gateway closes the connection.
fn until_closed(mut stream: &TcpStream) -> String {
    let mut bytes = Vec::new();
    if let Err(error) = stream.read_to_end(&mut bytes) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
    String::from_utf8_lossy(&bytes).into()
}

/// A request whose question has this text.
fn asking(text: &str) -> Value {
    json!({"messages": [{"role": "user", "content": text}]})
}

/// The event of a chat stream that has this delta.
fn chat_event(delta: &str) -> String {
    format!("data: {{\"choices\":[{{\"delta\":{delta}}}]}}\n\n")
}

/// Text that does not repeat soon enough to be a runaway.
fn counting(from: usize, numbers: usize) -> String {
    (from..from + numbers).map(|number| format!("{number:07} ")).collect()
}
