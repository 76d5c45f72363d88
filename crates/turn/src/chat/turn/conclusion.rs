//! What a response comes to once it is over: how it ended, what it said, and what it shows of the server.

use std::mem;

use truetoken_codec::{Family, FaultKind, Faults, Message, Reading, Role, Start, ToolCall};

use super::{ChatTurn, Response};
use crate::{
    Error, Hosting, Output, Usage,
    chat::forced_json::{ForcedJson, Held},
    driver::{Attempt, Ending},
};

impl ChatTurn {
    /// How the response ended, by its finish reason and by what else it shows.
    pub(super) fn ending(&mut self) -> Result<Ending, Error> {
        let Response { reply, replies, .. } = self.response.as_ref().ok_or_else(Error::broke_off)?;
        let ending = match reply.finish_reason.as_deref().map(str::to_lowercase).as_deref() {
            Some("stop" | "tool_calls") => Ending::Stop,
            Some("length" | "max_tokens" | "model_length") => Ending::Length,
            Some("content_filter" | "sensitive" | "safety") => Ending::Filtered,
            Some("repetition") => Ending::Runaway,
            Some(
                "eos" | "eos_token" | "end_turn" | "stop_sequence" | "tool_call" | "tool_use"
                | "function_call",
            ) => {
                self.repairs.note(FaultKind::WireShape, "the finish reason was not the standard one");
                Ending::Stop
            }
            Some(_) => return Err(Error::aborted()),
            None => {
                // The servers that we know always give one, and a call with no arguments may have lost them.
                let may_omit_it = self.server.capabilities().hosting == Hosting::Unknown;
                let looks_whole = replies.is_complete()
                    && reply.has_choice
                    && reply.calls().all(|call| !call.arguments.is_empty());
                if !(may_omit_it && looks_whole) {
                    return Err(Error::broke_off());
                }
                self.repairs.note(FaultKind::WireShape, "the finish reason was missing");
                Ending::Stop
            }
        };
        let limit = self.own_limit.or(self.settings.max_tokens).unwrap_or(usize::MAX);
        let reached_limit = reply.usage.as_ref().is_some_and(|usage| usage.completion_tokens >= limit);
        if ending == Ending::Stop && reached_limit {
            self.repairs
                .note(FaultKind::Truncation, "a turn that used all its tokens was not labelled `length`");
            return Ok(Ending::Length);
        }
        Ok(ending)
    }

    /// Ends the attempt, and leaves the turn ready for another.
    pub(super) fn read_whole_reply(&mut self, ending: Ending) -> Attempt {
        let (mut reply, forced_json) = match self.response.take() {
            Some(response) => (response.reply, response.forced_json),
            None => Default::default(),
        };
        let mut usage = reply.usage.take();
        let said_calls = reply.finish_reason.as_deref() == Some("tool_calls");
        self.quirks.reasoning_field = reply.reasoning_field.or(self.quirks.reasoning_field);
        let (mut message, extras) = reply.into_message();
        if let Some(opened) = &self.opened_call {
            message.content = Message::new(Role::Assistant, opened.text() + &message.text()).content;
        }

        let mut calls = self.release_forced_json(forced_json, ending);
        // A server that parsed the calls may show their JSON too.
        if !message.tool_calls.is_empty() {
            calls.clone_from(&message.tool_calls);
        }
        let fresh_parser = self.new_parser();
        let reading =
            mem::replace(&mut self.parser, fresh_parser).finish_with_calls(ending != Ending::Stop, calls);
        self.learn(&reading, &message, ending);
        self.note_server_faults(&reading, &message, said_calls, ending);
        if let Some(usage) = &mut usage {
            self.count_reasoning(&reading, usage);
        }

        if self.opens_calls {
            self.last_reading = reading.clone();
        }

        let mut defects = Faults::default();
        if self.turn.family == Family::PLAIN && Family::of_template(&reading.content) != Family::PLAIN {
            defects.note(
                FaultKind::MarkersLeak,
                "a `plain` model wrote a family's markup; name it with --family",
            );
        }
        Attempt {
            reading,
            ending,
            usage,
            discarded: mem::take(&mut self.discarded),
            output: Output::Chat(message),
            hid_tools: self.hides_tools(),
            extras,
            repairs: mem::take(&mut self.repairs),
            defects,
        }
    }

    /// The calls in content that was held back. Anything else that was held goes to the parser after all.
    fn release_forced_json(&mut self, forced_json: ForcedJson, ending: Ending) -> Vec<ToolCall> {
        match forced_json.finish() {
            Held::Calls(calls) => {
                self.repairs.note(FaultKind::MarkersLeak, "the server left a forced call in the text");
                return calls;
            }
            Held::Other(text) if ending == Ending::Stop => self.parser.push(&text),
            // Most likely the start of a call, which a cut turn does not show.
            Held::Other(_) => {}
        }
        Vec::new()
    }

    /// Learns where `content` begins from a marker or a reasoning field, and forgets it on contradiction.
    fn learn(&mut self, reading: &Reading, message: &Message, ending: Ending) {
        let shown = if message.reasoning.is_some() {
            Some(Start::LikelyContent)
        } else {
            reading.saw_reasoning_marker.then_some(Start::Reasoning)
        };
        // The next turn may go to another provider.
        if self.prompt_opens_reasoning && !self.server.capabilities().routes_providers {
            self.quirks.start = match (self.quirks.start, shown) {
                (Some(known), Some(shown)) if known != shown => None,
                (Some(_), None) if reading.in_reasoning && ending == Ending::Stop => None,
                (known, shown) => known.or(shown),
            };
        }
        if self.quirks != self.shared_quirks {
            self.shared_quirks = self.quirks;
            self.model.quirks.learn(self.model.name(), self.quirks);
        }
    }

    /// Notes what the server should have parsed and did not, and a finish reason that its calls contradict.
    fn note_server_faults(&mut self, reading: &Reading, message: &Message, said_calls: bool, ending: Ending) {
        if reading.saw_reasoning_marker {
            self.repairs.note(FaultKind::MarkersLeak, "the server left reasoning markers in the text");
        }
        let has_calls = !reading.calls.is_empty();
        if reading.calls.len() > message.tool_calls.len() {
            self.repairs.note(FaultKind::MarkersLeak, "the server left calls in the text");
        } else if ending == Ending::Stop && has_calls != said_calls {
            self.repairs.note(FaultKind::WireShape, "the finish reason did not agree with the calls");
        }
    }

    /// Few servers count the reasoning. Without a tokenizer, it gets its share of the output by length.
    fn count_reasoning(&self, reading: &Reading, usage: &mut Usage) {
        if reading.reasoning.is_empty() || usage.reasoning_tokens().is_some_and(|count| count > 0) {
            return;
        }
        let tokenizer = self.model.codec().and_then(|codec| codec.tokenizer().ok());
        if let Some(Ok(ids)) = tokenizer.map(|tokenizer| tokenizer.encode_text(&reading.reasoning)) {
            return usage.set_reasoning_tokens(ids.len());
        }
        let call_bytes: usize =
            reading.calls.iter().map(|call| call.call.name.len() + call.call.arguments.len()).sum();
        let all_bytes = reading.reasoning.len() + reading.content.len() + call_bytes;
        usage.set_reasoning_tokens(
            usage.completion_tokens.saturating_mul(reading.reasoning.len()).div_ceil(all_bytes),
        );
    }
}
