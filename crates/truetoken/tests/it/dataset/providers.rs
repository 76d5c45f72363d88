//! OpenRouter's providers: routing, counts, and those that lose reasoning.

use serde_json::json;
use truetoken_testkit::{Reply, Request, Server};

use super::rig::{Rig, prompt_number, routed};

/// `Hm</think>Yes` and the end token.
const TOKENS: usize = 7;

fn whole(provider: &str) -> Reply {
    routed(provider, json!({"reasoning": "Hm", "content": "Yes"}), "stop", TOKENS)
}

fn lossy(provider: &str) -> Reply {
    routed(provider, json!({"content": "Yes"}), "stop", 300)
}

fn ignores(request: &Request, provider: &str) -> bool {
    request.body["provider"]["ignore"].as_array().is_some_and(|names| names.contains(&provider.into()))
}

#[test]
fn routing_is_sent_and_each_providers_counts_are_reported() {
    let rig = Rig::new(Server::OpenRouter, 6);
    rig.upstream.script(|request| match prompt_number(request) {
        ..4 => whole("Exact"),
        _ => routed("Trims", json!({"reasoning": "Hm", "content": "Yes"}), "stop", TOKENS + 2),
    });
    let flags = "--provider-only exact,trims --provider-ignore x --quantizations int4 --max-price 0.6,3";
    let providers = rig.generate(flags).succeeded()["providers"].take();
    let expected = json!({"only": ["exact", "trims"], "ignore": ["x"], "quantizations": ["int4"],
        "max_price": {"prompt": "0.6", "completion": "3"}});
    assert_eq!(rig.upstream.requests()[0].body["provider"], expected);
    assert_eq!(providers["Exact"]["completion_differences"], json!({"0": 4}));
    assert_eq!(providers["Trims"]["completion_differences"], json!({"-2": 2}));

    let summary = rig.run("inspect run --json").succeeded();
    assert_eq!((&summary["providers"], &summary["cost"]), (&providers, &json!(1.5)));
    Rig::new(Server::Vllm, 1).generate("--quantizations fp8").failed("only OpenRouter routes");
}

#[test]
fn a_provider_that_loses_reasoning_is_excluded_and_its_turns_asked_again() {
    for concurrency in [1, 16] {
        let rig = Rig::new(Server::OpenRouter, 60);
        rig.upstream
            .script(|request| if ignores(request, "Cheap") { whole("Sound") } else { lossy("Cheap") });
        let report = rig.generate(&format!("--concurrency {concurrency}")).succeeded();
        assert_eq!(report["excluded_providers"], json!(["Cheap"]));
        rig.assert_rows(60);
        assert!(rig.rows().iter().all(|row| row["provider"] == "Sound"));
        let wasted = rig.upstream.requests().len() - 60;
        assert!(wasted <= 5 + 2 * concurrency, "{wasted}");
        // What was thrown away was still paid for, in this sitting and in the next one's eyes.
        assert_eq!(
            [&report["cost"], &rig.generate("").succeeded()["cost"]],
            [0.25 * (60 + wasted) as f64; 2]
        );
    }
}

#[test]
fn the_only_provider_losing_reasoning_stops_the_run_with_the_reason() {
    let none_left = |request: &Request| {
        if ignores(request, "Cheap") { Reply::error(404, "No endpoints") } else { lossy("Cheap") }
    };
    type Script = fn(&Request) -> Reply;
    let scripts: [(Server, &str, Script); 4] = [
        (Server::OpenRouter, "", none_left),
        (Server::OpenRouter, "", |_| lossy("Cheap")),
        (Server::OpenRouter, "--provider-only cheap", |_| lossy("Cheap")),
        // With thinking switched off at the server, nothing is hidden, but the prompt is not the one we rendered.
        (Server::OpenAi, "", |_| routed("Cheap", json!({"content": "Yes"}), "stop", 4)),
    ];
    for (server, flags, script) in scripts {
        let rig = Rig::new(server, 500);
        rig.upstream.script(script);
        rig.generate(&format!("--concurrency 2 {flags}"))
            .failed("Cheap keeps answering without the model's reasoning");
        assert!(rig.rows().is_empty() && rig.upstream.requests().len() < 40);
    }
}

#[test]
fn a_rare_loss_is_only_asked_again_and_thinking_off_expects_no_reasoning() {
    let rig = Rig::new(Server::OpenRouter, 100);
    rig.upstream.script(|request| match request.number % 10 {
        _ if ignores(request, "Only") => Reply::error(404, "No endpoints"),
        9 => routed("Only", json!({"content": "Yes, and"}), "length", 300),
        _ => whole("Only"),
    });
    assert_eq!(rig.generate("--concurrency 1").succeeded()["excluded_providers"], json!([]));
    rig.assert_rows(100);
    assert!(rig.rows().iter().all(|row| row["finish_reason"] == "stop"));

    let rig = Rig::new(Server::OpenRouter, 1);
    rig.upstream.replies([lossy("A")]);
    rig.generate("--thinking off").succeeded();
    assert_eq!(rig.upstream.requests()[0].body["reasoning"], json!({"enabled": false}));
    rig.assert_rows(1);
}
