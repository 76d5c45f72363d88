//! What the test modules share.

use std::{fs, sync::LazyLock};

use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};
use tempfile::TempDir;
use truetoken_codec::{Codec, Conversation, Family, Message, Parser, Reading, Start, Tokenizer, Tool};
use truetoken_testkit::{toy_kimi, toy_plain};

pub(crate) static KIMI: LazyLock<Codec> = LazyLock::new(|| Codec::open(toy_kimi().path(), None).unwrap());
pub(crate) static PLAIN: LazyLock<Codec> = LazyLock::new(|| Codec::open(toy_plain().path(), None).unwrap());

pub(crate) fn kimi_k2() -> Family {
    "kimi-k2".parse().unwrap()
}

/// Kimi's markup from a shorthand: `«` and `»` stand for the section's markers, `‹` and `›` for a call's, `¦` for
/// the one before its arguments, and `∎` for the end of the turn.
pub(crate) fn markup(shorthand: &str) -> String {
    let markers = [
        ('«', "<|tool_calls_section_begin|>"),
        ('»', "<|tool_calls_section_end|>"),
        ('‹', "<|tool_call_begin|>"),
        ('›', "<|tool_call_end|>"),
        ('¦', "<|tool_call_argument_begin|>"),
        ('∎', "<|im_end|>"),
    ];
    markers.iter().fold(shorthand.into(), |text, (short, marker)| text.replace(*short, marker))
}

pub(crate) fn tools(names: &[&str]) -> Vec<Tool> {
    names
        .iter()
        .map(|name| Tool::new(json!({"type": "function", "function": {"name": name}})).unwrap())
        .collect()
}

pub(crate) fn message(json: Value) -> Message {
    Message::from_json(serde_json::from_value(json).unwrap()).unwrap()
}

pub(crate) fn conversation(messages: Value) -> Conversation {
    let messages = messages.as_array().unwrap().iter().cloned().map(message).collect();
    Conversation { messages, ..Conversation::default() }
}

/// The spellings of the markers among these ids.
pub(crate) fn markers_in(ids: &[u32], codec: &Codec) -> Vec<String> {
    let tokenizer = codec.tokenizer().unwrap();
    ids.iter().filter(|&&id| tokenizer.is_marker(id)).map(|&id| tokenizer.decode(&[id]).unwrap()).collect()
}

/// The toy `plain` model with another template.
pub(crate) fn with_template(template: &str) -> Codec {
    let folder = toy_plain();
    fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    Codec::open(folder.path(), None).unwrap()
}

pub(crate) fn folder(files: &[(&str, &str)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, text) in files {
        fs::write(folder.path().join(name), text).unwrap();
    }
    folder
}

pub(crate) fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}

/// One output of a Kimi model, and its circumstances.
pub(crate) struct Turn<'a> {
    pub(crate) output: &'a str,
    pub(crate) start: Start,
    pub(crate) tools: &'a [Tool],
    pub(crate) cut: bool,
}

impl Turn<'_> {
    /// With no tools given, they are unknown.
    fn parser(&self) -> Parser {
        if self.tools.is_empty() {
            Parser::for_unknown_tools(kimi_k2(), self.start)
        } else {
            Parser::new(kimi_k2(), self.start, self.tools)
        }
    }

    pub(crate) fn read<'a>(&self, chunks: impl IntoIterator<Item = &'a str>) -> Reading {
        let mut parser = self.parser();
        chunks.into_iter().for_each(|chunk| parser.push(chunk));
        parser.finish(self.cut)
    }

    pub(crate) fn read_ids(&self, ids: &[u32], tokenizer: &Tokenizer) -> Reading {
        let mut parser = self.parser();
        ids.iter().for_each(|&id| parser.push_ids(&[id], tokenizer).unwrap());
        let mut reading = parser.finish(self.cut);
        // Text has no positions to compare these with.
        reading.calls.iter_mut().for_each(|call| call.restart_at = 0);
        reading
    }

    /// The reading, once it has come out the same whole, split at every position, by characters and as ids.
    pub(crate) fn read_every_way(&self, tokenizer: &Tokenizer) -> Reading {
        let output = self.output;
        let whole = self.read([output]);
        for (at, _) in output.char_indices() {
            assert_eq!(self.read([&output[..at], &output[at..]]), whole, "split at {at}: {output}");
        }
        assert_eq!(self.read(output.split_inclusive(|_| true)), whole, "by characters: {output}");
        assert_eq!(self.read_ids(&tokenizer.encode(output).unwrap(), tokenizer), whole, "as ids: {output}");
        whole
    }
}
