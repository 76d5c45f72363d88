//! Cuts a turn into blocks, and sees to it that a stream ends each before it begins the next.

use std::fmt::Write;

use axum::response::Response;
use serde_json::Value;
use truetoken_codec::{Message, ToolCall};
use truetoken_turn::Record;

use crate::{failure::Failure, stream::Wording, turn::Step};

#[derive(Clone, PartialEq)]
pub(crate) enum Kind {
    Reasoning,
    Text,
    Call { id: String, name: String },
}

impl Kind {
    fn of_call(call: &ToolCall) -> Self {
        Self::Call { id: call.id.clone(), name: call.name.clone() }
    }
}

pub(crate) struct Block {
    /// Its place in the turn.
    pub(crate) index: usize,
    pub(crate) kind: Kind,
    /// The reasoning, the answer or the arguments, as far as they have been sent.
    pub(crate) text: String,
}

impl Block {
    /// The blocks of a whole turn.
    pub(crate) fn all_of(turn: &Message) -> impl Iterator<Item = Self> {
        let prose =
            [(Kind::Reasoning, turn.reasoning.clone().unwrap_or_default()), (Kind::Text, turn.text())];
        let calls = turn.tool_calls.iter().map(|call| (Kind::of_call(call), call.arguments.clone()));
        let blocks = prose.into_iter().filter(|(_, text)| !text.is_empty()).chain(calls);
        blocks.enumerate().map(|(index, (kind, text))| Self { index, kind, text })
    }
}

/// How an API words a turn. But for `whole`, each method appends whole events to a stream.
pub(crate) trait BlockWording: Send + 'static {
    fn whole(self, record: &Record) -> Response;

    fn open(&mut self, events: &mut String);

    fn begin_block(&mut self, block: &Block, events: &mut String);

    fn extend_block(&mut self, block: &Block, more: &str, events: &mut String);

    fn end_block(&mut self, block: &Block, events: &mut String);

    fn close(&mut self, record: &Record, events: &mut String);

    /// Ends the stream. A block that is open stays so, since clients take a closed one for whole.
    fn fail(&mut self, failure: &Failure, events: &mut String);

    fn keep_alive(&mut self, events: &mut String);

    /// See [`Wording::is_event`].
    fn is_event(_failure: &Failure) -> bool {
        false
    }
}

pub(super) struct BlockStream<W> {
    wording: W,
    open: Option<Block>,
    ended: usize,
}

impl<W: BlockWording> BlockStream<W> {
    pub(super) fn new(wording: W) -> Self {
        Self { wording, open: None, ended: 0 }
    }

    fn write(&mut self, kind: Kind, text: &str, events: &mut String) {
        if self.open.as_ref().is_some_and(|block| block.kind != kind) {
            self.end_block(events);
        }
        let block = self.open.get_or_insert_with(|| {
            let block = Block { index: self.ended, kind, text: String::new() };
            self.wording.begin_block(&block, events);
            block
        });
        block.text.push_str(text);
        self.wording.extend_block(block, text, events);
    }

    fn open_call(&self) -> Option<&Kind> {
        self.open.as_ref().map(|block| &block.kind).filter(|kind| matches!(kind, Kind::Call { .. }))
    }

    fn end_block(&mut self, events: &mut String) {
        if let Some(block) = self.open.take() {
            self.wording.end_block(&block, events);
            self.ended += 1;
        }
    }
}

impl<W: BlockWording> Wording for BlockStream<W> {
    fn open(&mut self, events: &mut String) {
        self.wording.open(events);
    }

    fn step(&mut self, step: Step, events: &mut String) {
        match step {
            Step::Reasoning(text) => self.write(Kind::Reasoning, &text, events),
            Step::Content(text) => self.write(Kind::Text, &text, events),
            Step::Call(call) => self.write(Kind::of_call(&call), &call.arguments, events),
            Step::Arguments(text) => {
                if let Some(kind) = self.open_call() {
                    self.write(kind.clone(), &text, events);
                }
            }
            Step::Done(record) => {
                // A call that was cut stays open, since clients run a closed one.
                if self.open_call().is_none() || !record.message.tool_calls.is_empty() {
                    self.end_block(events);
                }
                self.wording.close(&record, events);
            }
        }
    }

    fn fail(&mut self, failure: &Failure, events: &mut String) {
        self.wording.fail(failure, events);
    }

    fn is_event(&self, failure: &Failure) -> bool {
        W::is_event(failure)
    }

    fn keep_alive(&mut self, events: &mut String) {
        self.wording.keep_alive(events);
    }
}

/// Appends an event under the name that its `type` gives.
pub(crate) fn write_event(event: &Value, events: &mut String) {
    _ = write!(events, "event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap_or_default());
}
