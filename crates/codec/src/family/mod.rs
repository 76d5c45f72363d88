//! Model families. Each keeps its markers, grammar, id rules and template quirks in one module.

pub(crate) mod arguments;
mod deepseek_dsml;
mod deepseek_v31;
pub(crate) mod effort;
mod gemma4;
mod glm;
mod gpt_oss;
mod history;
mod hy4;
mod kimi_k2;
mod kimi_k3;
mod mimo;
mod minimax_m2;
mod minimax_m3;
mod mistral;
mod plain;
mod qwen3;
mod qwen3_xml;
mod syntax;

use std::{fmt, str::FromStr};

use serde_json::{Map, Value};

pub(crate) use self::arguments::{Arguments, LIST_ITEM};
pub(crate) use self::syntax::{
    CallNumber, Elements, Framing, Header, Layout, Marker, Opening, Tag, attribute_value, name_in_tag,
};
use crate::{Error, ImagePlaceholder, Tool, tokenizer::Pieces};

/// Every family, in the order in which detection tries them. `plain` accepts anything, so it is last.
///
/// A family's variants read alike, and differ in what they write. The first stands for an unknown model.
static FAMILIES: &[&[&dyn Format]] = &[
    kimi_k2::VARIANTS,
    kimi_k3::VARIANTS,
    mimo::VARIANTS,
    qwen3_xml::VARIANTS,
    qwen3::VARIANTS,
    glm::VARIANTS,
    deepseek_v31::VARIANTS,
    deepseek_dsml::VARIANTS,
    minimax_m2::VARIANTS,
    minimax_m3::VARIANTS,
    gpt_oss::VARIANTS,
    hy4::VARIANTS,
    gemma4::VARIANTS,
    mistral::VARIANTS,
    plain::VARIANTS,
];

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

/// How we write the prompt of a model whose maker ships code in place of a template.
pub(crate) enum OwnPrompt {
    Template(&'static str),
    Encoder(Encoder),
}

/// Writes a prompt whose ids are not those of its finished text.
#[derive(Clone, Copy)]
pub(crate) struct Encoder {
    pub(crate) write: fn(&Map<String, Value>, ImagePlaceholder) -> Result<Pieces, Error>,
    /// The variables that it reads, beside the conversation.
    pub(crate) variables: &'static [&'static str],
}

/// What a family's module supplies. The defaults describe a model with no markup.
pub(crate) trait Format: Sync {
    fn name(&self) -> &'static str;

    /// Whether this chat template is one of the family's.
    fn owns_template(&self, template: &str) -> bool;

