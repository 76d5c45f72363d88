//! Puts an answer on the wire, piece by piece, and notices a client that leaves before its end.

use std::future::pending;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::response::Response;
use serde_json::Value;
use tokio::time::sleep;

use super::reply::Output;
use super::wire::PlannedDamage;
use super::{Damage, Fault, Reply, Request, Server};

const EVENT_STREAM: &str = "text/event-stream";
/// About what HTTP adds to a response, and to each piece of its body.
const HEAD_BYTES: usize = 130;
const FRAMING_BYTES: usize = 7;
static FLOOD: [u8; 1 << 18] = [b'x'; _];

pub(super) struct Delivery {
    status: u16,
    content_type: &'static str,
    pieces: Vec<Vec<u8>>,
}

impl Delivery {
    pub(super) fn bytes(status: u16, content_type: &'static str, pieces: Vec<Vec<u8>>) -> Self {
        Self { status, content_type, pieces }
    }

    pub(super) fn json(status: u16, body: &Value) -> Self {
        Self::bytes(status, "application/json", vec![body.to_string().into()])
    }

    /// An error status, with a body of the server's own shape.
    pub(super) fn error(request: &Request, status: u16, message: &str) -> Self {
        Self::json(status, &request.server.error(&request.route, status, message))
    }

    pub(super) fn events(events: impl IntoIterator<Item = Value>) -> Self {
        Self::bytes(
            200,
            EVENT_STREAM,
            events.into_iter().map(|event| format!("data: {event}\n\n").into()).collect(),
        )
    }

    pub(super) fn after_comment(mut self, comment: &str) -> Self {
        self.pieces.insert(0, format!(": {comment}\n\n").into());
        self
    }

    pub(super) fn done(mut self) -> Self {
        self.pieces.push("data: [DONE]\n\n".into());
        self
    }

    /// The stream of `events` and then `ending`, or whatever the reply's fault puts in place of that.
    pub(super) fn stream(
        request: &Request,
        reply: &Reply,
        mut events: Vec<Value>,
        ending: Vec<Value>,
    ) -> Self {
        let is_llama = request.server == Server::LlamaCpp;
        let says_done = match &reply.fault {
            Some(Fault::Stall | Fault::Cut | Fault::Close) => false,
            Some(Fault::Error(message)) => {
                events.push(request.server.error_event(&request.route, 500, message));
                !is_llama
            }
            Some(Fault::Abort) | None => {
                events.extend(ending);
                !is_llama || request.is_chat()
            }
        };
        if says_done { Self::events(events).done() } else { Self::events(events) }
    }

    /// The unstreamed `body`, or whatever the reply's fault leaves of it.
    pub(super) fn whole(request: &Request, reply: &Reply, body: &Value) -> Self {
        let mut whole = Self::json(200, body);
        match &reply.fault {
            Some(Fault::Stall | Fault::Cut | Fault::Close) => {
                whole.pieces[0].truncate(body.to_string().len() / 2)
            }
            Some(Fault::Error(message)) => {
                let status = if request.server == Server::OpenRouter { 200 } else { 500 };
                whole = Self::json(status, &request.server.error(&request.route, 500, message));
            }
            Some(Fault::Abort) | None => {}
        }
        whole
    }

    /// Does a reply's damage to the body, or leaves it to the connection.
    pub(super) fn damaged(mut self, reply: &Reply, planned: &PlannedDamage) -> Self {
        let Some((damage, place)) = reply.damage else { return self };
        let length = self.pieces.iter().map(Vec::len).sum::<usize>();
        if let Damage::Reset | Damage::HangUp | Damage::Silence = damage {
            let on_the_wire = HEAD_BYTES + length + FRAMING_BYTES * self.pieces.len();
            planned.set((on_the_wire as f64 * place) as usize, damage);
            return self;
        }
        let mut piece = 0;
        let mut at = (length as f64 * place) as usize;
        while at > self.pieces[piece].len() {
            at -= self.pieces[piece].len();
            piece += 1;
        }
        if let Damage::Garbage(garbage) = damage {
            self.pieces[piece].splice(at..at, garbage.iter().copied());
        } else {
            self.pieces[piece].truncate(at);
            self.pieces.truncate(piece + 1);
        }
        self
    }

    /// The response, all at once.
    pub(super) fn now(self) -> Response {
        self.head().body(self.pieces.concat().into()).expect("a valid head")
    }

    /// The response, at the reply's pace. `hang_ups` goes up by one if the client does not wait for all of it.
    pub(super) async fn send(self, reply: Reply, hang_ups: Arc<AtomicUsize>) -> Response {
        let mut guard = HangUpGuard(Some(hang_ups));
        pause(reply.delay).await;
        if self.content_type != EVENT_STREAM && matches!(reply.fault, Some(Fault::Stall)) {
            pending::<()>().await;
        }
        let mut head = self.head();
        for (name, value) in &reply.headers {
            head = head.header(name, value);
        }
        let body = async_stream::stream! {
            let half = self.pieces.len() / 2;
            for (number, piece) in self.pieces.into_iter().enumerate() {
                if let Some(gate) = reply.gate.as_ref().filter(|_| number == half) {
                    gate.pass().await;
                }
                pause(reply.pace).await;
                yield Ok(Bytes::from(piece));
            }
            if let Output::Endless(event) = reply.output {
                for number in 0.. {
                    yield Ok(event(number).into());
                }
            }
            while let Some((Damage::Flood, _)) = reply.damage {
                yield Ok(Bytes::from_static(&FLOOD));
            }
            if let Some(Fault::Stall) = reply.fault {
                pending::<()>().await;
            }
            guard.disarm();
            if let Some(Fault::Cut) = reply.fault {
                // Gives hyper time to flush; it discards its buffer when a body fails.
                sleep(Duration::from_millis(20)).await;
                yield Err(io::Error::other("scripted cut"));
            }
        };
        head.body(Body::from_stream(body)).expect("a valid head")
    }

    fn head(&self) -> axum::http::response::Builder {
        Response::builder().status(self.status).header("content-type", self.content_type)
    }
}

/// A sleep of zero would still wait for the timer's next tick.
async fn pause(time: Duration) {
    if !time.is_zero() {
        sleep(time).await;
    }
}

/// Counts a hang-up if it is dropped before the client was served.
struct HangUpGuard(Option<Arc<AtomicUsize>>);

impl HangUpGuard {
    fn disarm(&mut self) {
        self.0 = None;
    }
}

impl Drop for HangUpGuard {
    fn drop(&mut self) {
        if let Some(hang_ups) = &self.0 {
            hang_ups.fetch_add(1, Ordering::SeqCst);
        }
    }
}
