//! Sorts a turn's text into reasoning and content.

use super::{
    Reading, Start,
    markdown::Markdown,
    verdict::{Before, Place, Quotation},
};
use crate::{
    FaultKind,
    family::{Framing, Layout},
};

/// Room for this much is made at once, which spares a short turn most of its reallocations.
const SHORT_TEXT_BYTES: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Channel {
    Reasoning,
    Content,
    /// Either, until a marker or the end of the turn tells.
    Unsettled,
}

pub(super) struct Prose {
    pub(super) reading: Reading,
    pub(super) markdown: Markdown,
    channel: Channel,
    framing: Framing,
    unsettled: String,
    /// Whether call markup in unsettled text is taken to stand in reasoning, once looking ahead has told.
    assumes_reasoning: Option<bool>,
    /// Whitespace that may stand beside markup, and so counts only if text follows it.
    padding: String,
    after_markup: bool,
    /// Reasoning ended without its marker, so one that comes later is markup and not a quotation.
    close_is_due: bool,
    /// Whether the text so far is the answer only if no marker closes the reasoning after it.
    is_likely_content: bool,
    /// Whether the turn may begin by closing reasoning that it never opened.
    may_skip_reasoning: bool,
}

impl Prose {
    pub(super) fn new(start: Start, layout: &Layout) -> Self {
        let channel = match start {
            Start::Reasoning => Channel::Reasoning,
            Start::Content | Start::LikelyContent => Channel::Content,
            Start::Unknown => Channel::Unsettled,
        };
        Self {
            reading: Reading { in_reasoning: channel == Channel::Reasoning, ..Reading::default() },
            markdown: Markdown::default(),
            channel,
            framing: layout.framing,
            unsettled: String::new(),
            assumes_reasoning: None,
            padding: String::new(),
            after_markup: true,
            close_is_due: start == Start::LikelyContent,
            is_likely_content: start == Start::LikelyContent,
            may_skip_reasoning: layout.closes_skipped_reasoning,
        }
    }

    pub(super) fn write(&mut self, text: &str) {
        self.markdown.advance(text);
        if self.after_markup && text.trim_start().is_empty() {
            return self.padding.push_str(text);
        }
        let body = if self.framing == Framing::None { text } else { text.trim_end_matches('\n') };
        if self.padding.is_empty() && !self.after_markup {
            self.target().push_str(body);
        } else if !body.is_empty() {
            self.padding.push_str(body);
            self.release_padding();
        }
        self.padding.push_str(&text[body.len()..]);
    }

    /// A shortcut for [`Self::write`] where no whitespace is or will be held back. Returns whether it applied.
    #[inline]
    pub(super) fn append(&mut self, text: &str) -> bool {
        let applies = !self.after_markup
            && self.padding.is_empty()
            && (self.framing == Framing::None || !text.ends_with('\n'));
        if applies {
            self.markdown.advance(text);
            self.target().push_str(text);
        }
        applies
    }

    #[inline]
    fn target(&mut self) -> &mut String {
        match self.channel {
            Channel::Reasoning => &mut self.reading.reasoning,
            Channel::Content => &mut self.reading.content,
            Channel::Unsettled => &mut self.unsettled,
        }
    }

    fn release_padding(&mut self) {
        let mut padding = std::mem::take(&mut self.padding);
        let is_framed = self.framing == Framing::All && self.target().is_empty();
        self.target().reserve(SHORT_TEXT_BYTES);
        self.target().push_str(if is_framed { padding.trim_start_matches('\n') } else { &padding });
        padding.clear();
        self.padding = padding;
        self.after_markup = false;
    }

    /// The text is over, and no call follows it.
    fn end_text(&mut self) {
        if !self.after_markup && self.framing != Framing::All {
            self.release_padding();
        }
    }

    /// The whitespace at the end of the text, as far as it is held back.
    pub(super) fn padding(&self) -> &str {
        &self.padding
    }

    /// Where markup that began here would stand.
    pub(super) fn place(&self) -> Place {
        let text = match self.channel {
            Channel::Reasoning => &self.reading.reasoning,
            Channel::Content => &self.reading.content,
            Channel::Unsettled => &self.unsettled,
        };
        let begins_line = self.after_markup || self.markdown.is_at_line_start();
        Place {
            in_reasoning: self.assumes_reasoning.unwrap_or(self.may_be_reasoning()),
            quotation: self.markdown.quotation_of_line(),
            before: if begins_line { Before::Nothing } else { Before::of(text) },
        }
    }

