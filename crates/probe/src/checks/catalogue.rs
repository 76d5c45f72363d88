//! The built-in checks. Their requests are so plain that a tiny model can follow them.

use serde_json::{Value, json};
use truetoken_codec::{Conversation, FaultKind, Message, Role, Tool};

use super::{
    AgentLoop, Check, Contrast, Expect, ExpectedCall, RequestBuilder, Script, agent,
    builder::{GREETING, LIST_FILES, add, get_weather, glob, read_file, web_search, write_file},
};
use crate::{Options, api::Api, text::grouped};

pub(crate) const PREFIX_CACHE: &str = "prefix-cache";

/// The lengths of the costly checks' prompts, where the context allows. Hosts cache nothing under 1,024 to 4,096.
const AGENT_TOKENS: usize = 8000;
const CACHE_TOKENS: usize = 4500;
const LONG_TOKENS: usize = 32_000;
const MIN_LONG_TOKENS: usize = 1000;

const COUNT: &str = "Count to 20";
const TWO_STEPS: &str = "List all .rs files. Then read the file src/main.rs";
/// No model needs a tool for this, so a call shows that the server forced it.
const NEEDS_NO_TOOL: &str = r#"Say "Paris""#;
/// No longer than this, or the tiny model of the tests loses its place while it copies the text.
const LONG_TEXT: &str = "the quick brown fox jumps over the lazy dog and runs far away into the green forest where the old river turns";
const QUOTATION: Expect = Expect::Quotation { before: "the", marker: "</think>", after: "tag" };
const AGENT_PROMPT: &str = "You are a coding agent in a terminal. Use the tools to look at the project before you \
    answer. Never guess what a file contains.";

#[derive(Clone, Copy, PartialEq)]
enum Needs {
    Nothing,
    Reasoning,
    Tools,
    ToolsAndReasoning,
}

