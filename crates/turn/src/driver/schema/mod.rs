//! Checks a call's arguments against its tool's JSON Schema.

mod cost;

use std::{collections::HashMap, ops::Range, thread};

use jsonschema::{PatternOptions, Validator};
use serde_json::{Value, value::RawValue};
use truetoken_codec::{Tool, ToolCall};

/// Compiling and validating recurse along `$ref`s, as deep as [`cost`] allows. Pages that are not used cost nothing.
const STACK_BYTES: usize = 64 << 20;
/// The most strings in one call that are tried as JSON, and the deepest that they are looked for.
const MOST_ENCODED_FIELDS: usize = 16;
const DEEPEST_ENCODED_FIELD: usize = 4;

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
    let fit_all = || {
        let mut schemas = Schemas::default();
        let fit = |call: &&ToolCall| match tools.iter().find(|tool| tool.name() == call.name) {
            Some(tool) if let Some(schema) = tool.parameters() => {
                schemas.fit(tool.name(), schema, &call.arguments)
            }
            _ => Fit::Fits,
        };
        calls.iter().map(fit).collect()
    };
    with_room(fit_all).unwrap_or_else(|| calls.iter().map(|_| Fit::Unknown).collect())
}

/// The first way in which `arguments` break `schema`, if they do and that can be checked. It blocks.
pub fn schema_violation(schema: &Value, arguments: &Value) -> Option<String> {
    with_room(|| {
        let validator = compile(schema).filter(|_| cost::Budget::default().affords(schema, arguments))?;
        validator.validate(arguments).err().map(|error| error.to_string())
    })?
}

fn with_room<T: Send>(work: impl FnOnce() -> T + Send) -> Option<T> {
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
    fn fit(&mut self, tool: &'a str, schema: &Value, arguments: &str) -> Fit {
        let Some(validator) = self.validators.entry(tool).or_insert_with(|| compile(schema)) else {
            return Fit::Unknown;
        };
        let mut fits = |arguments: &str| {
            let arguments = serde_json::from_str(arguments).ok()?;
            self.budget.affords(schema, &arguments).then(|| validator.is_valid(&arguments))
        };
        match fits(arguments) {
            Some(true) => return Fit::Fits,
            Some(false) => {}
            None => return Fit::Unknown,
        }
        // A string may hold JSON on purpose, so each is tried alone before all together.
        let mut fields = Vec::new();
        find_encoded_fields(arguments, arguments, 0, &mut fields);
        fields.sort_by_key(|(span, _)| span.start);
        let mut decodings = fields.chunks(1).chain((fields.len() > 1).then_some(&fields[..])).map(|fields| {
            let mut decoded = arguments.to_owned();
            fields.iter().rev().for_each(|(span, inner)| decoded.replace_range(span.clone(), inner));
            decoded
        });
        decodings.find(|decoded| fits(decoded) == Some(true)).map_or(Fit::Breaks, Fit::Decoded)
    }
}

fn compile(schema: &Value) -> Option<Validator> {
    let patterns = PatternOptions::fancy_regex().backtrack_limit(cost::MOST_BACKTRACKS).size_limit(1 << 20);
    let options =
        jsonschema::options().offline().should_validate_formats(false).with_pattern_options(patterns);
    cost::can_compile(schema).then(|| options.build(schema).ok())?
}

/// Finds the strings in `part` that hold a JSON list or object: their places in `whole`, and what they hold.
fn find_encoded_fields(whole: &str, part: &str, depth: usize, found: &mut Vec<(Range<usize>, String)>) {
    let children: Vec<&RawValue> = match part.as_bytes().first() {
        _ if depth > DEEPEST_ENCODED_FIELD || found.len() >= MOST_ENCODED_FIELDS => return,
        Some(b'[') => serde_json::from_str(part).unwrap_or_default(),
        Some(b'{') => {
            serde_json::from_str::<HashMap<String, _>>(part).unwrap_or_default().into_values().collect()
        }
        _ => {
            let inner = serde_json::from_str::<String>(part).unwrap_or_default();
            let inner = inner.trim();
            if inner.starts_with(['{', '[']) && serde_json::from_str::<&RawValue>(inner).is_ok() {
                let start = part.as_ptr().addr() - whole.as_ptr().addr();
                found.push((start..start + part.len(), inner.into()));
            }
            return;
        }
    };
    children.into_iter().for_each(|child| find_encoded_fields(whole, child.get(), depth + 1, found));
}
