//! A tool that is loaded in the middle of a session leaves the start of the prompt alone, where the model allows.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;
use truetoken_testkit::{Reply, Server, Specimen, Upstream, shared_data, toy_kimi};
use truetoken_turn::ModeChoice;

use crate::rig::*;

/// A request before and after `glob` is loaded, in each way that an API has for that.
fn loadings() -> [(&'static str, Value, Value); 3] {
    let schema = &glob()["function"]["parameters"];
    let question = json!({"role": "user", "content": "Go."});

    let late =
        json!({"name": "glob", "description": "Comes late.", "input_schema": schema, "defer_loading": true});
    let tools = json!([{"name": "search", "input_schema": {}}, late]);
    let messages = |messages: Value| json!({"max_tokens": 999, "tools": tools, "messages": messages});
    let call = json!({"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "search", "input": {}}]});
    let result = |content| json!({"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [content]}]});
    let referred = result(json!({"type": "tool_reference", "tool_name": "glob"}));
    let addition = json!({"type": "tool_addition", "tool": {"type": "tool_reference", "name": "glob"}});
    let added = json!([question, call, result(json!({"type": "text", "text": "Found."})), {"role": "system", "content": [addition]}]);

    let responses =
        |input: Value| json!({"tools": [{"type": "tool_search", "execution": "client"}], "input": input});
    let late =
        json!({"type": "function", "name": "glob", "description": "Comes late.", "parameters": schema});
    let search = json!({"type": "tool_search_call", "call_id": "1", "arguments": {}});
    let found = json!({"type": "tool_search_output", "call_id": "1", "tools": [late]});
    [
        ("/v1/messages", messages(json!([question])), messages(json!([question, call, referred]))),
        ("/v1/messages", messages(json!([question])), messages(added)),
        ("/v1/responses", responses(json!([question])), responses(json!([question, search, found]))),
    ]
}

/// Checks that the tool is shown once, and says whether the prompt kept its start.
async fn keeps_prefix(model: TempDir, template: &str) -> bool {
    fs::write(model.path().join("chat_template.jinja"), template).unwrap();
    let rig = Rig::new(Upstream::of(Server::Vllm).model(model).start(), ModeChoice::Tokens).await;

    let mut kept = Vec::new();
    for (route, before, after) in loadings() {
        // Only the prompts matter.
        let first = rig.post(route, &before, [Reply::error(400, "No.")]).await;
        let second = rig.post(route, &after, [Reply::error(400, "No.")]).await;
        let (start, opening) = first.sent[0].prompt.rsplit_once("Go.").unwrap();
        let prompt = &second.sent[0].prompt;
        assert_eq!(prompt.matches("Comes late.").count(), 1, "{prompt}");
        assert!(prompt.ends_with(&opening[opening.len() - 7..]), "{prompt}");
        kept.push(prompt.starts_with(start));
    }
    assert!(kept.iter().all(|&one| one == kept[0]), "{kept:?}");
    kept[0]
}

#[tokio::test]
async fn it_goes_to_the_top_only_if_the_template_has_no_place_for_it() {
    let template = fs::read_to_string(toy_kimi().path().join("chat_template.jinja")).unwrap();
    assert!(!keeps_prefix(toy_kimi(), &template).await);
    assert!(keeps_prefix(toy_kimi(), &format!("{template}{{#- defer_loading -#}}")).await);
    let closing = "<|im_end|>\n{%- endfor -%}\n{%- if add";
    let in_messages = format!("{{{{ m.tools|tojson if m.tools else '' }}}}{closing}");
    assert!(keeps_prefix(toy_kimi(), &template.replace(closing, &in_messages)).await);
}

#[tokio::test]
#[ignore = "needs TRUETOKEN_DATA"]
async fn real_templates_keep_their_prefix() {
    for (model, family) in [
        ("kimi-k3", "kimi-k3"),
        ("deepseek-v4.1", "deepseek-dsml"),
        ("mimo-v2.6", "mimo"),
        ("glm-5.2", "glm"),
        ("glm-5.3", "glm"),
        ("hy4", "hy4"),
    ] {
        let path = shared_data().join("models").join(model).join("chat_template.jinja");
        assert!(
            keeps_prefix(Specimen::of(family).toy(), &fs::read_to_string(path).unwrap()).await,
            "{model}"
        );
    }
}
