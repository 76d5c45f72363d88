//! Reads Parquet rows as JSON records.

use std::{fs::File, io};

use parquet::{
    basic::Type as PhysicalType,
    file::reader::{FileReader, SerializedFileReader},
    record::Field,
    schema::types::Type,
};
use serde_json::{Map, Value};

use super::{Sink, columnar};
use crate::prompts::layout::Layouts;

pub(super) fn read(file: File, layouts: &Layouts, sink: &mut dyn Sink) -> io::Result<()> {
    columnar::catch_damage("Parquet", || read_rows(file, layouts, sink))
}

fn read_rows(file: File, layouts: &Layouts, sink: &mut dyn Sink) -> io::Result<()> {
    let reader = SerializedFileReader::new(file)?;
    let schema = reader.metadata().file_metadata().schema();
    let columns = schema.get_fields();
    let names: Vec<_> = columns.iter().map(|column| column.name()).collect();
    columnar::check_for_prompt(&names, layouts)?;

    let wanted = columns.iter().filter(|column| layouts.reads(column.name(), holds_bytes(column))).cloned();
    let projection = Type::group_type_builder(schema.name()).with_fields(wanted.collect()).build()?;
    // The names of the columns that are not read still say what the others are.
    let blank: Map<_, _> = names.iter().map(|&name| (name.to_owned(), Value::Null)).collect();
    for (number, row) in (1..).zip(reader.get_row_iter(Some(projection))?) {
        let mut record = blank.clone();
        record.extend(row?.into_columns().into_iter().map(|(name, field)| (name, to_json(&field))));
        sink.record(number, Ok(record.into()))?;
    }
    Ok(())
}

fn holds_bytes(column: &Type) -> bool {
    match column {
        Type::PrimitiveType { physical_type, .. } => *physical_type == PhysicalType::BYTE_ARRAY,
        Type::GroupType { fields, .. } => fields.iter().any(|field| holds_bytes(field)),
    }
}

/// The library's own conversion would turn bytes into Base64, which could then pass for a prompt.
fn to_json(field: &Field) -> Value {
    match field {
        Field::Bytes(bytes) => columnar::bytes(bytes.data()),
        Field::Group(row) => {
            columnar::object(row.get_column_iter().map(|(name, field)| (name.clone(), to_json(field))))
        }
        Field::ListInternal(list) => list.elements().iter().map(to_json).collect(),
        Field::MapInternal(map) => columnar::object(
            map.entries().iter().map(|(key, value)| (columnar::key(to_json(key)), to_json(value))),
        ),
        scalar => scalar.to_json_value(),
    }
}
