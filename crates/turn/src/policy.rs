//! The operator's choices about how far repair goes.

use std::{num::NonZeroU32, str::FromStr};

use truetoken_codec::Quoting;

/// How a [`Driver`](crate::Driver) treats every turn.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Policy {
    /// Whether to mend a broken turn. If not, it ends as the model left it, with its faults in
    /// [`Record::defects`](crate::Record::defects). The history is repaired either way.
    pub recover: bool,
    /// The most tries for one turn, the first included.
    pub attempts: NonZeroU32,
    /// When a turn of reasoning alone becomes content.
    pub flush_reasoning: FlushReasoning,
    /// Whether to show a streamed turn's calls as they are written. One that has been shown cannot be tried again.
    pub stream_arguments: bool,
    /// What becomes of markers in the caller's strings, in token mode.
    pub quoting: Quoting,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            recover: true,
            attempts: const { NonZeroU32::new(3).unwrap() },
            flush_reasoning: FlushReasoning::default(),
            stream_arguments: false,
            quoting: Quoting::default(),
        }
    }
}

/// The endings after which a turn of reasoning alone becomes content.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FlushReasoning {
    pub(crate) on_stop: bool,
    pub(crate) on_length: bool,
}

impl Default for FlushReasoning {
    fn default() -> Self {
        Self { on_stop: true, on_length: false }
    }
}

/// Reads `never`, or `stop` and `length` joined by commas.
impl FromStr for FlushReasoning {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut flush = Self { on_stop: false, on_length: false };
        for ending in text.split(',').filter(|_| text != "never") {
            match ending.trim() {
                "stop" => flush.on_stop = true,
                "length" => flush.on_length = true,
                _ => return Err("choose `stop`, `stop,length` or `never`"),
            }
        }
        Ok(flush)
    }
}
