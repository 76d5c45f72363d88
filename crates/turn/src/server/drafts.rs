//! What servers report of their speculative decoding.

use super::Server;
use crate::Error;

/// No server drafts longer chains, so a position past this is not a position.
pub(super) const MAX_POSITIONS: usize = 256;

/// The model's passes that checked drafts, and what they accepted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DraftCounts {
    /// The passes that checked a chain of drafts.
    pub passes: u64,
    /// The tokens in those chains, where a server counted them.
    pub drafted: u64,
    /// Those of them that the model accepted.
    pub accepted: u64,
    /// How many passes accepted their first draft, their second, and so on. Empty if a server does not say.
    pub by_position: Vec<u64>,
}

/// A server's own summary of its speculation since it started.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct DraftSummary {
    /// Its name for the method, such as `EAGLE3`.
    pub algorithm: String,
    /// See [`DraftCounts::acceptance_length`].
    pub acceptance_length: Option<f64>,
}

impl DraftCounts {
    /// No passes yet, of chains with this many drafts.
    pub fn for_chains_of(drafts: usize) -> Self {
        Self { by_position: vec![0; drafts], ..Self::default() }
    }

    /// Counts `passes` that accepted this many drafts each.
    pub fn count(&mut self, passes: u64, accepted: usize) {
        self.add(&Self {
            passes,
            drafted: 0,
            accepted: passes.saturating_mul(accepted as u64),
            by_position: vec![passes; accepted],
        });
    }

    /// Counts all that `other` has.
    pub fn add(&mut self, other: &Self) {
        self.passes = self.passes.saturating_add(other.passes);
        self.drafted = self.drafted.saturating_add(other.drafted);
        self.accepted = self.accepted.saturating_add(other.accepted);
        self.by_position.resize(self.by_position.len().max(other.by_position.len()), 0);
        for (sum, more) in self.by_position.iter_mut().zip(&other.by_position) {
            *sum = sum.saturating_add(*more);
        }
    }

    /// What was counted after `earlier`, or `None` if a count fell, as it does when a server restarts.
    pub fn since(mut self, earlier: &Self) -> Option<Self> {
        self.passes = self.passes.checked_sub(earlier.passes)?;
        self.drafted = self.drafted.checked_sub(earlier.drafted)?;
        self.accepted = self.accepted.checked_sub(earlier.accepted)?;
        for (count, earlier) in self.by_position.iter_mut().zip(&earlier.by_position) {
            *count = count.checked_sub(*earlier)?;
        }
        Some(self)
    }

    /// The tokens that a pass yields: its accepted drafts, and one of its own.
    pub fn acceptance_length(&self) -> f64 {
        1.0 + self.accepted as f64 / self.passes.max(1) as f64
    }
}

impl Server {
    /// The counts over all its requests so far, or `None` if it keeps none. A server without
    /// [`draft_counters`](super::Capabilities::draft_counters) may count in [`TokenOutput`](crate::TokenOutput).
    pub async fn draft_counters(&self) -> Result<Option<DraftCounts>, Error> {
        if !self.capabilities().draft_counters {
            return Ok(None);
        }
        match self.endpoint.get_text("/metrics").await {
            Ok(metrics) => Ok(sum_counters(&metrics)),
            Err(error) if error.status.is_some() => {
                let message = format!(
                    "the upstream's /metrics cannot be read ({error}); vLLM has it unless --disable-log-stats is \
                     given, and llama.cpp with --metrics"
                );
                Err(Error { message, ..error })
            }
            Err(error) => Err(error),
        }
    }

    /// Its own summary, if it speculates and gives one.
    pub async fn draft_summary(&self) -> Option<DraftSummary> {
        self.dialect.0.draft_summary(&self.endpoint).await
    }
}

/// Sums `vllm:spec_decode_num_*_total` over the engines of vLLM 0.32. Newer builds of llama.cpp have the same names
/// after `llamacpp:` (commit f5e6915c2).
fn sum_counters(metrics: &str) -> Option<DraftCounts> {
    let mut total: Option<DraftCounts> = None;
    for sample in metrics.lines().filter_map(Sample::read) {
        let mut counts = DraftCounts::default();
        match (sample.counter, sample.position) {
            ("drafts", _) => counts.passes = sample.value,
            ("draft_tokens", _) => counts.drafted = sample.value,
            ("accepted_tokens", _) => counts.accepted = sample.value,
            ("accepted_tokens_per_pos", Some(position @ ..MAX_POSITIONS)) => {
                counts.by_position = vec![0; position];
                counts.by_position.push(sample.value);
            }
            _ => continue,
        }
        total.get_or_insert_default().add(&counts);
    }
    total
}

/// A line such as `vllm:spec_decode_num_accepted_tokens_per_pos_total{engine="0",position="2"} 49.0`.
struct Sample<'a> {
    counter: &'a str,
    position: Option<usize>,
    value: u64,
}

impl<'a> Sample<'a> {
    fn read(line: &'a str) -> Option<Self> {
        if line.starts_with('#') {
            return None;
        }
        let (_, name) = line.split_once(":spec_decode_num_")?;
        let (counter, after_name) = name.split_once("_total")?;
        let (labels, after_labels) = after_name.rsplit_once('}').unwrap_or(("", after_name));
        let value: f64 = after_labels.split_whitespace().next()?.parse().ok()?;
        Some(Self { counter, position: position_in(labels), value: value as u64 })
    }
}

fn position_in(labels: &str) -> Option<usize> {
    let (_, rest) = labels.split_once("position=\"")?;
    rest.split('"').next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    const METRICS: &str = r#"# TYPE vllm:spec_decode_num_drafts_total counter
vllm:spec_decode_num_drafts_total{engine="0",model_name="a} 7"} 4.0
vllm:spec_decode_num_drafts_total{engine="1"} 6.0 1790000000
vllm:spec_decode_num_drafts_created{engine="0"} 1.79e+09
llamacpp:spec_decode_num_draft_tokens_total 3e1
vllm:spec_decode_num_accepted_tokens_total{engine="0"} 12
vllm:spec_decode_num_accepted_tokens_per_pos_total{position="1"} 5
vllm:spec_decode_num_accepted_tokens_per_pos_total{position="4000000000"} 5
"#;

    #[test]
    fn counters_are_summed_over_their_labels() {
        let expected = DraftCounts { passes: 10, drafted: 30, accepted: 12, by_position: vec![0, 5] };
        assert_eq!(sum_counters(METRICS), Some(expected));
        assert_eq!(sum_counters("vllm:num_requests_running 0"), None);
    }

    #[test]
    fn counters_that_fell_have_no_difference() {
        let earlier = sum_counters(METRICS).unwrap();
        let later = sum_counters(&METRICS.repeat(2)).unwrap();
        assert_eq!(earlier.clone().since(&later), None);
        assert_eq!(later.since(&earlier), Some(earlier));
    }
}
