//! The training loop.

use std::{
    ops::ControlFlow,
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use super::{
    Curve, Point, Report, Training, Validation, device,
    optimiser::Optimiser,
    saved::Saved,
    schedule::{self, Group},
    start::{self, TapScales},
    validation::Tally,
};
use crate::{
    Error,
    checkpoint::{self, PerParameter},
    corpus::Document,
    error::Result,
    model::Batch,
    tensors::all_finite,
};

const VALIDATIONS: usize = 10;
/// A checkpoint is written at each validation, and at least this often.
const SAVE_INTERVAL: Duration = Duration::from_secs(600);
/// How many rows the taps' sizes are measured on.
const SAMPLE_ROWS: usize = 32;
/// How many drafting rows the checks at the start look at.
const CHECKED_TOKENS: usize = 300;
/// A model's own samples agree with its best guess far more often than this.
const MIN_TEACHER_ACCURACY: f64 = 0.05;

pub(super) struct Session<'a> {
    job: &'a Training,
    training: Group<'a>,
    validation: Group<'a>,
    scales: TapScales,
    optimiser: Optimiser,
    points: Vec<Point>,
}

struct Scheduled {
    batch: Batch,
    /// How many passes over the rows are done after it.
    epoch: f64,
}

impl<'a> Session<'a> {
    pub(super) fn open(job: &'a Training) -> Result<Self> {
        let Training { corpus, model, .. } = job;
        let schedule::Split { training, validation } = schedule::split(&corpus.documents)?;
        let session = match &job.saved {
            Some(saved) => Self {
                job,
                training,
                validation,
                scales: saved.scales(model)?,
                optimiser: saved.optimiser(model)?,
                points: saved.points.clone(),
            },
            None => {
                let sample = training.iter().take(SAMPLE_ROWS).map(|&document| load(job, &[document], None));
                let scales = TapScales::measure(&model.config, sample)?;
                let optimiser = Optimiser::new(model, first_weights(job, &scales)?)?;
                Self { job, training, validation, scales, optimiser, points: Vec::new() }
            }
        };
        session.check()?;
        Ok(session)
    }

    /// Looks for faults that would let a run finish and be worthless.
    fn check(&self) -> Result<()> {
        let Training { corpus, model, .. } = self.job;
        let whole =
            self.training.iter().take(SAMPLE_ROWS).max_by_key(|document| document.draft_positions().count());
        let whole = whole.expect("some rows are always learnt from");
        let start = whole.start_with(CHECKED_TOKENS);
        let mut batch = Batch::pack(&[(&start, corpus.store.read(whole)?)], &corpus.target)?;
        batch.scale_taps(&self.scales.0);
        let accuracy = model.teacher_accuracy(&batch)?;
        if accuracy < MIN_TEACHER_ACCURACY {
            tracing::warn!(
                "the final states of row {} predict only {:.0}% of its tokens; if this model wrote it, their \
                 server was launched with other layer ids or another model",
                whole.row,
                100.0 * accuracy
            );
        }
        if model.device.is_cuda() && self.points.is_empty() {
            device::check_against_cpu(model, &corpus.target, &self.optimiser.values()?, &batch)?;
        }
        Ok(())
    }

    pub(super) fn run(mut self, mut observe: impl FnMut(&Point) -> ControlFlow<()>) -> Result<Report> {
        if self.job.init.is_some() && self.points.is_empty() {
            let validation = Some(self.validate()?);
            self.points.push(Point {
                step: 0,
                epoch: 0.0,
                loss: None,
                learning_rate: 0.0,
                tokens: 0,
                validation,
            });
            _ = observe(&self.points[0]);
        }
        let job = self.job;
        let done = self.optimiser.step;
        let training = self.training.clone();
        let scales = TapScales(self.scales.0.clone());
        thread::scope(|scope| {
            // Reading runs ahead of training, and ends when the receiver is dropped.
            let (sender, batches) = mpsc::sync_channel(2);
            scope.spawn(move || {
                batches_after(job, &training, &scales, done).try_for_each(|batch| sender.send(batch).ok())
            });
            let mut saved = Instant::now();
            for batch in batches {
                let point = self.learn(batch?)?;
                let flow = observe(&point);
                let is_validated = point.validation.is_some();
                self.points.push(point);
                if flow.is_break() || self.optimiser.step == job.plan.steps {
                    break;
                } else if is_validated || saved.elapsed() >= SAVE_INTERVAL {
                    self.save()?;
                    saved = Instant::now();
                }
            }
            self.save()
        })?;
        Ok(Report {
            step: self.optimiser.step,
            before: self
                .points
                .first()
                .filter(|point| point.step == 0)
                .and_then(|point| point.validation.clone()),
            after: self.points.iter().rev().find_map(|point| point.validation.clone()),
        })
    }

