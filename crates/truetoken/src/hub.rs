//! Turns `--model` into a folder, fetching it from the Hugging Face hub if need be.
//!
//! The `hf-hub` crate (1.0.0) does not serve. It moves the shared cache's `refs/main` (`write_ref` in
//! src/repository/download.rs), ignores `HF_HUB_OFFLINE`, stores any body with status 200, and cannot be built
//! without the whole Xet client.

mod cache;
mod client;
mod dataset;
mod retry;

use std::{
    collections::BTreeSet,
    env, fmt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use truetoken_engine::{
    ModelConfig,
    tensors::{ShardIndex, WEIGHTS, WEIGHTS_INDEX},
};

pub(crate) use self::dataset::Dataset;
use self::{
    cache::Cache,
    client::{Client, Listing},
    retry::Retries,
};

const DEFAULT_REVISION: &str = "main";
const CONFIG: &str = "config.json";
/// What the codec reads beside a vocabulary, where a model has it.
const SETTINGS: [&str; 7] = [
    CONFIG,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
];
/// In the order in which the codec prefers them.
const VOCABULARIES: [&str; 2] = ["tiktoken.model", "tokenizer.json"];

/// The kinds of repository on the hub.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Model,
    Dataset,
}

impl Kind {
    fn name(self) -> &'static str {
        match self {
            Self::Model => "model",
            Self::Dataset => "dataset",
        }
    }
}

/// Which of a model's files are wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Need {
    /// The template, vocabulary and settings.
    Codec,
    /// Those and the weights, if the embedded engine can run them.
    Weights,
    /// Those and the shards that training a drafter reads, whatever the architecture.
    #[cfg(feature = "trainer")]
    Teacher,
}

impl Need {
    #[cfg_attr(not(feature = "trainer"), expect(unused_variables))]
    fn reads_tensor(self, name: &str) -> bool {
        match self {
            Self::Codec => false,
            Self::Weights => true,
            #[cfg(feature = "trainer")]
            Self::Teacher => truetoken_drafter::Target::reads_tensor(name),
        }
    }
}

/// `--revision`, for a command with a `--model`.
#[derive(Clone, Default, clap::Args)]
#[group(skip)]
pub(crate) struct RevisionFlag {
    /// The branch, tag or commit of a model on the Hugging Face hub. A model or dataset may also be named as
    /// OWNER/NAME@REVISION [default: main]
    #[arg(long, value_parser = parse_revision)]
    revision: Option<String>,
}

impl RevisionFlag {
    /// `model` as `OWNER/NAME@REVISION`, if the flag was given. A run stores that, to find the same files again.
    pub(crate) fn pin(&self, model: &str) -> String {
        match &self.revision {
            Some(revision) => format!("{}@{revision}", split_revision(model).0),
            None => model.into(),
        }
    }
}

fn parse_revision(text: &str) -> Result<String, &'static str> {
    if is_revision(text) {
        Ok(text.into())
    } else {
        Err("give a branch, tag or commit, such as main or refs/pr/1")
    }
}

/// A model's id or folder, and the revision after its `@` if it has one.
pub(crate) fn split_revision(model: &str) -> (&str, Option<&str>) {
    match model.rsplit_once('@') {
        Some((id, revision)) if is_revision(revision) && !Path::new(model).exists() => (id, Some(revision)),
        _ => (model, None),
    }
}

/// A model or dataset on the hub, at a branch, tag or commit.
struct Repository {
    kind: Kind,
    id: String,
    revision: String,
}

impl Repository {
    fn new(kind: Kind, id: &str, revision: Option<&str>) -> Self {
        Self { kind, id: id.into(), revision: revision.unwrap_or(DEFAULT_REVISION).into() }
    }
}

impl fmt::Display for Repository {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.revision.as_str() {
            DEFAULT_REVISION => write!(out, "{}", self.id),
            revision => write!(out, "{}@{revision}", self.id),
        }
    }
}

