//! Reads the fields of a JSON object, with errors that name them.

use std::ops::RangeInclusive;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::failure::Failure;

/// The fields of a request that have not been read yet. Null counts as absent.
pub(crate) struct Fields(Map<String, Value>);

impl Fields {
    pub(crate) fn new(mut fields: Map<String, Value>) -> Self {
        fields.retain(|_, value| !value.is_null());
        Self(fields)
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Value> {
        self.0.get(name)
    }

    pub(crate) fn get_mut(&mut self, name: &str) -> Option<&mut Value> {
        self.0.get_mut(name)
    }

    pub(crate) fn get_str(&self, name: &str) -> Option<&str> {
        self.get(name)?.as_str()
    }

    pub(crate) fn contains(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn insert(&mut self, name: &str, value: impl Into<Value>) {
        self.0.insert(name.into(), value.into());
    }

    /// The fields that nobody has read.
    pub(crate) fn into_unread(self) -> Map<String, Value> {
        self.0
    }

    /// Removes a field, whatever it holds.
    pub(crate) fn take_value(&mut self, name: &str) -> Option<Value> {
        self.0.shift_remove(name)
    }

    /// Removes a field, which must be what `expected` describes.
    pub(crate) fn take<T: DeserializeOwned>(
        &mut self,
        name: &str,
        expected: &str,
    ) -> Result<Option<T>, Failure> {
        let value = self.take_value(name).map(serde_json::from_value).transpose();
        value.map_err(|_| Failure::invalid(name, format!("must be {expected}")))
    }

    pub(crate) fn take_string(&mut self, name: &str) -> Result<Option<String>, Failure> {
        self.take(name, "a string")
    }

    /// Removes a string that must be there.
    pub(crate) fn require_string(&mut self, name: &str) -> Result<String, Failure> {
        self.take_string(name)?.ok_or_else(|| Failure::invalid(name, "must be a string"))
    }

    pub(crate) fn take_flag(&mut self, name: &str) -> Result<Option<bool>, Failure> {
        self.take(name, "true or false")
    }

    pub(crate) fn take_number(
        &mut self,
        name: &str,
        range: RangeInclusive<f64>,
    ) -> Result<Option<f64>, Failure> {
        let expected = format!("a number from {} to {}", range.start(), range.end());
        match self.take(name, &expected)? {
            Some(number) if !range.contains(&number) => {
                Err(Failure::invalid(name, format!("must be {expected}")))
            }
            number => Ok(number),
        }
    }

    /// Removes a list of at most `max_items` items. An absent one is empty.
    pub(crate) fn take_list(&mut self, name: &str, max_items: usize) -> Result<Vec<Value>, Failure> {
        match self.take_value(name) {
            None => Ok(Vec::new()),
            Some(Value::Array(items)) if items.len() <= max_items => Ok(items),
            Some(_) => Err(Failure::invalid(name, format!("must be a list of at most {max_items} items"))),
        }
    }

    /// Removes an object and reads it. Errors name their field from here.
    pub(crate) fn read_object<T>(
        &mut self,
        name: &str,
        read: impl FnOnce(Fields) -> Result<T, Failure>,
    ) -> Result<Option<T>, Failure> {
        let Some(value) = self.take_value(name) else { return Ok(None) };
        Self::descend(value, || name.into(), read).map(Some)
    }

    /// Removes a list of at most `max_items` objects, and reads each. Errors name their field from here.
    pub(crate) fn read_each(
        &mut self,
        name: &str,
        max_items: usize,
        mut read: impl FnMut(Fields) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        for (index, item) in self.take_list(name, max_items)?.into_iter().enumerate() {
            Self::descend(item, || format!("{name}[{index}]"), &mut read)?;
        }
        Ok(())
    }

    fn descend<T>(
        value: Value,
        path: impl FnOnce() -> String,
        read: impl FnOnce(Fields) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        match value {
            Value::Object(fields) => read(Self::new(fields)).map_err(|failure| failure.within(&path())),
            _ => Err(Failure::invalid(path(), "must be an object")),
        }
    }
}
