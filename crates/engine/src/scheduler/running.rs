//! A sequence that has been admitted, and holds memory.

use super::sequence::{Job, Sequence};
use crate::cache::{KvCache, PAGE_TOKENS};
use crate::kernels::Rows;
use crate::model::{Drafting, Model, Segment, Stream};

pub(super) struct Running {
    pub(super) sequence: Sequence,
    pub(super) cache: KvCache,
    /// Present for a completion, if the engine has a drafter.
    pub(super) drafting: Option<Drafting>,
}

impl Running {
    pub(super) fn unread(&self) -> usize {
        self.sequence.tokens.len() - self.cache.len()
    }

    /// Whether this sequence is about to read a page's worth of what `tokens` would have to read too.
    pub(super) fn will_read_for(&self, tokens: &[u32]) -> bool {
        let start = self.sequence.tokens.get(..self.cache.len() + PAGE_TOKENS);
        self.sequence.shares_cache() && start.is_some_and(|start| tokens.starts_with(start))
    }

    /// The most drafts that could be of use now. The model adds a token of its own to those that it accepts.
    pub(super) fn room_for_drafts(&self) -> usize {
        match (&self.sequence.job, &self.drafting) {
            (Job::Complete(completion), Some(drafting)) if drafting.is_ready() && self.unread() == 1 => {
                completion.limit - self.sequence.tokens.len() - 1
            }
            _ => 0,
        }
    }

    pub(super) fn stream(&mut self) -> Option<Stream<'_>> {
        Some(Stream {
            cache: &mut self.cache,
            tokens: &self.sequence.tokens,
            drafting: self.drafting.as_mut()?,
        })
    }

    /// Its part in a pass that reads `count` of its unread tokens, and its drafts.
    pub(super) fn segment(&mut self, count: usize) -> Segment<'_> {
        let is_last = count == self.unread();
        let mut tokens = self.sequence.tokens[self.cache.len()..][..count].to_vec();
        let (logits, taps) = match (&mut self.sequence.job, &mut self.drafting) {
            (Job::HiddenStates(request), _) => (0, Some(&mut request.taps)),
            (Job::Complete(_), None) => (usize::from(is_last), None),
            (Job::Complete(_), Some(Drafting { taps, drafts, .. })) => {
                tokens.extend(&*drafts);
                (usize::from(is_last) + drafts.len(), Some(taps))
            }
        };
        Segment { cache: &mut self.cache, tokens, logits, taps }
    }

    /// Delivers what a pass has yielded, if it read the last of the sequence's tokens. `logits` copies one of
    /// the segment's rows of logits into `buffer`.
    pub(super) fn conclude(&mut self, model: &Model, buffer: &mut Rows, logits: impl Fn(usize, &mut Rows)) {
        let tokens = &mut self.sequence.tokens;
        if self.cache.len() < tokens.len() {
            return;
        }
        match &mut self.sequence.job {
            Job::HiddenStates(request) => request.finish(),
            Job::Complete(completion) => {
                let drafts = self.drafting.as_mut().map(|drafting| std::mem::take(&mut drafting.drafts));
                completion.advance(model, tokens, drafts.unwrap_or_default(), buffer, logits);
                // Rejected drafts go, and so does the last token if it was a draft that ended the sequence.
                self.cache.truncate(tokens.len() - 1);
            }
        }
    }
}
