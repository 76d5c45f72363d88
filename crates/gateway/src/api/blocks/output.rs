//! Cuts a turn into blocks, and sees to it that a stream ends each before it begins the next.

use std::fmt::Write;

use serde_json::Value;
use truetoken_codec::{Message, ToolCall};
use truetoken_turn::{Event, Record};

use crate::{failure::Failure, stream::StreamEncoder};

#[derive(Clone, PartialEq)]
pub(crate) enum BlockKind {
    Reasoning,
    Text,
    Call { id: String, name: String },
}

impl BlockKind {
    fn of_call(call: &ToolCall) -> Self {
        Self::Call { id: call.id.clone(), name: call.name.clone() }
    }
}

pub(crate) struct Block {
    /// Its place in the turn.
    pub(crate) index: usize,
    pub(crate) kind: BlockKind,
    /// The reasoning, the answer or the arguments, as far as they have been sent.
    pub(crate) text: String,
}

impl Block {
    /// The blocks of a whole turn.
    pub(crate) fn all_of(turn: &Message) -> Vec<Self> {
        let mut blocks = Vec::new();
        if let Some(reasoning) = turn.reasoning.clone().filter(|text| !text.is_empty()) {
            blocks.push(Self { index: blocks.len(), kind: BlockKind::Reasoning, text: reasoning });
        }
        let text = turn.text();
        if !text.is_empty() {
            blocks.push(Self { index: blocks.len(), kind: BlockKind::Text, text });
        }
        for call in &turn.tool_calls {
            blocks.push(Self {
                index: blocks.len(),
                kind: BlockKind::of_call(call),
                text: call.arguments.clone(),
            });
        }
        blocks
    }
}

/// How an API encodes a stream of blocks. Each method appends whole server-sent events to `out`.
pub(crate) trait BlockEncoder: Send + 'static {
    fn open(&mut self, prompt_tokens: Option<usize>, out: &mut String);

    /// Whether the answer's block can end only after [`Self::read_record`]. The calls after it then wait as well.
    fn ends_answer_with_record(&self) -> bool {
        false
    }

    /// Comes before the last block ends.
    fn read_record(&mut self, _record: &Record) {}

    fn begin_block(&mut self, block: &Block, out: &mut String);

    fn extend_block(&mut self, block: &Block, more: &str, out: &mut String);

    fn end_block(&mut self, block: &Block, out: &mut String);

    fn close(&mut self, record: &Record, out: &mut String);

    /// Ends the stream. A block that is open stays so, since clients take a closed one for whole.
    fn fail(&mut self, failure: &Failure, out: &mut String);

    fn keep_alive(&mut self, out: &mut String);

    /// See [`StreamEncoder::reports_in_stream`].
    fn reports_in_stream(_failure: &Failure) -> bool {
        false
    }
}

/// Turns the events of a turn into the beginnings, deltas and ends of blocks.
pub(crate) struct BlockStream<E> {
    encoder: E,
    open_block: Option<Block>,
    blocks_ended: usize,
    /// See [`BlockEncoder::ends_answer_with_record`].
    held_events: Vec<Event>,
}

impl<E: BlockEncoder> BlockStream<E> {
    pub(crate) fn new(encoder: E) -> Self {
        Self { encoder, open_block: None, blocks_ended: 0, held_events: Vec::new() }
    }

    fn must_hold(&self, event: &Event) -> bool {
        let is_in_answer = self.open_block.as_ref().is_some_and(|block| block.kind == BlockKind::Text);
        is_in_answer && self.encoder.ends_answer_with_record() && !matches!(event, Event::Content(_))
    }

    fn write_step(&mut self, event: Event, out: &mut String) {
        match event {
            Event::Reasoning(text) => self.write(BlockKind::Reasoning, &text, out),
            Event::Content(text) => self.write(BlockKind::Text, &text, out),
            Event::Call(call) => self.write(BlockKind::of_call(&call), &call.arguments, out),
            Event::Arguments(text) => {
                if let Some(kind) = self.open_call() {
                    self.write(kind.clone(), &text, out);
                }
            }
            _ => {}
        }
    }

    fn finish(&mut self, record: &Record, out: &mut String) {
        self.encoder.read_record(record);
        for event in std::mem::take(&mut self.held_events) {
            self.write_step(event, out);
        }
        // A call that was cut stays open, since clients run a closed one.
        if self.open_call().is_none() || !record.message.tool_calls.is_empty() {
            self.end_block(out);
        }
        self.encoder.close(record, out);
    }

    fn write(&mut self, kind: BlockKind, text: &str, out: &mut String) {
        if self.open_block.as_ref().is_some_and(|block| block.kind != kind) {
            self.end_block(out);
        }
        let block = self.open_block.get_or_insert_with(|| {
            let block = Block { index: self.blocks_ended, kind, text: String::new() };
            self.encoder.begin_block(&block, out);
            block
        });
        block.text.push_str(text);
        self.encoder.extend_block(block, text, out);
    }

    fn open_call(&self) -> Option<&BlockKind> {
        self.open_block
            .as_ref()
            .map(|block| &block.kind)
            .filter(|kind| matches!(kind, BlockKind::Call { .. }))
    }

    fn end_block(&mut self, out: &mut String) {
        if let Some(block) = self.open_block.take() {
            self.encoder.end_block(&block, out);
            self.blocks_ended += 1;
        }
    }
}

impl<E: BlockEncoder> StreamEncoder for BlockStream<E> {
    fn open(&mut self, prompt_tokens: Option<usize>, out: &mut String) {
        self.encoder.open(prompt_tokens, out);
    }

    fn encode(&mut self, event: Event, out: &mut String) {
        match event {
            Event::Done(record) => self.finish(&record, out),
            event if self.must_hold(&event) => self.held_events.push(event),
            event => self.write_step(event, out),
        }
    }

    fn fail(&mut self, failure: &Failure, out: &mut String) {
        self.encoder.fail(failure, out);
    }

    fn reports_in_stream(&self, failure: &Failure) -> bool {
        E::reports_in_stream(failure)
    }

    fn keep_alive(&mut self, out: &mut String) {
        self.encoder.keep_alive(out);
    }
}

/// Appends an event under the name that its `type` gives.
pub(crate) fn write_event(event: &Value, out: &mut String) {
    _ = write!(out, "event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap_or_default());
}