/// The folder that holds `model`, which is a folder already, or a Hugging Face id with or without `@REVISION`.
pub(crate) async fn model_folder(model: &str, need: Need) -> Result<PathBuf> {
    let (id, revision) = split_revision(model);
    let path = Path::new(id);
    if path.is_dir() {
        ensure!(revision.is_none(), "{id} is a folder, which has no revisions; leave out --revision");
        return Ok(path.into());
    }
    ensure!(!path.exists(), "{id} is a file; name the model's folder, which holds its {CONFIG}");
    ensure!(
        is_hub_id(id),
        "there is no folder {model}; name a folder, or a Hugging Face id such as OWNER/NAME"
    );

    let repository = Repository::new(Kind::Model, id, revision);
    let cache = Cache::of(&repository)?;
    let cached = cache.snapshots().into_iter().find(|folder| has_needed_files(folder, need));
    if is_offline() {
        return cached.with_context(|| {
            format!("{model} is neither a folder nor in the cache; unset HF_HUB_OFFLINE to fetch it")
        });
    }

    let client = Client::new(&repository, &cache)?;
    // A cached copy is better than a long wait.
    let retries = if cached.is_some() { Retries::None } else { Retries::Patient };
    let listing = match (client.list(retries).await, cached) {
        (Ok(listing), _) => listing,
        (Err(error), None) => return Err(error),
        (Err(error), Some(folder)) => {
            let cause = error.root_cause();
            tracing::warn!("using the cached copy of {model}, as the hub did not give it: {cause}");
            return Ok(folder);
        }
    };
    let folder = cache.snapshot(&listing.commit);
    fetch_model(&client, &listing, &folder, need).await?;
    cache.remember(&listing.commit);
    Ok(folder)
}

/// Fills `folder`. The vocabulary comes after the settings and the weights come last, so a fetch that broke off
/// never passes [`has_needed_files`].
async fn fetch_model(client: &Client<'_>, listing: &Listing, folder: &Path, need: Need) -> Result<()> {
    let model = client.repository;
    let mut weights = None;
    if need != Need::Codec {
        let user = if need == Need::Weights { "the embedded engine" } else { "training" };
        let unusable = format!("{model} has no {CONFIG} and safetensors weights, which {user} needs");
        ensure!(listing.has(CONFIG), unusable);
        client.download(listing, CONFIG).await?;
        if need == Need::Weights {
            ModelConfig::read(folder)?;
        }
        weights = Some(listing.first_of(&[WEIGHTS, WEIGHTS_INDEX]).context(unusable)?);
    }
    let vocabulary = listing.first_of(&VOCABULARIES).with_context(|| {
        format!("{model} has neither tiktoken.model nor tokenizer.json; name the model that it was made from")
    })?;

    for name in SETTINGS.into_iter().filter(|name| listing.has(name)) {
        client.download(listing, name).await?;
    }
    client.download(listing, vocabulary).await?;
    if weights == Some(WEIGHTS_INDEX) {
        client.download(listing, WEIGHTS_INDEX).await?;
    }
    if weights.is_some() {
        let names = if weights == Some(WEIGHTS) { [WEIGHTS.into()].into() } else { shards(folder, need)? };
        for name in names {
            client.download_with_bar(listing, &name).await?;
        }
    }
    Ok(())
}

fn has_needed_files(folder: &Path, need: Need) -> bool {
    if !VOCABULARIES.iter().any(|name| folder.join(name).is_file()) {
        return false;
    }
    if need == Need::Codec || folder.join(WEIGHTS).is_file() {
        return true;
    }
    shards(folder, need).is_ok_and(|shards| shards.iter().all(|shard| folder.join(shard).is_file()))
}

/// The needed files among those that a sharded model's index names.
fn shards(folder: &Path, need: Need) -> Result<BTreeSet<String>> {
    Ok(ShardIndex::read(folder)?.shards(|tensor| need.reads_tensor(tensor)))
}

/// `OWNER/NAME`, or the bare name that the oldest models have.
pub(crate) fn is_hub_id(model: &str) -> bool {
    model.split('/').count() <= 2 && model.split('/').all(is_plain_name)
}

/// Whether a name is safe as one step of a path or URL.
fn is_plain_name(name: &str) -> bool {
    let is_plain = name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter));
    is_plain && !name.is_empty() && !name.starts_with('.')
}

fn is_revision(text: &str) -> bool {
    text.split('/').all(is_plain_name)
}

/// An environment variable, unless it is unset or empty.
fn setting(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_offline() -> bool {
    let value = setting("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
    ["1", "on", "true", "yes"].contains(&value.as_str())
}
