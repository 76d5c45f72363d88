//! JSON Schemas as token masks for the embedded engine, through llguidance.

use std::{
    collections::HashSet,
    sync::{Arc, OnceLock},
};

use anyhow::{Context, Result, anyhow, ensure};
use llguidance::{
    JsonCompileOptions, Matcher, ParserFactory,
    api::TopLevelGrammar,
    toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie},
};
use serde_json::{Value, json};
use truetoken_codec::Tokenizer;
use truetoken_engine::TokenMask;

/// What may stand between two parts of the JSON. Unbounded, it lets a model that is barred from what it wants to
/// say write nothing else.
const WHITESPACE: &str = r"[ \t\n]{1,20}";

/// llguidance 1.9 recurses once for each property of an object, and its limits do not cover that step.
/// See `ordered_sequence` in src/json/compiler.rs.
const MAX_PROPERTY_NAMES: usize = 512;

/// Compiles schemas for one vocabulary.
pub(super) struct SchemaCompiler {
    tokenizer: Arc<Tokenizer>,
    end_ids: Vec<u32>,
    /// It holds the token trie, which is built for the first schema.
    factory: OnceLock<Result<ParserFactory>>,
}

impl SchemaCompiler {
    pub(super) fn new(tokenizer: Arc<Tokenizer>, end_ids: &[u32]) -> Self {
        Self { tokenizer, end_ids: end_ids.to_vec(), factory: OnceLock::new() }
    }

    /// A mask for one JSON value that fits `schema`, and then an end id. It blocks while it compiles.
    pub(super) fn compile(&self, schema: Value) -> Result<JsonMask> {
        let mut names = HashSet::new();
        collect_property_names(&schema, &mut names);
        ensure!(names.len() <= MAX_PROPERTY_NAMES, "it names more than {MAX_PROPERTY_NAMES} properties");

        let factory = self.factory.get_or_init(|| self.build_factory());
        let factory = factory.as_ref().map_err(|error| anyhow!("{error}"))?;
        let mut matcher = Matcher::new(factory.create_parser(grammar(schema)));
        // The first mask is often the dearest, and shows a schema that is past the limits while it can be refused.
        let allowed = matcher.compute_mask_or_eos()?;
        Ok(JsonMask { matcher, allowed: Some(allowed) })
    }

    fn build_factory(&self) -> Result<ParserFactory> {
        let &end_id = self.end_ids.first().context("the model has no end token")?;
        let vocab_size = u32::try_from(self.tokenizer.len())?;
        ensure!(self.end_ids.iter().all(|&id| id < vocab_size), "the tokenizer lacks the model's end token");

        let words: Vec<_> = (0..vocab_size).map(|id| self.text_bytes(id).to_vec()).collect();
        let trie = TokTrie::from(&TokRxInfo::new(vocab_size, end_id), &words).with_eos_tokens(&self.end_ids);
        // With this environment llguidance forces no tokens, so the model chooses how even a fixed key is split.
        let vocabulary: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&vocabulary)?;
        factory.quiet();
        // Verbose errors quote the output.
        factory.limits_mut().verbose_errors = false;
        Ok(factory)
    }

    /// A token without bytes stays out of the trie, so no string can hold a marker.
    fn text_bytes(&self, id: u32) -> &[u8] {
        if self.tokenizer.is_marker(id) || self.end_ids.contains(&id) {
            return &[];
        }
        self.tokenizer.bytes(id).unwrap_or_default()
    }
}

fn grammar(schema: Value) -> TopLevelGrammar {
    // The options go into the schema, so `true` and `false` need an object around them.
    let mut schema = if schema.is_object() { schema } else { json!({"allOf": [schema]}) };
    remove_property_counts(&mut schema);
    let options = JsonCompileOptions {
        whitespace_pattern: Some(WHITESPACE.into()),
        // A keyword that no grammar can express, such as `uniqueItems`, is left to the check of the answer.
        lenient: true,
        ..Default::default()
    };
    options.apply_to(&mut schema);
    TopLevelGrammar::from_json_schema(schema)
}

/// Leaves these two keywords to the check of the answer. Beside optional properties llguidance 1.9 either ignores
/// them or takes cubic time, outside its limits. See `gen_json_object` in src/json/compiler.rs.
fn remove_property_counts(schema: &mut Value) {
    match schema {
        Value::Object(fields) => {
            for keyword in ["minProperties", "maxProperties"] {
                // A property of this name has a schema, not a number.
                if fields.get(keyword).is_some_and(Value::is_number) {
                    fields.shift_remove(keyword);
                }
            }
            fields.values_mut().for_each(remove_property_counts);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_property_counts),
        _ => {}
    }
}

fn collect_property_names<'a>(schema: &'a Value, names: &mut HashSet<&'a str>) {
    match schema {
        Value::Object(fields) => {
            if let Some(properties) = schema["properties"].as_object() {
                names.extend(properties.keys().map(String::as_str));
            }
            if let Some(required) = schema["required"].as_array() {
                names.extend(required.iter().filter_map(Value::as_str));
            }
            fields.values().for_each(|field| collect_property_names(field, names));
        }
        Value::Array(items) => items.iter().for_each(|item| collect_property_names(item, names)),
        _ => {}
    }
}

/// One sequence's place in its schema.
///
/// llguidance bounds the work of each step. A matcher that passes the bound fails from then on, which leaves the
/// rest of the output free, and the answer to its check.
pub(super) struct JsonMask {
    matcher: Matcher,
    /// The mask for the next token, once it has been computed.
    allowed: Option<SimpleVob>,
}

