//! Prompt files and run folders in temporary places.

use std::{
    fs,
    path::{Path, PathBuf},
};

use serde_json::Value;
use tempfile::TempDir;
use truetoken_dataset::{
    Error,
    prompts::{Mix, Selection, Source},
};

pub(crate) fn write(folder: &Path, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
    let path = folder.join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, bytes).unwrap();
    path
}

pub(crate) fn json_lines(records: impl IntoIterator<Item = Value>) -> String {
    records.into_iter().map(|record| format!("{record}\n")).collect()
}

pub(crate) fn read_json_lines(path: &Path) -> Vec<Value> {
    fs::read_to_string(path).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// The mix of one file with these bytes.
pub(crate) fn mix_of(name: &str, bytes: impl AsRef<[u8]>, selection: &Selection) -> Result<Mix, Error> {
    let folder = TempDir::new().unwrap();
    Mix::read(&Source::find(&[write(folder.path(), name, bytes)])?, selection)
}

/// Each prompt's opening messages, joined by ` | `, in the mix's order.
pub(crate) fn openings(mix: &Mix) -> Vec<String> {
    let texts = |prompt: truetoken_dataset::prompts::Prompt| {
        prompt.opening().messages.iter().map(|message| message.text()).collect::<Vec<_>>().join(" | ")
    };
    mix.prompts().map(|prompt| texts(prompt.unwrap())).collect()
}

pub(crate) fn sorted<T: Ord>(mut items: Vec<T>) -> Vec<T> {
    items.sort();
    items
}
