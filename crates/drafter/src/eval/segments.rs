//! Which part of a turn each token belongs to.

use serde::Serialize;
use truetoken_codec::{Codec, Parser, Reading, Start};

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
    fn of(reading: &Reading) -> Self {
        Self {
            reasoning: reading.reasoning.len(),
            content: reading.content.len(),
            calls: reading.calls.len(),
        }
    }

    /// The part that has grown since `before`.
    fn grown_since(&self, before: &Self) -> Option<Segment> {
        if self.calls > before.calls {
            Some(Segment::ToolCalls)
        } else if self.reasoning > before.reasoning {
            Some(Segment::Reasoning)
        } else if self.content > before.content {
            Some(Segment::Content)
        } else {
            None
        }
    }
}

/// The segment of each of a turn's ids, by what the parser makes of it. A marker belongs to the text beside it.
pub(crate) fn of(ids: &[u32], start: Start, codec: &Codec) -> Result<Vec<Segment>> {
    let tokenizer = codec.tokenizer()?;
    let mut parser = Parser::for_unknown_tools(codec.family(), start);
    // The parser holds back whitespace, half a character or a call's name, until a later token shows what it was.
    let mut segments = Vec::new();
    let mut latest = Segment::Content;
    for (place, &id) in ids.iter().enumerate() {
        let before = Sizes::of(parser.reading());
        // A model's head may be wider than its vocabulary.
        if tokenizer.bytes(id).is_some() {
            parser.push_ids(&[id], tokenizer)?;
        }
        let open_call = parser.open_call().map(|_| Segment::ToolCalls);
        if let Some(segment) = open_call.or(Sizes::of(parser.reading()).grown_since(&before)) {
            latest = segment;
            segments.resize(place + 1, segment);
        }
    }
    // Some markup, such as a call with a damaged header, is known for a call only once the turn is over.
    let before = Sizes::of(parser.reading());
    let was_cut = !ids.last().is_some_and(|id| codec.end_ids().contains(id));
    let held_back = Sizes::of(&parser.finish(was_cut)).grown_since(&before);
    segments.resize(ids.len(), held_back.unwrap_or(latest));
    Ok(segments)
}

/// Likewise, but with [`Segment::Markers`].
pub(super) fn with_markers_apart(ids: &[u32], start: Start, codec: &Codec) -> Result<Vec<Segment>> {
    let tokenizer = codec.tokenizer()?;
    let mut segments = of(ids, start, codec)?;
    for (segment, id) in segments.iter_mut().zip(ids) {
        if tokenizer.is_marker(*id) || codec.end_ids().contains(id) {
            *segment = Segment::Markers;
        }
    }
    Ok(segments)
}
