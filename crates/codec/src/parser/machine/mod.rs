//! The state machine that finds markup in the output.
//!
//! A marker in prose is held until what follows shows whether it begins a call's markup. That markup is then read
//! to its end as a [`Candidate`], and stays held until there is a verdict on it. Most calls have one at their
//! header, and from there go straight to the reading.

mod calls;
mod candidate;
mod markers;
mod messages;
mod rereading;

use std::collections::{HashSet, VecDeque};

use self::candidate::{Candidate, WrittenCall};
use super::{
    Reading, Start,
    body::Body,
    lookahead::{Lookahead, Question},
    names::Tools,
    prose::Prose,
    reading::Identity,
    recording::{Field, Found, Input, Position, Recording},
    scanner::Piece,
    verdict::After,
};
use crate::{Family, FaultKind, ToolCall, family::Marker};

/// More visible characters than this between two markers are prose, not a header or stray filler.
const LONGEST_GAP: usize = 256;

pub(super) enum State {
    Prose,
    /// After a section's opening marker, or between its calls.
    Section,
    Header,
    Arguments(Box<Body>),
    /// After a candidate's markup, until something visible follows it.
    AfterCandidate,
    /// In the header of a message, which may be reasoning, an answer or a call.
    Message,
    /// After a closing marker that is markup only if no text follows it.
    Trailing,
    Lookahead(Box<Lookahead>),
    /// The server ran past the end of the turn. The rest is not this turn's.
    Over,
}

pub(super) struct Machine {
    pub(super) prose: Prose,
    pub(super) tools: Tools,
    pub(super) state: State,
    family: Family,

    /// The number of ids read, counting the one being read.
    ids: usize,
    /// The number of ids before the marker that the scanner is reading.
    ids_before_marker: usize,
    /// Where the latest call would be sampled again.
    restart_at: usize,

    /// Markers and text that are not yet known to be markup.
    held: Recording,
    /// The number of ids before them.
    pub(super) held_at: usize,
    /// Where the text after the last held marker begins, and how many visible characters it has.
    gap_start: usize,
    gap_visible: usize,
    in_section: bool,
    pub(super) section_has_call: bool,
    /// Whether text stood before the held call marker, as it does in a sentence that names several markers.
    after_filler: bool,

    candidate: Option<Candidate>,
    /// A candidate that ended a server's reasoning field. It is a call only if the server has nothing more.
    last_in_reasoning_field: Option<Candidate>,
    /// A call whose closing tags may prove to be part of its last value, and those after it, which would be too.
    unconfirmed: Vec<WrittenCall>,
    /// The calls that ended the reasoning. Models often write them again after it.
    calls_in_reasoning: HashSet<Identity>,
    /// Whether recovery is opening a call.
    expects_call: bool,

    /// What must be read again before any new input, and how many bytes have been.
    to_reread: Vec<Input>,
    reread_bytes: usize,
}

impl Machine {
    pub(super) fn new(family: Family, start: Start, tools: Tools) -> Self {
        Self {
            prose: Prose::new(start, family.layout()),
            tools,
            // Where turns are made of messages, the prompt ends within the first one's header.
            state: if family.has_messages() { State::Message } else { State::Prose },
            family,
            ids: 0,
            ids_before_marker: 0,
            restart_at: 0,
            held: Recording::default(),
            held_at: 0,
            gap_start: 0,
            gap_visible: 0,
            in_section: false,
            section_has_call: false,
            after_filler: false,
            candidate: None,
            last_in_reasoning_field: None,
            unconfirmed: Vec::new(),
            calls_in_reasoning: HashSet::new(),
            expects_call: false,
            to_reread: Vec::new(),
            reread_bytes: 0,
        }
    }

    pub(super) fn read(&mut self, piece: Piece<'_>) {
        match piece {
            Piece::Text("") => {}
            Piece::Text(text) => self.text(text),
            Piece::Marker { marker, spelling, ends_chunk } => {
                let before = self.ids_before_marker;
                let through = if ends_chunk { self.ids } else { before };
                self.marker(Found { marker, spelling, position: Position { before, through } });
            }
        }
        self.catch_up();
    }

    /// The server says that what follows is reasoning, or that it no longer is.
    pub(super) fn read_field(&mut self, field: Field) {
        self.field(field);
        self.catch_up();
    }

