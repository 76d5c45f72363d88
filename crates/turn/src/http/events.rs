//! Cuts a stream of server-sent events into their data.
//!
//! A decoder that follows the standard, such as `sse-core`, skips any line that it does not know, however long. That
//! would lose a token with a damaged event, miss llama.cpp's `error:` field, and wait for ever on a line without end.

use bytes::{Buf, Bytes};
use memchr::memchr2;

pub(super) enum Event {
    Data(String),
    /// The server's account of a failure.
    Error(String),
    /// What is left of an event after something else was written into it.
    Damaged,
    TooLarge,
}

#[derive(Default)]
enum Kind {
    #[default]
    Data,
    Error,
    Ping,
}

#[derive(Default)]
pub(super) struct Decoder {
    limit: usize,
    /// The start of a line whose end has not come.
    line: Vec<u8>,
    after_return: bool,
    data: Vec<u8>,
    kind: Kind,
}

impl Decoder {
    pub(super) fn with_limit(limit: usize) -> Self {
        Self { limit, ..Self::default() }
    }

    /// Takes bytes from `unread` up to the end of the next event that says something, or else all of them.
    pub(super) fn next(&mut self, unread: &mut Bytes) -> Option<Event> {
        while !unread.is_empty() {
            if std::mem::take(&mut self.after_return) && unread[0] == b'\n' {
                unread.advance(1);
            }
            let end = memchr2(b'\n', b'\r', unread);
            if self.data.len() + self.line.len() + end.unwrap_or(unread.len()) > self.limit {
                return Some(Event::TooLarge);
            }
            let Some(end) = end else {
                self.line.extend_from_slice(&std::mem::take(unread));
                break;
            };
            let event = if self.line.is_empty() {
                self.read_line(&unread[..end])
            } else {
                let mut line = std::mem::take(&mut self.line);
                line.extend_from_slice(&unread[..end]);
                self.read_line(&line)
            };
            self.after_return = unread[end] == b'\r';
            unread.advance(end + 1);
            if event.is_some() {
                return event;
            }
        }
        None
    }

    fn read_line(&mut self, line: &[u8]) -> Option<Event> {
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
        if let Some(data) = line.strip_prefix(b"data:") {
            if !self.data.is_empty() {
                self.data.push(b'\n');
            }
            self.data.extend_from_slice(data.strip_prefix(b" ").unwrap_or(data));
        } else if line.is_empty() {
            return self.end_event();
        } else if let Some(name) = line.strip_prefix(b"event:") {
            self.kind = match name.trim_ascii() {
                b"error" => Kind::Error,
                b"ping" => Kind::Ping,
                _ => Kind::Data,
            };
        } else if let Some(report) = line.strip_prefix(b"error:") {
            // Older builds of llama.cpp have a field of their own for it.
            return Some(Event::Error(String::from_utf8_lossy(report).into()));
        } else if !line.starts_with(b":") && (line.starts_with(b"data") || line.contains(&b'{')) {
            return Some(Event::Damaged);
        }
        None
    }

    fn end_event(&mut self) -> Option<Event> {
        let data = String::from_utf8(std::mem::take(&mut self.data));
        let data = data.unwrap_or_else(|invalid| String::from_utf8_lossy(invalid.as_bytes()).into());
        match std::mem::take(&mut self.kind) {
            Kind::Error => Some(Event::Error(data)),
            Kind::Data if !data.trim().is_empty() => Some(Event::Data(data)),
            Kind::Data | Kind::Ping => None,
        }
    }
}
