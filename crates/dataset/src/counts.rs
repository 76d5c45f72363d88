//! Judges rebuilt ids by their provider's token counts.
//!
//! Ids that are fewer or more than the provider counted are not those that the model saw or wrote. But a provider may
//! leave a fixed few tokens out of every count, such as the end token. Only many of its rows can show that, so the
//! judgement is made again whenever a run is read.

use std::collections::HashMap;

use serde::Deserialize;

use crate::{CountDifference, Defect, Origin, Row, Usage};

/// An offset is believed once this many of a provider's rows have it,
const MIN_ROWS_WITH_OFFSET: usize = 8;
/// and this share of its rows whose difference is small enough to be one.
const MIN_PERCENT_WITH_OFFSET: usize = 80;

/// A part of a row that providers count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Part {
    Prompt,
    Output,
    /// It has no end token, which is what most offsets are.
    CutOutput,
}

impl Part {
    /// The markers that open or end a turn. A greater difference, however constant, is text that the row lacks or adds.
    fn max_offset(self) -> u64 {
        if self == Self::Prompt { 8 } else { 4 }
    }
}

/// The fields of a row that its [`Comparison`] follows from.
#[derive(Deserialize)]
pub(crate) struct CountFields {
    origin: Origin,
    finish_reason: String,
    usage: Option<Usage>,
    count_difference: Option<CountDifference>,
    provider: Option<String>,
}

/// How one rebuilt row differs from its provider's counts.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Comparison {
    provider: Option<String>,
    differences: Vec<(Part, i64)>,
}

impl CountFields {
    /// `None` for sampled ids, and where the provider gave no counts.
    pub(crate) fn compare(self) -> Option<Comparison> {
        let has_counts = self.usage.is_some() || self.count_difference.is_some();
        if self.origin != Origin::Rebuilt || !has_counts {
            return None;
        }
        let difference = self.count_difference.unwrap_or_default();
        let output = if crate::row::is_cut(&self.finish_reason) { Part::CutOutput } else { Part::Output };
        let mut differences = vec![(output, difference.completion)];
        if self.usage.is_none_or(|usage| usage.prompt_tokens > 0) {
            differences.push((Part::Prompt, difference.prompt));
        }
        Some(Comparison { provider: self.provider, differences })
    }
}

impl Comparison {
    pub(crate) fn of(row: &Row) -> Option<Self> {
        let fields = CountFields {
            origin: row.origin,
            finish_reason: row.finish_reason.clone(),
            usage: row.usage,
            count_difference: row.count_difference,
            provider: row.provider.clone(),
        };
        fields.compare()
    }

    /// The greater of its differences.
    pub(crate) fn distance(&self) -> u64 {
        self.differences.iter().map(|(_, difference)| difference.unsigned_abs()).max().unwrap_or(0)
    }
}

/// For each provider and part, how many rows have each difference that could be an offset.
#[derive(Clone, Debug, Default)]
pub(crate) struct CountOffsets(HashMap<Option<String>, HashMap<(Part, i64), usize>>);

impl CountOffsets {
    pub(crate) fn observe(&mut self, comparison: &Comparison) {
        let rows = self.0.entry(comparison.provider.clone()).or_default();
        for &(part, difference) in &comparison.differences {
            if difference.unsigned_abs() <= part.max_offset() {
                *rows.entry((part, difference)).or_default() += 1;
            }
        }
    }

    /// Takes a new row as evidence, and judges it.
    pub(crate) fn admit(&mut self, row: &mut Row) {
        if let Some(comparison) = Comparison::of(row) {
            self.observe(&comparison);
        }
        self.judge(row);
    }

    /// Gives the row the defects that its counts call for, in the place of those from an earlier judgement.
    pub(crate) fn judge(&self, row: &mut Row) {
        row.defects.retain(|defect| !defect.is_miscount());
        let Some(comparison) = Comparison::of(row) else { return };
        for (part, excess) in self.unexplained(&comparison) {
            let part = if part == Part::Prompt { "prompt" } else { "output" };
            let relation = if excess > 0 { "more" } else { "fewer" };
            let tokens = excess.unsigned_abs();
            let detail =
                format!("the {part} has {relation} tokens than the provider's count implies, by {tokens}");
            row.defects.push(Defect { kind: Defect::MISCOUNTED.into(), detail });
        }
    }

    pub(crate) fn is_miscounted(&self, comparison: &Comparison) -> bool {
        self.unexplained(comparison).next().is_some()
    }

    /// What is left of each difference without the provider's offset, where anything is.
    fn unexplained(&self, comparison: &Comparison) -> impl Iterator<Item = (Part, i64)> {
        comparison.differences.iter().filter_map(|&(part, difference)| {
            let excess = difference.saturating_sub(self.offset(&comparison.provider, part));
            (excess != 0).then_some((part, excess))
        })
    }

    fn offset(&self, provider: &Option<String>, part: Part) -> i64 {
        let Some(rows) = self.0.get(provider) else { return 0 };
        let mut of_part = rows.iter().filter(|((counted, _), _)| *counted == part);
        let total: usize = of_part.clone().map(|(_, rows)| rows).sum();
        let least = MIN_ROWS_WITH_OFFSET.max((total * MIN_PERCENT_WITH_OFFSET).div_ceil(100));
        of_part.find(|(_, rows)| **rows >= least).map_or(0, |((_, difference), _)| *difference)
    }
}
