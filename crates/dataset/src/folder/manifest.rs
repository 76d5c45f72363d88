//! What all rows of a run have in common.

use std::{fs, io, path::Path};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use truetoken_codec::Codec;

use crate::Error;

pub(super) const NAME: &str = "manifest.json";
const FORMAT_VERSION: u64 = 1;

/// A run's `manifest.json`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Manifest {
    /// The version of the folder's layout and of its rows.
    pub format_version: u64,
    /// The name of the model that wrote the rows.
    pub model: String,
    /// The hub id or folder that its tokenizer and template came from.
    pub model_files: String,
    /// The family whose markup it writes.
    pub family: String,
    /// The SHA-256 of the vocabulary's file.
    pub tokenizer_sha256: String,
    /// The SHA-256 of the chat template.
    pub template_sha256: String,
    /// The settings of every request. Captured traffic has none, as each client chose its own.
    pub sampling: Option<Map<String, Value>>,
    /// The names of the prompt files.
    pub sources: Vec<String>,
}

impl Manifest {
    /// Fails unless `codec` has the vocabulary that the run's ids belong to.
    pub fn check_tokenizer(&self, codec: &Codec) -> Result<(), Error> {
        if codec.fingerprints().0 == Some(&self.tokenizer_sha256) {
            return Ok(());
        }
        let files = &self.model_files;
        Err(Error::Refused(format!(
            "the run's ids belong to another tokenizer; give --model as it was for {files}"
        )))
    }

    /// The manifest of `folder`, if it has one.
    pub(super) fn read(folder: &Path) -> Result<Option<Self>, Error> {
        let path = folder.join(NAME);
        let bytes = match fs::read(&path) {
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
                return Ok(None);
            }
            bytes => bytes.map_err(|error| Error::read(&path, error))?,
        };
        let invalid = |error| Error::read(&path, format!("it is not a run's manifest ({error})"));
        let json: Value = serde_json::from_slice(&bytes).map_err(invalid)?;
        if let Some(version) = json["format_version"].as_u64().filter(|&version| version > FORMAT_VERSION) {
            let reason =
                format!("it has format {version}, and this release reads up to {FORMAT_VERSION}; upgrade");
            return Err(Error::read(&path, reason));
        }
        serde_json::from_value(json).map(Some).map_err(invalid)
    }
}
