//! One pass over JSON text before it is parsed.

use std::ops::Range;

use memchr::memchr2;

const HIGH_SURROGATES: Range<u16> = 0xD800..0xDC00;
const LOW_SURROGATES: Range<u16> = 0xDC00..0xE000;
/// The length of an escape such as `\u00e9`.
const ESCAPE_BYTES: usize = 6;

/// Windows editors begin a file with a byte order mark, and `curl -d @file` sends it.
pub(crate) fn without_byte_order_mark(json: &[u8]) -> &[u8] {
    json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json)
}

/// Mends the strings in `json`, and counts its values before any is built. Those in a call's `arguments` count
/// too, since most templates get them parsed.
pub(crate) fn mend_and_count_values(json: &mut [u8]) -> usize {
    let mut values = 0;
    let mut at = 0;
    let mut may_be_arguments = false;
    while let Some(&byte) = json.get(at) {
        values += usize::from(opens_value(byte));
        at += 1;
        if byte == b'"' {
            let end = mend_string(json, at);
            let string = &json[at..end];
            let is_key = json.get(end + 1..).is_some_and(|rest| rest.trim_ascii_start().starts_with(b":"));
            if may_be_arguments && !is_key {
                values += string.iter().filter(|&&byte| opens_value(byte)).count();
            }
            // A key can be spelled with escapes.
            may_be_arguments = is_key && (string == b"arguments" || string.contains(&b'\\'));
            at = end + 1;
        }
    }
    values
}

fn opens_value(byte: u8) -> bool {
    matches!(byte, b',' | b'[' | b'{')
}

/// Replaces the lone surrogates in the string whose text begins `at`, and returns where it ends.
///
/// Agents written in JavaScript cut a tool's output in the middle of an emoji, and the half stays in every later
/// request. JSON can spell it and text cannot hold it, so it becomes U+FFFD, as in Kimi's own tokenizer.
fn mend_string(json: &mut [u8], mut at: usize) -> usize {
    while let Some(distance) = json.get(at..).and_then(|rest| memchr2(b'"', b'\\', rest)) {
        at += distance;
        if json[at] == b'"' {
            return at;
        }
        if let Some(unit) = escaped_code_unit(json, at) {
            let is_high = HIGH_SURROGATES.contains(&unit);
            if is_high && is_low_surrogate(json, at + ESCAPE_BYTES) {
                at += ESCAPE_BYTES;
            } else if is_high || LOW_SURROGATES.contains(&unit) {
                json[at..at + ESCAPE_BYTES].copy_from_slice(b"\\ufffd");
            }
        }
        // Past the backslash and the character that it escapes.
        at += 2;
    }
    json.len()
}

fn is_low_surrogate(json: &[u8], at: usize) -> bool {
    escaped_code_unit(json, at).is_some_and(|unit| LOW_SURROGATES.contains(&unit))
}

/// The UTF-16 code unit that a `\u` escape spells, if one begins `at`.
fn escaped_code_unit(json: &[u8], at: usize) -> Option<u16> {
    let digits = json.get(at..at + ESCAPE_BYTES)?.strip_prefix(b"\\u")?;
    u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}
