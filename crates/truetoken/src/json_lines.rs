//! A filter from stdin to stdout that answers each JSON object with one line.

use std::io::{self, BufRead, IsTerminal, Read, Write};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

const MAX_LINE_BYTES: usize = 256 << 20;

/// One line's fields. Those that nobody takes are ignored.
pub(crate) struct Line(Map<String, Value>);

impl Line {
    /// A field that may be absent or null.
    pub(crate) fn optional<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        serde_json::from_value(self.0.remove(name).unwrap_or_default()).with_context(|| format!("`{name}`"))
    }

    pub(crate) fn required<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.optional(name)?.with_context(|| format!("`{name}` is missing"))
    }

    fn parse(bytes: &[u8]) -> Result<Option<Self>> {
        let text = str::from_utf8(bytes).map_err(|_| anyhow!("it is not UTF-8; save the input as UTF-8"))?;
        // Files that were joined with `cat` have byte order marks on later lines too.
        let text = text.trim_start_matches('\u{feff}').trim_end();
        if text.is_empty() {
            return Ok(None);
        }
        match serde_json::from_str(text) {
            Ok(Value::Object(fields)) => Ok(Some(Self(fields))),
            Ok(_) => bail!("it is not a JSON object; write one object on each line"),
            Err(error) => {
                let reason = error.to_string().replace(" at line 1 column ", " at column ");
                bail!("it is not valid JSON ({reason}); write one whole object on each line")
            }
        }
    }
}

/// Writes each answer at once, so that a program can hold a dialogue with us. A line that fails gives
/// `{"error": …}`, which keeps later answers in step, and fails the job at the end. Blank lines give nothing.
pub(crate) fn filter(mut answer: impl FnMut(Line) -> Result<Value>) -> Result<()> {
    let mut input = io::stdin().lock();
    let mut output = io::stdout().lock();
    if input.is_terminal() {
        tracing::info!("reading one JSON object a line from the terminal; end with Ctrl-D");
    }
    let mut bytes = Vec::new();
    let mut failures = 0_u64;
    for number in 1_u64.. {
        bytes.clear();
        let read = input.by_ref().take(MAX_LINE_BYTES as u64).read_until(b'\n', &mut bytes);
        let line = match read.context("cannot read the input")? {
            0 => break,
            MAX_LINE_BYTES if !bytes.ends_with(b"\n") => {
                input.skip_until(b'\n').context("cannot read the input")?;
                Err(anyhow!("it is longer than {} MiB; shorten it", MAX_LINE_BYTES >> 20))
            }
            _ => Line::parse(&bytes),
        };
        let Some(line) = line.transpose() else { continue };
        let reply = match line.and_then(&mut answer) {
            Ok(reply) => reply,
            Err(error) => {
                let message = format!("line {number}: {error:#}");
                tracing::error!("{message}");
                failures += 1;
                json!({"error": message})
            }
        };
        output.write_all(format!("{reply}\n").as_bytes()).context("cannot write the output")?;
        output.flush().context("cannot write the output")?;
    }
    ensure!(failures == 0, "{failures} {} failed", if failures == 1 { "line" } else { "lines" });
    Ok(())
}
