//! Reads ahead of a marker whose meaning depends on what comes later.

use super::{
    json::{JsonEnd, JsonPlace},
    markdown::{CodeEnd, Markdown},
    recording::{Field, Found, Recording},
    verdict::Quotation,
};
use crate::{
    Family,
    family::{Arguments, Marker},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Question {
    /// Does the code span or fence around this marker close?
    IsQuoted,
    /// Does this marker end the reasoning, though it looks quoted? It does unless the reasoning ends later.
    EndsReasoning,
    /// Is this call markup in the reasoning, in a turn that may have begun in either?
    IsReasoning,
    /// Likewise, where the text is taken for the answer unless a marker closes the reasoning after all.
    IsReasoningClosedLater,
    /// Does this text belong to the call before it, whose last value only quoted the closing tags?
    IsRestOfValue,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Answer {
    /// The first `length` bytes are text, and leave the Markdown in this state.
    Quoted {
        length: usize,
        markdown: Markdown,
    },
    NotQuoted,
    Reasoning,
    Content,
    RestOfValue,
    AfterCall,
}

pub(super) struct Lookahead {
    question: Question,
    family: Family,
    in_reasoning: bool,
    pub(super) recording: Recording,
    markdown: Markdown,
    /// Whether it is the line that quotes the marker, rather than code.
    is_quoted_by_line: bool,
    is_quoted_by_span: bool,
    /// Whether a marker after the quotation could end the reasoning, though it looks quoted too.
    has_later_end: bool,
    /// How the quotation ended, once it has.
    quotation_end: Option<Answer>,
    /// Whether anything but markers has been read, and whether that came last.
    has_text: bool,
    ends_in_text: bool,
    /// The marker that would close a call whose header is being read.
    awaited_closer: Option<Marker>,
    /// The closers of the calls whose arguments are being read, innermost last.
    open_calls: Vec<Marker>,
    /// Arguments are no Markdown, so all returns to this if their call closes.
    markdown_before_arguments: Markdown,
    quotation_end_before_arguments: Option<Answer>,
    /// The place in the outermost call's arguments, if they are JSON.
    json: Option<JsonPlace>,
    /// Follows those arguments to their end, if the call has no closing marker.
    json_end: Option<JsonEnd>,
    open_values: usize,
    has_unopened_value: bool,
}

impl Lookahead {
    pub(super) fn new(question: Question, family: Family, markdown: Markdown, in_reasoning: bool) -> Self {
        Self {
            question,
            family,
            in_reasoning,
            recording: Recording::default(),
            markdown,
            is_quoted_by_line: !markdown.is_in_code(),
            is_quoted_by_span: markdown.is_in_span(),
            has_later_end: false,
            quotation_end: None,
            has_text: false,
            ends_in_text: false,
            awaited_closer: None,
            open_calls: Vec::new(),
            markdown_before_arguments: markdown,
            quotation_end_before_arguments: None,
            json: None,
            json_end: None,
            open_values: 0,
            has_unopened_value: false,
        }
    }

    /// Reads `text` until it answers the question. Gives the answer, and the text that was not needed.
    pub(super) fn text<'a>(&mut self, text: &'a str) -> Option<(Answer, &'a str)> {
        for (offset, character) in text.char_indices() {
            let (read, rest) = text[offset..].split_at(character.len_utf8());
            let answer = self.advance(read);
            if let Some(json) = &mut self.json {
                json.advance(read);
            }
            match character {
                '{' => self.begin_object(),
                '`' => self.awaited_closer = None,
                _ => {}
            }
            self.recording.push_text(read);
            self.ends_in_text |= !character.is_whitespace();
            self.has_text |= !character.is_whitespace() && character != '`';
            self.follow_json_to_its_end(read);
            if let Some(answer) = answer {
                return Some((answer, rest));
            }
        }
        None
    }

    pub(super) fn marker(&mut self, found: Found) -> Option<Answer> {
        let follows_backtick = self.recording.text().ends_with('`');
        let mut markdown = self.markdown;
        let is_unquoted = markdown.quotation_of_marker() == Quotation::None;
        let answer = self.advance(found.spelling);
        self.markdown.end_marker();
        self.recording.push_marker(found);
        self.ends_in_text = false;
        if answer.is_some() || self.json.is_some_and(|json| json != JsonPlace::Outside) {
            return answer;
        }
        self.follow_calls(found.marker);
        if !(self.in_reasoning && self.family.ends_reasoning(found.marker) && self.open_calls.is_empty()) {
            return None;
        }
        match self.question {
            Question::IsQuoted => {
                self.question = Question::EndsReasoning;
                None
            }
            Question::EndsReasoning if self.holds_preamble() => None,
            Question::EndsReasoning if is_unquoted => self.quotation_end,
            Question::EndsReasoning => {
                self.has_later_end |= self.quotation_end.is_some() && !follows_backtick;
                None
            }
            Question::IsReasoning | Question::IsReasoningClosedLater if is_unquoted => {
                Some(Answer::Reasoning)
            }
            _ => None,
        }
    }

    /// A server has moved on to another field, which ends the text that was being read.
    pub(super) fn field(&mut self, field: Field) -> Option<Answer> {
        let answer = match self.question {
            Question::IsRestOfValue => None,
            Question::IsReasoning | Question::IsReasoningClosedLater => Some(Answer::Content),
            Question::EndsReasoning => Some(self.quoted_so_far()),
            Question::IsQuoted => Some(self.end()),
        };
        self.recording.push_field(field);
        answer
    }

    /// The answer, given that nothing more comes.
    pub(super) fn end(&mut self) -> Answer {
        let has_unseen_closer = self.family.layout().call_ends_turn && self.recording.text().ends_with('}');
        if has_unseen_closer && !self.open_calls.is_empty() {
            self.open_calls.clear();
            self.ends_in_text = false;
            self.skip_arguments();
        }
        self.advance("\n");
        // Stray backticks are commoner than reasoning that never ends. A stray fence leaves the last one open.
        let is_well_fenced =
            !self.is_quoted_by_line && !self.is_quoted_by_span && !self.markdown.is_in_code();
        let is_quoted = self.has_later_end || is_well_fenced;
        match self.question {
            Question::IsQuoted => self.quotation_end.unwrap_or(Answer::NotQuoted),
            Question::EndsReasoning => self.quotation_end.filter(|_| is_quoted).unwrap_or(Answer::NotQuoted),
            Question::IsReasoning if self.ends_in_text && self.open_calls.is_empty() => Answer::Content,
            Question::IsReasoning => Answer::Reasoning,
            Question::IsReasoningClosedLater => Answer::Content,
            Question::IsRestOfValue if self.has_unopened_value && !self.ends_in_text => Answer::RestOfValue,
            Question::IsRestOfValue => Answer::AfterCall,
        }
    }

    /// Follows the Markdown over one character or marker, which is not yet recorded.
    fn advance(&mut self, text: &str) -> Option<Answer> {
        let quoted = self.quoted_so_far();
        let was_in_span = self.markdown.is_in_span();
        let mut code_end = None;
        for byte in text.bytes() {
            code_end = code_end.or(self.markdown.step(byte));
        }
        if self.quotation_end.is_some() {
            return None;
        }
        self.quotation_end = match code_end {
            _ if self.is_quoted_by_line => (text == "\n").then_some(quoted),
            Some(CodeEnd::Closed) => Some(quoted),
            Some(CodeEnd::NeverClosed) => Some(Answer::NotQuoted),
            None => None,
        };
        let end = self.quotation_end.filter(|_| self.open_calls.is_empty())?;
        let spans_only_markers = was_in_span && !self.has_text;
        match self.question {
            Question::IsQuoted => Some(end),
            Question::EndsReasoning if spans_only_markers || matches!(end, Answer::NotQuoted) => Some(end),
            _ => None,
        }
    }

    /// Whether the marker in doubt begins a message that, unlike the last, is closed as the reasoning is.
    fn holds_preamble(&self) -> bool {
        let layout = self.family.layout();
        let after_close = self.recording.text().strip_prefix(layout.reasoning_close);
        self.family.has_messages() && after_close.is_some_and(|rest| rest.starts_with(layout.preamble_open))
    }

    fn quoted_so_far(&self) -> Answer {
        Answer::Quoted { length: self.recording.len(), markdown: self.markdown }
    }

    fn follow_calls(&mut self, marker: Marker) {
        match marker {
            Marker::SectionOpen => self.awaited_closer = Some(Marker::SectionClose),
            Marker::CallOpen | Marker::MessageOpen => self.awaited_closer = Some(Marker::CallClose),
            Marker::KeyOpen => {
                self.open_values += 1;
                self.begin_arguments(None);
            }
            Marker::ValueClose if self.open_values == 0 => self.has_unopened_value = true,
            Marker::ValueClose => self.open_values -= 1,
            Marker::Quote if self.open_calls.is_empty() => self.has_unopened_value = true,
            Marker::CallClose | Marker::SectionClose | Marker::MessageClose | Marker::ThinkClose => {
                self.awaited_closer = None;
                let closes = self.open_calls.pop_if(|closer| *closer == marker).is_some();
                if closes && self.open_calls.is_empty() {
                    self.skip_arguments();
                }
            }
            _ => {}
        }
    }

    fn begin_object(&mut self) {
        let arguments = self.family.layout().arguments;
        if matches!(arguments, Arguments::JsonToItsEnd)
            && self.awaited_closer.is_some()
            && self.json_end.is_none()
        {
            self.json_end = Some(JsonEnd::default());
        }
        let is_json = !matches!(arguments, Arguments::Literal { .. });
        self.begin_arguments(is_json.then_some(JsonPlace::Outside));
    }

    fn follow_json_to_its_end(&mut self, text: &str) {
        let Some(end) = &mut self.json_end else { return };
        end.advance(text);
        if end.is_reached {
            self.json_end = None;
            self.ends_in_text = false;
            self.follow_calls(Marker::CallClose);
        }
    }

    fn skip_arguments(&mut self) {
        self.json = None;
        self.markdown = self.markdown_before_arguments;
        self.markdown.end_marker();
        self.quotation_end = self.quotation_end_before_arguments;
    }

    fn begin_arguments(&mut self, json: Option<JsonPlace>) {
        let Some(closer) = self.awaited_closer.take() else { return };
        if self.open_calls.is_empty() {
            self.json = json;
            self.markdown_before_arguments = self.markdown;
            self.quotation_end_before_arguments = self.quotation_end;
        }
        self.open_calls.push(closer);
    }
}
