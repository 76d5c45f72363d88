//! Cuts JSON into records without holding the file, so that one broken record spoils no other.

use std::io::{self, BufRead};

use serde::de::IgnoredAny;
use serde_json::Value;

use super::{MAX_RECORD_BYTES, Sink, TOO_LARGE, text};
use crate::prompts::log::is_claude_code_text;

/// How the records of a JSON file lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Shape {
    /// One to a line.
    Lines,
    /// In one array.
    Array,
    /// One after another, each over several lines, as `jq` prints them.
    Indented,
}

impl Shape {
    /// The shape of a text that begins with `head`, if it is JSON. Prose may open with a bracket too, so a text
    /// that is not `named` as JSON must show more.
    pub(super) fn of(head: &str, named: bool) -> Option<Self> {
        let head = head.trim_start();
        let mut lines = head.lines().map(str::trim_end).filter(|line| !line.is_empty());
        let first = lines.next()?;
        let second = lines.next();
        let next_character = head.chars().skip(1).find(|character| !character.is_whitespace());
        if head.starts_with('[') && (named || matches!(next_character, Some('{' | '[' | '"'))) {
            let is_whole = serde_json::from_str::<IgnoredAny>(first).is_ok();
            Some(if is_whole && second.is_some() { Self::Lines } else { Self::Array })
        } else if head.starts_with('{') && (named || next_character == Some('"')) {
            let goes_on = second.is_some_and(|line| line.starts_with([' ', '\t', '"']));
            Some(if goes_on && !first.ends_with('}') { Self::Indented } else { Self::Lines })
        } else {
            named.then_some(Self::Lines)
        }
    }
}

pub(super) fn read(text: impl BufRead, shape: Shape, sink: &mut dyn Sink) -> io::Result<()> {
    if shape == Shape::Lines {
        // Lines that were cut from an array still have their commas.
        return text::lines(text, &mut |number, line| {
            sink.record(number, line.and_then(|line| parse(line.trim_end_matches(','))))
        });
    }
    let mut splitter =
        Splitter { record_depth: usize::from(shape == Shape::Array), line: 1, ..Splitter::default() };
    for byte in text.bytes() {
        if splitter.push(byte?) {
            sink.record(splitter.first_line, splitter.take())?;
        }
    }
    if !splitter.record.is_empty() {
        sink.record(splitter.first_line, splitter.take())?;
    } else if splitter.depth > 0 {
        sink.record(
            splitter.line,
            Err("the file ends before its closing `]`; it may have been cut short".into()),
        )?;
    }
    Ok(())
}

fn parse(record: &str) -> Result<Value, String> {
    let mut parsed = serde_json::from_str(record);
    // Claude Code cuts a tool's output in the middle of an emoji, and losing that line would break its session.
    if parsed.is_err() && is_claude_code_text(record) {
        parsed = serde_json::from_slice(&truetoken_gateway::mend_surrogates(record));
    }
    if parsed.is_err() && (record.contains("NaN") || record.contains("Infinity")) {
        parsed = serde_json::from_str(&with_finite_numbers(record));
    }
    parsed.map_err(|error| {
        // The error counts lines from the record's start, which would contradict the line that we report.
        let text = error.to_string();
        format!("it is not valid JSON: {}", text.split(" at line ").next().unwrap_or(&text))
    })
}

/// With null for the `NaN` and `Infinity` that Python's `json` writes, as for an empty cell of pandas'.
fn with_finite_numbers(record: &str) -> String {
    let mut finite = String::new();
    let mut in_string = false;
    for piece in record.split_inclusive('"') {
        if in_string {
            finite += piece;
        } else {
            finite += &piece.replace("-Infinity", "null").replace("Infinity", "null").replace("NaN", "null");
        }
        let backslashes = piece.bytes().rev().skip(1).take_while(|&byte| byte == b'\\').count();
        in_string ^= backslashes % 2 == 0;
    }
    finite
}

/// Follows brackets and strings just far enough to see where each record ends.
#[derive(Default)]
struct Splitter {
    /// The depth at which records lie.
    record_depth: usize,
    depth: usize,
    in_string: bool,
    is_escaped: bool,
    line: u64,
    first_line: u64,
    record: Vec<u8>,
}

impl Splitter {
    /// Returns whether a record has ended.
    fn push(&mut self, byte: u8) -> bool {
        self.line += u64::from(byte == b'\n');
        if self.in_string {
            // No string spans lines, so one that lacks its closing quote does not swallow the file.
            self.in_string = byte != b'\n' && (self.is_escaped || byte != b'"');
            self.is_escaped = self.in_string && !self.is_escaped && byte == b'\\';
            self.keep(byte);
            return false;
        }
        match byte {
            b'[' if self.depth < self.record_depth => self.depth += 1,
            b',' | b']' if self.depth <= self.record_depth => {
                self.depth = self.depth.saturating_sub(usize::from(byte == b']'));
                return !self.record.is_empty();
            }
            b'}' | b']' if self.depth > self.record_depth => {
                self.keep(byte);
                self.depth -= 1;
                return self.depth == self.record_depth;
            }
            _ if byte.is_ascii_whitespace() && self.record.is_empty() => {}
            _ => {
                self.keep(byte);
                self.depth += usize::from(matches!(byte, b'{' | b'['));
                self.in_string = byte == b'"';
            }
        }
        false
    }

    fn keep(&mut self, byte: u8) {
        if self.record.is_empty() {
            self.first_line = self.line;
        }
        if self.record.len() <= MAX_RECORD_BYTES {
            self.record.push(byte);
        }
    }

    fn take(&mut self) -> Result<Value, String> {
        let is_too_large = self.record.len() > MAX_RECORD_BYTES;
        let value =
            if is_too_large { Err(TOO_LARGE.into()) } else { text::utf8(&self.record).and_then(parse) };
        self.record.clear();
        value
    }
}
