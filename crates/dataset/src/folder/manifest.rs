//! What all rows of a run have in common.

use std::{
    fs,
    io::{self, Write},
    path::Path,
};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use truetoken_codec::Codec;

use crate::{Error, generate::HistorySource};

pub(super) const NAME: &str = "manifest.json";
/// Every line of version 1 is also one of version 2, so only the manifest changes when such a run is continued.
const FORMAT_VERSION: u64 = 2;

/// A run's `manifest.json`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Manifest {
    /// The version of the folder's layout and of its rows.
    pub format_version: u64,
    /// The name of the model that wrote the rows.
    pub model: String,
    /// Its names on the other servers that have written for the run.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub aliases: Vec<String>,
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
    /// Whose earlier turns the model is shown, where the default does not hold.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub history: Option<HistorySource>,
    /// The names of the prompt files.
    pub sources: Vec<String>,
}

impl Manifest {
    /// For a new run of `model`, whose files `codec` has loaded from `model_files`.
    pub(crate) fn new(model: &str, model_files: &str, codec: &Codec) -> Result<Self, Error> {
        codec.tokenizer()?;
        let (tokenizer, template) = codec.fingerprints();
        Ok(Self {
            format_version: FORMAT_VERSION,
            model: model.into(),
            aliases: Vec::new(),
            model_files: model_files.into(),
            family: codec.family().name().into(),
            tokenizer_sha256: tokenizer.unwrap_or_default().into(),
            template_sha256: template.into(),
            sampling: None,
            history: None,
            sources: Vec::new(),
        })
    }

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

    pub(crate) fn is_captured(&self) -> bool {
        self.sampling.is_none()
    }

    pub(crate) fn add_aliases(&mut self, names: impl IntoIterator<Item = String>) {
        for name in names {
            if !self.is_called(&name) {
                self.aliases.push(name);
            }
        }
    }

    fn names(&self) -> impl Iterator<Item = &String> {
        [&self.model].into_iter().chain(&self.aliases)
    }

    fn is_called(&self, name: &str) -> bool {
        self.names().any(|known| known.eq_ignore_ascii_case(name))
    }

    /// Whether both runs name the same model.
    pub fn has_model_of(&self, other: &Self) -> bool {
        other.names().any(|name| self.is_called(name))
    }

    /// This manifest with the sources, names and history of the run in `folder`, unless their rows must not be mixed.
    pub(crate) fn continuing(mut self, folder: &Path) -> Result<Self, Error> {
        let Some(found) = Self::read(folder)? else { return Ok(self) };
        // A run that failed from its first request has nothing to protect, and its settings may be the cause.
        let has_rows = super::list(&folder.join(super::ROWS))?.iter().any(|file| !super::is_abandoned(file));
        if !has_rows {
            return Ok(self);
        }
        if let Some(difference) = found.difference_from(&self) {
            let folder = folder.display();
            return Err(Error::Refused(format!(
                "{folder} cannot be continued, as {difference}; use its settings, or another folder"
            )));
        }
        self.history = self.history.or(found.history);
        self.add_aliases(found.names().cloned());
        self.sources.retain(|source| !found.sources.contains(source));
        self.sources.splice(..0, found.sources);
        Ok(self)
    }

    fn difference_from(&self, wanted: &Self) -> Option<String> {
        if !self.has_model_of(wanted) {
            return Some(format!("its model is {}, not {}", self.model, wanted.model));
        } else if self.tokenizer_sha256 != wanted.tokenizer_sha256 {
            return Some(format!("its model's tokenizer is not that of {}", wanted.model_files));
        } else if self.template_sha256 != wanted.template_sha256 {
            return Some(format!("its model's chat template is not that of {}", wanted.model_files));
        } else if self.family != wanted.family {
            return Some(format!("its model's family is {}, not {}", self.family, wanted.family));
        }
        let (had, wants) = match (&self.sampling, &wanted.sampling) {
            (None, None) => return None,
            (None, Some(_)) => return Some("it holds captured traffic".into()),
            (Some(_), None) => return Some("it holds generated rows".into()),
            (Some(had), Some(wants)) => (had, wants),
        };
        let name = had.keys().chain(wants.keys()).find(|&name| had.get(name) != wants.get(name))?;
        let had = had.get(name).map_or("unset".into(), Value::to_string);
        let wants = wants.get(name).map_or("unset".into(), Value::to_string);
        Some(format!("its sampling setting `{name}` is {had}, not {wants}"))
    }

    pub(super) fn write(&self, folder: &Path) -> Result<(), Error> {
        let path = folder.join(NAME);
        self.write_to(&path).map_err(Error::writing(&path))
    }

    fn write_to(&self, path: &Path) -> io::Result<()> {
        let mut draft = super::draft_of(path, self.is_captured())?;
        writeln!(draft, "{}", serde_json::to_string_pretty(self)?)?;
        super::commit(draft, path)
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
        let json: Value = serde_json::from_slice(&bytes).map_err(|error| not_a_manifest(&path, &error))?;
        if let Some(version) = json["format_version"].as_u64().filter(|&version| version > FORMAT_VERSION) {
            let reason =
                format!("it has format {version}, and this release reads up to {FORMAT_VERSION}; upgrade");
            return Err(Error::read(&path, reason));
        }
        let mut manifest: Self =
            serde_json::from_value(json).map_err(|error| not_a_manifest(&path, &error))?;
        // The only history that version 1 had.
        if manifest.format_version == 1 && !manifest.is_captured() {
            manifest.history = Some(HistorySource::Own);
        }
        Ok(Some(manifest))
    }
}

fn not_a_manifest(path: &Path, error: &serde_json::Error) -> Error {
    Error::read(path, format!("it is not a run's manifest ({error})"))
}
