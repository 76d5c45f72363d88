//! The life of a request for a turn, top to bottom, whichever API it came by.

use std::sync::Arc;

use axum::{
    Json,
    body::Body,
    extract::State,
    http::{HeaderMap, HeaderName, HeaderValue},
    response::{IntoResponse, Response},
};
use truetoken_turn::{Driver, Plan, Route, Session};

use crate::{
    Gateway,
    access::Caller,
    api::{Api, CountsTokens},
    body,
    failure::Failure,
    models,
    observe::{ObservedTurn, RequestTracker},
    pass_through, session_key, stream,
};

/// Says why a request went by chat mode, where the gateway has token mode.
const FALLBACK_HEADER: HeaderName = HeaderName::from_static("x-truetoken-fallback");

/// A request that is ready to be run.
struct Planned<A: Api> {
    tracker: RequestTracker,
    driver: Driver,
    plan: Plan,
    session: Session,
    reply_options: A::ReplyOptions,
}

#[derive(PartialEq, Eq)]
enum Purpose {
    Answer,
    CountTokens,
}

async fn plan<A: Api>(
    gateway: &Arc<Gateway>,
    purpose: Purpose,
    headers: &HeaderMap,
    body: Body,
) -> Result<Planned<A>, Failure> {
    // 1. Admit the request, and have its API read it.
    let mut tracker = RequestTracker::admit(gateway, A::NAME, headers)?;
    if purpose == Purpose::Answer {
        tracker.begin_recording::<A>();
    }
    let upload = body::read(gateway, body).await.map_err(|failure| tracker.refuse(failure))?;
    tracker.record(|recording| recording.note_body(&upload.bytes));
    let parsed = body::read_json(upload, A::read).await;
    let (parsed, mut memory) = parsed.map_err(|failure| tracker.refuse(failure))?;
    let mut request = parsed.request;
    request.id = Some(tracker.request_id());

    // 2. Name its caller, whose session may add to its history.
    let caller = Caller::identify(gateway, headers, parsed.user.as_deref());
    let session = gateway.sessions.session(caller.id());
    let restored_bytes = session.restorable_bytes(&request.conversation.messages);
    memory.add_text(restored_bytes).map_err(|failure| tracker.refuse(failure))?;
    request.session_key = Some(session_key::of(headers, &request.conversation.messages));
    request.memory_guard = Some(Arc::new(memory));
    tracker.record(|recording| recording.note_request(&request, headers, caller, parsed.user.as_deref()));

    // 3. Settle its model and its route.
    let model =
        models::find(&gateway.models, request.model.as_deref()).map_err(|failure| tracker.refuse(failure))?;
    tracker.note_model(model);
    if purpose == Purpose::Answer {
        tracker.note_conversation(&request.conversation);
    }
    if let Some(naming) = &gateway.models[model].naming {
        request.model = Some(naming.upstream_name.clone());
    }
    let driver = gateway.models[model].driver.clone();
    let mut plan = driver.plan(request).await.map_err(|error| tracker.fail(error))?;
    tracker.note_plan(&plan);
    tracker.record(|recording| recording.note_plan(&mut plan));
    pass_through::check_token_ids(plan.model(), &parsed.token_ids)
        .map_err(|failure| tracker.refuse(failure))?;

    Ok(Planned { tracker, driver, plan, session, reply_options: parsed.reply_options })
}

async fn run<A: Api>(gateway: &Gateway, planned: Planned<A>) -> Result<Response, Failure> {
    let Planned { tracker, driver, plan, session, reply_options } = planned;
    let model = plan.model().name().to_owned();
    let is_streamed = plan.request().stream;

    // 4. The driver repairs the history, generates, checks and recovers. The tracker logs and counts the outcome.
    let mut turn = ObservedTurn::new(driver.run(plan, Some(session)), tracker);

    // 5. The API encodes the turn.
    if is_streamed {
        let first = stream::first_event(&mut turn, gateway.settings.keep_alive).await;
        let route = turn.log().route;
        let encoder = A::stream_encoder(reply_options, &model);
        Ok(with_route(stream::respond(first, turn, encoder, gateway.settings.keep_alive)?, &route))
    } else {
        let record = turn.record().await?;
        Ok(with_route(A::whole_reply(reply_options, &model, record), &turn.log().route))
    }
}

/// Runs a turn.
pub(crate) async fn answer<A: Api>(
    State(gateway): State<Arc<Gateway>>,
    headers: HeaderMap,
    body: Body,
) -> Response {
    let outcome = match plan::<A>(&gateway, Purpose::Answer, &headers, body).await {
        Ok(planned) => run(&gateway, planned).await,
        Err(failure) => Err(failure),
    };
    outcome.unwrap_or_else(refuse::<A>)
}

/// Counts the tokens of the prompt that [`answer`] would send.
pub(crate) async fn count_tokens<A: CountsTokens>(
    State(gateway): State<Arc<Gateway>>,
    headers: HeaderMap,
    body: Body,
) -> Response {
    let planned = plan::<A>(&gateway, Purpose::CountTokens, &headers, body).await;
    let Planned { mut tracker, driver, plan, session, .. } = match planned {
        Ok(planned) => planned,
        Err(failure) => return refuse::<A>(failure),
    };
    match driver.count_prompt(plan, Some(session)).await {
        Ok(tokens) => {
            tracker.note_counted();
            Json(A::token_count_json(tokens)).into_response()
        }
        Err(error) => refuse::<A>(tracker.fail(error)),
    }
}

fn refuse<A: Api>(failure: Failure) -> Response {
    failure.respond(A::error_json(&failure))
}

fn with_route(mut response: Response, route: &Route) -> Response {
    if let Route::Fallback(fallback) = route
        && let Ok(reason) = HeaderValue::try_from(fallback.to_string())
    {
        response.headers_mut().insert(FALLBACK_HEADER, reason);
    }
    response
}
