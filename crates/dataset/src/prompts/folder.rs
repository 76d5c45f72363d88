//! Chooses the files of a folder or of a dataset's repository that hold prompts, and names the rest.

use std::{
    collections::HashSet,
    fmt::Display,
    path::{Path, PathBuf},
};

use walkdir::{DirEntry, WalkDir};

use crate::{Error, Run};

const EXTENSIONS: [&str; 11] =
    ["json", "jsonl", "ndjson", "parquet", "arrow", "feather", "xlsx", "xlsm", "csv", "tsv", "txt"];
const COMPRESSED_ENDINGS: [&str; 3] = [".gz", ".zst", ".zstd"];
/// The files that describe a dataset, without their extensions.
const DOCUMENTS: [&str; 7] = ["readme", "license", "licenses", "licence", "licences", "notice", "changelog"];
/// What `datasets` and Claude Code keep beside their data.
const METADATA: [&str; 4] =
    ["dataset_info.json", "dataset_infos.json", "dataset_dict.json", "sessions-index.json"];
/// How many of the files that are left out are named. All are counted.
const NAMED_FILES: usize = 10;

/// Whether a file of this name is of a kind that is read.
pub fn is_prompt_file(path: &Path) -> bool {
    EXTENSIONS.contains(&extension(path).as_str())
}

/// Those of a folder's `files` that hold prompts. A warning names the rest, but for what only describes them.
pub fn prompt_files(folder: impl Display, files: Vec<PathBuf>) -> Vec<PathBuf> {
    let described: HashSet<_> = files
        .iter()
        .filter(|file| file.ends_with("dataset_info.json"))
        .filter_map(|file| file.parent())
        .map(Path::to_owned)
        .collect();
    let is_in_saved_dataset = |file: &Path| file.parent().is_some_and(|parent| described.contains(parent));
    let data = files.into_iter().filter(|file| !is_description(file, is_in_saved_dataset(file)));
    let (read, unread): (Vec<_>, Vec<_>) = data.partition(|file| is_prompt_file(file));
    if !read.is_empty() {
        warn_of_left_out(folder, &unread, "their kind is not read; convert any with prompts to JSON or CSV");
    }
    read
}

/// Tells the user that these files of `folder` are not read, for a `reason` that has the next step.
pub fn warn_of_left_out(folder: impl Display, files: &[PathBuf], reason: &str) {
    if files.is_empty() {
        return;
    }
    let mut names: Vec<_> = files.iter().take(NAMED_FILES).map(|file| format!("{file:?}")).collect();
    if files.len() > NAMED_FILES {
        names.push(format!("and {} more", files.len() - NAMED_FILES));
    }
    tracing::warn!("files of {folder} are left out, as {reason}: {}", names.join(", "));
}

fn is_description(file: &Path, is_in_saved_dataset: bool) -> bool {
    let name = file_name(file);
    // `save_to_disk` writes a state beside its data, and `map` its caches.
    let is_state = is_in_saved_dataset && (name == "state.json" || name.starts_with("cache-"));
    // Excel keeps a `~$NAME` beside each open file.
    let is_aside = name.starts_with('.') || name.starts_with("~$");
    let is_subagent_metadata = name.starts_with("agent-") && name.ends_with(".meta.json");
    is_state || is_aside || is_subagent_metadata || is_document(file) || METADATA.contains(&name.as_str())
}

/// As `README.md`, `license.txt` and `LICENSE-MIT.txt` are, and `licence_questions.txt` is not.
fn is_document(file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    let stem = name.split('.').next().unwrap_or_default();
    let first_word = stem.split(['-', '_']).next().unwrap_or_default();
    let is_named_so = DOCUMENTS.contains(&first_word.to_lowercase().as_str())
        && (stem == first_word || first_word == first_word.to_uppercase());
    is_named_so && (extension(file) == "txt" || !is_prompt_file(file))
}

/// Whether a file is named as Claude Code or Codex names a session's.
pub(super) fn is_session_log(file: &Path) -> bool {
    let name = file_name(file);
    let stem = name.split('.').next().unwrap_or_default();
    extension(file) == "jsonl"
        && (is_uuid(stem)
            || stem.starts_with("rollout-20")
            || stem.strip_prefix("agent-").is_some_and(is_hex))
}

fn is_uuid(text: &str) -> bool {
    text.split('-').map(str::len).eq([8, 4, 4, 4, 12]) && text.split('-').all(is_hex)
}

fn is_hex(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// The extension in lower case, looking through that of a compressor.
pub(super) fn extension(path: &Path) -> String {
    let name = file_name(path);
    let name = COMPRESSED_ENDINGS.iter().find_map(|ending| name.strip_suffix(ending)).unwrap_or(&name);
    name.rsplit_once('.').map_or("", |(_, extension)| extension).into()
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().to_lowercase()
}

pub(super) fn files_in(folder: &Path) -> Result<Vec<PathBuf>, Error> {
    let entries = WalkDir::new(folder).follow_links(true).sort_by_file_name().into_iter();
    let mut files = Vec::new();
    for entry in entries.filter_entry(|entry| entry.depth() == 0 || !is_passed_over(entry)) {
        let entry = entry.map_err(|error| Error::read(folder, error))?;
        if entry.file_type().is_file() {
            files.push(entry.into_path());
        }
    }
    let files = prompt_files(folder.display(), files);
    if files.is_empty() {
        return Err(Error::read(
            folder,
            format!("it holds no file that ends in .{}", EXTENSIONS.join(", .")),
        ));
    }
    Ok(files)
}

/// Hidden files, runs, and the long results that Claude Code keeps in a session's folder.
fn is_passed_over(entry: &DirEntry) -> bool {
    let path = entry.path();
    let parent = path.parent().unwrap_or(path);
    let is_hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
    let is_run_manifest = entry.file_name() == "manifest.json" && Run::is_at(parent);
    let is_tool_results = entry.file_name() == "tool-results" && is_uuid(&file_name(parent));
    is_hidden || is_run_manifest || is_tool_results || Run::is_at(path)
}
