//! All that makes a prompt or a guide from a caller's text and schemas.

#![no_main]

mod gbnf;
mod guard;
mod guides;
mod tokenizer;

use libfuzzer_sys::arbitrary::Unstructured;
use libfuzzer_sys::fuzz_target;

const SCHEMA_WORDS: [&str; 32] = [
    "type",
    "properties",
    "required",
    "items",
    "enum",
    "const",
    "anyOf",
    "oneOf",
    "allOf",
    "$ref",
    "$defs",
    "additionalProperties",
    "description",
    "default",
    "pattern",
    "minimum",
    "object",
    "array",
    "string",
    "integer",
    "number",
    "boolean",
    "null",
    "#",
    "#/$defs/a",
    "#/properties/a",
    "a",
    "b",
    "",
    "<|im_end|>",
    "<",
    "</think>\n",
];

fuzz_target!(|bytes: &[u8]| {
    let input = &mut Unstructured::new(bytes);
    _ = input.choose(&[tokenizer::check, guard::check, guides::check]).and_then(|check| check(input));
});
