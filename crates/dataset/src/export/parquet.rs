//! Writes exported rows as Parquet, a row group at a time.

use std::{fs::File, sync::Arc};

use parquet::{
    basic::Compression,
    data_type::{ByteArray, ByteArrayType, DataType, Int32Type},
    errors::{ParquetError, Result},
    file::{
        properties::WriterProperties,
        writer::{SerializedFileWriter, SerializedRowGroupWriter},
    },
    schema::parser::parse_message_type,
};

use super::output::Exported;

/// A row group is written when it has this many tokens, which bounds the memory of writer and reader alike.
const GROUP_TOKENS: usize = 1 << 21;

const COLUMNS: &str = "
    required binary id (STRING);
    required binary conversation (STRING);
    required int32 turn;
    required binary source (STRING);
    required binary origin (STRING);
    required binary finish_reason (STRING);
    required group input_ids (LIST) { repeated group list { required int32 element; } }
    required group loss_mask (LIST) { repeated group list { required int32 element; } }";
const MESSAGE_COLUMNS: &str = "required binary messages (STRING); required binary tools (STRING);";

pub(super) struct ParquetWriter {
    writer: SerializedFileWriter<File>,
    with_messages: bool,
    rows: Vec<Exported>,
    tokens: usize,
}

impl ParquetWriter {
    pub(super) fn new(file: File, with_messages: bool) -> Result<Self> {
        let message_columns = if with_messages { MESSAGE_COLUMNS } else { "" };
        let schema = format!("message row {{ {COLUMNS} {message_columns} }}");
        let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
        let writer =
            SerializedFileWriter::new(file, Arc::new(parse_message_type(&schema)?), Arc::new(properties))?;
        Ok(Self { writer, with_messages, rows: Vec::new(), tokens: 0 })
    }

    pub(super) fn push(&mut self, row: Exported) -> Result<()> {
        self.tokens += row.input_ids.len();
        self.rows.push(row);
        if self.tokens >= GROUP_TOKENS { self.write_group() } else { Ok(()) }
    }

    pub(super) fn finish(mut self) -> Result<()> {
        if !self.rows.is_empty() {
            self.write_group()?;
        }
        self.writer.close().map(drop)
    }

    fn write_group(&mut self) -> Result<()> {
        let rows = std::mem::take(&mut self.rows);
        self.tokens = 0;
        let mut group = RowGroup { writer: self.writer.next_row_group()?, rows: &rows };
        group.texts(|row| &row.id)?;
        group.texts(|row| &row.conversation)?;
        let turns: Vec<i32> = rows.iter().map(|row| row.turn as i32).collect();
        group.column::<Int32Type>(&turns, None)?;
        group.texts(|row| &row.source)?;
        group.texts(|row| row.origin)?;
        group.texts(|row| &row.finish_reason)?;
        // Both lists have the rows' lengths, and none is empty. Level 0 opens a row's list, and 1 continues it.
        let repetition = rows.iter().flat_map(|row| (0..row.input_ids.len()).map(|at| i16::from(at > 0)));
        let repetition: Vec<i16> = repetition.collect();
        let ids: Vec<i32> = rows.iter().flat_map(|row| &row.input_ids).map(|&id| id as i32).collect();
        group.column::<Int32Type>(&ids, Some(&repetition))?;
        let mask: Vec<i32> = rows.iter().flat_map(|row| &row.loss_mask).map(|&bit| bit.into()).collect();
        group.column::<Int32Type>(&mask, Some(&repetition))?;
        if self.with_messages {
            group.texts(|row| &row.messages)?;
            group.texts(|row| &row.tools)?;
        }
        group.writer.close().map(drop)
    }
}

/// Writes one row group's columns, in the schema's order.
struct RowGroup<'a> {
    writer: SerializedRowGroupWriter<'a, File>,
    rows: &'a [Exported],
}

impl RowGroup<'_> {
    fn texts(&mut self, field: impl Fn(&Exported) -> &str) -> Result<()> {
        let values: Vec<ByteArray> = self.rows.iter().map(|row| field(row).into()).collect();
        self.column::<ByteArrayType>(&values, None)
    }

    fn column<T: DataType>(&mut self, values: &[T::T], repetition: Option<&[i16]>) -> Result<()> {
        let mut column =
            self.writer.next_column()?.ok_or_else(|| ParquetError::General("a column too many".into()))?;
        let definition = repetition.map(|levels| vec![1; levels.len()]);
        column.typed::<T>().write_batch(values, definition.as_deref(), repetition)?;
        column.close()
    }
}
