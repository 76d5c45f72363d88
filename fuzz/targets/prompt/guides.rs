//! Whatever a schema's grammar lets the model write is read back as a sound call with the required arguments.

use libfuzzer_sys::arbitrary::{Result, Unstructured};
use serde_json::{Value, json};
use truetoken_codec::{Family, Guide, Parser, Start, Tool};
use truetoken_fuzz::value;

use crate::{SCHEMA_WORDS, gbnf::Grammar};

/// Whether a family without escapes can write this as a key or a value, and read the same back.
fn is_writable(value: &Value) -> bool {
    let is_plain =
        |text: &str| !text.is_empty() && text.chars().all(|it| it.is_alphanumeric() || "#$/".contains(it));
    match value {
        Value::String(text) => is_plain(text),
        Value::Array(items) => items.iter().all(is_writable),
        Value::Object(fields) => fields.iter().all(|(key, field)| is_plain(key) && is_writable(field)),
        _ => true,
    }
}

pub fn check(input: &mut Unstructured) -> Result<()> {
    let families = Vec::from_iter(Family::all().filter(|family| family.has_calls()));
    let (family, knows_tool) = (*input.choose(&families)?, input.arbitrary::<bool>()?);
    let field = value(input, &SCHEMA_WORDS, 4)?;
    let is_wrapped = input.arbitrary()?;
    let schema =
        if is_wrapped { json!({"properties": {"a": field, "b": {}}, "required": ["a"]}) } else { field };
    let tools =
        [Tool::new(json!({"type": "function", "function": {"name": "f", "parameters": schema}})).unwrap()];

    let mut parser = Parser::new(family, Start::Content, &tools);
    parser.expect_call();
    parser.push(&parser.markup_to_call(knows_tool.then_some(("f", 0))));
    let Some(Guide::Grammar(source)) = parser.guide(|_| true) else { return Ok(()) };
    let output = Grammar::parse(&source).write(input)?;
    parser.push(&output);
    let reading = parser.finish(false);
    // No grammar can keep a key that is not declared from coming twice, or make a tree's two tags agree.
    let is_ambiguous = ["gemma-4", "minimax-m3"].contains(&family.name())
        && reading.calls.iter().any(|call| call.defect.is_some());
    if is_writable(&schema) && !is_ambiguous {
        let calls = Vec::from_iter(reading.sound_calls());
        let has_required = |arguments: &str| !is_wrapped || arguments.contains("\"a\":");
        let is_sound = matches!(calls[..], [call] if call.name == "f" && has_required(&call.arguments));
        assert!(is_sound, "{} wrote {output:?} for {schema}, read as {reading:?}", family.name());
    }
    Ok(())
}
