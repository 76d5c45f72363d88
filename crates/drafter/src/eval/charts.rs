//! The training curves, placed for the page's SVG.

use serde_json::{Value, json};

use crate::Point;

/// The training loss is averaged down to this many points.
const LOSS_POINTS: usize = 120;
/// The size of a chart's plot, in the units of the template's SVG.
const PLOT_WIDTH: f64 = 400.0;
const PLOT_HEIGHT: f64 = 180.0;

struct Series {
    name: String,
    readings: Vec<Reading>,
}

#[derive(Clone, Copy)]
struct Reading {
    step: f64,
    value: f64,
}

impl Series {
    /// The points of `curve` that have a `value`.
    fn of(name: &str, curve: &[Point], value: impl Fn(&Point) -> Option<f64>) -> Self {
        let readings =
            curve.iter().filter_map(|point| Some(Reading { step: point.step as f64, value: value(point)? }));
        Self { name: name.into(), readings: readings.collect() }
    }

    fn averaged_down_to(self, count: usize) -> Self {
        let group_size = self.readings.len().div_ceil(count).max(1);
        Self { readings: self.readings.chunks(group_size).map(mean).collect(), name: self.name }
    }
}

fn mean(readings: &[Reading]) -> Reading {
    let count = readings.len() as f64;
    Reading {
        step: readings.iter().map(|reading| reading.step).sum::<f64>() / count,
        value: readings.iter().map(|reading| reading.value).sum::<f64>() / count,
    }
}

pub(super) fn charts(curve: &[Point]) -> Vec<Value> {
    let training_loss = Series::of("training", curve, |point| point.loss).averaged_down_to(LOSS_POINTS);
    let validation_loss = Series::of("validation", curve, |point| Some(point.validation.as_ref()?.loss));
    let acceptance = Series::of("", curve, |point| Some(point.validation.as_ref()?.acceptance_length));

    let drafts = curve.iter().filter_map(|point| Some(point.validation.as_ref()?.accuracy.len())).max();
    let mut accuracies = Vec::new();
    for draft in 0..drafts.unwrap_or(0) {
        let name = format!("draft {}", draft + 1);
        accuracies
            .push(Series::of(&name, curve, |point| point.validation.as_ref()?.accuracy.get(draft).copied()));
    }

    let charts = [
        chart("Loss", &[training_loss, validation_loss]),
        chart("Validation accuracy", &accuracies),
        chart("Validation acceptance length", &[acceptance]),
    ];
    charts.into_iter().flatten().collect()
}

/// The lines and the axes of a chart, placed in its plot. `None` if it has no points.
fn chart(title: &str, series: &[Series]) -> Option<Value> {
    let readings = series.iter().flat_map(|series| &series.readings);
    let last_step = readings.clone().map(|reading| reading.step).reduce(f64::max)?;
    let lowest = readings.clone().map(|reading| reading.value).reduce(f64::min)?;
    let highest = readings.map(|reading| reading.value).reduce(f64::max)?;
    let x = Axis::covering(0.0, last_step.max(5.0), PLOT_WIDTH);
    let y = Axis::covering(lowest, highest, PLOT_HEIGHT);

    let mut lines = Vec::new();
    for Series { name, readings } in series {
        let points: Vec<_> = readings
            .iter()
            .map(|reading| [x.place(reading.step), PLOT_HEIGHT - y.place(reading.value)])
            .collect();
        lines.push(json!({"name": name, "points": points}));
    }
    Some(json!({"title": title, "lines": lines, "x": x.ticks(), "y": y.ticks()}))
}

/// A range that starts and ends on round numbers.
struct Axis {
    start: f64,
    step: f64,
    steps: u32,
    length: f64,
}

impl Axis {
    fn covering(low: f64, high: f64, length: f64) -> Self {
        let least = ((high - low) / 5.0).max(0.01);
        let unit = 10f64.powf(least.log10().floor());
        let step = [1.0, 2.0, 5.0].map(|factor| factor * unit).into_iter().find(|&step| step >= least);
        let step = step.unwrap_or(10.0 * unit);
        let start = (low / step).floor() * step;
        Self { start, step, steps: (((high - start) / step).ceil() as u32).clamp(1, 6), length }
    }

    fn place(&self, value: f64) -> f64 {
        ((value - self.start) / (self.step * f64::from(self.steps)) * self.length * 10.0).round() / 10.0
    }

    fn ticks(&self) -> Value {
        let places = (-self.step.log10()).ceil().max(0.0) as usize;
        let values = (0..=self.steps).map(|tick| self.start + self.step * f64::from(tick));
        values.map(|value| json!({"at": self.place(value), "label": format!("{value:.places$}")})).collect()
    }
}
