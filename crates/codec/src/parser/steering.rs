//! What may be written from where the output stands: markup that recovery puts in, and guides for sampling.

use serde_json::{Value, json};

use super::{
    Parser,
    body::Reader,
    machine::{Machine, State},
};
use crate::{
    Tool,
    family::{Arguments, CallNumber, Elements, Marker},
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

    /// Says that a call is being made here, even inside a code fence that the model has left open.
    pub fn expect_call(&mut self) {
        self.machine.give_up_fences();
    }

    /// The markup that ends the reasoning, or nothing if the output is not inside it.
    pub fn markup_to_answer(&self) -> &'static str {
        if self.reading().in_reasoning {
            self.less_written_newlines(self.family.layout().reasoning[1])
        } else {
            ""
        }
    }

    /// The markup that opens a call from here. Given the tool's name and the call's number in the
    /// conversation, it runs on to where the arguments begin.
    pub fn markup_to_call(&self, tool: Option<(&str, usize)>) -> String {
        let (layout, reading) = (self.family.layout(), self.reading());
        let mut markup = match self.machine.state {
            State::Header | State::Section => {
                let lead = self.lead_to_header();
                rest_of(&lead, self.machine.gap()).unwrap_or(&lead).into()
            }
            State::Message => layout.call[0].into(),
            _ => {
                let is_in_message = self.family.spelling(Marker::MessageOpen).is_some();
                let gap = match (reading.in_reasoning, reading.calls.is_empty()) {
                    (true, _) => layout.reasoning[1],
                    (false, false) => layout.between_calls,
                    (false, true) if reading.content.is_empty() && !is_in_message => "",
                    (false, true) => layout.after_answer,
                };
                let opening = [gap, layout.section[0], layout.call[0]].concat();
                [self.markup_to_end_call(), self.less_written_newlines(&opening)].concat()
            }
        };
        if let Some((name, in_conversation)) = tool {
            // Vocabularies join a space to what follows it, so that one is left to the model.
            markup.extend([&self.header(name, in_conversation), layout.call[1].trim_end_matches(' ')]);
        }
        markup
    }

    /// The markup that closes the open call, or nothing if the output is not inside one's arguments.
    pub fn markup_to_end_call(&self) -> &'static str {
        let close = self.family.layout().call[2];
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

    /// Whether the model has set about a call, rather than perhaps quoted a marker in a sentence.
    pub fn is_calling(&self) -> bool {
        match self.machine.state {
            State::Arguments(_) => true,
            State::Section | State::Header => !self.machine.prose.is_mid_sentence(),
            _ => false,
        }
    }

    /// Whether the output ends with a whole call, or with the section after one.
    pub fn is_after_call(&self) -> bool {
        let is_between = match self.machine.state {
            State::Section => self.machine.committed && self.machine.gap().trim().is_empty(),
            State::Prose => self.machine.prose.is_after_markup(),
            _ => false,
        };
        is_between && !self.reading().calls.is_empty()
    }

    /// What holds the call that begins here to its schema, if its tool is one that `must_fit`, or may turn out
    /// to be. Returns `None` if no call begins here, or if its header must come first.
    pub fn guide(&self, must_fit: impl Fn(&Tool) -> bool) -> Option<Guide> {
        let Machine { state, tools, .. } = &self.machine;
        let any = json!({"type": "object"});
        let schema_of = |tool| Tool::parameters(tool).filter(|_| must_fit(tool)).unwrap_or(&any);
        let layout = self.family.layout();
        match (state, layout.arguments) {
            (State::Arguments(body), arguments) if body.is_before_arguments() => {
                let schema =
                    schema_of(tools.iter().find(|tool| tool.name() == body.call.name && must_fit(tool))?);
                Some(match arguments {
                    Arguments::Elements(elements) => {
                        let branch =
                            Branch { before: String::new(), arguments: Some(schema), after: layout.call[2] };
                        Guide::Grammar(grammar::for_elements(elements, &[branch])?)
                    }
                    _ => Guide::Json { lead: "", schema: schema.clone() },
                })
            }
            _ if !tools.iter().any(&must_fit) => None,
            (State::Header, Arguments::Envelope) => Some(Guide::Json {
                lead: rest_of(self.after(layout.call[0], Marker::CallOpen), self.machine.gap())?,
                schema: grammar::for_envelope(tools.iter().map(|tool| (tool.name(), schema_of(tool)))),
            }),
            (State::Header | State::Section, Arguments::Elements(elements)) => {
                self.grammar_from_header(elements, tools.iter().map(|tool| (tool.name(), schema_of(tool))))
            }
            _ => None,
        }
    }

    fn grammar_from_header<'a>(
        &self,
        elements: &Elements,
        tools: impl Iterator<Item = (&'a str, &'a Value)>,
    ) -> Option<Guide> {
        let (layout, lead) = (self.family.layout(), self.lead_to_header());
        let written = [self.machine.gap(), self.scanner.held()].concat();
        let branch = |whole: String, arguments, after| {
            Some(Branch { before: rest_of(&whole, &written)?.into(), arguments, after })
        };
        let mut branches: Vec<_> = tools
            .filter_map(|(name, schema)| {
                branch([&lead, &self.header(name, 0), layout.call[1]].concat(), Some(schema), layout.call[2])
            })
            .collect();
        // A whole header settles the tool, though it may be the start of another's.
        if branches.iter().any(|branch| branch.before.is_empty()) {
            branches.retain(|branch| branch.before.is_empty());
        }
        if matches!(self.machine.state, State::Section) && self.machine.committed {
            branches.extend(branch(layout.section[1].into(), None, ""));
        }
        grammar::for_elements(elements, &branches).filter(|_| !branches.is_empty()).map(Guide::Grammar)
    }

    /// `markup` without the newlines at its start that the output already ends with.
    fn less_written_newlines<'a>(&self, markup: &'a str) -> &'a str {
        let at_end = |text: &str| text.len() - text.trim_end_matches('\n').len();
        let prose = &self.machine.prose;
        // Those that close the reasoning are not the start of what follows it.
        let closing = if prose.is_after_markup() { at_end(self.family.layout().reasoning[1]) } else { 0 };
        let at_start = markup.len() - markup.trim_start_matches('\n').len();
        &markup[at_start.min(at_end(prose.padding()).saturating_sub(closing))..]
    }

    fn header(&self, name: &str, in_conversation: usize) -> String {
        self.family.0.write_header(name, CallNumber { in_turn: self.reading().calls.len(), in_conversation })
    }

    /// What the model writes between the latest marker, which opened a section or a call, and the header.
    fn lead_to_header(&self) -> String {
        let layout = self.family.layout();
        let latest =
            if matches!(self.machine.state, State::Header) { Marker::CallOpen } else { Marker::SectionOpen };
        self.after(&[layout.section[0], layout.call[0]].concat(), latest).into()
    }

    /// What follows a marker in `markup`.
    fn after<'a>(&self, markup: &'a str, marker: Marker) -> &'a str {
        let mut spellings = self.family.0.markers().iter().filter(|(_, meaning)| *meaning == marker);
        spellings.find_map(|(spelling, _)| markup.split_once(spelling)).map_or(markup, |(_, rest)| rest)
    }
}

/// What is left of `whole` after `written`, which may have had other whitespace before it.
fn rest_of<'a>(whole: &'a str, written: &str) -> Option<&'a str> {
    whole.strip_prefix(written).or_else(|| whole.trim_start().strip_prefix(written.trim_start()))
}
