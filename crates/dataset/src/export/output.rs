//! One exported file, which takes its name only once it is whole.

use std::{
    fs::{self, File},
    io::{self, BufWriter, Write},
    path::Path,
};

use serde::Serialize;
use serde_json::Value;
use tempfile::NamedTempFile;

use super::{Written, parquet::Table};
use crate::{Error, Row, folder};

/// A row as trainers get it. No field is ever null or changes type, which `datasets` could not load.
#[derive(Serialize)]
pub(super) struct Exported {
    pub(super) id: String,
    pub(super) conversation: String,
    pub(super) turn: usize,
    pub(super) source: String,
    pub(super) origin: &'static str,
    pub(super) finish_reason: String,
    pub(super) input_ids: Vec<u32>,
    pub(super) loss_mask: Vec<u8>,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(super) messages: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(super) tools: String,
}

enum Format {
    Lines(BufWriter<File>),
    Parquet(Box<Table>),
}

pub(super) struct Output {
    draft: NamedTempFile,
    format: Format,
    with_messages: bool,
    written: Written,
}

impl Output {
    pub(super) fn create(path: &Path, with_messages: bool, is_private: bool) -> Result<Self, Error> {
        let is_parquet = match path.extension().map(|extension| extension.to_ascii_lowercase()) {
            Some(extension) if extension == "parquet" => true,
            Some(extension) if extension == "jsonl" => false,
            _ => return Err(Error::Refused(format!("{} must end in .jsonl or .parquet", path.display()))),
        };
        let create = || -> io::Result<Self> {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            let draft = folder::draft_of(path, is_private)?;
            let file = draft.as_file().try_clone()?;
            let format = match is_parquet {
                true => Format::Parquet(Box::new(Table::new(file, with_messages)?)),
                false => Format::Lines(BufWriter::with_capacity(1 << 16, file)),
            };
            Ok(Self {
                draft,
                format,
                with_messages,
                written: Written { path: path.into(), ..Written::default() },
            })
        };
        create().map_err(Error::writing(path))
    }

    pub(super) fn push(&mut self, row: Row) -> Result<(), Error> {
        self.written.rows += 1;
        self.written.tokens += row.input_ids.len();
        self.written.generated_tokens += row.generated_tokens();
        let text =
            |list: Vec<Value>| if self.with_messages { Value::from(list).to_string() } else { String::new() };
        let row = Exported {
            id: row.id,
            conversation: row.conversation,
            turn: row.turn,
            source: row.source,
            origin: row.origin.name(),
            finish_reason: row.finish_reason,
            input_ids: row.input_ids,
            loss_mask: row.loss_mask,
            messages: text(row.messages),
            tools: text(row.tools),
        };
        let pushed = match &mut self.format {
            Format::Lines(file) => {
                serde_json::to_writer(&mut *file, &row).map_err(Into::into).and_then(|()| writeln!(file))
            }
            Format::Parquet(table) => table.push(row).map_err(Into::into),
        };
        pushed.map_err(Error::writing(&self.written.path))
    }

    pub(super) fn finish(self) -> Result<Written, Error> {
        let flushed = match self.format {
            Format::Lines(mut file) => file.flush(),
            Format::Parquet(table) => table.finish().map_err(Into::into),
        };
        flushed
            .and_then(|()| folder::commit(self.draft, &self.written.path))
            .map_err(Error::writing(&self.written.path))?;
        Ok(self.written)
    }
}
