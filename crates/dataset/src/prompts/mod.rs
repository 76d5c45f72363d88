//! Prompts as they come: any common file format and layout, read as a stream and mixed.
//!
//! A file becomes records (`container`). A record becomes a conversation (`layout`), or is one line of a longer
//! one (`log`); `file` tells which. The conversations of all [`Source`]s become one shuffled [`Mix`].

mod container;
mod dialogue;
mod file;
mod folder;
mod layout;
mod log;
mod markup;
mod mix;
mod request;
mod script;
mod source;
#[cfg(test)]
mod tests;
mod tools;

pub use folder::{is_prompt_file, prompt_files, warn_of_left_out};
pub use mix::{Mix, Prompt, Selection, Shard, SourceCount};
pub use source::Source;
pub(crate) use {
    mix::Pick,
    script::{Cue, RecordedCall, Script},
};