    /// Takes text that only lengthens the prose or the arguments being written. Returns whether it was such.
    #[inline]
    pub(super) fn append(&mut self, text: &str) -> bool {
        match &mut self.state {
            State::Prose => self.prose.append(text),
            State::Arguments(body) => self.candidate.is_none() && body.append(text),
            _ => false,
        }
    }

    /// The next id is about to be read. `is_fresh` says that no marker has begun in those before it.
    pub(super) fn count_id(&mut self, is_fresh: bool) {
        if is_fresh {
            self.ids_before_marker = self.ids;
        }
        self.ids += 1;
    }

    pub(super) fn is_in_markup(&self) -> bool {
        !matches!(self.state, State::Prose)
    }

    pub(super) fn is_in_arguments(&self) -> bool {
        matches!(self.state, State::Arguments(_))
    }

    pub(super) fn open_call(&self) -> Option<&ToolCall> {
        match &self.state {
            State::Arguments(body) if self.candidate.is_none() && self.unconfirmed.is_empty() => {
                Some(&body.call)
            }
            _ => None,
        }
    }

    /// The number of calls that have ended so far.
    pub(super) fn call_count(&self) -> usize {
        self.prose.reading.calls.len() + self.unconfirmed.len()
    }

    /// Settles all that is in doubt as the end of the turn would, and takes what follows for a call.
    pub(super) fn expect_call(&mut self) {
        loop {
            match self.state {
                State::Lookahead(_) => self.end_lookahead(),
                State::Arguments(_) if self.candidate.is_some() => self.end_arguments(false),
                State::Section | State::Header if !self.gap_is_header() => self.release(),
                State::AfterCandidate => self.end_candidate(After::Nothing),
                _ => break,
            }
            self.catch_up();
        }
        self.accept_candidate();
        self.confirm_calls();
        self.prose.forget_markdown();
        self.expects_call = true;
    }

    /// Ends whatever the output left open. `server_has_calls` says that a server parsed some of its own.
    pub(super) fn end_output(&mut self, cut: bool, server_has_calls: bool) {
        let after = if server_has_calls {
            After::OtherText
        } else if cut {
            After::Cut
        } else {
            After::Nothing
        };
        loop {
            match self.state {
                State::Lookahead(_) => self.end_lookahead(),
                State::Arguments(_) => self.end_arguments(cut),
                State::Header => {
                    self.begin_arguments();
                }
                State::Message => self.end_message_header(),
                State::Section if self.gap_visible == 0 => self.end_section(),
                State::Section => self.release(),
                State::AfterCandidate => self.end_candidate(after),
                State::Prose | State::Trailing | State::Over => break,
            }
            self.catch_up();
        }
        self.end_reasoning_field(after);
        self.confirm_calls();
    }

    pub(super) fn into_reading(self) -> Reading {
        self.prose.finish()
    }

    /// Reads what was put back. What that puts back in turn comes before the rest of it.
    #[inline]
    fn catch_up(&mut self) {
        if !self.to_reread.is_empty() || self.last_in_reasoning_field.is_some() {
            self.read_backlog();
        }
    }

    fn read_backlog(&mut self) {
        let mut queue = VecDeque::new();
        loop {
            if !self.prose.is_after_markup() {
                self.end_reasoning_field(After::OtherText);
            }
            while let Some(input) = self.to_reread.pop() {
                queue.push_front(input);
            }
            match queue.pop_front() {
                Some(Input::Text(text)) => self.text(&text),
                Some(Input::Marker(found)) => self.marker(found),
                Some(Input::Field(field)) => self.field(field),
                None => return,
            }
        }
    }

    fn text(&mut self, text: &str) {
        if !self.to_reread.is_empty() {
            return self.to_reread.push(Input::Text(text.into()));
        }
        match &mut self.state {
            State::Prose => self.write(text),
            State::Arguments(_) => self.text_in_arguments(text),
            State::Message => self.text_in_message_header(text),
            State::Section | State::Header => self.text_before_arguments(text),
            State::Trailing | State::AfterCandidate => {
                self.hold_text(text);
                if self.gap_visible > 0 {
                    self.release();
                }
            }
            State::Lookahead(lookahead) => {
                if let Some((answer, rest)) = lookahead.text(text) {
                    self.follow_answer(answer);
                    self.text(rest);
                }
            }
            State::Over => {}
        }
    }

