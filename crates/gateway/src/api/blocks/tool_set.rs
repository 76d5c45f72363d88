//! Settles which tools the model is shown. Claude Code and Codex defer most of theirs, and load them as the
//! conversation goes.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};
use truetoken_codec::{Faults, Tool};
use truetoken_turn::{LoadedTool, Request, ToolChoice};

use super::History;
use crate::{
    api::{hosted, options::MAX_TOOLS},
    body::Fields,
    failure::Failure,
};

/// A tool that the client runs.
pub(crate) struct Declaration {
    pub(crate) name: String,
    pub(crate) description: String,
    pub(crate) parameters: Value,
    pub(crate) is_strict: bool,
    /// Whether it is hidden until it is loaded.
    pub(crate) is_deferred: bool,
}

impl Declaration {
    /// Reads a tool whose schema is in the field `schema`.
    pub(crate) fn read(tool: &mut Fields, schema: &str) -> Result<Self, Failure> {
        let name = tool.take_string("name")?.filter(|name| !name.is_empty());
        let parameters = tool.take_value(schema);
        if parameters.as_ref().is_some_and(|parameters| !parameters.is_object()) {
            return Err(Failure::invalid(schema, "must be a JSON Schema object"));
        }
        Ok(Self {
            name: name.ok_or_else(|| Failure::invalid("name", "must be a string that is not empty"))?,
            description: tool.take_string("description")?.unwrap_or_default(),
            parameters: parameters.unwrap_or_else(|| json!({"type": "object", "properties": {}})),
            is_strict: tool.take_flag("strict")? == Some(true),
            is_deferred: tool.take_flag("defer_loading")? == Some(true),
        })
    }

    fn into_tool(self) -> Option<Tool> {
        let mut function = json!({"name": self.name});
        if !self.description.is_empty() {
            function["description"] = self.description.into();
        }
        function["parameters"] = self.parameters;
        if self.is_strict {
            function["strict"] = true.into();
        }
        Tool::new(json!({"type": "function", "function": function}))
    }
}

#[derive(Default)]
pub(crate) struct ToolSet {
    tools: Vec<Declaration>,
    index_by_name: HashMap<String, usize>,
    shows_deferred: bool,
    /// The indexes of the tools that have come into view since the last [`Self::note_loading`].
    newly_shown: Vec<usize>,
    /// For each such tool's index, that of the message that loaded it.
    loaded_by: HashMap<usize, usize>,
    /// The hosted tools that are left out, by whether they reach the web.
    has_web_tool: bool,
    has_other_hosted_tool: bool,
}

impl ToolSet {
    /// Shows the deferred tools too, for a client that counts on the API's maker to search them.
    pub(crate) fn show_deferred(&mut self) {
        self.shows_deferred = true;
    }

    /// Notes a tool of this `type`, which the API's maker defines and the model is not offered.
    pub(crate) fn leave_out(&mut self, kind: &str) {
        if kind.starts_with("web_") {
            self.has_web_tool = true;
        } else {
            self.has_other_hosted_tool = true;
        }
    }

    /// Adds a tool, in place of any with its name.
    pub(crate) fn declare(&mut self, tool: Declaration) {
        let name = tool.name.clone();
        let is_shown = !tool.is_deferred;
        if let Some(&index) = self.index_by_name.get(&name) {
            self.tools[index] = Declaration { is_deferred: self.tools[index].is_deferred, ..tool };
        } else {
            self.index_by_name.insert(name.clone(), self.tools.len());
            self.tools.push(Declaration { is_deferred: true, ..tool });
        }
        self.set_shown(&name, is_shown);
    }

    pub(crate) fn set_shown(&mut self, name: &str, is_shown: bool) {
        let Some(&index) = self.index_by_name.get(name) else { return };
        if is_shown && self.tools[index].is_deferred {
            self.newly_shown.push(index);
        }
        self.tools[index].is_deferred = !is_shown;
    }

    /// Notes that the tools which have come into view did so at the end of `history`.
    pub(crate) fn note_loading(&mut self, history: &History) {
        let message = history.len().saturating_sub(1);
        self.loaded_by.extend(self.newly_shown.drain(..).map(|tool| (tool, message)));
    }

    /// Hides every tool but these, whether deferred or not.
    pub(crate) fn keep_only(&mut self, names: &HashSet<String>) {
        self.shows_deferred = false;
        for tool in &mut self.tools {
            tool.is_deferred = !names.contains(&tool.name);
        }
    }

    /// Gives the request the tools that are shown, which must be able to meet its `tool_choice`.
    pub(crate) fn add_to(mut self, request: &mut Request, repairs: &mut Faults) -> Result<(), Failure> {
        if self.tools.len() > MAX_TOOLS {
            return Err(Failure::invalid("tools", format!("must declare at most {MAX_TOOLS} tools in all")));
        }
        if self.has_web_tool || self.has_other_hosted_tool {
            repairs.extend([hosted::TOOL_LEFT_OUT]);
        }
        // Claude Code runs its WebSearch as a request with that one tool, and takes the answer for the search's
        // results. A model without the tool would make them up.
        let is_only_a_search = self.has_web_tool && !self.has_other_hosted_tool && self.tools.is_empty();
        if is_only_a_search && request.tool_choice != ToolChoice::None {
            let problem =
                "holds only a web search, which is not served; give the model a search tool of yours";
            return Err(Failure::invalid("tools", problem));
        }
        if let ToolChoice::Named(name) = &request.tool_choice {
            if !self.index_by_name.contains_key(name) {
                return Err(Failure::invalid("tool_choice", "must name one of the client's own `tools`"));
            }
            self.set_shown(name, true);
        }
        for (index, message) in self.loaded_by {
            let tool = &self.tools[index];
            if !self.shows_deferred && !tool.is_deferred {
                request.loaded_tools.push(LoadedTool { name: tool.name.clone(), message });
            }
        }
        let shown = self.tools.into_iter().filter(|tool| self.shows_deferred || !tool.is_deferred);
        request.conversation.tools = shown.filter_map(Declaration::into_tool).collect();
        if request.tool_choice == ToolChoice::Required && request.conversation.tools.is_empty() {
            return Err(Failure::invalid("tool_choice", "requires a call, but `tools` offers none"));
        }
        Ok(())
    }
}
