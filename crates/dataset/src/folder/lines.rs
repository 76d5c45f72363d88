//! Reads the committed lines of append-only files.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Seek, SeekFrom},
    marker::PhantomData,
    path::{Path, PathBuf},
};

use serde::de::DeserializeOwned;

use crate::Error;

/// Where a line starts, in a list of files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Place {
    pub(super) file: usize,
    offset: u64,
    /// From 1.
    pub(super) line: u64,
}

impl Place {
    pub(super) fn start_of(file: usize) -> Self {
        Self { file, offset: 0, line: 1 }
    }

    pub(super) fn damaged(self, files: &[PathBuf], reason: impl Into<String>) -> Error {
        Error::Damaged { path: files[self.file].clone(), line: self.line, reason: reason.into() }
    }
}

/// Parses each line that ends in a newline as a `T`, which may name only the fields that it needs.
pub(crate) struct Lines<'a, T> {
    files: &'a [PathBuf],
    reader: Option<BufReader<File>>,
    next: Place,
    line: Vec<u8>,
    item: PhantomData<T>,
}

impl<'a, T: DeserializeOwned> Lines<'a, T> {
    pub(crate) fn new(files: &'a [PathBuf]) -> Self {
        Self { files, reader: None, next: Place::start_of(0), line: Vec::new(), item: PhantomData }
    }

    /// The line at `place`, and the rest of its file.
    pub(super) fn in_file_from(files: &'a [PathBuf], place: Place) -> Self {
        Self { next: place, ..Self::new(&files[..=place.file]) }
    }

    /// Whether the current file had another whole line.
    fn read_line(&mut self) -> io::Result<bool> {
        let reader = match &mut self.reader {
            Some(reader) => reader,
            None => {
                let file = open_at(&self.files[self.next.file], self.next.offset)?;
                self.reader.insert(BufReader::with_capacity(1 << 16, file))
            }
        };
        self.line.clear();
        self.next.offset += reader.read_until(b'\n', &mut self.line)? as u64;
        self.next.line += 1;
        Ok(self.line.ends_with(b"\n"))
    }

    fn go_to_next_file(&mut self) {
        self.reader = None;
        self.next = Place::start_of(self.next.file + 1);
    }
}

impl<T: DeserializeOwned> Iterator for Lines<'_, T> {
    type Item = Result<(Place, T), Error>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let place = self.next;
            let path = self.files.get(place.file)?;
            match self.read_line() {
                Ok(true) if self.line.trim_ascii().is_empty() => {}
                Ok(true) => return Some(parse(self.files, place, &self.line).map(|item| (place, item))),
                Ok(false) => self.go_to_next_file(),
                Err(error) => {
                    self.go_to_next_file();
                    return Some(Err(Error::read(path, error)));
                }
            }
        }
    }
}

/// Parses the line at `place`, which [`Lines`] gave for the same files.
pub(super) fn read_at<T: DeserializeOwned>(files: &[PathBuf], place: Place) -> Result<T, Error> {
    let path = &files[place.file];
    let mut line = Vec::new();
    open_at(path, place.offset)
        .and_then(|file| BufReader::new(file).read_until(b'\n', &mut line))
        .map_err(|error| Error::read(path, error))?;
    parse(files, place, &line)
}

fn parse<T: DeserializeOwned>(files: &[PathBuf], place: Place, line: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(line)
        .map_err(|error| place.damaged(files, error.to_string().replace("line 1 ", "")))
}

fn open_at(path: &Path, offset: u64) -> io::Result<File> {
    let mut file = File::open(path)?;
    file.seek(SeekFrom::Start(offset))?;
    Ok(file)
}
