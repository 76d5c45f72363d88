//! The state machine that tells markup from text.
//!
//! A marker in prose may be a quotation, so it is held until what follows settles that: a call header
//! makes it markup, and anything else releases it as text.

mod calls;
mod messages;

use std::mem::take;

use super::{
    Reading, Start,
    body::{Body, Step},
    prose::Prose,
    quoting::Fence,
    scanner::Piece,
};
use crate::{
    Family, FaultKind, Tool, ToolCall,
    family::{Arguments, Marker},
};

/// More visible characters than this between two markers are prose, not a header or stray filler.
const LONGEST_GAP: usize = 256;

pub(super) enum State {
    Prose,
    /// After a section's opening marker, or between its calls.
    Section,
    Header,
    Arguments(Box<Body>),
    /// In the header of a message, which may be reasoning, an answer or a call.
    Message,
    /// After a closing marker that is markup only if no text follows it.
    Trailing,
    /// After a call marker in a code fence: an example if the fence closes, and a call if it never does.
    Fenced(Fence, Vec<Deferred>),
    /// The server ran past the end of the turn. The rest is not this turn's.
    Over,
}

/// A marker held back in a fence: its meaning and spelling, and its places in `held` and among the ids.
pub(super) struct Deferred(Marker, &'static str, usize, Position);

/// Where a marker stands among the ids.
#[derive(Clone, Copy, Default)]
struct Position {
    /// The number of ids that hold none of it.
    before: usize,
    /// The number of ids that end with it. If the last goes on past it, the same as `before`.
    through: usize,
}

pub(super) struct Machine {
    pub(super) prose: Prose,
    pub(super) tools: Vec<Tool>,
    pub(super) state: State,
    family: Family,
    /// The number of ids read, counting the one being read.
    ids: usize,
    /// That of the marker being read.
    position: Position,
    /// Markers and text that are not yet known to be markup.
    held: String,
    /// The number of ids before them.
    pub(super) held_at: usize,
    /// Where the text after the last held marker begins, and how many visible characters it has.
    gap_start: usize,
    gap_visible: usize,
    /// Whether a section marker stands open, and whether it has had a call.
    in_section: bool,
    pub(super) committed: bool,
    /// Whether text stood before the held call marker, as it does in a sentence that names several markers.
    after_filler: bool,
    restart_at: usize,
    honour_fences: bool,
}

impl Machine {
    pub(super) fn new(family: Family, start: Start, tools: &[Tool]) -> Self {
        Self {
            prose: Prose::new(start, family.layout().framing),
            ids: 0,
            position: Position::default(),
            family,
            tools: tools.to_vec(),
            // Where turns are made of messages, the prompt ends within the first one's header.
            state: if family.spelling(Marker::MessageOpen).is_some() { State::Message } else { State::Prose },
            held: String::new(),
            held_at: 0,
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
            Piece::Marker(marker, spelling, ends_id) => {
                self.position.through = if ends_id { self.ids } else { self.position.before };
                self.marker(marker, spelling);
            }
        }
    }

    /// Takes text that only lengthens the prose or the arguments being written. Returns whether it was such.
    #[inline]
    pub(super) fn append(&mut self, text: &str) -> bool {
        match &mut self.state {
            State::Prose => self.prose.append(text),
            State::Arguments(body) => body.append(text),
            _ => false,
        }
    }

    /// The next id is about to be read. `is_fresh` says that no marker has begun in those before it.
    pub(super) fn count_id(&mut self, is_fresh: bool) {
        if is_fresh {
            self.position.before = self.ids;
        }
        self.ids += 1;
    }

    pub(super) fn is_in_prose(&self) -> bool {
        matches!(self.state, State::Prose | State::Trailing | State::Section) || self.is_before_any_marker()
    }

    /// The server says that what follows is reasoning, or that it no longer is.
    pub(super) fn follow_server(&mut self, reasoning: bool) {
        if self.is_before_any_marker() {
            self.release();
        }
        self.prose.follow_server(reasoning);
    }

    pub(super) fn is_in_markup(&self) -> bool {
        !matches!(self.state, State::Prose)
    }

    pub(super) fn open_call(&self) -> Option<&ToolCall> {
        if let State::Arguments(body) = &self.state { Some(&body.call) } else { None }
    }

    fn text(&mut self, text: &str) {
        match &mut self.state {
            State::Prose => self.prose.write(text),
            State::Arguments(body) => body.text(text, &self.tools),
            State::Message => self.text_in_message_header(text),
            State::Trailing => {
                self.hold_text(text);
                if self.gap_visible > 0 {
                    self.release();
                }
            }
            State::Section | State::Header => {
                let (gap, rest) = text.split_at(text.find('{').unwrap_or(text.len()));
                self.hold_text(gap);
                let in_header = matches!(self.state, State::Header);
                if !(in_header && self.committed) && (self.gap_visible > LONGEST_GAP || gap.contains('`')) {
                    self.release();
                } else if rest.is_empty() {
                } else if self.gap_visible == 0 && !self.has_json_after_header() {
                    self.commit_to_envelope();
                } else if !in_header {
                    return self.filler(rest);
                } else if self.begin_arguments() {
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

    /// Holds text between a section's markers, until there is too much of it.
    fn filler(&mut self, text: &str) {
        self.hold_text(text);
        if self.gap_visible > LONGEST_GAP || text.contains('`') {
            self.release();
        }
    }

    fn marker(&mut self, marker: Marker, spelling: &'static str) {
        use Marker::{
            ArgumentsOpen, CallClose, CallOpen, MessageClose, MessageOpen, SectionClose, SectionOpen,
            ThinkClose, TurnClose, TurnOpen,
        };

        let gap_is_blank = self.gap_visible == 0;
        let gap_is_header = matches!(self.state, State::Section) && !gap_is_blank && self.gap_is_header();
        // Prompts teach these families "within <tool_call></tool_call> tags", and their models say it back.
        let may_be_quoted_pair = gap_is_blank && !self.committed && !self.has_json_after_header();
        let gap_is_block = matches!(self.state, State::Header) && self.gap_is_block();
        match (&mut self.state, marker) {
            (State::Prose, _) => self.marker_in_prose(marker, spelling),
            (State::Over, _) => {}
            (State::Fenced(fence, deferred), _) => {
                fence.advance(spelling);
                deferred.push(Deferred(marker, spelling, self.held.len(), self.position));
                self.held.push_str(spelling);
            }

            (State::Arguments(body), _) => match body.marker(marker, spelling, &self.tools) {
                Step::Taken => {}
                Step::Closed => {
                    self.end_call(true);
                    if marker != CallClose {
                        self.marker(marker, spelling);
                    }
                }
                Step::Abandoned => {
                    self.end_call(false);
                    self.marker(marker, spelling);
                }
            },
            (State::Message, _) => self.marker_in_message_header(marker, spelling),

            (State::Header, CallClose) | (State::Section, SectionClose) if may_be_quoted_pair => {
                self.hold_marker(State::Trailing, spelling);
            }
            (State::Header, CallOpen) if gap_is_blank => self.hold_marker(State::Header, spelling),
            // Within a section's own markers, even nonsense is a header.
            (State::Header, ArgumentsOpen) if self.in_section && !self.after_filler => self.commit(),
            // So is whatever fills a call, if it is no sentence.
            (State::Header, CallClose) if gap_is_block => {
                self.commit();
                self.marker(marker, spelling);
            }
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
            (State::Section, MessageClose | TurnClose) if gap_is_blank => {
                self.end_section();
                self.marker(marker, spelling);
            }

            (State::Trailing, TurnOpen) => {
                self.discard();
                self.note(FaultKind::MarkersLeak, "the server ran past the end of the turn");
                self.state = State::Over;
            }
            (State::Trailing, SectionClose | CallClose | MessageClose | TurnClose) => {
                self.hold_marker(State::Trailing, spelling)
            }
            (State::Trailing, MessageOpen) => self.hold_marker(State::Message, spelling),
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
            Marker::AnswerOpen if self.prose.open_answer() => {}
            _ if self.is_in_fence(marker) => {
                self.state = State::Fenced(self.prose.fence, Vec::new());
                self.marker(marker, spelling);
            }
            Marker::SectionOpen => {
                self.in_section = true;
                self.hold_marker(State::Section, spelling);
            }
            Marker::CallOpen => self.hold_marker(State::Header, spelling),
            Marker::MessageOpen => self.hold_marker(State::Message, spelling),
            // With no sentence around it, this is what a server's parser left of a call.
            Marker::ArgumentsOpen if self.prose.is_after_markup() => {
                self.hold_marker(State::Header, "");
                self.begin_arguments();
            }
            Marker::SectionClose | Marker::CallClose if self.prose.is_after_markup() => {}
            Marker::SectionClose | Marker::CallClose | Marker::MessageClose | Marker::TurnClose => {
                self.hold_marker(State::Trailing, spelling)
            }
            _ => self.prose.write(spelling),
        }
    }

    /// Whether this marker would begin an example in a code fence.
    fn is_in_fence(&self, marker: Marker) -> bool {
        let opens = match marker {
            Marker::SectionOpen | Marker::CallOpen => true,
            // Like `</think>`, these end the reasoning wherever they stand in it.
            Marker::MessageOpen | Marker::MessageClose => !self.prose.reading.in_reasoning,
            _ => false,
        };
        opens && self.prose.fence.open && self.honour_fences
    }

    fn has_json_after_header(&self) -> bool {
        matches!(self.family.layout().arguments, Arguments::Json)
    }

    /// Takes a code fence that is still open never to close, so that a call in it is no example.
    pub(super) fn give_up_fences(&mut self) {
        self.honour_fences = false;
        if let State::Fenced(_, deferred) = &mut self.state {
            let deferred = take(deferred);
            self.state = State::Prose;
            self.replay(&deferred);
        }
    }

    /// Ends whatever the output left open. Calls of the server's own may still be adopted after this.
    pub(super) fn end_output(&mut self, cut: bool) {
        match std::mem::replace(&mut self.state, State::Prose) {
            State::Fenced(_, deferred) => {
                self.replay(&deferred);
                self.end_output(cut);
            }
            State::Arguments(body) => {
                let closed = !cut && self.family.layout().call_ends_turn && !body.is_before_arguments();
                self.record_body(*body, closed);
            }
            State::Header => {
                self.begin_arguments();
                self.end_output(cut);
            }
            State::Message => self.end_message_header(),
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
        if self.held.is_empty() {
            self.held_at = self.position.before;
        }
        // Past a real call, markers are never released as text.
        if self.committed {
            self.held.clear();
        } else {
            self.held.push_str(spelling);
        }
        (self.gap_start, self.gap_visible) = (self.held.len(), 0);
        self.restart_at = self.position.through;
        self.state = state;
    }

    fn hold_text(&mut self, text: &str) {
        self.held.push_str(text);
        self.gap_visible += text.chars().filter(|c| !c.is_whitespace()).count();
    }

    /// The text since the last held marker.
    pub(super) fn gap(&self) -> &str {
        &self.held[self.gap_start..]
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