    fn learn(&mut self, Scheduled { batch, epoch }: Scheduled) -> Result<Point> {
        let Training { model, plan, .. } = self.job;
        let step = self.optimiser.step + 1;
        let learning_rate = plan.settings.learning_rate_at(step, plan.steps);
        let outcome = self.optimiser.learn(model, &batch, learning_rate)?;
        let is_due = step * VALIDATIONS / plan.steps > (step - 1) * VALIDATIONS / plan.steps;
        Ok(Point {
            step,
            epoch,
            loss: Some(outcome.loss),
            learning_rate,
            tokens: self.points.last().map_or(0, |point| point.tokens) + batch.reach.len() as u64,
            validation: is_due.then(|| self.validate()).transpose()?,
        })
    }

    fn validate(&self) -> Result<Validation> {
        let weights = self.optimiser.weights()?;
        let mut tally = Tally::default();
        for documents in schedule::pack(&self.validation, self.job.plan.settings.batch_tokens) {
            let batch = load(self.job, &documents, Some(&self.scales))?;
            tally.add(&batch, &self.job.model.score(&weights, &batch)?.0);
        }
        let validation = tally.finish();
        if validation.loss.is_finite() {
            Ok(validation)
        } else {
            Err(Error::Diverged { step: self.optimiser.step })
        }
    }

    /// The state goes first. The other files follow from it, so a resumed run mends them after a crash between.
    fn save(&self) -> Result<()> {
        let Training { corpus, model, out, identity, .. } = self.job;
        let mut values = self.optimiser.values()?;
        if !values.values().all(|values| all_finite(values)) {
            return Err(Error::Diverged { step: self.optimiser.step });
        }
        Saved::write(out, identity, &self.optimiser, &self.scales, &self.points)?;
        self.scales.fold(&mut values);
        let config = model.config.trained_on(&corpus.target, corpus.store.taps);
        checkpoint::write(out, &config, checkpoint::entries(&config, &values), &model.vocabulary)?;
        Curve::write(out, &self.points)
    }
}

fn first_weights(job: &Training, scales: &TapScales) -> Result<PerParameter<Vec<f32>>> {
    let Some(init) = &job.init else {
        return start::fresh(&job.model, &job.corpus.target, job.plan.settings.seed);
    };
    let mut values = init.values()?;
    scales.unfold(&mut values);
    Ok(values)
}

/// The batches that are left after `done` updates.
fn batches_after<'a>(
    job: &'a Training,
    training: &'a [&'a Document],
    scales: &'a TapScales,
    done: usize,
) -> impl Iterator<Item = Result<Scheduled>> {
    let settings = &job.plan.settings;
    let groups = (0..settings.epochs).flat_map(move |epoch| {
        let groups = schedule::epoch(training, settings.batch_tokens, settings.seed, epoch);
        let count = groups.len() as f64;
        groups
            .into_iter()
            .zip(1..)
            .map(move |(group, place)| (group, epoch as f64 + f64::from(place) / count))
    });
    groups.skip(done).map(|(group, epoch)| Ok(Scheduled { batch: load(job, &group, Some(scales))?, epoch }))
}

fn load(job: &Training, documents: &[&Document], scales: Option<&TapScales>) -> Result<Batch> {
    let sources = documents.iter().map(|&document| Ok((document, job.corpus.store.read(document)?)));
    let mut batch = Batch::pack(&sources.collect::<Result<Vec<_>>>()?, &job.corpus.target)?;
    if let Some(scales) = scales {
        batch.scale_taps(&scales.0);
    }
    Ok(batch)
}