struct Entry {
    name: &'static str,
    about: &'static str,
    needs: Needs,
    contrast: Option<Contrast>,
    script: fn(&RequestBuilder<'_>) -> Script,
}

const fn check(
    name: &'static str,
    about: &'static str,
    needs: Needs,
    script: fn(&RequestBuilder<'_>) -> Script,
) -> Entry {
    Entry { name, about, needs, contrast: None, script }
}

impl Entry {
    const fn against(self, control: &'static str, blames: FaultKind) -> Self {
        Self { contrast: Some(Contrast { control, blames }), ..self }
    }

    /// Whether it is one of the checks called `names`, or the control of one.
    fn is_needed_for(&self, names: &[String]) -> bool {
        let mut named = CATALOGUE.iter().filter(|entry| names.iter().any(|name| name == entry.name));
        named.any(|entry| {
            entry.name == self.name || entry.contrast.is_some_and(|contrast| contrast.control == self.name)
        })
    }

    fn to_check(&self, builder: &RequestBuilder<'_>) -> Check {
        let needs_tools = matches!(self.needs, Needs::Tools | Needs::ToolsAndReasoning);
        let needs_reasoning = matches!(self.needs, Needs::Reasoning | Needs::ToolsAndReasoning);
        let script = if needs_tools && let Some(reason) = builder.profile.without_tools {
            Script::Skip(reason.into())
        } else if needs_reasoning && !builder.profile.reasons {
            Script::Skip("the model does not reason".into())
        } else {
            (self.script)(builder)
        };
        let mut check =
            Check { name: self.name.into(), about: self.about.into(), contrast: self.contrast, script };
        if let Some(reason) = builder.options.bars_costly(builder.target).filter(|_| check.is_costly()) {
            check.script = Script::Skip(reason.into());
        }
        check
    }
}

const CATALOGUE: &[Entry] = &[
    check("answer", "A plain answer arrives whole", Needs::Nothing, |builder| {
        turn(builder, builder.question(COUNT, &[]), Expect::Answer("20"))
    }),
    check("reasoning", "Reasoning is kept apart from the answer", Needs::Reasoning, |builder| {
        turn(builder, thinking(true, builder.question(GREETING, &[])), Expect::Reasoning)
    }),
    check("thinking-off", "With thinking off, the answer is the content", Needs::Reasoning, |builder| {
        turn(builder, thinking(false, builder.question(GREETING, &[])), Expect::NoReasoning)
    })
    .against("reasoning", FaultKind::ThinkingMode),
    check("quoted-marker", "An answer can quote a marker", Needs::Reasoning, |builder| {
        turn(builder, builder.question(r#"Say "the </think> tag""#, &[]), QUOTATION)
    })
    .against("reasoning", FaultKind::QuotedMarker),
    check("call", "A call with tool_choice auto", Needs::Tools, |builder| {
        call(builder, LIST_FILES, glob(), "glob", json!({}))
    }),
    check("call-required", "tool_choice required forces a call", Needs::Tools, |builder| {
        with_tool_choice(builder, NEEDS_NO_TOOL, &[get_weather()], "required".into())
    })
    .against("call", FaultKind::ToolChoice),
    check("call-named", "A named tool is the one called", Needs::Tools, |builder| {
        let choice = json!({"type": "function", "function": {"name": "get_weather"}});
        with_tool_choice(builder, NEEDS_NO_TOOL, &[get_weather(), glob()], choice)
    })
    .against("call", FaultKind::ToolChoice),
    check("call-none", "tool_choice none gives no call", Needs::Tools, |builder| {
        with_tool_choice(builder, LIST_FILES, &[glob()], "none".into())
    })
    .against("call", FaultKind::ToolChoice),
    check("system-prompt", "A system prompt and a read_file tool", Needs::Tools, |builder| {
        let conversation =
            builder.instructed(AGENT_PROMPT, "Read the file src/main.rs", &[glob(), read_file()]);
        turn(builder, conversation, reads_main())
    }),
    check("parallel-calls", "Two calls in one turn", Needs::Tools, |builder| {
        let calls = ["notes.txt", "README.md"]
            .map(|path| ExpectedCall { name: "read_file", arguments: json!({"path": path}) });
        let conversation = builder.question(r#"Read "notes.txt" and "README.md""#, &[read_file()]);
        turn(builder, conversation, Expect::Calls(calls.into()))
    }),
    check("hyphenated-name", "A tool with a hyphen in its name", Needs::Tools, |builder| {
        call(builder, r#"Search the web for "rust parsers""#, web_search(), "web-search", json!({}))
    })
    .against("call", FaultKind::GrammarVariant),
    check("long-arguments", "Long arguments arrive whole", Needs::Tools, |builder| {
        writes(builder, LONG_TEXT)
    }),
    check("non-ascii", "Arguments that are not ASCII arrive whole", Needs::Tools, |builder| {
        writes(builder, "naïve café 北京 🦀")
    }),
    check("quoted-in-call", "An argument can quote a marker", Needs::ToolsAndReasoning, |builder| {
        turn(builder, builder.question(&write_request("the </think> tag"), &[write_file()]), QUOTATION)
    })
    .against("non-ascii", FaultKind::QuotedMarker),
    check("schema", "Typed arguments fit their schema", Needs::Tools, |builder| {
        call(builder, "Add 12 and 30", add(), "add", json!({"a": 12, "b": 30}))
    }),
    check("tool-result", "An answer after a tool's result", Needs::Tools, |builder| {
        turn(builder, after_tool_result(builder), Expect::Answer("main.rs"))
    }),
    check("next-call", "A second call after a tool's result", Needs::Tools, |builder| {
        turn(
            builder,
            builder.after_a_call(TWO_STEPS, &[glob(), read_file()], &native_call_id(builder)),
            reads_main(),
        )
    }),
    check("foreign-ids", "A second call after one with a client's own id", Needs::Tools, |builder| {
        turn(builder, builder.after_a_call(TWO_STEPS, &[glob(), read_file()], "call_1"), reads_main())
    })
    .against("next-call", FaultKind::ToolId),
    check("agent-loop", "Two calls and an answer, in three rounds", Needs::Tools, |builder| {
        agent_loop(builder, Api::Chat)
    }),
    check(
        "reasoning-kept",
        "Reasoning in the history reaches the prompt",
        Needs::ToolsAndReasoning,
        |builder| Script::ReasoningHistory(after_tool_result(builder)),
    ),
    check(
        "reasoning-absent",
        "A history without its reasoning is accepted",
        Needs::ToolsAndReasoning,
        |builder| {
            let mut body = builder.body(after_tool_result(builder));
            for message in
                body["messages"].as_array_mut().into_iter().flatten().filter_map(Value::as_object_mut)
            {
                message.retain(|field, _| !field.starts_with("reasoning"));
            }
            Script::Turn(body.into(), Expect::Answer("main.rs"))
        },
    )
    .against("tool-result", FaultKind::ReasoningHistory),
    check("empty-message", "A history with an empty assistant turn is accepted", Needs::Nothing, |builder| {
        let mut conversation = builder.question(GREETING, &[]);
        conversation.messages.extend([Message::new(Role::Assistant, ""), Message::new(Role::User, GREETING)]);
        turn(builder, conversation, Expect::Answer(""))
    }),
    check("cut-answer", "An answer that is cut says length", Needs::Nothing, |builder| {
        Script::Turn(builder.body_with_limit(builder.question(COUNT, &[]), 16).into(), Expect::Cut)
    }),
    check("cut-call", "A call that is cut says length", Needs::Tools, |builder| {
        let mut conversation = builder.question(&write_request(&[LONG_TEXT; 2].join(" ")), &[write_file()]);
        // Otherwise the cut would fall in the reasoning.
        conversation.thinking = builder.profile.reasons.then_some(false);
        Script::Turn(builder.body_with_limit(conversation, 40).into(), Expect::Cut)
    }),
    check("shape", "Every client can read the reply's events", Needs::Nothing, |builder| {
        let has_tools = builder.profile.without_tools.is_none();
        Script::Turn(if has_tools { builder.call_request() } else { builder.greeting() }, Expect::Shape)
    }),
    check("usage", "Tokens are counted where clients look", Needs::Nothing, |builder| {
        Script::Turn(builder.greeting(), Expect::Usage)
    }),
    check(
        "template",
        "The server's prompt ids are those of the model's own template",
        Needs::Nothing,
        |builder| {
            if !builder.target.compares_prompts {
                return Script::Skip("needs --model".into());
            }
            let mut conversations = vec![builder.question(GREETING, &[])];
            if builder.profile.without_tools.is_none() {
                conversations.push(after_tool_result(builder));
            }
            Script::Prompts(conversations)
        },
    ),
    check("json-format", "An answer fits the schema in response_format", Needs::Nothing, json_format)
        .against("answer", FaultKind::BadFormat),
    check("recall", "Three facts are found in a short prompt", Needs::Nothing, |_| Script::Recall),
    check("image", "The model sees an image", Needs::Nothing, |builder| match builder.target.sees_images() {
        Some(false) => Script::Skip("the server says that the model takes no images".into()),
        _ => Script::Image,
    })
    .against("recall", FaultKind::LostImage),
    check("messages-api", "An agent's loop in the Messages API", Needs::Nothing, |builder| {
        agent_loop(builder, Api::Messages)
    })
    .against("agent-loop", FaultKind::MessagesApi),
    check("responses-api", "An agent's loop in the Responses API", Needs::Nothing, |builder| {
        agent_loop(builder, Api::Responses)
    })
    .against("agent-loop", FaultKind::ResponsesApi),
    check(
        "agent-prompt",
        "An agent's loop with a long system prompt and 20 tools",
        Needs::Tools,
        agent_prompt,
    )
    .against("agent-loop", FaultKind::AgentPrompt),
    check(PREFIX_CACHE, "A second turn finds the first in the cache", Needs::Nothing, |builder| {
        at_least(MIN_LONG_TOKENS, builder.fitted(CACHE_TOKENS), Script::PrefixCache)
    }),
    check("long-prompt", "Three facts are found in a long prompt", Needs::Nothing, |builder| {
        match builder.options.long_prompt_tokens {
            Some(tokens) => Script::LongPrompt(tokens.get().max(MIN_LONG_TOKENS)),
            None => at_least(MIN_LONG_TOKENS, builder.fitted(LONG_TOKENS), Script::LongPrompt),
        }
    })
    .against("recall", FaultKind::LostContext),
];

/// Whether the built-in check of this name is to run, for its own sake.
pub(crate) fn wants(options: &Options, name: &str) -> bool {
    options.requests.is_none()
        && (options.checks.is_empty() || options.checks.iter().any(|wanted| wanted == name))
}

/// The names of the built-in checks, in the order in which they run.
pub fn check_names() -> impl Iterator<Item = &'static str> {
    CATALOGUE.iter().map(|entry| entry.name)
}

/// The checks that were asked for and their controls, or else all.
pub(super) fn checks(builder: &RequestBuilder<'_>) -> Vec<Check> {
    let names = &builder.options.checks;
    let wanted = CATALOGUE.iter().filter(|entry| names.is_empty() || entry.is_needed_for(names));
    wanted.map(|entry| entry.to_check(builder)).collect()
}

fn turn(builder: &RequestBuilder<'_>, conversation: Conversation, expect: Expect) -> Script {
    Script::Turn(builder.body(conversation).into(), expect)
}

/// A model that has no tools is only greeted.
fn agent_loop(builder: &RequestBuilder<'_>, api: Api) -> Script {
    if let Some(reason) = builder.profile.lacks(api) {
        return Script::Skip(reason.to_owned().into());
    }
    let start = match builder.profile.without_tools {
        None => builder.question(TWO_STEPS, &[glob(), read_file()]),
        Some(_) => builder.question(GREETING, &[]),
    };
    Script::AgentLoop(AgentLoop { start, api, long_tokens: None })
}

fn agent_prompt(builder: &RequestBuilder<'_>) -> Script {
    at_least(agent::MIN_TOKENS, builder.fitted(AGENT_TOKENS), |tokens| {
        let start = builder.instructed(&agent::system_prompt(tokens), TWO_STEPS, &agent::tools());
        Script::AgentLoop(AgentLoop { start, api: Api::Chat, long_tokens: Some(tokens) })
    })
}

/// The script for a prompt of `tokens`, unless those are too few to show anything.
fn at_least(needed: usize, tokens: usize, script: impl FnOnce(usize) -> Script) -> Script {
    if tokens < needed {
        let reason = format!(
            "the context has no room for a prompt of {} tokens, and agents send more",
            grouped(needed)
        );
        return Script::Skip(reason.into());
    }
    script(tokens)
}

/// The question does not ask for JSON, so an answer that fits shows that the server saw to it. No value is free
/// text, in which a small model could run on.
fn json_format(builder: &RequestBuilder<'_>) -> Script {
    let schema = json!({
        "type": "object",
        "properties": {"city": {"type": "string", "enum": ["Paris", "Rome"]}, "is_capital": {"type": "boolean"}},
        "required": ["city", "is_capital"],
        "additionalProperties": false,
    });
    let mut body = builder.body(builder.question(NEEDS_NO_TOOL, &[]));
    body["response_format"] =
        json!({"type": "json_schema", "json_schema": {"name": "place", "strict": true, "schema": schema}});
    Script::Turn(body.into(), Expect::Format)
}

fn thinking(thinks: bool, conversation: Conversation) -> Conversation {
    Conversation { thinking: Some(thinks), ..conversation }
}

fn call(
    builder: &RequestBuilder<'_>,
    question: &str,
    tool: Tool,
    name: &'static str,
    arguments: Value,
) -> Script {
    turn(builder, builder.question(question, &[tool]), Expect::Calls(vec![ExpectedCall { name, arguments }]))
}

/// The choice is written as a client writes it, whatever the server is known to make of it.
fn with_tool_choice(builder: &RequestBuilder<'_>, question: &str, tools: &[Tool], choice: Value) -> Script {
    let mut body = builder.body(builder.question(question, tools));
    body["tool_choice"] = choice;
    Script::Turn(body.into(), Expect::Anything)
}

fn write_request(text: &str) -> String {
    format!(r#"Write "{text}" to notes.txt"#)
}

fn writes(builder: &RequestBuilder<'_>, text: &str) -> Script {
    call(builder, &write_request(text), write_file(), "write_file", json!({"content": text}))
}

fn reads_main() -> Expect {
    Expect::Calls(vec![ExpectedCall { name: "read_file", arguments: json!({"path": "src/main.rs"}) }])
}

/// A conversation in which a tool has just given all that was asked for.
fn after_tool_result(builder: &RequestBuilder<'_>) -> Conversation {
    builder.after_a_call("List all .rs files", &[glob()], &native_call_id(builder))
}

/// Where the prompt shows no ids, nine letters and digits suit every server, Mistral's included.
fn native_call_id(builder: &RequestBuilder<'_>) -> String {
    builder.profile.family.call_id("glob", 0).unwrap_or_else(|| "a1B2c3D4e".into())
}
