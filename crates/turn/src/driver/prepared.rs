//! A request made ready for one model: its history repaired, and its settings in that model's terms.

use std::sync::Arc;

use truetoken_codec::{Family, Message, Tool};

use crate::{
    Error, Hosting, Mode, Model, Request, Session, ToolChoice,
    history::{self, Needs, attachments},
    session::HistoryHash,
};

/// What every attempt at a turn is given.
pub(crate) struct Prepared {
    /// Its conversation is what the model sees, less the prefill.
    pub(crate) request: Request,
    pub(crate) family: Family,
    /// Every tool, wherever in the conversation it is declared.
    pub(crate) tools: Vec<Tool>,
    /// The start of the turn, which the caller has written.
    pub(crate) prefill: Option<Message>,
    /// In token mode, the URL for each of the conversation's image placeholders.
    pub(crate) images: Arc<[String]>,
    /// The number of its session's caller.
    pub(crate) caller: Option<u64>,
    /// What its session will find its answer by.
    pub(crate) history_hash: Option<HistoryHash>,
}

impl Prepared {
    pub(super) fn new(
        mut request: Request,
        model: &Model,
        mode: Mode,
        session: Option<&Session>,
    ) -> Result<Self, Error> {
        let prefill = if request.prefill { request.conversation.messages.pop() } else { None };
        let prefill = prefill.map(|message| history::as_prefill(message, model.family()));
        let needs = Needs::of(model, mode, request.history_form);
        // A server's own parser knows only the tools at the top.
        if let Some(place) = model.template.loaded_tool_place.filter(|_| mode == Mode::Tokens) {
            history::declare_in_place(&mut request.conversation, &request.loaded_tools, place);
        }
        let history_hash = history::repair(&mut request.conversation, &needs, session, &mut request.repairs)?;
        write_thinking_variables(&mut request, model);

        let mut images = Vec::new();
        if mode == Mode::Tokens {
            images = attachments::take_image_urls(&mut request.conversation.messages);
            write_request_variables(&mut request, model);
        } else if prefill.is_some() && model.hosting() == Hosting::Own {
            // The server would put the caller's text inside the reasoning that its prompt opens, and its parser would
            // wait for a closing marker that never comes.
            request.conversation.thinking = Some(false);
        }
        let caller = session.map(Session::caller);
        Ok(Self {
            prefill,
            images: images.into(),
            caller,
            history_hash,
            ..Self::as_given(request, model.family())
        })
    }

    /// The request with nothing repaired.
    pub(crate) fn as_given(request: Request, family: Family) -> Self {
        let tools = request.conversation.declared_tools();
        Self {
            request,
            family,
            tools,
            prefill: None,
            images: Arc::default(),
            caller: None,
            history_hash: None,
        }
    }

    /// Whether the model has tools, and may call them.
    pub(crate) fn allows_calls(&self) -> bool {
        self.request.tool_choice != ToolChoice::None && !self.tools.is_empty()
    }

    pub(crate) fn requires_call(&self) -> bool {
        self.allows_calls() && self.request.tool_choice.is_forced()
    }

    /// The only tool that the turn may call, if there is no choice.
    pub(crate) fn only_tool(&self) -> Option<&str> {
        match (&self.request.tool_choice, self.tools.as_slice()) {
            (ToolChoice::Named(name), _) => Some(name),
            (_, [tool]) => Some(tool.name()),
            _ => None,
        }
    }

    pub(crate) fn tool(&self, name: &str) -> Option<&Tool> {
        self.tools.iter().find(|tool| tool.name() == name)
    }

    /// The number of calls in the history, which some families count on from.
    pub(crate) fn earlier_calls(&self) -> usize {
        self.request.conversation.messages.iter().map(|message| message.tool_calls.len()).sum()
    }
}

/// A variable that the caller set outranks the same setting under another name.
fn write_thinking_variables(request: &mut Request, model: &Model) {
    let variables = &mut request.conversation.variables;
    if request.thinking.keep {
        variables.entry("preserve_thinking").or_insert(true.into());
    }
    if let Some(effort) = &request.thinking.effort
        && !variables.contains_key("reasoning_effort")
        && let Some(taken) = model.effort(effort)
    {
        variables.insert("reasoning_effort".into(), taken.into());
    }
}

/// Some templates tell the model what is asked of its turn.
fn write_request_variables(request: &mut Request, model: &Model) {
    let variables = &mut request.conversation.variables;
    if let Some(format) = request.format.to_json().filter(|_| model.template.reads_format) {
        variables.entry("response_format").or_insert(format);
    }
    let choice = match request.tool_choice {
        ToolChoice::None => "none",
        ToolChoice::Required => "required",
        ToolChoice::Auto | ToolChoice::Named(_) => return,
    };
    if model.template.reads_tool_choice {
        variables.entry("tool_choice").or_insert(choice.into());
    }
}
