//! What each layout reads as, message by message.

mod fields;
mod logs;
mod samples;
mod tools;

use std::{fs, path::Path};

use serde_json::Value;
use tempfile::TempDir;
use truetoken_codec::Role;

use super::{
    Selection,
    dialogue::{Entry, Recording},
    file::{self, Found},
    layout::Layouts,
};

/// All that a file gave.
#[derive(Debug, Default)]
struct Reading {
    recordings: Vec<Recording>,
    /// Each as `FILE:LINE: reason`.
    bad_rows: Vec<String>,
    repeated: usize,
}

impl Reading {
    fn of_file(path: &Path, selection: &Selection) -> Result<Self, String> {
        let mut reading = Self::default();
        let outcome = file::read(path, &Layouts::new(selection), &mut |found| {
            match found {
                Found::Row(_, Ok(recording)) => reading.recordings.push(recording),
                Found::Row(place, Err(reason)) => reading.bad_rows.push(format!("{place}: {reason}")),
                Found::Repeated => reading.repeated += 1,
                Found::Note(_) => {}
            }
            Ok(())
        });
        outcome.map(|()| reading).map_err(|error| error.to_string())
    }

    fn of_text(name: &str, text: &str, selection: &Selection) -> Result<Self, String> {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join(name);
        fs::write(&path, text).unwrap();
        Self::of_file(&path, selection)
    }

    fn of_records(records: &[Value], selection: &Selection) -> Result<Self, String> {
        let lines: Vec<_> = records.iter().map(Value::to_string).collect();
        Self::of_text("a.jsonl", &lines.join("\n"), selection)
    }

    /// Each conversation as `S: system | U: user | A: (reasoning) words name{arguments} | T: result`.
    fn transcripts(&self) -> Vec<String> {
        self.recordings.iter().map(transcript).collect()
    }

    /// The parameters of the first tool of the conversation with this index.
    fn parameters(&self, index: usize) -> &Value {
        &self.recordings[index].tools[0]["function"]["parameters"]
    }
}

/// The reading of JSON Lines without flags.
fn read(records: &[Value]) -> Reading {
    Reading::of_records(records, &Selection::default()).unwrap_or_else(|error| panic!("{error}: {records:?}"))
}

/// The transcripts of JSON Lines that have no bad row.
fn transcripts(records: &[Value]) -> Vec<String> {
    let reading = read(records);
    assert_eq!(reading.bad_rows, [""; 0], "{records:?}");
    reading.transcripts()
}

fn transcript(recording: &Recording) -> String {
    let mut messages: Vec<_> = recording.entries.iter().map(message).collect();
    // The answer that a prompt only expects.
    messages.pop_if(|last| last == "A:");
    messages.join(" | ")
}

fn message(entry: &Entry) -> String {
    let speaker = match entry.role {
        Role::System => "S:",
        Role::User => "U:",
        Role::Assistant => "A:",
        Role::Tool => "T:",
    };
    let mut pieces = vec![speaker.to_owned()];
    pieces.extend(entry.reasoning.iter().map(|reasoning| format!("({reasoning})")));
    pieces.extend((!entry.text.is_empty()).then(|| entry.text.clone()));
    pieces.extend(entry.calls.iter().map(|call| format!("{}{}", call.name, call.arguments)));
    pieces.join(" ")
}
