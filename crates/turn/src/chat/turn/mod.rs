//! One turn in chat mode. Each attempt is a new request, since servers cannot be trusted to continue one.

mod conclusion;
mod refusals;

use std::sync::Arc;

use truetoken_codec::{Faults, Message, Parser, Reading, Role, Start, ToolCall};

use super::{ChatAttempt, forced_json::ForcedJson, opened_call::OpenedCall, quirks::Quirks, reply::Reply};
use crate::{
    Error, Hosting, Model, Output, Server, TokenCounts, ToolChoice, Usage,
    driver::{Attempt, AttemptSettings, Attempts, Ending, Prepared, Remedy, RunawayGuard, calls_in_text},
    http::Replies,
};

/// A retry that is not streamed cannot be stopped, so it may only write this much more than twice the attempt before.
const RETRY_HEADROOM: usize = 4096;

pub(crate) struct ChatTurn {
    server: Arc<Server>,
    model: Arc<Model>,
    turn: Arc<Prepared>,
    prompt_opens_reasoning: bool,
    quirks: Quirks,
    /// The quirks as they were last shared, so that a turn that learns nothing undoes nothing.
    shared_quirks: Quirks,
    settings: AttemptSettings,
    /// A limit of our own on this attempt, below the caller's.
    own_limit: Option<usize>,
    remedy: Option<Remedy>,
    /// Whether the server takes a `tool_choice` that forces a call, which can depend on the request.
    can_force: bool,
    /// Whether calls are forced by an [`OpenedCall`] instead.
    opens_calls: bool,
    opened_call: Option<OpenedCall>,
    /// What the last attempt said, if a call may be opened after it.
    last_reading: Reading,
    /// Absent until the attempt's request has been accepted.
    response: Option<Response>,
    /// What the attempt has spent on requests that were sent again.
    discarded: Vec<Usage>,
    parser: Parser,
    repairs: Faults,
}

/// The answer to one request, as far as it has come.
struct Response {
    replies: Replies,
    reply: Reply,
    forced_json: ForcedJson,
    guard: RunawayGuard,
}

impl ChatTurn {
    pub(crate) fn begin(server: Arc<Server>, model: Arc<Model>, turn: Arc<Prepared>) -> Self {
        let quirks = model.quirks.of(model.name());
        let opens_calls =
            server.description.continues_raw_text && turn.family.has_calls() && turn.prefill.is_none();
        Self {
            prompt_opens_reasoning: model.opens_reasoning(turn.request.conversation.thinking),
            quirks,
            shared_quirks: quirks,
            settings: AttemptSettings::first(&turn.request),
            own_limit: None,
            remedy: None,
            can_force: server.capabilities().forces_calls && !opens_calls,
            opens_calls,
            opened_call: None,
            last_reading: Reading::default(),
            response: None,
            discarded: Vec::new(),
            parser: Parser::new(turn.family, Start::Content, &[]),
            repairs: Faults::default(),
            server,
            model,
            turn,
        }
    }

    fn new_parser(&self) -> Parser {
        if let Some(opened) = &self.opened_call {
            return opened.parser(&self.turn);
        }
        let mut parser = Parser::new(self.turn.family, self.start_of_content(), &self.turn.tools);
        if let Some(prefill) = &self.turn.prefill {
            parser.push(&prefill.text());
        }
        parser
    }

    /// Where the prompt opens the reasoning, `content` is either that from a server without a parser, or an answer.
    fn start_of_content(&self) -> Start {
        match self.quirks.start {
            _ if !self.prompt_opens_reasoning || self.turn.prefill.is_some() => Start::Content,
            Some(Start::Reasoning) => Start::Reasoning,
            Some(start) if self.settings.stream => start,
            // Holding text back costs nothing when it is not streamed.
            _ => Start::Unknown,
        }
    }

    /// What the server is asked for. The driver enforces the caller's own choice whatever the server does.
    fn tool_choice(&self) -> ToolChoice {
        let asked = &self.turn.request.tool_choice;
        if self.quirks.lacks_call_parser {
            ToolChoice::None
        } else if asked.is_forced() && !self.can_force {
            ToolChoice::Auto
        } else if *asked == ToolChoice::Auto && self.can_force && self.forces_call_itself() {
            ToolChoice::Required
        } else {
            asked.clone()
        }
    }

    /// Whether this attempt requires a call that the caller only allowed.
    fn forces_call_itself(&self) -> bool {
        self.remedy == Some(Remedy::Answer { or_force_call: true })
    }

    fn hides_tools(&self) -> bool {
        matches!(self.remedy, Some(Remedy::HideTools | Remedy::AnswerWithoutCalls))
    }

    fn open_call(&self, remedy: &Remedy) -> Option<OpenedCall> {
        let tool = match remedy {
            Remedy::Answer { or_force_call: true } => None,
            Remedy::Call { tool, .. } if self.turn.requires_call() => tool.as_deref(),
            _ => return None,
        };
        let start = if self.prompt_opens_reasoning { Start::Reasoning } else { Start::Content };
        self.opens_calls.then(|| OpenedCall::after(&self.last_reading, tool, &self.turn, start))
    }

