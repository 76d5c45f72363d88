//! The report as one page, with no script and nothing to fetch. The template escapes every value.

use minijinja::{Environment, value::Serde};
use serde::Serialize;
use serde_json::{Value, json};
use truetoken_codec::{Codec, Role};

use super::{
    Report,
    answer::{Answer, Origin},
};
use crate::{Point, Validation, error::Result};

const SHOWN_PROMPT_CHARACTERS: usize = 600;
/// The training loss is averaged down to this many points.
const LOSS_POINTS: usize = 120;
/// The size of a chart's plot, in the units of the template's SVG.
const PLOT: [f64; 2] = [400.0, 180.0];

/// An answer, in the pieces that the page colours.
#[derive(Clone, Debug, Serialize)]
pub(super) struct Sample {
    source: String,
    prompt: String,
    pieces: Vec<Piece>,
}

#[derive(Clone, Debug, Serialize)]
struct Piece {
    text: String,
    origin: &'static str,
    /// What the drafter had in its place.
    rejected: Option<String>,
}

impl Sample {
    pub(super) fn new(source: &str, answer: &Answer, codec: &Codec) -> Result<Self> {
        let tokenizer = codec.tokenizer()?;
        let bytes = |id| tokenizer.bytes(id).unwrap_or_default();
        let (mut pieces, mut pending) = (Vec::new(), Vec::new());
        for (place, (&id, origin)) in answer.ids.iter().zip(&answer.origins).enumerate() {
            // A character that is split over tokens is shown with the last of them.
            pending.extend(bytes(id));
            let is_whole = !str::from_utf8(&pending).is_err_and(|error| error.error_len().is_none());
            let taken = if is_whole || place + 1 == answer.ids.len() {
                std::mem::take(&mut pending)
            } else {
                Vec::new()
            };
            let (origin, rejected) = match origin {
                Origin::Accepted => ("accepted", None),
                Origin::Corrected(draft) => ("corrected", Some(legible(bytes(*draft)).replace('\n', "↵"))),
                Origin::Undrafted => ("undrafted", None),
            };
            pieces.push(Piece { text: legible(&taken), origin, rejected });
        }

        let asked = answer.question.conversation.messages.iter().rfind(|message| message.role == Role::User);
        let mut prompt = asked.map(|message| message.text().to_string()).unwrap_or_default();
        if let Some((end, _)) = prompt.char_indices().nth(SHOWN_PROMPT_CHARACTERS) {
            prompt.replace_range(end.., "…");
        }
        Ok(Self { source: legible(source.as_bytes()), prompt: legible(prompt.as_bytes()), pieces })
    }
}

/// The text, with the characters spelled out that would not show or could reorder a line.
fn legible(bytes: &[u8]) -> String {
    let mut text = String::new();
    for character in String::from_utf8_lossy(bytes).chars() {
        let reorders = matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if reorders || (character.is_control() && !matches!(character, '\n' | '\t')) {
            text.extend(character.escape_default());
        } else {
            text.push(character);
        }
    }
    text
}

impl Report {
    /// The report as a page that stands alone, with the training curves and a few answers.
    pub fn to_html(&self) -> String {
        let page = json!({"report": self, "samples": self.samples, "charts": charts(&self.curve)});
        let mut environment = Environment::new();
        environment.add_filter("fixed", |number: f64, places: usize| format!("{number:.places$}"));
        environment.add_filter("percent", |share: f64| format!("{:.1}%", 100.0 * share));
        // The name's ending turns escaping on.
        let rendered = environment.render_named_str("page.html", include_str!("page.html"), Serde(page));
        rendered.expect("the page's template fits its values")
    }
}

/// A name, and a value at each of some steps.
type Series = (String, Vec<[f64; 2]>);

fn charts(curve: &[Point]) -> Vec<Value> {
    let validated = |name: &str, value: &dyn Fn(&Validation) -> Option<f64>| -> Series {
        let points =
            curve.iter().filter_map(|point| Some([point.step as f64, value(point.validation.as_ref()?)?]));
        (name.into(), points.collect())
    };
    let losses: Vec<_> = curve.iter().filter_map(|point| Some([point.step as f64, point.loss?])).collect();
    let mean = |points: &[[f64; 2]]| {
        [0, 1].map(|axis| points.iter().map(|point| point[axis]).sum::<f64>() / points.len() as f64)
    };
    let training =
        ("training".into(), losses.chunks(losses.len().div_ceil(LOSS_POINTS).max(1)).map(mean).collect());
    let drafts = curve.iter().filter_map(|point| Some(point.validation.as_ref()?.accuracy.len())).max();
    let accuracies = (0..drafts.unwrap_or(0)).map(|draft| {
        validated(&format!("draft {}", draft + 1), &|validation| validation.accuracy.get(draft).copied())
    });
    let charts = [
        chart("Loss", vec![training, validated("validation", &|validation| Some(validation.loss))]),
        chart("Validation accuracy", accuracies.collect()),
        chart(
            "Validation acceptance length",
            vec![validated("", &|validation| Some(validation.acceptance_length))],
        ),
    ];
    charts.into_iter().flatten().collect()
}

/// The lines and the axes of a chart, placed in its plot. `None` if it has no points.
fn chart(title: &str, series: Vec<Series>) -> Option<Value> {
    let values = |axis: usize| series.iter().flat_map(|(_, points)| points).map(move |point| point[axis]);
    let x = Axis::covering(0.0, values(0).reduce(f64::max)?.max(5.0), PLOT[0]);
    let y = Axis::covering(values(1).reduce(f64::min)?, values(1).reduce(f64::max)?, PLOT[1]);
    let lines = series.iter().map(|(name, points)| {
        let placed: Vec<_> =
            points.iter().map(|point| [x.place(point[0]), PLOT[1] - y.place(point[1])]).collect();
        json!({"name": name, "points": placed})
    });
    Some(json!({"title": title, "lines": lines.collect::<Value>(), "x": x.ticks(), "y": y.ticks()}))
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
