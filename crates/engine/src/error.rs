use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use crate::tensors::TensorError;

/// Why a model could not be loaded, or a request was refused.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// One of the model's files is missing or unreadable.
    #[error("cannot read {}: {cause}", path.display())]
    Read {
        /// The file.
        path: PathBuf,
        /// What the operating system said.
        cause: io::Error,
    },
    /// One of the model's files does not hold what it should.
    #[error("{} is damaged or belongs to another model: {problem}; fetch the model again", path.display())]
    Damaged {
        /// The file, or the folder if no one file is at fault.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// The model needs the named feature, which the engine lacks.
    #[error("the embedded engine runs plain Llama-architecture models only, and this one has {0}")]
    Unsupported(String),
    /// The drafter is damaged, is of a kind that the engine lacks, or is for another model.
    #[error("cannot use the drafter in {}: {problem}", folder.display())]
    Drafter {
        /// The drafter's folder.
        folder: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// The engine cannot start with these [`Options`](crate::Options).
    #[error("cannot start the engine: {0}")]
    Start(String),
    /// The request can never be served; the text names the field.
    #[error("{0}")]
    BadRequest(String),
    /// [`Options::max_requests`](crate::Options::max_requests) are already running or waiting.
    #[error("the engine's queue is full; try again when some requests have finished")]
    Overloaded,
    /// The scheduler panicked, and no request will be served again.
    #[error("the engine stopped after an internal error; restart it")]
    Stopped,
}

impl From<TensorError> for Error {
    fn from(error: TensorError) -> Self {
        match error {
            TensorError::Read { path, cause } => Self::Read { path, cause },
            TensorError::Damaged { path, problem, .. } | TensorError::Unfit { path, problem, .. } => {
                Self::Damaged { path, problem }
            }
        }
    }
}

impl Error {
    pub(crate) fn read(path: &Path, cause: io::Error) -> Self {
        Self::Read { path: path.to_owned(), cause }
    }

    pub(crate) fn damaged(path: &Path, problem: impl Display) -> Self {
        Self::Damaged { path: path.to_owned(), problem: problem.to_string() }
    }

    pub(crate) fn drafter(folder: &Path, problem: impl Display) -> Self {
        Self::Drafter { folder: folder.to_owned(), problem: problem.to_string() }
    }

    /// Rewords an error from the readers that models and drafters share, whose advice is about models.
    pub(crate) fn of_drafter(self, folder: &Path) -> Self {
        match self {
            Self::Damaged { path, problem } => {
                let file =
                    path.strip_prefix(folder).ok().and_then(Path::to_str).filter(|name| !name.is_empty());
                let file = file.unwrap_or("it");
                Self::drafter(folder, format!("{file} is damaged: {problem}; copy or train it again"))
            }
            Self::Unsupported(feature) => {
                Self::drafter(folder, format!("it has {feature}, which truetoken cannot run"))
            }
            other => other,
        }
    }
}
