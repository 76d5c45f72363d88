//! Reads CSV as spreadsheets save it: any of three delimiters, and perhaps a title above the header.

use std::{
    cmp::Reverse,
    io::{self, Read},
};

use csv::{ByteRecord, ReaderBuilder, StringRecord};
use serde_json::{Map, Value};

use super::{
    file_format::{MAX_RECORD_BYTES, NOT_UTF8, Sink, TOO_LARGE},
    layout::Layouts,
};

const DELIMITERS: [u8; 3] = *b",;\t";
/// Splits nothing. In a table of one column, commas are text whether or not they were quoted.
const NO_DELIMITER: u8 = 0x1f;
/// How many rows may stand above the header.
const TITLE_ROWS: usize = 16;
/// A row that is added to the file. It lands inside a cell if a quote was never closed, which `csv` lets pass.
const END_SENTINEL: &str = "\n\u{1e}";

/// The row that names a table's columns.
pub(super) struct Header {
    delimiter: u8,
    /// The number of rows above it.
    row: usize,
    names: Vec<String>,
}

impl Header {
    /// The header of a text that begins with `head`, if it is a table. One that is `named` as a table must be.
    pub(super) fn find(head: &str, named: bool, layouts: &Layouts) -> io::Result<Option<Self>> {
        let candidates =
            DELIMITERS.into_iter().flat_map(|delimiter| Self::candidates(head, delimiter, named));
        let (known, unknown): (Vec<_>, Vec<_>) =
            candidates.partition(|header| header.names.iter().any(|name| layouts.may_hold_prompt(name)));
        if let Some(header) = known.into_iter().min_by_key(Self::rank) {
            return Ok(Some(header));
        }
        match unknown.into_iter().min_by_key(Self::rank) {
            Some(header) if named => Err(io::Error::other(format!(
                "{}; a file without a header is read as one prompt a line if its name ends in .txt",
                layouts.no_prompt_among(header.names.iter())
            ))),
            _ => Ok(None),
        }
    }

    /// Lower is likelier: one that names several columns, then the topmost, then the widest.
    fn rank(&self) -> (bool, usize, Reverse<usize>) {
        let named_columns = self.names.iter().filter(|name| !name.is_empty()).count();
        (named_columns < 2, self.row, Reverse(self.names.len()))
    }

    /// The rows that have a header's place, whatever their words.
    fn candidates(head: &str, delimiter: u8, named: bool) -> Vec<Self> {
        let rows: Vec<_> =
            reader(head.as_bytes(), delimiter).into_records().take(TITLE_ROWS).flatten().collect();
        let mut headers = Vec::new();
        for (row, cells) in rows.iter().enumerate() {
            let may_be_header = if named {
                // A title is narrower than its table. Under a row as wide, a cell that says `text` is only data.
                rows[..row].iter().all(|above| filled_cells(above) < filled_cells(cells).max(2))
            } else {
                // Prose may open with `Question, `, but its lines do not all have as many commas.
                let has_even_rows = rows.iter().take(4).all(|below| below.len() == cells.len());
                row == 0 && (cells.len() == 1 || has_even_rows)
            };
            if may_be_header {
                headers.push(Self {
                    delimiter: if cells.len() > 1 { delimiter } else { NO_DELIMITER },
                    row,
                    names: cells.iter().map(|name| name.trim().into()).collect(),
                });
            }
        }
        headers
    }

    /// A row as a record, or `None` if it is blank or repeats the header.
    fn record(&self, row: &ByteRecord) -> Result<Option<Value>, String> {
        if row.as_slice().len() > MAX_RECORD_BYTES {
            return Err(TOO_LARGE.into());
        }
        let cells: Vec<&str> =
            row.iter().map(str::from_utf8).collect::<Result<_, _>>().map_err(|_| NOT_UTF8)?;
        let repeats_header = cells.iter().map(|cell| cell.trim()).eq(&self.names);
        if repeats_header || cells.iter().all(|cell| is_blank(cell)) {
            return Ok(None);
        }
        if cells.last().is_some_and(|cell| cell.ends_with(END_SENTINEL)) {
            return Err("a quote opens here and never closes, which hides the rest of the file".into());
        }
        if cells.iter().skip(self.names.len()).any(|extra| !is_blank(extra)) {
            return Err(format!(
                "it has {} cells under {} columns; quote the cells that hold {:?}",
                cells.len(),
                self.names.len(),
                char::from(self.delimiter)
            ));
        }
        let fields = self.names.iter().zip(cells).map(|(name, cell)| (name.clone(), cell.into()));
        Ok(Some(fields.collect::<Map<_, _>>().into()))
    }
}

pub(super) fn read(text: impl Read, header: &Header, sink: &mut Sink) -> io::Result<()> {
    let mut rows = reader(text.chain(END_SENTINEL.as_bytes()), header.delimiter);
    let mut row = ByteRecord::new();
    let mut count = 0;
    while rows.read_byte_record(&mut row)? {
        count += 1;
        if count <= header.row + 1 || row.as_slice() == END_SENTINEL.trim_start().as_bytes() {
            continue;
        }
        if let Some(record) = header.record(&row).transpose() {
            // A row's own position is that of any blank lines before it, so count back from its end.
            let inner_lines = row.as_slice().iter().filter(|&&byte| byte == b'\n').count() as u64;
            let is_past_newline = !row.as_slice().ends_with(END_SENTINEL.as_bytes());
            sink(rows.position().line() - inner_lines - u64::from(is_past_newline), record)?;
        }
    }
    Ok(())
}

fn is_blank(cell: &str) -> bool {
    cell.trim().is_empty()
}

fn filled_cells(row: &StringRecord) -> usize {
    row.iter().filter(|cell| !is_blank(cell)).count()
}

fn reader<R: Read>(text: R, delimiter: u8) -> csv::Reader<R> {
    ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(text)
}
