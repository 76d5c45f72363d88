//! Several targets in one report, and a report beside an earlier one.

use serde_json::{Value, json};
use truetoken_probe::Report;
use truetoken_testkit::{Server, Turn, Upstream};

use crate::rig::*;

fn changes(report: &Report) -> Vec<(Value, Value)> {
    let report = json(report);
    list(&report["baseline"]["changes"])
        .iter()
        .map(|it| (it["change"].clone(), it["subject"].clone()))
        .collect()
}

#[tokio::test]
async fn servers_and_models_make_one_table() {
    let host = started(
        Upstream::of(Server::OpenRouter).names(&["kimi-k2.5", "kimi-k2.6", "other"]),
        |request, turn| dropped(turn).filter(|_| request.body["model"] == "kimi-k2.6"),
    );
    let own = healthy(Server::Vllm);
    let report =
        run(targets(&[&host, &own], &["kimi-k2.5", "kimi-k2.6"]).await.unwrap(), only(&["call"])).await;
    let table = report.to_terminal(false);
    assert!(table.lines().next().unwrap().ends_with("none on A; empty-turn on B; none on C"), "{table}");
    let row = table.lines().find(|line| line.starts_with("call ")).unwrap();
    assert_eq!(row.matches(['✓', '✗']).collect::<String>(), "✓✓✗✗✓✓");
    let report = json(&report);
    assert_eq!(sole(&report, "empty-turn")["target"], 1);
    assert_says(&report["findings"][0]["serve"]["command"], "--served-model kimi-k2.6");
    assert_eq!(report["targets"][2]["model"], Upstream::MODEL);
}

#[tokio::test]
async fn a_baseline_shows_what_was_fixed_and_what_is_new() {
    let upstream = faulty(Server::Sglang, |_, turn| leaked(turn));
    let before = report(&upstream, cheap()).await.to_json();
    plant(&upstream, |_, turn| (turn.calls.first()?.0 == "add").then(|| dropped(turn))?);
    let mut after = report(&upstream, cheap()).await;
    after.compare_with(Report::from_json(&before).unwrap());
    assert_eq!(
        changes(&after),
        [(json!("fixed"), json!("markers-leak")), (json!("new"), json!("empty-turn"))]
    );
    assert!(after.to_terminal(false).contains("A before"));
    assert!(after.to_html().contains("Since the baseline"));

    // Faults of the baseline alone do not fail the run, and checks that were not run again fix nothing.
    let mut partial = report(&upstream, only(&["answer"])).await;
    partial.compare_with(Report::from_json(&before).unwrap());
    assert_eq!(changes(&partial), [(json!("unseen"), json!("markers-leak"))]);
    assert!(partial.passed());
}

#[tokio::test]
async fn a_model_that_follows_requests_less_well_is_worse_but_no_fault() {
    let upstream = healthy(Server::Vllm);
    let before = report(&upstream, only(&["call"])).await;
    plant(&upstream, |_, turn| dropped(Turn { content: "No.".into(), ..turn }));
    let mut after = report(&upstream, only(&["call"])).await;
    after.compare_with(before);
    assert_eq!(changes(&after), [(json!("worse"), json!("call"))]);
    assert!(after.passed());
}

/// Both were written by the first release.
const VERSION_1: [&str; 2] =
    [include_str!("../fixtures/report-v1.json"), include_str!("../fixtures/report-v1-baseline.json")];

#[tokio::test]
async fn a_report_of_the_first_release_opens_whole_and_serves_as_a_baseline() {
    for saved in VERSION_1 {
        let read = Report::from_json(saved).unwrap();
        assert_eq!(json(&read), serde_json::from_str::<Value>(saved).unwrap());
        assert!(read.to_html().contains("markers-leak"));
    }
    let mut now = report(&healthy(Server::Vllm), only(&["call", "json-format"])).await;
    now.compare_with(Report::from_json(VERSION_1[0]).unwrap());
    assert_eq!(changes(&now), [(json!("fixed"), json!("markers-leak"))]);
    assert!(now.to_terminal(false).contains("\nSince the baseline\n"));
}

#[test]
fn a_byte_order_mark_is_skipped_and_what_is_no_report_is_refused() {
    let [saved, _] = VERSION_1;
    let report = Report::from_json(&format!("\u{feff}{saved}")).unwrap();
    assert!(report.to_terminal(false).starts_with("FAIL  1 fault"));
    let error = |json: &str| Report::from_json(json).unwrap_err().to_string();
    assert!(error(r#"{"version": 2}"#).contains("upgrade"));
    assert!(error(&saved.replace(r#""count": "#, r#""count": 9"#)).contains("above its trials"));
    assert!(error("FAIL  1 fault").contains("probe --json"));
}
