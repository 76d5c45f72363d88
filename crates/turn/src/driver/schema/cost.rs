//! Bounds what a schema can cost before the validator sees it. A few hundred bytes of `$ref` can ask for
//! exponential time, or for more stack than there is, and a validator cannot be interrupted.

use std::collections::HashSet;

use percent_encoding::percent_decode_str;
use serde_json::Value;

const MAX_VALUES: usize = 100_000;
const MAX_PATTERNS: usize = 1000;
/// The depths of a schema and of everything that it refers to, added up. No chain of references is longer.
const MAX_LEVELS: usize = 2000;
/// The work allowed for all the calls of one attempt, in steps that each take about as long as a subschema.
const MAX_STEPS: usize = 5_000_000;
const MAX_DEPTH: usize = 1000;
/// For one match of a pattern that looks around or refers back. Other patterns take linear time.
pub(super) const MAX_BACKTRACKS: usize = 10_000;

/// Whether a schema is small enough, and refers to nothing but its own parts by JSON Pointer.
pub(super) fn can_compile(schema: &Value) -> bool {
    let mut survey = Survey::default();
    let own_depth = survey.visit(schema);
    if survey.values > MAX_VALUES || survey.patterns > MAX_PATTERNS || survey.has_dynamic_references {
        return false;
    }
    let has_inner_id = survey.ids > usize::from(schema["$id"].is_string());
    if has_inner_id && !survey.targets.is_empty() {
        return false;
    }
    let mut levels = own_depth;
    for reference in survey.targets {
        let Some(target) = resolve(schema, reference) else { return false };
        levels += Survey::default().visit(target);
        if levels > MAX_LEVELS {
            return false;
        }
    }
    true
}

#[derive(Default)]
struct Survey<'a> {
    values: usize,
    patterns: usize,
    /// An `$id` below the root changes what the references under it mean.
    ids: usize,
    has_dynamic_references: bool,
    targets: HashSet<&'a str>,
}

impl<'a> Survey<'a> {
    /// Returns the value's depth.
    fn visit(&mut self, value: &'a Value) -> usize {
        self.values += 1;
        self.patterns +=
            usize::from(value["pattern"].is_string()) + children(&value["patternProperties"]).count();
        self.ids += usize::from(value["$id"].is_string());
        self.has_dynamic_references |= value["$dynamicRef"].is_string() || value["$recursiveRef"].is_string();
        self.targets.extend(value["$ref"].as_str());
        1 + children(value).map(|child| self.visit(child)).max().unwrap_or(0)
    }
}

/// The work that is left.
pub(super) struct Budget(usize);

impl Default for Budget {
    fn default() -> Self {
        Self(MAX_STEPS)
    }
}

impl Budget {
    /// Pays for validating `instance` as if no keyword cut the work short. Returns whether it could.
    pub(super) fn affords(&mut self, schema: &Value, instance: &Value) -> bool {
        self.walk(schema, schema, instance, 0).is_some()
    }

    fn walk(&mut self, root: &Value, schema: &Value, instance: &Value, depth: usize) -> Option<()> {
        self.pay(if depth < MAX_DEPTH { 1 } else { usize::MAX })?;
        let Some(keywords) = schema.as_object() else { return Some(()) };
        // `unevaluated…` goes over its neighbours again, to learn what they covered.
        let rounds = 1 + keywords.keys().filter(|keyword| keyword.starts_with("unevaluated")).count();
        for (keyword, value) in std::iter::repeat_n(keywords, rounds).flatten() {
            let mut walk = |schema, instance| self.walk(root, schema, instance, depth + 1);
            match keyword.as_str() {
                "$ref" => walk(resolve(root, value.as_str()?)?, instance),
                "not" | "if" | "then" | "else" => walk(value, instance),
                "allOf" | "anyOf" | "oneOf" | "dependentSchemas" | "dependencies" => {
                    children(value).try_for_each(|schema| walk(schema, instance))
                }
                "properties" => fields(instance).try_for_each(|(name, field)| walk(&value[name], field)),
                "prefixItems" | "items" if value.is_array() => {
                    children(value).zip(children(instance)).try_for_each(|(schema, item)| walk(schema, item))
                }
                "patternProperties" => fields(value).try_for_each(|(pattern, schema)| {
                    fields(instance).try_for_each(|(name, field)| {
                        self.pay(match_cost(pattern, name))?;
                        self.walk(root, schema, field, depth + 1)
                    })
                }),
                "items"
                | "additionalItems"
                | "unevaluatedItems"
                | "contains"
                | "additionalProperties"
                | "unevaluatedProperties" => children(instance).try_for_each(|child| walk(value, child)),
                "propertyNames" => fields(instance)
                    .try_for_each(|(name, _)| self.walk(root, value, &name.as_str().into(), depth + 1)),
                "pattern" => match (value.as_str(), instance.as_str()) {
                    (Some(pattern), Some(text)) => self.pay(match_cost(pattern, text)),
                    _ => Some(()),
                },
                "enum" | "required" => self.pay(children(value).count()),
                "uniqueItems" => self.pay(children(instance).count()),
                _ => self.pay(1),
            }?;
        }
        Some(())
    }

    fn pay(&mut self, steps: usize) -> Option<()> {
        self.0 = self.0.saturating_sub(steps);
        (self.0 > 0).then_some(())
    }
}

fn match_cost(pattern: &str, text: &str) -> usize {
    let refers_back = pattern.as_bytes().windows(2).any(|pair| matches!(pair, [b'\\', b'1'..=b'9' | b'k']));
    let may_backtrack = refers_back || ["(?=", "(?!", "(?<"].iter().any(|group| pattern.contains(group));
    text.len() / 16 + if may_backtrack { MAX_BACKTRACKS } else { 0 }
}

fn resolve<'a>(root: &'a Value, reference: &str) -> Option<&'a Value> {
    root.pointer(&percent_decode_str(reference.strip_prefix('#')?).decode_utf8().ok()?)
}

fn fields(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

fn children(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten().chain(fields(value).map(|(_, field)| field))
}
