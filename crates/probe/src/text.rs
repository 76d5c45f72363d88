//! Makes other people's text short, and safe to put in a terminal or a command.

use std::fmt::Write;

/// `text` with JSON's escapes in place of whatever could drive a terminal or reorder a line. Inside a JSON
/// string, the result means the same.
pub(crate) fn inert(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        let reorders = matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        match character {
            '\n' => safe.push_str("\\n"),
            _ if character.is_control() || reorders => _ = write!(safe, "\\u{:04x}", u32::from(character)),
            _ => safe.push(character),
        }
    }
    safe
}

/// About `longest` bytes of `text`, from both its ends.
pub(crate) fn excerpt(text: &str, longest: usize) -> String {
    if text.len() <= longest {
        return text.into();
    }
    let head = &text[..text.floor_char_boundary(longest / 2)];
    let tail = &text[text.ceil_char_boundary(text.len() - longest / 2)..];
    format!("{head} … {tail}")
}

/// A piece of a reply, as evidence.
pub(crate) fn quoted(text: &str) -> String {
    format!("`{}`", excerpt(text, 240))
}

/// `text` as one word of a POSIX shell's command.
pub(crate) fn shell_word(text: &str) -> String {
    let is_plain =
        text.chars().all(|character| character.is_ascii_alphanumeric() || "-_./:@".contains(character));
    if is_plain && !text.is_empty() {
        return text.into();
    }
    format!("'{}'", inert(text).replace('\'', r"'\''"))
}

/// `count` and its noun.
pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A number with commas between its thousands.
pub(crate) fn grouped(number: usize) -> String {
    if number < 1000 {
        return number.to_string();
    }
    format!("{},{:03}", grouped(number / 1000), number % 1000)
}

/// `a`, `a and b`, or `a, b and c`.
pub(crate) fn listed(items: &[String]) -> String {
    match items {
        [rest @ .., last] if !rest.is_empty() => format!("{} and {last}", rest.join(", ")),
        _ => items.concat(),
    }
}
