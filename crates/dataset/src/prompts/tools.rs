//! Brings datasets' tool declarations into the chat API's form.

use serde_json::{Map, Value, json};
use truetoken_codec::{Tool, ToolCall};

use super::markup;
use crate::row::nests_too_deep;

/// Where other APIs keep what the chat API calls `parameters`: Anthropic's, MCP, Gemini, Cohere's and LangChain.
const PARAMETER_KEYS: [&str; 10] = [
    "input_schema",
    "inputSchema",
    "parametersJsonSchema",
    "parameter_definitions",
    "args_schema",
    "schema",
    "arguments",
    "args",
    "params",
    "inputs",
];
/// Objects that hold tools, in Gemini's and Bedrock's APIs.
const HOLDER_KEYS: [&str; 3] = ["function_declarations", "functionDeclarations", "toolSpec"];

/// JSON Schema's types, each with its names in Python and Java.
const TYPE_NAMES: [(&str, &[&str]); 7] = [
    ("object", &["dict", "hashmap", "map", "mapping"]),
    ("array", &["list", "tuple", "arraylist", "set", "sequence", "iterable"]),
    ("number", &["float", "double"]),
    ("integer", &["int", "long"]),
    ("string", &["str", "char"]),
    ("boolean", &["bool"]),
    ("null", &["none"]),
];
/// Far above any real type, and it bounds how deep one can nest.
const MAX_TYPE_BYTES: usize = 200;

/// Reads one declaration or a list, as JSON or as text, with or without the chat API's `function` wrapper.
pub(super) fn read(declared: Value) -> Result<Vec<Value>, String> {
    match declared {
        Value::Null => Ok(Vec::new()),
        Value::String(text) => read(markup::literal(&text).ok_or("its tools are not JSON")?),
        Value::Array(tools) => Ok(tools.into_iter().map(read).collect::<Result<Vec<_>, _>>()?.concat()),
        mut tool => match HOLDER_KEYS.iter().find(|key| tool.get(key).is_some()) {
            Some(key) => read(tool[key].take()),
            None => Ok(vec![read_tool(tool)?]),
        },
    }
}

fn read_tool(tool: Value) -> Result<Value, String> {
    let is_wrapped = tool["function"].is_object();
    let mut tool = if is_wrapped { tool } else { json!({"type": "function", "function": tool}) };
    if let Some(function) = tool["function"].as_object_mut() {
        function.shift_remove("cache_control");
        settle_parameters(function)?;
    }
    if nests_too_deep(&tool) {
        return Err("one of its tools nests more than 120 levels deep".into());
    }
    Ok(Tool::new(tool).ok_or("one of its tools has no `name`")?.as_json().clone())
}

/// Leaves a JSON Schema in `parameters`, if the function has any.
fn settle_parameters(function: &mut Map<String, Value>) -> Result<(), String> {
    if function.get("parameters").is_none_or(Value::is_null) {
        match take_foreign_parameters(function) {
            Some(parameters) => function.insert("parameters".into(), parameters),
            None => return Ok(()),
        };
    }
    let schema = &mut function["parameters"];
    if let Value::String(text) = schema {
        *schema = markup::literal(text).ok_or("a tool's `parameters` are not JSON")?;
    }
    match schema.take() {
        Value::Array(list) => *schema = schema_of(list.into_iter().map(named).collect::<Result<_, _>>()?),
        Value::Object(fields) if !is_schema(&fields) => *schema = schema_of(fields),
        whole @ Value::Object(_) => *schema = whole,
        _ => return Err("a tool's `parameters` are neither a schema nor a list".into()),
    }
    standardize_types(schema);
    Ok(())
}

fn take_foreign_parameters(function: &mut Map<String, Value>) -> Option<Value> {
    let mut found = PARAMETER_KEYS.iter().filter_map(|key| function.shift_remove(*key));
    if let Some(mut parameters) = found.find(|parameters| !parameters.is_null()) {
        // Bedrock has one more level.
        let is_nested = parameters["json"].get("properties").is_some();
        return Some(if is_nested { parameters["json"].take() } else { parameters });
    }
    // ToolBench has two lists.
    let mut parameters = Vec::new();
    for (key, is_required) in [("required_parameters", true), ("optional_parameters", false)] {
        let Some(Value::Array(list)) = function.shift_remove(key) else { continue };
        for mut parameter in list.into_iter().filter(Value::is_object) {
            parameter["required"] = is_required.into();
            parameters.push(parameter);
        }
    }
    (!parameters.is_empty()).then(|| parameters.into())
}

/// Tells a schema from a map of parameters, of which one may be called `type` or `properties`.
fn is_schema(fields: &Map<String, Value>) -> bool {
    let is_object_type =
        |kind: &Value| kind.is_array() || kind.as_str().and_then(json_type) == Some("object");
    let are_schemas = |properties: &Map<String, Value>| !properties.values().any(Value::is_string);
    fields.is_empty()
        || fields.get("type").is_some_and(is_object_type)
        || fields.get("properties").and_then(Value::as_object).is_some_and(are_schemas)
        || ["$ref", "$schema", "anyOf", "oneOf", "allOf"].iter().any(|key| fields.contains_key(*key))
}

