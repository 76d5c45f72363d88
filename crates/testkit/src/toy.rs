//! Model folders with a tiny vocabulary and a template, but no weights.

use std::fs;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Map, Value, json};
use tempfile::TempDir;

/// Ids 0 to 255 are the bytes, and these pairs follow in order.
const MERGES: [(&str, &str); 16] = [
    ("t", "h"),
    ("th", "e"),
    (" ", "the"),
    ("i", "n"),
    ("th", "in"),
    ("thin", "k"),
    ("e", "r"),
    ("l", "l"),
    ("h", "e"),
    ("he", "ll"),
    ("hell", "o"),
    (" ", " "),
    ("<", "|"),
    ("|", ">"),
    ("{", "\""),
    ("\"", "}"),
];

/// The first of the 256 marker slots. The others stay reserved.
const KIMI_MARKERS: [&str; 14] = [
    "[BOS]",
    "[EOS]",
    "<|im_end|>",
    "<|im_user|>",
    "<|im_assistant|>",
    "<|im_system|>",
    "<|im_middle|>",
    "<|tool_calls_section_begin|>",
    "<|tool_calls_section_end|>",
    "<|tool_call_begin|>",
    "<|tool_call_argument_begin|>",
    "<|tool_call_end|>",
    "<think>",
    "</think>",
];

const KIMI_TEMPLATE: &str = r#"
{%- set answered = namespace(at=-1) -%}
{%- for m in messages -%}
  {%- if m.role == 'assistant' and not m.tool_calls %}{% set answered.at = loop.index0 %}{% endif -%}
{%- endfor -%}
{%- if tools -%}
  <|im_system|>tool_declare<|im_middle|>{{ tools_ts_str or tools | tojson(separators=(',', ':')) }}<|im_end|>
{%- endif -%}
{%- for m in messages -%}
  <|im_{{ m.role if m.role in ['user', 'assistant'] else 'system' }}|>{{ m.name or m.role }}<|im_middle|>
  {%- if m.role == 'assistant' -%}
    <think>{{ m.reasoning_content if loop.index0 > answered.at and thinking is not false }}</think>
  {%- elif m.role == 'tool' -%}
    ## Return of {{ m.tool_call_id ~ '\n' }}
  {%- endif -%}
  {%- if m.content is string %}{{ m.content }}{% else %}{% for part in m.content or [] %}{{ part.text }}{% endfor %}{% endif -%}
  {%- for call in m.tool_calls -%}
    {{ '<|tool_calls_section_begin|>' if loop.first -}}
    <|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>{{ call.function.arguments }}<|tool_call_end|>
    {{- '<|tool_calls_section_end|>' if loop.last }}
  {%- endfor -%}
  <|im_end|>
{%- endfor -%}
{%- if add_generation_prompt -%}
  <|im_assistant|>assistant<|im_middle|><think>{{ '</think>' if thinking is false }}
{%- endif -%}
"#;

const PLAIN_MARKERS: [&str; 3] = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"];

const PLAIN_TEMPLATE: &str = r#"
{%- for m in messages -%}
  <|im_start|>{{ m.role ~ '\n' }}
  {%- if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endif -%}
  <|im_end|>{{ '\n' }}
{%- endfor -%}
{{ '<|im_start|>assistant\n' if add_generation_prompt }}"#;

/// A `kimi-k2` model with `tiktoken.model` and K2.5's prompt layout. Ids 0 to 255 are the bytes.
pub fn toy_kimi() -> TempDir {
    let ranks =
        tokens().enumerate().map(|(rank, token)| format!("{} {rank}\n", BASE64_STANDARD.encode(token)));
    let markers = KIMI_MARKERS.iter().zip(tokens().count()..);
    let markers: Map<_, _> = markers.map(|(text, id)| (id.to_string(), json!({"content": text}))).collect();
    let config = json!({"added_tokens_decoder": markers, "bos_token": "[BOS]", "eos_token": "[EOS]"});
    folder(&[
        ("tiktoken.model", ranks.collect()),
        ("tokenizer_config.json", config.to_string()),
        ("chat_template.jinja", KIMI_TEMPLATE.into()),
    ])
}

/// A `plain` model with `tokenizer.json` and a ChatML template. Ids 0 to 255 are the bytes.
pub fn toy_plain() -> TempDir {
    byte_level(&PLAIN_MARKERS, PLAIN_TEMPLATE, "<|im_end|>")
}

/// A model with `tokenizer.json`. As in real ones, the added tokens that look like `<tag>` are not special.
pub(crate) fn byte_level(markers: &[&str], template: &str, end_token: &str) -> TempDir {
    let vocabulary: Map<_, _> =
        tokens().enumerate().map(|(id, token)| (printable(&token), id.into())).collect();
    let merges = MERGES.map(|(left, right)| [printable(left.as_bytes()), printable(right.as_bytes())]);
    let markers = markers.iter().zip(vocabulary.len()..).map(|(text, id)| {
        json!({
            "id": id, "content": text, "special": !text.starts_with('<') || text.contains(['|', '｜']),
            "normalized": false, "single_word": false, "lstrip": false, "rstrip": false,
        })
    });
    let byte_level =
        json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
    let tokenizer = json!({
        "added_tokens": markers.collect::<Value>(),
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
    });
    let config = json!({"chat_template": template, "eos_token": end_token});
    folder(&[("tokenizer.json", tokenizer.to_string()), ("tokenizer_config.json", config.to_string())])
}

fn tokens() -> impl Iterator<Item = Vec<u8>> {
    let merged = MERGES.iter().map(|(left, right)| [left.as_bytes(), right.as_bytes()].concat());
    (0..=u8::MAX).map(|byte| vec![byte]).chain(merged)
}

/// A token as a byte-level `tokenizer.json` spells it, with unprintable bytes moved up to U+0100.
fn printable(token: &[u8]) -> String {
    let code = |byte: u32| match byte {
        0..=0x20 => 0x100 + byte,
        0x7f..=0xa0 => 0xa2 + byte,
        0xad => 0x143,
        _ => byte,
    };
    token.iter().filter_map(|&byte| char::from_u32(code(byte.into()))).collect()
}

fn folder(files: &[(&str, String)]) -> TempDir {
    let folder = TempDir::new().expect("a temporary folder");
    for (name, text) in files {
        fs::write(folder.path().join(name), text).expect("a writable temporary folder");
    }
    folder
}
