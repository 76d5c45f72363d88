//! Captures that go on for long: their size, their limit, and what survives a kill.

use std::fs;

use serde_json::{Value, json};
use truetoken_testkit::{Gateway, Reply, Server, eventually};

use super::{
    capture::{await_log, post, stop},
    rig::{Rig, call, masked, section, weather_tool},
};

/// A client that sends its whole history each turn.
struct Agent {
    name: &'static str,
    messages: Vec<Value>,
}

impl Agent {
    fn new(name: &'static str) -> Self {
        Self { name, messages: vec![json!({"role": "user", "content": "Go on for long"})] }
    }

    fn body(&self) -> Value {
        json!({"messages": self.messages, "tools": [{"type": "function", "function": weather_tool()[0]}]})
    }

    fn take_turn(&mut self, gateway: &Gateway) {
        let turn = post(gateway, &self.body(), "any").1["choices"][0]["message"].take();
        let result = format!("{} is told of rain. ", self.name).repeat(20);
        let answer = json!({"role": "tool", "tool_call_id": turn["tool_calls"][0]["id"], "content": result});
        self.messages.extend([turn, answer]);
    }
}

fn calls_for_ever(rig: &Rig) {
    rig.upstream.script(|request| {
        let round =
            format!("{}{}", request.prompt, request.body["messages"]).matches("told of rain").count() / 20;
        let written = section(&[call("weather", round, r#"{"city": "Oslo"}"#)]);
        Reply::writes(format!("Round {round}.</think>{written}"))
    });
}

fn rig_and_gateway(flags: &str) -> (Rig, Gateway) {
    let rig = Rig::new(Server::Vllm, 0);
    calls_for_ever(&rig);
    let gateway = Gateway::start(&mut rig.on_upstream(&format!("serve --capture run {flags}")));
    (rig, gateway)
}

fn bytes_of(rig: &Rig, folder: &str) -> u64 {
    fs::metadata(rig.path(&format!("{folder}/0-of-1.jsonl"))).unwrap().len()
}

fn export(rig: &Rig) -> Vec<Value> {
    rig.run("export run --out out/a.jsonl").succeeded();
    rig.lines("out")
}

#[test]
fn four_times_the_turns_take_four_times_the_disk_and_each_session_is_one_row() {
    for mode in ["tokens", "chat"] {
        let (rig, gateway) = rig_and_gateway(&format!("--mode {mode}"));
        // They open alike, and take turns.
        let mut agents = ["Ann", "Bob", "Eve"].map(Agent::new);
        let mut sizes = Vec::new();
        for round in 1..=24 {
            agents.iter_mut().for_each(|agent| agent.take_turn(&gateway));
            if round % 6 == 0 {
                eventually("the turns are on disk", || rig.lines("run/rows").len() == 3 * round);
                sizes.push(bytes_of(&rig, "run/rows") as f64);
            }
        }
        // The first quarter is smaller, since a first turn brings no result.
        let second_quarter = sizes[1] - sizes[0];
        let last_quarter = sizes[3] - sizes[2];
        assert!(last_quarter < 1.1 * second_quarter && sizes[3] < 4.0 * last_quarter, "{mode}: {sizes:?}");
        rig.assert_rows(72);

        // The scripted chat API numbers each turn's calls from 0, so no prompt holds the ids of the turn before.
        if mode == "chat" {
            continue;
        }
        let rows = rig.rows();
        for (row, request) in rows.iter().zip(rig.upstream.requests()) {
            assert_eq!(masked(row, 0), request.prompt_ids);
        }
        let sessions = export(&rig);
        assert_eq!(sessions.len(), 3);
        for (first, session) in sessions.iter().enumerate() {
            let sampled: Vec<_> = rows[first..].iter().step_by(3).flat_map(|row| masked(row, 1)).collect();
            assert_eq!(masked(session, 1), sampled);
        }
    }
}

#[test]
fn a_session_goes_on_whole_across_kills_and_torn_lines() {
    let (rig, mut gateway) = rig_and_gateway("");
    let mut agent = Agent::new("Ann");
    for kills in 1..=3 {
        (0..4).for_each(|_| agent.take_turn(&gateway));
        eventually("the turns are on disk", || rig.lines("run/rows").len() == 4 * kills);
        drop(gateway);
        let path = rig.path("run/rows/0-of-1.jsonl");
        fs::write(&path, fs::read_to_string(&path).unwrap() + r#"{"id": "torn", "extends": {"id"#).unwrap();
        rig.assert_rows(4 * kills);
        gateway = Gateway::start(&mut rig.on_upstream("serve --capture run"));
    }
    assert_eq!(export(&rig).len(), 1);
}

#[test]
fn other_lines_can_be_deleted_and_a_missing_one_is_named() {
    let (rig, mut gateway) = rig_and_gateway("");
    post(&gateway, &json!({"messages": [{"role": "user", "content": "Forget me"}]}), "any");
    let mut agent = Agent::new("Ann");
    (0..3).for_each(|_| agent.take_turn(&gateway));
    stop(&mut gateway);
    let rows = rig.rows();
    let path = rig.path("run/rows/0-of-1.jsonl");
    let text = fs::read_to_string(&path).unwrap();
    let lines: Vec<_> = text.split_inclusive('\n').collect();

    fs::write(&path, lines[1..].concat()).unwrap();
    assert_eq!(rig.rows(), rows[1..]);

    fs::write(&path, [lines[1], lines[3], lines[2]].concat()).unwrap();
    let id = rows[2]["id"].as_str().unwrap();
    rig.run("export run --out a.jsonl")
        .failed(&format!(":2: this line is not a row (it goes on from `{id}`"));
}

#[test]
fn a_file_that_is_emptied_under_the_gateway_starts_with_a_whole_row() {
    let (rig, mut gateway) = rig_and_gateway("");
    let mut agent = Agent::new("Ann");
    agent.take_turn(&gateway);
    eventually("the turn is on disk", || rig.rows().len() == 1);
    fs::write(rig.path("run/rows/0-of-1.jsonl"), "").unwrap();
    (0..2).for_each(|_| agent.take_turn(&gateway));
    stop(&mut gateway);
    rig.assert_rows(2);
}

#[test]
fn the_limit_is_never_passed_and_capture_goes_on_once_there_is_room() {
    let (rig, mut gateway) = rig_and_gateway("--capture-max-disk 20kB");
    let mut agent = Agent::new("Ann");
    (0..12).for_each(|_| agent.take_turn(&gateway));
    await_log(&gateway, "run has reached --capture-max-disk");
    stop(&mut gateway);
    assert!((16_000..=20_000).contains(&bytes_of(&rig, "run/rows")));
    let kept = rig.rows().len();
    await_log(&gateway, &format!("turns that were not captured: {}", 12 - kept));
    rig.assert_rows(kept);

    let mut gateway = Gateway::start(&mut rig.on_upstream("serve --capture run --capture-max-disk 20kB"));
    agent.take_turn(&gateway);
    await_log(&gateway, "run has reached --capture-max-disk");
    fs::rename(rig.path("run"), rig.path("january")).unwrap();
    Agent::new("Bob").take_turn(&gateway);
    stop(&mut gateway);
    assert_eq!(rig.lines("january/rows").len(), kept);
    rig.assert_rows(1);
}

#[test]
fn rows_and_failures_say_whose_they_are_and_when() {
    let rig = Rig::new(Server::Vllm, 0);
    calls_for_ever(&rig);
    fs::write(rig.path("keys.toml"), "ann = \"sk-secret\"\n").unwrap();
    let mut gateway = Gateway::start(&mut rig.on_upstream("serve --capture run --keys keys.toml"));
    let mut agent = Agent::new("Ann");
    let (served_id, reply) = post(&gateway, &agent.body(), "sk-secret");
    agent.messages.push(reply["choices"][0]["message"].clone());
    agent.messages.push(json!({"role": "user", "content": "A long text. ".repeat(1000)}));

    rig.upstream.replies([Reply::error(400, "Not this one")]);
    post(&gateway, &agent.body(), "sk-secret");
    rig.upstream.go_down();
    post(&gateway, &agent.body(), "sk-secret");
    let (failed_id, _) = post(&gateway, &agent.body(), "sk-secret");
    stop(&mut gateway);

    let row = rig.run(&format!("inspect run --json --row {served_id}")).succeeded();
    let failure = rig.run(&format!("inspect run --failure {failed_id}")).succeeded();
    assert_eq!([&row["request_id"], &row["caller"]], [&served_id, "ann"]);
    assert_eq!([&failure["request_id"], &failure["caller"]], [&failed_id, "ann"]);
    let times = [&row, &failure].map(|line| line["time"].as_str().unwrap());
    assert!(times[0] <= times[1] && times[0].len() == "2026-01-31T12:00:00.000Z".len(), "{times:?}");
    assert_eq!(failure["conversation"], row["conversation"]);
    assert_eq!(failure["messages"][2], agent.messages[2]);
    assert_eq!(failure["tools"], agent.body()["tools"]);

    let summary = rig.run("inspect run --json").succeeded();
    assert_eq!(summary["failures"], json!({"refused": 1, "upstream_unavailable": 2}));
    assert!(bytes_of(&rig, "run/failures") < 2 * 13_000, "each repeats the long text");
    assert!(!format!("{:?}{:?}", rig.lines("run/rows"), rig.lines("run/failures")).contains("sk-secret"));
}
