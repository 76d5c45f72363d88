//! Open models know only functions in one flat list. This makes every kind of tool one, and remembers the way back.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};
use truetoken_turn::{Request, ToolChoice};

use crate::{
    api::{
        blocks::{Declaration, Toolbox, unserved_type},
        options::MOST_TOOLS,
    },
    body::Fields,
    failure::Failure,
};

/// The one argument of a function that stands for a custom tool, which takes free text.
pub(super) const CUSTOM_ARGUMENT: &str = "input";
/// The function that stands for the client's search of its deferred tools.
pub(super) const TOOL_SEARCH: &str = "tool_search";
/// A namespace is repeated in the name of each of its tools.
const LONGEST_NAMESPACE: usize = 256;

/// What a function stands for.
#[derive(PartialEq)]
pub(super) struct Origin {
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
pub(super) struct Tools {
    toolbox: Toolbox,
    origins: HashMap<String, Origin>,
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

impl Tools {
    /// Reads the `tools` of a request or of an item, and returns their names.
    pub(super) fn read_list(&mut self, fields: &mut Fields, is_loaded: bool) -> Result<Vec<String>, Failure> {
        let mut scope = Scope { is_loaded, ..Scope::default() };
        fields.read_each("tools", MOST_TOOLS, |tool| self.read_tool(tool, &mut scope))?;
        Ok(scope.names)
    }

    fn read_tool(&mut self, mut tool: Fields, scope: &mut Scope) -> Result<(), Failure> {
        match tool.require_string("type")?.as_str() {
            "function" => self.declare(ToolKind::Function, tool, scope)?,
            "custom" => {
                let schema = free_text_schema(tool.0.get("format"));
                tool.0.insert("parameters".into(), schema);
                self.declare(ToolKind::Custom, tool, scope)?;
            }
            "tool_search" if tool.0.get("execution").is_some_and(|side| side == "client") => {
                tool.0.insert("name".into(), TOOL_SEARCH.into());
                self.declare(ToolKind::Search, tool, scope)?;
            }
            "tool_search" => self.toolbox.wants_tool_search = true,
            "namespace" if scope.namespace.is_none() => {
                let name = tool.require_string("name")?;
                if name.len() > LONGEST_NAMESPACE {
                    return Err(Failure::invalid(
                        "name",
                        format!("must be at most {LONGEST_NAMESPACE} bytes"),
                    ));
                }
                scope.namespace = Some(name);
                scope.introduction = tool.take_string("description")?.unwrap_or_default();
                tool.read_each("tools", MOST_TOOLS, |tool| self.read_tool(tool, scope))?;
                (scope.namespace, scope.introduction) = (None, String::new());
            }
            kind if kind.starts_with("web_search") => self.toolbox.wants_web_search = true,
            kind => return Err(unserved_type(kind, "declare a function or a custom tool")),
        }
        Ok(())
    }

    fn declare(&mut self, kind: ToolKind, mut tool: Fields, scope: &mut Scope) -> Result<(), Failure> {
        let mut tool = Declaration::read(&mut tool, "parameters")?;
        let name = flat_name(scope.namespace.as_deref(), &tool.name);
        let origin = Origin { kind, name: tool.name, namespace: scope.namespace.clone() };
        if self.origins.get(&name).is_some_and(|other| *other != origin) {
            return Err(Failure::invalid(
                "name",
                format!("makes a second tool called {name:.100}; rename one"),
            ));
        }
        self.origins.insert(name.clone(), origin);
        scope.names.push(name.clone());
        tool.name = name;
        tool.is_deferred &= !scope.is_loaded;
        if !scope.introduction.is_empty() {
            tool.description = format!("{}\n\n{}", std::mem::take(&mut scope.introduction), tool.description);
        }
        self.toolbox.declare(tool);
        Ok(())
    }

    /// Reads `tool_choice`, gives the request its tools, and returns what each stands for.
    pub(super) fn hand_to(
        mut self,
        request: &mut Request,
        fields: &mut Fields,
    ) -> Result<HashMap<String, Origin>, Failure> {
        let choice = if fields.0.get("tool_choice").is_some_and(Value::is_object) {
            fields.read_object("tool_choice", |choice| self.read_choice(choice))?.unwrap_or_default()
        } else {
            read_mode(fields, "tool_choice")?
        };
        request.tool_choice = choice;
        self.toolbox.hand_to(request)?;
        Ok(self.origins)
    }

    fn read_choice(&mut self, mut choice: Fields) -> Result<ToolChoice, Failure> {
        match choice.require_string("type")?.as_str() {
            "function" | "custom" => Ok(ToolChoice::Named(read_name(&mut choice)?)),
            "allowed_tools" => {
                let mut allowed = HashSet::new();
                choice.read_each("tools", MOST_TOOLS, |mut tool| {
                    // The API's maker's tools have no name, and the model is not shown them anyway.
                    if tool.0.contains_key("name") {
                        allowed.insert(read_name(&mut tool)?);
                    }
                    Ok(())
                })?;
                self.toolbox.keep_only(&allowed);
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
    if let Some((syntax, grammar)) =
        format.and_then(|format| format["syntax"].as_str().zip(format["definition"].as_str()))
    {
        description += &format!(" It must follow this {syntax} grammar:\n{grammar}");
    }
    let argument = json!({"type": "string", "description": description});
    json!({"type": "object", "properties": {CUSTOM_ARGUMENT: argument}, "required": [CUSTOM_ARGUMENT]})
}