/// A parameter from a list, with its name.
fn named(mut parameter: Value) -> Result<(String, Value), String> {
    if let Value::String(name) = parameter {
        return Ok((name, json!({})));
    }
    match parameter.as_object_mut().and_then(|fields| fields.shift_remove("name")) {
        Some(Value::String(name)) => Ok((name, parameter)),
        _ => Err("one of a tool's parameters has no `name`".into()),
    }
}

/// The schema for parameters that are listed by name, as in xLAM.
fn schema_of(mut properties: Map<String, Value>) -> Value {
    let mut required = Vec::new();
    for (name, parameter) in &mut properties {
        let mut fields = match parameter.take() {
            Value::Object(fields) => fields,
            Value::String(text) if type_schema(&text).is_empty() => {
                Map::from_iter([("description".into(), text.into())])
            }
            Value::String(kind) => Map::from_iter([("type".into(), kind.into())]),
            example => Map::from_iter([("default".into(), example)]),
        };
        if take_whether_required(&mut fields) {
            required.push(name.clone());
        }
        *parameter = fields.into();
    }
    json!({"type": "object", "properties": properties, "required": required})
}

fn take_whether_required(parameter: &mut Map<String, Value>) -> bool {
    if let Some(is_required) = parameter.get("required").and_then(Value::as_bool) {
        parameter.shift_remove("required");
        return is_required;
    }
    let kind = parameter.get("type").and_then(Value::as_str).unwrap_or_default().to_lowercase();
    !kind.contains("optional") && !kind.contains("default") && !parameter.contains_key("default")
}

/// Servers refuse a schema with a type that JSON Schema lacks.
fn standardize_types(schema: &mut Value) {
    let Value::Object(schema) = schema else { return };
    if let Some(Value::Object(properties)) = schema.get_mut("properties") {
        properties.values_mut().for_each(standardize_types);
    }
    if let Some(items) = schema.get_mut("items") {
        standardize_types(items);
    }
    let Some(mut standard) = schema.get("type").and_then(Value::as_str).map(type_schema) else { return };
    match standard.shift_remove("type") {
        Some(kind) => schema["type"] = kind,
        None => drop(schema.shift_remove("type")),
    }
    if let Some(items) = standard.shift_remove("items") {
        schema.entry("items").or_insert(items);
    }
}

/// The schema for a type such as `int, optional` or `List[float]`. It is empty for one that allows anything.
fn type_schema(written: &str) -> Map<String, Value> {
    let mut schema = Map::new();
    if written.len() > MAX_TYPE_BYTES {
        return schema;
    }
    let (name, rest) = written.split_at(written.find(['[', ',']).unwrap_or(written.len()));
    let inner = rest.strip_prefix('[').and_then(|rest| rest.rsplit_once(']')).map_or("", |(inner, _)| inner);
    if name.trim() == "Optional" {
        return type_schema(inner);
    }
    let Some(kind) = json_type(name) else { return schema };
    schema.insert("type".into(), kind.into());
    // A tuple's items may differ in type.
    if kind == "array" && !name.trim().eq_ignore_ascii_case("tuple") {
        let items = type_schema(inner);
        if !items.is_empty() {
            schema.insert("items".into(), items.into());
        }
    }
    schema
}

fn json_type(name: &str) -> Option<&'static str> {
    let name = name.trim().to_lowercase();
    let found = TYPE_NAMES.iter().find(|(own, foreign)| *own == name || foreign.contains(&name.as_str()));
    found.map(|(own, _)| *own)
}

/// Declares a tool from its recorded calls: the arguments that they had, of which those in every call are required.
pub(super) fn infer(name: &str, calls: &[&ToolCall]) -> Value {
    let all_arguments: Vec<Map<String, Value>> =
        calls.iter().filter_map(|call| serde_json::from_str(&call.arguments).ok()).collect();
    let mut properties = Map::new();
    for (argument, value) in all_arguments.iter().flatten().filter(|(_, value)| !value.is_null()) {
        let seen = schema_for(value);
        let known = properties.entry(argument).or_insert_with(|| seen.clone());
        if known["type"] != seen["type"] {
            *known = json!({});
        }
    }
    let is_required = |argument: &&String| all_arguments.iter().all(|given| given.contains_key(*argument));
    let required: Vec<_> = properties.keys().filter(is_required).collect();
    let parameters = json!({"type": "object", "properties": properties, "required": required});
    json!({"type": "function", "function": {"name": name, "parameters": parameters}})
}

fn schema_for(value: &Value) -> Value {
    match value {
        Value::Null => json!({}),
        Value::Bool(_) => json!({"type": "boolean"}),
        Value::Number(_) => json!({"type": "number"}),
        Value::String(_) => json!({"type": "string"}),
        Value::Array(items) if items.iter().all(Value::is_string) => {
            json!({"type": "array", "items": {"type": "string"}})
        }
        Value::Array(_) => json!({"type": "array"}),
        Value::Object(_) => json!({"type": "object"}),
    }
}
