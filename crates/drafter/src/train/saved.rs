//! `trainer/state.safetensors`: all that an exact resume needs, in one file, so that it is replaced as a whole.
//!
//! It has a folder of its own because servers load every safetensors file beside a `config.json`.

use std::{
    fs,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Map, Value, json};
use xxhash_rust::xxh3::Xxh3;

use super::{Loss, Norms, Options, Point, Training, optimiser::Optimiser, start::TapScales};
use crate::{
    Error,
    error::Result,
    files,
    model::Model,
    tensors::{self, Entry, TensorFile},
};

const FORMAT_VERSION: u32 = 2;
const LABEL: &str = "truetoken";
const CURVE: &str = "curve";
const SCALES: &str = "tap_scales";
const REMEDY: &str = "train into another --out, with this folder as --init";

#[derive(Serialize, Deserialize)]
struct Label {
    format_version: u32,
    identity: Identity,
    #[serde(default)]
    rows: RowHandling,
    /// XXH3 of the tensors' bytes, in the order of their names.
    checksum: u64,
}

/// Everything that decides the course of a run, by a name that its user would know.
pub(super) type Identity = Map<String, Value>;

/// How a run took its rows, which holds when it resumes. The identity's hash of the rows would show any change.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct RowHandling {
    pub(super) max_length: Option<usize>,
    pub(super) max_count_difference: Option<u64>,
    pub(super) keep_turns_apart: bool,
    /// Whether a long row goes into one update, and not in pieces.
    pub(super) keep_whole: bool,
    /// How many were taken, before any were merged.
    pub(super) taken: usize,
}

/// The settings whose defaults follow the state of the art. A run keeps those that it began with.
#[derive(Deserialize)]
struct Recipe {
    norms: Option<Norms>,
    window: Option<usize>,
    loss: Loss,
}

impl Label {
    fn read(file: &TensorFile, out: &Path) -> Result<Self> {
        let mut label: Self = parse(file, file.note(LABEL).unwrap_or_default().as_bytes())?;
        if label.format_version > FORMAT_VERSION {
            return Err(Error::read(&path(out), "a later release wrote it; upgrade"));
        }
        if label.format_version == 1 {
            label.migrate_from_format_1();
        }
        Ok(label)
    }

    /// Writes down what format 1 left unsaid, as there was no choice.
    fn migrate_from_format_1(&mut self) {
        const DEFAULT_MAX_LENGTH: usize = 8192;
        let rows = self.identity.get("rows").and_then(Value::as_str).unwrap_or_default();
        let count = rows.split_once(" with hash ").and_then(|(count, _)| count.parse().ok());
        self.rows = RowHandling {
            max_length: Some(DEFAULT_MAX_LENGTH),
            max_count_difference: Some(u64::MAX),
            keep_turns_apart: true,
            keep_whole: true,
            taken: count.unwrap_or(usize::MAX),
        };
        self.identity.insert("loss".into(), json!(Loss::CrossEntropy));
        if self.identity.get("starting_drafter").is_none_or(Value::is_null) {
            self.identity.insert("norms".into(), json!(Norms::Eagle3));
            self.identity.insert("window".into(), json!(0));
        }
    }
}

/// A run that was saved.
pub(super) struct Saved {
    file: TensorFile,
    pub(super) points: Vec<Point>,
}

fn path(out: &Path) -> PathBuf {
    out.join("trainer/state.safetensors")
}

/// Reads some JSON that `file` holds.
fn parse<T: DeserializeOwned>(file: &TensorFile, json: &[u8]) -> Result<T> {
    serde_json::from_slice(json).map_err(|error| file.fault(format!("it is damaged ({error})")).into())
}

impl Saved {
    pub(super) fn is_in(out: &Path) -> bool {
        path(out).exists()
    }

    /// If `out` holds a run, fills in what `options` leave open as that run had it, and says how it took its rows.
    pub(super) fn complete(out: &Path, options: &mut Options) -> Result<Option<RowHandling>> {
        if !Self::is_in(out) {
            return Ok(None);
        }
        let file = TensorFile::open(&path(out), REMEDY)?;
        let Label { identity, rows, .. } = Label::read(&file, out)?;
        let recipe: Recipe = parse(&file, Value::Object(identity).to_string().as_bytes())?;
        if options.init.is_none() {
            options.norms = options.norms.or(recipe.norms);
        }
        options.window = options.window.or(recipe.window);
        options.loss = options.loss.or(Some(recipe.loss));

        let selection = &mut options.selection;
        selection.max_length = selection.max_length.or(rows.max_length);
        let filters = &mut selection.filters;
        filters.max_count_difference = filters.max_count_difference.or(rows.max_count_difference);
        filters.keep_turns_apart |= rows.keep_turns_apart;
        // How many rows fit depends on which files are stored, and that may have changed.
        selection.max_rows = selection.max_disk.take().map(|_| rows.taken);
        Ok(Some(rows))
    }

    /// The run in `out`, if there is one. It must be the same run as `identity` describes.
    pub(super) fn open(out: &Path, identity: &Identity) -> Result<Option<Self>> {
        if !Self::is_in(out) {
            return Ok(None);
        }
        let file = TensorFile::open(&path(out), REMEDY)?;
        let label = Label::read(&file, out)?;
        for (name, value) in identity {
            let saved = label.identity.get(name).unwrap_or(&Value::Null);
            if saved != value {
                return Err(Error::Refused(format!(
                    "{} holds a run that differs in its {}: {saved}, not {value}. To resume it, give what it had; \
                     to build on it, {REMEDY}",
                    out.display(),
                    name.replace('_', " ")
                )));
            }
        }

        let mut checksum = Xxh3::new();
        for name in file.names() {
            checksum.update(file.require(&name)?.bytes());
        }
        if checksum.digest() != label.checksum {
            return Err(file.fault("it is damaged (its checksum is wrong)").into());
        }
        let points = parse(&file, file.require(CURVE)?.bytes())?;
        Ok(Some(Self { file, points }))
    }

    pub(super) fn step(&self) -> usize {
        self.points.last().map_or(0, |point| point.step)
    }

    pub(super) fn scales(&self, model: &Model) -> Result<TapScales> {
        Ok(TapScales(self.file.require(SCALES)?.shaped(&[3 * model.config.hidden])?.floats()?))
    }

    pub(super) fn optimiser(&self, model: &Model) -> Result<Optimiser> {
        Optimiser::restore(model, &self.file, self.step())
    }

    pub(super) fn write(
        job: &Training,
        optimiser: &Optimiser,
        scales: &TapScales,
        points: &[Point],
    ) -> Result<()> {
        let out = &job.out;
        let path = path(out);
        let mut entries = optimiser.entries()?;
        entries.push(Entry::f32(SCALES, &[scales.0.len()], &scales.0));
        entries.push(Entry::bytes(CURVE, serde_json::to_vec(points).expect("points are plain data")));
        entries.sort_by(|a, b| a.name.cmp(&b.name));
        let mut checksum = Xxh3::new();
        for entry in &entries {
            checksum.update(&entry.bytes);
        }
        let label = Label {
            format_version: FORMAT_VERSION,
            identity: job.identity.clone(),
            rows: job.rows.clone(),
            checksum: checksum.digest(),
        };

        fs::create_dir_all(path.parent().unwrap_or(out)).map_err(Error::writing(&path))?;
        files::replace(&path, files::ORDINARY, |out| {
            tensors::write(out, &[(LABEL, &serde_json::to_string(&label)?)], &entries)
        })
    }
}
