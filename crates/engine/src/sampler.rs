//! From a row of logits to a token.

use std::collections::HashMap;

use pulp::Arch;
use rand_pcg::Pcg64;
use rand_pcg::rand_core::{Rng, SeedableRng};

use crate::kernels::{LINE, Line, Rows, exp_from_max, floats, floats_mut};
use crate::{Sampling, mask};

/// One sequence's settings, random numbers and history.
pub(crate) struct Sampler {
    settings: Sampling,
    random: Pcg64,
    /// How often each token is in the output; zero for one that is only in the prompt. Empty unless a
    /// penalty needs it.
    seen: HashMap<u32, u32>,
}

impl Sampler {
    pub(crate) fn new(settings: Sampling, prompt: &[u32]) -> Self {
        let penalised = if settings.repetition_penalty == 1.0 { &[] } else { prompt };
        let seen = penalised.iter().map(|&token| (token, 0)).collect();
        Self { random: Pcg64::seed_from_u64(settings.seed), settings, seen }
    }

    /// Chooses a token that is not `barred`, and is in the `allowed` bits if there are any. `logits` has one row of
    /// `vocab_size` columns, and is used up.
    pub(crate) fn sample(
        &mut self,
        arch: Arch,
        logits: &mut Rows,
        vocab_size: usize,
        barred: &[u32],
        allowed: Option<&[u32]>,
    ) -> u32 {
        let values = floats_mut(logits.lines_mut());
        self.adjust(values);
        values[vocab_size..].fill(f32::NEG_INFINITY);
        for &token in barred {
            values[token as usize] = f32::NEG_INFINITY;
        }
        if let Some(allowed) = allowed {
            mask::apply(allowed, values);
        }

        let sharpness = self.settings.temperature.recip();
        let token = if sharpness.is_finite() {
            let total = exp_from_max(arch, logits, 0, sharpness);
            self.truncate(logits.lines_mut(), total);
            let point = (self.random.next_u64() >> 11) as f64 / (1u64 << 53) as f64;
            draw(logits.lines(), point)
        } else {
            likeliest(logits.lines())
        };
        // Only logits that are not numbers, or a bar on every token, could point into the padding.
        let token = token.min(vocab_size - 1) as u32;

        let Sampling { repetition_penalty, presence_penalty, frequency_penalty, .. } = self.settings;
        if repetition_penalty != 1.0 || presence_penalty != 0.0 || frequency_penalty != 0.0 {
            *self.seen.entry(token).or_default() += 1;
        }
        token
    }

    /// Applies the biases and penalties. The results stay finite, however large those are.
    fn adjust(&self, logits: &mut [f32]) {
        let Sampling { repetition_penalty, presence_penalty, frequency_penalty, .. } = self.settings;
        for &(token, bias) in &self.settings.logit_bias {
            logits[token as usize] = finite(logits[token as usize] + bias);
        }
        for (&token, &count) in &self.seen {
            let logit = &mut logits[token as usize];
            *logit =
                finite(if *logit > 0.0 { *logit / repetition_penalty } else { *logit * repetition_penalty });
            if count > 0 {
                *logit = finite(*logit - (presence_penalty + frequency_penalty * count as f32));
            }
        }
    }

    /// Zeroes the weights that `min_p`, `top_k` and `top_p` drop. The largest weight is 1.
    fn truncate(&self, weights: &mut [Line], total: f32) {
        let Sampling { min_p, top_k, top_p, .. } = self.settings;
        if min_p == 0.0 && top_k.is_none() && top_p == 1.0 {
            return;
        }

        // Nearly all of a vocabulary is too unlikely to matter, so lower a floor until enough is above it.
        let peaks: Vec<f32> = weights.iter().map(peak).collect();
        let mut kept = Vec::new();
        for floor in [1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-8, 1e-11, f32::MIN_POSITIVE] {
            let floor = min_p.max(floor);
            kept.clear();
            for (index, line) in weights.iter().enumerate().filter(|&(index, _)| peaks[index] >= floor) {
                kept.extend((index * LINE..).zip(line.0).filter(|&(_, weight)| weight >= floor));
            }
            let enough = match top_k {
                Some(count) => kept.len() >= count,
                None => min_p == 0.0 && mass(&kept) >= f64::from(top_p * total),
            };
            if enough || floor == min_p {
                break;
            }
        }

        kept.sort_unstable_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
        kept.truncate(top_k.unwrap_or(usize::MAX));
        let remaining = if top_k.is_some() || min_p > 0.0 { mass(&kept) } else { total.into() };
        let mut wanted = f64::from(top_p) * remaining;
        weights.fill(Line::ZERO);
        for (token, weight) in kept {
            floats_mut(weights)[token] = weight;
            wanted -= f64::from(weight);
            if wanted <= 0.0 {
                break;
            }
        }
    }
}

fn finite(value: f32) -> f32 {
    value.clamp(f32::MIN, f32::MAX)
}

/// The sum of some tokens' weights.
fn mass(tokens: &[(usize, f32)]) -> f64 {
    tokens.iter().map(|&(_, weight)| f64::from(weight)).sum()
}

fn peak(line: &Line) -> f32 {
    line.reduce(|a, b| if a > b { a } else { b })
}

/// The place of the largest logit, and the first among equals.
pub(crate) fn likeliest(logits: &[Line]) -> usize {
    let mut best = f32::NEG_INFINITY;
    let mut line_start = 0;
    for (index, peak) in logits.iter().map(peak).enumerate() {
        if peak > best {
            best = peak;
            line_start = index * LINE;
        }
    }
    line_start + floats(logits)[line_start..].iter().position(|&logit| logit == best).unwrap_or(0)
}

/// The token at `point`, from 0 to 1, of the cumulative weights.
fn draw(weights: &[Line], point: f64) -> usize {
    let sums: Vec<f32> = weights.iter().map(|line| line.reduce(|a, b| a + b)).collect();
    let (line, rest) = locate(&sums, point * sums.iter().copied().map(f64::from).sum::<f64>());
    line * LINE + locate(&weights[line].0, rest).0
}

/// The weight that `distance` falls in, and how far into it. Rounding never lands on a weight of zero.
fn locate(weights: &[f32], mut distance: f64) -> (usize, f64) {
    let mut found = (0, 0.0);
    for (index, &weight) in weights.iter().enumerate().filter(|&(_, &weight)| weight > 0.0) {
        found = (index, distance);
        distance -= f64::from(weight);
        if distance < 0.0 {
            break;
        }
    }
    found
}
