//! A row, as the requests that a server saw.

use truetoken_codec::{Codec, Start};
use truetoken_dataset::Row;

use crate::{
    error::Result,
    eval::{Segment, segments},
};

/// Enough of a prompt's end to show whether it opens the reasoning.
const OPENING_TOKENS: usize = 16;

/// A prompt, and an unbroken stretch of tokens that the model chose.
pub(super) struct Request {
    pub(super) ids: Vec<u32>,
    pub(super) prompt_length: usize,
    /// The passes that start from here on are replayed, but not counted.
    pub(super) counted_until: usize,
    /// One for each token of the output, or none if they are unknown.
    segments: Vec<Segment>,
}

impl Request {
    /// A row has several where the gateway put in tokens of its own, and had the model go on from them.
    pub(super) fn all_of(row: &Row, counted_until: usize, codec: Option<&Codec>) -> Result<Vec<Self>> {
        let ids = &row.input_ids;
        let mut requests = Vec::new();
        let mut turn_start = None;
        let mut end = 0;
        for stretch in row.loss_mask.chunk_by(|a, b| a == b) {
            let prompt_length = end;
            end += stretch.len();
            if stretch[0] == 0 {
                continue;
            }
            let mut segments = Vec::new();
            if let Some(codec) = codec {
                let start = *turn_start.get_or_insert(prompt_length);
                segments = segments_of(&ids[..end], start, codec)?.split_off(prompt_length - start);
                turn_start.take_if(|_| codec.end_ids().contains(&ids[end - 1]));
            }
            let counted_until = counted_until.clamp(prompt_length, end);
            requests.push(Self { ids: ids[..end].into(), prompt_length, counted_until, segments });
        }
        Ok(requests)
    }

    pub(super) fn counted_output(&self) -> &[u32] {
        &self.ids[self.prompt_length..self.counted_until]
    }

    pub(super) fn segment_at(&self, place: usize) -> Option<Segment> {
        self.segments.get(place - self.prompt_length).copied()
    }

    /// How many of the `drafts` that follow the first `known` tokens the model accepts.
    pub(super) fn accepted(&self, known: usize, drafts: &[u32]) -> usize {
        drafts.iter().zip(&self.ids[known..]).take_while(|(draft, token)| draft == token).count()
    }

    /// The same request with only the last `tokens` of its prompt.
    pub(super) fn with_prompt_cut_to(self, tokens: usize) -> Self {
        let cut = self.prompt_length.saturating_sub(tokens);
        Self {
            ids: self.ids[cut..].into(),
            prompt_length: self.prompt_length - cut,
            counted_until: self.counted_until - cut,
            segments: self.segments,
        }
    }
}

/// The segment of each of `ids` in the turn that begins at `start`.
fn segments_of(ids: &[u32], start: usize, codec: &Codec) -> Result<Vec<Segment>> {
    let opening = codec.tokenizer()?.decode(&ids[start.saturating_sub(OPENING_TOKENS)..start])?;
    segments::of(&ids[start..], Start::after(&opening, codec.family()), codec)
}
