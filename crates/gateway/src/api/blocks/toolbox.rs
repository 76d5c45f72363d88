//! Settles which tools the model is shown. Agents defer most of theirs, and load them as the conversation goes.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};
use truetoken_codec::Tool;
use truetoken_turn::{Request, ToolChoice};

use crate::{api::options::MOST_TOOLS, body::Fields, failure::Failure};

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
        let parameters = tool.0.shift_remove(schema);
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
pub(crate) struct Toolbox {
    tools: Vec<Declaration>,
    places: HashMap<String, usize>,
    /// Whether the client counts on the API's maker to search the deferred tools.
    pub(crate) wants_tool_search: bool,
    /// Whether it offers the model a web search that the API's maker would run.
    pub(crate) wants_web_search: bool,
}

impl Toolbox {
    /// Adds a tool, in place of any with its name.
    pub(crate) fn declare(&mut self, tool: Declaration) {
        if let Some(&place) = self.places.get(&tool.name) {
            self.tools[place] = tool;
        } else {
            self.places.insert(tool.name.clone(), self.tools.len());
            self.tools.push(tool);
        }
    }

    pub(crate) fn set_shown(&mut self, name: &str, is_shown: bool) {
        if let Some(&place) = self.places.get(name) {
            self.tools[place].is_deferred = !is_shown;
        }
    }

    /// Hides every tool but these, whether deferred or not.
    pub(crate) fn keep_only(&mut self, names: &HashSet<String>) {
        self.wants_tool_search = false;
        self.tools.iter_mut().for_each(|tool| tool.is_deferred = !names.contains(&tool.name));
    }

    /// Gives the request the tools that are shown, which must be able to meet its `tool_choice`.
    pub(crate) fn hand_to(mut self, request: &mut Request) -> Result<(), Failure> {
        if self.tools.len() > MOST_TOOLS {
            return Err(Failure::invalid("tools", format!("must declare at most {MOST_TOOLS} tools in all")));
        }
        // An agent offers a search among its tools and can do without. Alone, it is the whole task.
        if self.wants_web_search && self.tools.is_empty() {
            let problem =
                "holds only a web search, which is not served; give the model a search tool of yours";
            return Err(Failure::invalid("tools", problem));
        }
        if let ToolChoice::Named(name) = &request.tool_choice {
            if !self.places.contains_key(name) {
                return Err(Failure::invalid("tool_choice", "must name one of the client's own `tools`"));
            }
            self.set_shown(name, true);
        }
        let shown = self.tools.into_iter().filter(|tool| self.wants_tool_search || !tool.is_deferred);
        request.conversation.tools = shown.filter_map(Declaration::into_tool).collect();
        if request.tool_choice == ToolChoice::Required && request.conversation.tools.is_empty() {
            return Err(Failure::invalid("tool_choice", "requires a call, but `tools` offers none"));
        }
        Ok(())
    }
}
