//! How many tokens a job may ask for, where images or a router leave the room in the context unknown.

use std::sync::Arc;

use super::Backend;

/// The limit on a turn when neither the caller nor the server gives one.
const FALLBACK_LIMIT: usize = 32_768;

/// The most tokens that a job may sample.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Limit {
    /// What the caller and the context leave of the turn.
    Turn(usize),
    /// Less than that: the turn goes on in another job.
    Slice(usize),
    /// Whatever the server finds room for.
    Context,
}

/// What a job would like.
pub(super) struct Wish {
    /// The ids that it continues, with one for each image.
    pub(super) prompt_len: usize,
    /// How many of them the turn has sampled.
    pub(super) generated: usize,
    /// What is left of the caller's limit.
    pub(super) callers_limit: Option<usize>,
    pub(super) slice: Option<usize>,
}

/// What one turn has learnt of the context.
pub(super) struct Room {
    backend: Arc<dyn Backend>,
    /// What the images add to the prompt, once the server has said.
    pub(super) image_tokens: Option<usize>,
    /// Whether the server has refused a limit that took no account of the images.
    leaves_limit_to_server: bool,
    /// Where the context is unknown, the most to ask for at once, since the server has refused more.
    guess: Option<usize>,
}

impl Room {
    pub(super) fn new(backend: Arc<dyn Backend>, has_images: bool) -> Self {
        Self { backend, image_tokens: (!has_images).then_some(0), leaves_limit_to_server: false, guess: None }
    }

    pub(super) fn limit(&self, wish: &Wish) -> Limit {
        let is_length_unknown = self.image_tokens.is_none();
        if is_length_unknown && self.leaves_limit_to_server {
            return Limit::Context;
        }
        let room = self.backend.room(wish.prompt_len + self.image_tokens.unwrap_or(0));
        let stated = wish.callers_limit.into_iter().chain(room).min();
        let turn_limit = stated.unwrap_or(FALLBACK_LIMIT.saturating_sub(wish.generated));
        match wish.slice.into_iter().chain(self.guess).min() {
            Some(slice) if slice < turn_limit => Limit::Slice(slice),
            _ if is_length_unknown && Some(turn_limit) == room => Limit::Context,
            _ => Limit::Turn(turn_limit),
        }
    }

    /// Takes note of an overflow. Returns whether it may have been our limit's fault, and the next will be another.
    pub(super) fn lower_after(&mut self, refused: Limit) -> bool {
        let (Limit::Turn(tokens) | Limit::Slice(tokens)) = refused else { return false };
        if self.image_tokens.is_none() {
            self.leaves_limit_to_server = true;
            return true;
        }
        let is_context_hidden = self.backend.room(0).is_none();
        if is_context_hidden && tokens > 1 {
            self.guess = Some(tokens.div_ceil(4));
            return true;
        }
        false
    }
}
