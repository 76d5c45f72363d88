//! Values as Python spells them, since that is what the models were trained on.

use std::{borrow::Cow, fmt::Write};

use minijinja::{Error, ErrorKind, Value, value::ValueKind};
use serde_json::{Map, Value as Json};

use super::MAX_DEPTH;

/// Python's `str.isspace`, which also counts the four separator controls.
pub(crate) fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\u{1c}'..='\u{1f}').contains(&character)
}

/// Python's `str` of a JSON value that has passed the depth check.
pub(crate) fn python_text(value: &Json) -> String {
    text(&from_json(value)).unwrap_or_default().into_owned()
}

/// Python's `json.dumps(value, ensure_ascii=False)` of a JSON value that has passed the depth check.
pub(crate) fn json_text(value: &Json) -> String {
    let style = JsonStyle { ascii: false, sorted: false, indent: None, comma: ", ", colon: ": " };
    style.dumps(&from_json(value)).unwrap_or_default()
}

/// Likewise, with no space after commas and colons.
pub(crate) fn compact_json_text(value: &Json) -> String {
    let style = JsonStyle { ascii: false, sorted: false, indent: None, comma: ",", colon: ":" };
    style.dumps(&from_json(value)).unwrap_or_default()
}

pub(super) fn from_object(fields: &Map<String, Json>) -> Value {
    Value::from_pairs(fields.iter().map(|(key, field)| (key, from_json(field))))
}

fn from_json(value: &Json) -> Value {
    match value {
        Json::Null => ().into(),
        Json::Bool(switch) => (*switch).into(),
        Json::Number(number) => {
            let integer = number.as_i64().map(Value::from).or(number.as_u64().map(Value::from));
            integer.unwrap_or_else(|| number.as_f64().into())
        }
        Json::String(text) => text.into(),
        Json::Array(items) => items.iter().map(from_json).collect(),
        Json::Object(fields) => from_object(fields),
    }
}

/// Python's `str`.
pub(super) fn text(value: &Value) -> Result<Cow<'_, str>, Error> {
    match value.as_str() {
        Some(text) => Ok(text.into()),
        None => repr(value, 0).map(Cow::Owned),
    }
}

/// Python's `repr`. minijinja's differs in how it spells very large and very small numbers.
fn repr(value: &Value, depth: usize) -> Result<String, Error> {
    Ok(match value.kind() {
        ValueKind::Number if !value.is_integer() => float(value.clone().try_into()?),
        ValueKind::String => format!("{value:?}"),
        ValueKind::Seq | ValueKind::Iterable if !value.is_tuple() => {
            let items = value.try_iter()?.map(|item| repr(&item, deeper(depth)?));
            format!("[{}]", items.collect::<Result<Vec<_>, _>>()?.join(", "))
        }
        ValueKind::Map => {
            let mut fields = Vec::new();
            for key in value.try_iter()? {
                let depth = deeper(depth)?;
                fields.push(repr(&key, depth)? + ": " + &repr(&value.get_item(&key)?, depth)?);
            }
            format!("{{{}}}", fields.join(", "))
        }
        _ => value.to_string(),
    })
}

/// Rust switches to an exponent where Python does, but writes it without a sign or padding.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text.to_lowercase(),
    }
}

/// A template can nest values without end in a loop.
fn deeper(depth: usize) -> Result<usize, Error> {
    if depth > MAX_DEPTH {
        return Err(Error::new(ErrorKind::InvalidOperation, "a value is nested too deeply to print"));
    }
    Ok(depth + 1)
}

/// The arguments of `json.dumps`.
pub(super) struct JsonStyle<'a> {
    pub(super) ascii: bool,
    pub(super) sorted: bool,
    pub(super) indent: Option<&'a str>,
    pub(super) comma: &'a str,
    pub(super) colon: &'a str,
}

impl JsonStyle<'_> {
    pub(super) fn dumps(&self, value: &Value) -> Result<String, Error> {
        let mut json = String::new();
        self.write(value, 0, &mut json)?;
        Ok(json)
    }

    fn write(&self, value: &Value, depth: usize, json: &mut String) -> Result<(), Error> {
        match value.kind() {
            ValueKind::None => json.push_str("null"),
            ValueKind::Bool => json.push_str(if value.is_true() { "true" } else { "false" }),
            ValueKind::Number => {
                json.push_str(&text(value)?.replace("inf", "Infinity").replace("nan", "NaN"))
            }
            ValueKind::String => self.write_string(&text(value)?, json)?,
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => {
                self.write_collection(value, depth, json)?
            }
            kind => {
                return Err(Error::new(
                    ErrorKind::InvalidOperation,
                    format!("{kind} cannot be written as JSON"),
                ));
            }
        }
        Ok(())
    }

    fn write_collection(&self, value: &Value, depth: usize, json: &mut String) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<Value> = value.try_iter()?.collect();
        if is_map && self.sorted {
            items.sort();
        }
        json.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            json.push_str(if index > 0 { self.comma } else { "" });
            self.break_line(depth + 1, json);
            if is_map {
                let key = if item.as_str().is_some() { text(item)? } else { self.dumps(item)?.into() };
                self.write_string(&key, json)?;
                json.push_str(self.colon);
                self.write(&value.get_item(item)?, deeper(depth)?, json)?;
            } else {
                self.write(item, deeper(depth)?, json)?;
            }
        }
        if !items.is_empty() {
            self.break_line(depth, json);
        }
        json.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn break_line(&self, depth: usize, json: &mut String) {
        if let Some(indent) = self.indent {
            json.push('\n');
            json.extend(std::iter::repeat_n(indent, depth));
        }
    }

    fn write_string(&self, text: &str, json: &mut String) -> Result<(), Error> {
        let quoted = Json::from(text).to_string();
        if !self.ascii {
            json.push_str(&quoted);
            return Ok(());
        }
        for unit in quoted.encode_utf16() {
            match u8::try_from(unit) {
                Ok(byte @ ..=b'~') => json.push(byte.into()),
                _ => write!(json, "\\u{unit:04x}")?,
            }
        }
        Ok(())
    }
}
