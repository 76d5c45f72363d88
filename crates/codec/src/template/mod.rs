//! A model's chat template, in the Jinja environment that transformers builds.

mod builtins;
mod guard;
mod python;
mod source;

use std::io;

use minijinja::{Environment, ErrorKind};
use serde_json::{Map, Value};

pub(crate) use self::{
    guard::Guard,
    python::{compact_json_text, is_space, json_text, python_text},
    source::Sources,
};
use crate::{Error, tokenizer::MAX_TEXT_BYTES};

/// The deepest nesting of variables. `serde_json` parses 128 levels, and a conversation adds a few.
const MAX_DEPTH: usize = 160;

// A unit of fuel is one instruction, or 64 bytes of text made. Real templates use under a hundredth of this.
const BASE_FUEL: u64 = 2_000_000;
const FUEL_PER_VALUE: u64 = 2_000;
const FUEL_PER_BYTE: u64 = 4;

/// A compiled chat template.
pub(crate) struct Template {
    environment: Environment<'static>,
    has_tool_variant: bool,
}

impl Template {
    const DEFAULT: &str = "chat_template";
    const TOOL_USE: &str = "tool_use";

    /// `special_tokens` are variables such as `bos_token`, which a render's own variables may replace.
    pub(crate) fn new(sources: &Sources, special_tokens: &[(String, String)]) -> Result<Self, Error> {
        let mut environment = builtins::environment().map_err(broken)?;
        for (name, spelling) in special_tokens {
            environment.add_global(name.clone(), spelling);
        }
        for (name, text) in
            [(Self::DEFAULT, Some(&sources.default)), (Self::TOOL_USE, sources.tool_use.as_ref())]
        {
            if let Some(text) = text {
                environment
                    .add_template_owned(name, source::without_generation_tags(text))
                    .map_err(broken)?;
            }
        }
        Ok(Self { environment, has_tool_variant: sources.tool_use.is_some() })
    }

    /// Renders with work in proportion to the variables' size, or fails.
    pub(crate) fn render(&self, variables: &Map<String, Value>) -> Result<String, Error> {
        let mut environment = self.environment.clone();
        environment.set_fuel(Some(BASE_FUEL + variables.values().map(fuel).sum::<u64>()));
        let for_tools = self.has_tool_variant && variables.get("tools").is_some_and(Value::is_array);
        let template = environment
            .get_template(if for_tools { Self::TOOL_USE } else { Self::DEFAULT })
            .map_err(broken)?;
        let mut prompt = Bounded::default();
        template.render_captured_to(python::from_object(variables), &mut prompt).map_err(explain)?;
        String::from_utf8(prompt.0).map_err(|error| Error::BrokenTemplate(error.to_string()))
    }
}

/// Takes no more than can be encoded. A template can write many times what it is given.
#[derive(Default)]
struct Bounded(Vec<u8>);

impl io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_TEXT_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Refuses a value so deep that walking it could overflow the stack.
pub(crate) fn check_depth(value: &Value) -> Result<(), Error> {
    if nests_within(value, MAX_DEPTH) {
        return Ok(());
    }
    Err(Error::TooLarge(format!("the conversation nests deeper than {MAX_DEPTH} levels; flatten it")))
}

fn nests_within(value: &Value, levels: usize) -> bool {
    match value {
        Value::Array(items) => levels > 0 && items.iter().all(|item| nests_within(item, levels - 1)),
        Value::Object(fields) => levels > 0 && fields.values().all(|field| nests_within(field, levels - 1)),
        _ => true,
    }
}

fn fuel(value: &Value) -> u64 {
    let inner = match value {
        Value::String(text) => fuel_for_text(text),
        Value::Array(items) => items.iter().map(fuel).sum(),
        Value::Object(fields) => fields.iter().map(|(key, field)| fuel_for_text(key) + fuel(field)).sum(),
        _ => 0,
    };
    FUEL_PER_VALUE + inner
}

fn fuel_for_text(text: &str) -> u64 {
    FUEL_PER_BYTE * text.len() as u64
}

fn broken(error: minijinja::Error) -> Error {
    Error::BrokenTemplate(error.to_string())
}

fn explain(error: minijinja::Error) -> Error {
    match (builtins::raised(&error), error.kind()) {
        (Some(message), _) => Error::Rejected(message.into()),
        (_, ErrorKind::OutOfFuel) => Error::TooLarge(
            "the model's chat template takes too much work on this conversation; shorten it".into(),
        ),
        (_, ErrorKind::WriteFailure) => Error::TooLarge(format!(
            "the prompt is longer than {} MiB; shorten the conversation",
            MAX_TEXT_BYTES >> 20
        )),
        (_, ErrorKind::UnknownFilter | ErrorKind::UnknownTest | ErrorKind::UnknownFunction) => broken(error),
        _ => Error::Rejected(error.to_string()),
    }
}
