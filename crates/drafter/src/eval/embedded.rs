//! Evaluation on the embedded engine, which shows every draft and can be timed without the drafter.

use std::{path::Path, time::Instant};

use truetoken_engine::{Engine, Event, Options, Request, Sampling};
use truetoken_turn::DraftCounts;

use super::{
    Evaluation, Question, Report,
    answer::{Answer, Origin, TimedPair, Timing, Trial},
};
use crate::error::Result;

impl Evaluation {
    /// Answers the prompts one at a time with the model in `folder`, and calls `progress` after each.
    ///
    /// It blocks, and must not be called from async code.
    pub fn on_engine(&self, folder: &Path, mut progress: impl FnMut()) -> Result<Report> {
        let plain = Options { threads: self.settings.threads, ..Default::default() };
        let drafter = Some(self.folder.clone());
        let draft_tokens = self.settings.draft_tokens;
        let drafting = Engine::load(folder, Options { drafter, draft_tokens, ..plain.clone() })?;
        // An engine of its own, so that the baseline pays nothing for the drafter.
        let plain = (self.settings.timed > 0).then(|| Engine::load(folder, plain)).transpose()?;

        let mut trials = Vec::new();
        for (source, questions) in &self.sources {
            let tally = DraftCounts::for_chains_of(draft_tokens);
            let mut trial = Trial { source, answers: Vec::new(), tally, races: Vec::new() };
            for (index, question) in self.fitting(questions, drafting.context_length()).enumerate() {
                let baseline = plain.as_ref().filter(|_| index < self.settings.timed);
                // They take turns to go first, so that a change in the machine's load falls on both.
                let before = self.ask_baseline(baseline.filter(|_| index % 2 == 0), question)?;
                let (answer, drafted) = self.ask(&drafting, question, &mut trial.tally)?;
                let after = self.ask_baseline(baseline.filter(|_| index % 2 == 1), question)?;
                if let Some((other, plain)) = before.or(after) {
                    trial.races.push(TimedPair { drafted, plain, is_identical: other.ids == answer.ids });
                }
                trial.answers.push(answer);
                progress();
            }
            trials.push(trial);
        }
        self.report(None, &trials)
    }

    fn ask_baseline<'a>(
        &self,
        engine: Option<&Engine>,
        question: &'a Question,
    ) -> Result<Option<(Answer<'a>, Timing)>> {
        let Some(engine) = engine else { return Ok(None) };
        self.ask(engine, question, &mut DraftCounts::default()).map(Some)
    }

    fn ask<'a>(
        &self,
        engine: &Engine,
        question: &'a Question,
        tally: &mut DraftCounts,
    ) -> Result<(Answer<'a>, Timing)> {
        let temperature = self.settings.temperature as f32;
        let seed = question.seed.into();
        let request = Request {
            prompt: question.ids.clone(),
            max_tokens: self.settings.max_tokens,
            sampling: Sampling { temperature, seed, ..Default::default() },
            stop_ids: self.codec.end_ids().into(),
            report_drafts: true,
            ..Default::default()
        };
        let mut ids = Vec::new();
        let mut origins = Vec::new();
        let mut first_token = None;
        let started = Instant::now();
        let mut generation = engine.generate(request)?;
        loop {
            match generation.blocking_next().ok_or(truetoken_engine::Error::Stopped)? {
                Event::Drafted { drafts, accepted } => {
                    tally.count(1, accepted);
                    origins.resize(ids.len() + accepted, Origin::Accepted);
                    origins.extend(drafts.get(accepted).copied().map(Origin::Corrected));
                }
                Event::Tokens(more) => {
                    first_token.get_or_insert_with(Instant::now);
                    ids.extend(more);
                    // This also drops the drafts that followed an accepted end of the turn.
                    origins.resize(ids.len(), Origin::Undrafted);
                }
                Event::Finished { .. } => break,
                _ => {}
            }
        }
        let first_token = first_token.unwrap_or(started);
        let tokens = ids.len().saturating_sub(1);
        let timing = Timing { prompt: first_token - started, decoding: first_token.elapsed(), tokens };
        Ok((Answer { question, ids, origins }, timing))
    }
}
