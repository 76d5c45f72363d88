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

/// The segment of each of the answer's ids, by what the parser makes of it.
pub(super) fn of(answer: &Answer, codec: &Codec) -> Result<Vec<Segment>> {
    let tokenizer = codec.tokenizer()?;
    let mut parser = Parser::new(codec.family(), answer.question.start, &answer.question.conversation.tools);
    let sizes = |parser: &Parser| {
        let reading = parser.reading();
        [reading.reasoning.len(), reading.content.len(), reading.calls.len()]
    };
    // The parser holds back whitespace, half a character or a call's name, until a later token shows what it was.
    let (mut segments, mut latest) = (Vec::new(), Segment::Content);
    for (place, &id) in answer.ids.iter().enumerate() {
        let before = sizes(&parser);
        // A model's head may be wider than its vocabulary.
        if tokenizer.bytes(id).is_some() {
            parser.push_ids(&[id], tokenizer)?;
        }
        let [reasoning, content, calls] = sizes(&parser);
        latest = match () {
            () if parser.open_call().is_some() || calls > before[2] => Segment::ToolCalls,
            () if reasoning > before[0] => Segment::Reasoning,
            () if content > before[1] => Segment::Content,
            () => continue,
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
