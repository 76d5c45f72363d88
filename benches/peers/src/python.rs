//! Runs `reference.py`, which does the same work with tiktoken and jinja2.

use std::{fs, process::Command, time::Duration};

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::Setup;

/// The ids of each of `inputs`, and the time that they took.
pub(crate) fn run(setup: &Setup, verb: &str, inputs: Value) -> Result<Vec<(Vec<u32>, Duration)>> {
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, inputs.to_string())?;
    let output = Command::new(setup.environment.join("bin/python"))
        .args([concat!(env!("CARGO_MANIFEST_DIR"), "/reference.py"), verb, fastokens::tiktoken::KIMI_PATTERN])
        .args([&setup.model, file.path()])
        .output()?;
    ensure!(output.status.success(), "reference.py failed: {}", String::from_utf8_lossy(&output.stderr));
    let results: Vec<(Vec<u32>, u64)> = serde_json::from_slice(&output.stdout)?;
    Ok(results.into_iter().map(|(ids, nanoseconds)| (ids, Duration::from_nanos(nanoseconds))).collect())
}
