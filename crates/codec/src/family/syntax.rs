//! The tables in which a family spells its turns. The parser, recovery and rebuilding all work from these.

use serde_json::Value;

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
    /// May stand around JSON arguments, and says nothing.
    Wrapper,
    CallClose,
    TurnOpen,
    TurnClose,
}

/// All that the model writes around its reasoning, answer and calls, whitespace included.
pub(crate) struct Layout {
    /// Before and after the reasoning.
    pub(crate) reasoning: [&'static str; 2],
    /// Before an answer that stands alone, and before one that calls follow.
    pub(crate) answer: [&'static str; 2],
    /// Between an answer and the calls.
    pub(crate) after_answer: &'static str,
    /// Before the first call and after the last.
    pub(crate) section: [&'static str; 2],
    /// Before a call's header, between that and the arguments, and after those.
    pub(crate) call: [&'static str; 3],
    pub(crate) between_calls: &'static str,
    /// The last markup of a turn without calls, and of one with. The usual end token follows, unless this is one.
    pub(crate) ending: [&'static str; 2],
    pub(crate) arguments: Arguments,
    pub(crate) framing: Framing,
    /// Whether the marker that closes a call is an end token, which servers do not show.
    pub(crate) call_ends_turn: bool,
}

impl Layout {
    /// No markup at all. A family names only where it differs.
    pub(crate) const BARE: Self = Self {
        reasoning: ["", ""],
        answer: ["", ""],
        after_answer: "",
        section: ["", ""],
        call: ["", "", ""],
        between_calls: "",
        ending: ["", ""],
        arguments: Arguments::Json,
        framing: Framing::None,
        call_ends_turn: false,
    };

    pub(crate) fn elements(&self) -> Option<&'static Elements> {
        if let Arguments::Elements(elements) = self.arguments { Some(elements) } else { None }
    }
}

/// Which newlines belong to the markup beside them, rather than to the reasoning or the answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Framing {
    None,
    BeforeCalls,
    All,
}

/// How a call gives its tool and arguments. Each has one reader in the parser.
#[derive(Clone, Copy)]
pub(crate) enum Arguments {
    /// A header names the tool, and a JSON object follows.
    Json,
    /// One JSON object holds `name` and `arguments`.
    Envelope,
    /// A header names the tool, and an element follows for each argument.
    Elements(&'static Elements),
}

/// How one argument is written: a tag with its key, then the value, a string raw and anything else as JSON.
pub(crate) struct Elements {
    /// What stands before the value, given the key and the value's JSON type.
    pub(crate) open: fn(&str, &str) -> String,
    /// What stands after the value.
    pub(crate) close: &'static str,
    /// What the tag ends with. Its last character is `>`.
    pub(crate) tag_end: &'static str,
    /// Reads what stands between [`Marker::KeyOpen`] and `tag_end`.
    pub(crate) read_tag: fn(&str) -> Option<Tag>,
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
    let (name, rest) = attribute_value(header);
    let rest = rest.trim();
    let is_attribute = header.trim_start().starts_with(['"', '\'']) && !rest.contains([' ', '\n', '>']);
    (rest.is_empty() || rest == ">" || is_attribute).then_some(name)
}
