//! Headers of messages, in families whose turn is a series of them.

use super::{LONGEST_GAP, Machine, State};
use crate::{
    family::{Marker, Opening},
    parser::recording::Found,
};

impl Machine {
    /// Whether the output so far could be the rest of the header that the prompt began, or a server's plain text.
    pub(super) fn is_before_any_marker(&self) -> bool {
        matches!(self.state, State::Message)
            && !self.family.0.markers().iter().any(|(spelling, _)| self.held.text().contains(spelling))
    }

    pub(super) fn text_in_message_header(&mut self, text: &str) {
        self.hold_text(text);
        if self.opening().is_none() || self.gap().len() > LONGEST_GAP || text.contains(['`', '\n']) {
            self.release();
        }
    }

    pub(super) fn marker_in_message_header(&mut self, found: Found) {
        match found.marker {
            Marker::MessageOpen if self.held.len() == 0 => self.hold_marker(State::Message, found),
            Marker::MessageOpen => self.text_in_message_header(found.spelling),
            Marker::ArgumentsOpen if self.begin_message() => self.record_marker(found),
            Marker::ArgumentsOpen => {
                self.release();
                self.write(found.spelling);
            }
            _ => {
                self.end_message_header();
                self.marker(found);
            }
        }
    }

    /// Returns whether the header was markup.
    fn begin_message(&mut self) -> bool {
        let is_due =
            self.follows_message() || self.prose.is_after_markup() || self.prose.reading.in_reasoning;
        match self.opening() {
            Some(Opening::Call(header)) => {
                let header = header.into();
                self.begin_call_message();
                self.begin_candidate();
                self.open_body(header);
            }
            Some(opening @ (Opening::Reasoning | Opening::Answer))
                if is_due && !self.evidence().place.is_quoted() =>
            {
                let is_reasoning = opening == Opening::Reasoning;
                self.prose.begin_message(is_reasoning);
                self.end_markup();
            }
            _ => return false,
        }
        true
    }

    /// Ends a header that no message followed.
    pub(super) fn end_message_header(&mut self) {
        if matches!(self.opening(), Some(Opening::Call(_))) {
            self.begin_call_message();
            self.end_without_call();
        } else if self.is_before_any_marker() || self.opening() == Some(Opening::Unknown) {
            self.release();
        } else {
            self.end_markup();
        }
    }

    /// Only after the end of a message does a call begin afresh. Within one, it may be a sketch or an example.
    fn begin_call_message(&mut self) {
        self.restart_at = self.held_at;
        if !self.follows_message() {
            return;
        }
        self.prose.begin_message(false);
        // Should the call be text, the marker that ended the message before it is not.
        let close = self.family.spelling(Marker::MessageClose).unwrap_or_default();
        let header = self.held.text()[close.len()..].to_owned();
        self.held.clear();
        self.held.push_text(&header);
        self.begin_gap();
    }

    /// Whether the held markup begins by closing a message.
    fn follows_message(&self) -> bool {
        let close = self.family.spelling(Marker::MessageClose);
        close.is_some_and(|close| self.held.text().starts_with(close)) && !self.evidence().place.is_quoted()
    }

    fn opening(&self) -> Option<Opening<'_>> {
        // Only a marker makes an unknown word a channel.
        let first_word = self.gap().split(|c: char| c == '<' || c.is_whitespace()).next()?;
        if self.gap_start == 0 && self.family.0.read_message_header(first_word) == Some(Opening::Unknown) {
            return None;
        }
        self.family.0.read_message_header(self.gap())
    }
}
