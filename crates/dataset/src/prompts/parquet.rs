//! Reads Parquet rows as JSON records.

use std::{
    fs::File,
    io,
    panic::{self, AssertUnwindSafe},
};

use parquet::{
    file::reader::{FileReader, SerializedFileReader},
    schema::types::Type,
};
use serde_json::Value;

use super::{file_format::Sink, layout::Layouts};

pub(super) fn read(file: File, layouts: &Layouts, sink: &mut Sink) -> io::Result<()> {
    // The `parquet` crate's row reader panics when a damaged file contradicts its schema.
    panic::catch_unwind(AssertUnwindSafe(|| read_rows(file, layouts, sink)))
        .unwrap_or_else(|_| Err(io::Error::other("its Parquet data is damaged; fetch or write it again")))
}

fn read_rows(file: File, layouts: &Layouts, sink: &mut Sink) -> io::Result<()> {
    let reader = SerializedFileReader::new(file)?;
    let schema = reader.metadata().file_metadata().schema();
    let columns = schema.get_fields();
    if !columns.iter().any(|column| layouts.may_hold_prompt(column.name())) {
        return Err(io::Error::other(layouts.no_prompt_among(columns.iter().map(|column| column.name()))));
    }
    // Recorded answers, embeddings and images are most of a file's bytes.
    let wanted = columns.iter().filter(|column| layouts.reads(column.name())).cloned();
    let projection = Type::group_type_builder(schema.name()).with_fields(wanted.collect()).build()?;
    for (number, row) in (1..).zip(reader.get_row_iter(Some(projection))?) {
        let mut record = row?.to_json_value();
        drop_nulls(&mut record);
        sink(number, Ok(record))?;
    }
    Ok(())
}

/// A column has one type, so each tool's schema is padded with nulls for the properties of all the others.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        _ => {}
    }
}
