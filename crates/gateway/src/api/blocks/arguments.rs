//! Turns the arguments that a client has parsed back into text.

use std::io;

use serde::Serialize;
use serde_json::{Serializer, Value, ser::Formatter};

/// The text is spaced as models write it, so that the next prompt continues the tokens in the server's cache.
pub(crate) fn arguments_text(arguments: &Value) -> String {
    let mut text = Vec::new();
    _ = arguments.serialize(&mut Serializer::with_formatter(&mut text, SpacedFormatter));
    String::from_utf8(text).unwrap_or_default()
}

struct SpacedFormatter;

impl Formatter for SpacedFormatter {
    fn begin_array_value<W: io::Write + ?Sized>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        writer.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: io::Write + ?Sized>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(writer, first)
    }

    fn begin_object_value<W: io::Write + ?Sized>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(b": ")
    }
}
