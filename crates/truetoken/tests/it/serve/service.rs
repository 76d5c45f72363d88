//! The gateway under a service manager: starting, draining, and the limit on open files.

use std::{net::TcpStream, os::unix::net::UnixDatagram, process::Command, time::Duration};

use reqwest::Response;
use serde_json::json;
use truetoken_testkit::{Fault, Gateway, Server, Upstream, eventually};

use super::rig::{CHAT_ROUTE, Mode, Rig, block_on};
use super::script::*;

fn endless_stream(rig: &Rig) -> Response {
    rig.upstream.replies([reply(GREETING).then(Fault::Stall)]);
    let request = rig.post(CHAT_ROUTE, &with(&question(), json!({"stream": true})));
    block_on(async { request.send().await }).unwrap()
}

#[test]
fn systemd_is_told_of_readiness_and_of_how_long_stopping_may_take() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("notify");
    let manager = UnixDatagram::bind(&path).unwrap();
    manager.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let heard = || {
        let mut message = [0; 256];
        let length = manager.recv(&mut message).unwrap();
        String::from_utf8_lossy(&message[..length]).into_owned()
    };
    let env = [("NOTIFY_SOCKET", path.to_str().unwrap())];
    let mut rig = Rig::start(Upstream::of(Server::Vllm).start(), &["--drain-timeout", "70"], &env);
    assert_eq!((&*heard(), rig.health()), ("READY=1\n", 200));
    rig.gateway.terminate();
    assert_eq!(heard(), "STOPPING=1\nEXTEND_TIMEOUT_USEC=100000000\n");
    eventually("the gateway exits", || rig.gateway.exit_code() == Some(0));
}

#[test]
fn a_stream_that_outlasts_the_drain_is_an_error_for_its_client() {
    let mut rig = Rig::new(Mode::Chat, Server::Vllm, &["--drain-timeout", "0.1"]);
    let stream = endless_stream(&rig);
    rig.gateway.terminate();
    eventually("the gateway exits", || rig.gateway.exit_code() == Some(0));
    assert!(block_on(stream.text()).is_err());
    eventually("the turn is logged", || rig.gateway.log().contains("turn cancelled"));
}

#[test]
fn a_drain_takes_no_new_clients_and_a_second_sigterm_ends_it() {
    let mut rig = Rig::new(Mode::Chat, Server::Vllm, &[]);
    let _stream = endless_stream(&rig);
    rig.gateway.terminate();
    let address = rig.gateway.url().trim_start_matches("http://").to_owned();
    eventually("the port is closed", || TcpStream::connect(&address).is_err());
    assert_eq!(rig.gateway.exit_code(), None);
    rig.gateway.terminate();
    eventually("the gateway exits", || rig.gateway.exit_code() == Some(0));
}

#[test]
fn the_limit_on_open_files_is_raised_as_far_as_it_may_be() {
    let upstream = Upstream::of(Server::Vllm).start();
    let mut limited = Command::new("sh");
    limited.args([
        "-c",
        r#"ulimit -Sn 64 && ulimit -Hn 512 && exec "$@""#,
        "sh",
        env!("CARGO_BIN_EXE_truetoken"),
    ]);
    let gateway = Gateway::start(limited.args(["serve", "--mode", "chat", "--upstream", &upstream.url()]));
    assert!(gateway.log().contains("only 512 files may be open"));
}
