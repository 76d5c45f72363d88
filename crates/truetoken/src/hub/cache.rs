//! The cache that Hugging Face's own tools keep, so that a model is fetched once for all of them.
//!
//! They store a file in its snapshot as a link or, where links are not to be had, as itself. We read both and
//! write the second.

use std::{env, fs, path::PathBuf};

use anyhow::{Context, Result};

use super::{Kind, is_plain_name, setting};

/// One repository's part of the cache.
pub(super) struct Cache(PathBuf);

impl Cache {
    pub(super) fn of(kind: Kind, id: &str) -> Result<Self> {
        let root = setting("HF_HUB_CACHE").map(PathBuf::from).or_else(|| Some(home()?.join("hub")));
        let root = root.context("there is no home folder to keep models in; set HF_HOME")?;
        Ok(Self(root.join(format!("{}s--{}", kind.name(), id.replace('/', "--")))))
    }

    pub(super) fn snapshot(&self, commit: &str) -> PathBuf {
        self.0.join("snapshots").join(commit)
    }

    /// Where a file grows until it is whole.
    pub(super) fn partial(&self, commit: &str, name: &str) -> PathBuf {
        self.0.join("blobs").join(format!("{commit}-{}.incomplete", name.replace('/', "--")))
    }

    /// The snapshot that the main branch was at when it was last fetched.
    pub(super) fn latest(&self) -> Option<PathBuf> {
        let commit = fs::read_to_string(self.0.join("refs/main")).ok()?;
        is_plain_name(commit.trim()).then(|| self.snapshot(commit.trim()))
    }

    pub(super) fn set_latest(&self, commit: &str) -> Result<()> {
        // A cache that is up to date may be read-only.
        if self.latest() == Some(self.snapshot(commit)) {
            return Ok(());
        }
        let refs = self.0.join("refs");
        let written = fs::create_dir_all(&refs).and_then(|()| fs::write(refs.join("main"), commit));
        written.with_context(|| format!("cannot write to {}; set HF_HOME to another folder", refs.display()))
    }
}

/// `HF_TOKEN`, or the token that `hf auth login` saved.
pub(super) fn token() -> Option<String> {
    let saved = || {
        let path = setting("HF_TOKEN_PATH").map(PathBuf::from).or_else(|| Some(home()?.join("token")));
        fs::read_to_string(path?).ok()
    };
    setting("HF_TOKEN").or_else(saved).map(|token| token.trim().to_owned()).filter(|token| !token.is_empty())
}

fn home() -> Option<PathBuf> {
    let caches =
        || setting("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
    setting("HF_HOME").map(PathBuf::from).or_else(|| Some(caches()?.join("huggingface")))
}
