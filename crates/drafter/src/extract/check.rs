//! Tells a model's states from noise, before they are stored.
//!
//! Each test makes many comparisons that true states nearly always win, and that noise wins half of. None needs
//! more of the model than a few rows of its embedding and head.

use std::{collections::BTreeMap, ops::Range};

use half::bf16;

use crate::{Error, Target, corpus::Document, error::Result, model::widen, states::SLOTS};

const MIN_SHARE_WON: f64 = 0.7;
/// How many tokens a test looks at. With fewer than its minimum, chance would decide it, and it is skipped.
const SAMPLE_TOKENS: usize = 32;
const MIN_PREDICTIONS: usize = 8;
const MIN_DISTINCT_TOKENS: usize = 16;
const FINAL: usize = SLOTS - 1;

/// The states `[positions, 4, H]` of some of a document's positions.
pub(super) struct Part<'a> {
    pub(super) target: &'a Target,
    pub(super) document: &'a Document,
    pub(super) positions: Range<usize>,
    pub(super) states: &'a [f32],
}

/// The outcome of some comparisons. A tie is a loss.
#[derive(Default)]
struct Comparisons {
    won: usize,
    all: usize,
}

impl Comparisons {
    fn add(&mut self, right: f32, wrong: f32) {
        self.won += usize::from(right > wrong);
        self.all += 1;
    }

    fn beat_chance(&self) -> bool {
        self.won as f64 >= MIN_SHARE_WON * self.all as f64
    }
}

impl Part<'_> {
    pub(super) fn check_finite(&self) -> Result<()> {
        let limit = bf16::MAX.to_f32();
        // Without an early exit, so that the loop is vectorised.
        if self.states.iter().fold(true, |finite, value| finite & (value.abs() <= limit)) {
            return Ok(());
        }
        Err(Error::Refused(format!(
            "the states of row {:?} are not finite; if the model runs in float16, use bfloat16",
            self.document.id
        )))
    }

    /// Why these cannot be the model's states for these tokens.
    pub(super) fn flaw(&self) -> Result<Option<String>> {
        if let Some(position) = self.ordinary_positions().find(|&position| self.has_zero_state(position)) {
            return Ok(Some(format!("a state of token {position} is all zeros")));
        }
        if !self.predicts_generated_tokens()? {
            return Ok(Some("the final states do not predict the tokens that the model wrote".into()));
        }
        let unrelated = self.unrelated_tap()?;
        Ok(unrelated.map(|tap| format!("tap {} of 3 has no relation to the layers beside it", tap + 1)))
    }

    /// All but a row's first, which takes the attention that heads do not need, and is like no other.
    fn ordinary_positions(&self) -> Range<usize> {
        self.positions.start.max(1)..self.positions.end
    }

    fn state(&self, position: usize, slot: usize) -> &[f32] {
        let hidden = self.target.hidden;
        &self.states[((position - self.positions.start) * SLOTS + slot) * hidden..][..hidden]
    }

    fn has_zero_state(&self, position: usize) -> bool {
        (0..SLOTS).any(|slot| self.state(position, slot).iter().all(|&value| value == 0.0))
    }

    /// A sample of positions that all have different tokens.
    fn distinct_positions(&self) -> Vec<usize> {
        let by_id: BTreeMap<u32, usize> =
            self.ordinary_positions().map(|position| (self.document.ids[position], position)).collect();
        sample(&Vec::from_iter(by_id.into_values()))
    }

    /// Whether the model's head, on a final state, prefers the token that came next to the part's other tokens.
    fn predicts_generated_tokens(&self) -> Result<bool> {
        let Document { ids, generated, .. } = self.document;
        let predicting = self.positions.clone().filter(|position| generated.get(position + 1) == Some(&true));
        let predicting = sample(&Vec::from_iter(predicting));
        if predicting.len() < MIN_PREDICTIONS {
            return Ok(true);
        }
        let rivals: Vec<u32> = self.distinct_positions().into_iter().map(|position| ids[position]).collect();
        let rival_rows = floats(self.target.head_rows(&rivals)?);
        let mut comparisons = Comparisons::default();
        for position in predicting {
            // The norm's division by the state's size would change no order.
            let weighted = self.state(position, FINAL).iter().zip(&self.target.norm);
            let normed: Vec<f32> = weighted.map(|(value, weight)| value * weight).collect();
            let next = ids[position + 1];
            let logit = dot(&normed, &floats(self.target.head_rows(&[next])?));
            for (&rival, row) in rivals.iter().zip(rival_rows.chunks(self.target.hidden)) {
                if rival != next {
                    comparisons.add(logit, dot(&normed, row));
                }
            }
        }
        Ok(comparisons.beat_chance())
    }

    /// A tap that resembles neither the layer before it nor the one after. Blocks only add to the residual stream,
    /// so a token's state is more like its own state in another layer than like another token's there.
    fn unrelated_tap(&self) -> Result<Option<usize>> {
        let positions = self.distinct_positions();
        if positions.len() < MIN_DISTINCT_TOKENS {
            return Ok(None);
        }
        let hidden = self.target.hidden;
        let ids: Vec<u32> = positions.iter().map(|&position| self.document.ids[position]).collect();
        let mut layers = vec![standardised(floats(self.target.embed(&ids)?), hidden)];
        for slot in 0..SLOTS {
            let states = positions.iter().flat_map(|&position| self.state(position, slot));
            layers.push(standardised(states.copied().collect(), hidden));
        }
        let links: Vec<bool> =
            layers.windows(2).map(|pair| are_related(&pair[0], &pair[1], hidden)).collect();
        Ok(links.windows(2).position(|beside| !beside[0] && !beside[1]))
    }
}

/// Up to [`SAMPLE_TOKENS`] of the positions, evenly spread.
fn sample(positions: &[usize]) -> Vec<usize> {
    let count = positions.len().min(SAMPLE_TOKENS);
    (0..count).map(|index| positions[index * positions.len() / count]).collect()
}

/// Gives each column a mean of 0 and a norm of 1, or a few huge channels would decide every comparison.
fn standardised(mut matrix: Vec<f32>, width: usize) -> Vec<f32> {
    let rows = (matrix.len() / width) as f32;
    for column in 0..width {
        let mean = matrix[column..].iter().step_by(width).sum::<f32>() / rows;
        let squares: f32 = matrix[column..].iter().step_by(width).map(|value| (value - mean).powi(2)).sum();
        for value in matrix[column..].iter_mut().step_by(width) {
            *value = (*value - mean) / squares.sqrt().max(f32::MIN_POSITIVE);
        }
    }
    matrix
}

/// Whether each row of `lower` is, as a rule, nearer to the same row of `upper` than to the others.
fn are_related(lower: &[f32], upper: &[f32], width: usize) -> bool {
    let mut comparisons = Comparisons::default();
    for (index, row) in lower.chunks(width).enumerate() {
        let mut products: Vec<f32> = upper.chunks(width).map(|other| dot(row, other)).collect();
        let own = products.swap_remove(index);
        for other in products {
            comparisons.add(own, other);
        }
    }
    comparisons.beat_chance()
}

fn floats(values: Vec<bf16>) -> Vec<f32> {
    values.into_iter().map(widen).collect()
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}
