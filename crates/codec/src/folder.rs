//! Reading the text files of a model's folder.

use std::{fs, io, path::Path};

use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::Error;

/// A file's text without a byte order mark and with Unix line ends, or `None` if there is no such file.
pub(crate) fn read_text(path: &Path) -> Result<Option<String>, Error> {
    match fs::read_to_string(path) {
        Ok(text) if text.starts_with("version https://git-lfs") => {
            Err(Error::file(path, "it is a Git LFS pointer; run `git lfs pull` in its folder"))
        }
        Ok(text) => Ok(Some(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Error::file(path, error)),
    }
}

/// A JSON file's value, or null if there is no such file.
pub(crate) fn read_json(path: &Path) -> Result<Value, Error> {
    let Some(text) = read_text(path)? else { return Ok(Value::Null) };
    serde_json::from_str(&text).map_err(|error| Error::file(path, format!("it is not valid JSON: {error}")))
}

/// Fails unless the folder can be read, so that a mistyped path is not reported as a missing file.
pub(crate) fn check(folder: &Path) -> Result<(), Error> {
    let opened = fs::read_dir(folder);
    opened.map(drop).map_err(|error| Error::file(folder, format!("{error}; name the folder of a model")))
}

/// The SHA-256 of a text, in hex.
pub(crate) fn fingerprint(text: &str) -> String {
    Sha256::digest(text).iter().map(|byte| format!("{byte:02x}")).collect()
}
