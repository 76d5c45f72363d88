//! The row that names a table's columns, which may have a title above it.

use std::{cmp::Reverse, collections::HashSet, io};

use serde_json::{Map, Value};

use super::text::NOT_UTF8;
use crate::prompts::layout::Layouts;

/// How many rows are searched for the header.
pub(super) const TITLE_ROWS: usize = 16;

pub(super) struct Header {
    /// The number of rows above it.
    pub(super) row: usize,
    pub(super) names: Vec<String>,
}

impl Header {
    pub(super) fn new(row: usize, cells: &[String]) -> Self {
        Self { row, names: cells.iter().map(|name| name.trim().into()).collect() }
    }

    /// Those of a table's first rows that have a header's place, whatever their words.
    pub(super) fn candidates(rows: &[Vec<String>]) -> Vec<Self> {
        let mut headers = Vec::new();
        for (row, cells) in rows.iter().enumerate() {
            // A title is narrower than its table. Under a row as wide, a cell that says `text` is only data.
            if rows[..row].iter().all(|above| filled_cells(above) < filled_cells(cells).max(2)) {
                headers.push(Self::new(row, cells));
            }
        }
        headers
    }

    pub(super) fn names_prompt(&self, layouts: &Layouts) -> bool {
        self.names.iter().any(|name| layouts.may_hold_prompt(name))
    }

    /// Lower is likelier: one that names a prompt, then several columns, then the topmost, then the widest.
    pub(super) fn rank(&self, layouts: &Layouts) -> impl Ord + use<> {
        (!self.names_prompt(layouts), filled_cells(&self.names) < 2, self.row, Reverse(self.names.len()))
    }

    /// Fails unless the rows under it can be read in one way.
    pub(super) fn check(&self, layouts: &Layouts) -> io::Result<()> {
        if !self.names_prompt(layouts) {
            return Err(io::Error::other(self.why_no_prompt(layouts)));
        }
        let mut seen = HashSet::new();
        match self.names.iter().find(|name| !seen.insert(name.to_lowercase()) && layouts.is_known(name)) {
            Some(name) => {
                Err(io::Error::other(format!("two of its columns are named `{name:.40}`; rename one")))
            }
            None => Ok(()),
        }
    }

    fn why_no_prompt(&self, layouts: &Layouts) -> String {
        if self.names.iter().any(|name| name.contains(char::REPLACEMENT_CHARACTER)) {
            return NOT_UTF8.into();
        }
        format!(
            "{}. If that row is data and there is no header, add one that names the columns, such as `prompt` or \
             `question,A,B,C,D,answer`",
            layouts.no_prompt_among(self.names.iter())
        )
    }

    /// Whether a row holds nothing, or only repeats the header.
    pub(super) fn passes_over(&self, cells: &[impl AsRef<str>]) -> bool {
        filled_cells(cells) == 0 || cells.iter().map(|cell| cell.as_ref().trim()).eq(&self.names)
    }

    /// A row that ends early has empty cells for the rest.
    pub(super) fn record(&self, cells: &[impl AsRef<str>]) -> Value {
        let cells = cells.iter().map(AsRef::as_ref).chain(std::iter::repeat(""));
        let fields = self.names.iter().zip(cells).map(|(name, cell)| (name.clone(), cell.into()));
        fields.collect::<Map<_, _>>().into()
    }
}

pub(super) fn filled_cells(cells: &[impl AsRef<str>]) -> usize {
    cells.iter().filter(|cell| !cell.as_ref().trim().is_empty()).count()
}
