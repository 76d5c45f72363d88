//! Writes safetensors files. The engine's reader reads them.

use std::io::{self, Write};

use half::bf16;
use safetensors::Dtype;
use serde_json::{Map, json};
pub(crate) use truetoken_engine::tensors::{Stored, TensorFile, WEIGHTS, Weights};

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

    /// A stored tensor as it is, under another `name`.
    pub(crate) fn copy_of(tensor: &Stored, name: &str) -> Self {
        Self {
            name: name.into(),
            dtype: tensor.dtype(),
            shape: tensor.shape().into(),
            bytes: tensor.bytes().into(),
        }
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
    for entry in entries {
        out.write_all(&entry.bytes)?;
    }
    Ok(())
}