impl TokenMask for JsonMask {
    fn allowed(&mut self) -> Option<&[u32]> {
        if self.allowed.is_none() {
            self.allowed = self.matcher.compute_mask_or_eos().ok();
        }
        self.allowed.as_ref().map(SimpleVob::as_slice)
    }

    fn accept(&mut self, token: u32) {
        self.allowed = None;
        // The matcher keeps a failure, and `allowed` acts on it.
        let _ = self.matcher.consume_token(token);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Map;
    use truetoken_codec::Codec;

    use super::*;

    fn compiler() -> SchemaCompiler {
        let codec = Codec::open(truetoken_testkit::toy_kimi().path(), None).unwrap();
        SchemaCompiler::new(Arc::clone(codec.tokenizer().unwrap()), codec.end_ids())
    }

    fn allowed_ids(mask: &mut JsonMask) -> Vec<u32> {
        assert!(mask.allowed().is_some(), "{:?}", mask.matcher.get_error());
        mask.allowed.as_ref().unwrap().to_list()
    }

    /// The ids that may follow `text`, unless the schema rules the text out.
    fn ids_after(compiler: &SchemaCompiler, schema: &Value, text: &str) -> Option<Vec<u32>> {
        let mut mask = compiler.compile(schema.clone()).unwrap();
        for id in compiler.tokenizer.encode_text(text).unwrap() {
            if !allowed_ids(&mut mask).contains(&id) {
                return None;
            }
            mask.accept(id);
        }
        Some(allowed_ids(&mut mask))
    }

    fn is_whole_answer(compiler: &SchemaCompiler, schema: &Value, text: &str) -> bool {
        ids_after(compiler, schema, text).is_some_and(|ids| ids.contains(&compiler.end_ids[0]))
    }

    fn object_of(count: usize) -> Value {
        let properties: Map<_, _> = (0..count).map(|index| (format!("p{index}"), json!(true))).collect();
        json!({"type": "object", "properties": properties})
    }

    #[test]
    fn only_what_fits_the_schema_can_be_written() {
        let compiler = compiler();
        let tree = json!({"type": "array", "items": {"$ref": "#"}});
        let defined = json!({"$defs": {"n": {"type": "integer", "maximum": 9}}, "$ref": "#/$defs/n"});
        let unique = json!({"type": "array", "items": {"type": "null"}, "uniqueItems": true});
        let named = json!({"type": "object", "properties": {"a": {"enum": ["é"]}}, "required": ["a"]});
        for (schema, fitting, unfit) in [
            (json!({"type": "object"}), r#"{"a": [1, "\n"]}"#, "[]"),
            (json!(true), "null", "nul"),
            (tree, "[[], [[]]]", "[1]"),
            (defined, "9", "10"),
            (unique, "[null]", "[1]"),
            (named, "{\n  \"a\": \"é\"\n}", "{}"),
            (object_of(100), r#"{"p99": 1}"#, "1"),
        ] {
            assert!(is_whole_answer(&compiler, &schema, fitting), "{fitting}");
            assert!(!is_whole_answer(&compiler, &schema, unfit), "{unfit}");
        }
    }

    #[test]
    fn the_only_marker_is_the_end_of_the_turn_after_the_value() {
        let compiler = compiler();
        let schema = json!({"type": "object"});
        for start in ["", "{\"", "{\"a\": \"b", "{\"a\": 1"] {
            let ids = ids_after(&compiler, &schema, start).unwrap();
            assert!(!ids.iter().any(|&id| compiler.tokenizer.is_marker(id)), "{start}");
        }
        let mut end_ids = compiler.end_ids.clone();
        end_ids.sort_unstable();
        assert_eq!(ids_after(&compiler, &schema, "{}").unwrap(), end_ids);
    }

    #[test]
    fn whitespace_runs_out() {
        let compiler = compiler();
        let schema = json!({"type": "object"});
        assert!(ids_after(&compiler, &schema, &format!("{{{}", " \n".repeat(10))).is_some());
        for start in ["", "{", "{\"a\"", "{\"a\":", "{\"a\":1", "{\"a\":1,", "{}"] {
            assert_eq!(ids_after(&compiler, &schema, &format!("{start}{}", " ".repeat(21))), None, "{start}");
        }
    }

    #[test]
    fn a_schema_that_cannot_be_followed_is_refused() {
        let compiler = compiler();
        let many_names: Vec<_> = (0..100_000).map(|index| format!("p{index}")).collect();
        for schema in [
            json!(false),
            json!({"type": "string", "pattern": "(?=a)"}),
            json!({"$ref": "#/nowhere"}),
            json!({"type": "object", "required": many_names}),
            object_of(MAX_PROPERTY_NAMES + 1),
        ] {
            assert!(compiler.compile(schema).is_err());
        }
    }

    #[test]
    fn the_widest_object_compiles_even_with_a_count_of_properties() {
        let mut schema = object_of(MAX_PROPERTY_NAMES);
        schema["additionalProperties"] = json!(false);
        schema["minProperties"] = json!(1);
        compiler().compile(schema).unwrap();
    }

    #[test]
    fn a_matcher_that_fails_leaves_the_rest_free() {
        let compiler = compiler();
        let mut mask = compiler.compile(json!({"type": "object"})).unwrap();
        mask.accept(compiler.tokenizer.encode_text("x").unwrap()[0]);
        assert_eq!(mask.allowed(), None);
    }
}
