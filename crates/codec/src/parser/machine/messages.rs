//! Headers of messages, in families whose turn is a series of them.

use super::{LONGEST_GAP, Machine, State};
use crate::{
    ToolCall,
    family::{Marker, Opening},
};

impl Machine {
    /// Whether the output so far could be the rest of the header that the prompt began, or a server's plain text.
    pub(super) fn is_before_any_marker(&self) -> bool {
        matches!(self.state, State::Message)
            && !self.family.0.markers().iter().any(|(spelling, _)| self.held.contains(spelling))
    }

    pub(super) fn text_in_message_header(&mut self, text: &str) {
        self.hold_text(text);
        if self.gap().len() > LONGEST_GAP || text.contains(['`', '\n']) || self.opening().is_none() {
            self.release();
        }
    }

    pub(super) fn marker_in_message_header(&mut self, marker: Marker, spelling: &'static str) {
        match marker {
            Marker::MessageOpen if self.held.is_empty() => self.hold_marker(State::Message, spelling),
            Marker::MessageOpen => self.text_in_message_header(spelling),
            Marker::ArgumentsOpen if self.begin_message() => {}
            Marker::ArgumentsOpen => {
                self.release();
                self.prose.write(spelling);
            }
            _ => {
                self.end_message_header();
                self.marker(marker, spelling);
            }
        }
    }

    /// Returns whether the header was markup.
    fn begin_message(&mut self) -> bool {
        let after_close =
            self.family.spelling(Marker::MessageClose).is_some_and(|close| self.held.starts_with(close));
        let is_due = after_close || self.prose.is_after_markup() || self.prose.reading.in_reasoning;
        match self.opening() {
            Some(Opening::Call(header)) => {
                let header = header.into();
                self.prose.begin_message(false);
                self.restart_at = self.held_at;
                self.open_body(header);
            }
            Some(opening) if is_due => {
                let is_reasoning = opening == Opening::Reasoning;
                self.prose.begin_message(is_reasoning);
                self.discard();
            }
            _ => return false,
        }
        true
    }

    /// Ends a header that no message followed.
    pub(super) fn end_message_header(&mut self) {
        self.state = State::Message;
        if matches!(self.opening(), Some(Opening::Call(_))) {
            self.prose.begin_message(false);
            self.restart_at = self.held_at;
            self.record(ToolCall::default(), false, true);
        } else if self.is_before_any_marker() {
            return self.release();
        }
        self.discard();
    }

    fn opening(&self) -> Option<Opening<'_>> {
        self.family.0.read_message_header(self.gap())
    }
}
