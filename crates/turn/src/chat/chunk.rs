//! The wire form of a chat reply. One of these is read for every token, so the usual fields cost no allocation.

use std::{borrow::Cow, fmt};

use serde::{
    Deserialize, Deserializer,
    de::{IgnoredAny, MapAccess, Visitor},
};
use serde_json::{Map, Value};

/// A whole reply, or an event of a stream.
#[derive(Default)]
pub(super) struct Chunk {
    pub(super) choices: Option<Vec<Choice>>,
    pub(super) usage: Option<Map<String, Value>>,
    pub(super) extra: Extra,
}

#[derive(Default)]
pub(super) struct Choice {
    pub(super) delta: Option<Fields>,
    pub(super) message: Option<Box<Fields>>,
    pub(super) finish_reason: Option<String>,
    /// Where Moonshot puts it.
    pub(super) usage: Option<Map<String, Value>>,
    pub(super) extra: Extra,
}

/// A message, or what a chunk adds to it.
#[derive(Default)]
pub(super) struct Fields {
    pub(super) content: Value,
    pub(super) reasoning_content: Option<String>,
    pub(super) reasoning: Option<String>,
    pub(super) tool_calls: Option<Vec<CallPiece>>,
    pub(super) extra: Extra,
}

#[derive(Deserialize)]
pub(super) struct CallPiece {
    #[serde(default)]
    pub(super) index: Value,
    #[serde(default)]
    pub(super) id: Value,
    pub(super) function: Option<FunctionPiece>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct FunctionPiece {
    pub(super) name: Value,
    pub(super) arguments: Value,
}

/// The fields that we do not know, less those that are null.
pub(super) type Extra = Vec<(String, Value)>;

#[derive(Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

/// Reads an object's named fields, skips those that we write ourselves, and keeps the rest in `extra`. serde's own
/// `flatten` would copy each of the rest twice, nulls included.
macro_rules! deserialize_with_extra {
    ($type:ident { $($field:ident),+ } skipping $skipped:pat) => {
        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_map(Self::default())
            }
        }

        impl<'de> Visitor<'de> for $type {
            type Value = Self;

            fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str("an object")
            }

            fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<Self, A::Error> {
                while let Some(Name(name)) = fields.next_key()? {
                    match &*name {
                        $(stringify!($field) => self.$field = fields.next_value()?,)+
                        $skipped => _ = fields.next_value::<IgnoredAny>()?,
                        _ => {
                            if let Some(value) = fields.next_value()? {
                                self.extra.push((name.into(), value));
                            }
                        }
                    }
                }
                Ok(self)
            }
        }
    };
}

deserialize_with_extra!(Chunk { choices, usage } skipping "id" | "object" | "created" | "model" | "obfuscation");
deserialize_with_extra!(Choice { delta, message, finish_reason, usage } skipping "index");
deserialize_with_extra!(Fields { content, reasoning_content, reasoning, tool_calls } skipping "role");
