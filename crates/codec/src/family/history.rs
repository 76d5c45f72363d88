//! Gives messages the shapes that templates take, as servers do before they render.

use serde_json::{Map, Value, json};

/// The assistant's messages among a template's variables.
pub(super) fn turns(variables: &mut Map<String, Value>) -> impl Iterator<Item = &mut Map<String, Value>> {
    let messages = variables.get_mut("messages").and_then(Value::as_array_mut).into_iter().flatten();
    messages.filter(|message| message["role"] == "assistant").filter_map(Value::as_object_mut)
}

/// Turns null content, which templates print as `None`, into no text, and arguments from JSON text into objects.
///
/// Arguments that are no object would fail this request and every later one, so their text becomes the one
/// argument `arguments`, unless the template `takes_text`.
pub(super) fn use_objects(variables: &mut Map<String, Value>, takes_text: bool) {
    for turn in turns(variables) {
        if turn.get("content").is_none_or(Value::is_null) {
            turn.insert("content".into(), "".into());
        }
        let calls = turn.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
        for arguments in calls.filter_map(|call| call.pointer_mut("/function/arguments")) {
            let Some(text) = arguments.as_str() else { continue };
            match serde_json::from_str(text) {
                Ok(object @ Value::Object(_)) => *arguments = object,
                _ if text.trim().is_empty() => *arguments = json!({}),
                _ if takes_text => {}
                _ => *arguments = json!({"arguments": text}),
            }
        }
    }
}
