//! The files in the reference data's `layouts`, each against the reading that its README gives.

use std::path::PathBuf;

use serde_json::json;

use super::Reading;
use crate::prompts::{Selection, Source};

fn sample(name: &str) -> PathBuf {
    truetoken_testkit::shared_data().join("layouts").join(name)
}

fn read(name: &str) -> Reading {
    Reading::of_file(&sample(name), &Selection::default()).unwrap_or_else(|error| panic!("{name}: {error}"))
}

/// Each file or folder with its conversations. `…` stands for any text within one message.
const READINGS: &[(&str, &[&str])] = &[
    (
        "ultrachat.jsonl",
        &["U: Why… | A: Resting… | U: How… | A: Half…", "U: Suggest… | A: You… | U: Give… | A: Try…"],
    ),
    (
        "ultrachat-200k.parquet",
        &["U: How… | A: Give… | U: Should… | A: Yes…", "U: Describe… | A: A white… | U: Now…"],
    ),
    ("lima.jsonl", &["U: What… | A: A stack…", "U: Help… | A: Bring… | U: Two… | A: Swap…"]),
    ("oasst.jsonl", &["U: Why… | A: Rivers… | U: Then…", "U: Write…"]),
    (
        "squad.parquet",
        &["U: The mill…wheel.\n\nWhat did it grind?", "U: The north…tonnes.\n\nHow many does it hold?"],
    ),
    (
        "mmlu.parquet",
        &[
            "U: Which…gas?\n\nA. nitrogen\nB. argon\nC. chlorine\nD. hydrogen",
            "U: Which…gas?\n\nA. oxygen\nB. fluorine\nC. methane\nD. neon",
        ],
    ),
    ("vqa.parquet", &["U: What is the capital of Peru?"]),
    (
        "hermes.json",
        &[
            r#"U: When… | A: ferry_times{"port":"Oban"} | T: {"next":"14:35 from pier two"} | A: It leaves…"#,
            r#"U: Is there… | A: parking_spaces{"street":"Quay Road"} | T: {"free":"eleven bays"} | A: Yes…"#,
        ],
    ),
    ("xlam.json", &["U: Give…days.", "U: What…11?"]),
    ("anthropic-tools.jsonl", &["U: How…gallons?", "U: Do…knots?"]),
    (
        "system-blocks.jsonl",
        &["S: You…library.\n\nKeep to two sentences. | U: When…", "S: You…company. | U: May…"],
    ),
    (
        "claude-code.jsonl",
        &[
            r#"U: Which… | A: (A look…) Bash{"command": "head -1 LICENSE"} | T: MIT License | A: It uses… | U: May… | A: Yes…"#,
        ],
    ),
    (
        "codex.jsonl",
        &[
            "U: <environment_context>…\n\nHow many lines has main.rs? | A: (A command…]} | T: 212 main.rs | A: It has… \
           | U: Is that too long for one file? | A: No…",
        ],
    ),
    ("wrapped-list.json", &["U: Name a river…", "U: Name a lake…", "U: Name a desert…"]),
    ("windows-1252.csv", &["U: Quelle heure est-il ?"]),
    ("prompts.jsonl.zst", &["U: Summarise…", "U: What…"]),
    (
        "sheet.xlsx",
        &["U: List…", "U: Translate «bonne journée»…", "U: Write two lines about rain.\nMake them rhyme."],
    ),
    ("lz4.parquet", &["U: How…", "U: Why…"]),
    ("saved-dataset", &["U: How…", "U: Why…"]),
    ("mixed-folder", &["U: Explain…", "U: Who may…", "U: Name three…"]),
];

fn fits(transcript: &str, pattern: &str) -> bool {
    let fits_message = |(message, pattern): (&str, &str)| match pattern.split_once('…') {
        Some((start, end)) => message.starts_with(start) && message.ends_with(end),
        None => message == pattern,
    };
    transcript.split(" | ").count() == pattern.split(" | ").count()
        && transcript.split(" | ").zip(pattern.split(" | ")).all(fits_message)
}

#[test]
#[ignore = "needs TRUETOKEN_DATA"]
fn each_sample_gives_its_conversations() {
    for &(name, expected) in READINGS {
        let mut found = Vec::new();
        let mut bad_rows = Vec::new();
        for file in Source::find(&[sample(name)]).unwrap().into_iter().flat_map(|source| source.files) {
            let reading = Reading::of_file(&file, &Selection::default()).unwrap();
            found.extend(reading.transcripts());
            bad_rows.extend(reading.bad_rows);
        }
        let all_fit = found.iter().zip(expected).all(|(transcript, pattern)| fits(transcript, pattern));
        assert!(found.len() == expected.len() && all_fit, "{name}: {found:#?}");

        let reasons: &[&str] = match name {
            "vqa.parquet" => &[":1: `image` holds an image"],
            "windows-1252.csv" => &[":2: it is not UTF-8; save the file as UTF-8", ":3: it is not UTF-8"],
            _ => &[],
        };
        let all_fit = bad_rows.iter().zip(reasons).all(|(row, reason)| row.contains(reason));
        assert!(bad_rows.len() == reasons.len() && all_fit, "{name}: {bad_rows:#?}");
    }
    // All but the README and the file that is refused.
    assert_eq!(READINGS.len(), sample("").read_dir().unwrap().count() - 2);
    let refusal = Reading::of_file(&sample("mmlu-original.csv"), &Selection::default()).unwrap_err();
    assert!(refusal.contains("there is no header"), "{refusal}");
}

#[test]
#[ignore = "needs TRUETOKEN_DATA"]
fn each_samples_tools_have_their_parameters() {
    for (name, index, pointer, expected) in [
        ("xlam.json", 0, "/properties/harbour/type", json!("string")),
        ("xlam.json", 0, "/properties/days/type", json!("integer")),
        ("xlam.json", 0, "/required", json!(["harbour"])),
        ("xlam.json", 1, "/properties/numbers/type", json!("array")),
        ("anthropic-tools.jsonl", 0, "/properties/amount/type", json!("number")),
        ("anthropic-tools.jsonl", 1, "/required", json!(["title"])),
        ("hermes.json", 1, "/properties/street/type", json!("string")),
        ("claude-code.jsonl", 0, "/properties/command/type", json!("string")),
        ("codex.jsonl", 0, "/properties/command/type", json!("array")),
    ] {
        assert_eq!(read(name).parameters(index).pointer(pointer), Some(&expected), "{name}{pointer}");
    }
}
