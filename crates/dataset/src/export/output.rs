//! One exported file, which takes its name only once it is whole.

use std::{
    fs::{self, File},
    io::{self, BufWriter, Write},
    path::Path,
};

use serde::Serialize;
use serde_json::Value;
use tempfile::NamedTempFile;

use super::{Written, parquet::ParquetWriter};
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
    JsonLines(BufWriter<File>),
    Parquet(Box<ParquetWriter>),
}

impl Format {
    fn push(&mut self, row: Exported) -> io::Result<()> {
        match self {
            Self::JsonLines(file) => {
                serde_json::to_writer(&mut *file, &row)?;
                writeln!(file)
            }
            Self::Parquet(writer) => Ok(writer.push(row)?),
        }
    }

    fn finish(self) -> io::Result<()> {
        match self {
            Self::JsonLines(mut file) => file.flush(),
            Self::Parquet(writer) => Ok(writer.finish()?),
        }
    }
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
        Self::open(path, is_parquet, with_messages, is_private).map_err(Error::writing(path))
    }

    fn open(path: &Path, is_parquet: bool, with_messages: bool, is_private: bool) -> io::Result<Self> {
        if let Some(parent) = path.parent() {
            fs::create_dir_all(parent)?;
        }
        let draft = folder::draft_of(path, is_private)?;
        let file = draft.as_file().try_clone()?;
        let format = if is_parquet {
            Format::Parquet(Box::new(ParquetWriter::new(file, with_messages)?))
        } else {
            Format::JsonLines(BufWriter::with_capacity(1 << 16, file))
        };
        let written = Written { path: path.into(), ..Written::default() };
        Ok(Self { draft, format, with_messages, written })
    }

    pub(super) fn push(&mut self, row: Row) -> Result<(), Error> {
        self.written.rows += 1;
        self.written.tokens += row.input_ids.len();
        self.written.generated_tokens += row.generated_tokens();
        let exported = Exported {
            id: row.id,
            conversation: row.conversation,
            turn: row.turn,
            source: row.source,
            origin: row.origin.name(),
            finish_reason: row.finish_reason,
            input_ids: row.input_ids,
            loss_mask: row.loss_mask,
            messages: self.json_text(row.messages),
            tools: self.json_text(row.tools),
        };
        self.format.push(exported).map_err(Error::writing(&self.written.path))
    }

    /// Empty unless messages are exported.
    fn json_text(&self, list: Vec<Value>) -> String {
        if self.with_messages { Value::from(list).to_string() } else { String::new() }
    }

    pub(super) fn finish(self) -> Result<Written, Error> {
        let path = &self.written.path;
        self.format.finish().map_err(Error::writing(path))?;
        folder::commit(self.draft, path).map_err(Error::writing(path))?;
        Ok(self.written)
    }
}
