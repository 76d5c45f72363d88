//! Reads arguments that are written as elements, and writes them as a JSON object.
//!
//! Values are not escaped, so one may hold its own closing tag. That tag ends the value only if the next
//! argument's tag or the end of the call follows it.

use std::mem::take;

use serde_json::Value;

use super::{body::Step, value::ValueWriter};
use crate::{
    Tool,
    family::{Elements, Marker},
    schema::Allowed,
};

/// More bytes than this after an opening marker are not a tag.
const LONGEST_TAG: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Place {
    /// Before the first element, or after a closing tag.
    Between,
    /// In a tag, whose text begins at this offset of `held`.
    Tag(usize),
    Value,
}

pub(super) struct ElementReader {
    syntax: &'static Elements,
    tool: Option<Tool>,
    place: Place,
    /// The latest value, which stays open until what follows its closing tag confirms that.
    value: Option<ValueWriter>,
    /// The closing tag and all since, which may yet be part of the value.
    held: String,
    /// Whether the value has had no text yet, and whether a newline at its end is being held back.
    at_start: bool,
    newline_held: bool,
    /// Whether text stood outside the elements.
    has_stray_text: bool,
}

impl ElementReader {
    pub(super) fn new(syntax: &'static Elements, tool: Option<Tool>) -> Self {
        Self {
            syntax,
            tool,
            place: Place::Between,
            value: None,
            held: String::new(),
            at_start: false,
            newline_held: false,
            has_stray_text: false,
        }
    }

    /// Whether nothing but whitespace has been read.
    pub(super) fn is_blank(&self) -> bool {
        self.place == Place::Between && self.value.is_none() && !self.has_stray_text
    }

    pub(super) fn text(&mut self, mut text: &str, json: &mut String) {
        while !text.is_empty() {
            match self.place {
                Place::Value => return self.write(text, json),
                Place::Between => {
                    self.held.push_str(text);
                    return if text.trim().is_empty() {
                    } else {
                        self.release(json)
                    };
                }
                Place::Tag(start) => {
                    let part;
                    (part, text) = text.split_at(text.find('>').map_or(text.len(), |at| at + 1));
                    self.held.push_str(part);
                    if self.held.len() - start > LONGEST_TAG {
                        self.release(json);
                    } else if self.held[start..].ends_with(self.syntax.tag_end) {
                        self.end_tag(start, json);
                    }
                }
            }
        }
    }

    pub(super) fn marker(&mut self, marker: Marker, spelling: &str, json: &mut String) -> Step {
        use Marker::{
            CallClose, CallOpen, KeyOpen, SectionClose, SectionOpen, TurnClose, ValueClose, Wrapper,
        };

        match (self.place, marker) {
            (Place::Between, KeyOpen) => {
                self.held.push_str(spelling);
                self.place = Place::Tag(self.held.len());
            }
            (Place::Between, CallClose) => return Step::Closed,
            (Place::Between, CallOpen | SectionOpen | SectionClose | TurnClose) => return Step::Abandoned,
            (Place::Between, Wrapper) if self.is_blank() => {}
            (Place::Value, ValueClose) => {
                self.held.push_str(spelling);
                self.place = Place::Between;
            }
            (Place::Between, ValueClose) if self.value.is_some() => {
                self.release(json);
                return self.marker(marker, spelling, json);
            }
            (Place::Tag(_), KeyOpen | ValueClose | CallClose) => {
                self.release(json);
                return self.marker(marker, spelling, json);
            }
            _ => self.text(spelling, json),
        }
        Step::Taken
    }

    /// Ends a closed call's arguments. Returns whether they were elements and nothing else.
    pub(super) fn finish(self, json: &mut String) -> bool {
        match self.value {
            Some(value) => value.finish(json),
            None => json.push('{'),
        }
        json.push('}');
        !self.has_stray_text
    }

    fn end_tag(&mut self, start: usize, json: &mut String) {
        let tag = &self.held[start..self.held.len() - self.syntax.tag_end.len()];
        let Some(tag) = (self.syntax.read_tag)(tag) else { return self.release(json) };
        match self.value.take() {
            Some(value) => {
                value.finish(json);
                json.push_str(", ");
            }
            None => json.push('{'),
        }
        let schema = self.tool.as_ref().and_then(Tool::parameters).unwrap_or(&Value::Null);
        let allowed = Allowed::for_key(schema, &tag.key);
        json.extend([&Value::from(tag.key).to_string(), ": "]);
        self.value = Some(ValueWriter::new(tag.is_string, &allowed, json));
        self.held.clear();
        (self.place, self.at_start, self.newline_held) = (Place::Value, true, false);
    }

    /// What was held is not markup after all.
    fn release(&mut self, json: &mut String) {
        let held = take(&mut self.held);
        self.write(&held, json);
        self.has_stray_text |= self.value.is_none();
        self.place = if self.value.is_some() { Place::Value } else { Place::Between };
    }

    fn write(&mut self, mut text: &str, json: &mut String) {
        let Some(value) = &mut self.value else { return };
        if self.syntax.pads_values() {
            if take(&mut self.at_start) {
                text = text.strip_prefix('\n').unwrap_or(text);
            }
            if self.newline_held {
                value.write("\n", json);
            }
            self.newline_held = text.ends_with('\n');
            text = &text[..text.len() - usize::from(self.newline_held)];
        }
        value.write(text, json);
    }
}
