//! Reading the chat API's messages.

use serde_json::{Value, json};
use truetoken_codec::Message;

use crate::support::message;

#[test]
fn reasoning_is_found_under_any_name_and_never_doubled() {
    let details = json!([{"type": "reasoning.text", "text": "w"}, {"type": "reasoning.text", "text": "hy"}]);
    for mut fields in [
        json!({"reasoning_content": "why", "reasoning": "why"}),
        json!({"reasoning_content": "", "reasoning": "why"}),
        json!({"reasoning_content": null, "reasoning_text": "why"}),
        json!({"reasoning_details": details}),
    ] {
        fields["role"] = "assistant".into();
        let expected = json!({"role": "assistant", "content": "", "reasoning_content": "why"});
        assert_eq!(Value::from(message(fields).to_json()), expected);
    }
}

#[test]
fn what_we_do_not_know_comes_back_unchanged() {
    let fields = json!({
        "role": "assistant",
        "content": [{"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}, {"type": "image_url"}],
        "reasoning_content": "why",
        "reasoning_details": [{"text": "why", "signature": "abc"}],
        "partial": true,
    });
    assert_eq!(Value::from(message(fields.clone()).to_json()), fields);
}

#[test]
fn an_invalid_message_names_its_field() {
    for (fields, field) in [
        (json!({"content": "a"}), "role"),
        (json!({"role": "user", "content": 1}), "content"),
        (json!({"role": "user", "content": ["a", {"type": "text"}]}), "content[1].text"),
        (json!({"role": "assistant", "reasoning": {}}), "reasoning"),
        (json!({"role": "assistant", "tool_calls": [7]}), "tool_calls[0].function.name"),
    ] {
        assert_eq!(Message::from_json(serde_json::from_value(fields).unwrap()).unwrap_err().field, field);
    }
}
