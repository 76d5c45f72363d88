//! Finds the prompt files behind paths, and names them.

use std::{
    collections::{HashMap, HashSet},
    path::{Path, PathBuf},
};

use walkdir::WalkDir;

use crate::{Error, Run};

const EXTENSIONS: [&str; 7] = ["json", "jsonl", "ndjson", "parquet", "csv", "tsv", "txt"];
/// How the names of the files that describe a dataset begin.
const METADATA_PREFIXES: [&str; 6] =
    ["readme", "license", "licence", "notice", "dataset_info", "dataset_dict"];

/// One prompt file, or the numbered parts of one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Source {
    /// What rows and reports call it.
    pub name: String,
    /// The most prompts to take from it.
    pub cap: Option<usize>,
    pub(super) files: Vec<PathBuf>,
}

impl Source {
    /// The sources in these files and folders, each named by as little of its path as tells it from the rest.
    pub fn find(paths: &[PathBuf]) -> Result<Vec<Self>, Error> {
        let mut files = Vec::new();
        for path in paths {
            let is_folder = path.metadata().map_err(|error| Error::read(path, error))?.is_dir();
            files.extend(if is_folder { files_in(path)? } else { vec![path.clone()] });
        }
        let mut seen = HashSet::new();
        files.retain(|file| seen.insert(file.canonicalize().unwrap_or_else(|_| file.clone())));
        Ok(Self::named(shortest_names(&files).into_iter().zip(files)))
    }

    /// Sources from files that have names already. Parts such as `train-00001-of-00006.parquet` become one.
    pub fn named(files: impl IntoIterator<Item = (String, PathBuf)>) -> Vec<Self> {
        let mut sources = Vec::new();
        let mut places = HashMap::new();
        for (name, file) in files {
            let place = *places.entry(without_part_number(&name)).or_insert_with_key(|name| {
                sources.push(Self { name: name.clone(), cap: None, files: Vec::new() });
                sources.len() - 1
            });
            sources[place].files.push(file);
        }
        sources
    }
}

/// Whether a file of this name, found in a folder or a dataset's repository, is meant to hold prompts.
pub fn is_prompt_file(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    // Excel keeps a `~$NAME` beside each open file.
    let is_aside = [".", "~$"].iter().chain(&METADATA_PREFIXES).any(|start| name.starts_with(start));
    !is_aside && EXTENSIONS.contains(&extension(path).as_str())
}

/// The extension in lower case, looking through `.gz`.
pub(super) fn extension(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    name.trim_end_matches(".gz").rsplit_once('.').map_or("", |(_, extension)| extension).into()
}

/// For each file, the shortest end of its path that no other source's path has.
fn shortest_names(files: &[PathBuf]) -> Vec<String> {
    let paths: Vec<String> = files.iter().map(|file| without_part_number(&file.to_string_lossy())).collect();
    let distinct: HashSet<_> = paths.iter().collect();
    let mut paths_by_suffix = HashMap::<&str, usize>::new();
    for suffix in distinct.into_iter().flat_map(|path| suffixes(path)) {
        *paths_by_suffix.entry(suffix).or_default() += 1;
    }
    let mut names = Vec::new();
    for path in &paths {
        let unique = suffixes(path).find(|suffix| paths_by_suffix[suffix] == 1);
        names.push(unique.unwrap_or(path).into());
    }
    names
}

fn files_in(folder: &Path) -> Result<Vec<PathBuf>, Error> {
    let entries =
        WalkDir::new(folder).follow_links(true).sort_by_file_name().into_iter().filter_entry(|entry| {
            let is_hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
            entry.depth() == 0 || !(is_hidden || Run::is_at(entry.path()))
        });
    let mut files = Vec::new();
    for entry in entries {
        let entry = entry.map_err(|error| Error::read(folder, error))?;
        let is_run_manifest = entry.depth() == 1 && entry.file_name() == "manifest.json";
        if entry.file_type().is_file() && is_prompt_file(entry.path()) && !is_run_manifest {
            files.push(entry.into_path());
        }
    }
    if files.is_empty() {
        return Err(Error::read(
            folder,
            format!("it holds no file that ends in .{}", EXTENSIONS.join(", .")),
        ));
    }
    Ok(files)
}

/// `train-00001-of-00006.parquet` as `train.parquet`, also with a hash after the numbers.
fn without_part_number(name: &str) -> String {
    if let Some((before, after)) = name.rsplit_once("-of-")
        && !after.contains('/')
        && let Some((stem, part)) = before.rsplit_once('-')
        && let Some((count_and_hash, extension)) = after.split_once('.')
        && is_number(part)
        && count_and_hash.split('-').next().is_some_and(is_number)
    {
        return format!("{stem}.{extension}");
    }
    name.into()
}

fn is_number(text: &str) -> bool {
    text.parse::<u32>().is_ok()
}

/// `c`, `b/c` and `a/b/c`.
fn suffixes(path: &str) -> impl Iterator<Item = &str> {
    path.rmatch_indices(std::path::is_separator).map(|(at, _)| &path[at + 1..]).chain([path])
}
