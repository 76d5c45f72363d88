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
    piece::Piece,
    pieces,
    saved::Saved,
    schedule::{self, Group, Split},
    start::{self, TapScales},
    validation::Tally,
};
use crate::{
    Error,
    checkpoint::{self, PerParameter},
    error::Result,
    model::Batch,
    states::Inventory,
    tensors::all_finite,
};

const VALIDATIONS: usize = 10;
/// A checkpoint is written at each validation, and at least this often.
const SAVE_INTERVAL: Duration = Duration::from_secs(600);
/// How many pieces the taps' sizes are measured on.
const SAMPLE_PIECES: usize = 32;
/// How many drafting rows the checks at the start look at.
const CHECKED_TOKENS: usize = 300;
/// A model's own samples agree with its best guess far more often than this.
const MIN_TEACHER_ACCURACY: f64 = 0.05;

pub(super) struct Session<'a> {
    job: &'a Training,
    loader: Loader<'a>,
    training: Group<'a>,
    validation: Group<'a>,
    scales: TapScales,
    optimiser: Optimiser,
    points: Vec<Point>,
}

/// Reads batches from the stored states.
#[derive(Clone, Copy)]
pub(super) struct Loader<'a> {
    pub(super) job: &'a Training,
    /// One for each run.
    pub(super) states: &'a [Inventory],
}

struct Scheduled {
    batch: Batch,
    /// How many passes over the rows are done after it.
    epoch: f64,
}

impl<'a> Session<'a> {
    pub(super) fn open(loader: Loader<'a>) -> Result<Self> {
        let job = loader.job;
        let Training { corpus, model, plan, .. } = job;
        let rows = Split::new(&corpus.documents, plan.settings.validation)?;
        let Split { training, validation } = pieces(rows, &job.rows, &plan.settings, &model.config);
        let scales = match &job.saved {
            Some(saved) => saved.scales(model)?,
            None => TapScales::measure(&model.config, loader.sample(&training))?,
        };
        let optimiser = match &job.saved {
            Some(saved) => saved.optimiser(model)?,
            None => Optimiser::new(model, first_weights(loader, &training, &scales)?)?,
        };
        let points = job.saved.as_ref().map(|saved| saved.points.clone()).unwrap_or_default();
        let session = Self { job, loader, training, validation, scales, optimiser, points };
        session.check()?;
        Ok(session)
    }

    /// Looks for faults that would let a run finish and be worthless.
    fn check(&self) -> Result<()> {
        let Training { corpus, model, .. } = self.job;
        let longest =
            self.training.iter().take(SAMPLE_PIECES).max_by_key(|piece| piece.draft_positions().count());
        let longest = longest.expect("some rows are always learnt from");
        let mut batch = self.loader.read(&[longest.start_with(CHECKED_TOKENS)], Some(CHECKED_TOKENS))?;
        batch.scale_taps(&self.scales.0);
        let accuracy = model.teacher_accuracy(&batch)?;
        if accuracy < MIN_TEACHER_ACCURACY {
            tracing::warn!(
                "the final states of row {:?} predict only {:.0}% of its tokens; if this model wrote it, their \
                 server was launched with other layer ids or another model",
                longest.document.id,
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
        let loader = self.loader;
        let done = self.optimiser.step;
        let training = self.training.clone();
        let scales = TapScales(self.scales.0.clone());
        thread::scope(|scope| {
            // Reading runs ahead of training, and ends when the receiver is dropped.
            let (sender, batches) = mpsc::sync_channel(2);
            scope.spawn(move || {
                loader.batches_after(&training, &scales, done).try_for_each(|batch| sender.send(batch).ok())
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
        for pieces in schedule::pack(&self.validation, self.job.plan.settings.batch_tokens) {
            let batch = self.loader.load(&pieces, &self.scales)?;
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
        let Training { corpus, model, out, .. } = self.job;
        let mut values = self.optimiser.values()?;
        if !values.values().all(|values| all_finite(values)) {
            return Err(Error::Diverged { step: self.optimiser.step });
        }
        Saved::write(self.job, &self.optimiser, &self.scales, &self.points)?;
        self.scales.fold(&mut values);
        let config = model.config.trained_on(&corpus.target, corpus.taps);
        checkpoint::write(out, &config, checkpoint::entries(&config, &values), &model.vocabulary)?;
        Curve::write(out, &self.points)
    }
}

fn first_weights(loader: Loader, training: &[Piece], scales: &TapScales) -> Result<PerParameter<Vec<f32>>> {
    let Training { corpus, model, plan, init, .. } = loader.job;
    if let Some(init) = init {
        let mut values = init.values()?;
        scales.unfold(&mut values);
        return Ok(values);
    }
    let mut values = start::fresh(model, &corpus.target, plan.settings.seed)?;
    if model.config.variant.fc_norm {
        start::level_tap_norms(&model.config, loader.sample(training), &mut values)?;
    }
    Ok(values)
}

impl Loader<'_> {
    /// The batches that are left after `done` updates.
    fn batches_after(
        self,
        training: &[Piece],
        scales: &TapScales,
        done: usize,
    ) -> impl Iterator<Item = Result<Scheduled>> {
        let settings = &self.job.plan.settings;
        let groups = (0..settings.epochs).flat_map(move |epoch| {
            let groups = schedule::epoch(training, settings.batch_tokens, settings.seed, epoch);
            let count = groups.len() as f64;
            groups
                .into_iter()
                .zip(1..)
                .map(move |(group, place)| (group, epoch as f64 + f64::from(place) / count))
        });
        groups
            .skip(done)
            .map(move |(group, epoch)| Ok(Scheduled { batch: self.load(&group, scales)?, epoch }))
    }

    /// The first few pieces, without what they attend to.
    fn sample(self, pieces: &[Piece]) -> impl Iterator<Item = Result<Batch>> {
        pieces.chunks(1).take(SAMPLE_PIECES).map(move |piece| self.read(piece, Some(1)))
    }

    fn load(self, pieces: &[Piece], scales: &TapScales) -> Result<Batch> {
        let mut batch = self.read(pieces, self.job.model.config.window)?;
        batch.scale_taps(&scales.0);
        Ok(batch)
    }

    fn read(self, pieces: &[Piece], window: Option<usize>) -> Result<Batch> {
        let excerpts = pieces.iter().map(|piece| piece.read(self.states, window));
        Batch::pack(&excerpts.collect::<Result<Vec<_>>>()?, &self.job.corpus.target)
    }
}
