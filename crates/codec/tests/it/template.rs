//! Finding a model's template and settings, and rendering as Python does.

use serde_json::{Map, Value, json};
use truetoken_codec::{Codec, Error, Family, Start};

use crate::support::{KIMI, PLAIN, folder, kimi_k2, markers_in, with_template};

fn declare(parameters: Value) -> String {
    let function = json!({"name": "f", "description": "Does it.", "parameters": parameters});
    let prompt =
        KIMI.render_json(&[], &[json!({"type": "function", "function": function})], &Map::new()).unwrap();
    prompt.split("<|im_middle|>").nth(1).unwrap().split("<|im_end|>").next().unwrap().into()
}

#[test]
fn tools_are_declared_in_typescript() {
    let parameters = json!({
        "$defs": {"Unit": {"enum": ["m", null]}},
        "properties": {
            "unit": {"$ref": "#/$defs/Unit"},
            "exact": {"type": "boolean", "default": true},
            "sizes": {"type": "array", "description": "Each size", "items": {"type": "number", "minimum": 1e-7}},
        },
        "required": ["unit"],
        "additionalProperties": false,
    });
    let expected = r#"# Tools

## functions
namespace functions {
interface Unit "m" | None
// Does it.
type f = (_: {
  unit: Unit,
  // Default: True
  exact?: boolean,
  // Each size
  sizes?: Array<
    // minimum: 1e-07
    number
  >,
  [k: string]: never
}) => any;
}
"#;
    assert_eq!(declare(parameters), expected);
}

#[test]
fn a_schema_that_typescript_cannot_hold_is_declared_as_sorted_json() {
    let expected = r#"[{"function":{"description":"Does it.","name":"f","parameters":{"properties":{"a":{"const":"é"}}}},"type":"function"}]"#;
    assert_eq!(declare(json!({"properties": {"a": {"const": "é"}}})), expected);
}

#[test]
fn values_are_spelled_as_in_python() {
    let options = serde_json::from_str(r#"{"v": {"z": [1.0, 1e21, true, null], "a": "<é>"}}"#).unwrap();
    for (template, expected) in [
        ("{{ v }}", "{'z': [1.0, 1e+21, True, None], 'a': '<é>'}"),
        ("{{ v | tojson }}", r#"{"z": [1.0, 1e+21, true, null], "a": "<é>"}"#),
        ("{{ v.a | tojson(ensure_ascii=true) }}", r#""<\u00e9>""#),
        ("{{ {'b': [], 'a': 1} | tojson(indent=2, sort_keys=true) }}", "{\n  \"a\": 1,\n  \"b\": []\n}"),
        ("{{ tools is iterable }} {{ v.a.strip('<>').upper() }}", "False É"),
        ("{% generation %}\r\n  {% if v %}\r\n{{ eos_token }}{% endif %}{% endgeneration %}", "<|im_end|>"),
    ] {
        assert_eq!(with_template(template).render_json(&[], &[], &options).unwrap(), expected);
    }
}

#[test]
fn a_templates_own_refusal_is_the_callers_fault_and_its_bugs_are_not() {
    let render = |template| with_template(template).render_json(&[], &[], &Map::new()).unwrap_err();
    let refusal =
        render("{% macro m() %}{{ raise_exception('Roles must alternate') }}{% endmacro %}{{ m() }}");
    assert!(refusal.is_callers_fault() && refusal.to_string().ends_with("Roles must alternate"), "{refusal}");
    assert!(!render("{{ no_such_function() }}").is_callers_fault());
}

#[test]
fn files_decide_the_family_the_start_and_the_end() {
    assert_eq!((KIMI.family(), PLAIN.family()), (kimi_k2(), Family::PLAIN));
    assert_eq!(
        [None, Some(false)].map(|thinking| KIMI.start(thinking).unwrap()),
        [Start::Reasoning, Start::Content]
    );
    assert_eq!(markers_in(KIMI.end_ids(), &KIMI), ["<|im_end|>", "[EOS]"]);
    let unlisted = with_template("{% for m in messages %}{{ m.content }} <|endoftext|>{% endfor %}");
    assert_eq!(markers_in(unlisted.end_ids(), &unlisted), ["<|endoftext|>", "<|im_end|>"]);
}

#[test]
fn a_folder_needs_only_a_template() {
    let templates =
        json!([{"name": "default", "template": "chat"}, {"name": "tool_use", "template": "tools"}]);
    let folder = folder(&[
        ("tokenizer_config.json", &format!("\u{feff}{}", json!({"chat_template": templates}))),
        ("generation_config.json", r#"{"temperature": 0.6, "top_k": null, "do_sample": true}"#),
    ]);
    let codec = Codec::open(folder.path(), None).unwrap();
    assert_eq!(codec.render_json(&[], &[], &Map::new()).unwrap(), "chat");
    assert_eq!(codec.render_json(&[], &[json!({})], &Map::new()).unwrap(), "tools");
    assert_eq!(json!(codec.sampling_defaults()), json!({"temperature": 0.6}));
    assert!(matches!(codec.tokenizer(), Err(Error::NoVocabulary(_))));
}

#[test]
fn a_damaged_folder_says_what_to_do() {
    let template = ("chat_template.jinja", "a");
    for (files, expected) in [
        (&[][..], "no chat template"),
        (&[("chat_template.jinja", "{% if %}")], "template is broken"),
        (&[template, ("tokenizer_config.json", "{")], "tokenizer_config.json: it is not valid JSON"),
        (&[template, ("tiktoken.model", "version https://git-lfs.github.com/spec/v1")], "git lfs pull"),
        (&[template, ("tiktoken.model", "YQ== 0\nYg")], "line 2"),
        (
            &[template, ("tokenizer.json", r#"{"model": {"type": "Unigram", "vocab": []}}"#)],
            "not a BPE tokenizer",
        ),
    ] {
        let error = Codec::open(folder(files).path(), None).unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
}
