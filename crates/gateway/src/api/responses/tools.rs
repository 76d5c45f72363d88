//! Open models know only functions in one flat list. This makes every kind of tool one, and remembers the way back.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};
use truetoken_codec::Faults;
use truetoken_turn::{Request, ToolChoice};

use crate::{
    api::{
        blocks::{Declaration, History, ToolSet, unserved_type},
        options::MAX_TOOLS,
    },
    body::Fields,
    failure::Failure,
};

/// The one argument of a function that stands for a custom tool, which takes free text.
pub(super) const CUSTOM_ARGUMENT: &str = "input";
/// The function that stands for the client's search of its deferred tools.
pub(super) const TOOL_SEARCH: &str = "tool_search";
/// A namespace is repeated in the name of each of its tools.
const MAX_NAMESPACE_BYTES: usize = 256;

/// The tool that a function stands for, as the client declared it.
#[derive(PartialEq)]
pub(super) struct DeclaredTool {
    pub(super) kind: ToolKind,
    pub(super) name: String,
    pub(super) namespace: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum ToolKind {
    Function,
    Custom,
    Search,
}

/// The name that the model knows a tool by.
pub(super) fn flat_name(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        None | Some("" | "functions") => name.into(),
        Some(namespace) => format!("{}__{name}", namespace.trim_end_matches('_')),
    }
}

/// Reads the `name` and `namespace` by which a call or a choice refers to a tool.
pub(super) fn read_name(fields: &mut Fields) -> Result<String, Failure> {
    Ok(flat_name(fields.take_string("namespace")?.as_deref(), &fields.require_string("name")?))
}

#[derive(Default)]
pub(super) struct ToolReader {
    tool_set: ToolSet,
    declared: HashMap<String, DeclaredTool>,
}

/// Where a tool was declared.
#[derive(Default)]
struct Scope {
    namespace: Option<String>,
    /// The namespace's description, until its first tool takes it.
    introduction: String,
    /// Whether the tool is shown even if it is marked as deferred.
    is_loaded: bool,
    /// The tools that have been declared here.
    names: Vec<String>,
}

impl ToolReader {
    /// Reads the `tools` of a request or of an item that declares more.
    pub(super) fn read_declared(&mut self, fields: &mut Fields) -> Result<(), Failure> {
        self.read_list(fields, &mut Scope::default())
    }

    /// Reads the `tools` that a search has found, and returns their names.
    pub(super) fn read_loaded(&mut self, fields: &mut Fields) -> Result<Vec<String>, Failure> {
        let mut scope = Scope { is_loaded: true, ..Scope::default() };
        self.read_list(fields, &mut scope)?;
        Ok(scope.names)
    }

    pub(super) fn note_loading(&mut self, history: &History) {
        self.tool_set.note_loading(history);
    }

    fn read_list(&mut self, fields: &mut Fields, scope: &mut Scope) -> Result<(), Failure> {
        fields.read_each("tools", MAX_TOOLS, |tool| self.read_tool(tool, scope))
    }

    fn read_tool(&mut self, mut tool: Fields, scope: &mut Scope) -> Result<(), Failure> {
        match tool.require_string("type")?.as_str() {
            "function" => self.declare(ToolKind::Function, tool, scope)?,
            "custom" => {
                let schema = free_text_schema(tool.get("format"));
                tool.insert("parameters", schema);
                self.declare(ToolKind::Custom, tool, scope)?;
            }
            "tool_search" if tool.get_str("execution") == Some("client") => {
                tool.insert("name", TOOL_SEARCH);
                self.declare(ToolKind::Search, tool, scope)?;
            }
            "tool_search" => self.tool_set.show_deferred(),
            "namespace" => self.read_namespace(tool, scope)?,
            kind => self.tool_set.leave_out(kind),
        }
        Ok(())
    }

