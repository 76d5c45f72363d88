//! Checks a call's arguments against its tool's JSON Schema.

use std::collections::HashMap;

use jsonschema::Validator;
use serde_json::{Value, value::RawValue};
use truetoken_codec::ToolCall;

/// The schemas of the tools that a turn has called. Agents declare many and call few, so no other is compiled.
#[derive(Default)]
pub(super) struct Schemas(HashMap<String, Option<Validator>>);

impl Schemas {
    /// A schema that cannot be compiled, such as one with a remote `$ref`, accepts everything: the fault is not
    /// the model's.
    pub(super) fn accept(&mut self, call: &ToolCall, schema: &Value) -> bool {
        self.validator(call, schema).is_none_or(|validator| fits(&call.arguments, validator))
    }

    /// The arguments made to fit by decoding what was encoded twice, which loses nothing.
    pub(super) fn decoded(&mut self, call: &ToolCall, schema: &Value) -> Option<String> {
        let validator = self.validator(call, schema)?;
        decode_fields(&call.arguments, validator).filter(|decoded| fits(decoded, validator))
    }

    fn validator(&mut self, call: &ToolCall, schema: &Value) -> Option<&Validator> {
        self.0.entry(call.name.clone()).or_insert_with(|| compile(schema)).as_ref()
    }
}

fn fits(arguments: &str, validator: &Validator) -> bool {
    serde_json::from_str(arguments).is_ok_and(|value| validator.is_valid(&value))
}

/// The first way in which `arguments` break `schema`. One that cannot be compiled accepts everything.
pub fn schema_violation(schema: &Value, arguments: &Value) -> Option<String> {
    compile(schema)?.validate(arguments).err().map(|error| error.to_string())
}

fn compile(schema: &Value) -> Option<Validator> {
    jsonschema::options().offline().should_validate_formats(false).build(schema).ok()
}

/// The arguments with each rejected string that holds a JSON list or object replaced by what it holds. All other
/// bytes are kept.
fn decode_fields(arguments: &str, validator: &Validator) -> Option<String> {
    let parsed: Value = serde_json::from_str(arguments).ok()?;
    let mut edits: Vec<_> = (validator.iter_errors(&parsed))
        .filter_map(|error| {
            let inner = error.instance().as_str()?.trim();
            let is_structure =
                inner.starts_with(['{', '[']) && serde_json::from_str::<&RawValue>(inner).is_ok();
            let field = is_structure.then(|| find(arguments, error.instance_path().as_str()))??;
            let start = field.as_ptr().addr() - arguments.as_ptr().addr();
            Some((start, start + field.len(), inner.to_owned()))
        })
        .take(MOST_DECODED_FIELDS)
        .collect();
    edits.sort();
    edits.dedup();
    let mut decoded = arguments.to_owned();
    for (start, end, inner) in edits.iter().rev() {
        decoded.replace_range(start..end, inner);
    }
    Some(decoded)
}

/// Finding each field reads the arguments again.
const MOST_DECODED_FIELDS: usize = 64;

/// The text of the value that a JSON Pointer names.
fn find<'a>(json: &'a str, pointer: &str) -> Option<&'a str> {
    pointer.split('/').skip(1).try_fold(json, |json, step| {
        let child: &RawValue = if json.starts_with('[') {
            serde_json::from_str::<Vec<_>>(json).ok()?.into_iter().nth(step.parse().ok()?)?
        } else {
            serde_json::from_str::<HashMap<String, _>>(json)
                .ok()?
                .remove(&step.replace("~1", "/").replace("~0", "~"))?
        };
        Some(child.get())
    })
}
