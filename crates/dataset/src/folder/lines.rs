//! Reads the committed lines of append-only files.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Seek, SeekFrom},
    path::{Path, PathBuf},
};

use serde::de::DeserializeOwned;

use crate::Error;

/// Where a line starts, in a list of files.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Place {
    file: usize,
    offset: u64,
}

/// Parses each line that ends in a newline as a `T`, which may name only the fields that it needs.
pub(crate) struct Lines<'a, T> {
    files: &'a [PathBuf],
    /// Says why a value that parsed is damaged all the same.
    check: fn(&T) -> Option<&'static str>,
    reader: Option<BufReader<File>>,
    next: Place,
    number: u64,
    line: Vec<u8>,
}

impl<'a, T: DeserializeOwned> Lines<'a, T> {
    pub(crate) fn new(files: &'a [PathBuf], check: fn(&T) -> Option<&'static str>) -> Self {
        Self { files, check, reader: None, next: Place::default(), number: 0, line: Vec::new() }
    }

    /// Whether the current file had another whole line.
    fn read_line(&mut self) -> io::Result<bool> {
        let reader = match &mut self.reader {
            Some(reader) => reader,
            None => self
                .reader
                .insert(BufReader::with_capacity(1 << 16, File::open(&self.files[self.next.file])?)),
        };
        self.line.clear();
        self.next.offset += reader.read_until(b'\n', &mut self.line)? as u64;
        self.number += 1;
        Ok(self.line.ends_with(b"\n"))
    }

    fn parse(&self) -> Result<T, String> {
        let value =
            serde_json::from_slice(&self.line).map_err(|error| error.to_string().replace("line 1 ", ""))?;
        match (self.check)(&value) {
            Some(reason) => Err(reason.into()),
            None => Ok(value),
        }
    }

    fn go_to_next_file(&mut self) {
        self.reader = None;
        self.number = 0;
        self.next = Place { file: self.next.file + 1, offset: 0 };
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
                Ok(true) => {
                    return Some(match self.parse() {
                        Ok(value) => Ok((place, value)),
                        Err(reason) => Err(Error::Damaged { path: path.clone(), line: self.number, reason }),
                    });
                }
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
    let line = line_at(path, place.offset).map_err(|error| Error::read(path, error))?;
    serde_json::from_slice(&line).map_err(|error| Error::read(path, error))
}

fn line_at(path: &Path, offset: u64) -> io::Result<Vec<u8>> {
    let mut file = File::open(path)?;
    file.seek(SeekFrom::Start(offset))?;
    let mut line = Vec::new();
    BufReader::new(file).read_until(b'\n', &mut line)?;
    Ok(line)
}