    fn read_namespace(&mut self, mut namespace: Fields, scope: &mut Scope) -> Result<(), Failure> {
        if scope.namespace.is_some() {
            return Err(unserved_type("namespace", "do not put one namespace inside another"));
        }
        let name = namespace.require_string("name")?;
        if name.len() > MAX_NAMESPACE_BYTES {
            return Err(Failure::invalid("name", format!("must be at most {MAX_NAMESPACE_BYTES} bytes")));
        }
        scope.namespace = Some(name);
        scope.introduction = namespace.take_string("description")?.unwrap_or_default();
        self.read_list(&mut namespace, scope)?;
        scope.namespace = None;
        scope.introduction.clear();
        Ok(())
    }

    fn declare(&mut self, kind: ToolKind, mut tool: Fields, scope: &mut Scope) -> Result<(), Failure> {
        let mut tool = Declaration::read(&mut tool, "parameters")?;
        let name = flat_name(scope.namespace.as_deref(), &tool.name);
        let declared = DeclaredTool { kind, name: tool.name, namespace: scope.namespace.clone() };
        if self.declared.get(&name).is_some_and(|other| *other != declared) {
            return Err(Failure::invalid(
                "name",
                format!("makes a second tool called {name:.100}; rename one"),
            ));
        }
        self.declared.insert(name.clone(), declared);
        scope.names.push(name.clone());
        tool.name = name;
        tool.is_deferred &= !scope.is_loaded;
        if !scope.introduction.is_empty() {
            tool.description = format!("{}\n\n{}", std::mem::take(&mut scope.introduction), tool.description);
        }
        self.tool_set.declare(tool);
        Ok(())
    }

    /// Reads `tool_choice`, gives the request its tools, and returns what each stands for.
    pub(super) fn add_to(
        mut self,
        request: &mut Request,
        fields: &mut Fields,
        repairs: &mut Faults,
    ) -> Result<HashMap<String, DeclaredTool>, Failure> {
        let choice = if fields.get("tool_choice").is_some_and(Value::is_object) {
            fields.read_object("tool_choice", |choice| self.read_choice(choice))?.unwrap_or_default()
        } else {
            read_mode(fields, "tool_choice")?
        };
        request.tool_choice = choice;
        self.tool_set.add_to(request, repairs)?;
        Ok(self.declared)
    }

    fn read_choice(&mut self, mut choice: Fields) -> Result<ToolChoice, Failure> {
        match choice.require_string("type")?.as_str() {
            "function" | "custom" => Ok(ToolChoice::Named(read_name(&mut choice)?)),
            "allowed_tools" => {
                let mut allowed = HashSet::new();
                choice.read_each("tools", MAX_TOOLS, |mut tool| {
                    // The API's maker's tools have no name, and the model is not shown them anyway.
                    if tool.contains("name") {
                        allowed.insert(read_name(&mut tool)?);
                    }
                    Ok(())
                })?;
                self.tool_set.keep_only(&allowed);
                read_mode(&mut choice, "mode")
            }
            kind => Err(unserved_type(kind, "choose a function or a custom tool")),
        }
    }
}

fn read_mode(fields: &mut Fields, name: &str) -> Result<ToolChoice, Failure> {
    match fields.take_string(name)?.as_deref() {
        None | Some("auto") => Ok(ToolChoice::Auto),
        Some("none") => Ok(ToolChoice::None),
        Some("required") => Ok(ToolChoice::Required),
        Some(_) => Err(Failure::invalid(name, r#"must be "auto", "none" or "required""#)),
    }
}

/// A custom tool's grammar is shown to the model, but not enforced.
fn free_text_schema(format: Option<&Value>) -> Value {
    let mut description = String::from("The tool's whole input, as free text.");
    if let Some(format) = format
        && let Some(syntax) = format["syntax"].as_str()
        && let Some(grammar) = format["definition"].as_str()
    {
        description += &format!(" It must follow this {syntax} grammar:\n{grammar}");
    }
    let argument = json!({"type": "string", "description": description});
    json!({"type": "object", "properties": {CUSTOM_ARGUMENT: argument}, "required": [CUSTOM_ARGUMENT]})
}
