//! A folder's weights, checked against the shapes that its `config.json` implies.

use std::path::{Path, PathBuf};

use crate::Error;
use crate::tensors::{Stored, Values, Weights};

pub(crate) struct Checkpoint {
    folder: PathBuf,
    weights: Weights,
}

impl Checkpoint {
    pub(crate) fn open(folder: &Path) -> Result<Self, Error> {
        Ok(Self { folder: folder.to_owned(), weights: Weights::open(folder, |_| true)? })
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.weights.get(name).is_some()
    }

    /// The tensor called `name`, which must have this shape.
    pub(crate) fn find(&self, name: &str, shape: &[usize]) -> Result<Stored<'_>, Error> {
        let Some(tensor) = self.weights.get(name) else {
            return Err(Error::damaged(&self.folder, format!("{name} is missing")));
        };
        if tensor.shape() != shape {
            let problem = format!("has shape {:?}, but config.json implies {shape:?}", tensor.shape());
            return Err(tensor.fault(problem).into());
        }
        Ok(tensor)
    }

    /// The numbers of the tensor called `name`, which must have this shape and be finite.
    pub(crate) fn tensor(&self, name: &str, shape: &[usize]) -> Result<Values<'_>, Error> {
        let tensor = self.find(name, shape)?;
        let Ok(values) = tensor.values() else {
            return Err(Error::Unsupported(format!("{:?} weights in {name}", tensor.dtype())));
        };
        Ok(tensor.finite(values)?)
    }
}
