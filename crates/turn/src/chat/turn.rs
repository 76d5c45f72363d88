//! One turn in chat mode. Each attempt is a new request, since servers cannot be trusted to continue one.

use std::sync::Arc;

use truetoken_codec::{Codec, Family, FaultKind, Faults, Parser, Reading, Start, ToolCall};

use super::{Habits, body::Body, habits::Habit, reply::Reply};
use crate::{
    Dialect, Error, ErrorKind, Output, Request, Server, ToolChoice,
    driver::{Allowance, Attempt, Attempts, Ending, Remedy, RunawayWatch, calls_in_text},
    upstream::Replies,
};

pub(crate) struct ChatTurn {
    server: Arc<Server>,
    habits: Arc<Habits>,
    request: Arc<Request>,
    model: String,
    family: Family,
    prompt_opens_reasoning: bool,
    habit: Habit,
    /// The habit as it was last shared, so that a turn that learns nothing undoes nothing.
    known: Habit,
    allowance: Allowance,
    /// Whether to require a call that the caller only allowed.
    forces_call: bool,
    /// Whether the server takes a `tool_choice` that forces a call, which can depend on the request.
    can_force: bool,
    /// Absent until the attempt's request has been accepted.
    replies: Option<Replies>,
    reply: Reply,
    parser: Parser,
    watch: RunawayWatch,
    repairs: Faults,
}

impl ChatTurn {
    pub(crate) fn begin(
        server: Arc<Server>,
        habits: Arc<Habits>,
        request: Arc<Request>,
        model: String,
        family: Family,
        codec: Option<&Codec>,
    ) -> Self {
        // The template knows. Without it, an operator's alias may say less than where the model came from.
        let thinking = request.conversation.thinking;
        let source = server.model(&model).and_then(|listed| listed.source.as_deref());
        let name = source.filter(|source| Family::of_model_name(source) == family).unwrap_or(&model);
        let prompt_opens_reasoning = match codec.and_then(|codec| codec.start(thinking).ok()) {
            Some(start) => start == Start::Reasoning,
            None => family.opens_reasoning(name, thinking),
        };
        let known = habits.of(&model);
        let mut turn = Self {
            habit: known,
            known,
            allowance: Allowance::first(&request),
            forces_call: false,
            can_force: server.dialect != Dialect::Moonshot,
            replies: None,
            reply: Reply::default(),
            parser: Parser::new(family, Start::Unknown, &[]),
            watch: RunawayWatch::default(),
            repairs: Faults::default(),
            server,
            habits,
            request,
            model,
            family,
            prompt_opens_reasoning,
        };
        turn.parser = turn.new_parser();
        turn
    }

    /// Where the prompt opens the reasoning, `content` is either that from a server without a parser, or an answer.
    fn new_parser(&self) -> Parser {
        let start = match self.habit.start {
            _ if !self.prompt_opens_reasoning => Start::Content,
            Some(Start::Reasoning) => Start::Reasoning,
            // Holding text back costs nothing when it is not streamed.
            Some(start) if self.allowance.stream => start,
            _ => Start::Unknown,
        };
        Parser::new(self.family, start, &self.request.conversation.tools)
    }

    /// What the server is asked for. The driver enforces the caller's own choice whatever the server does.
    fn tool_choice(&self) -> &ToolChoice {
        match &self.request.tool_choice {
            _ if self.habit.lacks_call_parser => &ToolChoice::None,
            ToolChoice::Auto if self.forces_call && self.can_force => &ToolChoice::Required,
            ToolChoice::Required | ToolChoice::Named(_) if !self.can_force => &ToolChoice::Auto,
            choice => choice,
        }
    }

    async fn send(&mut self) -> Result<Replies, Error> {
        let (request, model, tool_choice) =
            (Arc::clone(&self.request), self.model.clone(), self.tool_choice().clone());
        let (dialect, habit, allowance) = (self.server.dialect, self.habit, self.allowance);
        let body = move || {
            Body { request: &request, model: &model, dialect, habit, allowance, tool_choice: &tool_choice }
                .to_json()
        };
        let endpoint = self.server.endpoint.on_behalf_of(self.request.id.clone());
        endpoint.post("/v1/chat/completions", allowance.stream, body).await
    }

    /// Changes the request where the server's refusal shows a way round it. Returns whether it did.
    fn work_around(&mut self, refusal: &str) -> bool {
        let forced = matches!(self.tool_choice(), ToolChoice::Required | ToolChoice::Named(_));
        let has_reasoning =
            || self.request.conversation.messages.iter().any(|message| message.reasoning.is_some());
        let detail = if refusal.contains("-call-parser")
            && self.family.has_calls()
            && !self.habit.lacks_call_parser
        {
            self.habit.lacks_call_parser = true;
            "the server has no parser for calls"
        } else if forced && (self.forces_call || refusal.contains("tool_choice")) {
            self.can_force = false;
            "the server cannot force a call"
        } else if refusal.contains("stream_options") && !self.habit.refuses_stream_options {
            self.habit.refuses_stream_options = true;
            "the server refused `stream_options`"
        } else if refusal.contains("reasoning") && self.habit.reasoning_field.is_none() && has_reasoning() {
            let field = if refusal.contains("reasoning_content") { "reasoning" } else { "reasoning_content" };
            self.habit.reasoning_field = Some(field);
            "the server refused one of the names for reasoning"
        } else {
            return false;
        };
        self.repairs.note(FaultKind::RequestRejected, detail);
        true
    }

