//! Follows the Markdown of streaming prose, as far as is needed to tell where it quotes.
//!
//! Markdown libraries need the whole text. This also departs from CommonMark where models do: they nest fences
//! of one length, open them within a line, and leave stray backticks.

use super::verdict::Quotation;

const SHORTEST_FENCE: usize = 3;
const CODE_INDENT: usize = 4;

/// A run of backticks or tildes.
#[derive(Clone, Copy, Debug)]
struct Run {
    mark: u8,
    length: usize,
    /// The byte before it.
    follows: u8,
    begins_line: bool,
}

impl Run {
    fn can_close(self, fence: Self) -> bool {
        self.mark == fence.mark && self.length >= fence.length
    }
}

#[derive(Clone, Copy, Debug)]
enum Code {
    Span(Run),
    /// A fenced block, and any fence that is open within it.
    Fence {
        opener: Run,
        inner: Option<Run>,
    },
}

/// How the code span or fence that was open has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CodeEnd {
    Closed,
    /// Its backtick was a stray one.
    NeverClosed,
}

/// How far the line has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Column {
    /// Only indentation, `>` and list markers so far.
    #[default]
    Margin,
    /// In what may be the number of a list item.
    Number,
    /// After what is a list marker if a space follows.
    Bullet,
    Text,
}

#[derive(Clone, Copy, Debug, Default)]
struct Line {
    column: Column,
    indent: usize,
    is_block_quote: bool,
    is_list_item: bool,
    opened_fence: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Markdown {
    line: Line,
    /// Whether an indented line here would begin a code block, or go on with one.
    allows_indented_block: bool,
    code: Option<Code>,
    /// The run that the text ends with. What it means depends on the byte after it.
    run: Option<Run>,
    last_byte: u8,
    /// Whether only a backtick or the end of the line can change anything, as is true of nearly every byte.
    is_in_plain_text: bool,
}

impl Markdown {
    #[inline]
    pub(super) fn advance(&mut self, text: &str) {
        let mut rest = text.as_bytes();
        while let Some(&last) = rest.last() {
            if self.is_in_plain_text {
                let Some(at) = rest.iter().position(|&byte| byte == b'\n' || byte == b'`') else {
                    self.last_byte = last;
                    return;
                };
                self.last_byte = rest[..at].last().copied().unwrap_or(self.last_byte);
                rest = &rest[at..];
            }
            self.step(rest[0]);
            rest = &rest[1..];
        }
    }

    /// Reads one byte. Returns how the open code ended just before it, if it did.
    #[inline]
    pub(super) fn step(&mut self, byte: u8) -> Option<CodeEnd> {
        if let Some(run) = self.run.as_mut().filter(|run| run.mark == byte) {
            run.length += 1;
            return None;
        }
        let mut end = self.end_run(byte);
        match (self.line.column, byte) {
            (_, b'\n') => end = end.or(self.end_line()),
            (_, b'`') if self.last_byte != b'\\' || self.code.is_some() => self.begin_run(byte),
            (Column::Text, _) | (_, b'\r') => {}
            (Column::Margin, b'~') => self.begin_run(byte),
            (Column::Margin, b' ') => self.line.indent += 1,
            (Column::Margin, b'\t') => self.line.indent += CODE_INDENT,
            (Column::Margin, b'>') => self.line.is_block_quote = true,
            (Column::Margin | Column::Number, b'0'..=b'9') => self.line.column = Column::Number,
            (Column::Margin, b'-' | b'*' | b'+') | (Column::Number, b'.' | b')') => {
                self.line.column = Column::Bullet;
            }
            (Column::Bullet, b' ') => {
                self.line = Line { column: Column::Margin, indent: 0, is_list_item: true, ..self.line };
            }
            _ => self.line.column = Column::Text,
        }
        self.last_byte = byte;
        self.is_in_plain_text = self.line.column == Column::Text && self.run.is_none();
        end
    }

    /// How a marker that comes next is quoted. [`Quotation::Code`] holds only if that code closes.
    pub(super) fn quotation_of_marker(&mut self) -> Quotation {
        self.end_run(b'<');
        if self.code.is_some() { Quotation::Code } else { self.quotation_of_line() }
    }

