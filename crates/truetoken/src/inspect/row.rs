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
    let bytes = row.input_ids.iter().map(|&id| tokenizer.bytes(id).unwrap_or_default());
    WithTokens { row, tokens: bytes.map(|bytes| String::from_utf8_lossy(bytes).into_owned()).collect() }
}

pub(super) fn print(out: &mut impl Write, row: &Row, tokenizer: &Tokenizer) -> io::Result<()> {
    let mut facts = vec![
        format!("turn {} from {}", row.turn, row.source),
        format!("{}, {} generated", counted(row.input_ids.len(), "token"), row.generated_tokens()),
        row.origin.name().into(),
        format!("finish {}", row.finish_reason),
    ];
    facts.extend(row.time.clone());
    facts.extend(row.request_id.as_ref().map(|id| format!("request {id}")));
    facts.extend(row.caller.as_ref().map(|name| format!("caller {name}")));
    facts.extend(row.provider.clone());
    facts.extend(row.cost.map(dollars));
    if let Some(difference) = row.count_difference {
        facts.push(format!("counts off by {:+} and {:+}", difference.prompt, difference.completion));
    }
    writeln!(out, "{}", printable(&format!("{}: {}", row.id, facts.join("; "))))?;
    for defect in &row.defects {
        writeln!(out, "{}", printable(&format!("defect {}: {}", defect.kind, defect.detail)))?;
    }

    writeln!(out, "\n{:>8}  {:>7}  mask  token", "position", "id")?;
    let has_colour = has_colour();
    for (position, (&id, &mask)) in row.input_ids.iter().zip(&row.loss_mask).enumerate() {
        let line = format!("{position:>8}  {id:>7}  {mask:>4}  {}", spelling(id, tokenizer));
        if has_colour {
            let colour = if mask == 1 { GREEN } else { DIM };
            writeln!(out, "{colour}{line}{RESET}")?;
        } else {
            writeln!(out, "{line}")?;
        }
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
