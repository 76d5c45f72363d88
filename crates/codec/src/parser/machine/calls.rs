//! A call's markup, from its header to its end.

use super::{Machine, State, WrittenCall};
use crate::{
    FaultKind, ToolCall,
    family::{Arguments, Marker, name_in_tag},
    parser::{
        body::{Body, Reader, Step},
        elements::ElementReader,
        envelope::EnvelopeReader,
        json::{JsonEnd, JsonReader},
        names::{is_identifier, read_header, servers_name},
        reading::settle_arguments,
        recording::{Field, Found, Input},
        tree::TreeReader,
        verdict::{Form, Name},
    },
};

impl Machine {
    /// Takes the held gap as a call's header, unless it reads as prose. Returns whether it did.
    pub(super) fn begin_arguments(&mut self) -> bool {
        let follows_call = self.section_has_call && self.candidate.is_none();
        let is_header = follows_call || self.gap_is_header();
        if is_header {
            self.end_header();
        } else {
            self.release();
        }
        is_header
    }

    pub(super) fn end_header(&mut self) {
        let header = self.gap().trim().to_owned();
        self.begin_candidate();
        if header.len() < self.gap().len() && self.has_object_after_header() {
            self.note(FaultKind::GrammarVariant, "markers were padded with whitespace");
        }
        self.note_surroundings();
        self.open_body(header);
    }

    /// Begins a call that names its tool within its JSON.
    pub(super) fn begin_envelope(&mut self) {
        self.begin_candidate();
        if !self.family.layout().arguments.is_json() {
            self.note(FaultKind::GrammarVariant, "a call was written as JSON");
        }
        self.note_surroundings();
        self.enter(ToolCall::default(), Reader::Envelope(EnvelopeReader::default()));
    }

    fn note_surroundings(&mut self) {
        if self.after_filler {
            self.note(FaultKind::GrammarVariant, "text stood between a section's markers");
        }
        if !self.in_section && self.has_sections() {
            self.note(FaultKind::GrammarVariant, "a call stood outside a section");
        }
    }

    pub(super) fn open_body(&mut self, header: String) {
        let arguments = self.family.layout().arguments;
        let mut name = String::new();
        if !matches!(arguments, Arguments::Envelope)
            && let Some(read) = read_header(&header, self.family, &self.tools)
        {
            if read.is_damaged {
                self.note(FaultKind::ToolId, "a call's header was damaged");
            }
            name = read.name;
        }
        let reader = match arguments {
            Arguments::Elements(syntax) => {
                let tool = self.tools.find(&name).cloned();
                Reader::Elements(Box::new(ElementReader::new(syntax, tool, header.ends_with("/>"))))
            }
            Arguments::Tree { .. } => {
                Reader::Tree(Box::new(TreeReader::new(self.tools.find(&name).cloned())))
            }
            Arguments::Literal { .. } => Reader::Literal(Box::default()),
            Arguments::JsonToItsEnd => Reader::JsonToItsEnd(JsonReader::default(), JsonEnd::default()),
            Arguments::Json | Arguments::Envelope => Reader::Json(JsonReader::default()),
        };
        let id = if self.family.shows_call_ids() { header } else { String::new() };
        self.enter(ToolCall { id, name, arguments: String::new() }, reader);
    }

    fn enter(&mut self, call: ToolCall, reader: Reader) {
        self.absorb_held();
        self.in_section = true;
        self.section_has_call = true;
        self.after_filler = false;
        self.state = State::Arguments(Box::new(Body { call, reader }));
        self.judge_open_call();
    }

    pub(super) fn text_in_arguments(&mut self, text: &str) {
        let State::Arguments(body) = &self.state else { return };
        let Some(length) = body.end_within(text) else { return self.write_arguments(text) };
        let (arguments, rest) = text.split_at(length);
        self.write_arguments(arguments);
        let goes_on_as_json = self.candidate.is_none() && rest.starts_with([',', '}', ']', '"']);
        match &mut self.state {
            State::Arguments(body) if goes_on_as_json => body.run_past_end(),
            _ => self.end_call(true),
        }
        self.text(rest);
    }

    fn write_arguments(&mut self, text: &str) {
        let State::Arguments(body) = &mut self.state else { return };
        let was_named = !body.call.name.is_empty();
        body.text(text);
        let is_named = !body.call.name.is_empty();
        if self.candidate.is_some() {
            self.held.push_text(text);
            if is_named && !was_named {
                self.judge_open_call();
            }
        }
    }

    pub(super) fn marker_in_arguments(&mut self, found: Found) {
        let State::Arguments(body) = &mut self.state else { return };
        let may_be_prose =
            matches!(found.marker, Marker::SectionOpen | Marker::CallOpen | Marker::MessageOpen)
                || self.family.ends_reasoning(found.marker);
        let is_first_doubt = may_be_prose && self.candidate.as_ref().is_some_and(|it| it.doubt_at.is_none());
        let step = if is_first_doubt && body.is_followed_by_prose() {
            Step::Abandoned
        } else {
            body.marker(found.marker, found.spelling)
        };
        match step {
            Step::Taken => {
                if is_first_doubt {
                    self.mark_doubt();
                }
                self.record_marker(found);
            }
            Step::Closed if found.marker == Marker::CallClose => {
                self.record_marker(found);
                self.end_call(true);
            }
            Step::Closed | Step::Abandoned => {
                self.end_call(step == Step::Closed);
                self.marker(found);
            }
        }
    }

