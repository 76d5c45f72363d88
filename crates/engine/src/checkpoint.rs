//! A folder's safetensors files, single or sharded, read by tensor name.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Path, PathBuf};

use half::{bf16, f16};
use memmap2::Mmap;
use safetensors::tensor::Metadata;
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;

use crate::Error;
use crate::config::read_json;

const SINGLE_FILE: &str = "model.safetensors";
const INDEX_FILE: &str = "model.safetensors.index.json";

pub(crate) struct Checkpoint {
    folder: PathBuf,
    shards: Vec<Shard>,
}

struct Shard {
    path: PathBuf,
    bytes: Mmap,
    data_start: usize,
    tensors: Metadata,
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

/// Finite numbers as a checkpoint stores them: a tensor, or a part of one.
#[derive(Clone, Copy)]
pub(crate) enum Values<'a> {
    Bf16(&'a [[u8; 2]]),
    F16(&'a [[u8; 2]]),
    F32(&'a [[u8; 4]]),
}

impl Checkpoint {
    pub(crate) fn open(folder: &Path) -> Result<Self, Error> {
        let index = folder.join(INDEX_FILE);
        let names: BTreeSet<String> = if index.exists() && !folder.join(SINGLE_FILE).exists() {
            read_json::<Index>(&index)?.weight_map.into_values().collect()
        } else {
            [SINGLE_FILE.to_owned()].into()
        };
        if let Some(name) = names.iter().find(|name| Path::new(name).file_name() != Some(name.as_ref())) {
            return Err(Error::damaged(&index, format!("the shard {name:?} is not a file in its folder")));
        }
        let shards = names.iter().map(|name| Shard::open(folder.join(name))).collect::<Result<_, _>>()?;
        Ok(Self { folder: folder.to_owned(), shards })
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.shards.iter().any(|shard| shard.tensors.info(name).is_some())
    }

    pub(crate) fn check_shape(&self, name: &str, shape: &[usize]) -> Result<(), Error> {
        self.find(name, shape).map(drop)
    }

    fn find(&self, name: &str, shape: &[usize]) -> Result<(&Shard, Dtype, &[u8]), Error> {
        let found = self.shards.iter().find_map(|shard| Some((shard, shard.tensors.info(name)?)));
        let (shard, info) =
            found.ok_or_else(|| Error::damaged(&self.folder, format!("{name} is missing")))?;
        if info.shape != shape {
            let problem = format!("{name} has shape {:?}, but config.json implies {shape:?}", info.shape);
            return Err(Error::damaged(&shard.path, problem));
        }
        let (start, end) = info.data_offsets;
        Ok((shard, info.dtype, &shard.bytes[shard.data_start..][start..end]))
    }

    /// The list of integers called `name`, which must have this length.
    pub(crate) fn integers(&self, name: &str, length: usize) -> Result<Vec<i64>, Error> {
        match self.find(name, &[length])? {
            (_, Dtype::I64, bytes) => {
                Ok(bytes.as_chunks().0.iter().copied().map(i64::from_le_bytes).collect())
            }
            (shard, other, _) => Err(Error::damaged(&shard.path, format!("{name} is {other:?}, not I64"))),
        }
    }

    /// The tensor called `name`, which must have this shape.
    pub(crate) fn tensor(&self, name: &str, shape: &[usize]) -> Result<Values<'_>, Error> {
        let (shard, dtype, bytes) = self.find(name, shape)?;
        let values = match dtype {
            Dtype::BF16 => Values::Bf16(bytes.as_chunks().0),
            Dtype::F16 => Values::F16(bytes.as_chunks().0),
            Dtype::F32 => Values::F32(bytes.as_chunks().0),
            other => return Err(Error::Unsupported(format!("{other:?} weights in {name}"))),
        };
        let mut finite = true;
        values.for_each(|_, value| finite &= value.is_finite());
        if !finite {
            return Err(Error::damaged(&shard.path, format!("{name} holds values that are not finite")));
        }
        Ok(values)
    }
}

impl Shard {
    fn open(path: PathBuf) -> Result<Self, Error> {
        let file = File::open(&path).map_err(|cause| Error::read(&path, cause))?;
        #[expect(unsafe_code, reason = "a memory map spares a second copy of the weights")]
        // SAFETY: the map is only read, and only while the model loads. As with any mapped file, we rely on
        // no other process rewriting it in that time.
        let bytes = unsafe { Mmap::map(&file) }.map_err(|cause| Error::read(&path, cause))?;
        // This also checks that the tensors' ranges fit their shapes and cover the file exactly.
        let (header_length, tensors) =
            SafeTensors::read_metadata(&bytes).map_err(|problem| Error::damaged(&path, problem))?;
        Ok(Self { path, bytes, data_start: size_of::<u64>() + header_length, tensors })
    }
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
