//! Reads safetensors files, single or sharded, by tensor name. The engine, the trainer and the hub share it.
//!
//! A file is mapped, so only the bytes that are asked for are read, however huge it is.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use half::{bf16, f16};
use memmap2::Mmap;
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;

/// The name of a model's weights, where they are in one file.
pub const WEIGHTS: &str = "model.safetensors";
/// The name of the file that lists their shards, where they are not.
pub const WEIGHTS_INDEX: &str = "model.safetensors.index.json";
const FETCH_AGAIN: &str = "fetch or copy it again";

/// Why a file of tensors cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum TensorError {
    /// It is missing or unreadable.
    #[error("cannot read {}: {cause}", path.display())]
    Read {
        /// The file.
        path: PathBuf,
        /// What the operating system said.
        cause: io::Error,
    },
    /// It is not of its format.
    #[error("cannot read {}: it is damaged ({problem}); {remedy}", path.display())]
    Damaged {
        /// The file.
        path: PathBuf,
        /// What the parser said.
        problem: String,
        /// What to do.
        remedy: &'static str,
    },
    /// It is well formed, but does not hold what it should.
    #[error("cannot read {}: {problem}; {remedy}", path.display())]
    Unfit {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
        /// What to do.
        remedy: &'static str,
    },
}

type Result<T> = std::result::Result<T, TensorError>;

/// One safetensors file.
#[derive(Debug)]
pub struct TensorFile {
    path: PathBuf,
    bytes: Mmap,
    header: Metadata,
    data_start: usize,
    remedy: &'static str,
}

impl TensorFile {
    /// `remedy` tells the user what to do if the file turns out to be damaged.
    pub fn open(path: &Path, remedy: &'static str) -> Result<Self> {
        let bytes = map(path).map_err(|cause| TensorError::Read { path: path.into(), cause })?;
        // This also checks that the tensors' ranges fit their shapes and cover the file exactly.
        let (header_length, header) = SafeTensors::read_metadata(&bytes).map_err(|problem| {
            TensorError::Damaged { path: path.into(), problem: problem.to_string(), remedy }
        })?;
        Ok(Self { path: path.into(), bytes, header, data_start: size_of::<u64>() + header_length, remedy })
    }

    /// An error that names this file, `problem` and the remedy.
    pub fn fault(&self, problem: impl Display) -> TensorError {
        TensorError::Unfit { path: self.path.clone(), problem: problem.to_string(), remedy: self.remedy }
    }

    /// An entry of the header's free-form metadata.
    pub fn note(&self, key: &str) -> Option<&str> {
        self.header.metadata().as_ref()?.get(key).map(String::as_str)
    }

    /// The names of its tensors.
    pub fn names(&self) -> BTreeSet<String> {
        self.header.tensors().into_keys().collect()
    }

    /// The tensor called `name`, if it has one.
    pub fn get(&self, name: &str) -> Option<Stored<'_>> {
        Some(Stored { file: self, info: self.header.info(name)?, name: name.into() })
    }

    /// The tensor called `name`, which it must have.
    pub fn require(&self, name: &str) -> Result<Stored<'_>> {
        self.get(name).ok_or_else(|| self.fault(format!("it has no tensor {name}")))
    }
}

#[expect(unsafe_code, reason = "a memory map spares a second copy of the weights")]
fn map(path: &Path) -> io::Result<Mmap> {
    let file = File::open(path)?;
    // SAFETY: the map is only read. As with any mapped file, we rely on no process rewriting it in place
    // meanwhile. We and Hugging Face's tools replace such files by renaming, which leaves a map as it was.
    unsafe { Mmap::map(&file) }
}

/// A sharded model's [`WEIGHTS_INDEX`].
#[derive(Debug, Deserialize)]
pub struct ShardIndex {
    weight_map: BTreeMap<String, String>,
    #[serde(default)]
    metadata: serde_json::Value,
}

