//! A call from its header on. Whichever way the family writes arguments, they come out as JSON text.

use super::{
    elements::ElementReader,
    envelope::EnvelopeReader,
    json::{JsonPlace, JsonReader},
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
    Envelope(EnvelopeReader),
    Elements(Box<ElementReader>),
}

pub(super) struct Body {
    pub(super) call: ToolCall,
    pub(super) reader: Reader,
}

impl Body {
    pub(super) fn text(&mut self, text: &str) {
        let json = &mut self.call.arguments;
        match &mut self.reader {
            Reader::Json(reader) => reader.text(text, json),
            Reader::Envelope(reader) => {
                if let Some(name) = reader.text(text, json) {
                    self.call.name = name;
                }
            }
            // Models that write elements now and then write JSON in their place.
            Reader::Elements(reader) if reader.is_blank() && text.trim_start().starts_with('{') => {
                self.reader = Reader::Json(JsonReader::default());
                self.text(text.trim_start());
            }
            Reader::Elements(reader) => reader.text(text, json),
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
            Reader::Json(reader) => reader.place,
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
            Reader::Json(reader) => reader.is_blank(),
            Reader::Envelope(reader) => reader.is_before_arguments(),
            Reader::Elements(reader) => reader.is_blank(),
        }
    }

    /// Whether words stand outside the arguments, so that the call cannot be sound.
    pub(super) fn is_followed_by_prose(&self) -> bool {
        match &self.reader {
            Reader::Json(reader) => reader.is_followed_by_prose(&self.call.arguments),
            Reader::Envelope(reader) => reader.is_followed_by_prose(),
            Reader::Elements(reader) => reader.has_stray_text(),
        }
    }

    /// Whether prose follows the arguments, given that the call never closes.
    pub(super) fn may_run_into_prose(&self) -> bool {
        self.is_followed_by_prose() || self.elements().is_some_and(ElementReader::has_text_after_closer)
    }

    /// Whether the tags that close the call could be a quotation within its last value.
    pub(super) fn may_quote_its_end(&self) -> bool {
        self.elements().is_some_and(ElementReader::has_value)
    }

    /// Whether the call is whole without a closing marker.
    pub(super) fn closes_itself(&self) -> bool {
        self.elements().is_some_and(ElementReader::closes_itself)
    }

    fn elements(&self) -> Option<&ElementReader> {
        if let Reader::Elements(reader) = &self.reader { Some(reader) } else { None }
    }

    /// The closed call, and how the markup around its arguments was written.
    pub(super) fn finish(mut self) -> (ToolCall, Form) {
        let json = &mut self.call.arguments;
        let form = match self.reader {
            Reader::Json(reader) => {
                reader.finish(json);
                Form::Sound
            }
            Reader::Envelope(reader) => reader.finish(json),
            Reader::Elements(reader) => reader.finish(json),
        };
        (self.call, form)
    }
}