    pub(super) fn field_in_arguments(&mut self, field: Field) {
        let State::Arguments(body) = &self.state else { return };
        if matches!(&body.reader, Reader::JsonToItsEnd(_, end) if end.is_reached) {
            self.end_call(true);
            return self.to_reread.push(Input::Field(field));
        }
        let Some(candidate) = &mut self.candidate else { return };
        if candidate.doubt_at.is_none() && body.is_followed_by_prose() {
            self.end_call(false);
            return self.to_reread.push(Input::Field(field));
        }
        candidate.straddles_fields = true;
        self.mark_doubt();
        self.held.push_field(field);
    }

    /// Keeps a marker of a candidate, in case that proves to be text.
    pub(super) fn record_marker(&mut self, found: Found) {
        if self.candidate.is_some() {
            self.held.push_marker(found);
        }
    }

    /// Ends a call that the output ends in. Servers do not show a closing marker that is an end token.
    pub(super) fn end_arguments(&mut self, cut: bool) {
        let State::Arguments(body) = &self.state else { return };
        let has_unseen_closer = self.family.layout().call_ends_turn
            && !body.is_before_arguments()
            && !(self.candidate.is_some() && body.is_followed_by_prose());
        self.end_call(!cut && (has_unseen_closer || body.closes_itself()));
    }

    fn end_call(&mut self, is_closed: bool) {
        let State::Arguments(body) = std::mem::replace(&mut self.state, State::Section) else { return };
        let runs_into_prose = self.candidate.is_some() && !is_closed && body.may_run_into_prose();
        let may_be_cut = body.may_quote_its_end();
        let (call, form) = if is_closed { body.finish() } else { (body.call, Form::Unclosed) };
        let name = self.tools.classify(&call.name);
        let written = self.check(call, name, form);
        if self.has_sections() {
            self.absorb_held();
        } else {
            self.end_markup();
        }
        self.add_call(WrittenCall { may_be_cut, ..written }, runs_into_prose);
    }

    /// Ends a section whose closing marker never came. If it had no call, one was due.
    pub(super) fn end_section(&mut self) {
        if self.section_has_call { self.end_markup() } else { self.end_without_call() }
    }

    /// Ends markup that began a call, and never came to its arguments.
    pub(super) fn end_without_call(&mut self) {
        self.begin_candidate();
        self.end_markup();
        let written = self.check(ToolCall::default(), Name::Missing, Form::Unclosed);
        self.add_call(written, false);
    }

    /// Takes a call that the server parsed. Its reading stands unless it is shown to be wrong.
    pub(in crate::parser) fn adopt(&mut self, mut call: ToolCall) {
        let name = servers_name(&call, self.family, &self.tools).unwrap_or_default();
        if !name.is_empty() && name != call.name {
            self.note(FaultKind::ToolId, "the server misread a call's name");
        }
        let kind = if name.is_empty() { Name::Missing } else { Name::Declared };
        call.name = name;
        let written = self.check(call, kind, Form::Sound);
        self.prose.reading.calls.push(written.into_reading());
    }

    fn check(&mut self, mut call: ToolCall, name: Name, mut form: Form) -> WrittenCall {
        if name == Name::Missing {
            call.name.clear();
        } else if form == Form::Sound && !settle_arguments(&mut call.arguments, self.repairs()) {
            form = Form::Malformed;
        }
        WrittenCall { call, name, form, restart_at: self.restart_at, may_be_cut: false }
    }

    /// Whether the gap could be a call's header, or the start of one, rather than a sentence that goes on.
    pub(super) fn gap_is_header(&self) -> bool {
        let gap = self.gap();
        let word = match self.family.layout().arguments {
            Arguments::Json | Arguments::JsonToItsEnd | Arguments::Literal { .. } => Some(gap.trim()),
            Arguments::Elements(_) | Arguments::Tree { .. } => name_in_tag(gap),
            Arguments::Envelope => Some("").filter(|_| self.gap_visible == 0),
        };
        let Some(word) = word else { return false };
        let is_quoted = gap.trim_start().starts_with(['"', '\'']);
        let is_next_word = gap.starts_with(char::is_whitespace)
            && !is_quoted
            && word.trim_end_matches(['.', ':']).chars().all(|c| c.is_ascii_alphabetic());
        // Any word reads as a bare name, so that must be a tool's to count.
        let names_tool = if self.family.shows_call_ids() {
            self.family.0.read_header(word, self.tools.declared()).is_some()
        } else {
            self.tools.find(word).is_some()
        };
        word.is_empty() || (is_identifier(word) && !is_next_word) || names_tool
    }

    /// Whether the gap is no sentence between a call's two markers: it has lines of its own, or begins as a name.
    pub(super) fn gap_is_block(&self) -> bool {
        let gap = self.gap();
        let has_own_lines = gap.starts_with('\n') && gap.ends_with('\n');
        let begins_as_name = gap.starts_with(|c: char| c == '"' || c.is_ascii_alphanumeric());
        !self.has_object_after_header() && (has_own_lines || begins_as_name)
    }
}
