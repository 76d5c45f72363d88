//! Reading ahead, and going back to read again with what was learnt.

use super::{Machine, State};
use crate::parser::{
    lookahead::{Answer, Lookahead, Question},
    recording::Recording,
    verdict::{Evidence, Form, Place, Quotation, Verdict, judge},
};

/// Output can be made so that each marker has all the rest read again. Past this many bytes, which keeps the cost
/// linear, a marker in doubt is text.
const MOST_REREAD_BYTES: usize = 4 << 20;

impl Machine {
    /// Holds all that follows until it answers `question`. Returns whether the limit allowed that.
    pub(super) fn look_ahead(&mut self, question: Question) -> bool {
        let is_allowed = self.reread_bytes < MOST_REREAD_BYTES;
        if is_allowed {
            let may_be_reasoning =
                self.prose.may_be_reasoning() || question == Question::IsReasoningClosedLater;
            let lookahead = Lookahead::new(question, self.family, self.prose.markdown, may_be_reasoning);
            self.state = State::Lookahead(Box::new(lookahead));
        }
        is_allowed
    }

    pub(super) fn end_lookahead(&mut self) {
        if let State::Lookahead(lookahead) = &mut self.state {
            let answer = lookahead.end();
            self.follow_answer(answer);
        }
    }

    pub(super) fn follow_answer(&mut self, answer: Answer) {
        let State::Lookahead(lookahead) = std::mem::replace(&mut self.state, State::Prose) else { return };
        let recording = lookahead.recording;
        let in_code = Place { quotation: Quotation::Code, ..self.prose.place() };
        match answer {
            Answer::Quoted { length, markdown }
                if judge(&Evidence { place: in_code, ..self.evidence() }) == Some(Verdict::Text) =>
            {
                self.prose.write(&recording.text()[..length]);
                self.prose.markdown = markdown;
                return self.reread(recording, length);
            }
            Answer::Quoted { .. } | Answer::NotQuoted => self.prose.markdown.forget_quotation(),
            Answer::Reasoning => self.prose.assume_reasoning(true),
            Answer::Content => self.prose.assume_reasoning(false),
            Answer::AfterCall => self.confirm_calls(),
            Answer::RestOfValue => {
                for written in &mut self.unconfirmed {
                    written.form = Form::Ambiguous;
                }
                return self.confirm_calls();
            }
        }
        self.reread(recording, 0);
    }

    /// Takes the first `length` bytes as text, and reads the rest again if the limit allows.
    pub(super) fn write_and_reread(&mut self, recording: Recording, length: usize) {
        let length = if self.reread_bytes < MOST_REREAD_BYTES { length } else { recording.len() };
        self.prose.write(&recording.text()[..length]);
        self.reread(recording, length);
    }

    fn reread(&mut self, recording: Recording, offset: usize) {
        self.reread_bytes += recording.len() - offset;
        self.to_reread = recording.inputs_from(offset);
    }
}
