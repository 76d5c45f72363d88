//! Decides what each job of a turn is held to, and writes the markup that leads there.

use std::sync::Arc;

use truetoken_codec::{Guide, Tokenizer, Tool};

use super::{
    Constraint,
    output::OutputBuffer,
    to_answer::{close_reasoning, open_answer, rewind_to_answer},
};
use crate::{
    Error,
    driver::{Prepared, Remedy},
};

/// gpt-oss may open another message of reasoning after one was closed. It has this many tokens to begin a call or an
/// answer instead, and is then made to answer.
const BUDGET_GRACE: usize = 64;

pub(super) struct Steering {
    turn: Arc<Prepared>,
    /// Whether to hold strict tools and forced calls to their schema. A turn that is recorded as it is has none.
    constrains_calls: bool,
    /// Whether the model may open its reasoning itself.
    may_reason: bool,
}

/// What the next job is asked for.
#[derive(Default)]
pub(super) struct Step {
    pub(super) constraint: Option<Constraint>,
    pub(super) pause: Option<Pause>,
}

impl Step {
    /// Whether the output ends with the marker to pause at, as a token or, which also stops llama.cpp, as text.
    pub(super) fn has_paused(&self, output: &OutputBuffer) -> bool {
        let Some(pause) = self.pause.as_ref().filter(|_| !output.has_ended()) else { return false };
        let ids = output.ids();
        let tail = &ids[ids.len().saturating_sub(pause.marker.len())..];
        output.tokenizer.decode(tail).is_ok_and(|text| text.contains(&pause.marker))
    }
}

/// A marker at which a job stops, so that the next can be steered.
#[derive(Clone)]
pub(super) struct Pause {
    pub(super) marker: String,
    pub(super) id: u32,
    before: Next,
}

/// What follows a [`Pause`].
#[derive(Clone, Copy, PartialEq, Eq)]
enum Next {
    Arguments,
    Answer,
    ForbiddenCall,
}

impl Steering {
    pub(super) fn new(turn: Arc<Prepared>, constrains_calls: bool, may_reason: bool) -> Self {
        Self { turn, constrains_calls, may_reason }
    }

    /// The turn's first job.
    pub(super) fn first(&self, output: &mut OutputBuffer) -> Result<Step, Error> {
        if self.budget_left(output) == Some(0) {
            return self.close_spent_reasoning(output);
        }
        if output.parser().reading().in_reasoning {
            return Ok(self.step(output, None));
        }
        // With no reasoning to wait for, anything before a forced call would be wasted.
        let thinks = self.turn.request.conversation.thinking;
        if self.constrains_calls && self.turn.requires_call() && thinks == Some(false) {
            return self.open_call(output, self.turn.only_tool());
        }
        if !self.may_reason && self.must_answer_in_format() {
            return self.answer_in_format(output);
        }
        Ok(self.step(output, None))
    }

    /// The most tokens for the next job, so that the budget is looked at in time.
    pub(super) fn budget_slice(&self, output: &OutputBuffer, step: &Step) -> Option<usize> {
        let is_past_reasoning =
            output.parser().is_calling() || matches!(step.constraint, Some(Constraint::Json(_)));
        let left = self.budget_left(output).filter(|_| !is_past_reasoning)?;
        Some(if left == 0 { BUDGET_GRACE } else { left })
    }

    /// How many more tokens the model may reason for, if it is reasoning or may yet begin to.
    fn budget_left(&self, output: &OutputBuffer) -> Option<usize> {
        let budget = self.turn.request.thinking.budget?;
        if output.parser().reading().in_reasoning {
            let spent = output.reasoning_tokens();
            let may_end_character =
                output.ends_inside_character() && spent < budget.saturating_add(char::MAX_LEN_UTF8);
            return Some(budget.saturating_sub(spent).max(may_end_character.into()));
        }
        // The markup that opens the reasoning takes tokens too.
        let reading = output.parser().reading();
        let is_blank = reading.reasoning.is_empty() && reading.content.is_empty() && reading.calls.is_empty();
        (self.may_reason && is_blank).then_some(budget.max(1))
    }

    /// The job after one that a limit of our own or a break ended. A grammar cannot be taken up midway, so it has none.
    pub(super) fn after_slice(&self, output: &mut OutputBuffer, has_progressed: bool) -> Result<Step, Error> {
        // llama.cpp streams no part of a character, so what is left of a budget can be too little to bring any id.
        let is_spent = self.budget_left(output).is_some_and(|left| left == 0 || !has_progressed);
        if is_spent && !output.parser().is_calling() {
            return self.close_spent_reasoning(output);
        }
        Ok(self.step(output, None))
    }

