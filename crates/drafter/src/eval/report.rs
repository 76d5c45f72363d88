//! The figures of an evaluation.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use truetoken_turn::DraftCounts;

use super::{
    Evaluation, Segment,
    answer::{Answer, Origin, TimedPair, Timing, Trial},
    html::Sample,
    lookup, repetition, segments,
};
use crate::{Error, Point, error::Result};

/// A drafter with a tap or a mask off by one stays below this, and hardly any other does.
const SUSPECT_LENGTH: f64 = 1.1;
const SAMPLES_PER_SOURCE: usize = 2;

/// How well speculation did.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The drafter's folder, if one was named.
    pub drafter: Option<String>,
    /// The model that it drafted for.
    pub model: String,
    /// The server that answered, if the embedded engine did not.
    pub upstream: Option<String>,
    /// The longest chain of drafts.
    pub draft_tokens: usize,
    /// The temperature of the answers.
    pub temperature: f64,
    /// The figures over all sources.
    #[serde(flatten)]
    pub total: Figures,
    /// The figures for each source.
    pub sources: BTreeMap<String, Figures>,
    /// The figures for each segment that the answers had. Empty for a server, which reports only counts.
    pub segments: BTreeMap<Segment, SegmentFigures>,
    /// How many tokens the drafter can propose, if that is known.
    pub draft_vocabulary: Option<usize>,
    /// The markers that the model wrote, or ends its turns with, and that the drafter cannot propose.
    pub missing_markers: Vec<String>,
    /// What deserves a look, in sentences.
    pub warnings: Vec<String>,
    #[serde(skip)]
    pub(super) curve: Vec<Point>,
    #[serde(skip)]
    pub(super) samples: Vec<Sample>,
}

/// What was measured on a set of prompts.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Figures {
    /// The turns that were answered.
    pub prompts: usize,
    /// The tokens of their answers.
    pub tokens: usize,
    /// How the drafts did.
    #[serde(flatten)]
    pub drafter: Acceptance,
    /// The acceptance length when the passes that had no draft count too.
    pub tokens_per_pass: f64,
    /// The tokens that end 16 which the same answer has had before.
    pub repeated_tokens: usize,
    /// How drafts copied from earlier in the same text would have done.
    pub prompt_lookup: Acceptance,
    /// The share of the tokens that are in the draft vocabulary, if that is known.
    pub vocabulary_coverage: Option<f64>,
    /// Absent if no answer was timed.
    pub speed: Option<Speed>,
}

/// How many drafts the model accepted.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Acceptance {
    /// The tokens that one pass of the model yields: its accepted drafts, and one of its own.
    pub acceptance_length: f64,
    /// The share of passes that accepted their first draft, their second, and so on. Empty if a server does not say.
    pub acceptance_by_position: Vec<f64>,
    /// The passes that checked drafts.
    pub passes: u64,
}

/// The same answers, timed one at a time: as the embedded engine serves them, and without drafts.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Speed {
    /// How many answers were timed.
    pub prompts: usize,
    /// The pace of decoding with drafts, from each answer's first token to its last.
    pub tokens_per_second: f64,
    /// The tokens that a pass then yielded.
    pub tokens_per_pass: f64,
    /// The pace without drafts.
    pub plain_tokens_per_second: f64,
    /// The ratio of the two.
    pub speed_up: f64,
    /// That ratio when the time to read the prompts counts too.
    pub speed_up_with_prompts: f64,
    /// Whether both gave the same tokens, as they must.
    pub identical: bool,
}

/// How the drafter did on one part of the answers.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct SegmentFigures {
    /// Its tokens.
    pub tokens: usize,
    /// Those that were compared with a draft.
    pub checked: usize,
    /// Those that were the draft.
    pub accepted: usize,
    /// The share of the checked that were accepted, if any were checked.
    pub acceptance_rate: Option<f64>,
}

