//! What each marker does in each state.

use super::{Machine, State};
use crate::{
    FaultKind,
    family::Marker::{
        AnswerOpen, ArgumentsOpen, CallClose, CallOpen, MessageClose, MessageOpen, Quote, SectionClose,
        SectionOpen, ThinkClose, ThinkOpen, TurnClose, TurnOpen, ValueClose,
    },
    parser::{
        lookahead::Question,
        recording::{Found, Input},
        verdict::{After, Quotation},
    },
};

impl Machine {
    pub(super) fn marker(&mut self, found: Found) {
        if !self.to_reread.is_empty() {
            return self.to_reread.push(Input::Marker(found));
        }
        match &mut self.state {
            State::Prose => self.marker_in_prose(found),
            State::Section => self.marker_in_section(found),
            State::Header => self.marker_in_header(found),
            State::Arguments(_) => self.marker_in_arguments(found),
            State::AfterCandidate => self.marker_after_candidate(found),
            State::Message => self.marker_in_message_header(found),
            State::Trailing => self.marker_after_closer(found),
            State::Lookahead(lookahead) => {
                if let Some(answer) = lookahead.marker(found) {
                    self.follow_answer(answer);
                }
            }
            State::Over => {}
        }
    }

    fn marker_in_prose(&mut self, found: Found) {
        let quotation = self.prose.markdown.quotation_of_marker();
        if let Some(question) = self.question_about(found, quotation) {
            if self.look_ahead(question) {
                self.marker(found);
            } else {
                self.write(found.spelling);
            }
            return;
        }
        let is_after_markup = self.prose.is_after_markup();
        match found.marker {
            ThinkOpen if quotation == Quotation::None && self.prose.open_reasoning() => {}
            ThinkClose if self.prose.close_reasoning() => {}
            AnswerOpen if self.prose.open_answer() => {}
            MessageOpen => self.hold_marker(State::Message, found),
            MessageClose | TurnClose => self.hold_marker(State::Trailing, found),
            _ if self.tools.is_empty() => self.write(found.spelling),
            SectionOpen | CallOpen => self.open_markup(found),
            // With no sentence around it, this is what a server's parser left of a call.
            ArgumentsOpen if is_after_markup => {
                self.hold_marker(State::Header, found);
                self.begin_arguments();
            }
            SectionClose | CallClose if is_after_markup => {}
            SectionClose | CallClose if quotation == Quotation::None => {
                self.hold_marker(State::Trailing, found)
            }
            _ => self.write(found.spelling),
        }
    }

    /// What must be known before this marker in prose can be read.
    fn question_about(&self, found: Found, quotation: Quotation) -> Option<Question> {
        let may_be_quoted = quotation != Quotation::None;
        match found.marker {
            marker if self.family.ends_reasoning(marker) && self.prose.may_be_reasoning() => {
                may_be_quoted.then_some(Question::EndsReasoning)
            }
            MessageOpen | MessageClose | TurnClose if quotation == Quotation::Code => {
                Some(Question::IsQuoted)
            }
            _ if self.tools.is_empty() => None,
            SectionOpen | SectionClose | CallOpen | CallClose if quotation == Quotation::Code => {
                Some(Question::IsQuoted)
            }
            SectionOpen | CallOpen if self.prose.is_channel_unknown() && !self.expects_call => {
                let is_open = self.prose.may_be_reasoning();
                Some(if is_open { Question::IsReasoning } else { Question::IsReasoningClosedLater })
            }
            ValueClose | Quote if !self.unconfirmed.is_empty() => Some(Question::IsRestOfValue),
            _ => None,
        }
    }

    fn open_markup(&mut self, found: Found) {
        self.in_section = found.marker == SectionOpen;
        self.hold_marker(if self.in_section { State::Section } else { State::Header }, found);
    }

