//! Finds the prompt files behind paths, and names them.

use std::{
    collections::{HashMap, HashSet},
    path::PathBuf,
};

use super::folder::{self, is_session_log};
use crate::Error;

/// One prompt file, the numbered parts of one, or the agents' session logs in a folder.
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
        let mut seen = HashSet::new();
        let mut files = Vec::new();
        // The path that each file is named after.
        let mut origins = Vec::new();
        for path in paths {
            let is_folder = path.metadata().map_err(|error| Error::read(path, error))?.is_dir();
            for file in if is_folder { folder::files_in(path)? } else { vec![path.clone()] } {
                if seen.insert(file.canonicalize().unwrap_or_else(|_| file.clone())) {
                    origins.push(if is_session_log(&file) {
                        path.components().collect()
                    } else {
                        file.clone()
                    });
                    files.push(file);
                }
            }
        }
        Ok(Self::named(shortest_names(&origins).into_iter().zip(files)))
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
