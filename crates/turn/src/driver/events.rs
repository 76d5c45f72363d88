//! A turn in progress, as its caller holds it.

use std::{
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    task::{Context, Poll},
};

use futures_util::{Stream, StreamExt, stream::BoxStream};

use crate::{Error, Event, Record, Route, TurnLog};

/// A turn's events, which end after [`Event::Done`] or an error. Nothing happens unless it is polled, and dropping
/// it stops the model.
pub struct Events {
    pub(super) stream: BoxStream<'static, Result<Event, Error>>,
    pub(super) log: SharedLog,
}

impl Events {
    /// How the turn has gone so far.
    pub fn log(&self) -> TurnLog {
        self.log.lock().clone()
    }

    /// Stops the model if it is still writing, and tells how the turn went, with the attempt that was cut short.
    pub fn stop(&mut self) -> TurnLog {
        self.stream = futures_util::stream::empty().boxed();
        self.log()
    }

    /// Runs the turn for its record alone.
    pub async fn into_record(mut self) -> Result<Record, Error> {
        loop {
            if let Event::Done(record) = self.next().await.ok_or_else(Error::broke_off)?? {
                return Ok(*record);
            }
        }
    }
}

impl Stream for Events {
    type Item = Result<Event, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.stream.poll_next_unpin(context)
    }
}

/// The log that a turn writes and its caller reads.
#[derive(Clone)]
pub(super) struct SharedLog(Arc<Mutex<TurnLog>>);

impl SharedLog {
    pub(super) fn new(route: Route) -> Self {
        Self(Arc::new(Mutex::new(TurnLog {
            route,
            prompt_tokens: None,
            extends_stream: None,
            attempts: Vec::new(),
            resumes: 0,
        })))
    }

    pub(super) fn note_prompt(&self, tokens: usize, extends_stream: Option<bool>) {
        let mut log = self.lock();
        log.prompt_tokens = Some(tokens);
        log.extends_stream = extends_stream;
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, TurnLog> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