    async fn read_chunk(&mut self) -> Result<Option<Ending>, Error> {
        let replies = match &mut self.replies {
            Some(replies) => replies,
            None => {
                let replies = self.send().await?;
                self.replies.insert(replies)
            }
        };
        let Some(chunk) = replies.next().await? else {
            let is_complete = replies.is_complete();
            return self.ending(is_complete).map(Some);
        };
        let delta = self.reply.add(chunk)?;
        self.parser.push_reasoning(&delta.reasoning);
        self.parser.push(&delta.content);
        [delta.reasoning, delta.content, delta.arguments]
            .iter()
            .try_for_each(|text| self.watch.push(text.as_bytes()))?;
        Ok(self.watch.has_run_away().then_some(Ending::Runaway))
    }

    fn ending(&mut self, is_complete: bool) -> Result<Ending, Error> {
        let ending = match self.reply.finish_reason.as_deref().map(str::to_lowercase).as_deref() {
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
            // The servers that we know always give one, and a call with no arguments may have lost them.
            None if !(is_complete && self.reply.has_choice && self.server.dialect == Dialect::OpenAi)
                || self.reply.calls().any(|call| call.arguments.is_empty()) =>
            {
                return Err(Error::broke_off());
            }
            None => {
                self.repairs.note(FaultKind::WireShape, "the finish reason was missing");
                Ending::Stop
            }
        };
        let used = self.reply.usage.as_ref().map(|usage| usage.completion_tokens);
        if ending == Ending::Stop
            && used.zip(self.allowance.tokens).is_some_and(|(used, limit)| used >= limit)
        {
            self.repairs
                .note(FaultKind::Truncation, "a turn that used all its tokens was not labelled `length`");
            return Ok(Ending::Length);
        }
        Ok(ending)
    }

    /// Learns where `content` begins from a marker or a reasoning field, and forgets it on contradiction.
    fn learn(&mut self, reading: &Reading, has_reasoning_field: bool, ending: Ending) {
        let shown = match (has_reasoning_field, reading.saw_reasoning_marker) {
            (true, _) => Some(Start::LikelyContent),
            (false, true) => Some(Start::Reasoning),
            (false, false) => None,
        };
        // OpenRouter may send the next turn to another provider.
        if self.prompt_opens_reasoning && self.server.dialect != Dialect::OpenRouter {
            self.habit.start = match (self.habit.start, shown) {
                (Some(known), Some(shown)) => Some(known).filter(|&known| known == shown),
                (Some(_), None) if reading.in_reasoning && ending == Ending::Stop => None,
                (known, shown) => known.or(shown),
            };
        }
        if std::mem::replace(&mut self.known, self.habit) != self.habit {
            self.habits.learn(&self.model, self.habit);
        }
    }
}

impl Attempts for ChatTurn {
    const CONTINUES: bool = false;

    async fn advance(&mut self) -> Result<Option<Ending>, Error> {
        match self.read_chunk().await {
            Err(error)
                if error.kind == ErrorKind::Refused
                    && !self.reply.has_choice
                    && self.work_around(&error.message) =>
            {
                self.replies = None;
                Ok(None)
            }
            outcome => outcome,
        }
    }

    fn reading(&self) -> &Reading {
        self.parser.reading()
    }

    fn calls(&self) -> impl Iterator<Item = &ToolCall> {
        let has_parsed_calls = self.reply.calls().next().is_some();
        self.reply.calls().chain(calls_in_text(&self.parser).take_while(move |_| !has_parsed_calls))
    }

    fn conclude(&mut self, ending: Ending) -> Attempt {
        self.replies = None;
        let mut reply = std::mem::take(&mut self.reply);
        let (usage, finish_reason) = (reply.usage.take(), reply.finish_reason.take());
        self.habit.reasoning_field = reply.reasoning_field.or(self.habit.reasoning_field);
        let (message, extras) = reply.into_message();
        let spare = self.new_parser();
        let parser = std::mem::replace(&mut self.parser, spare);
        let reading = parser.finish_with_calls(ending != Ending::Stop, message.tool_calls.iter().cloned());
        self.learn(&reading, message.reasoning.is_some(), ending);

        let (mut repairs, mut defects) = (std::mem::take(&mut self.repairs), Faults::default());
        if reading.saw_reasoning_marker {
            repairs.note(FaultKind::MarkersLeak, "the server left reasoning markers in the text");
        }
        if self.family == Family::PLAIN && Family::of_template(&reading.content) != Family::PLAIN {
            defects.note(
                FaultKind::MarkersLeak,
                "a `plain` model wrote a family's markup; name it with --family",
            );
        }
        if reading.calls.len() > message.tool_calls.len() {
            repairs.note(FaultKind::MarkersLeak, "the server left calls in the text");
        } else if ending == Ending::Stop
            && reading.calls.is_empty() == (finish_reason.as_deref() == Some("tool_calls"))
        {
            repairs.note(FaultKind::WireShape, "the finish reason did not agree with the calls");
        }
        Attempt { reading, ending, usage, output: Output::Chat(message), extras, repairs, defects }
    }

    fn retry(&mut self, remedy: Remedy, allowance: Allowance) -> Result<(), Error> {
        self.forces_call = matches!(remedy, Remedy::Answer { or_force_call: true });
        // The server may have been restarted with its parser, which under `none` swallows the calls.
        self.habit.lacks_call_parser = false;
        (self.allowance, self.watch) = (allowance, RunawayWatch::default());
        self.parser = self.new_parser();
        Ok(())
    }
}