    /// This format with the spellings of a template that it owns, where those differ between releases.
    fn spelled_as_in(&self, _template: &str) -> Option<&'static dyn Format> {
        None
    }

    /// The family whose tags and architecture its models share, so that a server or an operator may name that one.
    fn mistaken_for(&self) -> Option<&'static str> {
        None
    }

    /// Whether this model name, in lower case, is one of the family's.
    fn owns_name(&self, name: &str) -> bool;

    /// The values of `model_type` in `config.json` that only this family's models have.
    fn architectures(&self) -> &'static [&'static str] {
        &[]
    }

    /// Names that servers have for the family's call parser, beside those in [`Self::serving`].
    fn parser_aliases(&self) -> &'static [&'static str] {
        &[]
    }

    /// The values of `reasoning_effort` that the model takes, least first.
    fn efforts(&self) -> &'static [&'static str] {
        effort::USUAL
    }

    /// The template variables that switch thinking. A template ignores the name that it does not know.
    fn thinking_variables(&self, thinks: bool) -> Map<String, Value> {
        Map::from_iter([("thinking".into(), thinks.into()), ("enable_thinking".into(), thinks.into())])
    }

    /// Whether a model of this name, in lower case, reasons unless told not to.
    fn thinks_by_default(&self, _name: &str) -> bool {
        false
    }

    /// Whether the prompt of a model of this name ends inside the reasoning, given whether it is to think.
    /// When in doubt it does, which only costs holding text back.
    fn opens_reasoning(&self, _name: &str, thinks: bool) -> bool {
        thinks
    }

    /// Whether the template refuses or drops a system message that is not the first message.
    fn has_one_system_message(&self) -> bool {
        false
    }

    fn serving(&self) -> Serving {
        Serving::default()
    }

    /// The spellings of the markers, each a token, text, or both. One that is the start of another comes after it.
    fn markers(&self) -> &'static [(&'static str, Marker)] {
        &[]
    }

    fn layout(&self) -> &'static Layout {
        &Layout::BARE
    }

    /// The token after which sampling can pause to hold a call to its schema.
    fn pause(&self) -> Option<&'static str> {
        self.markers().iter().find(|(_, meaning)| *meaning == Marker::ArgumentsOpen).map(|(text, _)| *text)
    }

    /// System text that declares the tools, for a template that leaves that to its caller.
    fn describe_tools(&self, _tools: &[Value]) -> Option<String> {
        None
    }

    /// Adjusts the template's variables, `messages` and `tools` among them, as the maker's own code does.
    fn prepare(&self, _variables: &mut Map<String, Value>) {}

    /// Whether the maker's code rewrites the tools before the template sees them, as no server does by itself.
    fn rewrites_tools(&self) -> bool {
        false
    }

    /// Rewrites messages that the template would refuse or garble. Only a prompt that we serve is mended.
    fn mend_history(&self, _messages: &mut Vec<Value>) {}

    /// What writes the prompt if the model's folder has no template.
    fn own_prompt(&self) -> Option<OwnPrompt> {
        None
    }

    /// Whether this template is a port of the maker's code, which [`Self::own_prompt`] follows more closely.
    fn is_inexact_port(&self, _template: &str) -> bool {
        false
    }

    /// Whether [`Self::call_id`] gives any. The parser asks at every call, so it does not make one to find out.
    fn shows_call_ids(&self) -> bool {
        false
    }

    /// The id that the model expects on the conversation's call number `index`, if its prompt shows ids.
    fn call_id(&self, _name: &str, _index: usize) -> Option<String> {
        None
    }

    /// The tool that a call's header names.
    fn read_header(&self, header: &str, _tools: &[Tool]) -> Option<Header> {
        Header::regular(name_in_tag(header)?)
    }

    /// The header of a call to this tool.
    fn write_header(&self, name: &str, number: CallNumber) -> String {
        self.call_id(name, number.in_conversation).unwrap_or_else(|| name.into())
    }

    /// What follows this text after [`Marker::MessageOpen`], or `None` if it cannot be the start of a header.
    fn read_message_header<'a>(&self, _header: &'a str) -> Option<Opening<'a>> {
        None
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
        FAMILIES.iter().map(|variants| Self(variants[0]))
    }

    pub(crate) fn variants() -> impl Iterator<Item = Self> {
        FAMILIES.iter().copied().flatten().map(|&format| Self(format))
    }

    /// All the markup that ends its reasoning.
    pub fn closing_of_reasoning(self) -> &'static str {
        self.layout().reasoning_close
    }

    /// The marker with which its calls begin.
    pub fn call_marker(self) -> Option<&'static str> {
        let markers = self.0.markers();
        let spelling = |wanted| markers.iter().find(|(_, meaning)| *meaning == wanted).map(|(text, _)| *text);
        spelling(Marker::SectionOpen).or_else(|| spelling(Marker::CallOpen))
    }

    /// The family that writes this chat template, or `plain`.
    pub fn of_template(template: &str) -> Self {
        let owner = Self::variants().find(|family| family.0.owns_template(template)).unwrap_or(Self::PLAIN);
        owner.0.spelled_as_in(template).map_or(owner, Self)
    }

    /// The family that a model's name suggests, or `plain`. Prefer the template where there is one.
    pub fn of_model_name(name: &str) -> Self {
        let name = name.to_lowercase();
        Self::variants().find(|family| family.0.owns_name(&name)).unwrap_or(Self::PLAIN)
    }

    /// The family whose calls this `--tool-call-parser` of vLLM or SGLang reads.
    pub fn of_parser_name(name: &str) -> Option<Self> {
        Self::variants().find(|family| {
            let Serving { vllm, sglang, .. } = family.serving();
            vllm.calls == Some(name)
                || sglang.calls == Some(name)
                || family.0.parser_aliases().contains(&name)
        })
    }

    /// The family of a model with this `model_type` in its `config.json`, where that settles it.
    pub fn of_architecture(model_type: &str) -> Option<Self> {
        Self::variants().find(|family| family.0.architectures().contains(&model_type))
    }

    /// This family as the named model writes it, where its models differ.
    pub fn for_model_name(self, name: &str) -> Self {
        self.refined_by(Self::of_model_name(name))
    }

    pub(crate) fn for_template(self, template: &str) -> Self {
        self.refined_by(Self::of_template(template))
    }

    /// `found`, if it is one of this family's variants or is mistaken for one.
    pub(crate) fn refined_by(self, found: Self) -> Self {
        if found == self || found.0.mistaken_for() == Some(self.name()) { found } else { self }
    }

    /// The name that `--family` takes.
    pub fn name(self) -> &'static str {
        self.0.name()
    }

    /// Whether the named model reasons unless told not to. For use when its template is not at hand.
    pub fn thinks_by_default(self, model_name: &str) -> bool {
        self.0.thinks_by_default(&model_name.to_lowercase())
    }

    /// Whether the named model's prompt may end inside the reasoning, with thinking on, off or left to the
    /// template. For use when the template is not at hand.
    pub fn opens_reasoning(self, model_name: &str, thinking: Option<bool>) -> bool {
        let thinks = thinking.unwrap_or_else(|| self.thinks_by_default(model_name));
        self.spelling(Marker::ThinkClose).is_some()
            && self.0.opens_reasoning(&model_name.to_lowercase(), thinks)
    }

    /// The template variables that switch thinking on or off.
    pub fn thinking_variables(self, thinks: bool) -> Map<String, Value> {
        self.0.thinking_variables(thinks)
    }

    /// The `reasoning_effort` that the model takes and that is nearest to the one `asked` for. `None` means that
    /// none should be sent. Models of one family differ in this, so see [`Self::for_model_name`].
    pub fn effort(self, asked: &str) -> Option<String> {
        effort::nearest(asked, self.0.efforts()).map(String::from)
    }

    /// Whether the family's templates refuse or drop a system message that is not the first message.
    pub fn has_one_system_message(self) -> bool {
        self.0.has_one_system_message()
    }

    /// Reasoning or an answer that was cut out of raw output, less the newlines that belong to the markup.
    pub fn unframed(self, text: &str) -> &str {
        if self.layout().framing == Framing::All { text.trim_matches('\n') } else { text }
    }

    /// What servers must be told of the family.
    pub fn serving(self) -> Serving {
        self.0.serving()
    }

    /// Whether the family has markup for tool calls.
    pub fn has_calls(self) -> bool {
        !self.layout().call_open.is_empty()
    }

    /// Whether the model writes an id for each call, and sees the ids of earlier calls in its prompt.
    pub fn shows_call_ids(self) -> bool {
        self.0.shows_call_ids()
    }

    /// The id that the model expects on the conversation's call number `index`, if its prompt shows ids.
    pub fn call_id(self, name: &str, index: usize) -> Option<String> {
        self.0.call_id(name, index)
    }

    pub(crate) fn layout(self) -> &'static Layout {
        self.0.layout()
    }

    /// Whether a turn is a series of messages, each with a header that says what it is.
    pub(crate) fn has_messages(self) -> bool {
        self.spelling(Marker::MessageOpen).is_some()
    }

    /// Whether a marker ends the reasoning when the model writes it there.
    pub(crate) fn ends_reasoning(self, marker: Marker) -> bool {
        match marker {
            Marker::ThinkClose | Marker::AnswerOpen => true,
            Marker::MessageClose => self.has_messages(),
            _ => false,
        }
    }

    /// Whether a marker ends the turn when the model writes it.
    pub(crate) fn ends_turn(self, marker: Marker) -> bool {
        marker == Marker::TurnClose || (marker == Marker::CallClose && self.layout().call_ends_turn)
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
