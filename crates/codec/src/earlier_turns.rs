//! Finds the model's earlier turns in a prompt, and says whether other ids spell the same turn.
//!
//! A template writes a turn afresh from the client's copy of it, so its JSON and its splitting of words may differ
//! from what the model sampled. Both are read by the parser, so that no family needs code of its own for this.

use std::ops::Range;

use serde_json::Value;

use crate::{
    Codec, Error, Family, Parser, Prompt, Reading, Start, Tokenizer, Tool, ToolCall, family::Marker,
};

/// A prompt, with the way in which its turns open.
pub struct EarlierTurns<'a> {
    family: Family,
    tokenizer: &'a Tokenizer,
    end_ids: &'a [u32],
    tools: &'a [Tool],
    ids: &'a [u32],
    /// The place after the prompt's last marker. Text may merge across any later place.
    opening: usize,
    /// What the prompt has from there on, such as a role's name.
    opening_text: String,
    start: Start,
}

impl Codec {
    /// The earlier turns of a prompt that was rendered with these tools.
    pub fn earlier_turns<'a>(
        &'a self,
        prompt: &'a Prompt,
        tools: &'a [Tool],
    ) -> Result<EarlierTurns<'a>, Error> {
        let tokenizer = self.tokenizer()?;
        let last_marker = prompt.ids.iter().rposition(|&id| tokenizer.is_marker(id));
        let opening = last_marker.map_or(0, |place| place + 1);
        Ok(EarlierTurns {
            family: self.family(),
            tokenizer,
            end_ids: self.end_ids(),
            tools,
            ids: &prompt.ids,
            opening,
            opening_text: tokenizer.decode(&prompt.ids[opening..])?,
            start: Start::after(&prompt.text, self.family()),
        })
    }
}

