//! Reads Arrow's streams, which `save_to_disk` writes, and its files (Feather) as JSON records.

use std::io::{self, BufReader, Read, Seek};

use arrow_array::{
    Array, RecordBatchReader,
    cast::AsArray,
    downcast_integer_array,
    types::{Float32Type, Float64Type},
};
use arrow_ipc::reader::{FileReader, StreamReader};
use arrow_schema::{ArrowError, DataType};
use serde_json::{Map, Value};

use super::{Sink, columnar};
use crate::prompts::layout::Layouts;

pub(super) fn read_stream(bytes: &mut dyn Read, layouts: &Layouts, sink: &mut dyn Sink) -> io::Result<()> {
    columnar::catch_damage("Arrow", || {
        read_batches(&mut StreamReader::try_new(BufReader::new(bytes), None).map_err(damaged)?, layouts, sink)
    })
}

pub(super) fn read_file(file: impl Read + Seek, layouts: &Layouts, sink: &mut dyn Sink) -> io::Result<()> {
    columnar::catch_damage("Arrow", || {
        read_batches(&mut FileReader::try_new(BufReader::new(file), None).map_err(damaged)?, layouts, sink)
    })
}

fn read_batches(
    batches: &mut dyn RecordBatchReader,
    layouts: &Layouts,
    sink: &mut dyn Sink,
) -> io::Result<()> {
    let schema = batches.schema();
    let names: Vec<_> = schema.fields().iter().map(|field| field.name().as_str()).collect();
    columnar::check_for_prompt(&names, layouts)?;
    let are_read: Vec<_> = schema
        .fields()
        .iter()
        .map(|field| layouts.reads(field.name(), holds_bytes(field.data_type())))
        .collect();

    let mut number = 0;
    for batch in batches {
        let batch = batch.map_err(damaged)?;
        for row in 0..batch.num_rows() {
            let mut record = Map::new();
            for ((&name, column), &is_read) in names.iter().zip(batch.columns()).zip(&are_read) {
                record.insert(name.into(), if is_read { to_json(column, row) } else { Value::Null });
            }
            number += 1;
            sink.record(number, Ok(record.into()))?;
        }
    }
    Ok(())
}

fn holds_bytes(kind: &DataType) -> bool {
    match kind {
        DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => {
            holds_bytes(item.data_type())
        }
        _ => !kind.is_primitive(),
    }
}

/// Null for the types that no prompt has, such as dates.
fn to_json(column: &dyn Array, row: usize) -> Value {
    if column.is_null(row) {
        return Value::Null;
    }
    downcast_integer_array! {
        column => column.value(row).into(),
        DataType::Float32 => number(column.as_primitive::<Float32Type>().value(row)),
        DataType::Float64 => column.as_primitive::<Float64Type>().value(row).into(),
        DataType::Boolean => column.as_boolean().value(row).into(),
        DataType::Utf8 => column.as_string::<i32>().value(row).into(),
        DataType::LargeUtf8 => column.as_string::<i64>().value(row).into(),
        DataType::Utf8View => column.as_string_view().value(row).into(),
        DataType::Binary => columnar::bytes(column.as_binary::<i32>().value(row)),
        DataType::LargeBinary => columnar::bytes(column.as_binary::<i64>().value(row)),
        DataType::BinaryView => columnar::bytes(column.as_binary_view().value(row)),
        DataType::List(_) => list(&column.as_list::<i32>().value(row)),
        DataType::LargeList(_) => list(&column.as_list::<i64>().value(row)),
        DataType::FixedSizeList(..) => list(&column.as_fixed_size_list().value(row)),
        DataType::Struct(fields) => {
            let columns = fields.iter().zip(column.as_struct().columns());
            columnar::object(columns.map(|(field, inner)| (field.name().clone(), to_json(inner, row))))
        }
        DataType::Map(..) => {
            let entries = column.as_map().value(row);
            let entry = |at| (columnar::key(to_json(entries.column(0), at)), to_json(entries.column(1), at));
            columnar::object((0..entries.len()).map(entry))
        }
        DataType::Dictionary(..) => {
            let dictionary = column.as_any_dictionary();
            let key = to_json(dictionary.keys(), row).as_u64();
            key.map_or(Value::Null, |key| to_json(dictionary.values(), key as usize))
        }
        _ => Value::Null,
    }
}

fn list(items: &dyn Array) -> Value {
    (0..items.len()).map(|index| to_json(items, index)).collect()
}

/// By way of its digits, since widening would make 0.10000000149 of 0.1.
fn number(float: f32) -> Value {
    float.to_string().parse().unwrap_or_default()
}

fn damaged(error: ArrowError) -> io::Error {
    io::Error::other(format!("its Arrow data is damaged ({error}); fetch or write it again"))
}
