//! One turn in chat mode. Each attempt is a new request, since servers cannot be trusted to continue one.

use std::{mem, sync::Arc};

use truetoken_codec::{Family, FaultKind, Faults, Message, Parser, Reading, Role, Start, ToolCall};

use super::{
    ChatAttempt,
    forced_json::{ForcedJson, Held},
    opened_call::OpenedCall,
    quirks::Quirks,
    reply::Reply,
};
use crate::{
    Error, ErrorKind, Hosting, Model, Output, Refusal, Server, TokenCounts, ToolChoice, Usage,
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

    /// Changes the request where the server's refusal shows a way round it. Returns whether it did.
    fn work_around(&mut self, error: &Error) -> bool {
        let is_about_limit =
            error.kind == ErrorKind::ContextOverflow || error.refusal == Some(Refusal::TokenLimit);
        if is_about_limit && self.own_limit.is_some() {
            self.lift_own_limit();
            return true;
        }
        // The context is then the tighter limit, and the server stops there by itself.
        if error.refusal == Some(Refusal::TokenLimit) && self.settings.max_tokens.take().is_some() {
            return true;
        }
        if error.kind != ErrorKind::Refused {
            return false;
        }
        let Some(detail) = self.adopt_quirk(error.refusal).or_else(|| self.stop_forcing(error.refusal))
        else {
            return false;
        };
        self.repairs.note(FaultKind::RequestRejected, detail);
        true
    }

    /// Takes note of a refusal that is new, and says what it showed.
    fn adopt_quirk(&mut self, refusal: Option<Refusal>) -> Option<&'static str> {
        let quirks = &mut self.quirks;
        let request = &self.turn.request;
        let (quirk, detail) = match refusal? {
            Refusal::NoCallParser if self.turn.family.has_calls() => {
                (&mut quirks.lacks_call_parser, "the server has no parser for calls")
            }
            Refusal::ToolSchema => (&mut quirks.needs_simple_schemas, "the server refused a tool's schema"),
            Refusal::StreamOptions => {
                (&mut quirks.refuses_stream_options, "the server refused `stream_options`")
            }
            Refusal::ThinkingBudget if request.thinking.budget.is_some() => {
                (&mut quirks.refuses_thinking_budget, "the server cannot limit the reasoning")
            }
            Refusal::ReasoningEffort if request.thinking.effort.is_some() => {
                (&mut quirks.refuses_effort, "the server refused the effort")
            }
            Refusal::ReasoningField(refused) if quirks.reasoning_field.is_none() => {
                request.conversation.messages.iter().find(|message| message.reasoning.is_some())?;
                quirks.reasoning_field =
                    Some(if refused == "reasoning" { "reasoning_content" } else { "reasoning" });
                return Some("the server refused one of the names for reasoning");
            }
            _ => return None,
        };
        let was_known = mem::replace(quirk, true);
        (!was_known).then_some(detail)
    }

    fn stop_forcing(&mut self, refusal: Option<Refusal>) -> Option<&'static str> {
        let may_be_the_cause =
            self.forces_call_itself() || matches!(refusal, Some(Refusal::ToolChoice | Refusal::NoCallParser));
        if !(may_be_the_cause && self.tool_choice().is_forced()) {
            return None;
        }
        self.can_force = false;
        Some("the server cannot force a call")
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

    fn ending(&mut self) -> Result<Ending, Error> {
        let Response { reply, replies, .. } = self.response.as_ref().ok_or_else(Error::broke_off)?;
        let ending = match reply.finish_reason.as_deref().map(str::to_lowercase).as_deref() {
            Some("stop" | "tool_calls") => Ending::Stop,
            Some("length" | "max_tokens" | "model_length") => Ending::Length,
            Some("content_filter" | "sensitive" | "safety") => Ending::Filtered,
            Some("repetition") => Ending::Runaway,
            Some(
                "eos" | "eos_token" | "end_turn" | "stop_sequence" | "tool_call" | "tool_use"
                | "function_call",
            ) => {
                self.repairs.note(FaultKind::WireShape, "the finish reason was not the standard one");
                Ending::Stop
            }
            Some(_) => return Err(Error::aborted()),
            None => {
                // The servers that we know always give one, and a call with no arguments may have lost them.
                let may_omit_it = self.server.capabilities().hosting == Hosting::Unknown;
                let looks_whole = replies.is_complete()
                    && reply.has_choice
                    && reply.calls().all(|call| !call.arguments.is_empty());
                if !(may_omit_it && looks_whole) {
                    return Err(Error::broke_off());
                }
                self.repairs.note(FaultKind::WireShape, "the finish reason was missing");
                Ending::Stop
            }
        };
        let limit = self.own_limit.or(self.settings.max_tokens).unwrap_or(usize::MAX);
        let reached_limit = reply.usage.as_ref().is_some_and(|usage| usage.completion_tokens >= limit);
        if ending == Ending::Stop && reached_limit {
            self.repairs
                .note(FaultKind::Truncation, "a turn that used all its tokens was not labelled `length`");
            return Ok(Ending::Length);
        }
        Ok(ending)
    }

    /// The calls in content that was held back. Anything else that was held goes to the parser after all.
    fn release_forced_json(&mut self, forced_json: ForcedJson, ending: Ending) -> Vec<ToolCall> {
        match forced_json.finish() {
            Held::Calls(calls) => {
                self.repairs.note(FaultKind::MarkersLeak, "the server left a forced call in the text");
                return calls;
            }
            Held::Other(text) if ending == Ending::Stop => self.parser.push(&text),
            // Most likely the start of a call, which a cut turn does not show.
            Held::Other(_) => {}
        }
        Vec::new()
    }

    /// Learns where `content` begins from a marker or a reasoning field, and forgets it on contradiction.
    fn learn(&mut self, reading: &Reading, message: &Message, ending: Ending) {
        let shown = if message.reasoning.is_some() {
            Some(Start::LikelyContent)
        } else {
            reading.saw_reasoning_marker.then_some(Start::Reasoning)
        };
        // The next turn may go to another provider.
        if self.prompt_opens_reasoning && !self.server.capabilities().routes_providers {
            self.quirks.start = match (self.quirks.start, shown) {
                (Some(known), Some(shown)) if known != shown => None,
                (Some(_), None) if reading.in_reasoning && ending == Ending::Stop => None,
                (known, shown) => known.or(shown),
            };
        }
        if self.quirks != self.shared_quirks {
            self.shared_quirks = self.quirks;
            self.model.quirks.learn(self.model.name(), self.quirks);
        }
    }

    /// Notes what the server should have parsed and did not, and a finish reason that its calls contradict.
    fn note_server_faults(&mut self, reading: &Reading, message: &Message, said_calls: bool, ending: Ending) {
        if reading.saw_reasoning_marker {
            self.repairs.note(FaultKind::MarkersLeak, "the server left reasoning markers in the text");
        }
        let has_calls = !reading.calls.is_empty();
        if reading.calls.len() > message.tool_calls.len() {
            self.repairs.note(FaultKind::MarkersLeak, "the server left calls in the text");
        } else if ending == Ending::Stop && has_calls != said_calls {
            self.repairs.note(FaultKind::WireShape, "the finish reason did not agree with the calls");
        }
    }

    /// Few servers count the reasoning. Without a tokenizer, it gets its share of the output by length.
    fn count_reasoning(&self, reading: &Reading, usage: &mut Usage) {
        if reading.reasoning.is_empty() || usage.reasoning_tokens().is_some_and(|count| count > 0) {
            return;
        }
        let tokenizer = self.model.codec().and_then(|codec| codec.tokenizer().ok());
        if let Some(Ok(ids)) = tokenizer.map(|tokenizer| tokenizer.encode_text(&reading.reasoning)) {
            return usage.set_reasoning_tokens(ids.len());
        }
        let call_bytes: usize =
            reading.calls.iter().map(|call| call.call.name.len() + call.call.arguments.len()).sum();
        let all_bytes = reading.reasoning.len() + reading.content.len() + call_bytes;
        usage.set_reasoning_tokens(
            usage.completion_tokens.saturating_mul(reading.reasoning.len()).div_ceil(all_bytes),
        );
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
        let (mut reply, forced_json) = match self.response.take() {
            Some(response) => (response.reply, response.forced_json),
            None => Default::default(),
        };
        let mut usage = reply.usage.take();
        let said_calls = reply.finish_reason.as_deref() == Some("tool_calls");
        self.quirks.reasoning_field = reply.reasoning_field.or(self.quirks.reasoning_field);
        let (mut message, extras) = reply.into_message();
        if let Some(opened) = &self.opened_call {
            message.content = Message::new(Role::Assistant, opened.text() + &message.text()).content;
        }

        let mut calls = self.release_forced_json(forced_json, ending);
        // A server that parsed the calls may show their JSON too.
        if !message.tool_calls.is_empty() {
            calls.clone_from(&message.tool_calls);
        }
        let fresh_parser = self.new_parser();
        let reading =
            mem::replace(&mut self.parser, fresh_parser).finish_with_calls(ending != Ending::Stop, calls);
        self.learn(&reading, &message, ending);
        self.note_server_faults(&reading, &message, said_calls, ending);
        if let Some(usage) = &mut usage {
            self.count_reasoning(&reading, usage);
        }

        if self.opens_calls {
            self.last_reading = reading.clone();
        }

        let mut defects = Faults::default();
        if self.turn.family == Family::PLAIN && Family::of_template(&reading.content) != Family::PLAIN {
            defects.note(
                FaultKind::MarkersLeak,
                "a `plain` model wrote a family's markup; name it with --family",
            );
        }
        Attempt {
            reading,
            ending,
            usage,
            discarded: mem::take(&mut self.discarded),
            output: Output::Chat(message),
            hid_tools: self.hides_tools(),
            extras,
            repairs: mem::take(&mut self.repairs),
            defects,
        }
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
