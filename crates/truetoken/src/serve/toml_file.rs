//! What the config file and the file of keys have in common.

use std::{fs, path::Path};

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;

const MOST_BYTES: u64 = 16 << 20;
const LONGEST_NAME: usize = 128;

pub(super) fn read(path: &Path) -> Result<String> {
    ensure!(fs::metadata(path)?.len() <= MOST_BYTES, "it is larger than {} MiB", MOST_BYTES >> 20);
    String::from_utf8(fs::read(path)?).ok().context("it is not UTF-8 text; save it as that")
}

/// An error names its line and does not quote it, since a line may hold a key.
pub(super) fn parse<T: DeserializeOwned>(text: &str) -> Result<T> {
    toml::from_str(text).map_err(|error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        anyhow!("line {}: {}", before.matches('\n').count() + 1, error.message())
    })
}

/// A name becomes a label in the metrics and a field in the log.
pub(super) fn check_name(name: &str) -> Result<()> {
    let is_plain = name.chars().all(|letter| letter.is_alphanumeric() || "-_.:/@+ ".contains(letter));
    ensure!(
        is_plain && (1..=LONGEST_NAME).contains(&name.len()),
        "a name must be 1 to {LONGEST_NAME} bytes of letters, digits, spaces and -_.:/@+"
    );
    Ok(())
}
