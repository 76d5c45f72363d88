//! Ways round a request that the server refused for a feature that the turn can do without.

use std::mem;

use truetoken_codec::FaultKind;

use super::ChatTurn;
use crate::{Error, ErrorKind, Refusal};

impl ChatTurn {
    /// Changes the request where the server's refusal shows a way round it. Returns whether it did.
    pub(super) fn work_around(&mut self, error: &Error) -> bool {
        let is_about_limit =
            error.kind == ErrorKind::ContextOverflow || error.refusal == Some(Refusal::TokenLimit);
        if is_about_limit && self.own_limit.is_some() {
            self.lift_own_limit();
            return true;
        }
        // The context is then the tighter limit, and the server stops there by itself.
        if error.refusal == Some(Refusal::TokenLimit) && self.settings.max_tokens.take().is_some() {
            return true;
        }
        if error.kind != ErrorKind::Refused {
            return false;
        }
        let Some(detail) = self.adopt_quirk(error.refusal).or_else(|| self.stop_forcing(error.refusal))
        else {
            return false;
        };
        self.repairs.note(FaultKind::RequestRejected, detail);
        true
    }

    /// Takes note of a refusal that is new, and says what it showed.
    fn adopt_quirk(&mut self, refusal: Option<Refusal>) -> Option<&'static str> {
        let quirks = &mut self.quirks;
        let request = &self.turn.request;
        let (quirk, detail) = match refusal? {
            Refusal::NoCallParser if self.turn.family.has_calls() => {
                (&mut quirks.lacks_call_parser, "the server has no parser for calls")
            }
            Refusal::ToolSchema => (&mut quirks.needs_simple_schemas, "the server refused a tool's schema"),
            Refusal::StreamOptions => {
                (&mut quirks.refuses_stream_options, "the server refused `stream_options`")
            }
            Refusal::ThinkingBudget if request.thinking.budget.is_some() => {
                (&mut quirks.refuses_thinking_budget, "the server cannot limit the reasoning")
            }
            Refusal::ReasoningEffort if request.thinking.effort.is_some() => {
                (&mut quirks.refuses_effort, "the server refused the effort")
            }
            Refusal::ReasoningField(refused) if quirks.reasoning_field.is_none() => {
                request.conversation.messages.iter().find(|message| message.reasoning.is_some())?;
                quirks.reasoning_field =
                    Some(if refused == "reasoning" { "reasoning_content" } else { "reasoning" });
                return Some("the server refused one of the names for reasoning");
            }
            _ => return None,
        };
        let was_known = mem::replace(quirk, true);
        (!was_known).then_some(detail)
    }

    fn stop_forcing(&mut self, refusal: Option<Refusal>) -> Option<&'static str> {
        let may_be_the_cause =
            self.forces_call_itself() || matches!(refusal, Some(Refusal::ToolChoice | Refusal::NoCallParser));
        if !(may_be_the_cause && self.tool_choice().is_forced()) {
            return None;
        }
        self.can_force = false;
        Some("the server cannot force a call")
    }
}
