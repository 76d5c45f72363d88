//! Call markup that has no verdict yet, and what becomes of it once it has.

use std::mem::take;

use super::{Machine, State};
use crate::{
    CallReading, Faults, ToolCall,
    parser::{
        reading::Identity,
        recording::Field,
        verdict::{After, Before, Evidence, Form, Name, Place, Quotation, Verdict, judge},
    },
};

/// A run of calls with nothing but markup between them. The machine holds its text.
pub(super) struct Candidate {
    evidence: Evidence,
    calls: Vec<WrittenCall>,
    /// What was mended in reading it, which counts only if it is a call.
    repairs: Faults,
    /// Where its markup ends in the held text.
    pub(super) end: usize,
    /// Where its open call first took in a marker that belongs to the prose if the call was never closed.
    pub(super) doubt_at: Option<usize>,
    /// Whether a server's reasoning field ended within it.
    pub(super) straddles_fields: bool,
    /// Its text, once it has been set aside.
    text: String,
}

/// A call whose markup has ended.
pub(super) struct WrittenCall {
    pub(super) call: ToolCall,
    pub(super) name: Name,
    pub(super) form: Form,
    pub(super) restart_at: usize,
    /// Whether its closing tags could be a quotation within its last value.
    pub(super) may_be_cut: bool,
}

impl WrittenCall {
    /// The reading of a call that is known to be meant.
    pub(super) fn into_reading(self) -> CallReading {
        let evidence =
            Evidence { name: self.name, form: self.form, after: After::Nothing, ..Evidence::default() };
        let defect = match judge(&evidence) {
            Some(Verdict::Withheld(fault)) => Some(fault),
            _ => None,
        };
        CallReading { call: self.call, defect, restart_at: self.restart_at }
    }
}

impl Candidate {
    pub(super) fn is_text(&self, after: After) -> bool {
        judge(&Evidence { after, ..self.evidence }) == Some(Verdict::Text)
    }
}

impl Machine {
    /// What is known of markup that begins here.
    pub(super) fn evidence(&self) -> Evidence {
        let place = if self.expects_call { Place::default() } else { self.prose.place() };
        Evidence { has_no_tools: self.tools.is_empty(), place, ..Evidence::default() }
    }

    pub(super) fn is_mid_sentence(&self) -> bool {
        self.candidate.is_none()
            && matches!(self.prose.place().before, Before::OpenSentence | Before::QuotationMark)
    }

    /// Whether the markup being read is sure to be a call, if it is well written.
    pub(in crate::parser) fn is_calling(&self) -> bool {
        match self.state {
            _ if self.candidate.is_some() => false,
            State::Arguments(_) => true,
            State::Section | State::Header if self.section_has_call => true,
            State::Section | State::Header => {
                // After a space the name may yet be a placeholder's, which a guide would turn into a tool's.
                let evidence = self.evidence();
                judge(&evidence) == Some(Verdict::Call)
                    && evidence.place.before != Before::WholeSentence
                    && !self.may_repeat_call()
            }
            _ => false,
        }
    }

    fn may_repeat_call(&self) -> bool {
        !self.calls_in_reasoning.is_empty() && !self.expects_call
    }

    /// The held markup has come to a call. That is a candidate's, unless its section has had a real one.
    pub(super) fn begin_candidate(&mut self) {
        self.end_reasoning_field(After::OtherText);
        if self.candidate.is_none() && !self.section_has_call {
            self.candidate = Some(Candidate {
                evidence: Evidence { name: Name::Missing, ..self.evidence() },
                calls: Vec::new(),
                repairs: Faults::default(),
                end: 0,
                doubt_at: None,
                straddles_fields: false,
                text: String::new(),
            });
        }
    }

    /// Lets the open call be seen, if what is known of it already makes it a call.
    pub(super) fn judge_open_call(&mut self) {
        let may_repeat_call = self.may_repeat_call();
        if let (Some(candidate), State::Arguments(body)) = (&mut self.candidate, &self.state) {
            candidate.evidence.name = candidate.evidence.name.max(self.tools.classify(&body.call.name));
            let is_call = match judge(&candidate.evidence) {
                Some(verdict) => verdict != Verdict::Text && !may_repeat_call,
                None => self.expects_call,
            };
            if !is_call {
                return;
            }
            self.accept_candidate();
        }
        let number = self.call_count();
        if let State::Arguments(body) = &mut self.state
            && !self.family.shows_call_ids()
        {
            body.call.id = numbered_id(number);
        }
    }

    pub(super) fn mark_doubt(&mut self) {
        if let Some(candidate) = &mut self.candidate {
            candidate.doubt_at.get_or_insert(self.held.len());
        }
    }

