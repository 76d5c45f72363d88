//! One record, whatever the case and spacing of its fields' names.

use serde_json::{Map, Value};

/// A record whose fields have their plain names, in the file's order.
pub(in crate::prompts) struct Record {
    fields: Map<String, Value>,
    is_bare: bool,
}

impl Record {
    /// A text or a list that stands alone is read as a `prompt` would be.
    pub(super) fn new(value: Value) -> Self {
        let is_bare = !value.is_object();
        let fields = match value {
            Value::Object(fields) => {
                fields.into_iter().map(|(name, value)| (plain_name(&name), value)).collect()
            }
            bare => Map::from_iter([("prompt".into(), bare)]),
        };
        Self { fields, is_bare }
    }

    /// Whether the file gave its one field no name.
    pub(super) fn is_bare(&self) -> bool {
        self.is_bare
    }

    pub(in crate::prompts) fn fields(&self) -> &Map<String, Value> {
        &self.fields
    }

    pub(in crate::prompts) fn into_fields(self) -> Map<String, Value> {
        self.fields
    }

    /// The field of this name, or else the one that it leads to as a dotted path.
    pub(super) fn at(&mut self, path: &str) -> Option<&mut Value> {
        if self.fields.contains_key(path) {
            return self.fields.get_mut(path);
        }
        let mut steps = path.split('.');
        let first = self.fields.get_mut(steps.next()?)?;
        steps.try_fold(first, child)
    }

    pub(super) fn filled(&self, name: &str) -> Option<&Value> {
        self.fields.get(name).filter(|value| is_filled(value))
    }

    pub(super) fn text(&self, name: &str) -> Option<&str> {
        self.filled(name)?.as_str()
    }

    pub(super) fn remove(&mut self, name: &str) -> Option<Value> {
        self.fields.shift_remove(name)
    }

    /// Takes the values of these fields, and leaves nulls in their places.
    pub(super) fn take_all(&mut self, names: &[&str]) -> Map<String, Value> {
        let wanted = self.fields.iter_mut().filter(|(name, _)| names.contains(&name.as_str()));
        wanted.map(|(name, value)| (name.clone(), value.take())).collect()
    }

    /// Adds those of `fields` that it lacks.
    pub(super) fn inherit(&mut self, fields: &Map<String, Value>) {
        for (name, value) in fields {
            self.fields.entry(name).or_insert_with(|| value.clone());
        }
    }
}

/// Whether a value has text, items or fields.
pub(super) fn is_filled(value: &Value) -> bool {
    match value {
        Value::String(text) => !text.trim().is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
        _ => false,
    }
}

/// The text of a string or a number.
pub(super) fn scalar_text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

/// One step along a dotted path: an index into a list, or a field's plain name.
fn child<'a>(value: &'a mut Value, step: &str) -> Option<&'a mut Value> {
    match value {
        Value::Array(items) => items.get_mut(step.parse::<usize>().ok()?),
        Value::Object(fields) => {
            fields.iter_mut().find(|(name, _)| plain_name(name) == step).map(|(_, field)| field)
        }
        _ => None,
    }
}

/// `System Prompt` as `system_prompt`.
pub(super) fn plain_name(name: &str) -> String {
    name.trim().to_lowercase().replace([' ', '-', '\u{a0}'], "_")
}

pub(super) fn listed(names: impl Iterator<Item = impl AsRef<str>>) -> String {
    let quoted: Vec<_> = names.take(12).map(|name| format!("`{:.40}`", name.as_ref())).collect();
    if quoted.is_empty() { "its fields".into() } else { quoted.join(", ") }
}
