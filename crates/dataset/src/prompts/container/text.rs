//! Turns bytes into lines of text. An encoding is never guessed: text is UTF-8, unless a byte order mark says UTF-16.

use std::io::{self, BufRead, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;

use super::{MAX_RECORD_BYTES, TOO_LARGE};

pub(super) const NOT_UTF8: &str = "it is not UTF-8; save the file as UTF-8 (in Excel, as \"CSV UTF-8\")";
/// UTF-16 without its mark can be valid UTF-8, with a NUL beside each letter.
const HAS_NUL: &str = "it has a NUL byte, so it is binary, or text that is not UTF-8; save the file as UTF-8";
/// A NUL this early refuses the whole file, whose other lines could pass for text by chance.
const OPENING_BYTES: usize = 512;

/// The text as UTF-8 with `\n` for its line ends. Bytes that are not UTF-8 pass through, for [`utf8`] to refuse.
pub(super) fn decode(bytes: impl Read) -> impl Read {
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
    UnixLines { text, after_return: false }
}

/// The same line ends, for a text that is in memory.
pub(super) fn with_unix_lines(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\r', "\n")
}

pub(super) fn check_is_text(head: &[u8]) -> io::Result<()> {
    if head.iter().take(OPENING_BYTES).any(|&byte| byte == 0) {
        Err(io::Error::other(HAS_NUL))
    } else {
        Ok(())
    }
}

pub(super) fn utf8(bytes: &[u8]) -> Result<&str, String> {
    if bytes.contains(&0) {
        return Err(HAS_NUL.into());
    }
    str::from_utf8(bytes).map_err(|_| NOT_UTF8.into())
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
        match utf8(&line).map(|line| line.trim_start_matches('\u{feff}').trim()) {
            Ok("") => {}
            line => sink(number, line)?,
        }
    }
    Ok(())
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
