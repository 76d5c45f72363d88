//! Tells from a file's first bytes what kind it is, and reads its records.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Cursor, Read},
    path::Path,
};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
use serde_json::Value;

use super::{json, layout::Layouts, parquet, source, table};

/// The largest record, which is several times the longest context of any model.
pub(super) const MAX_RECORD_BYTES: usize = 64 << 20;
pub(super) const TOO_LARGE: &str = "it is larger than 64 MiB";
pub(super) const NOT_UTF8: &str = "it is not UTF-8; save the file as UTF-8";
/// How much of a text is looked at to tell its kind.
const HEAD_BYTES: u64 = 1 << 18;
/// Fixed-width exports leave a NUL here and there, and binary files have many.
const STRAY_NULS: usize = 2;

/// Files that people mistake for ones that we read, by their first bytes.
const UNREADABLE: [(&[u8], &str); 6] = [
    (b"PK\x03\x04", "it is a workbook or a ZIP archive; save the sheet as CSV, or unpack the archive"),
    (b"\xd0\xcf\x11\xe0", "it is an Excel workbook; save the sheet as CSV"),
    (b"\x28\xb5\x2f\xfd", "it is compressed with Zstandard; unpack it with `zstd -d`"),
    (b"\xff\xff\xff\xff", "it is an Arrow file; write the dataset with `to_parquet`"),
    (b"ARROW1", "it is an Arrow file; write the dataset with `to_parquet`"),
    (b"version https://git-lfs", "it is a Git LFS pointer; run `git lfs pull` in its folder"),
];

/// Takes each record, or the reason why there is none, with its line (in Parquet, its row) from 1.
pub(super) type Sink<'a> = dyn FnMut(u64, Result<Value, String>) -> io::Result<()> + 'a;

/// Feeds `sink` every record of a file. An error means that the rest of the file is out of reach.
pub(super) fn read(path: &Path, layouts: &Layouts, sink: &mut Sink) -> io::Result<()> {
    let (magic, bytes) = peek(File::open(path)?, 32)?;
    if magic.starts_with(b"PAR1") {
        return parquet::read(File::open(path)?, layouts, sink);
    }
    if let Some((_, reason)) = UNREADABLE.iter().find(|(start, _)| magic.starts_with(start)) {
        return Err(io::Error::other(*reason));
    }
    let is_gzip = magic.starts_with(b"\x1f\x8b");
    let bytes: Box<dyn Read> = if is_gzip { Box::new(MultiGzDecoder::new(bytes)) } else { Box::new(bytes) };
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
    let (head, text) = peek(UnixLines { text, after_return: false }, HEAD_BYTES)?;
    let head = String::from_utf8_lossy(&head);
    let text = BufReader::with_capacity(1 << 16, text);
    if head.bytes().take(256).filter(|&byte| byte == 0).count() > STRAY_NULS {
        return Err(io::Error::other("it is neither Parquet nor text; if it is UTF-16, save it as UTF-8"));
    }

    let extension = source::extension(path);
    let is_named_as_json = extension.contains("json");
    let is_named_as_table = extension == "csv" || extension == "tsv";
    if let Some(shape) = json::Shape::of(&head, is_named_as_json) {
        json::read(text, shape, sink)
    } else if let Some(header) = table::Header::find(&head, is_named_as_table, layouts)? {
        table::read(text, &header, sink)
    } else {
        lines(text, &mut |number, line| sink(number, line.map(Value::from)))
    }
}

/// Takes a line's number, and its text or the reason why it has none.
type LineSink<'a> = dyn FnMut(u64, Result<&str, String>) -> io::Result<()> + 'a;

/// Feeds `sink` each line that is not blank, without the whitespace around it.
pub(super) fn lines(mut text: impl BufRead, sink: &mut LineSink) -> io::Result<()> {
    let mut line = Vec::new();
    for number in 1.. {
        line.clear();
        if text.by_ref().take(MAX_RECORD_BYTES as u64 + 1).read_until(b'\n', &mut line)? == 0 {
            break;
        }
        if line.len() > MAX_RECORD_BYTES {
            if line.last() != Some(&b'\n') {
                text.skip_until(b'\n')?;
            }
            sink(number, Err(TOO_LARGE.into()))?;
            continue;
        }
        // Joining files with `cat` leaves their byte order marks at the starts of lines.
        match str::from_utf8(&line).map(|line| line.trim_start_matches('\u{feff}').trim()) {
            Ok("") => {}
            line => sink(number, line.map_err(|_| NOT_UTF8.into()))?,
        }
    }
    Ok(())
}

/// The first `count` bytes, and a reader that still has them. Pipes cannot seek.
fn peek(mut reader: impl Read, count: u64) -> io::Result<(Vec<u8>, impl Read)> {
    let mut head = Vec::new();
    reader.by_ref().take(count).read_to_end(&mut head)?;
    Ok((head.clone(), Cursor::new(head).chain(reader)))
}

/// Turns every kind of line end into `\n`, so that a prompt and its line are the same whoever saved the file.
struct UnixLines<R> {
    text: R,
    after_return: bool,
}

impl<R: Read> Read for UnixLines<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let read = self.text.read(buffer)?;
            let mut kept = 0;
            for at in 0..read {
                let byte = buffer[at];
                if !(self.after_return && byte == b'\n') {
                    buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
                    kept += 1;
                }
                self.after_return = byte == b'\r';
            }
            if kept > 0 || read == 0 {
                return Ok(kept);
            }
        }
    }
}
