//! A call's way through the machine, from its header to its place in the reading.

use super::{Machine, State};
use crate::{
    CallReading, FaultKind, ToolCall,
    family::{Arguments, Marker, name_in_tag},
    parser::{
        body::{Body, JsonReader, Reader, declared},
        elements::ElementReader,
        envelope::EnvelopeReader,
        reading::{MALFORMED, NAMELESS, UNCLOSED, settle_arguments},
    },
};

impl Machine {
    /// Commits to a call whose header is the held gap, unless that reads as prose.
    pub(super) fn begin_arguments(&mut self) -> bool {
        let is_call = self.committed || self.gap_is_header();
        if is_call {
            self.commit()
        } else {
            self.release()
        }
        is_call
    }

    pub(super) fn commit(&mut self) {
        let header = self.gap().trim().to_owned();
        self.prose.begin_call();
        if header.len() < self.gap().len() && self.has_json_after_header() {
            self.note(FaultKind::GrammarVariant, "markers were padded with whitespace");
        }
        self.note_surroundings();
        self.open_body(header);
    }

    /// Commits to a call that names its tool within its JSON.
    pub(super) fn commit_to_envelope(&mut self) {
        self.prose.begin_call();
        if self.family.layout().elements().is_some() {
            self.note(FaultKind::GrammarVariant, "a call was written as JSON");
        }
        self.note_surroundings();
        self.enter(String::new(), String::new(), Reader::Envelope(EnvelopeReader::default()));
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
        let name = if matches!(arguments, Arguments::Envelope) { None } else { self.tool_named_by(&header) };
        let name = name.unwrap_or_default();
        let reader = match arguments {
            Arguments::Elements(syntax) => {
                let tool = self.tools.iter().find(|tool| tool.name() == name);
                Reader::Elements(ElementReader::new(syntax, tool.cloned()))
            }
            Arguments::Json | Arguments::Envelope => Reader::Json(JsonReader::default()),
        };
        self.enter(header, name, reader);
    }

    fn enter(&mut self, header: String, name: String, reader: Reader) {
        let writes_ids = self.family.call_id(&name, 0).is_some();
        let id = if writes_ids { header } else { format!("call_{}", self.prose.reading.calls.len()) };
        self.discard();
        (self.in_section, self.committed) = (true, true);
        let call = ToolCall { id, name, arguments: String::new() };
        self.state = State::Arguments(Box::new(Body { call, reader }));
    }

    pub(super) fn end_call(&mut self, closed: bool) {
        if let State::Arguments(body) = std::mem::replace(&mut self.state, State::Section) {
            self.record_body(*body, closed);
        }
        if !self.has_sections() {
            self.discard();
        }
    }

    /// Ends a section whose closing marker never came. If it had no call, one was due.
    pub(super) fn end_section(&mut self) {
        if !self.committed {
            self.prose.begin_call();
            self.record(ToolCall::default(), false, true);
        }
        self.discard();
    }

    /// Takes a call that the server parsed, and checks it like one of our own.
    pub(in crate::parser) fn adopt(&mut self, mut call: ToolCall) {
        if !self.tools.iter().any(|tool| tool.name() == call.name) {
            // Servers' parsers cut names short or leave the whole header in them, but keep the id.
            let header = self.family.call_id("", 0).and(Some(&call.id));
            let named = self.tool_named_by(&call.name).or_else(|| self.tool_named_by(header?));
            if named.as_ref().is_some_and(|name| *name != call.name) {
                self.note(FaultKind::ToolId, "the server misread a call's name");
            }
            call.name = named.unwrap_or_default();
        }
        self.record(call, true, true);
    }

    pub(super) fn record_body(&mut self, body: Body, closed: bool) {
        let (call, is_in_order) = if closed { body.finish() } else { (body.call, true) };
        self.record(call, closed, is_in_order);
    }

    pub(super) fn record(&mut self, mut call: ToolCall, closed: bool, is_in_order: bool) {
        let reading = &mut self.prose.reading;
        let defect = match (closed, call.name.is_empty(), is_in_order) {
            (false, ..) => Some(UNCLOSED),
            (true, true, _) => Some(NAMELESS),
            (true, false, false) => Some(MALFORMED),
            (true, false, true) => settle_arguments(&mut call.arguments, &mut reading.repairs).err(),
        };
        reading.calls.push(CallReading { call, defect, restart_at: self.restart_at });
    }

    fn tool_named_by(&mut self, header: &str) -> Option<String> {
        let (name, regular) = self.family.0.read_header(header, &self.tools)?;
        if !regular {
            self.note(FaultKind::ToolId, "a call's header was damaged");
        }
        declared(name, &self.tools)
    }

    fn has_sections(&self) -> bool {
        self.family.spelling(Marker::SectionOpen).is_some()
    }

    /// Whether the gap could be a call's header, or the start of one, rather than a sentence that goes on.
    pub(super) fn gap_is_header(&self) -> bool {
        let gap = self.gap();
        let word = match self.family.layout().arguments {
            Arguments::Json => Some(gap.trim()),
            Arguments::Elements(_) => name_in_tag(gap),
            Arguments::Envelope => Some("").filter(|_| self.gap_visible == 0),
        };
        let Some(word) = word else { return false };
        let is_identifier = word.starts_with(|c: char| c.is_ascii_alphanumeric())
            && word.chars().all(|c| c.is_ascii_alphanumeric() || "_-.:/".contains(c));
        let is_next_word = gap.starts_with(char::is_whitespace)
            && word.trim_end_matches(['.', ':']).chars().all(|c| c.is_ascii_alphabetic());
        // Any word reads as a bare name, so that must be a tool's to count.
        let names_tool = match self.family.call_id(word, 0) {
            Some(_) => self.family.0.read_header(word, &self.tools).is_some(),
            None => self.tools.iter().any(|tool| tool.name() == word),
        };
        word.is_empty() || (is_identifier && !is_next_word) || names_tool
    }

    /// Whether the gap is no sentence between a call's two markers: it has lines of its own, or begins as a name.
    pub(super) fn gap_is_block(&self) -> bool {
        let gap = self.gap();
        let is_block = gap.starts_with('\n') && gap.ends_with('\n');
        !self.has_json_after_header()
            && (is_block || gap.starts_with(|c: char| c == '"' || c.is_ascii_alphanumeric()))
    }
}
