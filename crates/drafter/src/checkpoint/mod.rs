//! A drafter's folder: `config.json` and `model.safetensors`.
//!
//! We write the one form that vLLM and SGLang both load, and also read those of speculators and SpecForge.

mod config;
mod parameter;
mod rope;

use std::{
    fs,
    path::{Path, PathBuf},
};

pub(crate) use config::{Config, sglang_layer_ids};
pub(crate) use parameter::{Parameter, PerParameter};
use serde::Serialize;
use serde_json::json;
use truetoken_engine::DrafterConfig;
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    Error, Target,
    error::Result,
    files,
    tensors::{self, Entry, Stored, WEIGHTS, Weights},
};

const OFFSETS: &str = "d2t";
const MEMBERS: &str = "t2d";
const EMBEDDING: &str = "embed_tokens.weight";

/// A drafter on disk, whose tensors all have the right shapes.
#[derive(Debug)]
pub(crate) struct Checkpoint {
    folder: PathBuf,
    pub(crate) config: Config,
    /// The target's id for each draft token.
    pub(crate) vocabulary: Vec<u32>,
    weights: Weights,
}

impl Checkpoint {
    /// With a `target`, it must be a drafter for that model.
    pub(crate) fn open(folder: &Path, target: Option<&Target>) -> Result<Self> {
        let read = DrafterConfig::read(folder)?;
        let config = Config::of(&read, folder, target)?;
        target.map_or(Ok(()), |target| config.check_target(folder, target))?;
        let weights = Weights::open(folder, |_| true)?;
        let checkpoint = Self { folder: folder.into(), config, vocabulary: read.vocabulary()?, weights };
        Parameter::all(&checkpoint.config).into_iter().try_for_each(|one| checkpoint.parts(one).map(drop))?;
        Ok(checkpoint)
    }

    fn parts(&self, parameter: Parameter) -> Result<Vec<Stored<'_>>> {
        let part = |name: &&str| {
            let found =
                self.weights.get(name).or_else(|| self.weights.get(&name.replace("midlayer.", "layers.0.")));
            let found =
                found.ok_or_else(|| Error::read(&self.folder, format!("its weights have no {name}")))?;
            found.shaped(&parameter.part_shape(&self.config))
        };
        parameter.names().iter().map(part).collect()
    }

    pub(crate) fn values(&self) -> Result<PerParameter<Vec<f32>>> {
        let read = |parameter| {
            let parts = self.parts(parameter)?.iter().map(Stored::floats).collect::<Result<Vec<_>>>()?;
            Ok((parameter, parts.concat()))
        };
        Parameter::all(&self.config).into_iter().map(read).collect()
    }

    /// Tells it from other drafters.
    pub(crate) fn digest(&self) -> Result<String> {
        Ok(format!("{:016x}", xxh3_64(&self.parts(Parameter::Output)?[0].bytes()?)))
    }
}

/// The named tensors of `values`, in bf16.
pub(crate) fn entries(config: &Config, values: &PerParameter<Vec<f32>>) -> Vec<Entry> {
    let parts = values.iter().flat_map(|(parameter, values)| {
        let names = parameter.names();
        let parts = names.iter().zip(values.chunks(values.len() / names.len()));
        parts.map(|(name, values)| Entry::bf16(name, &parameter.part_shape(config), values))
    });
    parts.collect()
}

/// Writes a drafter into a folder whose lock the caller holds.
pub(crate) fn write(folder: &Path, config: &Config, mut entries: Vec<Entry>, ids: &[u32]) -> Result<()> {
    // vLLM has no place for the maps of a whole vocabulary.
    if !ids.iter().copied().eq(0..config.vocabulary as u32) {
        let mut members = vec![false; config.vocabulary];
        ids.iter().for_each(|&id| members[id as usize] = true);
        let offsets = ids.iter().enumerate().map(|(index, &id)| i64::from(id) - index as i64);
        entries.extend([Entry::integers(OFFSETS, offsets), Entry::flags(MEMBERS, &members)]);
    }
    files::replace(&folder.join(WEIGHTS), files::ORDINARY, |out| tensors::write(out, &[], &entries))?;
    files::replace(&folder.join(config::NAME), files::ORDINARY, |out| writeln!(out, "{:#}", config.to_json()))
}

/// Fails if `folder` holds a model or a drafter, which writing one there would destroy.
pub(crate) fn check_vacant(folder: &Path) -> Result<()> {
    match [config::NAME, WEIGHTS].into_iter().find(|name| fs::symlink_metadata(folder.join(name)).is_ok()) {
        Some(name) => {
            Err(Error::Refused(format!("{} already has a {name}; give another --out", folder.display())))
        }
        None => Ok(()),
    }
}

/// Rewrites the drafter in `source`, such as one from speculators, so that both vLLM and SGLang load it from `out`.
/// No weight changes.
pub fn convert(source: &Path, out: &Path) -> Result<(), Error> {
    let checkpoint = Checkpoint::open(source, None)?;
    let config = &checkpoint.config;
    if config.variant.norm_before_residual {
        return Err(Error::Refused(format!(
            "{} uses norm_before_residual, which SGLang lacks and no change of weights can replace; serve it with \
             vLLM, or train it with speculators' --no-norm-before-residual",
            source.display()
        )));
    }
    if let (None, Some(list)) = (config.taps, config.sglang_list) {
        return Err(Error::Refused(format!(
            "{} lists only SGLang's layers, which mean the taps {list:?} on Kimi or DeepSeek and {:?} on other \
             models; add the right ones at the top of its config.json, as \"eagle_aux_hidden_state_layer_ids\"",
            source.display(),
            list.map(|block| block + 1)
        )));
    }
    let mut entries = Vec::new();
    for parameter in Parameter::all(config) {
        for (name, part) in parameter.names().iter().zip(checkpoint.parts(parameter)?) {
            part.floats()?;
            entries.push(part.copy_as(name)?);
        }
    }
    // It may have been trained, so it is not ours to drop.
    entries
        .extend(checkpoint.weights.get(EMBEDDING).map(|embedding| embedding.copy_as(EMBEDDING)).transpose()?);

    check_vacant(out)?;
    let _lock = files::lock(out)?;
    write(out, config, entries, &checkpoint.vocabulary)
}

/// The commands that serve a model with a drafter, as lists of arguments.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Launch {
    /// For vLLM.
    pub vllm: Vec<String>,
    /// For SGLang, unless it lacks a setting of the drafter's.
    pub sglang: Option<Vec<String>>,
}

impl Launch {
    /// For a chain of three draft tokens from the drafter in `folder`.
    pub fn new(model: &str, folder: &Path) -> Result<Self, Error> {
        let config = DrafterConfig::read(folder)?;
        let drafter = &folder.to_string_lossy();
        let words = |text: &str| text.split(' ').map(String::from).collect::<Vec<_>>();
        let speculation =
            json!({"method": "eagle3", "model": drafter, "num_speculative_tokens": 3}).to_string();
        let vllm = ["vllm", "serve", model, "--speculative-config", &speculation].map(String::from).into();
        let sglang = [
            words("python -m sglang.launch_server --model-path"),
            vec![model.into()],
            words("--speculative-algorithm EAGLE3 --speculative-draft-model-path"),
            vec![drafter.to_string()],
            words("--speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4"),
            // SGLang does not read the window from the config.
            config
                .sliding_window
                .map_or(Vec::new(), |size| words(&format!("--speculative-draft-window-size {size}"))),
        ];
        Ok(Self { vllm, sglang: (!config.norm_before_residual).then(|| sglang.concat()) })
    }
}
