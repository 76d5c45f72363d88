//! What a tool's JSON Schema says of one argument, as far as untyped markup needs to know.

use serde_json::Value;

/// The most subschemas that are looked at for one argument, since references can loop or fan out.
const MOST_SUBSCHEMAS: usize = 256;

/// The values that an argument may have. With neither types nor literals, it may have any.
#[derive(Debug, Default)]
pub(crate) struct Allowed<'a> {
    /// The types of which any value will do.
    pub(crate) types: Vec<&'a str>,
    /// Further values, from `enum` and `const`.
    pub(crate) literals: Vec<&'a Value>,
}

impl<'a> Allowed<'a> {
    /// What the argument `key` may be, by the schema of all the arguments.
    pub(crate) fn for_key(root: &'a Value, key: &str) -> Self {
        let mut allowed = Self::default();
        let arguments = resolve(root, root);
        let mut pending =
            vec![arguments["properties"].get(key).unwrap_or(&arguments["additionalProperties"])];
        for _ in 0..MOST_SUBSCHEMAS {
            let Some(schema) = pending.pop() else { return allowed };
            let schema = resolve(root, schema);
            let listed = |keyword: &str| match schema.get(keyword)? {
                Value::Array(items) if keyword != "const" => Some(items.as_slice()),
                single => Some(std::slice::from_ref(single)),
            };
            if let Some(literals) = listed("const").or(listed("enum")) {
                allowed.literals.extend(literals);
            } else if let Some(types) = listed("type") {
                allowed.types.extend(types.iter().filter_map(Value::as_str));
            } else if let Some(branches) = listed("anyOf").or(listed("oneOf")) {
                pending.extend(branches);
            } else if let Some([first, ..]) = listed("allOf") {
                pending.push(first);
            } else {
                break;
            }
            allowed.types.extend((schema["nullable"] == true).then_some("null"));
        }
        Self::default()
    }

    /// Whether some value of this JSON type is allowed.
    pub(crate) fn has(&self, kind: &str) -> bool {
        (self.types.is_empty() && self.literals.is_empty())
            || self.types.iter().any(|&known| known == kind || (known, kind) == ("integer", "number"))
            || self.literals.iter().any(|literal| type_of(literal) == kind)
    }
}

/// The schema that `schema` refers to within `root`, or else `schema`.
pub(crate) fn resolve<'a>(root: &'a Value, schema: &'a Value) -> &'a Value {
    let target = |schema: &&'a Value| root.pointer(schema["$ref"].as_str()?.strip_prefix('#')?);
    std::iter::successors(Some(schema), target).take(8).last().unwrap_or(schema)
}

pub(crate) fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
