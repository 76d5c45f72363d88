//! Checks the token ids in a body that is passed through.
//!
//! SGLang hands an id to the embedding unchecked, and one outside the vocabulary ends the server. The body is read
//! without building a tree, so each copy of a repeated key is checked, whichever the server would take.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use crate::{body, failure::Failure};

/// Stands for a negative, fractional or unreadable id, which no vocabulary holds.
const INVALID_ID: u64 = u64::MAX;

/// Which token ids the upstream may be sent.
#[derive(Clone, Copy)]
pub(super) enum AllowedIds {
    Any,
    Below(usize),
    None,
}

impl AllowedIds {
    /// `bad_id_is_fatal` is whether an id outside its vocabulary would end the upstream.
    pub(super) fn new(vocabulary_size: Option<usize>, bad_id_is_fatal: bool) -> Self {
        match vocabulary_size {
            Some(size) => Self::Below(size),
            None if bad_id_is_fatal => Self::None,
            None => Self::Any,
        }
    }

    /// Refuses a body that holds an id that is not allowed, or that could hide one from us.
    pub(super) fn check_body(self, bytes: &mut [u8], is_compressed: bool) -> Result<(), Failure> {
        if matches!(self, Self::Any) {
            return Ok(());
        }
        if is_compressed {
            return Err(Failure::bad_request(
                "the token ids in a compressed body cannot be checked; send it without a Content-Encoding",
            ));
        }
        if !may_be_json_object(bytes) {
            return Ok(());
        }
        body::mend_and_count_values(bytes);
        // Python reads more than JSON, such as NaN and UTF-16, so what we cannot read must not go on.
        let mut json = serde_json::Deserializer::from_slice(body::without_byte_order_mark(bytes));
        let highest = json.deserialize_map(BodyVisitor).map_err(|error| Failure::not_json(&error))?;
        match highest {
            Some(HighestId { field, id }) => self.check_id(&field, id),
            None => Ok(()),
        }
    }

    /// Refuses a parsed field that holds an id that is not allowed.
    pub(super) fn check_field(self, field: &str, ids: &Value) -> Result<(), Failure> {
        match IdLayout::Ids.deserialize(ids).map_err(|error| Failure::not_json(&error))? {
            Found::Id(id) => self.check_id(field, id),
            _ => Ok(()),
        }
    }

    fn check_id(self, field: &str, id: u64) -> Result<(), Failure> {
        match self {
            Self::Below(size) if id >= size as u64 => Err(Failure::invalid(
                field,
                format!(
                    "holds a token id outside the model's vocabulary; ids are whole numbers below {size}"
                ),
            )),
            Self::None => Err(Failure::invalid(
                field,
                "holds token ids, which cannot be checked without the model's vocabulary, and a wrong one would \
                 end the upstream; send text, or start the gateway with --model",
            )),
            _ => Ok(()),
        }
    }
}

/// Whether the body begins as a JSON object does in UTF-8, UTF-16 or UTF-32. A form with a file does not.
fn may_be_json_object(bytes: &[u8]) -> bool {
    matches!(bytes.trim_ascii_start().first(), Some(b'{' | 0x00 | 0xEF | 0xFE | 0xFF))
}

struct HighestId {
    field: String,
    id: u64,
}

/// Finds the highest id in a request.
struct BodyVisitor;

impl<'de> Visitor<'de> for BodyVisitor {
    type Value = Option<HighestId>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Self::Value, A::Error> {
        let mut highest: Option<HighestId> = None;
        while let Some(field) = fields.next_key::<String>()? {
            let Some(layout) = IdLayout::of(&field) else {
                fields.next_value::<IgnoredAny>()?;
                continue;
            };
            if let Found::Id(id) = fields.next_value_seed(layout)?
                && highest.as_ref().is_none_or(|highest| id > highest.id)
            {
                highest = Some(HighestId { field, id });
            }
        }
        Ok(highest)
    }
}

