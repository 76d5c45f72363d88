//! Brings datasets' tool schemas into the chat API's form.

use serde_json::{Value, json};
use truetoken_codec::Tool;

use crate::row::nests_too_deep;

/// The type names of BFCL's Python and Java sets, and JSON Schema's for them.
const TYPE_NAMES: [(&str, &str); 12] = [
    ("dict", "object"),
    ("hashmap", "object"),
    ("list", "array"),
    ("tuple", "array"),
    ("arraylist", "array"),
    ("float", "number"),
    ("double", "number"),
    ("int", "integer"),
    ("long", "integer"),
    ("str", "string"),
    ("char", "string"),
    ("bool", "boolean"),
];

/// Reads one schema or a list, as JSON or as JSON text, with or without the chat API's `function` wrapper.
pub(super) fn read(declared: Value) -> Result<Vec<Value>, String> {
    match declared {
        Value::Null => Ok(Vec::new()),
        Value::String(text) => read(serde_json::from_str(&text).map_err(|_| "its tools are not JSON")?),
        Value::Array(tools) => Ok(tools.into_iter().map(read).collect::<Result<Vec<_>, _>>()?.concat()),
        tool if nests_too_deep(&tool) => Err("one of its tools nests more than 120 levels deep".into()),
        tool => {
            let is_wrapped = tool["function"].is_object();
            let mut tool = if is_wrapped { tool } else { json!({"type": "function", "function": tool}) };
            if let Some(schema) = tool["function"].get_mut("parameters") {
                standardize_types(schema);
            }
            Ok(vec![Tool::new(tool).ok_or("one of its tools has no `name`")?.as_json().clone()])
        }
    }
}

/// Servers refuse a schema with a type that JSON Schema lacks.
fn standardize_types(schema: &mut Value) {
    let Value::Object(schema) = schema else { return };
    if let Some(name) = schema.get("type").and_then(Value::as_str).map(str::to_lowercase) {
        match TYPE_NAMES.iter().find(|(foreign, _)| *foreign == name) {
            Some((_, standard)) => schema["type"] = (*standard).into(),
            None if name == "any" || name.is_empty() => drop(schema.shift_remove("type")),
            None => schema["type"] = name.into(),
        }
    }
    if let Some(Value::Object(properties)) = schema.get_mut("properties") {
        properties.values_mut().for_each(standardize_types);
    }
    if let Some(items) = schema.get_mut("items") {
        standardize_types(items);
    }
}
