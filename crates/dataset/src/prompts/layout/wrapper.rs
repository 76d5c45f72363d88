//! Finds the records inside an object that holds many, as `{"data": […]}` does.

use serde_json::{Map, Value};

use super::{
    Layouts,
    columns::{Column, PROMPT_FIELDS},
    record::{Record, is_filled},
};
use crate::prompts::dialogue;

/// Fields under which an object holds records. The last two are SQuAD's own, inside its `data`.
const WRAPPER_FIELDS: [&str; 9] =
    ["data", "rows", "records", "items", "examples", "prompts", "questions", "paragraphs", "qas"];

/// The records in `record`, each with the passage, system text and tools that they share; or else `record` alone.
pub(super) fn unwrap(layouts: &Layouts, mut record: Record, is_whole_file: bool) -> Vec<Record> {
    if is_whole_file && let Some(rows) = rows_of_columns(record.fields()) {
        return rows.into_iter().map(|row| layouts.record(row)).collect();
    }
    let Some(field) = wrapper_field(layouts, &record, is_whole_file) else { return vec![record] };
    let Some(Value::Array(items)) = record.remove(field) else { return vec![record] };
    let header = record.remove("columns").unwrap_or_default();
    let mut shared = record.into_fields();
    shared.retain(|name, value| is_shared(layouts, name, value));
    let mut records = Vec::new();
    for item in items {
        let mut inner = layouts.record(with_names(item, &header));
        inner.inherit(&shared);
        records.extend(unwrap(layouts, inner, false));
    }
    records
}

/// The rows of `{"prompt": […], "answer": […]}`, which is how `Dataset.to_dict` writes a table.
fn rows_of_columns(fields: &Map<String, Value>) -> Option<Vec<Value>> {
    let prompts =
        PROMPT_FIELDS.iter().chain(&["text", "input"]).find_map(|name| fields.get(*name)?.as_array())?;
    let is_column = |value: &Value| value.as_array().is_some_and(|cells| cells.len() == prompts.len());
    let row =
        |index: usize| fields.iter().map(|(name, cells)| (name.clone(), cells[index].clone())).collect();
    (prompts.first()?.is_string() && fields.values().all(is_column))
        .then(|| (0..prompts.len()).map(row).collect())
}

/// pandas' `orient="split"` writes each row as a list, and the names of its cells once.
fn with_names(item: Value, header: &Value) -> Value {
    match (item, header) {
        (Value::Array(cells), Value::Array(names)) => {
            names.iter().map(|name| name.as_str().unwrap_or_default()).zip(cells).collect()
        }
        (item, _) => item,
    }
}

fn wrapper_field(layouts: &Layouts, record: &Record, is_whole_file: bool) -> Option<&'static str> {
    let fields = record.fields();
    let field = WRAPPER_FIELDS.into_iter().find(|name| fields.get(*name).is_some_and(Value::is_array))?;
    let first = &fields[field][0];
    let is_own_prompt = |name: &String| {
        Column::of(name) == Column::Prompt
            || layouts.chosen.contains(name)
            || (field != "questions" && layouts.may_hold_prompt(name))
    };
    let has_own_prompt =
        fields.keys().any(|name| !WRAPPER_FIELDS.contains(&name.as_str()) && is_own_prompt(name));
    if has_own_prompt || dialogue::is_message(&dialogue::with_message_parsed(first.clone())) {
        return None;
    }
    let is_conversation = match field {
        // UltraChat has a conversation in each record's `data`.
        "data" => !is_whole_file || fields.contains_key("id"),
        // CoQA's questions about one story follow from each other.
        "questions" => fields.iter().any(|(name, value)| is_passage(name) && is_filled(value)),
        // These are the text itself.
        "paragraphs" => true,
        _ => false,
    };
    (!(first.is_string() && is_conversation)).then_some(field)
}

fn is_passage(name: &str) -> bool {
    matches!(Column::of(name), Column::Passage | Column::Text { .. })
}

fn is_shared(layouts: &Layouts, name: &String, value: &Value) -> bool {
    let is_part = matches!(Column::of(name), Column::Setting | Column::Attachment | Column::Choices);
    // pandas' `orient="table"` has a `schema` that only describes the columns.
    is_part || (is_passage(name) && !value.is_object()) || layouts.added.contains(name)
}
