//! What can stop a job on prompts or rows.

use std::{
    io,
    path::{Path, PathBuf},
};

/// A failure that ends the job. Trouble with one prompt or one request is reported as data instead.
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
    #[error("cannot write {}: {cause}", path.display())]
    Write {
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// A whole line of a run is not a row.
    #[error("{}:{line}: this line is not a row ({reason}); delete it", path.display())]
    Damaged {
        /// The file of rows.
        path: PathBuf,
        /// The line, from 1.
        line: u64,
        /// What is wrong with it.
        reason: String,
    },
    /// The job cannot be done as it was asked for. The text says why, and what to change.
    #[error("{0}")]
    Refused(String),
    /// The model's files cannot serve.
    #[error(transparent)]
    Codec(#[from] truetoken_codec::Error),
}

impl Error {
    pub(crate) fn read(path: &Path, reason: impl ToString) -> Self {
        Self::Read { path: path.into(), reason: reason.to_string() }
    }

    /// For `map_err` on a write to `path`.
    pub(crate) fn writing(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Write { path: path.into(), cause }
    }
}
