//! `training.jsonl`: one line for each update.

use std::{fs, io, path::Path};

use serde::{Deserialize, Serialize};

use super::Validation;
use crate::{Error, error::Result, files};

const NAME: &str = "training.jsonl";

/// The state of training after one update.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Point {
    /// How many updates were made. A run that starts from a drafter has a point for step 0.
    pub step: usize,
    /// How many passes over the rows that is.
    pub epoch: f64,
    /// The loss on this update's batch; none at step 0.
    pub loss: Option<f64>,
    /// This update's learning rate.
    pub learning_rate: f64,
    /// How many generated tokens were learnt from so far.
    pub tokens: u64,
    /// Present at about ten steps of a run, the last among them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub validation: Option<Validation>,
}

/// The course of a training run.
#[derive(Debug)]
pub struct Curve;

impl Curve {
    /// The points of the drafter in `folder`, in order. One that another tool trained has none.
    pub fn read(folder: &Path) -> Result<Vec<Point>, Error> {
        let path = folder.join(NAME);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            bytes => bytes.map_err(|error| Error::read(&path, error))?,
        };
        let points = serde_json::Deserializer::from_slice(&bytes).into_iter().collect::<Result<_, _>>();
        points.map_err(|error| Error::read(&path, format!("it is damaged ({error}); delete it")))
    }

    pub(super) fn write(folder: &Path, points: &[Point]) -> Result<()> {
        files::replace(&folder.join(NAME), files::ORDINARY, |out| {
            points.iter().try_for_each(|point| writeln!(out, "{}", serde_json::to_string(point)?))
        })
    }
}
