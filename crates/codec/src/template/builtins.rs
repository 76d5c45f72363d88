//! What transformers adds to Jinja, and the places where minijinja must be taught Python's ways.

use jiff::{ZonedDateTime, fmt::strtime};
use minijinja::{
    AutoEscape, Environment, Error, ErrorKind, State, Value,
    syntax::SyntaxConfig,
    value::{Kwargs, Rest, ValueKind, ValueOrKwargs, from_args},
};
use minijinja_contrib::pycompat;

use super::python::{self, JsonStyle, is_space};

/// Enough for a macro that calls itself on each level of a schema, and little enough for a 2 MiB stack.
const RECURSION_LIMIT: usize = 300;

/// The message of a template's `raise_exception`.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Raised(String);

pub(super) fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_recursion_limit(RECURSION_LIMIT);
    environment.set_unknown_method_callback(call_method);
    environment.set_formatter(|output, _, value| Ok(output.write_str(&python::text(value)?)?));
    environment.add_filter("string", |value: &Value| python::text(value).map(Value::from));
    environment.add_filter("tojson", tojson);
    environment.add_filter("trim", trim);
    // In Python `None` is not iterable, and strings and mappings are sequences.
    environment.add_test("iterable", is_collection);
    environment.add_test("sequence", is_collection);
    environment.add_function("raise_exception", raise_exception);
    environment.add_function("strftime_now", strftime_now);
    Ok(environment)
}

/// The message that the template raised, if that is what this error is.
pub(super) fn raised(error: &Error) -> Option<&str> {
    let mut causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    causes.find_map(|cause| cause.downcast_ref()).map(|Raised(message)| message.as_str())
}

fn raise_exception(message: &Value) -> Result<Value, Error> {
    Err(Error::from(ErrorKind::InvalidOperation).with_source(Raised(message.to_string())))
}

fn strftime_now(format: &str) -> Result<String, Error> {
    strtime::format(format, &ZonedDateTime::now())
        .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
}

fn is_collection(value: &Value) -> bool {
    use ValueKind::{Iterable, Map, Seq, String, Undefined};
    matches!(value.kind(), Undefined | String | Seq | Map | Iterable)
}

fn trim(value: &Value, characters: Option<&str>) -> Result<Value, Error> {
    let trimmed =
        |character| characters.map_or(is_space(character), |characters| characters.contains(character));
    Ok(python::text(value)?.trim_matches(trimmed).into())
}

fn call_method(state: &mut State, value: &Value, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    match (value.as_str(), method, arguments) {
        (Some(text), "strip", []) => Ok(text.trim_matches(is_space).into()),
        (Some(text), "lstrip", []) => Ok(text.trim_start_matches(is_space).into()),
        (Some(text), "rstrip", []) => Ok(text.trim_end_matches(is_space).into()),
        _ => pycompat::unknown_method_callback(state, value, method, arguments),
    }
}

/// `json.dumps` with the four arguments that transformers passes on, by position or by name.
fn tojson(value: &Value, arguments: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let arguments = arguments.into_values();
    let (positional, named): (&[Value], Kwargs) = from_args(&arguments)?;
    let indent = argument(positional.get(1), &named, "indent")?.map(|indent| match indent.as_str() {
        Some(text) => text.into(),
        None => " ".repeat(indent.as_usize().unwrap_or(0).min(64)),
    });
    let (comma, colon) = match argument(positional.get(2), &named, "separators")? {
        Some(pair) => (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()),
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let style = JsonStyle {
        ascii: argument(positional.first(), &named, "ensure_ascii")?.is_some_and(|switch| switch.is_true()),
        sorted: argument(positional.get(3), &named, "sort_keys")?.is_some_and(|switch| switch.is_true()),
        indent: indent.as_deref(),
        comma: &comma,
        colon: &colon,
    };
    named.assert_all_used()?;
    style.dumps(value)
}

/// An argument given by name or else by position, unless it is `none`.
fn argument(by_position: Option<&Value>, named: &Kwargs, name: &str) -> Result<Option<Value>, Error> {
    let given = named.get::<Option<Value>>(name)?.or_else(|| by_position.cloned());
    Ok(given.filter(|value| !value.is_none()))
}
