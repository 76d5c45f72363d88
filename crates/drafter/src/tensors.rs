//! Reads and writes safetensors files. Reading takes only the bytes asked for, as shards can be huge.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io::{self, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use half::{bf16, f16};
use safetensors::{
    Dtype,
    tensor::{Metadata, TensorInfo},
};
use serde::Deserialize;
use serde_json::{Map, json};

use crate::{Error, error::Result, files};

pub(crate) const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// One safetensors file.
#[derive(Debug)]
pub(crate) struct TensorFile {
    path: PathBuf,
    file: File,
    header: Metadata,
    data_start: u64,
    /// What to do if it is damaged.
    remedy: &'static str,
}

impl TensorFile {
    pub(crate) fn open(path: &Path, remedy: &'static str) -> Result<Self> {
        let file = File::open(path).map_err(|error| Error::read(path, error))?;
        let read_header = || -> io::Result<(Metadata, u64)> {
            let (size, mut length) = (file.metadata()?.len(), [0; 8]);
            file.read_exact_at(&mut length, 0)?;
            let length = u64::from_le_bytes(length);
            if length > size.min(MAX_HEADER_BYTES) {
                return Err(io::Error::other("it has no safetensors header"));
            }
            let mut json = vec![0; length as usize];
            file.read_exact_at(&mut json, 8)?;
            // Parsing also checks that the tensors' ranges fit their shapes and leave no gap.
            let header: Metadata = serde_json::from_slice(&json)?;
            match (8 + length).saturating_add(header.data_len() as u64) {
                expected if expected == size => Ok((header, 8 + length)),
                expected => Err(io::Error::other(format!("it has {size} bytes, not {expected}"))),
            }
        };
        let (header, data_start) =
            read_header().map_err(|error| Error::read(path, format!("it is damaged ({error}); {remedy}")))?;
        Ok(Self { path: path.into(), file, header, data_start, remedy })
    }

    pub(crate) fn fault(&self, problem: impl std::fmt::Display) -> Error {
        Error::read(&self.path, format!("{problem}; {}", self.remedy))
    }

    /// An entry of the header's free-form metadata.
    pub(crate) fn note(&self, key: &str) -> Option<&str> {
        self.header.metadata().as_ref()?.get(key).map(String::as_str)
    }

    pub(crate) fn names(&self) -> BTreeSet<String> {
        self.header.tensors().into_keys().collect()
    }

    pub(crate) fn get(&self, name: &str) -> Option<Stored<'_>> {
        Some(Stored { file: self, name: name.into(), info: self.header.info(name)? })
    }

    pub(crate) fn require(&self, name: &str) -> Result<Stored<'_>> {
        self.get(name).ok_or_else(|| self.fault(format!("it has no tensor {name}")))
    }
}

/// A model's weights: one file, or the shards that an index names.
#[derive(Debug)]
pub(crate) struct Weights(Vec<TensorFile>);

impl Weights {
    /// Opens only the shards that hold a `wanted` tensor, so the others need not be there.
    pub(crate) fn open(folder: &Path, wanted: fn(&str) -> bool) -> Result<Self> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }
        let index = folder.join(INDEX);
        let shards: BTreeSet<String> = if folder.join(WEIGHTS).exists() {
            [WEIGHTS.into()].into()
        } else if index.exists() {
            let places = files::read_json::<Index>(&index)?.weight_map;
            places.into_iter().filter(|(name, _)| wanted(name)).map(|(_, shard)| shard).collect()
        } else {
            return Err(Error::read(folder, format!("it has no {WEIGHTS}; save its weights as safetensors")));
        };
        let open = |shard: &String| match Path::new(shard).file_name() == Some(shard.as_ref()) {
            true => TensorFile::open(&folder.join(shard), "fetch or copy it again"),
            false => Err(Error::read(&index, format!("the shard {shard:?} is not a file beside it"))),
        };
        shards.iter().map(open).collect::<Result<_>>().map(Self)
    }

    pub(crate) fn get(&self, name: &str) -> Option<Stored<'_>> {
        self.0.iter().find_map(|file| file.get(name))
    }
}

/// A tensor that is still on disk.
pub(crate) struct Stored<'a> {
    file: &'a TensorFile,
    name: String,
    info: &'a TensorInfo,
}

