//! The life of a request for a turn, top to bottom, whichever API it came by.

use std::sync::Arc;

use axum::{
    Json,
    body::Body,
    extract::State,
    http::HeaderMap,
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, stream::BoxStream};
use truetoken_codec::{FaultKind, Faults};
use truetoken_turn::{Driver, Error, ErrorKind, Event, Record, Request};

use crate::{
    Gateway,
    access::Caller,
    api::{Api, CountsTokens},
    body,
    failure::Failure,
    ids::CallIds,
    observe::RequestTracker,
    pass_through, stream,
};

/// Runs a turn.
pub(crate) async fn answer<A: Api>(
    State(gateway): State<Arc<Gateway>>,
    headers: HeaderMap,
    body: Body,
) -> Response {
    try_answer::<A>(gateway, &headers, body).await.unwrap_or_else(refuse::<A>)
}

/// Counts the tokens of the prompt that [`answer`] would send.
pub(crate) async fn count_tokens<A: CountsTokens>(
    State(gateway): State<Arc<Gateway>>,
    headers: HeaderMap,
    body: Body,
) -> Response {
    try_count_tokens::<A>(&gateway, &headers, body).await.unwrap_or_else(refuse::<A>)
}

fn refuse<A: Api>(failure: Failure) -> Response {
    failure.respond(A::error_json(&failure))
}

/// A request that is ready for its driver.
struct Prepared<A: Api> {
    tracker: RequestTracker,
    caller: Caller,
    driver: Driver,
    request: Request,
    repairs: Faults,
    reply_options: A::ReplyOptions,
}

async fn prepare<A: Api>(
    gateway: &Arc<Gateway>,
    headers: &HeaderMap,
    body: Body,
) -> Result<Prepared<A>, Failure> {
    // Admit it.
    let mut tracker = RequestTracker::admit(gateway, A::NAME, headers)?;

    // Read it.
    let parsed = body::read_json(gateway, body, A::read).await;
    let (parsed, mut memory) = parsed.map_err(|failure| tracker.refuse(failure))?;
    let mut request = parsed.request;
    let mut repairs = parsed.repairs;
    request.id = Some(tracker.request_id());

    // Name its caller.
    let caller = Caller::identify(gateway, headers, parsed.user.as_deref());

    // Get its driver.
    let driver = gateway.link.driver().await.map_err(|error| tracker.fail(error))?;
    tracker.set_mode(driver.mode_for(&request).ok());

    // Give back the reasoning that the client dropped.
    let restored = gateway.memory.restore(caller.id(), &mut request.conversation.messages, &mut memory);
    if restored.map_err(|failure| tracker.refuse(failure))? {
        repairs.note(FaultKind::ReasoningHistory, "the client had dropped reasoning");
    }
    request.tether = Some(Arc::new(memory));

    Ok(Prepared { tracker, caller, driver, request, repairs, reply_options: parsed.reply_options })
}

async fn try_answer<A: Api>(
    gateway: Arc<Gateway>,
    headers: &HeaderMap,
    body: Body,
) -> Result<Response, Failure> {
    let Prepared { mut tracker, caller, driver, request, repairs, reply_options } =
        prepare::<A>(&gateway, headers, body).await?;

    // Run it.
    driver.mode_for(&request).map_err(|error| tracker.fail(error))?;
    pass_through::check_chat_fields(&driver, &request.extra).map_err(|failure| tracker.refuse(failure))?;
    if let Some(field) = driver.beyond_token_mode(&request) {
        tracker.note_chat_fallback(&field);
    }
    let model = driver.model().or(request.model.as_deref()).unwrap_or_default().to_owned();
    let is_streamed = request.stream;
    let keep_alive = gateway.settings.keep_alive;
    tracker.note_attempt();
    let turn = Turn {
        events: driver.run(request),
        gateway,
        tracker,
        caller,
        repairs,
        call_ids: CallIds::default(),
        finished: None,
    };

    // Encode it. `Turn::finish` observes it as the last event passes.
    if is_streamed {
        stream::respond(turn, A::stream_encoder(reply_options, &model), keep_alive).await
    } else {
        let record = turn.into_record().await?;
        Ok(A::whole_reply(reply_options, &model, record))
    }
}

async fn try_count_tokens<A: CountsTokens>(
    gateway: &Arc<Gateway>,
    headers: &HeaderMap,
    body: Body,
) -> Result<Response, Failure> {
    let Prepared { mut tracker, driver, request, .. } = prepare::<A>(gateway, headers, body).await?;
    let tokens = driver.count_prompt(request).await.map_err(|error| tracker.fail(error))?;
    tracker.note_counted();
    Ok(Json(A::token_count_json(tokens)).into_response())
}

/// A turn in progress, as its client sees it. Dropping it stops the model.
pub(crate) struct Turn {
    events: BoxStream<'static, Result<Event, Error>>,
    gateway: Arc<Gateway>,
    tracker: RequestTracker,
    caller: Caller,
    /// What was put right before the driver got the request.
    repairs: Faults,
    call_ids: CallIds,
    /// The finished turn, while its calls are being sent.
    finished: Option<Box<Record>>,
}

impl Turn {
    /// The next event for the client. Every call comes as an [`Event::Call`] before [`Event::Done`], under the id
    /// that it has in the record.
    ///
    /// It is cancel safe, and must not be called after the last event or a failure.
    pub(crate) async fn next(&mut self) -> Result<Event, Failure> {
        loop {
            if let Some(record) = self.finished.take() {
                let Some(call) = self.call_ids.next_unsent(&record.message) else {
                    return Ok(Event::Done(record));
                };
                self.finished = Some(record);
                return Ok(Event::Call(call));
            }
            match self.events.next().await {
                Some(Ok(Event::Call(call))) => return Ok(Event::Call(self.call_ids.assign(call))),
                Some(Ok(Event::Retrying(_))) => self.tracker.note_attempt(),
                Some(Ok(Event::Done(record))) => self.finish(record),
                Some(Ok(event)) => return Ok(event),
                Some(Err(error)) => return Err(self.fail(error)),
                None => {
                    return Err(self.fail(Error::new(ErrorKind::Broken, "the turn ended without a result")));
                }
            }
        }
    }

    /// The whole turn, for a client that does not stream.
    async fn into_record(mut self) -> Result<Record, Failure> {
        loop {
            if let Event::Done(record) = self.next().await? {
                return Ok(*record);
            }
        }
    }

    fn finish(&mut self, mut record: Box<Record>) {
        self.gateway.link.observe(None);
        record.repairs.extend(self.repairs.iter().copied());
        // The observer gets the model's own call ids, and the client and the memory get ours.
        self.tracker.note_delivered(&record);
        self.call_ids.assign_all(&mut record.message);
        self.gateway.memory.remember(self.caller.id(), &record.message);
        self.finished = Some(record);
    }

    fn fail(&mut self, error: Error) -> Failure {
        self.gateway.link.observe(Some(&error));
        self.tracker.fail(error)
    }
}
