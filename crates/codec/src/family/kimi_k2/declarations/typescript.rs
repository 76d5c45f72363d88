//! JSON Schema as the TypeScript that K2.5 was trained on.
//!
//! The text must equal that of Moonshot's encoder, so its oddities are kept: Python's `True` and `None`, enum
//! strings without escapes, and giving up on `oneOf`. Here giving up is `None`. Keys arrive sorted.

use std::collections::HashSet;

use serde_json::{Map, Value};

use crate::template::{json_text, python_text};

const INDENT: &str = "  ";
/// What `$ref: "#"` is called.
const ROOT_NAME: &str = "parameters";

/// Schemas that would take more copying than this, in bytes, are declared as JSON. A megabyte of real ones
/// takes about a hundredth of it.
const MAX_WORK: u64 = 1 << 30;

/// The body of the `tool_declare` message, unless a schema cannot be written or no tool is a function.
pub(super) fn declare(tools: &[Value]) -> Option<String> {
    if tools.iter().map(|tool| work(tool, 0)).sum::<u64>() > MAX_WORK {
        return None;
    }
    let functions = tools.iter().filter(|tool| tool["type"] == "function").map(|tool| &tool["function"]);
    let declared =
        functions.filter(|function| is_truthy(function)).map(declare_function).collect::<Option<Vec<_>>>()?;
    (!declared.is_empty())
        .then(|| format!("# Tools\n\n## functions\nnamespace functions {{\n{}\n}}\n", declared.join("\n")))
}

/// Each line is indented by its depth, and copied once for each level around it.
fn work(value: &Value, depth: u64) -> u64 {
    match value {
        Value::String(string) => work_on_text(string, depth),
        Value::Array(items) => items.iter().map(|item| work(item, depth + 1)).sum(),
        Value::Object(fields) => {
            fields.iter().map(|(key, field)| work_on_text(key, depth) + work(field, depth + 1)).sum()
        }
        _ => depth,
    }
}

fn work_on_text(text: &str, depth: u64) -> u64 {
    let lines = text.split('\n').count() as u64;
    depth * (text.len() as u64 + depth * lines)
}

fn declare_function(function: &Value) -> Option<String> {
    let name = function.as_object()?.get("name").map_or("function".into(), python_text);
    let mut scope = Scope::default();
    let parameters = &function["parameters"];
    let root =
        if is_truthy(parameters) { scope.members(parameters.as_object()?, "")? } else { Members::default() };

    let mut text = String::new();
    let signature = if scope.refers_to_root {
        text += &format!(
            "interface {ROOT_NAME} {}\n",
            braces(root.fields.into_iter().map(|field| field.text), "")
        );
        ROOT_NAME.into()
    } else {
        root.into_type("")
    };
    // Definitions that turn up inside these ones can be referred to, but are not written.
    for (name, schema) in scope.definitions.clone() {
        let description = comment(schema.as_object()?.get("description"), "")?;
        text += &format!("{description}interface {name} {}\n", scope.write(&schema, "")?);
    }
    Some(format!("{text}{}type {name} = (_: {signature}) => any;", comment(function.get("description"), "")?))
}

/// What one tool's schemas have shown so far.
#[derive(Default)]
struct Scope {
    /// In the order in which they were met.
    definitions: Map<String, Value>,
    refers_to_root: bool,
}

#[derive(Default)]
struct Members {
    fields: Vec<Field>,
    /// The `[k: string]` entry.
    others: Option<String>,
}

struct Field {
    optional: bool,
    text: String,
}

impl Members {
    fn into_type(mut self, indent: &str) -> String {
        self.fields.sort_by_key(|field| field.optional);
        braces(self.fields.into_iter().map(|field| field.text).chain(self.others), indent)
    }
}

impl Scope {
    /// A schema's type. `indent` is that of the line on which it starts.
    fn write(&mut self, schema: &Value, indent: &str) -> Option<String> {
        let keywords = match schema {
            Value::Bool(allowed) => return Some(if *allowed { "any" } else { "null" }.into()),
            schema => schema.as_object()?,
        };
        if let Some(reference) = keywords.get("$ref") {
            return self.reference(reference.as_str()?);
        }
        if let Some(members) = keywords.get("anyOf") {
            return union(members.as_array()?.iter().map(|member| self.write(member, indent)));
        }
        if let Some(values) = keywords.get("enum") {
            return enumeration(values.as_array()?, keywords.get("type"));
        }
        match keywords.get("type") {
            None => keywords.is_empty().then(|| "any".into()),
            Some(Value::Array(names)) => union(names.iter().map(listed_type)),
            Some(name) if name == "object" => Some(self.members(keywords, indent)?.into_type(indent)),
            Some(name) if name == "array" => self.array(&schema["items"], indent),
            Some(name) if name == "integer" => Some("number".into()),
            Some(name) => Some(python_text(name)),
        }
    }

    fn reference(&mut self, target: &str) -> Option<String> {
        if target == "#" {
            self.refers_to_root = true;
            return Some(ROOT_NAME.into());
        }
        let name = target.strip_prefix("#/$defs/")?.rsplit('/').next()?;
        self.definitions.get(name)?.is_object().then(|| name.into())
    }