    /// Takes a call whose markup has just ended.
    pub(super) fn add_call(&mut self, written: WrittenCall, runs_into_prose: bool) {
        let Some(candidate) = &mut self.candidate else { return self.publish(written) };
        let is_sound = written.form == Form::Sound;
        if !is_sound {
            candidate.evidence.form = written.form;
        }
        candidate.calls.push(written);
        let doubt_at = candidate.doubt_at.take().filter(|_| !is_sound);
        if (runs_into_prose || doubt_at.is_some()) && candidate.is_text(After::RestOfSentence) {
            // The call was never closed, so it took in what came after it.
            let length = doubt_at.unwrap_or(self.held.len());
            self.candidate = None;
            let held = take(&mut self.held);
            self.end_markup();
            self.write_and_reread(held, length);
        } else if candidate.straddles_fields && !candidate.is_text(After::Nothing) {
            self.accept_candidate();
        }
    }

    /// Whether a call that begins here is one more of the candidate's. One below a quoted line is not.
    pub(super) fn candidate_goes_on(&self) -> bool {
        let Some(Candidate { evidence, .. }) = &self.candidate else { return false };
        match evidence.place.quotation {
            Quotation::None => true,
            Quotation::Indented => !self.gap().ends_with('\n'),
            _ => !self.gap().contains('\n'),
        }
    }

    /// Follows the verdict on the candidate, now that it is known what comes `after` it.
    pub(super) fn end_candidate(&mut self, after: After) {
        let Some(candidate) = self.candidate.take() else { return };
        let held = take(&mut self.held);
        self.end_markup();
        if candidate.is_text(after) {
            self.write(held.text());
        } else {
            let following = &held.text()[candidate.end..];
            self.publish_all(candidate);
            self.write(following);
        }
    }

    /// The candidate is a call, whatever follows.
    pub(super) fn accept_candidate(&mut self) {
        let Some(candidate) = self.candidate.take() else { return };
        let gap = self.gap().to_owned();
        self.held.clear();
        self.begin_gap();
        if matches!(self.state, State::Section | State::Header) {
            self.hold_text(&gap);
        } else if matches!(self.state, State::AfterCandidate) {
            self.state = State::Prose;
        }
        self.publish_all(candidate);
    }

    /// A server's field ends with the candidate.
    pub(super) fn set_candidate_aside(&mut self, next: Field) {
        let Some(candidate) = &self.candidate else { return };
        if next == Field::Reasoning || candidate.is_text(After::Nothing) || !self.prose.reading.in_reasoning {
            return self.end_candidate(After::Nothing);
        }
        let text = self.prose.text_to_end_reasoning(self.held.text());
        self.last_in_reasoning_field = self.candidate.take().map(|candidate| Candidate { text, ..candidate });
        self.end_markup();
    }

    /// Follows the verdict on the candidate that ended a server's reasoning field, if there is one.
    pub(super) fn end_reasoning_field(&mut self, after: After) {
        let Some(candidate) = self.last_in_reasoning_field.take() else { return };
        if candidate.is_text(after) {
            self.prose.reading.reasoning.push_str(&candidate.text);
        } else {
            self.prose.note_call_in_reasoning();
            self.publish_all(candidate);
        }
    }

    fn publish_all(&mut self, candidate: Candidate) {
        if self.family.has_messages() {
            self.prose.begin_message(false);
        } else {
            self.prose.begin_call();
        }
        self.expects_call = false;
        self.prose.reading.repairs.extend(candidate.repairs.iter().copied());
        for written in candidate.calls {
            if candidate.evidence.place.in_reasoning {
                self.calls_in_reasoning.insert(Identity::of(&written.call));
            } else if !self.calls_in_reasoning.is_empty()
                && self.calls_in_reasoning.remove(&Identity::of(&written.call))
            {
                continue;
            }
            self.publish(written);
        }
    }

    fn publish(&mut self, mut written: WrittenCall) {
        if !self.family.shows_call_ids() {
            written.call.id = numbered_id(self.call_count());
        }
        if !self.unconfirmed.is_empty() || (written.may_be_cut && written.form == Form::Sound) {
            self.unconfirmed.push(written);
        } else {
            self.prose.reading.calls.push(written.into_reading());
        }
    }

    pub(super) fn confirm_calls(&mut self) {
        self.prose.reading.calls.extend(self.unconfirmed.drain(..).map(WrittenCall::into_reading));
    }

    pub(super) fn repairs(&mut self) -> &mut Faults {
        match &mut self.candidate {
            Some(candidate) => &mut candidate.repairs,
            None => &mut self.prose.reading.repairs,
        }
    }
}

/// The id of a call in a family that writes none.
fn numbered_id(number: usize) -> String {
    format!("call_{number}")
}
