//! Reads CSV as spreadsheets save it: any of three delimiters, and perhaps a title above the header.

use std::io::{self, Read};

use csv::{ByteRecord, ReaderBuilder};
use serde_json::Value;

use super::{
    MAX_RECORD_BYTES, Sink, TOO_LARGE,
    header::{Header, TITLE_ROWS, filled_cells},
    text,
};
use crate::prompts::layout::Layouts;

const DELIMITERS: [u8; 3] = *b",;\t";
/// Splits nothing. In a table of one column, commas are text whether or not they were quoted.
const NO_DELIMITER: u8 = 0x1f;
/// A row that is added to the file. It lands inside a cell if a quote was never closed, which `csv` lets pass.
const END_SENTINEL: &str = "\n\u{1e}";

/// How one table is written.
pub(super) struct Dialect {
    delimiter: u8,
    /// Whether a space follows each delimiter, as in a file that was typed.
    is_spaced: bool,
    header: Header,
}

impl Dialect {
    /// That of a text that begins with `head`, if it is a table. One that is `named` as a table must be.
    pub(super) fn find(head: &str, named: bool, layouts: &Layouts) -> io::Result<Option<Self>> {
        let candidates =
            DELIMITERS.into_iter().flat_map(|delimiter| Self::candidates(head, delimiter, named));
        let likeliest = candidates.min_by_key(|dialect| dialect.header.rank(layouts));
        let Some(dialect) = likeliest.filter(|dialect| named || dialect.header.names_prompt(layouts)) else {
            return Ok(None);
        };
        dialect.header.check(layouts)?;
        Ok(Some(dialect))
    }

    fn candidates(head: &str, delimiter: u8, named: bool) -> Vec<Self> {
        let records = reader(head.as_bytes(), delimiter).into_records().take(TITLE_ROWS).flatten();
        let rows: Vec<Vec<String>> = records.map(|row| row.iter().map(str::to_owned).collect()).collect();
        let mut headers = Header::candidates(&rows);
        if !named {
            // Prose may open with `Question, `, but its lines do not all have as many commas.
            let has_even_rows = rows.iter().take(4).all(|row| row.len() == rows[0].len());
            headers.retain(|header| header.row == 0 && (header.names.len() == 1 || has_even_rows));
        }
        headers.into_iter().map(|header| Self::new(delimiter, &rows[header.row], header)).collect()
    }

    fn new(delimiter: u8, header_cells: &[String], header: Header) -> Self {
        Self {
            delimiter: if header_cells.len() > 1 { delimiter } else { NO_DELIMITER },
            is_spaced: header_cells.iter().skip(1).all(|cell| cell.starts_with(' ')),
            header,
        }
    }

    /// A row as a record, or `None` if it is blank or repeats the header.
    fn record(&self, row: &ByteRecord) -> Result<Option<Value>, String> {
        if row.as_slice().len() > MAX_RECORD_BYTES {
            return Err(TOO_LARGE.into());
        }
        let cells: Vec<&str> = row.iter().map(text::utf8).collect::<Result<_, _>>()?;
        if self.header.passes_over(&cells) {
            return Ok(None);
        }
        if cells.last().is_some_and(|cell| cell.ends_with(END_SENTINEL)) {
            return Err("a quote opens here and never closes, which hides the rest of the file".into());
        }
        let columns = self.header.names.len();
        if filled_cells(cells.get(columns..).unwrap_or_default()) > 0 {
            return Err(format!(
                "it has {} cells under {columns} columns; quote the cells that hold {:?}",
                cells.len(),
                char::from(self.delimiter)
            ));
        }
        if !self.is_spaced {
            return Ok(Some(self.header.record(&cells)));
        }
        let unspaced = cells.iter().skip(1).map(|cell| without_space(cell));
        let cells: Vec<_> = [cells[0].to_owned()].into_iter().chain(unspaced).collect();
        Ok(Some(self.header.record(&cells)))
    }
}

/// A cell without the space before it, behind which `csv` takes quotes for text.
fn without_space(cell: &str) -> String {
    let Some(cell) = cell.strip_prefix(' ') else { return cell.into() };
    match cell.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(quoted) if !quoted.replace("\"\"", "").contains('"') => quoted.replace("\"\"", "\""),
        _ => cell.into(),
    }
}

pub(super) fn read(text: impl Read, dialect: &Dialect, sink: &mut dyn Sink) -> io::Result<()> {
    let mut rows = reader(text.chain(END_SENTINEL.as_bytes()), dialect.delimiter);
    let mut row = ByteRecord::new();
    let mut count = 0;
    while rows.read_byte_record(&mut row)? {
        count += 1;
        if count <= dialect.header.row + 1 || row.as_slice() == END_SENTINEL.trim_start().as_bytes() {
            continue;
        }
        if let Some(record) = dialect.record(&row).transpose() {
            // A row's own position is that of any blank lines before it, so count back from its end.
            let inner_lines = row.as_slice().iter().filter(|&&byte| byte == b'\n').count() as u64;
            let is_past_newline = !row.as_slice().ends_with(END_SENTINEL.as_bytes());
            sink.record(rows.position().line() - inner_lines - u64::from(is_past_newline), record)?;
        }
    }
    Ok(())
}

fn reader<R: Read>(text: R, delimiter: u8) -> csv::Reader<R> {
    ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(text)
}
