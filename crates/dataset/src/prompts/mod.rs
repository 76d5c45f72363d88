//! Prompts as they come: any common file format and layout, read as a stream and mixed.
//!
//! A file becomes records (`file_format`), a record becomes a [`Prompt`] (`layout`), and the prompts of all
//! [`Source`]s become one shuffled [`Mix`].

mod dialogue;
mod file_format;
mod glaive;
mod json;
mod layout;
mod mix;
mod parquet;
mod script;
mod source;
mod table;
mod tools;

pub use mix::{Mix, Prompt, Selection, Shard, SourceCount};
pub use source::{Source, is_prompt_file};
pub(crate) use {
    mix::Pick,
    script::{Cue, RecordedCall, Script},
};