    fn is_quoting(&self) -> bool {
        self.markdown.is_in_code()
            || self.markdown.quotation_of_line() != Quotation::None
            || self.reading.content.ends_with('`')
    }

    pub(super) fn may_be_reasoning(&self) -> bool {
        self.channel != Channel::Content
    }

    pub(super) fn is_channel_unknown(&self) -> bool {
        (self.channel == Channel::Unsettled || self.is_likely_content) && self.assumes_reasoning.is_none()
    }

    pub(super) fn assume_reasoning(&mut self, is_reasoning: bool) {
        self.assumes_reasoning = Some(is_reasoning);
    }

    /// Whether nothing but whitespace has come since the last markup.
    pub(super) fn is_after_markup(&self) -> bool {
        self.after_markup
    }

    /// Returns whether the marker was markup. If not, the caller writes it as text.
    pub(super) fn open_reasoning(&mut self) -> bool {
        let at_start = self.after_markup && self.reading.content.is_empty();
        if at_start {
            self.switch(Channel::Reasoning);
        }
        at_start
    }

    /// Returns whether the marker was markup. If not, the caller writes it as text.
    pub(super) fn close_reasoning(&mut self) -> bool {
        if self.channel != Channel::Content {
            self.end_text();
            self.settle(Channel::Reasoning);
        } else if self.may_skip_reasoning && self.reading.content.is_empty() {
            // This is how the model says that it will not think.
        } else if self.reading.content.is_empty() || (self.close_is_due && !self.is_quoting()) {
            self.reading.repairs.note(FaultKind::MarkersLeak, "reasoning was closed late or twice");
        } else {
            return false;
        }
        self.close_is_due = false;
        self.reading.saw_reasoning_marker = true;
        self.switch(Channel::Content);
        true
    }

    /// Returns whether the marker was markup. If not, the caller writes it as text.
    pub(super) fn open_answer(&mut self) -> bool {
        if self.channel == Channel::Content { self.after_markup } else { self.close_reasoning() }
    }

    /// A header has said what the next message is.
    pub(super) fn begin_message(&mut self, reasoning: bool) {
        self.reading.saw_reasoning_marker |= self.reading.in_reasoning && !reasoning;
        self.switch(if reasoning { Channel::Reasoning } else { Channel::Content });
    }

    /// A call has begun, which ends any reasoning.
    pub(super) fn begin_call(&mut self) {
        if self.channel != Channel::Content {
            self.settle(Channel::Reasoning);
            self.note_call_in_reasoning();
            self.close_is_due = true;
        }
        self.switch(Channel::Content);
    }

    pub(super) fn note_call_in_reasoning(&mut self) {
        self.reading.repairs.note(FaultKind::MarkersLeak, "a call began inside the reasoning");
    }

    /// What `markup` would add to the reasoning, if it were text and came last.
    pub(super) fn text_to_end_reasoning(&mut self, markup: &str) -> String {
        let text = std::mem::take(&mut self.padding) + markup;
        match self.framing {
            Framing::All if self.reading.reasoning.is_empty() => text.trim_matches('\n').into(),
            Framing::All => text.trim_end_matches('\n').into(),
            Framing::None | Framing::BeforeCalls => text,
        }
    }

    pub(super) fn forget_markdown(&mut self) {
        self.markdown = Markdown::default();
    }

    /// The server says that what follows is reasoning, or that it no longer is.
    pub(super) fn follow_server(&mut self, reasoning: bool) {
        self.close_is_due &= !self.reading.calls.is_empty();
        let channel = if reasoning { Channel::Reasoning } else { Channel::Content };
        if channel != self.channel {
            self.end_text();
            self.settle(Channel::Content);
            self.switch(channel);
        }
    }

    pub(super) fn finish(mut self) -> Reading {
        if !self.after_markup && self.reading.calls.is_empty() && self.channel != Channel::Reasoning {
            self.release_padding();
        }
        self.settle(Channel::Content);
        self.reading
    }

    fn settle(&mut self, channel: Channel) {
        let target = if channel == Channel::Reasoning {
            &mut self.reading.reasoning
        } else {
            &mut self.reading.content
        };
        target.push_str(&std::mem::take(&mut self.unsettled));
    }

    fn switch(&mut self, channel: Channel) {
        self.channel = channel;
        self.reading.in_reasoning = channel == Channel::Reasoning;
        self.forget_markdown();
        self.assumes_reasoning = None;
        self.is_likely_content = false;
        self.may_skip_reasoning = false;
        self.padding.clear();
        self.after_markup = true;
    }
}
