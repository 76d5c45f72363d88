//! Finds the caller's stop strings. Servers would apply them to reasoning and arguments too, so we do it.

/// Follows a growing text, with the same result however it grows.
pub(super) struct StopStringMatcher<'a> {
    strings: &'a [String],
    /// No stop string begins before this.
    clear: usize,
    found: Option<&'a str>,
}

impl<'a> StopStringMatcher<'a> {
    pub(super) fn new(strings: &'a [String]) -> Self {
        Self { strings, clear: 0, found: None }
    }

    /// The part of `text` before anything that is, or may yet become, a stop string.
    pub(super) fn text_before_stop<'t>(&mut self, text: &'t str, is_final: bool) -> &'t str {
        if self.strings.is_empty() {
            return text;
        }
        // An attempt whose request was sent again begins anew.
        if !text.is_char_boundary(self.clear) {
            self.clear = 0;
        }
        while let Some(next) = text[self.clear..].chars().next() {
            let rest = &text[self.clear..];
            let mut strings = self.strings.iter().map(String::as_str);
            self.found = strings.find(|string| !string.is_empty() && rest.starts_with(string));
            let may_become_one = !is_final && self.strings.iter().any(|string| string.starts_with(rest));
            if self.found.is_some() || may_become_one {
                break;
            }
            self.clear += next.len_utf8();
        }
        &text[..self.clear]
    }

    pub(super) fn found(&self) -> Option<&'a str> {
        self.found
    }
}
