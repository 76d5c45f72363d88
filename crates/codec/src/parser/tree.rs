//! Reads arguments that are written as nested elements, each named by its key, and writes them as a JSON object.
//!
//! A list's elements are named `item`. The schema gives every type. Text is not escaped, so all markup within it is
//! data, up to the tag that closes its own element.

use std::{collections::HashSet, mem::take};

use serde_json::Value;

use super::{
    body::Step,
    elements::LONGEST_TAG,
    value::{DEEPEST_NESTING, ValueWriter},
    verdict::Form,
};
use crate::{
    Tool,
    family::{LIST_ITEM, Marker},
    schema::Allowed,
};

struct Element {
    key: String,
    content: Content,
}

enum Content {
    /// Only this whitespace so far.
    Blank(String),
    Text {
        writer: ValueWriter,
        /// How many elements with the same key are open within the text.
        namesakes: usize,
    },
    List,
    Object {
        keys: HashSet<String>,
    },
}

/// A tag whose `>` has not come.
struct OpenTag {
    opens_element: bool,
    /// Its marker and all since.
    text: String,
    key_start: usize,
}

pub(super) struct TreeReader {
    tool: Option<Tool>,
    /// The arguments as a whole, and then the elements that are open.
    open: Vec<Element>,
    tag: Option<OpenTag>,
    has_stray_text: bool,
    is_ambiguous: bool,
}

impl TreeReader {
    pub(super) fn new(tool: Option<Tool>) -> Self {
        let arguments = Element { key: String::new(), content: Content::Blank(String::new()) };
        Self { tool, open: vec![arguments], tag: None, has_stray_text: false, is_ambiguous: false }
    }

    /// Whether nothing but whitespace has been read.
    pub(super) fn is_blank(&self) -> bool {
        !self.has_value() && self.tag.is_none() && !self.has_stray_text
    }

    pub(super) fn has_value(&self) -> bool {
        !matches!(self.open[0].content, Content::Blank(_))
    }

    /// Whether text stood between the elements.
    pub(super) fn has_stray_text(&self) -> bool {
        self.has_stray_text
    }

    pub(super) fn text(&mut self, mut text: &str, json: &mut String) {
        if let Some(tag) = &mut self.tag {
            let part;
            (part, text) = text.split_at(text.find('>').map_or(text.len(), |at| at + 1));
            tag.text.push_str(part);
            if tag.text.len() > LONGEST_TAG {
                self.release_tag(json);
            } else if part.ends_with('>') {
                self.end_tag(json);
            }
        }
        self.write(text, json);
    }

    pub(super) fn marker(&mut self, marker: Marker, spelling: &str, json: &mut String) -> Step {
        self.release_tag(json);
        let may_be_data =
            self.open.len() > 1 && matches!(self.innermost(), Content::Blank(_) | Content::Text { .. });
        match marker {
            Marker::KeyOpen | Marker::ValueClose => {
                let opens_element = marker == Marker::KeyOpen;
                self.tag = Some(OpenTag { opens_element, text: spelling.into(), key_start: spelling.len() });
            }
            _ if may_be_data => self.write(spelling, json),
            Marker::CallClose => return Step::Closed,
            _ => return Step::Abandoned,
        }
        Step::Taken
    }

    /// Ends a closed call's arguments, and tells how they were written.
    pub(super) fn finish(self, json: &mut String) -> Form {
        json.push_str(if self.has_value() { "}" } else { "{}" });
        if self.has_stray_text || self.open.len() > 1 {
            Form::Malformed
        } else if self.is_ambiguous {
            Form::Ambiguous
        } else {
            Form::Sound
        }
    }

    fn innermost(&mut self) -> &mut Content {
        let last = self.open.len() - 1;
        &mut self.open[last].content
    }

