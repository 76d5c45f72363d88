//! The report as text. Whatever a server or a model wrote passes through [`inert`] on its way here.

use anstyle::{AnsiColor, Style};

use super::{CheckReport, CheckResult, Column, Finding, Report, Row};
use crate::{
    stats::Mode,
    text::{counted, excerpt, inert},
};

const WIDTH: usize = 100;
const LABEL_WIDTH: usize = 12;
const NAME_WIDTH: usize = 17;
const CELL_WIDTH: usize = 17;
/// The user's own requests may be thousands, and then only the first faulty ones get a row.
const MAX_ROWS: usize = 40;
const MAX_COMMAND_BYTES: usize = 2000;

const TABLE_KEY: &str =
    "Passes out of trials, with the 95% interval. ✗ a fault, ~ the model chose otherwise, - does not apply.";

const BOLD: Style = Style::new().bold();
const DIM: Style = Style::new().dimmed();
const RED: Style = AnsiColor::Red.on_default().bold();
const GREEN: Style = AnsiColor::Green.on_default();
const YELLOW: Style = AnsiColor::Yellow.on_default();

impl Report {
    /// The report for a terminal, verdict first. Its only escape sequences are its own colours, if asked for.
    pub fn to_terminal(&self, colour: bool) -> String {
        let mut page = Page { text: String::new(), colour };
        let verdict = self.verdict();
        let verdict_style = if self.passed { GREEN.bold() } else { RED };
        page.line([(verdict_style, verdict.word), (BOLD, &format!("  {}", verdict.why))]);
        if let Some(origin) = self.origin.describe() {
            page.line([(DIM, origin.as_str())]);
        }
        let columns = self.columns();
        for Column { label, target } in &columns {
            let label = if columns.len() > 1 { format!("{label}: ") } else { String::new() };
            page.heading(BOLD, &format!("{label}{}", target.title()));
            page.labelled_all(&target.facts());
        }
        if let Some((heading, changes)) = self.changes_heading().zip(self.changes()) {
            page.heading(BOLD, &heading);
            page.labelled_all(&changes);
        }
        for (finding, number) in self.findings.iter().zip(1..) {
            page.heading(RED, &format!("{number}. {}", self.title_of(finding)));
            page.finding(finding);
        }
        page.table(&columns, self.rows());
        page.text
    }
}

fn is_fault(cell: &Option<&CheckReport>) -> bool {
    cell.is_some_and(|check| check.result == CheckResult::Fault)
}

fn cell(check: Option<&CheckReport>, mode: Mode) -> (Style, String) {
    let counts = check.map(|check| check.counts[mode]).unwrap_or_default();
    let (style, mark) = match counts.result() {
        CheckResult::Pass => (GREEN, '✓'),
        CheckResult::Otherwise => (YELLOW, '~'),
        CheckResult::Fault => (RED, '✗'),
        CheckResult::NotApplicable => return (DIM, format!("{:CELL_WIDTH$}", "-")),
    };
    let text = format!("{mark} {} {} ", counts.passed, counts.passed.range());
    (style, format!("{text:CELL_WIDTH$}"))
}

/// Side by side there is room for the faults alone.
fn remarks(columns: &[Column<'_>], row: &Row<'_>) -> String {
    if let [Some(only)] = row.cells[..] {
        return excerpt(&only.remark(), 120);
    }
    let mut faults = Vec::new();
    for (column, cell) in columns.iter().zip(&row.cells) {
        if let Some(check) = cell
            && is_fault(cell)
        {
            faults.push(format!("{}: {}", column.label, check.note));
        }
    }
    faults.join("; ")
}

struct Page {
    text: String,
    colour: bool,
}

impl Page {
    fn line<'a>(&mut self, spans: impl IntoIterator<Item = (Style, &'a str)>) {
        for (style, text) in spans.into_iter().filter(|(_, text)| !text.is_empty()) {
            let style = if self.colour { style } else { Style::new() };
            self.text += &format!("{style}{}{style:#}", inert(text));
        }
        self.text.truncate(self.text.trim_end_matches(' ').len());
        self.text.push('\n');
    }

    fn heading(&mut self, style: Style, text: &str) {
        self.text.push('\n');
        self.line([(style, text)]);
    }

    fn labelled(&mut self, label: &str, text: &str) {
        let text = inert(text);
        // A fix's flags are never broken, so that they can be copied.
        let words = match label {
            "Fix" => textwrap::WordSeparator::Custom(words_outside_quotes),
            _ => textwrap::WordSeparator::AsciiSpace,
        };
        let options =
            textwrap::Options::new(WIDTH - LABEL_WIDTH - 2).word_separator(words).break_words(false);
        let lines = textwrap::wrap(&text, options.word_splitter(textwrap::WordSplitter::NoHyphenation));
        for (place, line) in lines.iter().enumerate() {
            self.unbroken(if place == 0 { label } else { "" }, line);
        }
    }

    fn labelled_all(&mut self, parts: &[(&str, String)]) {
        for (label, text) in parts {
            self.labelled(label, text);
        }
    }

    fn unbroken(&mut self, label: &str, text: &str) {
        self.line([(DIM, format!("  {label:LABEL_WIDTH$}").as_str()), (Style::new(), text)]);
    }

    fn finding(&mut self, finding: &Finding) {
        self.labelled_all(&finding.parts());
        if let Some(command) = &finding.serve.command {
            self.unbroken("", command);
        }
        let is_short = finding.curl.len() <= MAX_COMMAND_BYTES;
        let curl = if is_short { &finding.curl } else { "The curl line is long; see --json or --html." };
        self.unbroken("Reproduce", curl);
    }

    fn table(&mut self, columns: &[Column<'_>], mut rows: Vec<Row<'_>>) {
        let row_count = rows.len();
        if row_count > MAX_ROWS {
            rows.retain(|row| row.cells.iter().any(is_fault));
            rows.truncate(MAX_ROWS);
        }
        self.text.push('\n');
        if columns.len() > 1 {
            self.table_head("", columns.iter().flat_map(|column| [column.label.as_str(), ""]));
        }
        self.table_head("Check", columns.iter().flat_map(|_| ["not streamed", "streamed"]));
        for row in &rows {
            let mut spans = vec![(Style::new(), format!("{:NAME_WIDTH$}", row.name))];
            for &check in &row.cells {
                spans.extend(Mode::BOTH.map(|mode| cell(check, mode)));
            }
            spans.push((DIM, remarks(columns, row)));
            self.line(spans.iter().map(|(style, text)| (*style, text.as_str())));
        }
        if rows.len() < row_count {
            let more = format!("and {} more; see --json or --html", counted(row_count - rows.len(), "row"));
            self.line([(DIM, more.as_str())]);
        }
        self.heading(DIM, TABLE_KEY);
    }

    fn table_head<'a>(&mut self, name: &str, cells: impl Iterator<Item = &'a str>) {
        let mut line = format!("{name:NAME_WIDTH$}");
        for cell in cells {
            line += &format!("{cell:CELL_WIDTH$}");
        }
        self.line([(BOLD, line.trim_end())]);
    }
}

fn words_outside_quotes(line: &str) -> Box<dyn Iterator<Item = textwrap::core::Word<'_>> + '_> {
    let mut is_quoted = false;
    let words = line.split_inclusive(move |character| {
        is_quoted ^= character == '`';
        character == ' ' && !is_quoted
    });
    Box::new(words.map(textwrap::core::Word::from))
}
