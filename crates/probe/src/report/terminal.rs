//! The report as text. Whatever a server or a model wrote passes through [`inert`] on its way here.

use anstyle::{AnsiColor, Style};

use super::{CheckReport, CheckResult, Finding, Report};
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
const LONGEST_COMMAND: usize = 2000;

const BOLD: Style = Style::new().bold();
const DIM: Style = Style::new().dimmed();
const RED: Style = AnsiColor::Red.on_default().bold();
const GREEN: Style = AnsiColor::Green.on_default();
const YELLOW: Style = AnsiColor::Yellow.on_default();

impl Report {
    /// The report for a terminal, verdict first. Its only escape sequences are its own colours, if asked for.
    pub fn to_terminal(&self, colour: bool) -> String {
        let mut page = Page { text: String::new(), colour };
        let (word, why) = self.verdict();
        page.line([(if self.passed { GREEN.bold() } else { RED }, word), (BOLD, &format!("  {why}"))]);
        let columns = self.columns();
        for (letter, target) in &columns {
            let letter = if columns.len() > 1 { format!("{letter}: ") } else { String::new() };
            page.heading(BOLD, &format!("{letter}{}", target.title()));
            target.facts().iter().for_each(|(label, fact)| page.labelled(label, fact));
        }
        if let Some(changes) = self.changes() {
            page.heading(
                BOLD,
                if changes.is_empty() { "No change since the baseline" } else { "Since the baseline" },
            );
            changes.iter().for_each(|(word, change)| page.labelled(word, change));
        }
        for (finding, number) in self.findings.iter().zip(1..) {
            page.heading(RED, &format!("{number}. {}", self.title_of(finding)));
            page.finding(finding);
        }
        self.write_table(&mut page);
        page.text
    }

    fn write_table(&self, page: &mut Page) {
        let letters: Vec<_> = self.columns().into_iter().map(|(letter, _)| letter).collect();
        let mut rows = self.rows();
        let all = rows.len();
        if all > MAX_ROWS {
            rows.retain(|(_, checks)| {
                checks.iter().flatten().any(|check| check.result == CheckResult::Fault)
            });
            rows.truncate(MAX_ROWS);
        }
        let row_of = |name: &str, cells: Vec<String>| {
            cells.iter().fold(format!("{name:NAME_WIDTH$}"), |row, cell| format!("{row}{cell:CELL_WIDTH$}"))
        };
        page.text.push('\n');
        if letters.len() > 1 {
            let cells = letters.iter().flat_map(|letter| [letter.clone(), String::new()]);
            page.line([(BOLD, row_of("", cells.collect()).trim_end())]);
        }
        let cells = letters.iter().flat_map(|_| ["not streamed".into(), "streamed".into()]);
        page.line([(BOLD, row_of("Check", cells.collect()).trim_end())]);
        for (first, checks) in &rows {
            let mut spans = vec![(Style::new(), format!("{:NAME_WIDTH$}", first.name))];
            spans.extend(checks.iter().flat_map(|check| Mode::BOTH.map(|mode| cell(*check, mode))));
            spans.push((DIM, remarks(&letters, checks)));
            page.line(spans.iter().map(|(style, text)| (*style, text.as_str())));
        }
        if rows.len() < all {
            page.line([(
                DIM,
                format!("and {} more; see --json or --html", counted(all - rows.len(), "row")).as_str(),
            )]);
        }
        let key = "Passes out of trials, with the 95% interval. ✗ a fault, ~ the model chose otherwise, - does not apply.";
        page.heading(DIM, key);
    }
}

fn cell(check: Option<&CheckReport>, mode: Mode) -> (Style, String) {
    let tally = check.map(|check| check.tallies[mode]).unwrap_or_default();
    let (style, mark) = match tally.result() {
        CheckResult::Pass => (GREEN, '✓'),
        CheckResult::Otherwise => (YELLOW, '~'),
        CheckResult::Fault => (RED, '✗'),
        CheckResult::NotApplicable => return (DIM, format!("{:CELL_WIDTH$}", "-")),
    };
    let text = format!("{mark} {} {} ", tally.passed, tally.passed.range());
    (style, format!("{text:CELL_WIDTH$}"))
}

/// Side by side there is room for the faults alone.
fn remarks(letters: &[String], checks: &[Option<&CheckReport>]) -> String {
    if let [Some(only)] = checks {
        return excerpt(&only.remark(), 120);
    }
    let faulty = letters.iter().zip(checks).filter_map(|(letter, check)| {
        check
            .filter(|check| check.result == CheckResult::Fault)
            .map(|check| format!("{letter}: {}", check.note))
    });
    faulty.collect::<Vec<_>>().join("; ")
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

    fn unbroken(&mut self, label: &str, text: &str) {
        self.line([(DIM, format!("  {label:LABEL_WIDTH$}").as_str()), (Style::new(), text)]);
    }

    fn finding(&mut self, finding: &Finding) {
        finding.parts().iter().for_each(|(label, text)| self.labelled(label, text));
        if let Some(command) = &finding.serve.command {
            self.unbroken("", command);
        }
        let is_short = finding.curl.len() <= LONGEST_COMMAND;
        self.unbroken(
            "Reproduce",
            if is_short { &finding.curl } else { "The curl line is long; see --json or --html." },
        );
    }
}

fn words_outside_quotes(line: &str) -> Box<dyn Iterator<Item = textwrap::core::Word<'_>> + '_> {
    let mut is_quoted = false;
    let ends_word = move |character| {
        is_quoted ^= character == '`';
        character == ' ' && !is_quoted
    };
    Box::new(line.split_inclusive(ends_word).map(textwrap::core::Word::from))
}
