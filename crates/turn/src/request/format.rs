//! What an answer must look like.

use serde_json::{Map, Value, json};

/// The form of the answer. It binds neither the reasoning nor a turn that calls tools.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Format {
    /// Any text.
    #[default]
    Text,
    /// One JSON object.
    JsonObject,
    /// One JSON value that fits a schema.
    Schema {
        /// The JSON Schema.
        schema: Value,
        /// The caller's `name`, `description` and `strict`, which some hosts and templates read.
        labels: Map<String, Value>,
    },
}

impl Format {
    /// The schema that the answer must fit, if it must be JSON.
    pub(crate) fn schema(&self) -> Option<Value> {
        match self {
            Self::Text => None,
            Self::JsonObject => Some(json!({"type": "object"})),
            Self::Schema { schema, .. } => Some(schema.clone()),
        }
    }

    /// The chat API's `response_format`, unless any text will do.
    pub(crate) fn to_json(&self) -> Option<Value> {
        match self {
            Self::Text => None,
            Self::JsonObject => Some(json!({"type": "json_object"})),
            Self::Schema { schema, labels } => {
                let mut described = labels.clone();
                described.entry("name").or_insert("answer".into());
                described.insert("schema".into(), schema.clone());
                Some(json!({"type": "json_schema", "json_schema": described}))
            }
        }
    }
}
