//! What Messages and Responses share. Both list a conversation as typed blocks, and stream a turn block by block.

mod arguments;
mod history;
pub(super) mod media;
mod output;
mod request;
mod tool_set;

pub(super) use self::{
    arguments::arguments_text,
    history::History,
    output::{Block, BlockEncoder, BlockKind, BlockStream, write_event},
    request::{
        UnservedField, asks_for, check_content, read_blocks, read_options, refuse_unserved, unserved_type,
    },
    tool_set::{Declaration, ToolSet},
};
