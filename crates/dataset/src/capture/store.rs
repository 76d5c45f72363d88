//! The run that captured rows go to. It is opened when it can be, and again when the model changes.

use std::path::{Path, PathBuf};

use super::SOURCE;
use crate::{
    Error, Manifest, Model, Row,
    folder::{Writer, continuation},
    prompts::Shard,
};

/// How many runs one folder may hold, its own included.
const MAX_RUNS: usize = 1000;

pub(super) struct Store {
    folder: PathBuf,
    run: Option<OpenRun>,
}

struct OpenRun {
    writer: Writer,
    /// That of the model which it was opened for.
    manifest: Manifest,
}

impl Store {
    pub(super) fn new(folder: PathBuf) -> Self {
        Self { folder, run: None }
    }

    pub(super) fn append(&mut self, model: &Model, row: &Row) -> Result<(), Error> {
        self.open(model)?.rows.append(row)
    }

    /// The writer of a run that takes `model`'s rows.
    pub(super) fn open(&mut self, model: &Model) -> Result<&mut Writer, Error> {
        let fits = self
            .run
            .as_ref()
            .is_some_and(|run| run.manifest == model.manifest && run.writer.rows.is_in_place());
        if !fits {
            self.close();
            let writer = open_first_that_fits(&self.folder, model)?;
            self.run = Some(OpenRun { writer, manifest: model.manifest.clone() });
        }
        Ok(&mut self.run.as_mut().expect("it was just opened").writer)
    }

    pub(super) fn close(&mut self) {
        if let Some(run) = self.run.take()
            && let Err(error) = run.writer.rows.sync()
        {
            tracing::warn!("{error}");
        }
    }
}

/// A run holds the rows of one model and template, from one writer. Where the folder's own run has others, the
/// rows go to a run inside it, which lies on the same volume and is as private.
fn open_first_that_fits(folder: &Path, model: &Model) -> Result<Writer, Error> {
    let manifest = Manifest { sources: vec![SOURCE.into()], ..model.manifest.clone() };
    let mut first_refusal = None;
    for number in 1..=MAX_RUNS {
        let path = if number == 1 { folder.into() } else { continuation(folder, number) };
        match Writer::open(&path, manifest.clone(), Shard::default()) {
            Ok((writer, _)) => {
                if let Some(refusal) = first_refusal {
                    tracing::warn!("going on in another run: {refusal}");
                }
                tracing::info!("capturing every turn, prompts included, in {}", path.display());
                return Ok(writer);
            }
            Err(refusal @ (Error::Refused(_) | Error::Read { .. })) => {
                _ = first_refusal.get_or_insert(refusal)
            }
            Err(error) => return Err(error),
        }
    }
    Err(first_refusal.expect("every run refused"))
}