    /// What the schema allows in the innermost element.
    fn allowed(&self) -> Allowed<'_> {
        let schema = self.tool.as_ref().and_then(Tool::parameters).unwrap_or(&Value::Null);
        let path = self.open.iter().zip(&self.open[1..]).map(|(parent, child)| match parent.content {
            Content::List => None,
            _ => Some(child.key.as_str()),
        });
        Allowed::at(schema, path)
    }

    fn end_tag(&mut self, json: &mut String) {
        let Some(tag) = self.tag.take() else { return };
        let key = &tag.text[tag.key_start..tag.text.len() - 1];
        let is_in_element = self.open.len() > 1;
        let is_own_key = is_in_element && self.open.last().is_some_and(|element| element.key == key);
        let is_blank = matches!(self.innermost(), Content::Blank(_));
        if tag.opens_element && is_in_element && is_blank && !self.may_have_children() {
            self.begin_text(json);
        }
        match self.innermost() {
            Content::Text { namesakes, .. } if is_own_key && tag.opens_element => *namesakes += 1,
            Content::Text { namesakes, .. } if is_own_key && *namesakes > 0 => *namesakes -= 1,
            Content::Text { .. } if tag.opens_element => {}
            _ if tag.opens_element => return self.open_element(key, json),
            _ if is_own_key => return self.close_element(json),
            _ => {}
        }
        self.write(&tag.text, json);
    }

    fn may_have_children(&self) -> bool {
        let allowed = self.allowed();
        self.open.len() < DEEPEST_NESTING
            && (allowed.has("array") || allowed.has("object") || !allowed.has("string"))
    }

    fn open_element(&mut self, key: &str, json: &mut String) {
        if matches!(self.innermost(), Content::Blank(_)) {
            let allowed = self.allowed();
            let is_list =
                self.open.len() > 1 && key == LIST_ITEM && (allowed.has("array") || !allowed.has("object"));
            json.push(if is_list { '[' } else { '{' });
            *self.innermost() =
                if is_list { Content::List } else { Content::Object { keys: HashSet::new() } };
        } else {
            json.push_str(", ");
        }
        let fits = match self.innermost() {
            Content::Object { keys } => {
                json.push_str(&format!("{}: ", Value::from(key)));
                keys.insert(key.into())
            }
            _ => key == LIST_ITEM,
        };
        self.is_ambiguous |= !fits;
        self.open.push(Element { key: key.into(), content: Content::Blank(String::new()) });
    }

    fn close_element(&mut self, json: &mut String) {
        if matches!(self.innermost(), Content::Blank(_)) {
            match empty_value(&self.allowed()) {
                Some(empty) => json.push_str(empty),
                None => self.begin_text(json),
            }
        }
        match self.open.pop().map(|element| element.content) {
            Some(Content::Text { writer, .. }) => writer.finish(json),
            Some(Content::List) => json.push(']'),
            Some(Content::Object { .. }) => json.push('}'),
            Some(Content::Blank(_)) | None => {}
        }
    }

    /// What was held as a tag is none.
    fn release_tag(&mut self, json: &mut String) {
        if let Some(tag) = self.tag.take() {
            self.write(&tag.text, json);
        }
    }

    fn begin_text(&mut self, json: &mut String) {
        let mut writer = ValueWriter::new(None, &self.allowed(), json);
        if let Content::Blank(space) = self.innermost() {
            writer.write(&take(space), json);
        }
        *self.innermost() = Content::Text { writer, namesakes: 0 };
    }

    fn write(&mut self, text: &str, json: &mut String) {
        let is_space = text.trim_start().is_empty();
        if !is_space && self.open.len() > 1 && matches!(self.innermost(), Content::Blank(_)) {
            self.begin_text(json);
        }
        match self.innermost() {
            Content::Text { writer, .. } => writer.write(text, json),
            Content::Blank(space) if is_space => space.push_str(text),
            _ => self.has_stray_text |= !is_space,
        }
    }
}

/// What an element with nothing in it stands for, if not for a string.
fn empty_value(allowed: &Allowed<'_>) -> Option<&'static str> {
    let empty_values = [("array", "[]"), ("object", "{}"), ("null", "null")];
    let (_, empty) = empty_values.into_iter().find(|(kind, _)| allowed.has(kind))?;
    (!allowed.has("string")).then_some(empty)
}
