//! What can go wrong between a model's files, a conversation and its ids.

use std::path::{Path, PathBuf};

use crate::Family;

/// A failure to load a model's files, or to render, encode or decode with them.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A model's file or folder is unreadable, damaged or of a kind that we don't support.
    #[error("cannot use {}: {reason}", path.display())]
    File {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// The folder has no vocabulary.
    #[error("{} has neither tiktoken.model nor tokenizer.json; copy one from the model's repository", .0.display())]
    NoVocabulary(PathBuf),
    /// The folder has no chat template.
    #[error(
        "{} has no chat template in chat_template.jinja, chat_template.json or tokenizer_config.json; \
         choose a chat model, or add one",
        .0.display()
    )]
    NoTemplate(PathBuf),
    /// The chat template is not valid, or needs something that transformers does not give it either.
    #[error("the model's chat template is broken: {0}")]
    BrokenTemplate(String),
    /// The template raised an exception, or failed on this conversation's shape.
    #[error("the model's chat template rejects this conversation: {0}")]
    Rejected(String),
    /// The template changes course on a marker in the caller's text, so its own markers cannot be told apart.
    #[error(
        "the model's chat template acts on a marker that is spelled in this conversation; remove the marker"
    )]
    Unguardable,
    /// A message has reasoning or calls, and the family has no way to write them.
    #[error(
        "the `{0}` family has no markup for this message's reasoning or calls; choose the model's own family"
    )]
    NoMarkup(Family),
    /// The input passes a limit on size, nesting or work.
    #[error("{0}")]
    TooLarge(String),
    /// An id is not in the vocabulary.
    #[error("the id {0} is not in this model's vocabulary; check that the ids come from the same model")]
    UnknownId(u32),
}

impl Error {
    /// Whether the input is to blame, rather than the model's files.
    pub fn is_callers_fault(&self) -> bool {
        matches!(self, Self::Rejected(_) | Self::Unguardable | Self::TooLarge(_) | Self::UnknownId(_))
    }

    pub(crate) fn file(path: &Path, reason: impl ToString) -> Self {
        Self::File { path: path.into(), reason: reason.to_string() }
    }
}
