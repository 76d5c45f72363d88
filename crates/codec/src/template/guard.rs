//! Telling the markers that a template writes from those that a caller's text spells.
//!
//! The conversation is rendered a second time with the caller's spellings masked: their punctuation is replaced
//! by characters of the same width. That gives a *masked copy*, which lines up with the prompt byte for byte and has
//! only the true markers. The prompt itself is never escaped, so there is no escape to imitate.

use std::{borrow::Cow, collections::BTreeSet, ops::Bound};

use aho_corasick::{AhoCorasick, MatchKind};
use serde_json::{Map, Value};

use super::{Sources, Template, is_space, source};
use crate::{Error, Family, Tokenizer, family::Marker};

/// Characters of one, two, three and four bytes that templates pass through as they are.
const MASKS: [&str; 4] = ["*#^@%~$+=;!?&", "¤¦§¨©¬®°", "•‣‰※‽⁂⁎⁑", "𝄞𝄟𝄠𝄡𝄢𝄣𝄤𝄥"];

/// Makes masked copies for one model.
pub(crate) struct Guard {
    masker: Masker,
    /// The model's template, changed to look for masked spellings wherever it looks for real ones.
    template: Template,
}

impl Guard {
    pub(crate) fn new(
        tokenizer: &Tokenizer,
        family: Family,
        sources: &Sources,
        special_tokens: &[(String, String)],
    ) -> Result<Self, Error> {
        let masker = Masker::new(tokenizer, family)?;
        let sources =
            sources.map(|text| source::map_sought_literals(text, |literal| masker.mask_literal(literal)));
        Ok(Self { template: Template::new(&sources, special_tokens)?, masker })
    }

    /// The masked copy of the prompt that these variables give, or `None` if all its markers are true.
    /// `complete` adds text of our own to the variables, in which markers are true.
    pub(crate) fn masked_prompt(
        &self,
        mut variables: Map<String, Value>,
        complete: impl Fn(&Map<String, Value>) -> Cow<'_, Map<String, Value>>,
    ) -> Result<Option<String>, Error> {
        let mut is_changed = false;
        for (name, value) in &mut variables {
            let place = if name == "messages" { Place::Messages } else { Place::Other };
            is_changed |= self.masker.mask_value(value, place);
        }
        if !is_changed {
            return Ok(None);
        }
        self.template.render(&complete(&variables)).map(Some).map_err(|_| Error::Unguardable)
    }

    /// The masked copy of what a model wrote within one turn, or `None` if all its markers are true.
    pub(crate) fn masked_output(&self, text: &str, family: Family) -> Option<String> {
        let mut masked = self.masker.mask(text, Writer::Assistant, 0)?;
        // A token that can also open a turn is true only as part of a marker that does not.
        for &(spelling, meaning) in family.0.markers() {
            if meaning == Marker::TurnOpen || family.ends_turn(meaning) {
                continue;
            }
            for (at, _) in text.match_indices(spelling) {
                masked.replace_range(at..at + spelling.len(), spelling);
            }
        }
        Some(masked)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Writer {
    /// May use the family's markers for reasoning and calls.
    Assistant,
    Other,
}

/// Where a value stands, as far as that decides who wrote it.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    Messages,
    AssistantMessage,
    Calls,
    AssistantText,
    Other,
}

impl Place {
    fn of_field(self, key: &str) -> Self {
        match (self, key) {
            (Self::AssistantMessage, "content" | "reasoning_content" | "reasoning") => Self::AssistantText,
            (Self::AssistantMessage, "tool_calls") | (Self::Calls, "function") => Self::Calls,
            (Self::Calls, "arguments") | (Self::AssistantText, _) => Self::AssistantText,
            _ => Self::Other,
        }
    }

    fn writer(self) -> Writer {
        if self == Self::AssistantText { Writer::Assistant } else { Writer::Other }
    }
}

struct Masker {
    finder: AhoCorasick,
    /// For each of the finder's spellings, whether an assistant may use it.
    is_assistants: Vec<bool>,
    /// Every end of every spelling, so that a prefix search finds any fragment of one.
    suffixes: BTreeSet<Box<str>>,
    /// Every start of every spelling.
    prefixes: BTreeSet<Box<str>>,
    longest: usize,
    /// `MASKS`, less the characters that this model's markers use.
    masks: [Vec<char>; 4],
}

impl Masker {
    fn new(tokenizer: &Tokenizer, family: Family) -> Result<Self, Error> {
        // Some vocabularies add runs of whitespace as tokens. Those are how the model reads any text.
        let spellings: Vec<&str> =
            tokenizer.marker_spellings().filter(|text| !text.trim().is_empty()).collect();
        let suffixes = spellings.iter().flat_map(|text| text.char_indices().map(|(at, _)| text[at..].into()));
        let prefixes = spellings.iter().flat_map(|text| text.char_indices().map(|(at, _)| text[..at].into()));
        let used: BTreeSet<char> = spellings.iter().flat_map(|spelling| spelling.chars()).collect();
        let finder = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(&spellings);
        Ok(Self {
            finder: finder
                .map_err(|error| Error::TooLarge(format!("the model has too many markers: {error}")))?,
            is_assistants: spellings.iter().map(|spelling| is_assistants_marker(spelling, family)).collect(),
            suffixes: suffixes.collect(),
            prefixes: prefixes.collect(),
            longest: spellings.iter().map(|spelling| spelling.len()).max().unwrap_or(0),
            masks: MASKS.map(|masks| masks.chars().filter(|mask| !used.contains(mask)).collect()),
        })
    }

