//! A sequence that has been admitted, and holds memory.

use super::sequence::{Job, Sequence};
use crate::cache::{KvCache, PAGE_TOKENS};
use crate::kernels::Rows;
use crate::model::{Drafting, Model, Segment, Stream};
use crate::speculation::{Room, Source, Speculator};

pub(super) struct Running {
    pub(super) sequence: Sequence,
    pub(super) cache: KvCache,
    /// Present for a completion, if the engine has a drafter.
    pub(super) drafting: Option<Drafting>,
    /// Present for a completion, if speculation is adaptive.
    pub(super) speculator: Option<Speculator>,
    /// The guesses that the next pass will check, and where they came from.
    pub(super) drafts: Vec<u32>,
    pub(super) source: Source,
}

impl Running {
    pub(super) fn new(
        sequence: Sequence,
        cache: KvCache,
        drafting: Option<Drafting>,
        speculator: Option<Speculator>,
    ) -> Self {
        Self { sequence, cache, drafting, speculator, drafts: Vec::new(), source: Source::default() }
    }

    pub(super) fn shares_cache_with(&self, caller: u64) -> bool {
        self.sequence.shares_cache() && self.sequence.caller == caller
    }

    pub(super) fn unread(&self) -> usize {
        self.sequence.tokens.len() - self.cache.len()
    }

    /// Whether this sequence is about to read a page's worth of what `tokens` would have to read too.
    pub(super) fn will_read_for(&self, tokens: &[u32]) -> bool {
        let start = self.sequence.tokens.get(..self.cache.len() + PAGE_TOKENS);
        start.is_some_and(|start| tokens.starts_with(start))
    }

    /// The most drafts that could be of use now. The model adds a token of its own to those that it accepts.
    pub(super) fn room_for_drafts(&self, drafter_chain: usize) -> Room {
        let any = match &self.sequence.job {
            Job::Complete(completion) => completion.limit - self.sequence.tokens.len() - 1,
            Job::HiddenStates(_) => 0,
        };
        // The drafter starts from the model's states for the last token read.
        Room { any, drafter: if self.has_drafter_states() { drafter_chain } else { 0 } }
    }

    fn has_drafter_states(&self) -> bool {
        self.pending_drafter_rows() > 0 || self.drafting.as_ref().is_some_and(Drafting::is_ready)
    }

    pub(super) fn pending_drafter_rows(&self) -> usize {
        self.drafting.as_ref().map_or(0, |drafting| drafting.pending_rows(&self.cache))
    }

    pub(super) fn stream(&mut self) -> Option<Stream<'_>> {
        Some(Stream {
            cache: &mut self.cache,
            tokens: &self.sequence.tokens,
            drafting: self.drafting.as_mut()?,
            drafts: &mut self.drafts,
        })
    }

    /// Its part in a pass that reads `count` of its unread tokens, and its drafts.
    pub(super) fn segment(&mut self, count: usize) -> Segment<'_> {
        let is_last = count == self.unread();
        let mut tokens = self.sequence.tokens[self.cache.len()..][..count].to_vec();
        tokens.extend(&self.drafts);
        let (logits, taps) = match &mut self.sequence.job {
            Job::HiddenStates(request) => (0, Some(&mut request.taps)),
            Job::Complete(_) => {
                let taps = self.drafting.as_mut().map(|drafting| &mut drafting.taps);
                (usize::from(is_last) + self.drafts.len(), taps)
            }
        };
        Segment { cache: &mut self.cache, tokens, logits, taps }
    }

    /// Delivers what a pass has yielded, if it read the last of the sequence's tokens. `logits` copies one of
    /// the segment's rows of logits into `buffer`.
    pub(super) fn conclude(&mut self, model: &Model, buffer: &mut Rows, logits: impl Fn(usize, &mut Rows)) {
        self.sequence.drop_unwanted_states(self.cache.len());
        let tokens = &mut self.sequence.tokens;
        if self.cache.len() < tokens.len() {
            return;
        }
        match &mut self.sequence.job {
            Job::HiddenStates(request) => request.finish(),
            Job::Complete(completion) => {
                let known = tokens.len();
                let drafts = std::mem::take(&mut self.drafts);
                completion.advance(model, tokens, &drafts, buffer, logits);
                if let Some(speculator) = &mut self.speculator {
                    speculator.advance(&tokens[known..], self.source, &drafts);
                }
                // Rejected drafts go, and so does the last token if it was a draft that ended the sequence.
                self.cache.truncate(tokens.len() - 1);
                if let Some(drafting) = &mut self.drafting {
                    drafting.taps.truncate(drafting.pending_rows(&self.cache));
                }
            }
        }
    }
}
