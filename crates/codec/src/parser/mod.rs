//! The one parser: model output in, as text or ids in any chunking; a growing [`Reading`] out.
//!
//! The [`scanner`] splits the output into text and markers. The [`machine`] finds the calls' markup among them, and
//! gathers evidence on each, from which [`verdict`] decides whether it is a call or text.

mod body;
mod elements;
mod envelope;
mod json;
mod literal;
mod lookahead;
mod machine;
mod markdown;
mod names;
mod prose;
mod reading;
mod recording;
mod scanner;
mod steering;
mod tree;
mod value;
mod verdict;

pub use reading::{CallReading, Reading};
pub use steering::Guide;
pub use value::as_json;

use self::{
    machine::Machine,
    names::Tools,
    recording::Field,
    scanner::{Piece, Scanner},
};
use crate::{Error, Family, Tokenizer, Tool, ToolCall, family::Marker};

/// The shortest start of a marker that is dropped when the token limit cuts it in prose. Less is likelier text.
const SHORTEST_CUT_MARKER: usize = 3;

/// Where a model's output begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Start {
    /// The prompt opened the reasoning.
    Reasoning,
    /// The prompt opened none, though the model still may.
    Content,
    /// A server is expected to have taken the reasoning out. If it has not, the closing marker is dropped.
    LikelyContent,
    /// Nobody knows, so text is held until a marker or the end of the turn settles it.
    Unknown,
}

impl Start {
    /// Where the output that follows `prompt` begins.
    pub fn after(prompt: &str, family: Family) -> Self {
        let opened = family.spelling(Marker::ThinkOpen).is_some_and(|open| prompt.trim_end().ends_with(open));
        if opened { Self::Reasoning } else { Self::Content }
    }
}

/// Reads one assistant turn. The result never depends on how the output was cut into chunks.
///
/// ```
/// use truetoken_codec::{Parser, Start};
///
/// let mut parser = Parser::new("kimi-k2".parse()?, Start::Reasoning, &[]);
/// parser.push("Six sevens.</thi");
/// assert_eq!(parser.reading().reasoning, "Six sevens.");
/// parser.push("nk>42");
/// assert_eq!(parser.finish(false).content, "42");
/// # Ok::<(), truetoken_codec::UnknownFamily>(())
/// ```
pub struct Parser {
    family: Family,
    scanner: Scanner,
    machine: Machine,
    /// The field that the last text came in.
    field: Field,
    /// The start of a character that the next token finishes.
    unfinished: Vec<u8>,
}

impl Parser {
    /// A parser for one turn, in which the model was offered `tools`. If there are none, a call's markup is text.
    pub fn new(family: Family, start: Start, tools: &[Tool]) -> Self {
        Self::with_tools(family, start, Tools::Declared(tools.to_vec()))
    }

    /// A parser for a turn whose tools are not known, which takes any name in a well-formed header for one of them.
    pub fn for_unknown_tools(family: Family, start: Start) -> Self {
        Self::with_tools(family, start, Tools::Unknown)
    }

    fn with_tools(family: Family, start: Start, tools: Tools) -> Self {
        // Reasoning that nothing can close would swallow the answer.
        let start = if family.spelling(Marker::ThinkClose).is_some() { start } else { Start::Content };
        Self {
            family,
            scanner: Scanner::new(family.0.markers()),
            machine: Machine::new(family, start, tools),
            field: Field::Content,
            unfinished: Vec::new(),
        }
    }

    /// Reads raw output, or text from a server's `content` field.
    pub fn push(&mut self, text: &str) {
        self.push_field(text, Field::Content);
    }

    /// Reads text from a server's reasoning field, where markers leak too.
    pub fn push_reasoning(&mut self, text: &str) {
        self.push_field(text, Field::Reasoning);
    }

    /// Reads sampled ids. A marker that has an id counts only as that id: spelled out, it is a quotation.
    /// Control tokens that the family does not know are skipped, as servers skip them, except within a call.
    pub fn push_ids(&mut self, ids: &[u32], tokenizer: &Tokenizer) -> Result<(), Error> {
        self.scanner.learn_tokens(tokenizer);
        for &id in ids {
            let bytes = tokenizer.bytes(id).ok_or(Error::UnknownId(id))?;
            self.machine.count_id(self.scanner.held().is_empty());
            if !tokenizer.is_special(id) || self.is_part_of_marker(bytes) || self.machine.is_in_arguments() {
                self.push_bytes(bytes, !tokenizer.is_marker(id));
            }
        }
        Ok(())
    }

    /// The turn so far, less what may yet prove to be markup.
    #[inline]
    pub fn reading(&self) -> &Reading {
        &self.machine.prose.reading
    }

    /// The call whose arguments are being written. Markup that may yet prove to be text is not shown, and neither
    /// is a call that may prove to be part of an earlier one's last value.
    ///
    /// Its arguments are JSON text in every family, and are not yet checked. They only grow, and apart from
    /// whitespace around them they are the start of those that the call ends with.
    pub fn open_call(&self) -> Option<&ToolCall> {
        self.machine.open_call()
    }

    /// Ends the turn. `cut` says that the token limit ended it.
    pub fn finish(self, cut: bool) -> Reading {
        self.finish_with_calls(cut, [])
    }

    /// Ends a turn in which a server parsed `calls`. They stand unless they are shown to be wrong, and take
    /// the place of the same calls in the text.
    pub fn finish_with_calls(mut self, cut: bool, calls: impl IntoIterator<Item = ToolCall>) -> Reading {
        let held = self.scanner.take_held();
        if !(cut && (held.len() >= SHORTEST_CUT_MARKER || self.machine.is_in_markup())) {
            self.machine.read(Piece::Text(held));
        }
        if !cut {
            self.machine.read(Piece::Text(&String::from_utf8_lossy(&self.unfinished)));
        }
        let calls = Vec::from_iter(calls);
        self.machine.end_output(cut, !calls.is_empty());
        let leaked = std::mem::take(&mut self.machine.prose.reading.calls);
        for call in calls {
            self.machine.adopt(call);
        }
        let mut reading = self.machine.into_reading();
        reading.merge_leaked(leaked);
        reading
    }

    fn push_field(&mut self, text: &str, field: Field) {
        if text.is_empty() {
            return;
        }
        if field != self.field {
            self.field = field;
            // Only within a call can a marker straddle two fields.
            if !self.machine.is_in_arguments() {
                self.machine.read(Piece::Text(self.scanner.take_held()));
            }
            self.machine.read_field(field);
        }
        self.scan(text, false);
    }

    fn is_part_of_marker(&self, token: &[u8]) -> bool {
        let token = String::from_utf8_lossy(token);
        self.family.0.markers().iter().any(|(spelling, _)| spelling.contains(&*token))
    }

    fn push_bytes(&mut self, bytes: &[u8], is_ordinary: bool) {
        if self.unfinished.is_empty()
            && let Ok(text) = str::from_utf8(bytes)
        {
            return self.scan(text, is_ordinary);
        }
        let mut pending = std::mem::take(&mut self.unfinished);
        pending.extend_from_slice(bytes);
        let tail = pending.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_finish = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        self.unfinished = pending.split_off(pending.len() - if may_finish { tail.len() } else { 0 });
        self.scan(&String::from_utf8_lossy(&pending), is_ordinary);
    }

    #[inline]
    fn scan(&mut self, text: &str, is_ordinary: bool) {
        if !(self.scanner.is_plain(text) && self.machine.append(text)) {
            self.scanner.scan(text, is_ordinary, &mut |piece| self.machine.read(piece));
        }
    }
}
