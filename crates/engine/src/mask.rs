//! A caller's rule for which tokens may come next.

/// Holds one sequence to a grammar, or to any other rule over its tokens.
///
/// The engine calls [`allowed`](Self::allowed) before it samples each token, and [`accept`](Self::accept) after.
/// Drafts never reach it, so it has nothing to undo. The calls run between passes on the engine's threads, so they
/// must be quick and must not panic.
pub trait TokenMask: Send {
    /// The tokens that may come next, of which there must be at least one, or `None` if any may. Token `id` is
    /// bit `id % 32` of word `id / 32`, and the tokens beyond the last word are barred.
    fn allowed(&mut self) -> Option<&[u32]>;

    /// Moves past the token that was sampled.
    fn accept(&mut self, token: u32);
}

/// Makes the tokens that are not `allowed` impossible.
pub(crate) fn apply(allowed: &[u32], logits: &mut [f32]) {
    for (index, logits) in logits.chunks_mut(u32::BITS as usize).enumerate() {
        let word = allowed.get(index).copied().unwrap_or(0);
        for (bit, logit) in logits.iter_mut().enumerate() {
            if word & (1 << bit) == 0 {
                *logit = f32::NEG_INFINITY;
            }
        }
    }
}
