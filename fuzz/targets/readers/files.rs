//! A file's prompts do not depend on its container, compression, encoding or line ends, and no record goes uncounted.

use std::fs;
use std::io::Write;
use std::sync::LazyLock;

use flate2::{Compression, write::GzEncoder};
use libfuzzer_sys::arbitrary::{Result, Unstructured};
use serde_json::{Value, json};
use tempfile::TempDir;
use truetoken_dataset::prompts::{Mix, Selection, Source};
use truetoken_fuzz::{text, value};

const FIELDS: [&str; 32] = [
    "messages",
    "conversations",
    "chat",
    "body",
    "prompt",
    "instruction",
    "input",
    "instances",
    "history",
    "system",
    "tools",
    "function",
    "name",
    "parameters",
    "type",
    "dict",
    "role",
    "from",
    "content",
    "value",
    "text",
    "user",
    "assistant",
    "tool",
    "function_call",
    "tool_calls",
    "arguments",
    "Hi",
    "",
    "[{\"name\": \"f\"}]",
    "\"]},\\",
    "USER: a\nASSISTANT: <functioncall> {\"name\": \"f\", \"arguments\": '{}'}\nFUNCTION RESPONSE: b",
];
const PIECES: [&str; 12] = [
    "prompt",
    "question,",
    "{\"prompt\": \"",
    "\"}",
    "\n",
    "\n  ",
    "[",
    "],",
    "\"\"",
    "é",
    "{\"data\": [",
    "\\\"",
];

static FOLDER: LazyLock<TempDir> = LazyLock::new(|| TempDir::new().unwrap());

/// The prompts in a file, and how many of its records were read and bad. `None` if it is refused.
fn read(name: &str, bytes: &[u8]) -> Option<(Vec<String>, usize, usize)> {
    let path = FOLDER.path().join(name);
    fs::write(&path, bytes).unwrap();
    let mix = Mix::read(&Source::find(&[path]).unwrap(), &Selection::default()).ok()?;
    let count = &mix.counts()[0];
    assert_eq!(
        (count.read, count.selected),
        (count.bad + count.duplicates + count.selected, mix.prompts().len())
    );
    let prompts = mix.prompts().map(|prompt| format!("{:?}", prompt.unwrap().opening())).collect();
    Some((prompts, count.read, count.bad))
}

pub fn any_text(input: &mut Unstructured) -> Result<()> {
    let (name, saving) = (*input.choose(&["a.jsonl", "a.csv", "a.txt"])?, input.int_in_range(0..=15)?);
    let text = text(input, &PIECES, 255)?.replace(['\r', '\0'], "");
    // Some first bytes are those of another kind of file, or are a byte order mark already.
    if text.starts_with(|first: char| "PABv%\u{feff}".contains(first)) {
        return Ok(());
    }
    let saved = match saving {
        0..4 => text.replace('\n', "\r\n").into_bytes(),
        4..7 => text.replace('\n', "\r").into_bytes(),
        7..11 => format!("\u{feff}{text}").into_bytes(),
        11..15 => format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        _ => {
            let mut packer = GzEncoder::new(Vec::new(), Compression::none());
            packer.write_all(text.as_bytes()).unwrap();
            packer.finish().unwrap()
        }
    };
    assert_eq!(read(name, text.as_bytes()), read(name, &saved), "{name} {saving} {text:?}");
    Ok(())
}

pub fn any_records(input: &mut Unstructured) -> Result<()> {
    let is_table = input.ratio(1, 4)?;
    let mut records = vec![json!({"prompt": "First."})];
    for _ in 0..input.int_in_range(1..=3)? {
        let mut record = json!({});
        match is_table {
            true => {
                record["prompt"] =
                    format!("x{}", text(input, &PIECES, 12)?.replace(['\r', '\0', '\x1e'], "")).into()
            }
            false => record[*input.choose(&FIELDS[..6])?] = value(input, &FIELDS, 4)?,
        }
        while !is_table && input.ratio(1, 2)? && !input.is_empty() {
            record[*input.choose(&FIELDS)?] = value(input, &FIELDS, 3)?;
        }
        records.push(record);
    }
    let each = |write: fn(&Value) -> String| String::from_iter(records.iter().map(write));
    let row = |record: &Value| format!("1,\"{}\"\n", record["prompt"].as_str().unwrap().replace('"', "\"\""));
    let (name, other) = match input.int_in_range(0..=2)? {
        _ if is_table => ("a.csv", format!("id,prompt\n{}", each(row))),
        0 => ("a.json", json!(records).to_string()),
        1 => ("a.json", format!("{:#}", json!(records))),
        _ => ("a.json", each(|record| format!("{record:#}\n"))),
    };
    let lines = read("a.jsonl", each(|record| format!("{record}\n")).as_bytes());
    // A field that may belong to the prompt refuses its file.
    assert!(lines.as_ref().is_none_or(|(_, read, _)| *read == records.len()), "{records:?}");
    assert_eq!(read(name, other.as_bytes()), lines, "{other}");
    Ok(())
}