    fn text_before_arguments(&mut self, text: &str) {
        let (gap, json) = text.split_at(text.find('{').unwrap_or(text.len()));
        self.hold_text(gap);
        let in_header = matches!(self.state, State::Header);
        // After a real call, even nonsense is a header.
        let must_be_header = in_header && self.section_has_call && self.candidate.is_none();
        if !must_be_header && self.gap_is_prose(gap) {
            self.release();
        } else if json.is_empty() {
            return;
        } else if self.gap_visible == 0 && !self.has_object_after_header() {
            self.begin_envelope();
        } else if !in_header {
            self.hold_text(json);
            if self.gap_is_prose(json) {
                self.release();
            }
            return;
        } else if self.begin_arguments() && self.family.layout().arguments_open != "{" {
            self.note(FaultKind::GrammarVariant, "a call lacked its argument marker");
        }
        if !json.is_empty() {
            self.text(json);
        }
    }

    /// Whether the gap, which `latest` ends, can be neither a header nor stray filler.
    fn gap_is_prose(&self, latest: &str) -> bool {
        self.gap_visible > LONGEST_GAP || latest.contains('`')
    }

    fn field(&mut self, field: Field) {
        if let State::Lookahead(lookahead) = &mut self.state {
            if let Some(answer) = lookahead.field(field) {
                self.follow_answer(answer);
            }
            return;
        }
        match self.state {
            // A call may straddle the two fields. Prose does not.
            State::Arguments(_) => return self.field_in_arguments(field),
            State::Header if !self.gap_is_header() || self.is_mid_sentence() => self.release(),
            State::Section if self.gap_visible > 0 || self.is_mid_sentence() => self.release(),
            State::Message if self.is_before_any_marker() => self.release(),
            State::Trailing if self.is_mid_sentence() => self.release(),
            State::Header | State::Message => return,
            _ => {}
        }
        if !self.to_reread.is_empty() {
            return self.to_reread.push(Input::Field(field));
        }
        if field == Field::Reasoning {
            self.end_reasoning_field(After::OtherText);
        }
        self.set_candidate_aside(field);
        self.prose.follow_server(field == Field::Reasoning);
    }

    /// Writes prose, unless it may be the rest of the last call's value.
    fn write(&mut self, text: &str) {
        if !self.unconfirmed.is_empty() && !text.trim_start().is_empty() {
            if self.look_ahead(Question::IsRestOfValue) {
                return self.text(text);
            }
            self.confirm_calls();
        }
        self.prose.write(text);
    }

    fn has_object_after_header(&self) -> bool {
        self.family.layout().arguments.is_object_after_header()
    }

    fn has_sections(&self) -> bool {
        self.family.spelling(Marker::SectionOpen).is_some()
    }

    fn hold_marker(&mut self, state: State, found: Found) {
        if self.held.len() == 0 || self.candidate.is_some() {
            self.held_at = found.position.before;
        }
        // Past a real call, markers are never released as text.
        if self.section_has_call && self.candidate.is_none() {
            self.held.clear();
        } else {
            self.held.push_marker(found);
        }
        self.begin_gap();
        self.restart_at = found.position.through;
        self.state = state;
    }

    fn hold_text(&mut self, text: &str) {
        self.held.push_text(text);
        self.gap_visible += text.chars().filter(|c| !c.is_whitespace()).count();
    }

    fn begin_gap(&mut self) {
        self.gap_start = self.held.len();
        self.gap_visible = 0;
    }

    /// The text since the last held marker.
    pub(super) fn gap(&self) -> &str {
        &self.held.text()[self.gap_start..]
    }

    /// What was held is text, apart from any candidate in it that proves to be a call.
    fn release(&mut self) {
        if let Some(candidate) = &self.candidate {
            let after = After::of(&self.held.text()[candidate.end..]);
            return self.end_candidate(after);
        }
        let held = std::mem::take(&mut self.held);
        self.end_markup();
        self.write(held.text());
    }

    /// What was held is markup, and no more of it is due.
    fn end_markup(&mut self) {
        self.absorb_held();
        self.in_section = false;
        self.section_has_call = false;
        self.after_filler = false;
        self.state = if self.candidate.is_some() { State::AfterCandidate } else { State::Prose };
    }

    /// What was held is markup: a candidate's, if there is one.
    fn absorb_held(&mut self) {
        match &mut self.candidate {
            Some(candidate) => candidate.end = self.held.len(),
            None => self.held.clear(),
        }
        self.begin_gap();
    }

    fn note(&mut self, kind: FaultKind, detail: &'static str) {
        self.repairs().note(kind, detail);
    }
}
