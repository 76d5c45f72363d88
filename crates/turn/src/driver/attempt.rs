//! One try at a turn, as both modes present it to the driver.

use truetoken_codec::{Faults, Parser, Reading, ToolCall};

use super::Remedy;
use crate::{Error, Extras, Output, Request, TokenCounts, Usage};

/// A mode's side of one turn. Its first attempt has begun when it is made.
pub(crate) trait Attempts: Send + 'static {
    /// Waits for more output. Returns how the attempt ended, once it has.
    fn advance(&mut self) -> impl Future<Output = Result<Option<Ending>, Error>> + Send;

    /// The attempt so far, with any prefill.
    fn reading(&self) -> &Reading;

    /// The attempt's calls so far, unchecked. The last may be unfinished.
    fn calls(&self) -> impl Iterator<Item = &ToolCall>;

    /// A copy of what the model has written in the attempt so far. Ids come without their prompt.
    fn output(&self) -> Output;

    /// What the attempt has taken of the server so far.
    fn tokens_spent(&self) -> TokenCounts;

    /// How often the turn has gone on after its server broke off.
    fn resumes(&self) -> u32 {
        0
    }

    /// Ends the attempt, and stops the model if it is still writing.
    fn conclude(&mut self, ending: Ending) -> Attempt;

    /// Begins the next attempt.
    fn retry(&mut self, remedy: Remedy, settings: AttemptSettings) -> Result<(), Error>;
}

/// The calls that a parser has read, up to the first with a defect, and then the one that it is reading.
pub(crate) fn calls_in_text(parser: &Parser) -> impl Iterator<Item = &ToolCall> {
    let calls = &parser.reading().calls;
    let sound = calls.iter().take_while(|reading| reading.defect.is_none());
    let are_all_sound = calls.iter().all(|reading| reading.defect.is_none());
    sound.map(|reading| &reading.call).chain(parser.open_call().filter(|_| are_all_sound))
}

/// What ended an attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    /// The model.
    Stop,
    /// One of the caller's stop strings.
    StopString,
    /// The token limit or the context.
    Length,
    /// A provider's filter.
    Filtered,
    /// We did, because its reasoning went in circles.
    ReasoningLoop(super::Loop),
    /// We or the server did, because it repeated itself for longer than any file does.
    Runaway,
}

impl Ending {
    /// Its name in a [`Trace`](super::Trace).
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::StopString => "stop string",
            Self::Length => "length",
            Self::Filtered => "content filter",
            Self::ReasoningLoop(_) | Self::Runaway => "repetition",
        }
    }
}

/// A finished attempt.
pub(crate) struct Attempt {
    pub(crate) reading: Reading,
    pub(crate) ending: Ending,
    /// The size of the turn, should this attempt be delivered.
    pub(crate) usage: Option<Usage>,
    /// The usage of requests that the attempt sent and did not use.
    pub(crate) discarded: Vec<Usage>,
    pub(crate) output: Output,
    /// Whether its prompt left the request's tools out.
    pub(crate) hid_tools: bool,
    pub(crate) extras: Extras,
    /// What the mode put right, beside what the parser did.
    pub(crate) repairs: Faults,
    /// What the mode saw and no retry could mend.
    pub(crate) defects: Faults,
}

/// What differs between the requests of a turn's attempts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AttemptSettings {
    /// What is left of the caller's limit.
    pub(crate) max_tokens: Option<usize>,
    pub(crate) seed: Option<i64>,
    pub(crate) stream: bool,
    /// How much the attempt before sampled, from which a retry takes its own limit.
    pub(crate) last_attempt_tokens: usize,
}

impl AttemptSettings {
    pub(crate) fn first(request: &Request) -> Self {
        Self {
            max_tokens: request.max_tokens,
            seed: request.sampling.seed,
            stream: request.stream,
            last_attempt_tokens: 0,
        }
    }

    /// For the attempt after those that sampled `earlier` tokens each.
    ///
    /// It is not streamed, since some faults occur only in streams, unless it `may_loop` and must be watched. Its seed
    /// is its own, and follows from the caller's.
    pub(super) fn for_retry(request: &Request, earlier: &[usize], may_loop: bool) -> Self {
        const ODD_STRIDE: i64 = 0x2545_F491;
        /// More than any context, and small enough to do arithmetic on.
        const MOST_TOKENS: usize = 1 << 24;

        let callers_seed = request.sampling.seed.unwrap_or_else(rand::random);
        let seed = callers_seed.wrapping_add(ODD_STRIDE.wrapping_mul(earlier.len() as i64));
        let spent = earlier.iter().copied().fold(0, usize::saturating_add);
        Self {
            max_tokens: request.max_tokens.map(|limit| limit.saturating_sub(spent)),
            // Every server takes a seed of 31 bits.
            seed: Some(seed & i64::from(i32::MAX)),
            stream: may_loop,
            last_attempt_tokens: earlier.last().map_or(0, |&tokens| tokens.min(MOST_TOKENS)),
        }
    }
}