    fn marker_in_section(&mut self, found: Found) {
        let gap_is_blank = self.gap_visible == 0;
        let follows_sketch = self.candidate.is_some() && self.gap().contains(char::is_alphabetic);
        match found.marker {
            ArgumentsOpen if !gap_is_blank && self.gap_is_header() => {
                self.begin_arguments();
                self.note(FaultKind::GrammarVariant, "a call lacked its opening marker");
                self.record_marker(found);
            }
            _ if follows_sketch => self.release_before(found),
            SectionClose if self.may_be_quoted_pair() => self.hold_marker(State::Trailing, found),
            SectionClose if gap_is_blank || self.section_has_call => {
                self.held.push_marker(found);
                self.end_markup();
            }
            CallOpen => {
                self.after_filler = !gap_is_blank;
                self.hold_marker(State::Header, found);
            }
            SectionOpen if gap_is_blank => self.hold_marker(State::Section, found),
            ThinkClose | CallClose if gap_is_blank && self.candidate.is_some() => {
                self.end_markup();
                self.marker(found);
            }
            ThinkClose if gap_is_blank && !self.is_mid_sentence() => {
                self.prose.close_reasoning();
            }
            MessageClose | TurnClose if gap_is_blank => {
                self.end_section();
                self.marker(found);
            }
            _ => self.release_before(found),
        }
    }

    fn marker_in_header(&mut self, found: Found) {
        match found.marker {
            CallClose if self.may_be_quoted_pair() => self.hold_marker(State::Trailing, found),
            CallOpen if self.gap_visible == 0 => self.hold_marker(State::Header, found),
            // Within a section's own markers, even nonsense is a header.
            ArgumentsOpen if self.in_section && !self.after_filler => {
                self.end_header();
                self.record_marker(found);
            }
            // So is whatever fills a call, if it is no sentence.
            CallClose if self.gap_is_block() => {
                self.end_header();
                self.marker(found);
            }
            marker => {
                if self.begin_arguments() && marker == ArgumentsOpen {
                    self.record_marker(found);
                } else {
                    self.marker(found);
                }
            }
        }
    }

    fn marker_after_candidate(&mut self, found: Found) {
        match found.marker {
            marker if self.family.ends_reasoning(marker) => {
                self.end_candidate(After::Nothing);
                self.marker(found);
            }
            SectionOpen | CallOpen if self.candidate_goes_on() => self.open_markup(found),
            SectionOpen | CallOpen | MessageOpen => {
                self.end_candidate(After::OtherText);
                self.marker(found);
            }
            MessageClose | TurnClose
                if self.candidate.as_ref().is_some_and(|it| it.is_text(After::Nothing)) =>
            {
                self.end_candidate(After::Nothing);
                self.marker(found);
            }
            SectionClose | CallClose | MessageClose | TurnClose => {
                self.held.push_marker(found);
                self.absorb_held();
            }
            TurnOpen => {
                self.end_candidate(After::Nothing);
                self.run_past_turn();
            }
            _ => {
                self.hold_text(found.spelling);
                self.release();
            }
        }
    }

    fn marker_after_closer(&mut self, found: Found) {
        match found.marker {
            TurnOpen if self.prose.place().is_quoted() => self.release_before(found),
            TurnOpen => self.run_past_turn(),
            SectionClose | CallClose | MessageClose | TurnClose => self.hold_marker(State::Trailing, found),
            MessageOpen => self.hold_marker(State::Message, found),
            // Kimi K3 closes its answer before its calls, and an example of a call shows that too.
            SectionOpen if !self.tools.is_empty() && !self.prose.is_channel_unknown() => {
                self.open_markup(found)
            }
            _ => {
                self.end_markup();
                self.marker(found);
            }
        }
    }

    /// Prompts teach some families "within <tool_call></tool_call> tags", and their models say it back.
    fn may_be_quoted_pair(&self) -> bool {
        self.gap_visible == 0
            && !self.section_has_call
            && self.candidate.is_none()
            && !self.has_object_after_header()
    }

    fn release_before(&mut self, found: Found) {
        self.release();
        self.marker(found);
    }

    fn run_past_turn(&mut self) {
        self.end_markup();
        self.note(FaultKind::MarkersLeak, "the server ran past the end of the turn");
        self.state = State::Over;
    }
}