impl Evaluation {
    pub(super) fn report(&self, upstream: Option<String>, all: &[Trial]) -> Result<Report> {
        let trials: Vec<&Trial> = all.iter().filter(|trial| !trial.answers.is_empty()).collect();
        if trials.is_empty() {
            let reason = "no prompt leaves room for an answer in the model's context; give shorter prompts";
            return Err(Error::Refused(reason.into()));
        }
        let positions = trials.iter().map(|trial| trial.tally.by_position.len()).max();
        let draft_tokens = positions.filter(|&count| count > 0).unwrap_or(self.settings.draft_tokens);
        let answers = trials.iter().flat_map(|trial| &trial.answers);
        let samples = trials.iter().flat_map(|trial| {
            let traced = trial.answers.iter().filter(|answer| !answer.origins.is_empty());
            traced.take(SAMPLES_PER_SOURCE).map(|answer| Sample::new(trial.source, answer, &self.codec))
        });
        let sources = trials.iter().map(|trial| (trial.source.into(), self.figures(&[trial], draft_tokens)));
        let mut report = Report {
            drafter: self.drafter.as_ref().map(|drafter| drafter.folder.display().to_string()),
            model: self.model.clone(),
            upstream,
            draft_tokens,
            temperature: self.settings.temperature,
            total: self.figures(&trials, draft_tokens),
            sources: sources.collect(),
            segments: self.segment_figures(answers.clone())?,
            draft_vocabulary: self.vocabulary().map(<[u32]>::len),
            missing_markers: self.missing_markers(answers)?,
            warnings: Vec::new(),
            curve: self.drafter.as_ref().map_or(Vec::new(), |drafter| drafter.curve.clone()),
            samples: samples.collect::<Result<_>>()?,
        };
        report.warnings = self.warnings(&report);
        report.warnings.extend(left_out_warnings(all));
        Ok(report)
    }

    fn vocabulary(&self) -> Option<&[u32]> {
        self.drafter.as_ref()?.vocabulary.as_deref()
    }

    fn can_draft(&self, id: u32) -> bool {
        self.vocabulary().is_none_or(|vocabulary| vocabulary.binary_search(&id).is_ok())
    }

    fn figures(&self, trials: &[&Trial], draft_tokens: usize) -> Figures {
        let mut drafter = DraftCounts::default();
        let mut copied = DraftCounts::for_chains_of(draft_tokens);
        let mut prompts = 0;
        let mut tokens = 0;
        let mut covered = 0;
        let mut repeated_tokens = 0;
        for trial in trials {
            drafter.add(&trial.tally);
        }
        for Answer { question, ids, .. } in trials.iter().flat_map(|trial| &trial.answers) {
            lookup::replay(&question.ids, ids, draft_tokens, &mut copied);
            prompts += 1;
            tokens += ids.len();
            repeated_tokens += repetition::repeated_tokens(ids);
            covered += ids.iter().filter(|&&id| self.can_draft(id)).count();
        }
        // Each answer's first token comes with its prompt. Any that the counts leave over took a pass of its own.
        let passes =
            (tokens.saturating_sub(prompts) as u64).saturating_sub(drafter.accepted).max(drafter.passes);
        Figures {
            prompts,
            tokens,
            drafter: Acceptance::of(&drafter),
            tokens_per_pass: 1.0 + drafter.accepted as f64 / passes.max(1) as f64,
            repeated_tokens,
            prompt_lookup: Acceptance::of(&copied),
            vocabulary_coverage: self.vocabulary().map(|_| covered as f64 / tokens.max(1) as f64),
            speed: Speed::of(&trials.iter().flat_map(|trial| &trial.races).collect::<Vec<_>>()),
        }
    }

