//! What may be written from where the output stands: markup that recovery puts in, and guides for sampling.

use serde_json::{Value, json};

use super::{Parser, body::Reader, machine::State};
use crate::{
    Tool,
    family::{Arguments, CallNumber, Marker},
    grammar::{self, Branch},
};

/// What to hold the next part of the output to, so that a call fits its tool's schema.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Guide {
    /// One JSON value. [`Parser::markup_to_end_call`] is due after it.
    Json {
        /// Markup to write first.
        lead: &'static str,
        /// The value's schema.
        schema: Value,
    },
    /// A grammar in GBNF, which runs to the end of a call or of the section.
    Grammar(String),
}

impl Parser {
    /// If the output ends in markup that closes it or has nothing in it, the number of ids before that.
    /// Recovery goes on from there.
    pub fn closed_at(&self) -> Option<usize> {
        matches!(self.machine.state, State::Trailing | State::Message).then_some(self.machine.held_at)
    }

    /// Says that the markup which comes next is a call, whatever came before it. What is still in doubt is read as
    /// at the end of a turn.
    pub fn expect_call(&mut self) {
        self.machine.expect_call();
    }

    /// The markup that ends the reasoning, or nothing if the output is not inside it.
    pub fn markup_to_answer(&self) -> &'static str {
        if self.reading().in_reasoning {
            self.less_written_newlines(self.family.layout().reasoning_close)
        } else {
            ""
        }
    }

    /// The markup that comes after the reasoning's end, or in its place, before an answer's first word.
    pub fn markup_before_answer(&self) -> &'static str {
        self.family.layout().answer_open
    }

    /// The markup that opens a call from here. Given the tool's name and the call's number in the
    /// conversation, it runs on to where the arguments begin.
    pub fn markup_to_call(&self, tool: Option<(&str, usize)>) -> String {
        let layout = self.family.layout();
        let mut markup = match self.machine.state {
            State::Header | State::Section => {
                let lead = self.lead_to_header();
                rest_of(&lead, self.machine.gap()).unwrap_or(&lead).into()
            }
            State::Message => layout.call_open.into(),
            _ => {
                let opening = [self.markup_before_section(), layout.section_open, layout.call_open].concat();
                [self.markup_to_end_call(), self.less_written_newlines(&opening)].concat()
            }
        };
        if let Some((name, in_conversation)) = tool {
            // Vocabularies join a space to what follows it, so that one is left to the model.
            markup.extend([&self.header(name, in_conversation), layout.arguments_open.trim_end_matches(' ')]);
        }
        markup
    }

    /// The markup that closes the open call, or nothing if the output is not inside one's arguments.
    pub fn markup_to_end_call(&self) -> &'static str {
        let close = self.family.layout().call_close;
        match &self.machine.state {
            State::Arguments(body) => match &body.reader {
                Reader::Envelope(reader) if reader.is_complete() => close.trim_start_matches('}'),
                _ => close,
            },
            _ => "",
        }
    }

    /// The token after which sampling can pause to ask for a [`Guide`], if the family has calls.
    pub fn marker_before_arguments(&self) -> Option<&'static str> {
        self.family.0.pause()
    }

    /// Whether the model has set about a call, rather than perhaps sketched or quoted one.
    pub fn is_calling(&self) -> bool {
        self.machine.is_calling()
    }

    /// Whether the output ends with a whole call, or with the section after one.
    pub fn is_after_call(&self) -> bool {
        let is_between = match self.machine.state {
            State::Section => self.machine.section_has_call && self.machine.gap().trim().is_empty(),
            State::Prose => self.machine.prose.is_after_markup(),
            _ => false,
        };
        is_between && self.machine.call_count() > 0
    }

    /// What holds the call that begins here to its schema, if its tool is one that `must_fit`, or may turn out
    /// to be. Returns `None` if no call begins here, or if its header must come first.
    pub fn guide(&self, must_fit: impl Fn(&Tool) -> bool) -> Option<Guide> {
        if !self.is_calling() {
            return None;
        }
        let tools = self.machine.tools.declared();
        let any_object = json!({"type": "object"});
        let schemas = tools.iter().map(|tool| {
            let schema = tool.parameters().filter(|_| must_fit(tool));
            (tool.name(), schema.unwrap_or(&any_object))
        });
        let layout = self.family.layout();
        match (&self.machine.state, layout.arguments) {
            (State::Arguments(body), _) if body.is_before_arguments() => {
                let tool = self.machine.tools.find(&body.call.name).filter(|tool| must_fit(tool))?;
                self.guide_for_arguments(tool.parameters().unwrap_or(&any_object))
            }
            _ if !tools.iter().any(&must_fit) => None,
            (State::Header, Arguments::Envelope) => Some(Guide::Json {
                lead: rest_of(self.after(layout.call_open, Marker::CallOpen), self.machine.gap())?,
                schema: grammar::for_envelope(schemas),
            }),
            (State::Header | State::Section, syntax) if !syntax.is_json() => {
                self.grammar_from_header(schemas)
            }
            _ => None,
        }
    }

    fn guide_for_arguments(&self, schema: &Value) -> Option<Guide> {
        let layout = self.family.layout();
        if layout.arguments.is_json() {
            return Some(Guide::Json { lead: "", schema: schema.clone() });
        }
        let branch = Branch { before: String::new(), arguments: Some(schema), after: layout.call_close };
        grammar::for_call(layout.arguments, &[branch]).map(Guide::Grammar)
    }

    fn grammar_from_header<'a>(&self, tools: impl Iterator<Item = (&'a str, &'a Value)>) -> Option<Guide> {
        let layout = self.family.layout();
        let lead = self.lead_to_header();
        let written = [self.machine.gap(), self.scanner.held()].concat();
        let mut branches = Vec::new();
        for (name, schema) in tools {
            let opening = [&lead, &self.header(name, 0), layout.arguments_open].concat();
            if let Some(rest) = rest_of(&opening, &written) {
                branches.push(Branch {
                    before: rest.into(),
                    arguments: Some(schema),
                    after: layout.call_close,
                });
            }
        }
        // A whole header settles the tool, though it may be the start of another's.
        if branches.iter().any(|branch| branch.before.is_empty()) {
            branches.retain(|branch| branch.before.is_empty());
        }
        let may_end_section = matches!(self.machine.state, State::Section) && self.machine.section_has_call;
        if may_end_section && let Some(rest) = rest_of(layout.section_close, &written) {
            branches.push(Branch { before: rest.into(), arguments: None, after: "" });
        }
        if branches.is_empty() {
            return None;
        }
        grammar::for_call(layout.arguments, &branches).map(Guide::Grammar)
    }

    /// What separates a section of calls from the output so far.
    fn markup_before_section(&self) -> &'static str {
        let layout = self.family.layout();
        if self.reading().in_reasoning {
            layout.reasoning_close
        } else if self.machine.call_count() > 0 {
            layout.between_calls
        } else if self.reading().content.is_empty() && !self.family.has_messages() {
            ""
        } else {
            layout.after_answer
        }
    }

    /// `markup` without the newlines at its start that the output already ends with.
    fn less_written_newlines<'a>(&self, markup: &'a str) -> &'a str {
        let prose = &self.machine.prose;
        // Those that close the reasoning are not the start of what follows it.
        let closing =
            if prose.is_after_markup() { newlines_at_end(self.family.layout().reasoning_close) } else { 0 };
        let at_start = markup.len() - markup.trim_start_matches('\n').len();
        &markup[at_start.min(newlines_at_end(prose.padding()).saturating_sub(closing))..]
    }

    fn header(&self, name: &str, in_conversation: usize) -> String {
        self.family.0.write_header(name, CallNumber { in_turn: self.machine.call_count(), in_conversation })
    }

    /// What the model writes between the latest marker, which opened a section or a call, and the header.
    fn lead_to_header(&self) -> String {
        let layout = self.family.layout();
        let latest =
            if matches!(self.machine.state, State::Header) { Marker::CallOpen } else { Marker::SectionOpen };
        self.after(&[layout.section_open, layout.call_open].concat(), latest).into()
    }

    /// What follows a marker in `markup`.
    fn after<'a>(&self, markup: &'a str, marker: Marker) -> &'a str {
        let mut spellings = self.family.0.markers().iter().filter(|(_, meaning)| *meaning == marker);
        spellings.find_map(|(spelling, _)| markup.split_once(spelling)).map_or(markup, |(_, rest)| rest)
    }
}

fn newlines_at_end(text: &str) -> usize {
    text.len() - text.trim_end_matches('\n').len()
}

/// What is left of `whole` after `written`, which may have had other whitespace before it.
fn rest_of<'a>(whole: &'a str, written: &str) -> Option<&'a str> {
    whole.strip_prefix(written).or_else(|| whole.trim_start().strip_prefix(written.trim_start()))
}
