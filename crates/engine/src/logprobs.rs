//! How likely the model found a token, and its alternatives.

/// One step of the model's own distribution, before any of [`Sampling`](crate::Sampling) or a mask.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    /// The token that was sampled.
    pub sampled: ScoredToken,
    /// The likeliest tokens in its place: the best first, and the lowest id first among equals.
    pub top: Vec<ScoredToken>,
}

/// A token and its log-probability.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ScoredToken {
    /// The token.
    pub id: u32,
    /// The natural logarithm of its probability.
    pub logprob: f32,
}

impl Logprobs {
    /// The most tokens in [`top`](Self::top).
    pub const MAX_TOP: usize = 100;

    /// `logits` has one for each token of the vocabulary.
    pub(crate) fn new(logits: &[f32], sampled: u32, top_count: usize) -> Self {
        let max = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let total: f64 = logits.iter().map(|logit| f64::from((logit - max).exp())).sum();
        let log_total = f64::from(max) + total.ln();
        let top = likeliest_ids(logits, top_count);
        Self {
            sampled: ScoredToken::new(sampled, logits, log_total),
            top: top.into_iter().map(|id| ScoredToken::new(id, logits, log_total)).collect(),
        }
    }
}

impl ScoredToken {
    fn new(id: u32, logits: &[f32], log_total: f64) -> Self {
        Self { id, logprob: (f64::from(logits[id as usize]) - log_total) as f32 }
    }
}

fn likeliest_ids(logits: &[f32], count: usize) -> Vec<u32> {
    let mut best: Vec<u32> = Vec::with_capacity(count + 1);
    for (id, &logit) in (0..).zip(logits) {
        if best.len() < count || best.last().is_some_and(|&last| logit > logits[last as usize]) {
            let place = best.partition_point(|&other| logits[other as usize] >= logit);
            best.insert(place, id);
            best.truncate(count);
        }
    }
    best
}