    fn segment_figures<'a>(
        &self,
        answers: impl Iterator<Item = &'a Answer>,
    ) -> Result<BTreeMap<Segment, SegmentFigures>> {
        let mut all = BTreeMap::<_, SegmentFigures>::new();
        for answer in answers {
            let segments = segments::with_markers_apart(&answer.ids, answer.question.start, &self.codec)?;
            for (segment, origin) in segments.into_iter().zip(&answer.origins) {
                let figures = all.entry(segment).or_default();
                figures.tokens += 1;
                figures.checked += usize::from(*origin != Origin::Undrafted);
                figures.accepted += usize::from(*origin == Origin::Accepted);
            }
        }
        for figures in all.values_mut().filter(|figures| figures.checked > 0) {
            figures.acceptance_rate = Some(figures.accepted as f64 / figures.checked as f64);
        }
        Ok(all)
    }

    /// Vocabularies reserve hundreds of markers that are never written, and those are no loss.
    fn missing_markers<'a>(&self, answers: impl Iterator<Item = &'a Answer>) -> Result<Vec<String>> {
        let tokenizer = self.codec.tokenizer()?;
        let ends = self.codec.end_ids();
        let written = answers
            .flat_map(|answer| &answer.ids)
            .filter(|id| tokenizer.is_marker(**id) || ends.contains(id));
        let missing: BTreeSet<u32> =
            written.chain(ends.first()).copied().filter(|&id| !self.can_draft(id)).collect();
        missing.into_iter().map(|id| Ok(tokenizer.decode(&[id])?)).collect()
    }

    fn warnings(&self, report: &Report) -> Vec<String> {
        let mut warnings = Vec::new();
        let Figures { prompts, tokens, drafter, repeated_tokens, .. } = &report.total;
        if !report.missing_markers.is_empty() {
            warnings.push(format!(
                "The draft vocabulary lacks {}, so a chain always breaks there. `drafter train` keeps every marker.",
                report.missing_markers.join(", ")
            ));
        }
        if drafter.passes == 0 {
            warnings.push("No draft was checked; try longer answers.".into());
        } else if self.drafter.is_some() && drafter.acceptance_length < SUSPECT_LENGTH {
            warnings.push(
                "Hardly a draft was accepted. Check that the drafter was trained for this model, on the taps that \
                 its config.json names."
                    .into(),
            );
        }
        warnings.extend(repetition::warning(*repeated_tokens, *tokens));
        // Only an answer's last pass may count more tokens than it delivers.
        let counted = drafter.acceptance_length * drafter.passes as f64;
        if counted > (tokens + prompts * (report.draft_tokens + 1)) as f64 {
            warnings.push(
                "The server counted more tokens than these answers have, so its figures include other traffic.".into(),
            );
        }
        warnings
    }
}

fn left_out_warnings(trials: &[Trial]) -> Vec<String> {
    let mut warnings = Vec::new();
    let too_long: usize = trials.iter().map(|trial| trial.left_out.too_long).sum();
    if too_long > 0 {
        warnings.push(format!("Prompts left out as too long for the model's context: {too_long}."));
    }
    let off_script: usize = trials.iter().map(|trial| trial.left_out.off_script).sum();
    if off_script > 0 {
        warnings.push(format!(
            "Turns left out, as the turn before had no answer or other calls than the prompt file's: {off_script}."
        ));
    }
    warnings
}

impl Acceptance {
    fn of(tally: &DraftCounts) -> Self {
        let shares = tally.by_position.iter().map(|&accepted| accepted as f64 / tally.passes.max(1) as f64);
        Self {
            acceptance_length: tally.acceptance_length(),
            acceptance_by_position: shares.collect(),
            passes: tally.passes,
        }
    }
}

impl Speed {
    fn of(pairs: &[&TimedPair]) -> Option<Self> {
        let mut drafted = Timing::default();
        let mut plain = Timing::default();
        for pair in pairs {
            drafted.add(pair.drafted);
            plain.add(pair.plain);
        }
        if drafted.tokens == 0 {
            return None;
        }
        Some(Self {
            prompts: pairs.len(),
            tokens_per_second: drafted.tokens_per_second(),
            tokens_per_pass: drafted.tokens as f64 / drafted.passes as f64,
            plain_tokens_per_second: plain.tokens_per_second(),
            speed_up: drafted.tokens_per_second() / plain.tokens_per_second(),
            speed_up_with_prompts: plain.total().div_duration_f64(drafted.total()),
            identical: pairs.iter().all(|pair| pair.is_identical),
        })
    }
}
