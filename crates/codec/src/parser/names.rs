//! Which tool a call names.

use super::verdict::Name;
use crate::{Family, Tool, ToolCall, family::Header};

/// How ids begin in the chat APIs. A model that has seen them in its history writes them in place of a name.
const ID_PREFIXES: [&str; 5] = ["call_", "call-", "call0", "toolu_", "chatcmpl-tool"];

pub(super) enum Tools {
    Declared(Vec<Tool>),
    /// The caller does not know them, so any name counts as declared.
    Unknown,
}

impl Tools {
    /// Whether it is known that there are none.
    pub(super) fn is_empty(&self) -> bool {
        matches!(self, Self::Declared(tools) if tools.is_empty())
    }

    pub(super) fn declared(&self) -> &[Tool] {
        match self {
            Self::Declared(tools) => tools,
            Self::Unknown => &[],
        }
    }

    pub(super) fn find(&self, name: &str) -> Option<&Tool> {
        self.declared().iter().find(|tool| tool.name() == name)
    }

    pub(super) fn classify(&self, name: &str) -> Name {
        match self {
            _ if self.find(name).is_some() => Name::Declared,
            _ if !is_name(name) || is_id(name) => Name::Missing,
            Self::Declared(_) => Name::Undeclared,
            Self::Unknown => Name::Declared,
        }
    }
}

pub(super) fn read_header(header: &str, family: Family, tools: &Tools) -> Option<Header> {
    let read = family.0.read_header(header, tools.declared())?;
    (tools.classify(&read.name) != Name::Missing).then_some(read)
}

/// The tool that a server's parsed call names. Servers' parsers cut names short or leave the whole header in them.
pub(super) fn servers_name(call: &ToolCall, family: Family, tools: &Tools) -> Option<String> {
    if tools.find(&call.name).is_some() {
        return Some(call.name.clone());
    }
    // Where the model writes the id, servers keep it as it was written.
    let by_id = read_header(&call.id, family, tools).filter(|_| family.shows_call_ids());
    if let Some(header) = by_id.filter(|header| !header.is_damaged || call.id.starts_with("functions")) {
        return Some(header.name);
    }
    let holds_header = call.name.starts_with("functions") || call.name.contains([':', '<']);
    match read_header(&call.name, family, tools) {
        Some(header) if holds_header => Some(header.name),
        _ if call.name.is_empty() || is_id(&call.name) => None,
        _ => Some(call.name.clone()),
    }
}

pub(super) fn is_identifier(word: &str) -> bool {
    word.is_ascii() && word.starts_with(|c: char| c.is_ascii_alphanumeric()) && is_name(word)
}

fn is_name(word: &str) -> bool {
    word.contains(char::is_alphanumeric) && word.chars().all(|c| c.is_alphanumeric() || "_-.:/".contains(c))
}

/// Whether this is an id such as `call_5d2f90ab`, and not a name such as `call_api` or `call_s3`.
fn is_id(word: &str) -> bool {
    let Some(rest) = ID_PREFIXES.iter().find_map(|prefix| word.strip_prefix(prefix)) else { return false };
    let digits = rest.bytes().filter(u8::is_ascii_digit).count();
    digits == rest.len() || digits >= 3 || (digits > 0 && rest.len() >= 20)
}
