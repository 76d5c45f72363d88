//! What can stop a job on a drafter.

use std::{
    fmt::Display,
    io,
    path::{Path, PathBuf},
};

use truetoken_engine::tensors::TensorError;

/// A failure that ends the job. Whatever was saved before it stays usable.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file or folder is unreadable, or is not what it should be.
    #[error("cannot read {}: {reason}", path.display())]
    Read {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong, and what to do.
        reason: String,
    },
    /// A file or folder cannot be written.
    #[error("cannot write {}: {cause}; what was saved before is intact", path.display())]
    Write {
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// The job cannot be done as it was asked for. The text says why, and what to change.
    #[error("{0}")]
    Refused(String),
    /// The loss or its gradient stopped being finite.
    #[error(
        "the loss is not finite at step {step}; the last checkpoint is intact. Try a lower --learning-rate"
    )]
    Diverged {
        /// The update that was not applied.
        step: usize,
    },
    /// A tensor operation failed, as when a GPU's memory runs out.
    #[error("a tensor operation failed: {0}")]
    Tensor(String),
    /// The model's tokenizer or template cannot serve.
    #[error(transparent)]
    Codec(#[from] truetoken_codec::Error),
    /// The run or the prompts cannot be read.
    #[error(transparent)]
    Dataset(#[from] truetoken_dataset::Error),
    /// The embedded engine failed.
    #[error(transparent)]
    Engine(#[from] truetoken_engine::Error),
    /// A file of weights or states cannot be used.
    #[error(transparent)]
    TensorFile(#[from] TensorError),
    /// The upstream failed.
    #[error(transparent)]
    Upstream(#[from] truetoken_turn::Error),
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn read(path: &Path, reason: impl Display) -> Self {
        Self::Read { path: path.into(), reason: reason.to_string() }
    }

    /// For `map_err` on a write to `path`.
    pub(crate) fn writing(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Write { path: path.into(), cause }
    }
}

// By hand, so that candle's version is no part of this crate's interface.
impl From<candle_core::Error> for Error {
    fn from(error: candle_core::Error) -> Self {
        Self::Tensor(error.to_string())
    }
}
