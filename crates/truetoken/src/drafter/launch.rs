//! The lines that serve a model with its drafter.

use std::io::{self, Write};

use truetoken_drafter::Launch;

use crate::terminal::printable;

pub(super) fn print(out: &mut impl Write, launch: &Launch) -> io::Result<()> {
    writeln!(out, "\nServe it with vLLM:\n  {}", command(&launch.vllm))?;
    match &launch.sglang {
        Some(words) => writeln!(out, "or with SGLang:\n  {}", command(words)),
        None => writeln!(out, "SGLang cannot serve it, as it lacks norm_before_residual."),
    }
}

/// A line for a POSIX shell.
fn command(words: &[String]) -> String {
    let is_plain =
        |word: &str| word.chars().all(|letter| letter.is_alphanumeric() || "-_./".contains(letter));
    let quote = |word: &String| {
        if is_plain(word) { word.clone() } else { format!("'{}'", word.replace('\'', r"'\''")) }
    };
    printable(&words.iter().map(quote).collect::<Vec<_>>().join(" "))
}
