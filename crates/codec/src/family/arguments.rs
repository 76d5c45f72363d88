//! The ways in which a call gives its arguments, and how each is written. Each has one reader in the parser.

use serde_json::{Map, Value};

use super::Elements;
use crate::{schema::type_of, template::json_text};

/// The name of a list's elements in an [`Arguments::Tree`].
pub(crate) const LIST_ITEM: &str = "item";

#[derive(Clone, Copy)]
pub(crate) enum Arguments {
    /// A header names the tool, and a JSON object follows.
    Json,
    /// Likewise, and the call ends where the object does.
    JsonToItsEnd,
    /// One JSON object holds `name` and `arguments`.
    Envelope,
    /// A header names the tool, and an element follows for each argument.
    Elements(&'static Elements),
    /// Likewise, but an element is named by its key, and lists and objects nest as elements.
    Tree {
        /// What stands before every tag.
        prefix: &'static str,
    },
    /// A header names the tool, and an object with bare keys follows. Its outer braces are the layout's.
    Literal {
        /// What stands on both sides of a string, which is not escaped.
        quote: &'static str,
    },
}

impl Arguments {
    /// Whether they are JSON text as the model writes them.
    pub(crate) fn is_json(self) -> bool {
        matches!(self, Self::Json | Self::JsonToItsEnd | Self::Envelope)
    }

    /// Whether they are an object in braces, after a header that is one word.
    pub(crate) fn is_object_after_header(self) -> bool {
        matches!(self, Self::Json | Self::JsonToItsEnd | Self::Literal { .. })
    }

    /// The arguments as the model writes them, unless that is as the JSON text that they are.
    pub(crate) fn write(self, json: &str) -> Option<String> {
        if self.is_json() {
            return None;
        }
        let members: Map<String, Value> = serde_json::from_str(json).ok()?;
        let mut text = String::new();
        match self {
            Self::Elements(elements) => write_elements(elements, &members, &mut text),
            Self::Tree { prefix } => write_tree(prefix, &members.into(), &mut text),
            Self::Literal { quote } => text = literal_members(quote, &members),
            Self::Json | Self::JsonToItsEnd | Self::Envelope => {}
        }
        Some(text)
    }
}

fn write_elements(elements: &Elements, members: &Map<String, Value>, text: &mut String) {
    if members.is_empty() {
        text.push_str(elements.none);
    }
    for (key, value) in members {
        text.push_str(&(elements.open)(key, type_of(value)));
        text.push_str(&elements.write_value(value));
        text.push_str(elements.close);
    }
}

/// Null has no spelling here, so a member that is null is left out.
pub(crate) fn write_tree(prefix: &str, value: &Value, text: &mut String) {
    match value {
        Value::Null => {}
        Value::String(string) => text.push_str(string),
        Value::Array(items) => items.iter().for_each(|item| write_branch(prefix, LIST_ITEM, item, text)),
        Value::Object(members) => {
            for (key, member) in members.iter().filter(|(_, member)| !member.is_null()) {
                write_branch(prefix, key, member, text);
            }
        }
        Value::Bool(_) | Value::Number(_) => text.push_str(&json_text(value)),
    }
}

fn write_branch(prefix: &str, key: &str, value: &Value, text: &mut String) {
    text.extend([prefix, "<", key, ">"]);
    write_tree(prefix, value, text);
    text.extend([prefix, "</", key, ">"]);
}

pub(crate) fn literal_value(quote: &str, value: &Value) -> String {
    match value {
        Value::String(string) => [quote, string, quote].concat(),
        Value::Array(items) => {
            let items: Vec<_> = items.iter().map(|item| literal_value(quote, item)).collect();
            format!("[{}]", items.join(","))
        }
        Value::Object(members) => format!("{{{}}}", literal_members(quote, members)),
        _ => json_text(value),
    }
}

fn literal_members(quote: &str, members: &Map<String, Value>) -> String {
    let members: Vec<_> =
        members.iter().map(|(key, value)| format!("{key}:{}", literal_value(quote, value))).collect();
    members.join(",")
}
