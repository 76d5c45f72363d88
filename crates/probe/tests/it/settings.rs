//! What a report says of itself and of the server, and what the server's settings add to a finding.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use jiff::Timestamp;
use serde_json::{Value, json};
use truetoken_testkit::{Server, Turn, Upstream};

use crate::rig::*;

fn sglang(info: Value) -> Upstream {
    let setup = Upstream::of(Server::Sglang).context(2000);
    started(setup.answering("/server_info", move |_| info.to_string()), |_, _| None)
}

#[tokio::test]
async fn a_report_has_its_date_and_versions_and_settings_but_no_secret() {
    let upstream = sglang(json!({
        "version": "1.0.1.post2", "tool_call_parser": "kimi_k2", "kv_cache_dtype": "fp8_e4m3",
        "api_key": "secret-1", "admin_api_key": "secret-2", "launch_command": "sglang serve --api-key secret-3",
        "model_path": "https://user:secret-4@models.example/kimi",
    }));
    let start = Timestamp::now().as_second();
    let report = report(&upstream, only(&["answer"])).await;
    for form in [report.to_json(), report.to_terminal(false), report.to_html()] {
        assert!(
            form.contains("1.0.1.post2") && form.contains("fp8_e4m3") && !form.contains("secret"),
            "{form}"
        );
    }
    let report = json(&report);
    let date: Timestamp = text(&report["date"]).parse().unwrap();
    assert!((start..=Timestamp::now().as_second()).contains(&date.as_second()));
    assert_eq!(report["truetoken_version"], env!("CARGO_PKG_VERSION"));
    let settings = json!({"context": 2000, "tool_call_parser": "kimi_k2", "kv_cache_dtype": "fp8_e4m3"});
    assert_eq!(report["targets"][0]["settings"], settings);
}

#[tokio::test]
async fn a_baseline_shows_which_settings_changed() {
    let before = sglang(json!({"version": "0.5.9", "tool_call_parser": null, "tp_size": 8}));
    let after = sglang(json!({"version": "1.0.1", "tool_call_parser": "kimi_k2", "tp_size": 8}));
    let mut now = report(&after, only(&["answer"])).await;
    now.compare_with(report(&before, only(&["answer"])).await);
    let page = now.to_terminal(false);
    let changes: Vec<_> = page.lines().filter_map(|line| line.strip_prefix("  setting     ")).collect();
    assert_eq!(changes, ["version: 0.5.9, now 1.0.1", "tool_call_parser: unset, now kimi_k2"]);
    assert!(page.contains("Since the baseline (2"), "{page}");
}

#[tokio::test]
async fn sglang_shows_a_miss_by_leaving_its_details_out_but_only_in_a_version_that_has_them() {
    let off = sglang(json!({"version": "1.0.1", "disable_radix_cache": true}));
    let found = json(&report(&off, only(&["prefix-cache"])).await);
    assert_eq!(sole(&found, "cache-miss")["fix"], "Restart SGLang without `--disable-radix-cache`.");

    let old = sglang(json!({"version": "0.5.9"}));
    let unknown = json(&report(&old, only(&["prefix-cache"])).await);
    assert_eq!(check(&unknown, "prefix-cache")["result"], "not-applicable");
    assert_eq!(old.requests().iter().filter(|request| is_second_turn(request)).count(), 1);
}

#[tokio::test]
async fn vllm_shows_its_cache_in_its_metrics() {
    for (setting, hit) in [("True", 1200), ("False", 0)] {
        let hits = Arc::new(AtomicUsize::new(7000));
        let shown = Arc::clone(&hits);
        let setup = Upstream::of(Server::Vllm).context(2000).answering("/metrics", move |_| {
            format!(
                "vllm:cache_config_info{{block_size=\"16\",cache_dtype=\"auto\",enable_prefix_caching=\"{setting}\",\
                 mamba_block_size=\"None\"}} 1.0\nvllm:prefix_cache_hits_total{{engine=\"0\"}} {}.0\n",
                shown.load(Ordering::SeqCst)
            )
        });
        let upstream = setup.start();
        upstream.script(move |request| {
            hits.fetch_add(if is_second_turn(request) { hit } else { 0 }, Ordering::SeqCst);
            Turn::for_request(request).written()
        });
        let report = json(&report(&upstream, only(&["prefix-cache"])).await);
        let settings = json!({
            "context": 2000, "cache_dtype": "auto", "block_size": 16, "enable_prefix_caching": hit > 0,
        });
        assert_eq!(report["targets"][0]["settings"], settings);
        assert_eq!(report["targets"][0]["server_version"], "0.32.0");
        if hit > 0 {
            assert_eq!(check(&report, "prefix-cache")["result"], "pass");
        } else {
            assert_says(&sole(&report, "cache-miss")["fix"], "with `--enable-prefix-caching`");
        }
    }
}
