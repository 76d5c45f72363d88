//! Turns the records of one file into conversations.

use std::{fmt, io, mem, path::Path};

use serde_json::Value;

use super::{
    container::{self, Sink},
    dialogue::Recording,
    layout::{Layouts, Record, Unreadable},
    log::{Assembled, ClaudeCodeLog, CodexLog, MessageTree},
    request::{Displaced, Request, Sessions},
};

/// What reading a file comes upon.
pub(super) enum Found<'a> {
    /// A conversation, or the reason why a record gives none.
    Row(Place<'a>, Result<Recording, String>),
    /// A request that a later one repeats and continues.
    Repeated,
    /// Something that the user should know of how the file was read.
    Note(String),
}

/// Where a row begins, shown as `FILE:LINE`.
pub(super) struct Place<'a> {
    file: &'a str,
    line: u64,
}

impl fmt::Display for Place<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.file, self.line)
    }
}

pub(super) type Output<'a> = dyn FnMut(Found) -> io::Result<()> + 'a;

/// An error means that the file is refused, or that the rest of it is out of reach.
pub(super) fn read(path: &Path, layouts: &Layouts, output: &mut Output) -> io::Result<()> {
    let mut reader = FileReader {
        name: path.display().to_string(),
        path,
        layouts,
        output,
        first: None,
        is_first: true,
        claude_code: ClaudeCodeLog::default(),
        codex: CodexLog::default(),
        tree: MessageTree::default(),
        sessions: Sessions::default(),
    };
    container::read(path, layouts, &mut reader)?;
    reader.finish()
}

struct FileReader<'a, 'b> {
    path: &'a Path,
    /// What messages call the file, or the sheet of it that is being read.
    name: String,
    layouts: &'a Layouts,
    output: &'a mut Output<'b>,
    /// The first record and its line, until it is known whether there are more. Alone, it may wrap all the prompts.
    first: Option<(u64, Value)>,
    is_first: bool,
    claude_code: ClaudeCodeLog,
    codex: CodexLog,
    tree: MessageTree,
    sessions: Sessions,
}

impl Sink for FileReader<'_, '_> {
    fn record(&mut self, line: u64, record: Result<Value, String>) -> io::Result<()> {
        if let Some((line, first)) = self.first.take() {
            self.read_record(line, first, false)?;
        }
        let is_first = mem::take(&mut self.is_first);
        match record {
            Ok(record) if is_first => self.first = Some((line, record)),
            Ok(record) => self.read_record(line, record, false)?,
            Err(reason) => self.offer(line, Err(reason))?,
        }
        Ok(())
    }

    fn begin_sheet(&mut self, name: &str) -> io::Result<()> {
        self.finish()?;
        self.name = format!("{}[{name}]", self.path.display());
        Ok(())
    }

    fn note(&mut self, note: String) -> io::Result<()> {
        (self.output)(Found::Note(note))
    }
}

impl FileReader<'_, '_> {
    fn read_record(&mut self, line: u64, record: Value, is_whole_file: bool) -> io::Result<()> {
        if self.codex.takes(&record) {
            let ended = self.codex.add(line, record);
            return self.offer_all(ended);
        }
        if self.claude_code.takes(&record) {
            self.claude_code.add(line, record);
            return Ok(());
        }
        for record in self.layouts.records_in(record, is_whole_file) {
            if MessageTree::takes(record.fields()) {
                self.tree.add(line, record.into_fields());
            } else {
                self.read_prompt(line, record)?;
            }
        }
        Ok(())
    }

    fn read_prompt(&mut self, line: u64, record: Record) -> io::Result<()> {
        match self.layouts.read(record) {
            Ok(recording) if recording.is_request => match self.sessions.add(Request { line, recording }) {
                Displaced::Nothing => Ok(()),
                Displaced::Repeated => (self.output)(Found::Repeated),
                Displaced::Oldest(oldest) => self.offer(oldest.line, Ok(oldest.recording)),
            },
            Ok(recording) => self.offer(line, Ok(recording)),
            Err(Unreadable::Row(reason)) => self.offer(line, Err(reason)),
            Err(Unreadable::File(reason)) => Err(io::Error::other(format!("in line {line}, {reason}"))),
        }
    }

    /// Hands on the conversations that later records could have added to.
    fn finish(&mut self) -> io::Result<()> {
        if let Some((line, only)) = self.first.take() {
            self.read_record(line, only, true)?;
        }
        let codex = mem::take(&mut self.codex).finish();
        let claude_code = mem::take(&mut self.claude_code).finish();
        let trees = mem::take(&mut self.tree).finish();
        self.offer_all(codex.into_iter().chain(claude_code).chain(trees))?;
        for request in mem::take(&mut self.sessions).finish() {
            self.offer(request.line, Ok(request.recording))?;
        }
        Ok(())
    }

    fn offer_all(&mut self, conversations: impl IntoIterator<Item = Assembled>) -> io::Result<()> {
        conversations.into_iter().try_for_each(|Assembled { line, recording }| self.offer(line, recording))
    }

    fn offer(&mut self, line: u64, row: Result<Recording, String>) -> io::Result<()> {
        (self.output)(Found::Row(Place { file: &self.name, line }, row))
    }
}
