//! Reads arguments that are written as elements, and writes them as a JSON object.
//!
//! Values are not escaped, so one may hold any markup. A closing tag ends the value only if the next argument's
//! tag or the end of the call follows it, and no tag within the value is waiting for it.

use std::mem::take;

use serde_json::{Map, Value};

use super::{
    body::Step,
    value::ValueWriter,
    verdict::{Form, is_quotation_mark},
};
use crate::{
    Tool,
    family::{Elements, Marker, Tag, name_in_tag},
    schema::{self, Allowed},
};

/// More bytes than this after an opening marker are not a tag.
pub(super) const LONGEST_TAG: usize = 512;
/// A longer value is not one of the constants that choose among a schema's branches.
const LONGEST_CONSTANT: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Place {
    /// Before the first element, or after a closing tag.
    Between,
    /// In a tag, whose text begins at this offset of `held`.
    Tag(usize),
    /// Likewise, in a tag that stands within a value.
    InnerTag(usize),
    Value,
}

/// The latest value, which stays open until what follows its closing tag confirms that.
struct OpenValue {
    key: String,
    /// Where it begins in the JSON.
    start: usize,
    writer: ValueWriter,
    /// The character that stands at each end of it and is not part of it.
    padding: Option<char>,
    is_empty: bool,
    holds_padding: bool,
    inner: InnerMarkup,
}

/// The markup within a value that is still open.
#[derive(Default)]
struct InnerMarkup {
    /// For each tag, whether it could be the next argument's, after a closing tag that is missing.
    tags: Vec<bool>,
    /// How many of them could.
    suspect_tags: usize,
    calls: usize,
    /// The text since a marker that may open a call, while that can be its header.
    header: Option<String>,
    /// The last character that is no space, and whether spaces followed it.
    last: Option<char>,
    ends_in_space: bool,
}

impl InnerMarkup {
    fn text(&mut self, text: &str) {
        if let Some(header) = &mut self.header {
            header.push_str(text);
            self.header.take_if(|header| header.len() > LONGEST_TAG);
        }
        let visible = text.trim_end_matches([' ', '\t']);
        self.last = visible.chars().next_back().or(self.last);
        self.ends_in_space = visible.len() < text.len();
    }

    /// Whether a tag here is a word in a sentence or a string, rather than where an element would stand.
    fn is_mid_sentence(&self) -> bool {
        self.last.is_some_and(|last| last != '\n' && (self.ends_in_space || is_quotation_mark(last)))
    }

    fn open_tag(&mut self, is_suspect: bool) {
        let follows_header = self.header.take().is_some_and(|header| {
            name_in_tag(&header).is_some_and(|name| !name.is_empty() && !name.contains('`'))
        });
        self.calls += usize::from(follows_header);
        self.suspect_tags += usize::from(is_suspect);
        self.tags.push(is_suspect);
    }

    /// Returns whether a tag was open.
    fn close_tag(&mut self) -> bool {
        let closed = self.tags.pop();
        self.suspect_tags -= usize::from(closed == Some(true));
        closed.is_some()
    }

    /// Whether a closing tag here is one of an example call's.
    fn is_in_example(&self) -> bool {
        self.calls > 0 && !self.tags.is_empty()
    }
}

pub(super) struct ElementReader {
    syntax: &'static Elements,
    tool: Option<Tool>,
    place: Place,
    value: Option<OpenValue>,
    /// The keys so far, with those values that are short.
    given: Map<String, Value>,
    /// The closing tag and all since, which may yet be part of the value.
    held: String,
    /// Whether the held closing tag directly follows another that closed nothing.
    is_closed_twice: bool,
    /// Whether a server put spaces around the markers of the held tag.
    is_spaced: bool,
    /// Whether the header was a tag that closes itself.
    is_self_closing: bool,
    has_stray_text: bool,
    has_text_after_closer: bool,
    is_ambiguous: bool,
}