impl EarlierTurns<'_> {
    /// Where the turn that is to be written opens: after the prompt's last marker.
    pub fn opening(&self) -> usize {
        self.opening
    }

    /// Each earlier place after the same marker, where a turn may have opened.
    pub fn possible_openings(&self) -> impl Iterator<Item = usize> {
        (1..self.opening).filter(|&place| self.is_possible_opening(place))
    }

    /// The places of the turn that opens here, up to its end token.
    pub fn turn_at(&self, opening: usize) -> Option<Range<usize>> {
        self.up_to_end_token(self.ids, opening)
    }

    /// Whether `sampled` says all that the prompt has in `turn`, and no more.
    pub fn says_the_same(&self, turn: Range<usize>, sampled: &[u32]) -> bool {
        let rendered = &self.ids[turn];
        if rendered == sampled {
            return true;
        }
        if !self.has_same_structure(rendered, sampled) {
            return false;
        }
        let (Some(rendered), Some(sampled)) = (self.read(rendered), self.read(sampled)) else { return false };
        let mut calls = rendered.sound_calls().zip(sampled.sound_calls());
        rendered.reasoning.trim() == sampled.reasoning.trim()
            && rendered.content.trim() == sampled.content.trim()
            && rendered.calls.len() == sampled.calls.len()
            && calls.all(|(rendered, sampled)| self.is_same_call(rendered, sampled))
    }

    /// The length of the prompt at the start of `stream`, where its turns may be spelled otherwise. The error is the
    /// place in `stream` at which it says something else.
    pub fn length_in(&self, stream: &[u32]) -> Result<usize, usize> {
        let mut in_prompt = 0;
        let mut in_stream = 0;
        loop {
            let pairs = self.ids[in_prompt..].iter().zip(&stream[in_stream..]);
            let shared = pairs.take_while(|(rendered, stored)| rendered == stored).count();
            if in_prompt + shared == self.ids.len() {
                return Ok(in_stream + shared);
            }
            let respelled = self.respelled_turn(in_prompt + shared, stream, in_stream + shared);
            let ends = respelled.ok_or(in_stream + shared)?;
            in_prompt = ends.in_prompt;
            in_stream = ends.in_stream;
        }
    }

    /// Where the turn ends that the two first differ in, if it says the same in both.
    fn respelled_turn(&self, in_prompt: usize, stream: &[u32], in_stream: usize) -> Option<TurnEnds> {
        let since_last_end = self.ids[..in_prompt].iter().rev().take_while(|id| !self.end_ids.contains(id));
        (0..=since_last_end.count()).filter(|back| self.is_possible_opening(in_prompt - back)).find_map(
            |back| {
                let rendered = self.turn_at(in_prompt - back)?;
                let stored = self.up_to_end_token(stream, in_stream - back)?;
                let ends = TurnEnds { in_prompt: rendered.end + 1, in_stream: stored.end + 1 };
                let ends_alike = self.ids[rendered.end] == stream[stored.end];
                (ends_alike && self.says_the_same(rendered, &stream[stored])).then_some(ends)
            },
        )
    }

    fn is_possible_opening(&self, place: usize) -> bool {
        self.opening > 0 && place > 0 && self.ids[place - 1] == self.ids[self.opening - 1]
    }

    fn up_to_end_token(&self, ids: &[u32], start: usize) -> Option<Range<usize>> {
        let length = ids[start..].iter().position(|id| self.end_ids.contains(id))?;
        Some(start..start + length)
    }

    /// Some templates close a turn without an end token, so `rendered` may run on over other messages and their
    /// markers. And a model may echo a file's markers as real ones, which must not open a message or an image.
    fn has_same_structure(&self, rendered: &[u32], sampled: &[u32]) -> bool {
        let mut due = self.markers(rendered).peekable();
        let mut extra = self.markers(sampled).filter(|marker| due.next_if_eq(marker).is_none());
        extra.all(|marker| self.stays_within_a_turn(marker)) && due.next().is_none()
    }

    fn stays_within_a_turn(&self, marker: u32) -> bool {
        let mut known = self.family.0.markers().iter();
        let meaning = known.find(|(spelling, _)| self.tokenizer.marker_id(spelling) == Some(marker));
        marker != self.ids[self.opening.saturating_sub(1)]
            && meaning.is_some_and(|(_, meaning)| !matches!(meaning, Marker::TurnOpen | Marker::TurnClose))
    }

    fn markers(&self, ids: &[u32]) -> impl Iterator<Item = u32> {
        ids.iter().copied().filter(|&id| self.tokenizer.is_marker(id))
    }

    /// `None` unless the ids open as a turn does, and all their calls are sound.
    fn read(&self, ids: &[u32]) -> Option<Reading> {
        let text = self.tokenizer.decode(ids).ok()?;
        let mut parser = Parser::new(self.family, self.start, self.tools);
        parser.push(text.strip_prefix(&self.opening_text)?);
        let reading = parser.finish(false);
        reading.calls.iter().all(|call| call.defect.is_none()).then_some(reading)
    }

    fn is_same_call(&self, one: &ToolCall, other: &ToolCall) -> bool {
        // The prompt's results refer to such ids.
        let has_other_id = self.family.shows_call_ids() && one.id != other.id;
        if has_other_id || one.name != other.name {
            return false;
        }
        let schema = self.tools.iter().find(|tool| tool.name() == one.name).and_then(Tool::parameters);
        match [one, other].map(|call| serde_json::from_str::<Value>(&call.arguments)) {
            [Ok(one), Ok(other)] => is_same_value(&one, &other, schema.unwrap_or(&Value::Null)),
            _ => one.arguments == other.arguments,
        }
    }
}

/// The places after a turn's end token.
struct TurnEnds {
    in_prompt: usize,
    in_stream: usize,
}

/// Claude Code fills in a schema's defaults, and JavaScript writes `1.0` as `1`.
fn is_same_value(one: &Value, other: &Value, schema: &Value) -> bool {
    match (one, other) {
        (Value::Object(one), Value::Object(other)) => {
            let only_in_other = other.keys().filter(|&key| !one.contains_key(key));
            one.keys().chain(only_in_other).all(|key| {
                let property = &schema["properties"][key];
                let default = property.get("default");
                let values = one.get(key).or(default).zip(other.get(key).or(default));
                values.is_some_and(|(one, other)| is_same_value(one, other, property))
            })
        }
        (Value::Array(one), Value::Array(other)) => {
            one.len() == other.len()
                && one.iter().zip(other).all(|(one, other)| is_same_value(one, other, &schema["items"]))
        }
        (Value::Number(one), Value::Number(other)) if one.is_f64() || other.is_f64() => {
            one.as_f64() == other.as_f64()
        }
        _ => one == other,
    }
}
