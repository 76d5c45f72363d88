//! What we learn of a server from its replies, so that later turns need not find it out again.

use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use truetoken_codec::Start;

/// The most models to keep notes on. Callers choose the names, and a server may answer to any.
const MOST_MODELS: usize = 1024;
/// Less than vLLM takes to restart with its parser, which under `none` would swallow the calls.
const PARSER_RECHECK: Duration = Duration::from_secs(10);

/// What is known of one model on one server.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Habit {
    /// Where its `content` begins when it thinks: inside the reasoning, if the server has no parser for that.
    pub(super) start: Option<Start>,
    /// The field that its reasoning arrives in, which is also the one that it reads.
    pub(super) reasoning_field: Option<&'static str>,
    /// vLLM without its parser flags refuses tools unless `tool_choice` is `none`, and then leaks the calls.
    pub(super) lacks_call_parser: bool,
    pub(super) refuses_stream_options: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Habits(Mutex<HashMap<String, (Habit, Instant)>>);

impl Habits {
    pub(super) fn of(&self, model: &str) -> Habit {
        let Some(&(habit, learnt)) = self.lock().get(model) else { return Habit::default() };
        Habit { lacks_call_parser: habit.lacks_call_parser && learnt.elapsed() < PARSER_RECHECK, ..habit }
    }

    pub(super) fn learn(&self, model: &str, habit: Habit) {
        let mut habits = self.lock();
        if habits.len() >= MOST_MODELS {
            habits.clear();
        }
        habits.insert(model.into(), (habit, Instant::now()));
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<String, (Habit, Instant)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
