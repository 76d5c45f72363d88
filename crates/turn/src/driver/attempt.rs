//! One try at a turn, as both modes present it to the driver.

use truetoken_codec::{Faults, Parser, Reading, ToolCall};

use super::Remedy;
use crate::{Error, Extras, Output, Request, Usage};

/// A mode's side of one turn. Its first attempt has begun when it is made.
pub(crate) trait Attempts: Send + 'static {
    /// Whether a retry goes on from the earlier output, rather than writing the turn anew.
    const CONTINUES: bool;

    /// Waits for more output. Returns how the attempt ended, once it has.
    fn advance(&mut self) -> impl Future<Output = Result<Option<Ending>, Error>> + Send;

    /// The attempt so far.
    fn reading(&self) -> &Reading;

    /// The attempt's calls so far, unchecked. The last may be unfinished.
    fn calls(&self) -> impl Iterator<Item = &ToolCall>;

    /// Ends the attempt, and stops the model if it is still writing.
    fn conclude(&mut self, ending: Ending) -> Attempt;

    /// Begins the next attempt.
    fn retry(&mut self, remedy: Remedy, allowance: Allowance) -> Result<(), Error>;
}

/// The calls that a parser has read, up to the first with a defect, and then the one that it is reading.
pub(crate) fn calls_in_text(parser: &Parser) -> impl Iterator<Item = &ToolCall> {
    let closed =
        parser.reading().calls.iter().map(|reading| reading.defect.is_none().then_some(&reading.call));
    closed.chain([parser.open_call()]).map_while(|call| call)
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
    /// We did, because it repeated itself without end.
    Runaway,
}

/// A finished attempt.
pub(crate) struct Attempt {
    pub(crate) reading: Reading,
    pub(crate) ending: Ending,
    pub(crate) usage: Option<Usage>,
    pub(crate) output: Output,
    pub(crate) extras: Extras,
    /// What the mode put right, beside what the parser did.
    pub(crate) repairs: Faults,
    /// What the mode saw and no retry could mend.
    pub(crate) defects: Faults,
}

/// What differs between the requests of a turn's attempts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Allowance {
    /// What is left of the caller's limit.
    pub(crate) tokens: Option<usize>,
    pub(crate) seed: Option<i64>,
    pub(crate) stream: bool,
}

impl Allowance {
    pub(crate) fn first(request: &Request) -> Self {
        Self { tokens: request.max_tokens, seed: request.sampling.seed, stream: request.stream }
    }

    /// For the attempt after `attempts` that sampled `spent` tokens. It is not streamed, since some faults occur
    /// only in streams, and it has its own seed, which follows from the caller's.
    pub(super) fn next(request: &Request, attempts: u32, spent: usize) -> Self {
        const ODD_STRIDE: i64 = 0x2545_F491;
        let seed =
            request.sampling.seed.unwrap_or_else(rand::random).wrapping_add(ODD_STRIDE * i64::from(attempts));
        Self {
            tokens: request.max_tokens.map(|limit| limit.saturating_sub(spent)),
            // Every server takes a seed of 31 bits.
            seed: Some(seed & i64::from(i32::MAX)),
            stream: false,
        }
    }
}
