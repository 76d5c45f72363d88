//! Failures as the package's exceptions, and the readers of arguments that raise them.

use std::fmt::Display;

use pyo3::{exceptions::PyOverflowError, import_exception, prelude::*, types::PyBytes};
use serde::de::DeserializeOwned;
use truetoken_codec::{Error, Family};

import_exception!(truetoken, InputError);
import_exception!(truetoken, ModelError);

pub(crate) fn raised(error: Error) -> PyErr {
    if error.is_callers_fault() { wrong_input(error) } else { ModelError::new_err(error.to_string()) }
}

pub(crate) fn wrong_input(problem: impl Display) -> PyErr {
    InputError::new_err(problem.to_string())
}

/// Reads the argument called `name`, which the package has written as JSON.
pub(crate) fn read_json<T: DeserializeOwned>(name: &str, json: &str) -> PyResult<T> {
    serde_json::from_str(json).map_err(|error| {
        // The place is in a text that the caller never saw.
        let reason = error.to_string();
        let reason = reason.rsplit_once(" at line ").map_or(&*reason, |(reason, _)| reason);
        wrong_input(format!("`{name}`: {reason}"))
    })
}

pub(crate) fn read_family(name: &str) -> PyResult<Family> {
    name.parse().map_err(wrong_input)
}

pub(crate) fn read_ids(ids: &Bound<'_, PyAny>) -> PyResult<Vec<u32>> {
    if ids.is_instance_of::<PyBytes>() {
        return Err(wrong_input("bytes are neither text nor ids; decode them first"));
    }
    ids.extract().map_err(|error: PyErr| match error.is_instance_of::<PyOverflowError>(ids.py()) {
        true => wrong_input("an id is negative or too large; leave out padding such as -100"),
        false => error,
    })
}
