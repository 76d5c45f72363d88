//! A drafter's folder: `config.json` and `model.safetensors`.
//!
//! We write the one form that vLLM and SGLang both load, and also read those of speculators and SpecForge.

mod config;
mod parameter;

use std::{
    fs,
    path::{Path, PathBuf},
};

pub(crate) use config::Config;
pub(crate) use parameter::{Parameter, PerParameter};
use truetoken_engine::DrafterConfig;
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    Error, Target,
    error::Result,
    files,
    target::missing_tensor,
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
        if let Some(target) = target {
            config.check_target(folder, target)?;
        }
        let weights = Weights::open(folder, |_| true)?;
        let checkpoint = Self { folder: folder.into(), config, vocabulary: read.vocabulary()?, weights };
        for parameter in Parameter::all(&checkpoint.config) {
            checkpoint.parts(parameter)?;
        }
        Ok(checkpoint)
    }

    fn parts(&self, parameter: Parameter) -> Result<Vec<Stored<'_>>> {
        let mut parts = Vec::new();
        for name in parameter.names() {
            let part =
                self.weights.get(name).or_else(|| self.weights.get(&name.replace("midlayer.", "layers.0.")));
            let part = part.ok_or_else(|| missing_tensor(&self.folder, name))?;
            parts.push(part.shaped(&parameter.part_shape(&self.config))?);
        }
        Ok(parts)
    }

    pub(crate) fn values(&self) -> Result<PerParameter<Vec<f32>>> {
        let mut all = PerParameter::new();
        for parameter in Parameter::all(&self.config) {
            let mut values = Vec::new();
            for part in self.parts(parameter)? {
                values.extend(part.floats()?);
            }
            all.insert(parameter, values);
        }
        Ok(all)
    }

    /// Tells it from other drafters.
    pub(crate) fn digest(&self) -> Result<String> {
        Ok(format!("{:016x}", xxh3_64(self.parts(Parameter::Output)?[0].bytes())))
    }
}

/// The named tensors of `values`, in bf16.
pub(crate) fn entries(config: &Config, values: &PerParameter<Vec<f32>>) -> Vec<Entry> {
    let mut entries = Vec::new();
    for (parameter, values) in values {
        let names = parameter.names();
        for (name, part) in names.iter().zip(values.chunks(values.len() / names.len())) {
            entries.push(Entry::bf16(name, &parameter.part_shape(config), part));
        }
    }
    entries
}

/// Writes a drafter into a folder whose lock the caller holds.
pub(crate) fn write(folder: &Path, config: &Config, mut entries: Vec<Entry>, ids: &[u32]) -> Result<()> {
    // vLLM has no place for the maps of a whole vocabulary.
    if !ids.iter().copied().eq(0..config.vocabulary as u32) {
        let mut members = vec![false; config.vocabulary];
        for &id in ids {
            members[id as usize] = true;
        }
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
            entries.push(Entry::copy_of(&part, name));
        }
    }
    // It may have been trained, so it is not ours to drop.
    if let Some(embedding) = checkpoint.weights.get(EMBEDDING) {
        entries.push(Entry::copy_of(&embedding, EMBEDDING));
    }

    check_vacant(out)?;
    let _lock = files::lock(out)?;
    write(out, config, entries, &checkpoint.vocabulary)
}