    async fn send(&mut self) -> Result<Response, Error> {
        let attempt = ChatAttempt {
            turn: Arc::clone(&self.turn),
            model: Arc::clone(&self.model.listed),
            quirks: self.quirks,
            settings: AttemptSettings {
                max_tokens: self.own_limit.or(self.settings.max_tokens),
                ..self.settings
            },
            tool_choice: self.tool_choice(),
            opening: self.opened_call.as_ref().map(|opened| Message::new(Role::Assistant, opened.text())),
            shows_tools: !self.hides_tools(),
        };
        let forced_json = ForcedJson::new(attempt.tool_choice.is_forced());
        let api = self.server.dialect.0;
        let endpoint = self.server.endpoint.on_behalf_of(self.turn.request.id.clone());
        let is_hosted = self.server.capabilities().hosting == Hosting::Service;
        let endpoint = endpoint.in_session(self.turn.request.session_key.filter(|_| !is_hosted));
        self.parser = self.new_parser();
        let replies = endpoint
            .post("/v1/chat/completions", self.settings.stream, move || api.chat_body(&attempt))
            .await?;
        Ok(Response { replies, reply: Reply::default(), forced_json, guard: RunawayGuard::default() })
    }

    /// A stream needs no limit of ours, since we can stop it.
    fn lift_own_limit(&mut self) {
        self.own_limit = None;
        self.settings.stream = true;
    }

    async fn read_chunk(&mut self) -> Result<Option<Ending>, Error> {
        let response = match &mut self.response {
            Some(response) => response,
            None => {
                let response = self.send().await?;
                self.response.insert(response)
            }
        };
        let Some(chunk) = response.replies.next().await? else { return self.end_response() };
        let mut delta = response.reply.add(chunk)?;
        for text in [&delta.reasoning, &delta.content, &delta.arguments] {
            response.guard.push(text.as_bytes())?;
        }
        if let Some(prefill) = &self.turn.prefill
            && self.server.capabilities().repeats_prefill
            && !response.replies.is_stream()
            && let Some(rest) = delta.content.strip_prefix(&prefill.text())
        {
            delta.content = rest.into();
        }
        self.parser.push_reasoning(&delta.reasoning);
        self.parser.push(&response.forced_json.filter(delta.content));
        Ok(response.guard.has_run_away().then_some(Ending::Runaway))
    }

    /// Returns how the attempt ended, unless only our own limit did, and its request goes out again.
    fn end_response(&mut self) -> Result<Option<Ending>, Error> {
        let ending = self.ending()?;
        if ending != Ending::Length || self.own_limit.is_none() {
            return Ok(Some(ending));
        }
        let usage = self.response.take().and_then(|response| response.reply.usage);
        let spent = usage.as_ref().map_or(0, |usage| usage.completion_tokens);
        self.settings.max_tokens = self.settings.max_tokens.map(|limit| limit.saturating_sub(spent).max(1));
        self.discarded.extend(usage);
        self.parser = self.new_parser();
        self.lift_own_limit();
        Ok(None)
    }
}

impl Attempts for ChatTurn {
    async fn advance(&mut self) -> Result<Option<Ending>, Error> {
        let outcome = self.read_chunk().await;
        let has_output = self.response.as_ref().is_some_and(|response| response.reply.has_choice);
        match outcome {
            Err(error) if !has_output && self.work_around(&error) => {
                self.response = None;
                Ok(None)
            }
            outcome => outcome,
        }
    }

    fn reading(&self) -> &Reading {
        self.parser.reading()
    }

    fn calls(&self) -> impl Iterator<Item = &ToolCall> {
        let parsed = self.response.iter().flat_map(|response| response.reply.calls());
        let has_parsed_calls =
            self.response.as_ref().is_some_and(|response| response.reply.calls().next().is_some());
        parsed.chain(calls_in_text(&self.parser).take_while(move |_| !has_parsed_calls))
    }

    fn output(&self) -> Output {
        Output::Chat(self.response.as_ref().map(|response| response.reply.so_far()).unwrap_or_default())
    }

    fn tokens_spent(&self) -> TokenCounts {
        let current = self.response.as_ref().and_then(|response| response.reply.usage.as_ref());
        self.discarded.iter().chain(current).map(Usage::counts).sum()
    }

    fn conclude(&mut self, ending: Ending) -> Attempt {
        self.read_whole_reply(ending)
    }

    fn retry(&mut self, remedy: Remedy, settings: AttemptSettings) -> Result<(), Error> {
        // After a loop, the attempt before says nothing of how long a sound one is.
        let usual_tokens =
            if settings.stream { 8 * RETRY_HEADROOM } else { settings.last_attempt_tokens * 2 };
        let own_limit = usual_tokens.saturating_add(RETRY_HEADROOM);
        self.own_limit =
            Some(own_limit).filter(|&own| settings.max_tokens.is_none_or(|callers| own < callers));
        self.settings = settings;
        self.opened_call = self.open_call(&remedy);
        self.remedy = Some(remedy);
        // The server may have been restarted with its parser, which under `none` swallows the calls.
        self.quirks.lacks_call_parser = false;
        Ok(())
    }
}
