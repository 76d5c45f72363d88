//! Which part of a turn each token belongs to.

use serde::Serialize;
use truetoken_codec::{Codec, Parser};

use super::answer::Answer;
use crate::error::Result;

/// A part of a turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Segment {
    /// The model's thinking.
    Reasoning,
    /// Its answer in words.
    Content,
    /// The names and arguments of its calls.
    ToolCalls,
    /// The special tokens that open and close the others, and the turn.
    Markers,
}

impl Segment {
    /// What a table calls it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Reasoning => "reasoning",
            Self::Content => "content",
            Self::ToolCalls => "tool calls",
            Self::Markers => "markers",
        }
    }
}

/// How much a parser has read of each part.
struct Sizes {
    reasoning: usize,
    content: usize,
    calls: usize,
}

impl Sizes {
    fn of(parser: &Parser) -> Self {
        let reading = parser.reading();
        Self {
            reasoning: reading.reasoning.len(),
            content: reading.content.len(),
            calls: reading.calls.len(),
        }
    }
}

/// The segment of each of the answer's ids, by what the parser makes of it.
pub(super) fn of(answer: &Answer, codec: &Codec) -> Result<Vec<Segment>> {
    let tokenizer = codec.tokenizer()?;
    let mut parser = Parser::for_unknown_tools(codec.family(), answer.question.start);
    // The parser holds back whitespace, half a character or a call's name, until a later token shows what it was.
    let mut segments = Vec::new();
    let mut latest = Segment::Content;
    for (place, &id) in answer.ids.iter().enumerate() {
        let before = Sizes::of(&parser);
        // A model's head may be wider than its vocabulary.
        if tokenizer.bytes(id).is_some() {
            parser.push_ids(&[id], tokenizer)?;
        }
        let after = Sizes::of(&parser);
        latest = if parser.open_call().is_some() || after.calls > before.calls {
            Segment::ToolCalls
        } else if after.reasoning > before.reasoning {
            Segment::Reasoning
        } else if after.content > before.content {
            Segment::Content
        } else {
            continue;
        };
        segments.resize(place + 1, latest);
    }
    segments.resize(answer.ids.len(), latest);

    for (segment, id) in segments.iter_mut().zip(&answer.ids) {
        if tokenizer.is_marker(*id) || codec.end_ids().contains(id) {
            *segment = Segment::Markers;
        }
    }
    Ok(segments)
}