impl ElementReader {
    pub(super) fn new(syntax: &'static Elements, tool: Option<Tool>, is_self_closing: bool) -> Self {
        Self {
            syntax,
            tool,
            place: Place::Between,
            value: None,
            given: Map::new(),
            held: String::new(),
            is_closed_twice: false,
            is_spaced: false,
            is_self_closing,
            has_stray_text: false,
            has_text_after_closer: false,
            is_ambiguous: false,
        }
    }

    /// Whether nothing but whitespace has been read.
    pub(super) fn is_blank(&self) -> bool {
        self.place == Place::Between && self.value.is_none() && !self.has_stray_text
    }

    pub(super) fn closes_itself(&self) -> bool {
        self.is_self_closing && self.is_blank()
    }

    pub(super) fn has_value(&self) -> bool {
        self.value.is_some()
    }

    /// Whether text stood before the elements.
    pub(super) fn has_stray_text(&self) -> bool {
        self.has_stray_text
    }

    /// Whether the open value holds a closing tag that nothing opened, and text after it.
    pub(super) fn has_text_after_closer(&self) -> bool {
        self.has_text_after_closer
    }

    pub(super) fn text(&mut self, mut text: &str, json: &mut String) {
        while !text.is_empty() {
            match self.place {
                Place::Value => return self.write(text, json),
                Place::Between => {
                    self.held.push_str(text);
                    if !text.trim().is_empty() {
                        let closed_inner_tag = self.release_closer(json);
                        self.has_text_after_closer |= !closed_inner_tag;
                    }
                    return;
                }
                Place::Tag(start) | Place::InnerTag(start) => {
                    let (part, rest) = text.split_at(text.find('>').map_or(text.len(), |at| at + 1));
                    text = rest;
                    self.held.push_str(part);
                    if self.held.len() - start > LONGEST_TAG {
                        self.release_tag(json);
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

        let is_in_example = self.value.as_ref().is_some_and(|value| value.inner.is_in_example());
        match (self.place, marker) {
            (Place::Tag(_) | Place::InnerTag(_), KeyOpen | ValueClose | CallClose) => {
                self.release_tag(json);
                return self.marker(marker, spelling, json);
            }
            (Place::Between, _) if is_in_example => {
                self.release_closer(json);
                return self.marker(marker, spelling, json);
            }
            (Place::Between, KeyOpen) => {
                self.is_spaced = spelling.contains("> ");
                self.held.push_str(spelling);
                self.place = Place::Tag(self.held.len());
            }
            (Place::Between, CallClose) => return Step::Closed,
            (Place::Between, CallOpen | SectionOpen | SectionClose | TurnClose) => {
                return if self.closes_itself() { Step::Closed } else { Step::Abandoned };
            }
            (Place::Between, Wrapper) if self.is_blank() => {}
            (Place::Between, ValueClose) if self.value.is_some() => {
                let closed_inner_tag = self.release_closer(json);
                self.marker(marker, spelling, json);
                self.is_closed_twice = !closed_inner_tag;
            }
            (Place::Value, ValueClose) => {
                self.held.push_str(spelling);
                self.place = Place::Between;
            }
            (Place::Value, KeyOpen) => {
                self.held.push_str(spelling);
                self.place = Place::InnerTag(self.held.len());
            }
            (Place::Value, _) => self.marker_in_value(marker, spelling, json),
            _ => self.text(spelling, json),
        }
        Step::Taken
    }

    /// Ends a closed call's arguments, and tells how they were written.
    pub(super) fn finish(mut self, json: &mut String) -> Form {
        self.end_value(json);
        json.push('}');
        if self.has_stray_text {
            Form::Malformed
        } else if self.is_ambiguous {
            Form::Ambiguous
        } else {
            Form::Sound
        }
    }

    fn marker_in_value(&mut self, marker: Marker, spelling: &str, json: &mut String) {
        let header = self.value.as_mut().and_then(|value| value.inner.header.take());
        self.write(spelling, json);
        let Some(OpenValue { inner, .. }) = &mut self.value else { return };
        match marker {
            Marker::ArgumentsOpen => inner.header = header,
            Marker::CallOpen => inner.header = Some(String::new()),
            Marker::CallClose => inner.calls = inner.calls.saturating_sub(1),
            _ => {}
        }
    }

    fn end_tag(&mut self, start: usize, json: &mut String) {
        let text = &self.held[start..self.held.len() - self.syntax.tag_end.len()];
        let Some(tag) = (self.syntax.read_tag)(text) else { return self.release_tag(json) };
        let could_be_next = self.value.is_some() && self.could_be_next(&tag.key);
        let Some(OpenValue { inner, .. }) = &mut self.value else { return self.begin_value(tag, json) };
        if matches!(self.place, Place::InnerTag(_)) {
            inner.open_tag(could_be_next || !inner.is_mid_sentence());
            self.release(json);
        } else if inner.tags.is_empty() || (could_be_next && inner.suspect_tags == 0) {
            self.begin_value(tag, json);
        } else {
            // The closing tag was that of an element within the value, and this is the one after it.
            let was_suspect = inner.suspect_tags > 0;
            inner.close_tag();
            inner.open_tag(was_suspect || could_be_next);
            self.release(json);
        }
    }

    /// Whether the tool takes this argument, and has not had it.
    fn could_be_next(&self, key: &str) -> bool {
        let is_given =
            self.given.contains_key(key) || self.value.as_ref().is_some_and(|value| value.key == key);
        !is_given && schema::may_have_key(self.schema(), key)
    }

    fn schema(&self) -> &Value {
        self.tool.as_ref().and_then(Tool::parameters).unwrap_or(&Value::Null)
    }

    fn begin_value(&mut self, tag: Tag, json: &mut String) {
        if self.end_value(json) {
            json.push_str(", ");
        }
        self.is_ambiguous |= self.given.contains_key(&tag.key);
        json.push_str(&Value::from(tag.key.as_str()).to_string());
        json.push_str(": ");
        let start = json.len();
        let allowed = Allowed::for_key_after(self.schema(), &tag.key, &self.given);
        self.value = Some(OpenValue {
            writer: ValueWriter::new(tag.is_string, &allowed, json),
            key: tag.key,
            start,
            padding: if self.is_spaced { Some(' ') } else { self.syntax.pads_values().then_some('\n') },
            is_empty: true,
            holds_padding: false,
            inner: InnerMarkup::default(),
        });
        self.held.clear();
        self.place = Place::Value;
    }

    /// Ends the open value, or opens the object if there is none. Returns whether there was one.
    fn end_value(&mut self, json: &mut String) -> bool {
        let Some(value) = self.value.take() else {
            json.push('{');
            return false;
        };
        self.is_ambiguous |= take(&mut self.is_closed_twice) || value.inner.suspect_tags > 0;
        self.has_text_after_closer = false;
        value.writer.finish(json);
        let written = Some(&json[value.start..]).filter(|text| text.len() <= LONGEST_CONSTANT);
        self.given.insert(value.key, written.and_then(|text| text.parse().ok()).unwrap_or_default());
        true
    }

    /// What was held as a tag is none.
    fn release_tag(&mut self, json: &mut String) {
        if matches!(self.place, Place::InnerTag(_)) {
            self.release(json);
        } else {
            self.release_closer(json);
        }
    }

    /// The held closing tag does not end the value. Returns whether it closed a tag within it.
    fn release_closer(&mut self, json: &mut String) -> bool {
        self.release(json);
        self.value.as_mut().is_some_and(|value| value.inner.close_tag())
    }

    fn release(&mut self, json: &mut String) {
        let held = take(&mut self.held);
        self.write(&held, json);
        self.is_closed_twice = false;
        self.has_stray_text |= self.value.is_none();
        self.place = if self.value.is_some() { Place::Value } else { Place::Between };
    }

    fn write(&mut self, mut text: &str, json: &mut String) {
        let Some(value) = &mut self.value else { return };
        value.inner.text(text);
        if let Some(padding) = value.padding {
            if take(&mut value.is_empty) {
                text = text.strip_prefix(padding).unwrap_or(text);
            }
            if value.holds_padding {
                value.writer.write(padding.encode_utf8(&mut [0; 4]), json);
            }
            value.holds_padding = text.ends_with(padding);
            text = text.strip_suffix(padding).unwrap_or(text);
        }
        value.writer.write(text, json);
    }
}
