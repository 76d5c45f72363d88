//! The cache that Hugging Face's own tools keep, so that a model is fetched once for all of them.
//!
//! They store a file in its snapshot as a link or, where links are not to be had, as itself. We read both and
//! write the second.
//!
//! We never write their `refs/`. Offline, huggingface_hub's `snapshot_download` returns whichever snapshot
//! `refs/main` names, and ours may hold a tokenizer and no weights. So our refs and unfinished downloads lie in a
//! folder of our own.

use std::{
    env, fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use tempfile::Builder;

use super::{Repository, is_offline, is_plain_name, setting};

const OURS: &str = ".truetoken";

/// One repository's part of the cache, as one revision sees it.
pub(super) struct Cache {
    folder: PathBuf,
    revision: String,
}

impl Cache {
    pub(super) fn of(repository: &Repository) -> Result<Self> {
        let root = match setting("HF_HUB_CACHE") {
            Some(root) => PathBuf::from(root),
            None => home().context("there is no home folder to keep models in; set HF_HOME")?.join("hub"),
        };
        let name = format!("{}s--{}", repository.kind.name(), repository.id.replace('/', "--"));
        Ok(Self { folder: root.join(name), revision: repository.revision.clone() })
    }

    pub(super) fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// Where a file grows until it is whole.
    pub(super) fn partial(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join(OURS).join("partial").join(format!("{commit}-{}", name.replace('/', "--")))
    }

    /// The snapshots that may stand for the revision without the hub, best first.
    pub(super) fn snapshots(&self) -> Vec<PathBuf> {
        // Offline, agree with a server that runs from this cache. In an outage, agree with our own last start.
        let refs = if is_offline() {
            [self.their_ref(), self.our_ref()]
        } else {
            [self.our_ref(), self.their_ref()]
        };
        let mut commits: Vec<String> = refs.iter().filter_map(|path| read_ref(path)).collect();
        // The revision may be a commit itself.
        commits.push(self.revision.clone());
        commits.iter().map(|commit| self.snapshot(commit)).filter(|folder| folder.is_dir()).collect()
    }

    /// Notes that the revision is at `commit`, for when the hub cannot be asked.
    pub(super) fn remember(&self, commit: &str) {
        let path = self.our_ref();
        // A cache that is up to date may be read-only.
        let known = read_ref(&path).or_else(|| read_ref(&self.their_ref()));
        if self.revision == commit || known.as_deref() == Some(commit) {
            return;
        }
        if let Err(error) = write_ref(&path, commit) {
            tracing::warn!(
                "cannot write {}, so this revision needs the hub next time: {error}",
                path.display()
            );
        }
    }

    fn their_ref(&self) -> PathBuf {
        self.folder.join("refs").join(&self.revision)
    }

    fn our_ref(&self) -> PathBuf {
        self.folder.join(OURS).join("refs").join(&self.revision)
    }
}

fn read_ref(path: &Path) -> Option<String> {
    let text = fs::read_to_string(path).ok()?;
    let commit = text.trim();
    is_plain_name(commit).then(|| commit.into())
}

/// In one step, since another process may be reading it.
fn write_ref(path: &Path, commit: &str) -> io::Result<()> {
    let folder = path.parent().expect("a ref lies in a folder");
    fs::create_dir_all(folder)?;
    let mut draft = Builder::new().make_in(folder, |name| fs::File::create_new(name))?;
    draft.write_all(commit.as_bytes())?;
    draft.persist(path)?;
    Ok(())
}

/// `HF_TOKEN`, or the token that `hf auth login` saved.
pub(super) fn token() -> Option<String> {
    let token = setting("HF_TOKEN").or_else(saved_token)?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty())
}

fn saved_token() -> Option<String> {
    let path = match setting("HF_TOKEN_PATH") {
        Some(path) => PathBuf::from(path),
        None => home()?.join("token"),
    };
    fs::read_to_string(path).ok()
}

fn home() -> Option<PathBuf> {
    if let Some(home) = setting("HF_HOME") {
        return Some(home.into());
    }
    let caches = match setting("XDG_CACHE_HOME") {
        Some(caches) => PathBuf::from(caches),
        None => env::home_dir()?.join(".cache"),
    };
    Some(caches.join("huggingface"))
}