    fn mask_literal(&self, literal: &str) -> String {
        self.mask(literal, Writer::Assistant, 0).unwrap_or_else(|| literal.into())
    }

    /// Masks every string and key in a value, and says whether that changed any.
    fn mask_value(&self, value: &mut Value, place: Place) -> bool {
        let mut is_changed = false;
        match value {
            Value::String(text) => {
                if let Some(masked) = self.mask(text, place.writer(), 0) {
                    *text = masked;
                    is_changed = true;
                }
            }
            Value::Array(items) => {
                for item in items {
                    is_changed |= self.mask_value(item, place);
                }
            }
            Value::Object(fields) => {
                let is_assistants =
                    place == Place::Messages && fields.get("role").is_some_and(|role| role == "assistant");
                let place = if is_assistants { Place::AssistantMessage } else { place };
                for (key, field) in fields.iter_mut() {
                    is_changed |= self.mask_value(field, place.of_field(key));
                }
                is_changed |= self.mask_keys(fields, place.writer());
            }
            _ => {}
        }
        is_changed
    }

    fn mask_keys(&self, fields: &mut Map<String, Value>, writer: Writer) -> bool {
        if fields.keys().all(|key| self.mask(key, writer, 0).is_none()) {
            return false;
        }
        let mut taken: BTreeSet<String> = fields.keys().cloned().collect();
        for (key, field) in std::mem::take(fields) {
            // Keys such as `<` and `>` must stay distinct. If they cannot, the masked copy will not fit.
            let choices = (0..MASKS[0].len()).map_while(|choice| self.mask(&key, writer, choice));
            let masked = choices.reduce(|best, next| if taken.contains(&best) { next } else { best });
            taken.extend(masked.clone());
            fields.insert(masked.unwrap_or(key), field);
        }
        true
    }

    /// The text with its spellings masked, or `None` if it has none. `choice` picks among the masks.
    fn mask(&self, text: &str, writer: Writer, choice: usize) -> Option<String> {
        let mut places = Vec::new();
        let mut edges = self.open_edges(text);
        for found in self.finder.find_iter(text) {
            edges = edges.map(|edge| edge.filter(|at| !found.range().contains(at)));
            if writer == Writer::Other || !self.is_assistants[found.pattern()] {
                let before = places.len();
                places.extend(
                    text[found.range()].match_indices(is_punctuation).map(|(at, _)| found.start() + at),
                );
                if places.len() == before {
                    places.push(found.start());
                }
            }
        }
        places.extend(edges.into_iter().flatten());
        if places.is_empty() {
            return None;
        }
        let mut masked = String::from(text);
        for at in places {
            let end = text.ceil_char_boundary(at + 1);
            let masks = &self.masks[end - at - 1];
            let mask =
                masks.iter().cycle().nth(choice).map_or_else(|| "\0".repeat(end - at), char::to_string);
            masked.replace_range(at..end, &mask);
        }
        Some(masked)
    }

    /// The first and the last punctuation, each if it could be part of a spelling that goes on outside the text.
    /// Templates often trim, so whitespace does not count as coming between.
    fn open_edges(&self, text: &str) -> [Option<usize>; 2] {
        let start = text.len() - text.trim_start_matches(is_space).len();
        let end = text.trim_end_matches(is_space).len().max(start);
        let head = &text[start..text.ceil_char_boundary(end.min(start + self.longest))];
        let tail_start = text.floor_char_boundary(start.max(end.saturating_sub(self.longest)));
        let tail = &text[tail_start..end];
        let is_inside = end - start < self.longest && self.is_fragment(head);
        // The first test is only quicker. The second spares a JSON array or a tag the second rendering.
        let first = head.match_indices(is_punctuation).next().filter(|&(at, mark)| {
            let mut starts = head[at..].char_indices().map(|(to, last)| &head[..at + to + last.len_utf8()]);
            self.is_fragment(&head[..at + mark.len()])
                && (is_inside || starts.any(|start| self.suffixes.contains(start)))
        });
        let last = tail.rfind(is_punctuation).filter(|&at| {
            let mut ends = tail.char_indices().take_while(|&(from, _)| from <= at);
            self.is_fragment(&tail[at..])
                && (is_inside || ends.any(|(from, _)| self.prefixes.contains(&tail[from..])))
        });
        [first.map(|(at, _)| start + at), last.map(|at| tail_start + at)]
    }

    fn is_fragment(&self, text: &str) -> bool {
        let mut from_text = self.suffixes.range::<str, _>((Bound::Included(text), Bound::Unbounded));
        from_text.next().is_some_and(|suffix| suffix.starts_with(text))
    }
}

/// Whether masking may change this character. Words must stay for the template to find its fields, whitespace for
/// it to trim, and quotes and controls for it to escape.
fn is_punctuation(character: char) -> bool {
    !(character.is_alphanumeric()
        || character.is_whitespace()
        || character.is_control()
        || "_\"'\\".contains(character))
}

/// Whether this is one of the family's markers for reasoning and calls, which leave the turn whole.
fn is_assistants_marker(spelling: &str, family: Family) -> bool {
    let Some(&(_, meaning)) = family.0.markers().iter().find(|(known, _)| *known == spelling) else {
        return false;
    };
    let parts_messages = matches!(meaning, Marker::TurnOpen | Marker::MessageOpen | Marker::MessageClose);
    !parts_messages && !family.ends_turn(meaning)
}
