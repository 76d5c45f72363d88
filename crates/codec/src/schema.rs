//! What a tool's JSON Schema says of one argument, as far as untyped markup needs to know.

use serde_json::{Map, Value};

/// The most subschemas that are looked at for one argument, since references can loop or fan out.
const MOST_SUBSCHEMAS: usize = 512;
/// How many of the first arguments can choose among branches.
const MOST_CONSTANTS: usize = 16;
/// The longest chain of references that is followed.
const MOST_REFERENCES: usize = 8;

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
        Self::for_key_after(root, key, &Map::new())
    }

    /// Likewise, leaving out the branches of the schema that the arguments `given` so far rule out.
    pub(crate) fn for_key_after(root: &'a Value, key: &str, given: &Map<String, Value>) -> Self {
        let mut search = Search::new(root);
        let declared = search.property(root, key, given);
        declared.unwrap_or_else(|| search.values(&resolve(root, root)["additionalProperties"]))
    }

    /// What may stand at the end of a path through the arguments. Each step is a key, or `None` for a list's item.
    pub(crate) fn at<'k>(root: &'a Value, path: impl Iterator<Item = Option<&'k str>>) -> Self {
        let mut search = Search::new(root);
        let mut schemas = vec![root];
        for step in path {
            for parent in std::mem::take(&mut schemas) {
                search.children(parent, step, &mut schemas);
            }
        }
        Self::union(schemas.into_iter().map(|schema| search.values(schema)).collect())
    }

    /// Whether some value of this JSON type is allowed.
    pub(crate) fn has(&self, kind: &str) -> bool {
        self.is_any()
            || self.types.iter().any(|&known| known == kind || (known == "integer" && kind == "number"))
            || self.literals.iter().any(|literal| type_of(literal) == kind)
    }

    pub(crate) fn is_any(&self) -> bool {
        self.types.is_empty() && self.literals.is_empty()
    }

    /// What any one of `branches` allows.
    fn union(branches: Vec<Self>) -> Self {
        let mut union = Self::default();
        for branch in branches {
            if branch.is_any() {
                return branch;
            }
            union.types.extend(branch.types);
            union.literals.extend(branch.literals);
        }
        union
    }

    /// What both allow.
    fn intersection(mut self, other: Self) -> Self {
        if self.is_any() || (self.literals.is_empty() && other.types.is_empty() && !other.is_any()) {
            return other;
        }
        self.types.retain(|kind| other.has(kind) || other.has("number") && *kind == "integer");
        self
    }
}

/// Whether the schema declares this key, or declares none at all.
pub(crate) fn may_have_key(root: &Value, key: &str) -> bool {
    let arguments = resolve(root, root);
    let declares_keys =
        ["properties", "anyOf", "oneOf", "allOf"].iter().any(|word| arguments.get(word).is_some());
    !declares_keys || Search::new(root).property(root, key, &Map::new()).is_some()
}

/// A walk through a schema, which gives up when it has seen too much.
struct Search<'a> {
    root: &'a Value,
    steps_left: usize,
}

impl<'a> Search<'a> {
    fn new(root: &'a Value) -> Self {
        Self { root, steps_left: MOST_SUBSCHEMAS }
    }

    /// Counts a step. Returns whether it may be taken.
    fn step(&mut self) -> bool {
        self.steps_left = self.steps_left.saturating_sub(1);
        self.steps_left > 0
    }

    /// The branches under `keyword`, as many as can still be visited.
    fn branches(&self, schema: &'a Value, keyword: &str) -> &'a [Value] {
        let branches = listed(schema, keyword).unwrap_or_default();
        &branches[..branches.len().min(self.steps_left)]
    }

    fn alternatives(&self, schema: &'a Value) -> &'a [Value] {
        self.branches(schema, if schema.get("anyOf").is_some() { "anyOf" } else { "oneOf" })
    }

    /// What `key` may be in an object of this schema, if that declares it.
    fn property(&mut self, schema: &'a Value, key: &str, given: &Map<String, Value>) -> Option<Allowed<'a>> {
        if !self.step() {
            return None;
        }
        let mut demands = Vec::new();
        demands.extend(schema["properties"].get(key).map(|property| self.values(property)));
        for part in target(self.root, schema).into_iter().chain(self.branches(schema, "allOf")) {
            demands.extend(self.property(part, key, given));
        }
        let mut alternatives = Vec::new();
        for branch in self.alternatives(schema) {
            if self.step() && !self.is_ruled_out(branch, given) {
                alternatives.extend(self.property(branch, key, given));
            }
        }
        if !alternatives.is_empty() {
            demands.push(Allowed::union(alternatives));
        }
        demands.into_iter().reduce(Allowed::intersection)
    }

    /// Adds the schemas that any branch of `schema` has for a key, or for a list's items.
    fn children(&mut self, schema: &'a Value, key: Option<&str>, found: &mut Vec<&'a Value>) {
        if !self.step() {
            return;
        }
        let child = match key {
            Some(key) => schema["properties"].get(key).or(schema.get("additionalProperties")),
            None => schema.get("items"),
        };
        found.extend(child.filter(|child| child.is_object()));
        if key.is_none() {
            found.extend(self.branches(schema, "prefixItems"));
        }
        let parts = self.branches(schema, "allOf").iter().chain(self.alternatives(schema));
        for part in target(self.root, schema).into_iter().chain(parts) {
            self.children(part, key, found);
        }
    }

    /// Whether one of the first arguments is not the constant that this branch asks for.
    fn is_ruled_out(&self, branch: &'a Value, given: &Map<String, Value>) -> bool {
        let properties = &resolve(self.root, branch)["properties"];
        given.iter().take(MOST_CONSTANTS).filter(|(_, value)| !value.is_null()).any(|(key, value)| {
            literals(resolve(self.root, &properties[key])).is_some_and(|literals| !literals.contains(value))
        })
    }

    fn values(&mut self, schema: &'a Value) -> Allowed<'a> {
        let mut allowed = Allowed::default();
        if !self.step() {
            return allowed;
        }
        if let Some(literals) = literals(schema) {
            allowed.literals.extend(literals);
        } else if let Some(types) = listed(schema, "type") {
            allowed.types.extend(types.iter().filter_map(Value::as_str));
        } else {
            allowed =
                Allowed::union(self.alternatives(schema).iter().map(|branch| self.values(branch)).collect());
            for part in target(self.root, schema).into_iter().chain(self.branches(schema, "allOf")) {
                allowed = allowed.intersection(self.values(part));
            }
        }
        if schema["nullable"] == true && !allowed.is_any() {
            allowed.types.push("null");
        }
        allowed
    }
}

fn literals(schema: &Value) -> Option<&[Value]> {
    schema.get("const").map(std::slice::from_ref).or_else(|| listed(schema, "enum"))
}

/// The value of a keyword that takes one item or a list.
fn listed<'a>(schema: &'a Value, keyword: &str) -> Option<&'a [Value]> {
    match schema.get(keyword)? {
        Value::Array(items) => Some(items),
        single => Some(std::slice::from_ref(single)),
    }
}

fn target<'a>(root: &'a Value, schema: &Value) -> Option<&'a Value> {
    root.pointer(schema["$ref"].as_str()?.strip_prefix('#')?)
}

/// The schema that `schema` refers to within `root`, or else `schema`.
pub(crate) fn resolve<'a>(root: &'a Value, mut schema: &'a Value) -> &'a Value {
    for _ in 0..MOST_REFERENCES {
        let Some(next) = target(root, schema) else { break };
        schema = next;
    }
    schema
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
