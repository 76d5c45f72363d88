//! Reads the sheets of an Excel workbook as tables.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, BufReader},
    iter,
};

use calamine::{Cell, DataRef, Dimensions, Reader, SheetType, SheetVisible, Xlsx, XlsxError};

use super::{
    Sink,
    header::{Header, TITLE_ROWS, filled_cells},
    text::with_unix_lines,
};
use crate::prompts::layout::Layouts;

/// As many as Excel has.
const MAX_COLUMNS: u32 = 16_384;

type Workbook = Xlsx<BufReader<File>>;

/// Reads each visible sheet that has a column of prompts. One at least must.
pub(super) fn read(file: File, layouts: &Layouts, sink: &mut dyn Sink) -> io::Result<()> {
    let mut workbook = Xlsx::new(BufReader::new(file)).map_err(unreadable)?;
    let mut sheets = workbook.sheets_metadata().to_vec();
    if sheets.is_empty() {
        return Err(unreadable(XlsxError::Unexpected("it has no sheets")));
    }
    sheets.retain(|sheet| sheet.typ == SheetType::WorkSheet);
    let mut has_table = false;
    let mut left_out = Vec::new();
    for sheet in sheets {
        let outcome = match sheet.visible {
            SheetVisible::Visible => read_sheet(&mut workbook, &sheet.name, layouts, sink)?,
            _ => Outcome::LeftOut("it is hidden".into()),
        };
        match outcome {
            Outcome::Read => has_table = true,
            Outcome::Empty => {}
            Outcome::LeftOut(reason) => {
                left_out.push(format!("the sheet `{}` is left out: {reason}", sheet.name))
            }
        }
    }
    if !has_table && !left_out.is_empty() {
        return Err(io::Error::other(left_out.swap_remove(0)));
    }
    left_out.into_iter().try_for_each(|note| sink.note(note))
}

enum Outcome {
    Read,
    Empty,
    LeftOut(String),
}

fn read_sheet(
    workbook: &mut Workbook,
    name: &str,
    layouts: &Layouts,
    sink: &mut dyn Sink,
) -> io::Result<Outcome> {
    let mut merged = MergedCells::new(&workbook.merge_cells_by_sheet_name(name).map_err(unreadable)?);
    // Cell by cell, since a whole range would take memory for every empty cell up to the farthest one.
    let mut cells = workbook.worksheet_cells_reader(name).map_err(unreadable)?;
    let mut rows = rows(iter::from_fn(|| cells.next_cell().map_err(unreadable).transpose()));

    let head: Vec<Row> = rows.by_ref().take(TITLE_ROWS).collect::<Result<_, _>>()?;
    let texts: Vec<_> = head.iter().map(|row| row.cells.clone()).collect();
    let Some(header) = Header::candidates(&texts).into_iter().min_by_key(|header| header.rank(layouts))
    else {
        return Ok(Outcome::Empty);
    };
    match header.check(layouts) {
        Err(reason) if !header.names_prompt(layouts) => return Ok(Outcome::LeftOut(reason.to_string())),
        checked => checked?,
    }
    sink.begin_sheet(name)?;
    for row in head.into_iter().skip(header.row + 1).map(Ok).chain(rows) {
        let mut row = row?;
        merged.fill(&mut row);
        if !header.passes_over(&row.cells) {
            sink.record(u64::from(row.index) + 1, Ok(header.record(&row.cells)))?;
        }
    }
    Ok(Outcome::Read)
}

struct Row {
    /// From 0.
    index: u32,
    cells: Vec<String>,
}

/// The rows that are not blank.
fn rows<'a>(
    cells: impl Iterator<Item = io::Result<Cell<DataRef<'a>>>>,
) -> impl Iterator<Item = io::Result<Row>> {
    let mut cells = cells.peekable();
    let all = iter::from_fn(move || {
        let index = match cells.peek()? {
            Ok(cell) => cell.get_position().0,
            Err(_) => return cells.next()?.err().map(Err),
        };
        let mut row = Row { index, cells: Vec::new() };
        while let Some(Ok(cell)) =
            cells.next_if(|next| next.as_ref().is_ok_and(|cell| cell.get_position().0 == index))
        {
            row.set(cell.get_position().1, text(cell.get_value()));
        }
        Some(Ok(row))
    });
    all.filter(|row| !row.as_ref().is_ok_and(|row| filled_cells(&row.cells) == 0))
}

impl Row {
    fn set(&mut self, column: u32, text: String) {
        if text.is_empty() || column >= MAX_COLUMNS {
            return;
        }
        let column = column as usize;
        if self.cells.len() <= column {
            self.cells.resize(column + 1, String::new());
        }
        self.cells[column] = text;
    }
}

/// A cell that is merged down several rows, such as the passage of several questions, is stored only in the first.
struct MergedCells {
    by_first_row: HashMap<u32, Vec<Dimensions>>,
    /// Those that have begun, with their text.
    open: Vec<(Dimensions, String)>,
}

impl MergedCells {
    fn new(regions: &[Dimensions]) -> Self {
        let mut by_first_row = HashMap::<_, Vec<_>>::new();
        for region in regions {
            by_first_row.entry(region.start.0).or_default().push(*region);
        }
        Self { by_first_row, open: Vec::new() }
    }

    fn fill(&mut self, row: &mut Row) {
        self.open.retain(|(region, _)| region.end.0 >= row.index);
        for (region, text) in &self.open {
            row.set(region.start.1, text.clone());
        }
        for region in self.by_first_row.remove(&row.index).unwrap_or_default() {
            self.open.extend(row.cells.get(region.start.1 as usize).map(|text| (region, text.clone())));
        }
    }
}

fn text(cell: &DataRef) -> String {
    match cell {
        DataRef::String(text) | DataRef::DateTimeIso(text) | DataRef::DurationIso(text) => {
            with_unix_lines(text)
        }
        DataRef::SharedString(text) => with_unix_lines(text),
        DataRef::Int(number) => number.to_string(),
        DataRef::Float(number) => number.to_string(),
        DataRef::Bool(flag) => flag.to_string(),
        DataRef::DateTime(moment) => match moment.to_ymd_hms_milli() {
            (_, _, _, hour, minute, second, _) if moment.as_f64() < 1.0 => {
                format!("{hour:02}:{minute:02}:{second:02}")
            }
            (year, month, day, 0, 0, 0, _) => format!("{year}-{month:02}-{day:02}"),
            (year, month, day, hour, minute, second, _) => {
                format!("{year}-{month:02}-{day:02} {hour:02}:{minute:02}:{second:02}")
            }
        },
        // An error such as `#N/A` must not pass for a prompt.
        DataRef::Error(_) | DataRef::Empty => String::new(),
    }
}

fn unreadable(error: XlsxError) -> io::Error {
    io::Error::other(format!(
        "it is a ZIP archive, but no sound .xlsx workbook ({error}); unpack it, or save the sheet as .xlsx or CSV"
    ))
}
