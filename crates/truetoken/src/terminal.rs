//! Figures, tables and other people's text, as a terminal should show them.

use std::{
    env,
    io::{self, IsTerminal, Write},
};

use indicatif::HumanCount;
use serde::Serialize;
use truetoken_dataset::inspect::Providers;

/// `text` with its control characters spelled out, so that a prompt or a server cannot drive the terminal.
pub(crate) fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

pub(crate) fn has_colour() -> bool {
    !is_set("NO_COLOR") && (io::stdout().is_terminal() || is_set("CLICOLOR_FORCE"))
}

fn is_set(variable: &str) -> bool {
    env::var_os(variable).is_some_and(|value| !value.is_empty() && value != "0")
}

pub(crate) fn count(number: usize) -> String {
    HumanCount(number as u64).to_string()
}

/// `1 row`, `2,048 rows`.
pub(crate) fn counted(number: usize, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

pub(crate) fn share(part: usize, whole: usize) -> String {
    format!("{:.1}%", 100.0 * part as f64 / whole.max(1) as f64)
}

pub(crate) fn share_or_dash(part: usize, whole: usize) -> String {
    if whole == 0 { "-".into() } else { share(part, whole) }
}

pub(crate) fn dollars(amount: f64) -> String {
    if amount < 1.0 { format!("${amount:.4}") } else { format!("${amount:.2}") }
}

pub(crate) fn print_json(value: &impl Serialize) -> anyhow::Result<()> {
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string_pretty(value)?)?)
}

/// Writes names in the first column, and figures to the right of each other column.
pub(crate) fn table<const N: usize>(
    out: &mut impl Write,
    head: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    let body = rows.into_iter().map(|row| row.map(|cell| printable(&cell)));
    let rows: Vec<_> = [head.map(String::from)].into_iter().chain(body).collect();
    let mut widths = [0; N];
    for row in &rows {
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = cell.chars().count().max(*width);
        }
    }
    for row in &rows {
        write!(out, "{:<1$}", row[0], widths[0])?;
        for (cell, width) in row.iter().zip(widths).skip(1) {
            write!(out, "  {cell:>width$}")?;
        }
        writeln!(out)?;
    }
    Ok(())
}

/// How each provider's token counts compare with the rebuilt ids. Writes nothing if no row was rebuilt.
pub(crate) fn provider_table(out: &mut impl Write, providers: &Providers) -> io::Result<()> {
    if providers.is_empty() {
        return Ok(());
    }
    let rows = providers.iter().map(|(name, agreement)| {
        let differences = &agreement.completion_differences;
        let counted = agreement.rows - agreement.uncounted;
        let same_prompts = counted - agreement.prompt_differs;
        let same_outputs = differences.get(&0).copied().unwrap_or(0);
        let commonest =
            differences.iter().filter(|(difference, _)| **difference != 0).max_by_key(|(_, rows)| **rows);
        [
            name.clone(),
            count(agreement.rows),
            share_or_dash(same_prompts, counted),
            share_or_dash(same_outputs, counted),
            commonest.map_or("-".into(), |(difference, rows)| format!("{difference:+} in {}", count(*rows))),
        ]
    });
    writeln!(out)?;
    table(
        out,
        ["provider", "rebuilt rows", "same prompt count", "same output count", "commonest difference"],
        rows,
    )
}
