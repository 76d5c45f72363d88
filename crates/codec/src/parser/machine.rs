//! The state machine that tells markup from text.
//!
//! A marker in prose may be a quotation, so it is held until what follows settles that: a call header
//! makes it markup, and anything else releases it as text.

use std::mem::take;

use super::{
    CallReading, Reading, Start,
    prose::Prose,
    quoting::{Fence, JsonPlace},
    reading::{NAMELESS, UNCLOSED, settle_arguments},
    scanner::Piece,
};
use crate::{Family, FaultKind, Tool, ToolCall, family::Marker};

/// More visible characters than this between two markers are prose, not a header or stray filler.
const LONGEST_GAP: usize = 256;

#[derive(Debug)]
enum State {
    Prose,
    /// After a section's opening marker, or between its calls.
    Section,
    Header,
    Arguments(ToolCall, JsonPlace),
    /// After a closing marker that is markup only if no text follows it.
    Trailing,
    /// After a call marker in a code fence: an example if the fence closes, and a call if it never does.
    Fenced(Fence, Vec<Deferred>),
    /// The server ran past the end of the turn. The rest is not this turn's.
    Over,
}

/// A marker held back in a fence: its meaning and spelling, and its places in `held` and among the ids.
#[derive(Debug)]
struct Deferred(Marker, &'static str, usize, usize);

pub(super) struct Machine {
    pub(super) prose: Prose,
    /// The number of ids read, counting the one being read.
    pub(super) position: usize,
    family: Family,
    tools: Vec<Tool>,
    state: State,
    /// Markers and text that are not yet known to be markup.
    held: String,
    /// Where the text after the last held marker begins, and how many visible characters it has.
    gap_start: usize,
    gap_visible: usize,
    /// Whether a section marker stands open, and whether it has had a call.
    in_section: bool,
    committed: bool,
    /// Whether text stood before the held call marker, as it does in a sentence that names several markers.
    after_filler: bool,
    restart_at: usize,
    honour_fences: bool,
}

impl Machine {
    pub(super) fn new(family: Family, start: Start, tools: &[Tool]) -> Self {
        Self {
            prose: Prose::new(start),
            position: 0,
            family,
            tools: tools.to_vec(),
            state: State::Prose,
            held: String::new(),
            gap_start: 0,
            gap_visible: 0,
            in_section: false,
            committed: false,
            after_filler: false,
            restart_at: 0,
            honour_fences: true,
        }
    }

    pub(super) fn read(&mut self, piece: Piece<'_>) {
        match piece {
            Piece::Text(text) => self.text(text),
            Piece::Marker(marker, spelling) => self.marker(marker, spelling),
        }
    }

    pub(super) fn is_in_prose(&self) -> bool {
        matches!(self.state, State::Prose | State::Trailing | State::Section)
    }

    /// The markers that lead from here to a call's header.
    pub(super) fn path_to_header(&self) -> &'static [Marker] {
        match self.state {
            State::Header => &[],
            State::Section => &[Marker::CallOpen],
            _ if self.prose.reading.in_reasoning => {
                &[Marker::ThinkClose, Marker::SectionOpen, Marker::CallOpen]
            }
            _ => &[Marker::SectionOpen, Marker::CallOpen],
        }
    }

    pub(super) fn is_in_markup(&self) -> bool {
        !matches!(self.state, State::Prose)
    }

    pub(super) fn open_call(&self) -> Option<&ToolCall> {
        if let State::Arguments(call, _) = &self.state { Some(call) } else { None }
    }

    fn text(&mut self, text: &str) {
        match &mut self.state {
            State::Prose => self.prose.write(text),
            State::Arguments(call, place) => {
                place.advance(text);
                call.arguments.push_str(text);
            }
            State::Section | State::Trailing => {
                self.hold_text(text);
                let longest = if matches!(self.state, State::Trailing) { 0 } else { LONGEST_GAP };
                if self.gap_visible > longest || text.contains('`') {
                    self.release();
                }
            }
            State::Header => {
                let (header, rest) = text.split_at(text.find('{').unwrap_or(text.len()));
                self.hold_text(header);
                if !self.committed && (self.gap_visible > LONGEST_GAP || header.contains('`')) {
                    self.release();
                } else if !rest.is_empty() && self.begin_arguments() {
                    self.note(FaultKind::GrammarVariant, "a call lacked its argument marker");
                }
                if !rest.is_empty() {
                    self.text(rest);
                }
            }
            State::Fenced(fence, _) => {
                self.held.push_str(text);
                if fence.advance(text) {
                    self.release();
                }
            }
            State::Over => {}
        }
    }

    fn marker(&mut self, marker: Marker, spelling: &'static str) {
        use Marker::{
            ArgumentsOpen, CallClose, CallOpen, SectionClose, SectionOpen, ThinkClose, TurnClose, TurnOpen,
        };

        let gap_is_blank = self.gap_visible == 0;
        let gap_is_header = matches!(self.state, State::Section) && !gap_is_blank && self.gap_is_header();
        match (&mut self.state, marker) {
            (State::Prose, _) => self.marker_in_prose(marker, spelling),
            (State::Over, _) => {}
            (State::Fenced(fence, deferred), _) => {
                fence.advance(spelling);
                deferred.push(Deferred(marker, spelling, self.held.len(), self.position));
                self.held.push_str(spelling);
            }

            (State::Arguments(_, JsonPlace::Outside), CallClose) => self.end_call(true),
            (State::Arguments(_, JsonPlace::Outside), CallOpen | SectionOpen | SectionClose | TurnClose) => {
                self.end_call(false);
                self.marker(marker, spelling);
            }
            (State::Arguments(call, _), ArgumentsOpen) if call.arguments.is_empty() => {}
            (State::Arguments(..), _) => self.text(spelling),

            (State::Header, CallOpen) if gap_is_blank => self.hold_marker(State::Header, spelling),
            // Within a section's own markers, even nonsense is a header.
            (State::Header, ArgumentsOpen) if self.in_section && !self.after_filler => self.commit(),
            (State::Header, _) => {
                if !self.begin_arguments() || marker != ArgumentsOpen {
                    self.marker(marker, spelling);
                }
            }

            (State::Section, CallOpen) => {
                self.after_filler = !gap_is_blank;
                self.hold_marker(State::Header, spelling);
            }
            (State::Section, ArgumentsOpen) if gap_is_header => {
                self.note(FaultKind::GrammarVariant, "a call lacked its opening marker");
                self.begin_arguments();
            }
            (State::Section, SectionOpen) if gap_is_blank => self.hold_marker(State::Section, spelling),
            (State::Section, SectionClose) if gap_is_blank || self.committed => self.discard(),
            (State::Section, ThinkClose) if gap_is_blank => {
                self.prose.close_reasoning();
            }
            (State::Section, TurnClose) if gap_is_blank => {
                self.end_section();
                self.marker(marker, spelling);
            }

            (State::Trailing, TurnOpen) => {
                self.discard();
                self.note(FaultKind::MarkersLeak, "the server ran past the end of the turn");
                self.state = State::Over;
            }
            (State::Trailing, SectionClose | CallClose | TurnClose) => {
                self.hold_marker(State::Trailing, spelling)
            }
            (State::Trailing, _) => {
                self.discard();
                self.marker(marker, spelling);
            }
            (State::Section, _) => {
                self.release();
                self.marker(marker, spelling);
            }
        }
    }

    fn marker_in_prose(&mut self, marker: Marker, spelling: &'static str) {
        match marker {
            Marker::ThinkOpen if self.prose.open_reasoning() => {}
            Marker::ThinkClose if self.prose.close_reasoning() => {}
            Marker::SectionOpen | Marker::CallOpen if self.prose.fence.open && self.honour_fences => {
                self.state = State::Fenced(self.prose.fence, Vec::new());
                self.marker(marker, spelling);
            }
            Marker::SectionOpen => {
                self.in_section = true;
                self.hold_marker(State::Section, spelling);
            }
            Marker::CallOpen => self.hold_marker(State::Header, spelling),
            // With no sentence around it, this is what a server's parser left of a call.
            Marker::ArgumentsOpen if self.prose.is_after_markup() => {
                self.hold_marker(State::Header, "");
                self.begin_arguments();
            }
            Marker::SectionClose | Marker::CallClose if self.prose.is_after_markup() => {}
            Marker::SectionClose | Marker::CallClose | Marker::TurnClose => {
                self.hold_marker(State::Trailing, spelling)
            }
            Marker::ThinkOpen | Marker::ThinkClose | Marker::ArgumentsOpen | Marker::TurnOpen => {
                self.prose.write(spelling);
            }
        }
    }

    /// Commits to a call whose header is the held gap, unless that reads as prose.
    fn begin_arguments(&mut self) -> bool {
        let is_call = self.committed || self.gap_is_header();
        if is_call {
            self.commit()
        } else {
            self.release()
        }
        is_call
    }

    fn commit(&mut self) {
        self.prose.begin_call();
        let id = self.gap().trim().to_owned();
        if id.len() < self.gap().len() {
            self.note(FaultKind::GrammarVariant, "markers were padded with whitespace");
        }
        if self.after_filler {
            self.note(FaultKind::GrammarVariant, "text stood between a section's markers");
        }
        if !self.in_section {
            self.note(FaultKind::GrammarVariant, "a call stood outside a section");
        }
        let name = self.tool_named_by(&id).unwrap_or_default();
        self.discard();
        (self.in_section, self.committed) = (true, true);
        self.state = State::Arguments(ToolCall { id, name, arguments: String::new() }, JsonPlace::Outside);
    }

    fn end_call(&mut self, closed: bool) {
        if let State::Arguments(call, _) = std::mem::replace(&mut self.state, State::Section) {
            self.record(call, closed);
        }
    }

    /// Ends a section whose closing marker never came. If it had no call, one was due.
    fn end_section(&mut self) {
        if !self.committed {
            self.prose.begin_call();
            self.record(ToolCall::default(), false);
        }
        self.discard();
    }

    /// Takes a call that the server parsed, and checks it like one of our own.
    pub(super) fn adopt(&mut self, mut call: ToolCall) {
        if !self.tools.iter().any(|tool| tool.name() == call.name) {
            // Servers' parsers cut names short or leave the whole header in them, but keep the id.
            let named = self.tool_named_by(&call.name).or_else(|| self.tool_named_by(&call.id));
            if named.is_some() {
                self.note(FaultKind::ToolId, "the server misread a call's name");
            }
            call.name = named.unwrap_or_default();
        }
        self.record(call, true);
    }

    fn record(&mut self, mut call: ToolCall, closed: bool) {
        let reading = &mut self.prose.reading;
        let defect = match (closed, call.name.is_empty()) {
            (false, _) => Some(UNCLOSED),
            (true, true) => Some(NAMELESS),
            (true, false) => settle_arguments(&mut call.arguments, &mut reading.repairs).err(),
        };
        reading.calls.push(CallReading { call, defect, restart_at: self.restart_at });
    }

    /// With no tools declared, any name in a regular header is taken as it stands.
    fn tool_named_by(&mut self, header: &str) -> Option<String> {
        let (name, regular) = self.family.0.read_header(header, &self.tools)?;
        if !regular {
            self.note(FaultKind::ToolId, "a call's header was damaged");
        }
        (self.tools.is_empty() || self.tools.iter().any(|tool| tool.name() == name)).then_some(name)
    }

    /// Ends whatever the output left open. Calls of the server's own may still be adopted after this.
    pub(super) fn end_output(&mut self) {
        match std::mem::replace(&mut self.state, State::Prose) {
            State::Fenced(_, deferred) => {
                self.replay(&deferred);
                self.end_output();
            }
            State::Arguments(call, _) => self.record(call, false),
            State::Header => {
                self.begin_arguments();
                self.end_output();
            }
            State::Section if self.gap_visible == 0 => self.end_section(),
            State::Section => self.release(),
            State::Prose | State::Trailing | State::Over => self.discard(),
        }
    }

    pub(super) fn into_reading(self) -> Reading {
        self.prose.finish()
    }

    fn replay(&mut self, deferred: &[Deferred]) {
        let held = take(&mut self.held);
        self.honour_fences = false;
        let mut done = 0;
        for &Deferred(marker, spelling, offset, position) in deferred {
            self.text(&held[done..offset]);
            self.position = position;
            self.marker(marker, spelling);
            done = offset + spelling.len();
        }
        self.text(&held[done..]);
    }

    fn hold_marker(&mut self, state: State, spelling: &str) {
        // Past a real call, markers are never released as text.
        if self.committed {
            self.held.clear();
        } else {
            self.held.push_str(spelling);
        }
        (self.gap_start, self.gap_visible) = (self.held.len(), 0);
        self.restart_at = self.position;
        self.state = state;
    }

    fn hold_text(&mut self, text: &str) {
        self.held.push_str(text);
        self.gap_visible += text.chars().filter(|c| !c.is_whitespace()).count();
    }

    fn gap(&self) -> &str {
        &self.held[self.gap_start..]
    }

    /// Whether the gap could be a call's header, or the start of one, rather than a sentence that goes on.
    fn gap_is_header(&self) -> bool {
        let word = self.gap().trim();
        let is_identifier = word.starts_with(|c: char| c.is_ascii_alphanumeric())
            && word.chars().all(|c| c.is_ascii_alphanumeric() || "_-.:/".contains(c));
        let is_next_word = !self.gap().starts_with(word)
            && word.trim_end_matches(['.', ':']).chars().all(|c| c.is_ascii_alphabetic());
        word.is_empty()
            || (is_identifier && !is_next_word)
            || self.family.0.read_header(word, &self.tools).is_some()
    }

    /// What was held is text.
    fn release(&mut self) {
        self.prose.write(&self.held);
        self.discard();
    }

    /// What was held is markup.
    fn discard(&mut self) {
        self.held.clear();
        (self.gap_start, self.gap_visible) = (0, 0);
        (self.in_section, self.committed, self.after_filler) = (false, false, false);
        self.state = State::Prose;
    }

    fn note(&mut self, kind: FaultKind, detail: &'static str) {
        self.prose.reading.repairs.note(kind, detail);
    }
}
