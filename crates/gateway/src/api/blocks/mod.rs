//! What Messages and Responses share. Both list a conversation as typed blocks, and stream a turn block by block.

mod history;
mod output;
mod toolbox;

use std::sync::Arc;

use axum::{
    Json,
    body::Body,
    extract::State,
    http::{HeaderMap, Uri},
    response::{IntoResponse, Response},
};
use serde_json::{Value, json};
use truetoken_turn::Request;

use self::output::BlockStream;
pub(super) use self::{
    history::{History, arguments_text, check_content, image, read_blocks},
    output::{Block, BlockWording, Kind, write_event},
    toolbox::{Declaration, Toolbox},
};
use super::{options, refuse};
use crate::{Gateway, access, body::Fields, failure::Failure, stream, turn::Ticket};

pub(crate) trait Api: 'static {
    /// Its label in logs and metrics.
    const NAME: &str;
    /// What a request says about the form of its reply.
    type Form: Send;

    fn read(fields: Fields) -> Result<Asked<Self::Form>, Failure>;

    fn reply(form: Self::Form, model: &str) -> impl BlockWording;

    /// The reply to a request for the length of a prompt.
    fn counted(tokens: usize) -> Value;
}

pub(crate) struct Asked<Form> {
    pub(super) request: Request,
    /// Whom the client says that it asks for.
    pub(super) user: Option<String>,
    pub(super) form: Form,
}

/// Runs a turn.
pub(crate) async fn answer<A: Api>(
    State(gateway): State<Arc<Gateway>>,
    uri: Uri,
    headers: HeaderMap,
    body: Body,
) -> Response {
    let answer = async {
        let (ticket, Asked { request, form, .. }, caller) = admit::<A>(&gateway, &headers, body).await?;
        let is_streamed = request.stream;
        let turn = ticket.start(request, caller).await?;
        let reply = A::reply(form, &turn.model);
        if is_streamed {
            stream::respond(turn, BlockStream::new(reply), gateway.settings.keep_alive).await
        } else {
            Ok(reply.whole(&turn.into_record().await?))
        }
    };
    answer.await.unwrap_or_else(|failure| refuse(uri.path(), &failure))
}

/// Counts the tokens of a turn's prompt.
pub(crate) async fn count<A: Api>(
    State(gateway): State<Arc<Gateway>>,
    uri: Uri,
    headers: HeaderMap,
    body: Body,
) -> Response {
    let count = async {
        let (ticket, asked, caller) = admit::<A>(&gateway, &headers, body).await?;
        Ok(Json(A::counted(ticket.count(asked.request, caller).await?)).into_response())
    };
    count.await.unwrap_or_else(|failure| refuse(uri.path(), &failure))
}

async fn admit<A: Api>(
    gateway: &Arc<Gateway>,
    headers: &HeaderMap,
    body: Body,
) -> Result<(Ticket, Asked<A::Form>, u64), Failure> {
    let mut ticket = Ticket::take(gateway, A::NAME, headers)?;
    let asked = ticket.read(body, A::read).await?;
    let caller = access::caller(gateway, headers, asked.user.as_deref());
    Ok((ticket, asked, caller))
}

/// Refuses the first of these fields that asks for something. Each comes with what to do instead.
pub(super) fn refuse_unserved(fields: &Fields, unserved: &[(&str, &str)]) -> Result<(), Failure> {
    let asks_nothing = [json!(false), json!(0), json!(""), json!([])];
    let is_asked = |name: &str| fields.0.get(name).is_some_and(|value| !asks_nothing.contains(value));
    match unserved.iter().find(|(name, _)| is_asked(name)) {
        Some((name, advice)) => Err(Failure::invalid(*name, format!("is not served; {advice}"))),
        None => Ok(()),
    }
}

/// Starts a request with the options that both APIs spell alike.
pub(super) fn read_options(fields: &mut Fields, keeps_reasoning: bool) -> Result<Request, Failure> {
    let mut request = Request::default();
    request.model = options::read_model(fields)?;
    request.sampling = options::read_sampling(fields)?;
    request.stream = fields.take_flag("stream")?.unwrap_or(false);
    options::read_thinking(fields, &mut request.conversation)?;
    let (thinking, variables) = (request.conversation.thinking, &mut request.conversation.variables);
    if keeps_reasoning {
        variables.entry("preserve_thinking").or_insert(true.into());
    }
    // A server of unknown dialect is likelier to take the standard field than template variables.
    if let Some(effort) = variables.get("reasoning_effort").filter(|_| thinking != Some(false)) {
        request.as_written.insert("reasoning_effort".into(), effort.clone());
    }
    Ok(request)
}

/// Reads the format of an answer, as the chat API's `response_format`.
pub(super) fn read_format(mut format: Fields) -> Result<Value, Failure> {
    match format.require_string("type")?.as_str() {
        kind @ ("text" | "json_object") => Ok(json!({"type": kind})),
        "json_schema" if format.0.get("schema").is_some_and(Value::is_object) => {
            format.0.entry("name").or_insert("answer".into());
            Ok(json!({"type": "json_schema", "json_schema": format.0}))
        }
        "json_schema" => Err(Failure::invalid("schema", "must be a JSON Schema object")),
        _ => Err(Failure::invalid("type", r#"must be "text", "json_object" or "json_schema""#)),
    }
}

/// Refuses a block, item or tool for its `type`.
pub(super) fn unserved_type(kind: &str, advice: &str) -> Failure {
    Failure::invalid("type", format!("is \"{kind:.64}\", which is not served; {advice}"))
}
