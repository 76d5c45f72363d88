//! What we learn of a server from its replies, so that later turns need not find it out again.

use std::{
    num::NonZeroUsize,
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use lru::LruCache;
use truetoken_codec::Start;

/// The most models to keep notes on. Callers choose the names, and a server may answer to any.
const MOST_MODELS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
/// Less than vLLM takes to restart with its parser, which under `none` would swallow the calls.
const PARSER_RECHECK: Duration = Duration::from_secs(10);

/// What is known of one model on one server.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Quirks {
    /// Where its `content` begins when it thinks: inside the reasoning, if the server has no parser for that.
    pub(super) start: Option<Start>,
    /// The field that its reasoning arrives in, which is also the one that it reads.
    pub(super) reasoning_field: Option<&'static str>,
    /// vLLM without its parser flags refuses tools unless `tool_choice` is `none`, and then leaks the calls.
    pub(super) lacks_call_parser: bool,
    pub(super) needs_simple_schemas: bool,
    pub(super) refuses_stream_options: bool,
    pub(super) refuses_thinking_budget: bool,
    /// Holds for one turn only, since another effort may be taken.
    pub(super) refuses_effort: bool,
    pub(crate) refuses_images: bool,
}

/// The [`Quirks`] of each model on one server.
#[derive(Debug)]
pub(crate) struct LearnedQuirks(Mutex<LruCache<String, Learned>>);

#[derive(Debug)]
struct Learned {
    quirks: Quirks,
    at: Instant,
}

impl Default for LearnedQuirks {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(MOST_MODELS)))
    }
}

impl LearnedQuirks {
    pub(crate) fn of(&self, model: &str) -> Quirks {
        let mut models = self.lock();
        let Some(Learned { quirks, at }) = models.get(model) else { return Quirks::default() };
        Quirks { lacks_call_parser: quirks.lacks_call_parser && at.elapsed() < PARSER_RECHECK, ..*quirks }
    }

    pub(crate) fn learn(&self, model: &str, quirks: Quirks) {
        let quirks = Quirks { refuses_effort: false, ..quirks };
        self.lock().put(model.into(), Learned { quirks, at: Instant::now() });
    }

    pub(crate) fn learn_that_images_are_refused(&self, model: &str) {
        self.learn(model, Quirks { refuses_images: true, ..self.of(model) });
    }

    fn lock(&self) -> MutexGuard<'_, LruCache<String, Learned>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
