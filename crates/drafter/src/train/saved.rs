//! `trainer/state.safetensors`: all that an exact resume needs, in one file, so that it is replaced as a whole.
//!
//! It has a folder of its own because servers load every safetensors file beside a `config.json`.

use std::{
    fs,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};
use xxhash_rust::xxh3::Xxh3;

use super::{Point, optimiser::Optimiser, start::TapScales};
use crate::{
    Error,
    error::Result,
    files,
    model::Model,
    tensors::{self, Entry, TensorFile},
};

const FORMAT_VERSION: u32 = 1;
const LABEL: &str = "truetoken";
const CURVE: &str = "curve";
const SCALES: &str = "tap_scales";
const REMEDY: &str = "train into another --out, with this folder as --init";

#[derive(Serialize, Deserialize)]
struct Label {
    format_version: u32,
    identity: Identity,
    /// XXH3 of the tensors' bytes, in the order of their names.
    checksum: u64,
}

/// Everything that decides the course of a run, by a name that its user would know.
pub(super) type Identity = Map<String, Value>;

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

    /// The run in `out`, if there is one. It must be the same run as `identity` describes.
    pub(super) fn open(out: &Path, identity: &Identity) -> Result<Option<Self>> {
        if !Self::is_in(out) {
            return Ok(None);
        }
        let file = TensorFile::open(&path(out), REMEDY)?;
        let label: Label = parse(&file, file.note(LABEL).unwrap_or_default().as_bytes())?;
        if label.format_version > FORMAT_VERSION {
            return Err(Error::read(&path(out), "a later release wrote it; upgrade"));
        }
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
        out: &Path,
        identity: &Identity,
        optimiser: &Optimiser,
        scales: &TapScales,
        points: &[Point],
    ) -> Result<()> {
        let path = path(out);
        let mut entries = optimiser.entries()?;
        entries.push(Entry::f32(SCALES, &[scales.0.len()], &scales.0));
        entries.push(Entry::bytes(CURVE, serde_json::to_vec(points).expect("points are plain data")));
        entries.sort_by(|a, b| a.name.cmp(&b.name));
        let mut checksum = Xxh3::new();
        for entry in &entries {
            checksum.update(&entry.bytes);
        }
        let label =
            Label { format_version: FORMAT_VERSION, identity: identity.clone(), checksum: checksum.digest() };

        fs::create_dir_all(path.parent().unwrap_or(out)).map_err(Error::writing(&path))?;
        files::replace(&path, files::ORDINARY, |out| {
            tensors::write(out, &[(LABEL, &serde_json::to_string(&label)?)], &entries)
        })
    }
}
