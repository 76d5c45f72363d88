//! What a server writes stays text in every form of the report, and the key stays out.

use std::process::Command;

use serde_json::Value;
use truetoken_probe::Target;
use truetoken_testkit::{Server, Turn, Upstream};
use truetoken_turn::Endpoint;

use crate::rig::*;

const HOSTILE: &str = "\u{1b}[2J\u{1b}]0;title\u{7}\u{9b}31m\r\u{202e}<script>alert(1)</script>'$(exit 3)";
const KEY: &str = "sk-secret-123456";

#[tokio::test]
async fn a_servers_text_cannot_drive_a_terminal_a_page_or_a_shell_and_no_key_is_shown() {
    let name = format!("kimi-k2.5 {HOSTILE}");
    let upstream = started(Upstream::of(Server::OpenAi).names(&[&name]).key(KEY), |_, turn| {
        leaked(Turn { content: format!("{HOSTILE} {KEY}"), ..turn })
    });
    let endpoint = Endpoint::new(&upstream.url(), Some(KEY)).unwrap();
    let server = truetoken_turn::Server::detect(endpoint, None).await.unwrap();
    let mut targets = Target::pair(vec![server], &[]).unwrap();
    targets[0].key_variable = Some("SOME_KEY".into());
    let mut options = only(&["call"]);
    options.system = Some(format!("It's {HOSTILE}"));
    let report = run(targets, options).await;

    for form in [report.to_terminal(false), report.to_json()] {
        assert!(!form.contains(|c: char| (c.is_control() && c != '\n') || c == '\u{202e}'), "{form}");
        assert!(form.contains("\\u001b[2J") && form.contains("[key]") && !form.contains(KEY));
    }
    let page = report.to_html();
    assert!(!page.contains("<script") && page.contains("&lt;script&gt;") && !page.contains(KEY));
    let coloured = report.to_terminal(true);
    let is_colour =
        |rest: &str| rest.trim_start_matches(|c: char| c == '[' || c.is_ascii_digit()).starts_with('m');
    assert!(coloured.contains('\u{1b}') && coloured.split('\u{1b}').skip(1).all(is_colour));

    // A shell hands curl the very request that failed, and the key from its environment.
    let report = json(&report);
    let script = format!("curl() {{ printf '%s\\n' \"$@\"; }}; {}", text(&report["findings"][0]["curl"]));
    let output = Command::new("sh").args(["-c", &script]).env("SOME_KEY", KEY).output().unwrap();
    let arguments: Vec<_> = str::from_utf8(&output.stdout).unwrap().lines().collect();
    assert!(arguments.contains(&format!("Authorization: Bearer {KEY}").as_str()));
    let body: Value = serde_json::from_str(arguments.last().unwrap()).unwrap();
    assert!(upstream.requests().iter().any(|sent| sent.body == body));
    assert_eq!(body["model"], name);
}
