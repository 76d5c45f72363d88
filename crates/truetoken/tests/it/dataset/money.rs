//! Dry runs, budgets and empty balances.

use serde_json::json;
use truetoken_testkit::{Reply, Server, Upstream};

use super::rig::{ANSWER, Ended, Rig, masked, routed};

#[test]
fn a_dry_run_sends_and_writes_nothing_and_its_ceiling_holds() {
    let rig = Rig::new(Server::OpenRouter, 0);
    rig.prompts([
        json!({"turns": ["Ring \u{7}", "Again"]}),
        json!({"turns": ["Ring \u{7}", "Again"]}),
        json!({}),
    ]);
    let text = Ended::of(&mut rig.on_upstream("generate prompts.jsonl --out run --dry-run --max-tokens 50"));
    for part in [
        "prompts.jsonl     3    1           1         1      2",
        "Ring \\u{7}<|im_end|>",
        "max_tokens 50",
        "Cost ceiling: $0.000",
    ] {
        assert!(text.stdout.contains(part), "{} lacks {part}", text.stdout);
    }
    assert!(text.stderr.contains("prompts.jsonl:3: "));
    let estimate = rig.generate("--dry-run --max-tokens 50").succeeded();
    assert!(rig.upstream.requests().is_empty() && !rig.path("run").exists());

    rig.upstream.replies([Reply::writes(format!("Hm.</think>{}", "a long answer ".repeat(9)))]);
    rig.generate("--max-tokens 50").succeeded();
    let [prompt, output] =
        [0, 1].map(|bit| rig.rows().iter().map(|row| masked(row, bit).len() as f64).sum::<f64>());
    let most = |name: &str| estimate[name].as_f64().unwrap();
    assert!(
        (prompt..1.5 * prompt).contains(&most("max_prompt_tokens"))
            && most("max_completion_tokens") == output
    );
    // The server lists $1 and $2 for a million.
    assert!((most("max_cost") * 1e6 - most("max_prompt_tokens") - 2.0 * output).abs() < 1e-6);
    assert_eq!(rig.generate("--dry-run --max-tokens 50").succeeded()["requests"], 0);
}

#[test]
fn a_dry_run_needs_no_server() {
    let rig = Rig::with(Upstream::of(Server::Sglang).absent());
    rig.prompts([json!("Hello")]);
    assert_eq!(rig.generate("--dry-run").succeeded()["requests"], 1);
    rig.generate("--wait=0").failed("cannot reach the upstream");
}

#[test]
fn the_budget_covers_every_sitting_and_is_not_passed() {
    let rig = Rig::new(Server::OpenRouter, 300);
    rig.upstream.replies([routed("A", json!({"reasoning": "Hm", "content": "Yes"}), "stop", 7)]);
    // At this price, a reply of the greatest length costs as much as each scripted one.
    for (budget, rows) in [(10.1, 40), (10.1, 40), (15.0, 60)] {
        let report = rig.generate(&format!("--budget {budget} --max-tokens 250 --price 0,1000")).succeeded();
        assert_eq!(
            (&report["stop"]["reason"], &report["cost"]),
            (&json!("budget"), &json!(0.25 * rows as f64))
        );
        assert_eq!(rig.upstream.requests().len(), rows);
        rig.assert_rows(rows);
    }
}

#[test]
fn the_budget_counts_what_a_provider_bills_to_the_users_own_key() {
    let cases = [
        (json!({"cost": 0.05, "is_byok": true}), 1.05),
        (json!({"cost": 0, "is_byok": true}), 1.0),
        (json!({"cost": 0.05}), 1.05),
        (json!({"cost": 1.0, "is_byok": false}), 1.0),
        (json!({"cost": 1.0}), 1.0),
    ];
    for (mut usage, cost) in cases {
        usage["cost_details"] = json!({"upstream_inference_cost": 1.0});
        let choice = json!({"message": {"reasoning": "Hm", "content": "Yes"}, "finish_reason": "stop"});
        let rig = Rig::new(Server::OpenRouter, 20);
        rig.upstream.replies([Reply::json(200, &json!({"choices": [choice], "usage": usage}))]);
        let report = rig.generate("--budget 2.5 --concurrency 1").succeeded();
        assert_eq!([&report["rows"], &report["cost"]], [2.0, 2.0 * cost], "{usage}");
    }
}

#[test]
fn a_budget_needs_a_cost_or_a_price() {
    let rig = Rig::new(Server::Moonshot, 5);
    rig.generate("--budget 1").failed("--budget needs --price");
    assert_eq!(rig.upstream.requests().len(), 1);
    rig.generate("--budget 1 --price 0,1000 --max-tokens 16384").succeeded();
    let row = rig.rows().pop().unwrap();
    assert_eq!(row["cost"], row["usage"]["completion_tokens"].as_f64().unwrap() / 1000.0);
}

#[test]
fn an_empty_balance_stops_at_once_and_a_full_one_goes_on() {
    let rig = Rig::new(Server::OpenRouter, 50);
    rig.upstream.script(|request| match request.number {
        ..10 => Reply::writes(ANSWER),
        _ => Reply::error(402, "Insufficient credits"),
    });
    assert_eq!(rig.generate("--concurrency 2").failed("out of credit")["rows"], 10);
    assert!(rig.upstream.requests().len() <= 12);
    rig.upstream.replies([Reply::writes(ANSWER)]);
    rig.generate("").succeeded();
    rig.assert_rows(50);
}
