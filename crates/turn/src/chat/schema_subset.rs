//! Rewrites tools' schemas into the subset that Moonshot's validator takes, which other hosts of Kimi run too.
//!
//! Its refusals of valid schemas are "type is not defined", "type should be defined in anyOf items instead of the
//! parent schema", "items must be an object", and a root that is not `type: "object"` (MoonshotAI/kimi-code#792,
//! vercel/ai#18921). No rewrite narrows what the model may send, and calls are checked against the caller's schema.

use serde_json::{Map, Value, json};

const ALTERNATIVES: [&str; 2] = ["anyOf", "oneOf"];
const COMBINATORS: [&str; 3] = ["anyOf", "oneOf", "allOf"];
const TYPES: [&str; 6] = ["string", "number", "boolean", "object", "array", "null"];

/// Keywords that apply to one type only, and so show which one an untyped schema means.
const TYPE_KEYWORDS: [(&str, &[&str]); 4] = [
    ("object", &["properties", "required", "additionalProperties", "patternProperties"]),
    ("array", &["items", "prefixItems", "minItems", "maxItems"]),
    ("string", &["minLength", "maxLength", "pattern", "format"]),
    ("number", &["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"]),
];

/// Rewrites the schema of each of a chat request's tools.
pub(crate) fn simplify_tool_schemas(body: &mut Value) {
    let tools = body.get_mut("tools").and_then(Value::as_array_mut);
    for tool in tools.into_iter().flatten() {
        if let Some(Value::Object(root)) = tool.pointer_mut("/function/parameters") {
            merge_branches_into_root(root);
            root.insert("type".into(), "object".into());
            simplify_children(root);
        }
    }
}

/// The root can have no branches, so it gets all their properties, none of them required.
fn merge_branches_into_root(root: &mut Map<String, Value>) {
    for combinator in COMBINATORS {
        let Some(Value::Array(branches)) = root.shift_remove(combinator) else { continue };
        let Value::Object(properties) = root.entry("properties").or_insert(json!({})) else { continue };
        for (name, schema) in branches.iter().filter_map(|branch| branch["properties"].as_object()).flatten()
        {
            match properties.get_mut(name) {
                Some(known) if known == schema => {}
                Some(known) => *known = json!({"anyOf": [known.take(), schema]}),
                None => _ = properties.insert(name.clone(), schema.clone()),
            }
        }
    }
}

fn simplify(schema: &mut Value) {
    if *schema == true {
        *schema = json!({});
    }
    let Value::Object(keywords) = schema else { return };
    if keywords.get("items").is_some_and(Value::is_array)
        && let Some(tuple) = keywords.shift_remove("items")
    {
        keywords.insert("prefixItems".into(), tuple);
    }
    if COMBINATORS.iter().any(|&combinator| keywords.contains_key(combinator)) {
        move_type_into_alternatives(keywords);
    } else if !keywords.contains_key("type") && !keywords.contains_key("$ref") {
        add_type(keywords);
    }
    simplify_children(keywords);
}

fn simplify_children(keywords: &mut Map<String, Value>) {
    for (keyword, value) in keywords {
        match (keyword.as_str(), value) {
            ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(schemas)) => {
                schemas.values_mut().for_each(simplify);
            }
            ("anyOf" | "oneOf" | "allOf" | "prefixItems", Value::Array(schemas)) => {
                schemas.iter_mut().for_each(simplify);
            }
            ("items" | "additionalProperties", schema @ Value::Object(_)) => simplify(schema),
            _ => {}
        }
    }
}

fn move_type_into_alternatives(keywords: &mut Map<String, Value>) {
    let Some(alternatives) = ALTERNATIVES.into_iter().find(|&name| keywords.contains_key(name)) else {
        return;
    };
    let Some(parent_type) = keywords.shift_remove("type") else { return };
    let branches = keywords[alternatives].as_array_mut().into_iter().flatten();
    for branch in branches.filter_map(Value::as_object_mut).filter(|branch| !branch.contains_key("$ref")) {
        branch.entry("type").or_insert_with(|| parent_type.clone());
    }
}

fn add_type(keywords: &mut Map<String, Value>) {
    match implied_types(keywords)[..] {
        [only] => _ = keywords.insert("type".into(), only.into()),
        ref several => {
            let branches = several.iter().map(|name| json!({"type": name})).collect();
            keywords.insert("anyOf".into(), branches);
        }
    }
}

fn implied_types(keywords: &Map<String, Value>) -> Vec<&'static str> {
    let listed =
        keywords.get("enum").and_then(Value::as_array).into_iter().flatten().chain(keywords.get("const"));
    let mut types: Vec<_> = listed.map(type_of).collect();
    types.sort_unstable();
    types.dedup();
    if !types.is_empty() {
        return types;
    }
    let shown =
        TYPE_KEYWORDS.iter().find(|(_, own)| own.iter().any(|&keyword| keywords.contains_key(keyword)));
    shown.map_or(TYPES.into(), |&(name, _)| vec![name])
}

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn simplified(parameters: Value) -> Value {
        let mut body = json!({"tools": [{"function": {"parameters": parameters}}]});
        simplify_tool_schemas(&mut body);
        body["tools"][0]["function"]["parameters"].take()
    }

    #[test]
    fn each_property_gets_a_type_in_the_place_where_it_is_looked_for() {
        let any_type: Vec<_> = TYPES.iter().map(|name| json!({"type": name})).collect();
        for (given, expected) in [
            (json!({"enum": ["a", "b"]}), json!({"enum": ["a", "b"], "type": "string"})),
            (json!({"minimum": 1}), json!({"minimum": 1, "type": "number"})),
            (json!(true), json!({"anyOf": any_type})),
            (json!({"$ref": "#/$defs/a"}), json!({"$ref": "#/$defs/a"})),
            (
                json!({"type": "string", "anyOf": [{"const": "a"}]}),
                json!({"anyOf": [{"const": "a", "type": "string"}]}),
            ),
            (
                json!({"type": "array", "items": [{"const": 1}]}),
                json!({"type": "array", "prefixItems": [{"const": 1, "type": "number"}]}),
            ),
        ] {
            assert_eq!(simplified(json!({"properties": {"a": given}}))["properties"]["a"], expected);
        }
    }

    #[test]
    fn a_root_with_branches_becomes_one_object() {
        let by_path = json!({"properties": {"path": {"type": "string"}}, "required": ["path"]});
        let by_number = json!({"properties": {"number": {"type": "integer"}}, "required": ["number"]});
        let properties = json!({"path": {"type": "string"}, "number": {"type": "integer"}});
        assert_eq!(
            simplified(json!({"oneOf": [by_path, by_number]})),
            json!({"type": "object", "properties": properties})
        );
    }

    #[test]
    fn a_property_named_like_a_keyword_is_left_alone() {
        let schema = json!({"type": "object", "properties": {"items": {"type": "string"}, "type": {"type": "string"}}});
        assert_eq!(simplified(schema.clone()), schema);
    }
}