    fn close_spent_reasoning(&self, output: &mut OutputBuffer) -> Result<Step, Error> {
        if self.must_answer_in_format() {
            return self.answer_in_format(output);
        }
        let budget = self.turn.request.thinking.budget.unwrap_or_default();
        let has_reasoned_on = output.reasoning_tokens() >= budget.saturating_add(BUDGET_GRACE);
        if has_reasoned_on || !self.turn.allows_calls() {
            open_answer(output)?
        } else {
            close_reasoning(output)?
        }
        Ok(self.step(output, None))
    }

    /// Whether nothing but an answer under the caller's schema may follow the reasoning.
    fn must_answer_in_format(&self) -> bool {
        self.format_constraint().is_some() && !self.turn.allows_calls()
    }

    fn answer_in_format(&self, output: &mut OutputBuffer) -> Result<Step, Error> {
        open_answer(output)?;
        Ok(self.step(output, self.format_constraint()))
    }

    /// The job after one that stopped at the end of `step`, unless that was the end of the turn.
    pub(super) fn after_stop(&self, step: &Step, output: &mut OutputBuffer) -> Result<Option<Step>, Error> {
        let has_arguments = output.parser().open_call().is_some_and(|call| !call.arguments.trim().is_empty());
        match (&step.constraint, &step.pause) {
            // A constraint ends the output where it ends itself, so it was not the model that stopped there.
            (Some(Constraint::Json(_)), _) if has_arguments => {
                output.write_markup(output.parser().markup_to_end_call())?;
                if output.has_ended() { Ok(None) } else { self.guide_call(output).map(Some) }
            }
            (Some(Constraint::Grammar(_)), _) if output.parser().is_after_call() => {
                self.guide_call(output).map(Some)
            }
            (_, Some(pause)) if step.has_paused(output) => self.after_pause(pause, output),
            _ => Ok(None),
        }
    }

    /// The first job of another attempt.
    pub(super) fn retry(&self, remedy: &Remedy, output: &mut OutputBuffer) -> Result<Step, Error> {
        match remedy {
            Remedy::StartOver | Remedy::HideTools => {
                output.rewind(0)?;
                self.first(output)
            }
            &Remedy::LeaveLoop { keep_bytes, then_answer } => {
                // The parser counts a character only once it is whole, and a token may reach into the loop.
                let at_loop = output.length_when(|reading| reading.reasoning.len() >= keep_bytes)?;
                let in_loop = output.length_when(|reading| reading.reasoning.len() > keep_bytes)?;
                output.rewind(at_loop.unwrap_or(0).min(in_loop.unwrap_or(0).saturating_sub(1)))?;
                if then_answer { self.answer(output) } else { self.first(output) }
            }
            Remedy::Answer { or_force_call } => {
                output.rewind(output.start_of_empty_markup()?)?;
                // Routers drop the setting that bars stopping, and old servers refuse it.
                if *or_force_call { self.open_call(output, None) } else { self.answer(output) }
            }
            Remedy::AnswerInFormat => {
                rewind_to_answer(output)?;
                self.answer_in_format(output)
            }
            Remedy::AnswerWithoutCalls => {
                rewind_to_answer(output)?;
                if self.format_constraint().is_some() {
                    return self.answer_in_format(output);
                }
                let opening = output.parser().markup_to_call(None);
                let pause = first_marker(&opening, &output.tokenizer, Next::ForbiddenCall);
                Ok(Step { constraint: Some(Constraint::NoCall), pause })
            }
            Remedy::Call { from, tool } => {
                output.rewind(from.unwrap_or(output.ids().len()))?;
                if let Some(length) = output.parser().closed_at() {
                    output.rewind(length)?;
                }
                self.open_call(output, tool.as_deref())
            }
        }
    }

    /// A job under this constraint. One that leaves the model free pauses where the next constraint may begin.
    pub(super) fn step(&self, output: &OutputBuffer, constraint: Option<Constraint>) -> Step {
        let is_free = matches!(constraint, None | Some(Constraint::NotBlank));
        let pause =
            if is_free { self.call_pause(output).or_else(|| self.format_pause(output)) } else { None };
        Step { constraint, pause }
    }