    fn array(&mut self, item: &Value, indent: &str) -> Option<String> {
        if !is_truthy(item) {
            return Some("Array<any>".into());
        }
        let inner = [indent, INDENT].concat();
        let comments = comments(item, &inner)?;
        Some(if comments.is_empty() {
            format!("Array<{}>", self.write(item, indent)?)
        } else {
            format!("Array<\n{comments}{inner}{}\n{indent}>", self.write(item, &inner)?)
        })
    }

    /// An object's members. The order of the steps decides which definitions a reference can see.
    fn members(&mut self, keywords: &Map<String, Value>, indent: &str) -> Option<Members> {
        if let Some(definitions) = keywords.get("$defs").filter(|definitions| is_truthy(definitions)) {
            self.definitions.extend(definitions.as_object()?.clone());
        }
        let inner = [indent, INDENT].concat();
        let others = match keywords.get("additionalProperties") {
            None | Some(Value::Null) => None,
            Some(Value::Bool(false)) => Some("never".into()),
            Some(schema) => Some(self.write(schema, &inner)?),
        };
        let mut members =
            Members { fields: Vec::new(), others: others.map(|text| format!("{inner}[k: string]: {text}")) };
        let Some(properties) = keywords.get("properties") else { return Some(members) };
        let required = keywords.get("required").map_or(Some(HashSet::new()), required_names)?;
        for (name, schema) in properties.as_object()? {
            let optional = !required.contains(name.as_str());
            let default = match &schema["default"] {
                Value::Null => String::new(),
                value if value.is_boolean() => format!("{inner}// Default: {}\n", python_text(value)),
                value => format!("{inner}// Default: {}\n", json_text(value)),
            };
            let comments = comments(schema, &inner)?;
            let mark = if optional { "?" } else { "" };
            let text = format!("{comments}{default}{inner}{name}{mark}: {}", self.write(schema, &inner)?);
            members.fields.push(Field { optional, text });
        }
        Some(members)
    }
}

/// What Python's `set` makes of `required`, which for a string is its characters.
fn required_names(required: &Value) -> Option<HashSet<&str>> {
    match required {
        Value::Array(names) if names.iter().any(|name| name.is_array() || name.is_object()) => None,
        Value::Array(names) => Some(names.iter().filter_map(Value::as_str).collect()),
        Value::Object(names) => Some(names.keys().map(String::as_str).collect()),
        Value::String(name) => Some(name.split_inclusive(|_| true).collect()),
        _ => None,
    }
}

fn enumeration(values: &[Value], declared: Option<&Value>) -> Option<String> {
    let declared = match declared {
        Some(Value::Array(names)) => match names.as_slice() {
            [name] => name.as_str(),
            [null, name] | [name, null] if null == "null" => name.as_str(),
            _ => return None,
        },
        name => name.and_then(Value::as_str),
    };
    union(values.iter().map(|value| is_of_type(value, declared).then(|| literal(value))))
}

/// Null is of every type, and as in Python a boolean is an integer.
fn is_of_type(value: &Value, declared: Option<&str>) -> bool {
    match declared {
        _ if value.is_null() => true,
        Some("string") => value.is_string(),
        Some("number") => value.is_number() || value.is_boolean(),
        Some("integer") => value.is_i64() || value.is_u64() || value.is_boolean(),
        Some("boolean") => value.is_boolean(),
        _ => true,
    }
}

fn literal(value: &Value) -> String {
    match value {
        Value::String(text) => format!("\"{text}\""),
        _ => python_text(value),
    }
}

fn listed_type(name: &Value) -> Option<String> {
    let written = match name.as_str()? {
        name @ ("string" | "number" | "boolean" | "null") => name,
        "integer" => "number",
        "object" => "{}",
        "array" => "Array<any>",
        _ => return None,
    };
    Some(written.into())
}

fn union(members: impl Iterator<Item = Option<String>>) -> Option<String> {
    Some(members.collect::<Option<Vec<_>>>()?.join(" | "))
}

fn braces(entries: impl Iterator<Item = String>, indent: &str) -> String {
    let entries: Vec<String> = entries.collect();
    if entries.is_empty() { "{}".into() } else { format!("{{\n{}\n{indent}}}", entries.join(",\n")) }
}

/// The lines above a field or an array's item: its description, then its constraints.
fn comments(schema: &Value, indent: &str) -> Option<String> {
    let is_plain = ["$ref", "anyOf", "enum"].iter().all(|keyword| schema.get(keyword).is_none());
    let shown: &[&str] = match schema["type"].as_str().filter(|_| is_plain) {
        Some("string") => &["maxLength", "minLength", "pattern"],
        Some("number" | "integer") => &["maximum", "minimum"],
        Some("array") => &["maxItems", "minItems"],
        _ => &[],
    };
    let constraints: Vec<String> = shown
        .iter()
        .filter_map(|keyword| Some(format!("{keyword}: {}", python_text(schema.get(keyword)?))))
        .collect();
    let description = comment(schema.get("description"), indent)?;
    Some(if constraints.is_empty() {
        description
    } else {
        format!("{description}{indent}// {}\n", constraints.join(", "))
    })
}

fn comment(description: Option<&Value>, indent: &str) -> Option<String> {
    let Some(description) = description.filter(|description| is_truthy(description)) else {
        return Some(String::new());
    };
    let mut text = String::new();
    for line in description.as_str()?.split('\n') {
        if !line.is_empty() {
            text.extend([indent, "// ", line]);
        }
        text.push('\n');
    }
    Some(text)
}

/// Whether Python's `if` would take this value.
fn is_truthy(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(switch) => *switch,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
    }
}
