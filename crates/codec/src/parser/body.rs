//! A call from its header on. Whichever way the family writes arguments, they come out as JSON text.

use super::{
    elements::ElementReader,
    envelope::EnvelopeReader,
    json::{JsonEnd, JsonPlace, JsonReader},
    literal::LiteralReader,
    tree::TreeReader,
    verdict::Form,
};
use crate::{ToolCall, family::Marker};

/// What a marker did to the call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Taken,
    Closed,
    /// The call was left open, and the marker is part of what follows.
    Abandoned,
}

pub(super) enum Reader {
    Json(JsonReader),
    JsonToItsEnd(JsonReader, JsonEnd),
    Envelope(EnvelopeReader),
    Elements(Box<ElementReader>),
    Tree(Box<TreeReader>),
    Literal(Box<LiteralReader>),
}

pub(super) struct Body {
    pub(super) call: ToolCall,
    pub(super) reader: Reader,
}

impl Body {
    pub(super) fn text(&mut self, text: &str) {
        // Models that write elements now and then write JSON in their place.
        let is_in_elements = matches!(self.reader, Reader::Elements(_) | Reader::Tree(_));
        if is_in_elements && self.is_before_arguments() && text.trim_start().starts_with('{') {
            self.reader = Reader::Json(JsonReader::default());
            return self.text(text.trim_start());
        }
        let json = &mut self.call.arguments;
        match &mut self.reader {
            Reader::Json(reader) => reader.text(text, json),
            Reader::JsonToItsEnd(reader, end) => {
                end.advance(text);
                reader.text(text, json);
            }
            Reader::Envelope(reader) => {
                if let Some(name) = reader.text(text, json) {
                    self.call.name = name;
                }
            }
            Reader::Elements(reader) => reader.text(text, json),
            Reader::Tree(reader) => reader.text(text, json),
            Reader::Literal(reader) => reader.text(text, json),
        }
    }

    /// A shortcut for [`Self::text`] within a JSON object. Returns whether it applied.
    #[inline]
    pub(super) fn append(&mut self, text: &str) -> bool {
        match &mut self.reader {
            Reader::Json(reader) if reader.is_in_object() => {
                reader.place.advance(text);
                self.call.arguments.push_str(text);
                true
            }
            _ => false,
        }
    }

    pub(super) fn marker(&mut self, marker: Marker, spelling: &str) -> Step {
        use Marker::{
            ArgumentsOpen, CallClose, CallOpen, MessageClose, MessageOpen, SectionClose, SectionOpen,
            ThinkClose, TurnClose, Wrapper,
        };

        let place = match &mut self.reader {
            Reader::Elements(reader) => return reader.marker(marker, spelling, &mut self.call.arguments),
            Reader::Tree(reader) => return reader.marker(marker, spelling, &mut self.call.arguments),
            Reader::Literal(reader) => return reader.marker(marker, spelling, &mut self.call.arguments),
            Reader::JsonToItsEnd(_, end) if end.is_reached => return Step::Closed,
            Reader::Json(reader) | Reader::JsonToItsEnd(reader, _) => reader.place,
            Reader::Envelope(reader) => reader.place,
        };
        match marker {
            _ if place != JsonPlace::Outside => self.text(spelling),
            CallClose => return Step::Closed,
            SectionClose if matches!(self.reader, Reader::Envelope(_)) => return Step::Closed,
            CallOpen | SectionOpen | SectionClose | MessageOpen | MessageClose | ThinkClose | TurnClose => {
                return Step::Abandoned;
            }
            ArgumentsOpen if self.call.arguments.is_empty() && self.is_before_arguments() => {}
            Wrapper => {}
            _ => self.text(spelling),
        }
        Step::Taken
    }

    pub(super) fn is_before_arguments(&self) -> bool {
        match &self.reader {
            Reader::Json(reader) | Reader::JsonToItsEnd(reader, _) => reader.is_blank(),
            Reader::Envelope(reader) => reader.is_before_arguments(),
            Reader::Elements(reader) => reader.is_blank(),
            Reader::Tree(reader) => reader.is_blank(),
            Reader::Literal(reader) => reader.is_blank(),
        }
    }

    /// Whether words stand outside the arguments, so that the call cannot be sound.
    pub(super) fn is_followed_by_prose(&self) -> bool {
        match &self.reader {
            Reader::Json(reader) | Reader::JsonToItsEnd(reader, _) => {
                reader.is_followed_by_prose(&self.call.arguments)
            }
            Reader::Envelope(reader) => reader.is_followed_by_prose(),
            Reader::Elements(reader) => reader.has_stray_text(),
            Reader::Tree(reader) => reader.has_stray_text(),
            Reader::Literal(reader) => reader.is_followed_by_prose(),
        }
    }

    /// Whether prose follows the arguments, given that the call never closes.
    pub(super) fn may_run_into_prose(&self) -> bool {
        self.is_followed_by_prose() || self.elements().is_some_and(ElementReader::has_text_after_closer)
    }

    /// Whether the tags that close the call could be a quotation within its last value.
    pub(super) fn may_quote_its_end(&self) -> bool {
        match &self.reader {
            Reader::Elements(reader) => reader.has_value(),
            Reader::Tree(reader) => reader.has_value(),
            Reader::Literal(reader) => reader.has_string(),
            Reader::Json(_) | Reader::JsonToItsEnd(..) | Reader::Envelope(_) => false,
        }
    }

    /// Whether the call is whole without a closing marker.
    pub(super) fn closes_itself(&self) -> bool {
        match &self.reader {
            Reader::Elements(reader) => reader.closes_itself(),
            Reader::JsonToItsEnd(_, end) => end.is_reached,
            _ => false,
        }
    }

    /// Where the call ends within `text`, if it ends with its JSON and some of `text` comes after that.
    pub(super) fn end_within(&self, text: &str) -> Option<usize> {
        let Reader::JsonToItsEnd(_, mut end) = self.reader else { return None };
        Some(end.advance(text)).filter(|&length| length < text.len())
    }

    /// More JSON follows the object, so a brace or a quote in it was misplaced. The call stays open.
    pub(super) fn run_past_end(&mut self) {
        if let Reader::JsonToItsEnd(reader, _) = &mut self.reader {
            self.reader = Reader::Json(std::mem::take(reader));
        }
    }

    fn elements(&self) -> Option<&ElementReader> {
        if let Reader::Elements(reader) = &self.reader { Some(reader) } else { None }
    }

    /// The closed call, and how the markup around its arguments was written.
    pub(super) fn finish(mut self) -> (ToolCall, Form) {
        let json = &mut self.call.arguments;
        let form = match self.reader {
            Reader::Json(reader) | Reader::JsonToItsEnd(reader, _) => {
                reader.finish(json);
                Form::Sound
            }
            Reader::Envelope(reader) => reader.finish(json),
            Reader::Elements(reader) => reader.finish(json),
            Reader::Tree(reader) => reader.finish(json),
            Reader::Literal(reader) => reader.finish(),
        };
        (self.call, form)
    }
}
