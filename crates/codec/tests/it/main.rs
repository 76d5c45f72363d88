//! The codec, through its public interface.

mod elements;
mod families;
mod golden;
mod guard;
mod limits;
mod meant;
mod message;
mod parser;
mod properties;
mod rebuild;
mod recognition;
mod settings;
mod shortcuts;
mod support;
mod template;
mod tokenizer;
