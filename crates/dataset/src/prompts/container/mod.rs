//! Tells from a file's first bytes what kind it is, and reads its records.

mod arrow;
mod columnar;
mod header;
mod json;
mod parquet;
mod table;
mod text;
mod workbook;

use std::{
    fs::File,
    io::{self, BufReader, Cursor, Read},
    path::Path,
};

use flate2::read::MultiGzDecoder;
use serde_json::Value;

pub(super) use self::columnar::is_binary;
use super::{folder, layout::Layouts};

/// The largest record, which is several times the longest context of any model.
const MAX_RECORD_BYTES: usize = 64 << 20;
const TOO_LARGE: &str = "it is larger than 64 MiB";
/// How much of a text is looked at to tell its kind.
const HEAD_BYTES: u64 = 1 << 18;
/// The window of `zstd --long=31`, with which large dumps are packed. A decoder's default limit is 27.
const ZSTD_WINDOW_LOG: u32 = 31;

/// Files that people mistake for ones that we read, by their first bytes.
const UNREADABLE: [(&[u8], &str); 5] = [
    (b"\xd0\xcf\x11\xe0", "it is an old or encrypted Excel workbook; save it as .xlsx, without a password"),
    (b"\xfd7zXZ", "it is compressed with xz; unpack it with `xz -d`"),
    (b"BZh91AY", "it is compressed with bzip2; unpack it with `bzip2 -d`"),
    (b"%PDF-", "it is a PDF; save its prompts as text"),
    (b"version https://git-lfs", "it is a Git LFS pointer; run `git lfs pull` in its folder"),
];
/// Texts whose lines are not prompts.
const UNREADABLE_EXTENSIONS: [&str; 7] = ["yaml", "yml", "toml", "xml", "html", "htm", "rtf"];

/// Takes a file's records.
pub(super) trait Sink {
    /// Takes a record, or the reason why there is none, with its line or row from 1.
    fn record(&mut self, line: u64, record: Result<Value, String>) -> io::Result<()>;

    /// Says that the records from here on are those of a workbook's sheet.
    fn begin_sheet(&mut self, name: &str) -> io::Result<()>;

    /// Takes something that the user should know of how the file was read.
    fn note(&mut self, note: String) -> io::Result<()>;
}

/// Feeds `sink` every record of a file. An error means that the rest of the file is out of reach.
pub(super) fn read(path: &Path, layouts: &Layouts, sink: &mut dyn Sink) -> io::Result<()> {
    let (magic, mut bytes) = peek(File::open(path)?, 32)?;
    if let Some((_, reason)) = UNREADABLE.iter().find(|(start, _)| magic.starts_with(start)) {
        return Err(io::Error::other(*reason));
    }
    let extension = folder::extension(path);
    match magic.as_slice() {
        [b'P', b'A', b'R', b'1', ..] => parquet::read(File::open(path)?, layouts, sink),
        [b'P', b'K', 3, 4, ..] => workbook::read(File::open(path)?, layouts, sink),
        [b'A', b'R', b'R', b'O', b'W', b'1', 0, ..] => arrow::read_file(File::open(path)?, layouts, sink),
        [0xff, 0xff, 0xff, 0xff, ..] => arrow::read_stream(&mut bytes, layouts, sink),
        [0x1f, 0x8b, ..] => read_text(&mut MultiGzDecoder::new(bytes), &extension, layouts, sink),
        // A frame, or a skippable one as `pzstd` writes first (RFC 8878, 3.1).
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            let mut decoder = zstd::Decoder::new(bytes)?;
            decoder.window_log_max(ZSTD_WINDOW_LOG)?;
            read_text(&mut decoder, &extension, layouts, sink)
        }
        _ => read_text(&mut bytes, &extension, layouts, sink),
    }
}

fn read_text(
    bytes: &mut dyn Read,
    extension: &str,
    layouts: &Layouts,
    sink: &mut dyn Sink,
) -> io::Result<()> {
    if UNREADABLE_EXTENSIONS.contains(&extension) {
        return Err(io::Error::other(format!(".{extension} files are not read; convert it to JSON or CSV")));
    }
    let (head, text) = peek(text::decode(bytes), HEAD_BYTES)?;
    text::check_is_text(&head)?;
    // Only the kind is told from this copy. Each record is checked as it is read.
    let head = String::from_utf8_lossy(&head);
    let text = BufReader::with_capacity(1 << 16, text);

    let is_named_as_json = extension.contains("json");
    let is_named_as_table = extension == "csv" || extension == "tsv";
    if let Some(shape) = json::Shape::of(&head, is_named_as_json) {
        json::read(text, shape, sink)
    } else if let Some(dialect) = table::Dialect::find(&head, is_named_as_table, layouts)? {
        table::read(text, &dialect, sink)
    } else {
        text::lines(text, &mut |number, line| sink.record(number, line.map(Value::from)))
    }
}

/// The first `count` bytes, and a reader that still has them. Pipes cannot seek.
fn peek(mut reader: impl Read, count: u64) -> io::Result<(Vec<u8>, impl Read)> {
    let mut head = Vec::new();
    reader.by_ref().take(count).read_to_end(&mut head)?;
    Ok((head.clone(), Cursor::new(head).chain(reader)))
}
