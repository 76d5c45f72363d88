//! Grammars and schemas that hold a call to its tool's schema. The grammars are in GBNF, which llama.cpp and
//! xgrammar both read.

use std::fmt::Write;

use serde_json::{Map, Value, json};

use crate::{
    family::Elements,
    schema::{Allowed, resolve, type_of},
};

const TYPES: [&str; 6] = ["string", "number", "boolean", "null", "array", "object"];

/// Many keys can refer to one long enum, so a grammar can be far larger than its schemas.
const MAX_GRAMMAR_BYTES: usize = 4 << 20;

/// Whitespace is bounded, or a model that is barred from what it wants can write nothing else.
const JSON_RULES: &str = r#"value ::= object | array | quoted | number | "true" | "false" | "null"
object ::= "{" ws (member (ws "," ws member)* ws)? "}"
member ::= quoted ws ":" ws value
array ::= "[" ws (value (ws "," ws value)* ws)? "]"
quoted ::= "\"" ([^"\\\x00-\x1F] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4}))* "\""
integer ::= "-"? ("0" | [1-9] [0-9]{0,18})
number ::= integer ("." [0-9]{1,20})? ([eE] [-+]? [0-9]{1,2})?
ws ::= [ \t\n]{0,20}
key ::= [a-zA-Z0-9_.]{1,64}
"#;

/// One way for the output to go on: `before`, then the arguments if there is a schema for them, then `after`.
pub(crate) struct Branch<'a> {
    pub(crate) before: String,
    pub(crate) arguments: Option<&'a Value>,
    pub(crate) after: &'static str,
}

/// A grammar for any one of `branches`. It holds arguments to the declared keys in their order, the required ones
/// present, and to their types and enums. Within a list or an object it asks only for JSON.
///
/// Returns `None` if it would be too large.
pub(crate) fn for_elements(elements: &Elements, branches: &[Branch<'_>]) -> Option<String> {
    let mut room = MAX_GRAMMAR_BYTES;
    let branches = branches.iter().map(|branch| {
        let arguments = match branch.arguments {
            Some(schema) => arguments(elements, schema, &mut room)?,
            None => String::new(),
        };
        Some(format!("({} {arguments} {})", literal(&branch.before), literal(branch.after)))
    });
    let branches: Vec<_> = branches.collect::<Option<_>>()?;
    Some(format!("root ::= {}\n{}{JSON_RULES}", branches.join(" | "), raw_text(elements)))
}

fn arguments(elements: &Elements, root: &Value, room: &mut usize) -> Option<String> {
    let schema = resolve(root, root);
    let required: Vec<_> =
        schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
    let declared = schema["properties"].as_object();
    let undeclared =
        required.iter().copied().filter(|key| declared.is_none_or(|keys| !keys.contains_key(*key)));
    let keys = declared.into_iter().flat_map(Map::keys).map(String::as_str).chain(undeclared);
    let required: foldhash::HashSet<_> = required.iter().copied().collect();
    let mut rule = Vec::new();
    for key in keys {
        let element =
            element(elements, &Allowed::for_key(root, key), |kind| literal(&(elements.open)(key, kind)));
        *room = room.checked_sub(element.len())?;
        rule.push(element + if required.contains(key) { "" } else { "?" });
    }
    if declared.is_none() && schema["additionalProperties"] != false {
        rule.push(element(elements, &Allowed::default(), |kind| tag_with_any_key(elements, kind)) + "*");
    }
    Some(rule.join(" "))
}

fn tag_with_any_key(elements: &Elements, kind: &str) -> String {
    let around_key: Vec<_> = (elements.open)("\0", kind).split('\0').map(literal).collect();
    around_key.join(" key ")
}

/// One argument. `open` gives the rule for what stands before a value of a type.
fn element(elements: &Elements, allowed: &Allowed<'_>, open: impl Fn(&str) -> String) -> String {
    let has_unknown_type = allowed.types.iter().any(|kind| *kind != "integer" && !TYPES.contains(kind));
    let types = if has_unknown_type || allowed.is_any() { &TYPES[..] } else { &allowed.types };
    let mut choices = Vec::new();
    for &kind in types {
        match kind {
            "string" => choices.push(format!("{} text", open(kind))),
            "integer" => choices.push(format!("{} integer", open("number"))),
            "boolean" => choices.extend([true, false].map(|value| constant(elements, &value.into(), &open))),
            "null" => choices.push(constant(elements, &Value::Null, &open)),
            _ => choices.push(format!("{} {kind}", open(kind))),
        }
    }
    choices.extend(allowed.literals.iter().map(|value| constant(elements, value, &open)));
    format!("(({}) {})", choices.join(" | "), literal(elements.close))
}

fn constant(elements: &Elements, value: &Value, open: impl Fn(&str) -> String) -> String {
    format!("{} {}", open(type_of(value)), literal(&elements.write_value(value)))
}

/// The rule `text`: anything that does not spell the start of the closing tag, up to its second `<`.
fn raw_text(elements: &Elements) -> String {
    let closer = elements.close.trim().split('<').nth(1).unwrap_or_default();
    let after_bracket = closer.chars().rev().fold(None, |deeper: Option<String>, next| {
        let goes_on = deeper.map(|rule| format!(" | {} {rule}", literal(&next.to_string())));
        Some(format!(r"([^<\u{:04X}] [^<]*{})?", u32::from(next), goes_on.unwrap_or_default()))
    });
    format!("text ::= [^<]* (\"<\" {})*\n", after_bracket.unwrap_or_default())
}

fn literal(text: &str) -> String {
    let mut quoted = String::from('"');
    for character in text.chars() {
        let _ = match character {
            '"' | '\\' => write!(quoted, "\\{character}"),
            '\n' => write!(quoted, "\\n"),
            _ if character.is_control() => write!(quoted, "\\u{:04X}", u32::from(character)),
            _ => write!(quoted, "{character}"),
        };
    }
    quoted + "\""
}

/// The schema of `{"name": …, "arguments": …}` for any one of these tools.
pub(crate) fn for_envelope<'a>(tools: impl Iterator<Item = (&'a str, &'a Value)>) -> Value {
    let mut calls = Vec::new();
    let mut definitions = Map::new();
    for (index, (name, schema)) in tools.enumerate() {
        let place = format!("#/$defs/tool{index}");
        let mut schema = schema.clone();
        move_references(&mut schema, &place);
        definitions.insert(format!("tool{index}"), schema);
        calls.push(json!({
            "type": "object",
            "properties": {"name": {"const": name}, "arguments": {"$ref": place}},
            "required": ["name", "arguments"],
            "additionalProperties": false,
        }));
    }
    json!({"anyOf": calls, "$defs": definitions})
}

/// Makes a schema's references to its own parts hold once it stands at `place`.
fn move_references(schema: &mut Value, place: &str) {
    match schema {
        Value::Object(fields) => {
            if let Some(Value::String(target)) = fields.get_mut("$ref")
                && target.starts_with('#')
            {
                target.replace_range(..1, place);
            }
            fields.values_mut().for_each(|field| move_references(field, place));
        }
        Value::Array(items) => items.iter_mut().for_each(|item| move_references(item, place)),
        _ => {}
    }
}