impl Stored<'_> {
    pub(crate) fn shape(&self) -> &[usize] {
        &self.info.shape
    }

    pub(crate) fn shaped(self, shape: &[usize]) -> Result<Self> {
        match self.shape() {
            found if found == shape => Ok(self),
            found => Err(self.fault(format!("has shape {found:?}, not {shape:?}"))),
        }
    }

    fn fault(&self, problem: impl std::fmt::Display) -> Error {
        self.file.fault(format!("{} {problem}", self.name))
    }

    fn read(&self, start: usize, length: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        let offset = self.file.data_start + (self.info.data_offsets.0 + start) as u64;
        self.file.file.read_exact_at(&mut bytes, offset).map_err(|error| self.file.fault(error))?;
        Ok(bytes)
    }

    pub(crate) fn bytes(&self) -> Result<Vec<u8>> {
        self.read(0, self.info.data_offsets.1 - self.info.data_offsets.0)
    }

    /// The tensor as it is, to be written under `name`.
    pub(crate) fn copy_as(&self, name: &str) -> Result<Entry> {
        Ok(Entry {
            name: name.into(),
            dtype: self.info.dtype,
            shape: self.shape().into(),
            bytes: self.bytes()?,
        })
    }

    /// All of its values, which must be finite.
    pub(crate) fn floats(&self) -> Result<Vec<f32>> {
        self.decode(&self.bytes()?)
    }

    /// Some rows of a matrix, which must have them.
    pub(crate) fn rows(&self, rows: &[u32]) -> Result<Vec<bf16>> {
        let width = self.shape()[1];
        let size = width * self.info.dtype.bitsize() / 8;
        let mut values = Vec::with_capacity(rows.len() * width);
        for &row in rows {
            values
                .extend(self.decode(&self.read(row as usize * size, size)?)?.into_iter().map(bf16::from_f32));
        }
        Ok(values)
    }

    fn decode(&self, bytes: &[u8]) -> Result<Vec<f32>> {
        let values: Vec<f32> = match self.info.dtype {
            Dtype::BF16 => bytes.as_chunks().0.iter().map(|&pair| bf16::from_le_bytes(pair).into()).collect(),
            Dtype::F16 => bytes.as_chunks().0.iter().map(|&pair| f16::from_le_bytes(pair).into()).collect(),
            Dtype::F32 => bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect(),
            other => return Err(self.fault(format!("is {other:?}, not BF16, F16 or F32"))),
        };
        match all_finite(&values) {
            true => Ok(values),
            false => Err(self.fault("holds values that are not finite")),
        }
    }

    pub(crate) fn integers(&self) -> Result<Vec<i64>> {
        let bytes = self.bytes()?;
        match self.info.dtype {
            Dtype::I64 => Ok(bytes.as_chunks().0.iter().copied().map(i64::from_le_bytes).collect()),
            Dtype::I32 => {
                Ok(bytes.as_chunks().0.iter().map(|&four| i32::from_le_bytes(four).into()).collect())
            }
            other => Err(self.fault(format!("is {other:?}, not I64 or I32"))),
        }
    }

    /// Whether it holds exactly these token ids.
    pub(crate) fn equals(&self, ids: &[u32]) -> Result<bool> {
        Ok(self.integers()?.into_iter().eq(ids.iter().map(|&id| i64::from(id))))
    }
}

/// Without an early exit, so that the loop is vectorised.
pub(crate) fn all_finite(values: &[f32]) -> bool {
    values.iter().fold(true, |finite, value| finite & value.is_finite())
}

/// A tensor to write.
pub(crate) struct Entry {
    pub(crate) name: String,
    dtype: Dtype,
    shape: Vec<usize>,
    pub(crate) bytes: Vec<u8>,
}

impl Entry {
    fn new<const N: usize>(name: &str, dtype: Dtype, shape: &[usize], values: Vec<[u8; N]>) -> Self {
        Self { name: name.into(), dtype, shape: shape.into(), bytes: values.into_flattened() }
    }

    pub(crate) fn f32(name: &str, shape: &[usize], values: &[f32]) -> Self {
        Self::new(name, Dtype::F32, shape, values.iter().map(|value| value.to_le_bytes()).collect())
    }

    pub(crate) fn bf16(name: &str, shape: &[usize], values: &[f32]) -> Self {
        let rounded = values.iter().map(|&value| bf16::from_f32(value).to_le_bytes());
        Self::new(name, Dtype::BF16, shape, rounded.collect())
    }

    pub(crate) fn integers(name: &str, values: impl ExactSizeIterator<Item = i64>) -> Self {
        Self::new(name, Dtype::I64, &[values.len()], values.map(i64::to_le_bytes).collect())
    }

    pub(crate) fn bytes(name: &str, bytes: Vec<u8>) -> Self {
        Self { name: name.into(), dtype: Dtype::U8, shape: vec![bytes.len()], bytes }
    }

    pub(crate) fn flags(name: &str, values: &[bool]) -> Self {
        Self::new(name, Dtype::BOOL, &[values.len()], values.iter().map(|&flag| [flag.into()]).collect())
    }
}

/// Writes a whole file. The same tensors give the same bytes, which the library's hash maps would not.
pub(crate) fn write(out: &mut dyn Write, notes: &[(&str, &str)], entries: &[Entry]) -> io::Result<()> {
    // Wider types go first, so that every tensor is aligned.
    let mut entries: Vec<&Entry> = entries.iter().collect();
    entries.sort_by_key(|entry| std::cmp::Reverse(entry.dtype.bitsize()));

    let notes = [("format", "pt")].iter().chain(notes).map(|&(key, text)| (key.to_owned(), json!(text)));
    let mut header = Map::from_iter([("__metadata__".to_owned(), Map::from_iter(notes).into())]);
    let mut end = 0;
    for Entry { name, dtype, shape, bytes } in &entries {
        let data_offsets = [end, end + bytes.len()];
        header.insert(name.clone(), json!({"dtype": dtype, "shape": shape, "data_offsets": data_offsets}));
        end += bytes.len();
    }
    let mut header = serde_json::to_vec(&header)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    out.write_all(&(header.len() as u64).to_le_bytes())?;
    out.write_all(&header)?;
    entries.iter().try_for_each(|entry| out.write_all(&entry.bytes))
}
