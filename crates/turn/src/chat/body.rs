//! The parts from which each server's module builds a chat request.

use std::sync::Arc;

use serde_json::{Value, json};
use truetoken_codec::Message;

use super::{quirks::Quirks, simplify_tool_schemas};
use crate::{
    Passthrough, ServedModel, ToolChoice,
    driver::{AttemptSettings, Prepared},
};

/// All that decides one attempt's request.
pub(crate) struct ChatAttempt {
    pub(super) turn: Arc<Prepared>,
    pub(super) model: Arc<ServedModel>,
    pub(super) quirks: Quirks,
    pub(super) settings: AttemptSettings,
    /// What to ask of the server, which may be more or less than the caller asked of us.
    pub(super) tool_choice: ToolChoice,
    pub(super) shows_tools: bool,
    /// A start of the turn that we wrote, markup included.
    pub(super) opening: Option<Message>,
}

impl ChatAttempt {
    /// The request just as the caller made it, for a server that has shown no quirks.
    pub(crate) fn first(turn: Prepared, model: Arc<ServedModel>) -> Self {
        Self {
            model,
            quirks: Quirks::default(),
            settings: AttemptSettings::first(&turn.request),
            tool_choice: turn.request.tool_choice.clone(),
            shows_tools: true,
            opening: None,
            turn: Arc::new(turn),
        }
    }

    /// The fields that every server spells alike. Reasoning in the history goes under each of `reasoning_fields`:
    /// servers ignore a name that is not theirs without a word.
    pub(crate) fn common_body(&self, reasoning_fields: &[&str]) -> Value {
        let request = &self.turn.request;
        let mut body = Value::Object(request.passthrough.all_fields());
        body["model"] = self.model.name.as_str().into();
        body["messages"] = self.messages().map(|message| message_json(message, reasoning_fields)).collect();
        body["stream"] = self.settings.stream.into();
        if self.settings.stream && !self.quirks.refuses_stream_options {
            body["stream_options"] = json!({"include_usage": true});
        }
        if let Some(limit) = self.settings.max_tokens {
            body["max_tokens"] = limit.into();
        }
        if let Some(format) = request.format.to_json() {
            body["response_format"] = format;
        }
        if let Some(count) = request.logprobs {
            body["logprobs"] = true.into();
            if count > 0 {
                body["top_logprobs"] = count.into();
            }
        }
        self.write_tools(&mut body);
        body
    }

    /// Hands signed or encrypted reasoning back to a host that issued it.
    pub(crate) fn restore_reasoning_details(&self, body: &mut Value) {
        for (index, message) in self.messages().enumerate() {
            if let Some(details) = message.extra.get("reasoning_details") {
                body["messages"][index]["reasoning_details"] = details.clone();
            }
        }
    }

    /// `no_top_k` is the server's number for keeping every token, if we know it.
    pub(crate) fn write_sampling(&self, body: &mut Value, no_top_k: Option<i64>) {
        let mut sampling = self.turn.request.sampling.clone();
        sampling.seed = self.settings.seed;
        if let Some(off) = no_top_k {
            sampling = sampling.with_no_top_k_as(off);
        }
        for (name, value) in sampling.to_json() {
            body[name] = value;
        }
    }

    /// For a server that renders the model's own template.
    pub(crate) fn write_template_variables(&self, body: &mut Value) {
        let mut variables = self.turn.request.conversation.variables.clone();
        if let Some(thinks) = self.thinks() {
            variables.extend(self.turn.family.thinking_variables(thinks));
        }
        if self.quirks.refuses_effort {
            variables.shift_remove("reasoning_effort");
        }
        if !variables.is_empty() {
            body["chat_template_kwargs"] = variables.into();
        }
    }

    /// For a server that cannot be told which tool to call.
    pub(crate) fn show_only_the_named_tool(&self, body: &mut Value) {
        if let ToolChoice::Named(name) = &self.turn.request.tool_choice {
            body["tools"] = json!([self.turn.tool(name)]);
        }
    }

    pub(crate) fn model(&self) -> &ServedModel {
        &self.model
    }

    pub(crate) fn passthrough(&self) -> &Passthrough {
        &self.turn.request.passthrough
    }

    /// Whether the last message is the start of the turn.
    pub(crate) fn has_prefill(&self) -> bool {
        self.turn.prefill.is_some() || self.opening.is_some()
    }

    pub(crate) fn thinks(&self) -> Option<bool> {
        self.turn.request.conversation.thinking
    }

    /// The effort in the caller's words, unless thinking is off.
    pub(crate) fn asked_effort(&self) -> Option<&str> {
        self.turn.request.thinking.effort.as_deref().filter(|_| self.thinks() != Some(false))
    }

    /// The nearest effort that the model takes, if it takes one.
    pub(crate) fn model_effort(&self) -> Option<&Value> {
        self.turn
            .request
            .conversation
            .variables
            .get("reasoning_effort")
            .filter(|_| !self.quirks.refuses_effort)
    }

    pub(crate) fn was_effort_refused(&self) -> bool {
        self.quirks.refuses_effort
    }

    pub(crate) fn thinking_budget(&self) -> Option<usize> {
        let is_wanted = self.thinks() != Some(false) && !self.quirks.refuses_thinking_budget;
        self.turn.request.thinking.budget.filter(|_| is_wanted)
    }

    /// The name under which this server has been seen to take reasoning.
    pub(crate) fn learned_reasoning_field(&self) -> Option<&'static str> {
        self.quirks.reasoning_field
    }

    fn messages(&self) -> impl Iterator<Item = &Message> {
        self.turn.request.conversation.messages.iter().chain(&self.turn.prefill).chain(&self.opening)
    }

    fn write_tools(&self, body: &mut Value) {
        if self.turn.tools.is_empty() || !self.shows_tools {
            return;
        }
        let request = &self.turn.request;
        // The others are declared in messages.
        if !request.conversation.tools.is_empty() {
            body["tools"] = json!(request.conversation.tools);
        }
        body["tool_choice"] = match &self.tool_choice {
            ToolChoice::Auto => "auto".into(),
            ToolChoice::None => "none".into(),
            ToolChoice::Required => "required".into(),
            ToolChoice::Named(name) => json!({"type": "function", "function": {"name": name}}),
        };
        if !matches!(self.tool_choice, ToolChoice::Named(_)) {
            self.show_only_the_named_tool(body);
        }
        if request.single_call {
            body["parallel_tool_calls"] = false.into();
        }
        if self.quirks.lacks_call_parser {
            body["skip_special_tokens"] = false.into();
        }
        if self.quirks.needs_simple_schemas {
            simplify_tool_schemas(body);
        }
    }
}

fn message_json(message: &Message, reasoning_fields: &[&str]) -> Value {
    let mut json = message.to_json();
    json.shift_remove("reasoning_details");
    if let Some(reasoning) = json.shift_remove("reasoning_content").filter(|text| text != "") {
        for &field in reasoning_fields {
            json.insert(field.into(), reasoning.clone());
        }
    }
    json.into()
}

/// Takes a field out of a JSON object.
pub(crate) fn remove_field(object: &mut Value, name: &str) -> Option<Value> {
    object.as_object_mut()?.shift_remove(name)
}