impl ShardIndex {
    /// Reads the index in `folder`, all of whose shards must lie beside it.
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(WEIGHTS_INDEX);
        let text =
            fs::read_to_string(&path).map_err(|cause| TensorError::Read { path: path.clone(), cause })?;
        let index: Self = match serde_json::from_str(text.trim_start_matches('\u{feff}')) {
            Ok(index) => index,
            Err(error) => {
                return Err(TensorError::Damaged { path, problem: error.to_string(), remedy: FETCH_AGAIN });
            }
        };
        for shard in index.weight_map.values() {
            if Path::new(shard).file_name() != Some(shard.as_ref()) {
                let problem = format!("the shard {shard:?} is not a file in its folder");
                return Err(TensorError::Unfit { path, problem, remedy: FETCH_AGAIN });
            }
        }
        Ok(index)
    }

    /// The files that hold a tensor whose name is `wanted`.
    pub fn shards(&self, wanted: impl Fn(&str) -> bool) -> BTreeSet<String> {
        self.weight_map.iter().filter(|(tensor, _)| wanted(tensor)).map(|(_, shard)| shard.clone()).collect()
    }

    /// The size of all the weights, if the index gives it.
    pub fn total_bytes(&self) -> Option<u64> {
        self.metadata["total_size"].as_u64()
    }
}

/// A model's weights: one file, or the shards that an index names.
#[derive(Debug)]
pub struct Weights(Vec<TensorFile>);

impl Weights {
    /// Opens only the shards that hold a `wanted` tensor, so the others need not be there.
    pub fn open(folder: &Path, wanted: impl Fn(&str) -> bool) -> Result<Self> {
        let names = if folder.join(WEIGHTS).exists() {
            [WEIGHTS.into()].into()
        } else if folder.join(WEIGHTS_INDEX).exists() {
            ShardIndex::read(folder)?.shards(wanted)
        } else {
            let cause =
                io::Error::new(io::ErrorKind::NotFound, "it is missing; save the weights as safetensors");
            return Err(TensorError::Read { path: folder.join(WEIGHTS), cause });
        };
        let files = names.iter().map(|name| TensorFile::open(&folder.join(name), FETCH_AGAIN));
        files.collect::<Result<_>>().map(Self)
    }

    /// The tensor called `name`, if a shard has it.
    pub fn get(&self, name: &str) -> Option<Stored<'_>> {
        self.0.iter().find_map(|file| file.get(name))
    }
}

/// A tensor in its file.
#[derive(Debug)]
pub struct Stored<'a> {
    file: &'a TensorFile,
    info: &'a TensorInfo,
    name: String,
}

impl<'a> Stored<'a> {
    /// The type of its numbers.
    pub fn dtype(&self) -> Dtype {
        self.info.dtype
    }

