//! Model families. Each keeps its markers, grammar, id rules and template quirks in one module.

mod kimi_k2;
mod plain;

use std::{fmt, str::FromStr};

use serde_json::{Map, Value};

use crate::{Tool, ToolCall};

/// Every family, in the order in which detection tries them. `plain` accepts anything, so it is last.
static FAMILIES: &[&dyn Format] = &[&kimi_k2::KimiK2, &plain::Plain];

/// What a marker means to the parser.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Marker {
    ThinkOpen,
    ThinkClose,
    SectionOpen,
    SectionClose,
    CallOpen,
    /// Ends the header that names the tool.
    ArgumentsOpen,
    CallClose,
    TurnOpen,
    TurnClose,
}

/// What servers must be told of a family, and what they should then do. A probe's advice comes from this.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Serving {
    /// vLLM's parsers for the family.
    pub vllm: ParserNames,
    /// SGLang's parsers for the family.
    pub sglang: ParserNames,
    /// Whether the prompt keeps the reasoning of the turns that called tools since the last answer.
    pub keeps_reasoning: bool,
}

/// The names that a server has for a family's parsers, where it has any.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ParserNames {
    /// The value of `--tool-call-parser`.
    pub calls: Option<&'static str>,
    /// The value of `--reasoning-parser`.
    pub reasoning: Option<&'static str>,
}

/// What a family's module supplies. The defaults describe a model with no markup.
pub(crate) trait Format: Sync {
    fn name(&self) -> &'static str;

    /// Whether this chat template is one of the family's.
    fn owns_template(&self, template: &str) -> bool;

    /// Whether this model name, in lower case, is one of the family's.
    fn owns_name(&self, name: &str) -> bool;

    /// Whether a model of this name, in lower case, reasons unless told not to.
    fn thinks_by_default(&self, _name: &str) -> bool {
        false
    }

    fn serving(&self) -> Serving {
        Serving::default()
    }

    /// The spellings of the markers. For each meaning, the one that the template writes comes first.
    /// No spelling may be the start of another.
    fn markers(&self) -> &'static [(&'static str, Marker)] {
        &[]
    }

    /// Adjusts the template's variables, `messages` and `tools` among them, as the maker's own code does.
    fn prepare(&self, _variables: &mut Map<String, Value>) {}

    /// The id that the model expects on the conversation's call number `index`, if its prompt shows ids.
    fn call_id(&self, _name: &str, _index: usize) -> Option<String> {
        None
    }

    /// The tool that a call's header names, and whether the header was written as the grammar asks.
    fn read_header(&self, _header: &str, _tools: &[Tool]) -> Option<(String, bool)> {
        None
    }

    /// The calls of a turn as the model writes them.
    fn write_calls(&self, _calls: &[ToolCall]) -> String {
        String::new()
    }
}

/// A group of models that share one output format.
#[derive(Clone, Copy)]
pub struct Family(pub(crate) &'static dyn Format);

impl Family {
    /// Models with no markup for reasoning or calls.
    pub const PLAIN: Self = Self(&plain::Plain);

    /// Every family.
    pub fn all() -> impl Iterator<Item = Self> {
        FAMILIES.iter().map(|&format| Self(format))
    }

    /// The family that writes this chat template, or `plain`.
    pub fn of_template(template: &str) -> Self {
        Self::all().find(|family| family.0.owns_template(template)).unwrap_or(Self::PLAIN)
    }

    /// The family that a model's name suggests, or `plain`. Prefer the template where there is one.
    pub fn of_model_name(name: &str) -> Self {
        let name = name.to_lowercase();
        Self::all().find(|family| family.0.owns_name(&name)).unwrap_or(Self::PLAIN)
    }

    /// The name that `--family` takes.
    pub fn name(self) -> &'static str {
        self.0.name()
    }

    /// Whether the named model reasons unless told not to. For use when its template is not at hand.
    pub fn thinks_by_default(self, model_name: &str) -> bool {
        self.0.thinks_by_default(&model_name.to_lowercase())
    }

    /// What servers must be told of the family.
    pub fn serving(self) -> Serving {
        self.0.serving()
    }

    /// Whether the family has markup for tool calls.
    pub fn has_calls(self) -> bool {
        self.spelling(Marker::CallOpen).is_some()
    }

    /// The id that the model expects on the conversation's call number `index`, if its prompt shows ids.
    pub fn call_id(self, name: &str, index: usize) -> Option<String> {
        self.0.call_id(name, index)
    }

    pub(crate) fn spelling(self, marker: Marker) -> Option<&'static str> {
        self.0.markers().iter().find(|(_, meaning)| *meaning == marker).map(|(spelling, _)| *spelling)
    }
}

/// A family name that does not exist.
#[derive(Debug, thiserror::Error)]
#[error("there is no family `{0}`; choose one of {names}", names = Family::all().map(Family::name).collect::<Vec<_>>().join(", "))]
pub struct UnknownFamily(String);

impl FromStr for Family {
    type Err = UnknownFamily;

    fn from_str(name: &str) -> Result<Self, UnknownFamily> {
        Self::all().find(|family| family.name() == name).ok_or_else(|| UnknownFamily(name.into()))
    }
}

impl PartialEq for Family {
    fn eq(&self, other: &Self) -> bool {
        self.name() == other.name()
    }
}

impl Eq for Family {}

impl fmt::Display for Family {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

impl fmt::Debug for Family {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}
