//! Turns `--model` into a folder, fetching it from the Hugging Face hub if need be.
//!
//! The `hf-hub` crate would bring over 200 others for these two kinds of request, so they are made here.

mod cache;
mod client;
mod dataset;

use std::{
    collections::{BTreeMap, BTreeSet},
    env, fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use truetoken_engine::ModelConfig;

pub(crate) use self::dataset::Dataset;
use self::{cache::Cache, client::Client};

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
const WEIGHTS: &str = "model.safetensors";
const WEIGHTS_INDEX: &str = "model.safetensors.index.json";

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

/// The folder that holds `model`, which is a folder already or a Hugging Face id.
pub(crate) async fn model_folder(model: &str, need: Need) -> Result<PathBuf> {
    let path = Path::new(model);
    if path.is_dir() {
        return Ok(path.into());
    }
    ensure!(!path.exists(), "{model} is a file; name the model's folder, which holds its {CONFIG}");
    ensure!(
        is_hub_id(model),
        "there is no folder {model}; name a folder, or a Hugging Face id such as OWNER/NAME"
    );

    let cache = Cache::of(Kind::Model, model)?;
    if is_switched_on("HF_HUB_OFFLINE") {
        let missing =
            || format!("{model} is neither a folder nor in the cache; unset HF_HUB_OFFLINE to fetch it");
        return cached(&cache, need).with_context(missing);
    }
    let client = Client::new(Kind::Model, model)?;
    let revision = match client.revision().await {
        Ok(revision) => revision,
        Err(error) => {
            let Some(folder) = cached(&cache, need) else { return Err(error) };
            tracing::warn!(
                "using the cached copy of {model}, as the hub did not give it: {}",
                error.root_cause()
            );
            return Ok(folder);
        }
    };

    let folder = cache.snapshot(&revision.commit);
    let fetch = async |name: &str| {
        let partial = cache.partial(&revision.commit, name);
        let fetched = client.download(&revision.commit, name, &partial, &folder.join(name)).await;
        fetched.with_context(|| format!("cannot fetch {name} of {model}"))
    };
    let first_of = |names: [&'static str; 2]| names.into_iter().find(|name| revision.has(name));
    let mut weights = None;
    if need != Need::Codec {
        let user = if need == Need::Weights { "the embedded engine" } else { "training" };
        let unusable = || format!("{model} has no {CONFIG} and safetensors weights, which {user} needs");
        ensure!(revision.has(CONFIG), unusable());
        fetch(CONFIG).await?;
        if need == Need::Weights {
            ModelConfig::read(&folder)?;
        }
        weights = Some(first_of([WEIGHTS, WEIGHTS_INDEX]).with_context(unusable)?);
    }
    let vocabulary = first_of(VOCABULARIES).with_context(|| {
        format!("{model} has neither tiktoken.model nor tokenizer.json; name the model that it was made from")
    })?;
    for name in SETTINGS.into_iter().filter(|name| revision.has(name)).chain([vocabulary]).chain(weights) {
        fetch(name).await?;
    }
    if weights == Some(WEIGHTS_INDEX) {
        for shard in shards(&folder, need)? {
            fetch(&shard).await?;
        }
    }
    cache.set_latest(&revision.commit)?;
    Ok(folder)
}

/// The revision that was fetched last, unless it lacks what is needed.
fn cached(cache: &Cache, need: Need) -> Option<PathBuf> {
    let folder = cache.latest()?;
    let has = |name: &str| folder.join(name).is_file();
    let has_weights =
        || has(WEIGHTS) || shards(&folder, need).is_ok_and(|shards| shards.iter().all(|shard| has(shard)));
    (VOCABULARIES.into_iter().any(has) && (need == Need::Codec || has_weights())).then_some(folder)
}

/// The needed files among those that a sharded model's index names.
fn shards(folder: &Path, need: Need) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let path = folder.join(WEIGHTS_INDEX);
    let read = || Ok::<Index, anyhow::Error>(serde_json::from_slice(&fs::read(&path)?)?);
    let index = read().with_context(|| format!("cannot read {}", path.display()))?;
    let places = index.weight_map.into_iter().filter(|(tensor, _)| need.reads_tensor(tensor));
    let shards: BTreeSet<String> = places.map(|(_, shard)| shard).collect();
    if let Some(shard) = shards.iter().find(|shard| !is_plain_name(shard)) {
        bail!("{} names {shard:?}, which is not a file beside it", path.display());
    }
    Ok(shards)
}

/// `OWNER/NAME`, or the bare name that the oldest models have.
pub(crate) fn is_hub_id(model: &str) -> bool {
    model.split('/').count() <= 2 && model.split('/').all(is_plain_name)
}

/// Whether a name is safe as one step of a path or URL.
fn is_plain_name(name: &str) -> bool {
    let is_allowed = |character: char| character.is_ascii_alphanumeric() || "-_.".contains(character);
    !name.is_empty() && !name.starts_with('.') && name.chars().all(is_allowed)
}

/// An environment variable, unless it is unset or empty.
fn setting(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_switched_on(name: &str) -> bool {
    setting(name).is_some_and(|value| ["1", "on", "true", "yes"].contains(&value.to_lowercase().as_str()))
}