/// How a field holds ids.
#[derive(Clone, Copy, PartialEq)]
enum IdLayout {
    /// Text, a list of texts, or ids in lists of any depth.
    TextOrIds,
    /// An item of such a list.
    Item,
    Ids,
    /// The keys of an object.
    Keys,
}

impl IdLayout {
    fn of(field: &str) -> Option<Self> {
        match field {
            "prompt" | "input" | "query" | "items" => Some(Self::TextOrIds),
            "input_ids" | "tokens" | "token_ids" | "token_ids_logprob" => Some(Self::Ids),
            "logit_bias" => Some(Self::Keys),
            _ if field.ends_with("_token_ids") || field.ends_with("_token_id") => Some(Self::Ids),
            _ => None,
        }
    }
}

/// What a value holds, as far as ids go.
enum Found {
    /// The highest of its ids.
    Id(u64),
    /// Text that spells a number. SGLang's pydantic models take it for an id, unless its list is all text.
    NumericText(u64),
    Text,
    Other,
}

impl<'de> DeserializeSeed<'de> for IdLayout {
    type Value = Found;

    fn deserialize<D: Deserializer<'de>>(self, value: D) -> Result<Found, D::Error> {
        value.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for IdLayout {
    type Value = Found;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("any value")
    }

    fn visit_unit<E>(self) -> Result<Found, E> {
        Ok(Found::Other)
    }

    fn visit_bool<E>(self, _: bool) -> Result<Found, E> {
        Ok(Found::Other)
    }

    fn visit_u64<E>(self, id: u64) -> Result<Found, E> {
        Ok(Found::Id(id))
    }

    fn visit_i64<E>(self, id: i64) -> Result<Found, E> {
        Ok(Found::Id(id.try_into().unwrap_or(INVALID_ID)))
    }

    fn visit_f64<E>(self, id: f64) -> Result<Found, E> {
        let is_whole = id >= 0.0 && id.fract() == 0.0;
        Ok(Found::Id(if is_whole { id as u64 } else { INVALID_ID }))
    }

    fn visit_str<E>(self, text: &str) -> Result<Found, E> {
        Ok(match spelled_id(text) {
            Some(id) if self == Self::Ids => Found::Id(id),
            Some(id) => Found::NumericText(id),
            None => Found::Text,
        })
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Found, A::Error> {
        let item_layout = match self {
            Self::TextOrIds => Self::Item,
            Self::Item | Self::Ids => Self::Ids,
            // Only llama.cpp takes biases as a list, and it checks their ids itself.
            Self::Keys => return IgnoredAny.visit_seq(items).map(|_| Found::Other),
        };
        let mut highest = None;
        let mut is_all_text = true;
        while let Some(item) = items.next_element_seed(item_layout)? {
            is_all_text &= matches!(item, Found::Text | Found::NumericText(_));
            if let Found::Id(id) | Found::NumericText(id) = item {
                highest = highest.max(Some(id));
            }
        }
        Ok(match highest {
            Some(id) if !is_all_text => Found::Id(id),
            _ => Found::Other,
        })
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Found, A::Error> {
        let mut highest = None;
        while let Some((key, IgnoredAny)) = entries.next_entry::<String, IgnoredAny>()? {
            if self == Self::Keys {
                highest = highest.max(spelled_id(&key));
            }
        }
        Ok(highest.map_or(Found::Other, Found::Id))
    }
}

/// The id that Python could read in `text`. It also takes signs, spaces, underscores and other scripts' digits.
fn spelled_id(text: &str) -> Option<u64> {
    let is_numeric = text.chars().all(may_be_in_number) && text.chars().any(char::is_numeric);
    is_numeric.then(|| text.trim().parse().unwrap_or(INVALID_ID))
}

fn may_be_in_number(character: char) -> bool {
    character.is_numeric()
        || character.is_whitespace()
        || character.is_control()
        || "+-_.".contains(character)
}
