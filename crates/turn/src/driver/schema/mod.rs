//! Checks a call's arguments against its tool's JSON Schema.

mod cost;

use std::{collections::HashMap, ops::Range, thread};

use jsonschema::{PatternOptions, Validator};
use serde_json::{Value, value::RawValue};
use truetoken_codec::{Tool, ToolCall};

/// Compiling and validating recurse along `$ref`s, as deep as [`cost`] allows. Pages that are not used cost nothing.
const STACK_BYTES: usize = 64 << 20;
/// The most strings in one call that are tried as JSON, and the deepest that they are looked for.
const MAX_ENCODED_FIELDS: usize = 16;
const MAX_ENCODED_DEPTH: usize = 4;

/// How arguments fit a schema.
pub(super) enum Fit {
    Fits,
    /// They fit as this, with what was encoded twice decoded, which loses nothing.
    Decoded(String),
    Breaks,
    /// The schema cannot be compiled, or would cost too much. That is not the model's fault.
    Unknown,
}

/// How each call fits its tool among `tools`. It blocks.
pub(super) fn fit_all(calls: &[&ToolCall], tools: &[Tool]) -> Vec<Fit> {
    let fits = on_large_stack(|| {
        let mut schemas = Schemas::default();
        calls.iter().map(|call| schemas.fit_call(call, tools)).collect()
    });
    fits.unwrap_or_else(|| calls.iter().map(|_| Fit::Unknown).collect())
}

/// The first way in which `arguments` break `schema`, if they do and that can be checked. It blocks.
pub fn schema_violation(schema: &Value, arguments: &Value) -> Option<String> {
    on_large_stack(|| {
        let validator = compile(schema).filter(|_| cost::Budget::default().affords(schema, arguments))?;
        validator.validate(arguments).err().map(|error| error.to_string())
    })?
}

fn on_large_stack<T: Send>(work: impl FnOnce() -> T + Send) -> Option<T> {
    thread::scope(|scope| {
        thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work).ok()?.join().ok()
    })
}

/// The schemas of the tools that a turn has called. Agents declare many and call few, so no other is compiled.
#[derive(Default)]
struct Schemas<'a> {
    validators: HashMap<&'a str, Option<Validator>>,
    budget: cost::Budget,
}

impl<'a> Schemas<'a> {
    fn fit_call(&mut self, call: &ToolCall, tools: &'a [Tool]) -> Fit {
        let Some(tool) = tools.iter().find(|tool| tool.name() == call.name) else { return Fit::Fits };
        let Some(schema) = tool.parameters() else { return Fit::Fits };
        match self.is_valid(tool.name(), schema, &call.arguments) {
            Some(true) => return Fit::Fits,
            Some(false) => {}
            None => return Fit::Unknown,
        }
        let mut fields = Vec::new();
        find_encoded_fields(&call.arguments, &call.arguments, 0, &mut fields);
        fields.sort_by_key(|field| field.span.start);
        // A string may hold JSON on purpose, so each is tried alone before all together.
        let mut choices: Vec<_> = fields.chunks(1).collect();
        if fields.len() > 1 {
            choices.push(&fields);
        }
        for choice in choices {
            let decoded = decode_fields(&call.arguments, choice);
            if self.is_valid(tool.name(), schema, &decoded) == Some(true) {
                return Fit::Decoded(decoded);
            }
        }
        Fit::Breaks
    }

    /// `None` if that cannot be checked.
    fn is_valid(&mut self, tool: &'a str, schema: &Value, arguments: &str) -> Option<bool> {
        let validator = self.validators.entry(tool).or_insert_with(|| compile(schema)).as_ref()?;
        let arguments = serde_json::from_str(arguments).ok()?;
        self.budget.affords(schema, &arguments).then(|| validator.is_valid(&arguments))
    }
}

/// A string in a call's arguments that holds a JSON list or object.
struct EncodedField {
    span: Range<usize>,
    json: String,
}

/// `fields` must be in order.
fn decode_fields(arguments: &str, fields: &[EncodedField]) -> String {
    let mut decoded = arguments.to_owned();
    for field in fields.iter().rev() {
        decoded.replace_range(field.span.clone(), &field.json);
    }
    decoded
}

fn compile(schema: &Value) -> Option<Validator> {
    if !cost::can_compile(schema) {
        return None;
    }
    let patterns = PatternOptions::fancy_regex().backtrack_limit(cost::MAX_BACKTRACKS).size_limit(1 << 20);
    let options =
        jsonschema::options().offline().should_validate_formats(false).with_pattern_options(patterns);
    options.build(schema).ok()
}

/// Finds those in `part`, which is a slice of `whole`.
fn find_encoded_fields(whole: &str, part: &str, depth: usize, found: &mut Vec<EncodedField>) {
    let children: Vec<&RawValue> = match part.as_bytes().first() {
        _ if depth > MAX_ENCODED_DEPTH || found.len() >= MAX_ENCODED_FIELDS => return,
        Some(b'[') => serde_json::from_str(part).unwrap_or_default(),
        Some(b'{') => {
            serde_json::from_str::<HashMap<String, _>>(part).unwrap_or_default().into_values().collect()
        }
        _ => {
            let inner = serde_json::from_str::<String>(part).unwrap_or_default();
            let inner = inner.trim();
            if inner.starts_with(['{', '[']) && serde_json::from_str::<&RawValue>(inner).is_ok() {
                let start = part.as_ptr().addr() - whole.as_ptr().addr();
                found.push(EncodedField { span: start..start + part.len(), json: inner.into() });
            }
            return;
        }
    };
    for child in children {
        find_encoded_fields(whole, child.get(), depth + 1, found);
    }
}
