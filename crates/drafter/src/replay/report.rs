//! What a replay counted, and apart from that, what it estimates.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::json;
use truetoken_dataset::Run;

use super::{Flags, Method, Replay, Trial, request::Request};
use crate::{
    error::Result,
    eval::{Segment, page, repetition},
};

/// With fewer tokens, chance moves acceptance by several percent, and methods that learn have hardly begun.
const FEW_TOKENS: usize = 10_000;

/// What speculation would do for a run's traffic.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The run's folder.
    pub run: String,
    /// The model that wrote it.
    pub model: String,
    /// The drafter's folder, if one was replayed.
    pub drafter: Option<String>,
    /// What was replayed.
    pub traffic: Traffic,
    /// Counts, which assume nothing about the hardware.
    pub replayed: Vec<Replayed>,
    /// What those counts would be worth, at assumed costs.
    pub estimates: Estimates,
    /// What deserves a look, in sentences.
    pub warnings: Vec<String>,
}

/// The part of a run that was counted.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Traffic {
    /// Its rows.
    pub rows: usize,
    /// Their generated tokens, less the first of each output, which comes with its prompt.
    pub tokens: usize,
    /// Those of each segment. A marker belongs to the text beside it.
    pub segments: BTreeMap<Segment, usize>,
    /// Those that end 16 tokens which the same output has had before.
    pub repeated_tokens: usize,
    /// The rows that were left out for their defects.
    pub defective_rows: usize,
    /// The rows that were not counted, as the drafter had no states for them.
    pub rows_without_states: usize,
}

/// One method's counts.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Replayed {
    /// The method.
    pub method: Method,
    /// Its name for people.
    pub name: &'static str,
    /// For each number of drafts that was tried, the smallest first.
    pub chains: Vec<Chain>,
}

/// A method's counts with one number of drafts for a pass.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Chain {
    /// The most drafts that a pass checks.
    pub draft_tokens: usize,
    /// The tokens that a pass yields, over all passes.
    pub tokens_per_pass: f64,
    /// The same for the passes that start in each segment.
    pub segments: BTreeMap<Segment, f64>,
    /// What the server's own metrics would show, which leave out the passes without drafts.
    pub acceptance_length: f64,
    /// All passes.
    pub passes: usize,
    /// The drafts that they checked.
    pub drafted: usize,
    /// Those that they accepted.
    pub accepted: usize,
    /// Drafting pays as long as a draft costs less than this share of a plain pass.
    pub break_even_cost: f64,
}

/// What follows from the counts, if drafts cost what is assumed.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Estimates {
    /// See [`Settings::draft_cost`](super::Settings::draft_cost). The embedded engine has costs of its own.
    pub draft_cost: f64,
    /// See [`Settings::drafter_cost`](super::Settings::drafter_cost).
    pub drafter_cost: f64,
    /// In the order of [`Report::replayed`].
    pub methods: Vec<Estimate>,
}

/// One method at its best.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Estimate {
    /// The method.
    pub method: Method,
    /// The number of drafts that would decode fastest.
    pub best_draft_tokens: usize,
    /// How many times as fast as plain decoding that would be.
    pub speed_up: f64,
    /// What turns it on. Empty if it would not pay, or is on already.
    pub launch: Vec<Flags>,
}

impl Traffic {
    pub(super) fn count(&mut self, request: &Request) {
        self.repeated_tokens += repetition::repeated_tokens(request.counted_output());
        for place in request.prompt_length + 1..request.counted_until {
            self.tokens += 1;
            if let Some(segment) = request.segment_at(place) {
                *self.segments.entry(segment).or_default() += 1;
            }
        }
    }
}

impl Trial {
    fn chain(&self) -> Chain {
        let tally = &self.tally;
        Chain {
            draft_tokens: self.draft_tokens,
            tokens_per_pass: tally.all.tokens_per_pass(),
            segments: tally
                .segments
                .iter()
                .map(|(&segment, part)| (segment, part.tokens_per_pass()))
                .collect(),
            acceptance_length: 1.0 + tally.accepted as f64 / tally.passes_with_drafts.max(1) as f64,
            passes: tally.all.passes,
            drafted: tally.drafted,
            accepted: tally.accepted,
            break_even_cost: (tally.all.tokens - tally.all.passes) as f64 / tally.drafted.max(1) as f64,
        }
    }

    fn speed_up(&self) -> f64 {
        self.tally.all.tokens as f64 / self.tally.cost
    }
}

impl Replay<'_> {
    pub(super) fn report(self, run: &Run) -> Result<Report> {
        let mut replayed = Vec::new();
        let mut methods = Vec::new();
        for trials in self.trials.chunk_by(|a, b| a.method == b.method) {
            let method = trials[0].method;
            replayed.push(Replayed {
                method,
                name: method.name(),
                chains: trials.iter().map(Trial::chain).collect(),
            });
            // Among equals this takes the last, and so the shortest.
            let best = trials.iter().rev().max_by(|a, b| a.speed_up().total_cmp(&b.speed_up()));
            methods.push(self.estimate(best.unwrap_or(&trials[0]))?);
        }
        Ok(Report {
            run: run.path().display().to_string(),
            model: run.manifest().model.clone(),
            drafter: self.drafter.map(|drafter| drafter.folder.display().to_string()),
            replayed,
            estimates: Estimates {
                draft_cost: self.settings.draft_cost,
                drafter_cost: self.settings.drafter_cost,
                methods,
            },
            warnings: self.warnings(),
            traffic: self.traffic,
        })
    }

    fn estimate(&self, best: &Trial) -> Result<Estimate> {
        let mut launch = Vec::new();
        if best.speed_up() > 1.0 {
            let drafter = self.drafter.map(|drafter| drafter.folder.as_path());
            launch = best.method.flags(best.draft_tokens, &self.settings, drafter)?;
        }
        Ok(Estimate {
            method: best.method,
            best_draft_tokens: best.draft_tokens,
            speed_up: best.speed_up(),
            launch,
        })
    }

    fn warnings(&self) -> Vec<String> {
        let Traffic { tokens, repeated_tokens, defective_rows, rows_without_states, .. } = self.traffic;
        let mut warnings = Vec::from_iter(repetition::warning(repeated_tokens, tokens));
        if tokens < FEW_TOKENS {
            warnings.push(format!("Only {tokens} tokens were replayed, so the figures are rough."));
        }
        if defective_rows > 0 {
            warnings.push(format!("Rows left out for their defects: {defective_rows}."));
        }
        if rows_without_states > 0 {
            warnings.push(format!(
                "Rows that no method counts, as they have no stored states: {rows_without_states}."
            ));
        }
        warnings
    }
}

impl Report {
    /// Each method's counts for its best chain, with the estimate that chose it.
    pub fn best_chains(&self) -> impl Iterator<Item = (&Chain, &Estimate)> {
        self.replayed.iter().zip(&self.estimates.methods).filter_map(|(replayed, estimate)| {
            let chain = replayed.chains.iter().find(|chain| chain.draft_tokens == estimate.best_draft_tokens);
            Some((chain?, estimate))
        })
    }

    /// The report as a page that stands alone. It holds none of the run's text.
    pub fn to_html(&self) -> String {
        let best = self.best_chains().map(
            |(chain, estimate)| json!({"name": estimate.method.name(), "chain": chain, "estimate": estimate}),
        );
        let values =
            json!({"report": self, "best": best.collect::<Vec<_>>(), "lengths": super::CHAIN_LENGTHS});
        page::render(include_str!("page.html"), values)
    }
}
