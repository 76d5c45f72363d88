//! Writes a chat request in a server's dialect.

use serde_json::{Map, Value, json};
use truetoken_codec::{Message, Role};

use super::habits::Habit;
use crate::{Dialect, Request, ToolChoice, driver::Allowance};

/// One attempt's request.
pub(super) struct Body<'a> {
    pub(super) request: &'a Request,
    pub(super) model: &'a str,
    pub(super) dialect: Dialect,
    pub(super) habit: Habit,
    pub(super) allowance: Allowance,
    /// What to ask of the server, which may be more or less than the caller asked of us.
    pub(super) tool_choice: &'a ToolChoice,
}

impl Body<'_> {
    pub(super) fn to_json(&self) -> Value {
        let mut body = Value::Object(self.request.extra.clone());
        body["model"] = self.model.into();
        body["messages"] =
            self.request.conversation.messages.iter().map(|message| self.message(message)).collect();
        body["stream"] = self.allowance.stream.into();
        if self.allowance.stream && !self.habit.refuses_stream_options {
            body["stream_options"] = json!({"include_usage": true});
        }
        self.write_sampling(&mut body);
        self.write_tools(&mut body);
        self.write_thinking(&mut body);
        body
    }

    fn message(&self, message: &Message) -> Value {
        let mut json = message.to_json();
        let mut reasoning = json.shift_remove("reasoning_content").filter(|text| text != "");
        if self.dialect != Dialect::OpenRouter && self.dialect != Dialect::OpenAi {
            json.shift_remove("reasoning_details");
        }
        if self.dialect == Dialect::Moonshot
            && message.role == Role::Assistant
            && !message.tool_calls.is_empty()
        {
            // It refuses a turn with calls if that has empty content, or no reasoning while thinking is on.
            if message.text().trim().is_empty() {
                json.shift_remove("content");
            }
            if self.request.conversation.thinking != Some(false) {
                reasoning.get_or_insert(" ".into());
            }
        }
        if let Some(reasoning) = reasoning {
            json.extend(self.reasoning_fields().iter().map(|&field| (field.into(), reasoning.clone())));
        }
        json.into()
    }

    /// The names under which the server reads reasoning in history. It ignores the wrong one without a word.
    fn reasoning_fields(&self) -> &[&'static str] {
        match (self.dialect, &self.habit.reasoning_field) {
            (Dialect::Sglang | Dialect::LlamaCpp | Dialect::Moonshot, _) => &["reasoning_content"],
            (Dialect::OpenRouter, _) => &["reasoning"],
            (Dialect::OpenAi, Some(field)) => std::slice::from_ref(field),
            // Which one vLLM reads depends on its version.
            (Dialect::Vllm | Dialect::OpenAi, _) => &["reasoning_content", "reasoning"],
        }
    }

    fn write_sampling(&self, body: &mut Value) {
        let newer_name = self.dialect == Dialect::Moonshot
            || (self.dialect == Dialect::OpenAi
                && self.request.as_written.contains_key("max_completion_tokens"));
        if let Some(limit) = self.allowance.tokens {
            body[if newer_name { "max_completion_tokens" } else { "max_tokens" }] = limit.into();
        }
        // Moonshot fixes its sampling, and refuses any other values.
        if self.dialect == Dialect::Moonshot {
            return;
        }
        let mut sampling = self.request.sampling.clone();
        sampling.seed = self.allowance.seed;
        let keep_all = if self.dialect == Dialect::Sglang { -1 } else { 0 };
        if self.dialect != Dialect::OpenAi {
            sampling.top_k = sampling.top_k.map(|count| if count > 0 { count } else { keep_all });
        }
        for (name, value) in sampling.to_json() {
            let renamed = self.dialect == Dialect::LlamaCpp && name == "repetition_penalty";
            body[if renamed { "repeat_penalty" } else { &name }] = value;
        }
    }

    fn write_tools(&self, body: &mut Value) {
        let tools = &self.request.conversation.tools;
        if tools.is_empty() {
            return;
        }
        body["tools"] = json!(tools);
        body["tool_choice"] = match self.tool_choice {
            ToolChoice::Auto => "auto".into(),
            ToolChoice::None => "none".into(),
            ToolChoice::Required => "required".into(),
            // llama.cpp takes only a word here, and reads an object as `auto`.
            ToolChoice::Named(_) if self.dialect == Dialect::LlamaCpp => "required".into(),
            ToolChoice::Named(name) => json!({"type": "function", "function": {"name": name}}),
        };
        // Where the server cannot be told which tool to call, the model is shown no other.
        if let ToolChoice::Named(name) = &self.request.tool_choice
            && !body["tool_choice"].is_object()
        {
            body["tools"] = json!([self.request.tool(name)]);
        }
        if self.request.single_call && self.dialect != Dialect::Moonshot {
            body["parallel_tool_calls"] = false.into();
        } else if self.dialect == Dialect::LlamaCpp {
            // Its default is one call.
            body["parallel_tool_calls"] = true.into();
        }
        if self.habit.lacks_call_parser {
            body["skip_special_tokens"] = false.into();
        }
    }

    fn write_thinking(&self, body: &mut Value) {
        let (conversation, written) = (&self.request.conversation, &self.request.as_written);
        let as_written = |name| written.get(name).and_then(Value::as_object).cloned().unwrap_or_default();
        let effort = conversation.variables.get("reasoning_effort");
        let mut write = |name: &str, fields: Map<String, Value>| {
            if !fields.is_empty() {
                body[name] = fields.into();
            }
        };
        let switches = || written.iter().filter(|(name, _)| *name != "max_completion_tokens");
        match self.dialect {
            Dialect::OpenAi if switches().next().is_some() => {
                switches().for_each(|(name, value)| body[name] = value.clone());
            }
            Dialect::OpenRouter => {
                let mut reasoning = as_written("reasoning");
                reasoning.extend(conversation.thinking.map(|thinks| ("enabled".into(), thinks.into())));
                reasoning.extend(effort.map(|effort| ("effort".into(), effort.clone())));
                if let Some(budget) = as_written("thinking").remove("budget_tokens") {
                    reasoning.entry("max_tokens").or_insert(budget);
                }
                write("reasoning", reasoning);
                write("chat_template_kwargs", as_written("chat_template_kwargs"));
            }
            Dialect::Moonshot => {
                let mut thinking = as_written("thinking");
                let kind = conversation.thinking.map(|thinks| if thinks { "enabled" } else { "disabled" });
                thinking.extend(kind.map(|kind| ("type".into(), kind.into())));
                write("thinking", thinking);
                effort.into_iter().for_each(|effort| body["reasoning_effort"] = effort.clone());
            }
            Dialect::Vllm | Dialect::Sglang | Dialect::LlamaCpp | Dialect::OpenAi => {
                let mut variables = conversation.variables.clone();
                // Kimi's template reads the first, and Qwen's and GLM's the second.
                if let Some(thinks) = conversation.thinking {
                    variables
                        .extend(["thinking", "enable_thinking"].map(|name| (name.into(), thinks.into())));
                }
                write("chat_template_kwargs", variables);
                // Like any other field that we don't know, they are the server's to honour or refuse.
                if let Some((switch, _)) = self.request.unknown_switch() {
                    write(switch, as_written(switch));
                }
                let budget = [
                    as_written("thinking").remove("budget_tokens"),
                    as_written("reasoning").remove("max_tokens"),
                ];
                match (self.dialect, budget.into_iter().flatten().next()) {
                    (Dialect::Vllm, Some(budget)) => body["thinking_token_budget"] = budget,
                    (Dialect::LlamaCpp, Some(budget)) => body["reasoning_budget_tokens"] = budget,
                    _ => {}
                }
            }
        }
    }
}