    pub(super) fn quotation_of_line(&self) -> Quotation {
        if self.line.is_block_quote {
            Quotation::BlockQuote
        } else if self.line.indent < CODE_INDENT {
            Quotation::None
        } else if self.allows_indented_block {
            Quotation::IndentedBlock
        } else {
            Quotation::Indented
        }
    }

    pub(super) fn is_in_code(&self) -> bool {
        self.code.is_some()
    }

    pub(super) fn is_in_span(&self) -> bool {
        matches!(self.code, Some(Code::Span(_)))
    }

    pub(super) fn is_at_line_start(&self) -> bool {
        self.line.column == Column::Margin && !self.line.is_list_item
    }

    /// Lets a fence close on the line of the marker just read.
    pub(super) fn end_marker(&mut self) {
        if matches!(self.code, Some(Code::Fence { .. })) {
            self.line = Line::default();
            self.is_in_plain_text = false;
        }
    }

    /// The innermost reason to take a marker as quoted has proved false.
    pub(super) fn forget_quotation(&mut self) {
        match self.code.take() {
            Some(Code::Fence { inner: Some(opener), .. }) => {
                self.code = Some(Code::Fence { opener, inner: None })
            }
            Some(_) => {}
            None => self.line = Line { column: self.line.column, ..Line::default() },
        }
    }

    fn begin_run(&mut self, mark: u8) {
        let begins_line = self.line.column == Column::Margin && !self.line.is_block_quote;
        self.run = Some(Run { mark, length: 1, follows: self.last_byte, begins_line });
        self.line.column = Column::Text;
    }

    #[inline]
    fn end_run(&mut self, next: u8) -> Option<CodeEnd> {
        let run = self.run.take()?;
        match self.code {
            None => {
                self.open_code(run);
                None
            }
            Some(Code::Span(opener)) => self.end_run_in_span(run, opener, next),
            Some(Code::Fence { opener, inner }) => self.end_run_in_fence(run, opener, inner, next),
        }
    }

    fn open_code(&mut self, run: Run) {
        if run.begins_line && run.length >= SHORTEST_FENCE {
            self.code = Some(Code::Fence { opener: run, inner: None });
            self.line.opened_fence = true;
        } else if run.mark == b'`' {
            self.code = Some(Code::Span(run));
        }
    }

    fn end_run_in_span(&mut self, run: Run, opener: Run, next: u8) -> Option<CodeEnd> {
        let matches = run.mark == opener.mark && run.length == opener.length;
        let precedes_word = next.is_ascii_alphanumeric() || (next == b'<' && run.length < SHORTEST_FENCE);
        let begins_word = run.follows.is_ascii_whitespace() && precedes_word;
        if matches && !begins_word {
            self.code = None;
            Some(CodeEnd::Closed)
        } else if matches || (run.begins_line && run.length >= SHORTEST_FENCE) {
            self.open_code(run);
            Some(CodeEnd::NeverClosed)
        } else {
            None
        }
    }

    fn end_run_in_fence(&mut self, run: Run, opener: Run, inner: Option<Run>, next: u8) -> Option<CodeEnd> {
        let begins_line = run.begins_line && !self.line.is_list_item;
        if run.length < SHORTEST_FENCE || !(begins_line || self.line.opened_fence) {
            return None;
        }
        let names_language = next.is_ascii_alphanumeric();
        let closes = run.can_close(opener) && !names_language;
        let closes_inner = inner.is_some_and(|inner| run.can_close(inner)) && !names_language;
        self.code = if closes_inner {
            Some(Code::Fence { opener, inner: None })
        } else if closes {
            None
        } else {
            Some(Code::Fence { opener, inner: inner.or(Some(run)) })
        };
        closes.then_some(CodeEnd::Closed)
    }

    fn end_line(&mut self) -> Option<CodeEnd> {
        let line = std::mem::take(&mut self.line);
        let is_blank = line.column == Column::Margin;
        self.allows_indented_block = is_blank || (self.allows_indented_block && line.indent >= CODE_INDENT);
        // A span ends with its paragraph, unless it is really a fence that was opened within a line.
        let is_short_span = matches!(self.code, Some(Code::Span(opener)) if opener.length < SHORTEST_FENCE);
        if is_blank && is_short_span {
            self.code = None;
            return Some(CodeEnd::NeverClosed);
        }
        None
    }
}
