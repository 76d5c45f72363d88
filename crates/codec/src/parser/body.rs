//! A call from its header on. Whichever way the family writes arguments, they come out as JSON text.

use super::{elements::ElementReader, envelope::EnvelopeReader, quoting::JsonPlace};
use crate::{Tool, ToolCall, family::Marker};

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
    Elements(ElementReader),
}

pub(super) struct Body {
    pub(super) call: ToolCall,
    pub(super) reader: Reader,
}

impl Body {
    pub(super) fn text(&mut self, text: &str, tools: &[Tool]) {
        let json = &mut self.call.arguments;
        match &mut self.reader {
            Reader::Json(reader) => reader.text(text, json),
            Reader::Envelope(reader) => {
                if let Some(name) = reader.text(text, json) {
                    self.call.name = declared(name, tools).unwrap_or_default();
                }
            }
            // Models that write elements now and then write JSON in their place.
            Reader::Elements(reader) if reader.is_blank() && text.trim_start().starts_with('{') => {
                self.reader = Reader::Json(JsonReader::default());
                self.text(text.trim_start(), tools);
            }
            Reader::Elements(reader) => reader.text(text, json),
        }
    }

    /// A shortcut for [`Self::text`] within a JSON object. Returns whether it applied.
    #[inline]
    pub(super) fn append(&mut self, text: &str) -> bool {
        let Reader::Json(JsonReader { place, is_object: Some(true), .. }) = &mut self.reader else {
            return false;
        };
        place.advance(text);
        self.call.arguments.push_str(text);
        true
    }

    pub(super) fn marker(&mut self, marker: Marker, spelling: &str, tools: &[Tool]) -> Step {
        use Marker::{
            ArgumentsOpen, CallClose, CallOpen, MessageClose, MessageOpen, SectionClose, SectionOpen,
            TurnClose, Wrapper,
        };

        let (place, is_envelope) = match &mut self.reader {
            Reader::Elements(reader) => return reader.marker(marker, spelling, &mut self.call.arguments),
            Reader::Json(reader) => (reader.place, false),
            Reader::Envelope(reader) => (reader.place, true),
        };
        match marker {
            _ if place != JsonPlace::Outside => self.text(spelling, tools),
            CallClose => return Step::Closed,
            SectionClose if is_envelope => return Step::Closed,
            CallOpen | SectionOpen | SectionClose | MessageOpen | MessageClose | TurnClose => {
                return Step::Abandoned;
            }
            ArgumentsOpen if self.call.arguments.is_empty() && self.is_before_arguments() => {}
            Wrapper => {}
            _ => self.text(spelling, tools),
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

    /// The closed call, and whether the markup around its arguments was in order.
    pub(super) fn finish(mut self) -> (ToolCall, bool) {
        let json = &mut self.call.arguments;
        let is_in_order = match self.reader {
            Reader::Json(reader) => {
                reader.finish(json);
                true
            }
            Reader::Envelope(reader) => reader.finish(json),
            Reader::Elements(reader) => reader.finish(json),
        };
        (self.call, is_in_order)
    }
}

/// The name, if it is one of `tools`. With none declared, any name is taken as it stands.
pub(super) fn declared(name: String, tools: &[Tool]) -> Option<String> {
    (tools.is_empty() || tools.iter().any(|tool| tool.name() == name)).then_some(name)
}

/// Reads JSON arguments. Those that are no object are held back, since they may yet be decoded into one.
#[derive(Default)]
pub(super) struct JsonReader {
    place: JsonPlace,
    is_object: Option<bool>,
    held: String,
}

impl JsonReader {
    pub(super) fn text(&mut self, text: &str, json: &mut String) {
        self.place.advance(text);
        let visible = if self.is_object.is_some() { text } else { text.trim_start() };
        json.push_str(&text[..text.len() - visible.len()]);
        self.is_object = self.is_object.or(visible.chars().next().map(|first| first == '{'));
        if self.is_object == Some(true) { json } else { &mut self.held }.push_str(visible);
    }

    pub(super) fn is_blank(&self) -> bool {
        self.is_object.is_none()
    }

    pub(super) fn finish(self, json: &mut String) {
        json.push_str(&self.held);
    }
}
