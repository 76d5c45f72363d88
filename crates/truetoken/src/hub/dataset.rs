//! Fetches the prompt files of a dataset on the hub.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use truetoken_dataset::prompts::{is_prompt_file, prompt_files, warn_of_left_out};
use walkdir::WalkDir;

use super::{
    Kind, Repository, cache::Cache, client::Client, is_offline, is_plain_name, is_revision, retry::Retries,
};

/// `OWNER/NAME`, perhaps followed by `@REVISION`, and by the start of the paths that are wanted in it.
pub(crate) struct Dataset<'a> {
    repository: Repository,
    prefix: &'a str,
}

impl<'a> Dataset<'a> {
    /// Reads a dataset's name, with or without `hf:` or `hf://datasets/` before it.
    pub(crate) fn named(name: &'a str) -> Option<Self> {
        let marked = name.strip_prefix("hf://datasets/").or(name.strip_prefix("hf:"));
        let (owner, rest) = marked.unwrap_or(name).split_once('/')?;
        let (dataset, rest) = rest.split_at(rest.find(['@', '/']).unwrap_or(rest.len()));
        let (revision, prefix) = split_revision_from_path(rest);

        let is_well_formed =
            is_plain_name(owner) && is_plain_name(dataset) && revision.is_none_or(is_revision);
        // A mistyped path is not for the hub to hear of.
        let looks_local = Path::new(owner).exists() || is_prompt_file(revision.unwrap_or(dataset).as_ref());
        if !is_well_formed || (looks_local && marked.is_none()) {
            return None;
        }
        Some(Self {
            repository: Repository::new(Kind::Dataset, &format!("{owner}/{dataset}"), revision),
            prefix,
        })
    }

    /// Each wanted file's name, which begins with the dataset's, and its place in the cache.
    pub(crate) async fn fetch(&self) -> Result<Vec<(String, PathBuf)>> {
        let cache = Cache::of(&self.repository)?;
        if is_offline() {
            return self.find_in(&cache);
        }
        let client = Client::new(&self.repository, &cache)?;
        let listing = client.list(Retries::Patient).await?;
        let names = self.wanted(listing.names())?;
        for name in &names {
            client.download_with_bar(&listing, name).await?;
        }
        cache.remember(&listing.commit);
        Ok(self.locate(&cache.snapshot(&listing.commit), &names))
    }

    fn find_in(&self, cache: &Cache) -> Result<Vec<(String, PathBuf)>> {
        let mut problem = anyhow!(
            "{} is neither a file nor in the cache; unset HF_HUB_OFFLINE to fetch it",
            self.repository
        );
        for snapshot in cache.snapshots() {
            match self.wanted(files_in(&snapshot)) {
                Ok(names) => return Ok(self.locate(&snapshot, &names)),
                Err(error) => problem = error,
            }
        }
        Err(problem)
    }

    fn locate(&self, snapshot: &Path, names: &[String]) -> Vec<(String, PathBuf)> {
        names.iter().map(|name| (format!("{}/{name}", self.repository.id), snapshot.join(name))).collect()
    }

    /// The prompt files under the prefix. Without one, a dataset's test splits are left for testing.
    fn wanted(&self, mut names: Vec<String>) -> Result<Vec<String>> {
        let prefix = self.prefix.trim_end_matches('*');
        names.retain(|name| name.starts_with(prefix) && stays_in_snapshot(name));
        names.sort();
        let mut files = prompt_files(&self.repository, names.into_iter().map(PathBuf::from).collect());
        if prefix.is_empty() && files.iter().any(|file| is_training_split(file)) {
            let others: Vec<_> = files.extract_if(.., |file| !is_training_split(file)).collect();
            let reason =
                format!("they are not its `train` files; to read one, give {}/PATH", self.repository.id);
            warn_of_left_out(&self.repository, &others, &reason);
        }
        let under =
            if prefix.is_empty() { String::new() } else { format!(" whose path begins with {prefix}") };
        ensure!(!files.is_empty(), "{} has no file of a kind that is read{under}", self.repository);
        Ok(files.iter().map(|file| file.to_string_lossy().into()).collect())
    }
}

/// Splits what follows a dataset's name. A revision is one step, or three as in `refs/pr/1` and
/// `refs/convert/parquet`.
fn split_revision_from_path(text: &str) -> (Option<&str>, &str) {
    let Some(text) = text.strip_prefix('@') else {
        return (None, text.trim_start_matches('/'));
    };
    let slashes_within = if text.starts_with("refs/") { 2 } else { 0 };
    match text.match_indices('/').nth(slashes_within) {
        Some((end, _)) => (Some(&text[..end]), &text[end + 1..]),
        None => (Some(text), ""),
    }
}

fn stays_in_snapshot(name: &str) -> bool {
    name.split('/').all(|step| !step.is_empty() && !step.starts_with('.'))
}

fn is_training_split(file: &Path) -> bool {
    file.to_string_lossy().split(|letter: char| !letter.is_alphabetic()).any(|word| word == "train")
}

fn files_in(snapshot: &Path) -> Vec<String> {
    let files = WalkDir::new(snapshot).into_iter().flatten().filter(|entry| entry.path().is_file());
    files.filter_map(|file| Some(file.path().strip_prefix(snapshot).ok()?.to_str()?.into())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_may_hold_a_revision_and_a_path() {
        for (name, revision, prefix) in [
            ("org/set", "main", ""),
            ("org/set/data/a@b", "main", "data/a@b"),
            ("org/set@v1.0", "v1.0", ""),
            ("hf://datasets/org/set@v1/data/train", "v1", "data/train"),
            ("org/set@refs/pr/7", "refs/pr/7", ""),
            ("org/set@refs/convert/parquet/default/train", "refs/convert/parquet", "default/train"),
        ] {
            let dataset = Dataset::named(name).unwrap();
            assert_eq!(dataset.repository.id, "org/set");
            assert_eq!(dataset.repository.revision, revision);
            assert_eq!(dataset.prefix, prefix);
        }
        for name in ["org/set@", "org/set@..", "org/chats@home.jsonl", "org/chats.jsonl"] {
            assert!(Dataset::named(name).is_none(), "{name}");
        }
    }
}
