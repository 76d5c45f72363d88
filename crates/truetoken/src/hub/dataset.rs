//! Fetches the prompt files of a dataset on the hub.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use truetoken_dataset::prompts::is_prompt_file;
use walkdir::WalkDir;

use super::{Kind, cache::Cache, client::Client, is_plain_name, is_switched_on};

/// `OWNER/NAME`, perhaps followed by the start of the paths that are wanted in it.
pub(crate) struct Dataset<'a> {
    id: String,
    prefix: &'a str,
}

impl<'a> Dataset<'a> {
    /// Reads a dataset's name, with or without `hf:` or `hf://datasets/` before it.
    pub(crate) fn named(name: &'a str) -> Option<Self> {
        let marked = ["hf://datasets/", "hf:"].iter().find_map(|scheme| name.strip_prefix(scheme));
        let mut steps = marked.unwrap_or(name).splitn(3, '/');
        let (owner, repository) = (steps.next()?, steps.next()?);
        // A mistyped path is not for the hub to hear of.
        let is_local = Path::new(owner).exists() || is_prompt_file(repository.as_ref());
        let is_dataset = is_plain_name(owner) && is_plain_name(repository) && (marked.is_some() || !is_local);
        is_dataset
            .then(|| Self { id: format!("{owner}/{repository}"), prefix: steps.next().unwrap_or_default() })
    }

    /// Each wanted file's name, which begins with the dataset's, and its place in the cache.
    pub(crate) async fn fetch(&self) -> Result<Vec<(String, PathBuf)>> {
        let (id, cache) = (&self.id, Cache::of(Kind::Dataset, &self.id)?);
        let (folder, names) = if is_switched_on("HF_HUB_OFFLINE") {
            let missing =
                || format!("{id} is neither a file nor in the cache; unset HF_HUB_OFFLINE to fetch it");
            let folder = cache.latest().with_context(missing)?;
            let names = self.wanted(files_in(&folder))?;
            (folder, names)
        } else {
            let client = Client::new(Kind::Dataset, id)?;
            let revision = client.revision().await?;
            let (folder, names) = (cache.snapshot(&revision.commit), self.wanted(revision.names())?);
            for name in &names {
                let (partial, target) = (cache.partial(&revision.commit, name), folder.join(name));
                let fetched = client.download(&revision.commit, name, &partial, &target).await;
                fetched.with_context(|| format!("cannot fetch {name} of {id}"))?;
            }
            cache.set_latest(&revision.commit)?;
            (folder, names)
        };
        Ok(names.iter().map(|name| (format!("{id}/{name}"), folder.join(name))).collect())
    }

    /// The prompt files under the prefix. Without one, a dataset's test splits are left for testing.
    fn wanted(&self, mut names: Vec<String>) -> Result<Vec<String>> {
        let is_safe = |name: &str| name.split('/').all(|step| !step.is_empty() && !step.starts_with('.'));
        let prefix = self.prefix.trim_end_matches('*');
        names.retain(|name| name.starts_with(prefix) && is_safe(name) && is_prompt_file(name.as_ref()));
        let is_training =
            |name: &String| name.split(|letter: char| !letter.is_alphabetic()).any(|word| word == "train");
        if prefix.is_empty() && names.iter().any(is_training) {
            names.retain(is_training);
        }
        let under =
            if prefix.is_empty() { String::new() } else { format!(" whose path begins with {prefix}") };
        ensure!(!names.is_empty(), "{} has no JSON, Parquet, CSV or text file{under}", self.id);
        names.sort();
        Ok(names)
    }
}

fn files_in(snapshot: &Path) -> Vec<String> {
    let files = WalkDir::new(snapshot).into_iter().flatten().filter(|entry| entry.path().is_file());
    files.filter_map(|file| Some(file.path().strip_prefix(snapshot).ok()?.to_str()?.into())).collect()
}
