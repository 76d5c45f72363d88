//! Finds the prompt files behind paths, and names them.

use std::{
    collections::{HashMap, HashSet},
    path::{Path, PathBuf},
};

use walkdir::WalkDir;

use crate::{Error, Run};

const EXTENSIONS: [&str; 7] = ["json", "jsonl", "ndjson", "parquet", "csv", "tsv", "txt"];
/// How the names of the files that describe a dataset begin.
const PAPERWORK: [&str; 6] = ["readme", "license", "licence", "notice", "dataset_info", "dataset_dict"];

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
        let wholes: Vec<String> =
            files.iter().map(|file| without_part_number(&file.to_string_lossy())).collect();
        let mut sharing = HashMap::<&str, usize>::new();
        for tail in wholes.iter().collect::<HashSet<_>>().into_iter().flat_map(|whole| tails(whole)) {
            *sharing.entry(tail).or_default() += 1;
        }
        let names =
            wholes.iter().map(|whole| tails(whole).find(|tail| sharing[tail] == 1).unwrap_or(whole).into());
        Ok(Self::named(names.zip(files)))
    }

    /// Sources from files that have names already. Parts such as `train-00001-of-00006.parquet` become one.
    pub fn named(files: impl IntoIterator<Item = (String, PathBuf)>) -> Vec<Self> {
        let (mut sources, mut places) = (Vec::new(), HashMap::new());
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
    let is_aside = [".", "~$"].iter().chain(&PAPERWORK).any(|start| name.starts_with(start));
    !is_aside && EXTENSIONS.contains(&extension(path).as_str())
}

/// The extension in lower case, looking through `.gz`.
pub(super) fn extension(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    name.trim_end_matches(".gz").rsplit_once('.').map_or("", |(_, extension)| extension).into()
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
        let is_run_paperwork = entry.depth() == 1 && entry.file_name() == "manifest.json";
        if entry.file_type().is_file() && is_prompt_file(entry.path()) && !is_run_paperwork {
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
    let whole = || {
        let (before, after) = name.rsplit_once("-of-")?;
        let (stem, part) = before.rsplit_once('-')?;
        let (count, extension) = after.split_once('.').filter(|_| !after.contains('/'))?;
        let is_number = |text: &str| text.parse::<u32>().is_ok();
        (is_number(part) && is_number(count.split('-').next()?)).then(|| format!("{stem}.{extension}"))
    };
    whole().unwrap_or_else(|| name.into())
}

/// `c`, `b/c` and `a/b/c`.
fn tails(path: &str) -> impl Iterator<Item = &str> {
    path.rmatch_indices(std::path::is_separator).map(|(at, _)| &path[at + 1..]).chain([path])
}