    /// The length of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.info.shape
    }

    /// Itself, if it has this shape.
    pub fn shaped(self, shape: &[usize]) -> Result<Self> {
        if self.shape() != shape {
            return Err(self.fault(format!("has shape {:?}, not {shape:?}", self.shape())));
        }
        Ok(self)
    }

    /// Its bytes as they are stored.
    pub fn bytes(&self) -> &'a [u8] {
        let (start, end) = self.info.data_offsets;
        &self.file.bytes[self.file.data_start..][start..end]
    }

    /// All of its numbers, which must be finite.
    pub fn floats(&self) -> Result<Vec<f32>> {
        Ok(self.finite(self.values()?)?.to_vec())
    }

    /// The numbers at one index of its first dimension, such as a row of a matrix. They must be finite.
    ///
    /// # Panics
    ///
    /// If it has no such index.
    pub fn row(&self, index: usize) -> Result<Vec<f32>> {
        let row = self.values()?.row(index, self.shape()[1..].iter().product());
        Ok(self.finite(row)?.to_vec())
    }

    /// All of its numbers, which must be integers.
    pub fn integers(&self) -> Result<Vec<i64>> {
        let bytes = self.bytes();
        match self.dtype() {
            Dtype::I64 => Ok(bytes.as_chunks().0.iter().copied().map(i64::from_le_bytes).collect()),
            Dtype::I32 => {
                Ok(bytes.as_chunks().0.iter().map(|&four| i32::from_le_bytes(four).into()).collect())
            }
            other => Err(self.fault(format!("is {other:?}, not I64 or I32"))),
        }
    }

    /// Whether it holds exactly these token ids.
    pub fn equals(&self, ids: &[u32]) -> Result<bool> {
        Ok(self.integers()?.into_iter().eq(ids.iter().map(|&id| i64::from(id))))
    }

    pub(crate) fn values(&self) -> Result<Values<'a>> {
        let bytes = self.bytes();
        match self.dtype() {
            Dtype::BF16 => Ok(Values::Bf16(bytes.as_chunks().0)),
            Dtype::F16 => Ok(Values::F16(bytes.as_chunks().0)),
            Dtype::F32 => Ok(Values::F32(bytes.as_chunks().0)),
            other => Err(self.fault(format!("is {other:?}, not BF16, F16 or F32"))),
        }
    }

    /// `values`, which are some of its own, if they are all finite.
    pub(crate) fn finite(&self, values: Values<'a>) -> Result<Values<'a>> {
        // Without an early exit, so that the loop is vectorised.
        let mut is_finite = true;
        values.for_each(|_, value| is_finite &= value.is_finite());
        if is_finite { Ok(values) } else { Err(self.fault("holds values that are not finite")) }
    }

    /// `problem` completes a sentence that starts with the tensor's name.
    pub(crate) fn fault(&self, problem: impl Display) -> TensorError {
        self.file.fault(format!("{} {problem}", self.name))
    }
}

/// Numbers as a file stores them: a tensor, or a part of one.
#[derive(Clone, Copy)]
pub(crate) enum Values<'a> {
    Bf16(&'a [[u8; 2]]),
    F16(&'a [[u8; 2]]),
    F32(&'a [[u8; 4]]),
}

impl Values<'_> {
    /// Row `index` of a tensor with `width` columns.
    pub(crate) fn row(self, index: usize, width: usize) -> Self {
        let range = index * width..(index + 1) * width;
        match self {
            Self::Bf16(values) => Self::Bf16(&values[range]),
            Self::F16(values) => Self::F16(&values[range]),
            Self::F32(values) => Self::F32(&values[range]),
        }
    }

    fn len(self) -> usize {
        match self {
            Self::Bf16(values) | Self::F16(values) => values.len(),
            Self::F32(values) => values.len(),
        }
    }

    fn to_vec(self) -> Vec<f32> {
        let mut floats = vec![0.0; self.len()];
        self.for_each(|index, value| floats[index] = value);
        floats
    }

    /// Visits each value with its index.
    pub(crate) fn for_each(self, mut visit: impl FnMut(usize, f32)) {
        match self {
            Self::Bf16(values) => {
                values.iter().enumerate().for_each(|(i, &value)| visit(i, bf16::from_le_bytes(value).into()));
            }
            Self::F16(values) => {
                values.iter().enumerate().for_each(|(i, &value)| visit(i, f16::from_le_bytes(value).into()));
            }
            Self::F32(values) => {
                values.iter().enumerate().for_each(|(i, &value)| visit(i, f32::from_le_bytes(value)));
            }
        }
    }
}

/// Tells a model from others of its shape, by the weights of its final norm, which quantisation spares.
///
/// It is FNV-1a of the weights as bf16. Drafters and hidden states store it, so it must never change.
pub fn fingerprint(final_norm: &[f32]) -> String {
    let mut hash: u64 = 0xcbf2_9ce4_8422_2325;
    for byte in final_norm.iter().flat_map(|&weight| bf16::from_f32(weight).to_le_bytes()) {
        hash = (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
    }
    format!("{hash:016x}")
}
