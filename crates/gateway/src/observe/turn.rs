//! A turn in progress, whose end is logged and counted whatever it is.

use futures_util::StreamExt;
use truetoken_turn::{Error, ErrorKind, Event, Events, Record, TurnLog};

use super::RequestTracker;
use crate::failure::Failure;

/// Dropping it stops the model.
pub(crate) struct ObservedTurn {
    events: Events,
    tracker: RequestTracker,
    has_ended: bool,
}

impl ObservedTurn {
    pub(crate) fn new(events: Events, tracker: RequestTracker) -> Self {
        tracker.metrics().count_attempts(1);
        Self { events, tracker, has_ended: false }
    }

    /// The next event. It is cancel safe, and must not be called after the last event or a failure.
    pub(crate) async fn next(&mut self) -> Result<Event, Failure> {
        let event = self.events.next().await;
        match event.unwrap_or_else(|| Err(Error::new(ErrorKind::Broken, "the turn ended without a result"))) {
            Ok(Event::Done(record)) => {
                self.end(Some(&record));
                self.tracker.note_delivered(&record);
                Ok(Event::Done(record))
            }
            Ok(event) => {
                self.tracker.note_output(&event);
                Ok(event)
            }
            Err(error) => {
                self.end(None);
                Err(self.tracker.fail(error))
            }
        }
    }

    /// The whole turn, for a client that does not stream.
    pub(crate) async fn record(&mut self) -> Result<Record, Failure> {
        loop {
            if let Event::Done(record) = self.next().await? {
                return Ok(*record);
            }
        }
    }

    pub(crate) fn log(&self) -> TurnLog {
        self.events.log()
    }

    fn end(&mut self, delivered: Option<&Record>) {
        self.has_ended = true;
        self.tracker.note_attempts(&self.events.stop(), delivered);
    }
}

impl Drop for ObservedTurn {
    fn drop(&mut self) {
        if !self.has_ended {
            self.end(None);
        }
    }
}
