//! The tables in which a family spells its turns. The parser, recovery and rebuilding all work from these.

use serde_json::Value;

use super::Arguments;
use crate::template::{json_text, python_text};

/// What a marker means to the parser.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Marker {
    ThinkOpen,
    ThinkClose,
    AnswerOpen,
    /// Begins a header that says what the message after it is, or goes on with one.
    MessageOpen,
    /// Ends the answer or a message, but not the turn.
    MessageClose,
    SectionOpen,
    SectionClose,
    CallOpen,
    /// Ends a header.
    ArgumentsOpen,
    /// Begins the tag of one argument.
    KeyOpen,
    /// Stands within such a tag.
    InTag,
    ValueClose,
    /// Stands on both sides of a string.
    Quote,
    /// May stand around JSON arguments, and says nothing.
    Wrapper,
    CallClose,
    TurnOpen,
    TurnClose,
}

/// All that the model writes around its reasoning, answer and calls, whitespace included.
pub(crate) struct Layout {
    pub(crate) reasoning_open: &'static str,
    pub(crate) reasoning_close: &'static str,
    /// Before an answer that stands alone.
    pub(crate) answer_open: &'static str,
    /// Before an answer that calls follow.
    pub(crate) preamble_open: &'static str,
    /// Between an answer and the calls.
    pub(crate) after_answer: &'static str,
    /// Before the first call.
    pub(crate) section_open: &'static str,
    /// After the last call.
    pub(crate) section_close: &'static str,
    /// Before a call's header.
    pub(crate) call_open: &'static str,
    /// Between the header and the arguments.
    pub(crate) arguments_open: &'static str,
    pub(crate) call_close: &'static str,
    pub(crate) between_calls: &'static str,
    /// The last markup of a turn without calls. The usual end token follows, unless this is one.
    pub(crate) ending_after_answer: &'static str,
    /// Likewise, of a turn with calls.
    pub(crate) ending_after_calls: &'static str,
    pub(crate) arguments: Arguments,
    pub(crate) framing: Framing,
    /// Whether the marker that closes a call is an end token, which servers do not show.
    pub(crate) call_ends_turn: bool,
    /// Whether a turn without reasoning may begin with the marker that closes it.
    pub(crate) closes_skipped_reasoning: bool,
}

impl Layout {
    /// No markup at all. A family names only where it differs.
    pub(crate) const BARE: Self = Self {
        reasoning_open: "",
        reasoning_close: "",
        answer_open: "",
        preamble_open: "",
        after_answer: "",
        section_open: "",
        section_close: "",
        call_open: "",
        arguments_open: "",
        call_close: "",
        between_calls: "",
        ending_after_answer: "",
        ending_after_calls: "",
        arguments: Arguments::Json,
        framing: Framing::None,
        call_ends_turn: false,
        closes_skipped_reasoning: false,
    };
}

/// Which newlines belong to the markup beside them, rather than to the reasoning or the answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Framing {
    None,
    BeforeCalls,
    All,
}

/// How one argument is written: a tag with its key, then the value, a string raw and anything else as JSON.
pub(crate) struct Elements {
    /// What stands before the value, given the key and the value's JSON type.
    pub(crate) open: &'static (dyn Fn(&str, &str) -> String + Sync),
    /// What stands after the value.
    pub(crate) close: &'static str,
    /// What the tag ends with. Its last character is `>`.
    pub(crate) tag_end: &'static str,
    /// Reads what stands between [`Marker::KeyOpen`] and `tag_end`.
    pub(crate) read_tag: &'static (dyn Fn(&str) -> Option<Tag> + Sync),
    /// What stands for no arguments.
    pub(crate) none: &'static str,
    /// Whether a bare boolean or null is written as Python would. Both spellings are always read.
    pub(crate) python_scalars: bool,
}

impl Elements {
    /// Whether a value has lines of its own, so that one newline at each end is not part of it.
    pub(crate) fn pads_values(&self) -> bool {
        self.close.starts_with('\n')
    }

    pub(crate) fn write_value(&self, value: &Value) -> String {
        match value {
            Value::String(text) => text.clone(),
            Value::Bool(_) | Value::Null if self.python_scalars => python_text(value),
            _ => json_text(value),
        }
    }
}

/// What an argument's tag says.
pub(crate) struct Tag {
    pub(crate) key: String,
    /// Whether the value is a string, if the tag tells. Otherwise the tool's schema does.
    pub(crate) is_string: Option<bool>,
}

impl Tag {
    pub(crate) fn untyped(key: &str) -> Option<Self> {
        let key = key.trim();
        (!key.is_empty() && !key.contains('\n')).then(|| Self { key: key.into(), is_string: None })
    }
}

/// What a message is, by its header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Opening<'a> {
    Reasoning,
    Answer,
    /// A call, with what stands for its header.
    Call(&'a str),
    /// Its channel is none that the format has, though a later part of the header may put that right.
    Unknown,
}

/// What a call's header says.
pub(crate) struct Header {
    pub(crate) name: String,
    /// Whether it departs from the grammar, so that the name is the one declared tool that fits.
    pub(crate) is_damaged: bool,
}

impl Header {
    pub(crate) fn regular(name: &str) -> Option<Self> {
        (!name.is_empty()).then(|| Self { name: name.into(), is_damaged: false })
    }
}

/// Where a call stands, counting from 0.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CallNumber {
    pub(crate) in_turn: usize,
    pub(crate) in_conversation: usize,
}

/// The value of an attribute that `text` begins with, quoted or not, and what follows it.
pub(crate) fn attribute_value(text: &str) -> (&str, &str) {
    let text = text.trim_start();
    match text.chars().next() {
        Some(quote @ ('"' | '\'')) => text[1..].split_once(quote).unwrap_or((&text[1..], "")),
        _ => text.split_at(text.find(|c: char| c == '>' || c.is_whitespace()).unwrap_or(text.len())),
    }
}

/// The name in a header that is a name alone or the rest of a tag, such as `"ls" index="1"` or `ls>`.
/// The header may be unfinished. Returns `None` if it goes on as a sentence would.
pub(crate) fn name_in_tag(header: &str) -> Option<&str> {
    let (name, rest) = attribute_value(header.trim_end().strip_suffix("/>").unwrap_or(header));
    let rest = rest.trim();
    let is_attribute = header.trim_start().starts_with(['"', '\'']) && !rest.contains([' ', '\n', '>']);
    (rest.is_empty() || rest == ">" || is_attribute).then_some(name)
}
