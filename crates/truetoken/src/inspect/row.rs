//! One row, token by token.

use std::io::{self, Write};

use serde::Serialize;
use truetoken_codec::Tokenizer;
use truetoken_dataset::Row;

use crate::terminal::{counted, dollars, has_colour, printable};

const GREEN: &str = "\x1b[32m";
const DIM: &str = "\x1b[2m";
const RESET: &str = "\x1b[0m";

/// The row, with each token's text beside its other fields.
pub(super) fn with_tokens(row: &Row, tokenizer: &Tokenizer) -> impl Serialize {
    #[derive(Serialize)]
    struct WithTokens<'a> {
        #[serde(flatten)]
        row: &'a Row,
        tokens: Vec<String>,
    }
    let text = |&id: &u32| String::from_utf8_lossy(tokenizer.bytes(id).unwrap_or_default()).into_owned();
    WithTokens { row, tokens: row.input_ids.iter().map(text).collect() }
}

pub(super) fn print(out: &mut impl Write, row: &Row, tokenizer: &Tokenizer) -> io::Result<()> {
    let mut facts = vec![
        format!("turn {} from {}", row.turn, row.source),
        format!("{}, {} generated", counted(row.input_ids.len(), "token"), row.generated_tokens()),
        row.origin.name().into(),
        format!("finish {}", row.finish_reason),
    ];
    facts.extend(row.provider.iter().cloned().chain(row.cost.map(dollars)));
    facts.extend(
        row.count_difference.map(|by| format!("counts off by {:+} and {:+}", by.prompt, by.completion)),
    );
    writeln!(out, "{}", printable(&format!("{}: {}", row.id, facts.join("; "))))?;
    for defect in &row.defects {
        writeln!(out, "{}", printable(&format!("defect {}: {}", defect.kind, defect.detail)))?;
    }

    writeln!(out, "\n{:>8}  {:>7}  mask  token", "position", "id")?;
    let (chosen, given, reset) = if has_colour() { (GREEN, DIM, RESET) } else { ("", "", "") };
    for (position, (&id, &mask)) in row.input_ids.iter().zip(&row.loss_mask).enumerate() {
        let colour = if mask == 1 { chosen } else { given };
        writeln!(out, "{colour}{position:>8}  {id:>7}  {mask:>4}  {}{reset}", spelling(id, tokenizer))?;
    }
    Ok(())
}

/// A marker stands bare, and text in quotes, so that a marker's spelling in text cannot pass for the marker.
fn spelling(id: u32, tokenizer: &Tokenizer) -> String {
    let Some(bytes) = tokenizer.bytes(id) else { return "(not in the vocabulary)".into() };
    match str::from_utf8(bytes) {
        Ok(marker) if tokenizer.is_marker(id) => printable(marker),
        Ok(text) => format!("{text:?}"),
        Err(_) => format!("\"{}\"", bytes.escape_ascii()),
    }
}