    fn call_pause(&self, output: &OutputBuffer) -> Option<Pause> {
        if output.parser().open_call().is_some() || !self.turn.tools.iter().any(|tool| self.must_fit(tool)) {
            return None;
        }
        let marker = output.parser().marker_before_arguments()?;
        Some(Pause {
            marker: marker.into(),
            id: output.tokenizer.marker_id(marker)?,
            before: Next::Arguments,
        })
    }

    /// A grammar from the answer's first token would rule out calls, so where those are allowed the answer is free,
    /// and only checked.
    fn format_pause(&self, output: &OutputBuffer) -> Option<Pause> {
        let is_before_answer = output.parser().reading().in_reasoning || output.ids().is_empty();
        if !is_before_answer || !self.must_answer_in_format() {
            return None;
        }
        first_marker(self.turn.family.closing_of_reasoning(), &output.tokenizer, Next::Answer)
    }

    fn after_pause(&self, pause: &Pause, output: &mut OutputBuffer) -> Result<Option<Step>, Error> {
        match pause.before {
            Next::Arguments => self.guide_call(output).map(Some),
            Next::Answer => {
                let at_pause = output.ids().len();
                let step = self.answer_in_format(output)?;
                if output.has_left_reasoning()? {
                    return Ok(Some(step));
                }
                // The reasoning only quoted the marker.
                output.rewind(at_pause)?;
                Ok(Some(self.step(output, None)))
            }
            Next::ForbiddenCall => {
                output.rewind(output.ids().len() - 1)?;
                Ok(None)
            }
        }
    }

    /// Closes any open reasoning, and bars the turn from ending at once.
    fn answer(&self, output: &mut OutputBuffer) -> Result<Step, Error> {
        let reading = output.parser().reading();
        let has_reasoning = !reading.reasoning.is_empty();
        if (has_reasoning || !reading.in_reasoning) && self.must_answer_in_format() {
            return self.answer_in_format(output);
        }
        if has_reasoning {
            output.write_markup(output.parser().markup_to_answer())?;
        }
        Ok(self.step(output, Some(Constraint::NotBlank)))
    }

    /// Opens a call and, where the tool is settled, writes its header and holds its arguments to the schema.
    fn open_call(&self, output: &mut OutputBuffer, tool: Option<&str>) -> Result<Step, Error> {
        output.expect_call();
        let number = self.turn.earlier_calls() + output.parser().reading().calls.len();
        output.write_markup(&output.parser().markup_to_call(tool.map(|name| (name, number))))?;
        let constraint = follow(output.parser().guide(|_| true), output)?;
        Ok(self.step(output, constraint.or(Some(Constraint::NotBlank))))
    }

    /// Goes on from a pause or the end of a call, under the schema if a call that must fit begins here.
    fn guide_call(&self, output: &mut OutputBuffer) -> Result<Step, Error> {
        let parser = output.parser();
        let guide = if parser.is_calling() { parser.guide(|tool| self.must_fit(tool)) } else { None };
        let constraint = follow(guide, output)?;
        Ok(self.step(output, constraint))
    }

    fn must_fit(&self, tool: &Tool) -> bool {
        self.constrains_calls && self.turn.allows_calls() && (tool.is_strict() || self.turn.requires_call())
    }

    /// An answer that the caller has begun cannot be constrained, since a grammar starts at its root.
    fn format_constraint(&self) -> Option<Constraint> {
        let has_begun = self.turn.prefill.as_ref().is_some_and(|prefill| !prefill.content.is_empty());
        self.turn.request.format.schema().filter(|_| !has_begun).map(Constraint::Json)
    }
}

/// Writes the markup that a guide begins with, and gives the constraint for the rest.
fn follow(guide: Option<Guide>, output: &mut OutputBuffer) -> Result<Option<Constraint>, Error> {
    Ok(match guide {
        Some(Guide::Json { lead, schema }) => {
            output.write_markup(lead)?;
            Some(Constraint::Json(schema))
        }
        Some(Guide::Grammar(grammar)) => Some(Constraint::Grammar(grammar)),
        _ => None,
    })
}

fn first_marker(markup: &str, tokenizer: &Tokenizer, before: Next) -> Option<Pause> {
    let id = tokenizer.encode(markup).ok()?.into_iter().find(|&id| tokenizer.is_marker(id))?;
    Some(Pause { marker: tokenizer.decode(&[id]).ok()?, id, before })
}
