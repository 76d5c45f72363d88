//! The built-in checks. Their requests are so plain that a tiny model can follow them.

use serde_json::{Value, json};
use truetoken_codec::{Conversation, FaultKind, Message, Role, Tool};

use super::{
    Author, Check, Contrast, Expect, Script,
    author::{GREETING, LIST_FILES, add, get_weather, glob, read_file, web_search, write_file},
};

const COUNT: &str = "Count to 20";
const TWO_STEPS: &str = "List all .rs files. Then read the file src/main.rs";
/// No model needs a tool for this, so a call shows that the server forced it.
const NEEDS_NO_TOOL: &str = r#"Say "Paris""#;
/// The stand-in model loses its place in a longer one.
const LONG_TEXT: &str = "the quick brown fox jumps over the lazy dog and runs far away into the green forest where the old river turns";
const QUOTATION: Expect = Expect::Quotation(["the", "</think>", "tag"]);
const AGENT_PROMPT: &str = "You are a coding agent in a terminal. Use the tools to look at the project before you \
    answer. Never guess what a file contains.";

#[derive(Clone, Copy, PartialEq)]
enum Needs {
    Nothing,
    Reasoning,
    Tools,
    Both,
}

struct Entry {
    name: &'static str,
    about: &'static str,
    needs: Needs,
    contrast: Option<Contrast>,
    script: fn(&Author<'_>) -> Script,
}

const fn check(
    name: &'static str,
    about: &'static str,
    needs: Needs,
    script: fn(&Author<'_>) -> Script,
) -> Entry {
    Entry { name, about, needs, contrast: None, script }
}

impl Entry {
    const fn against(self, control: &'static str, blames: FaultKind) -> Self {
        Self { contrast: Some(Contrast { control, blames }), ..self }
    }
}

const CATALOGUE: &[Entry] = &[
    check("answer", "A plain answer arrives whole", Needs::Nothing, |author| {
        turn(author, author.asking(COUNT, &[]), Expect::Answer("20"))
    }),
    check("reasoning", "Reasoning is kept apart from the answer", Needs::Reasoning, |author| {
        turn(author, thinking(true, author.asking(GREETING, &[])), Expect::Reasoning)
    }),
    check("thinking-off", "With thinking off, the answer is the content", Needs::Reasoning, |author| {
        turn(author, thinking(false, author.asking(GREETING, &[])), Expect::NoReasoning)
    })
    .against("reasoning", FaultKind::ThinkingMode),
    check("quoted-marker", "An answer can quote a marker", Needs::Reasoning, |author| {
        turn(author, author.asking(r#"Say "the </think> tag""#, &[]), QUOTATION)
    })
    .against("reasoning", FaultKind::QuotedMarker),
    check("call", "A call with tool_choice auto", Needs::Tools, |author| {
        call(author, LIST_FILES, glob(), "glob", json!({}))
    }),
    check("call-required", "tool_choice required forces a call", Needs::Tools, |author| {
        choosing(author, NEEDS_NO_TOOL, &[get_weather()], "required".into())
    })
    .against("call", FaultKind::ToolChoice),
    check("call-named", "A named tool is the one called", Needs::Tools, |author| {
        let choice = json!({"type": "function", "function": {"name": "get_weather"}});
        choosing(author, NEEDS_NO_TOOL, &[get_weather(), glob()], choice)
    })
    .against("call", FaultKind::ToolChoice),
    check("call-none", "tool_choice none gives no call", Needs::Tools, |author| {
        choosing(author, LIST_FILES, &[glob()], "none".into())
    })
    .against("call", FaultKind::ToolChoice),
    check("system-prompt", "A system prompt and a read_file tool", Needs::Tools, |author| {
        let mut conversation = author.asking("Read the file src/main.rs", &[glob(), read_file()]);
        let own = conversation.messages.extract_if(.., |message| message.role == Role::System);
        let prompt = own.fold(AGENT_PROMPT.to_owned(), |prompt, message| prompt + " " + &message.text());
        conversation.messages.insert(0, Message::new(Role::System, prompt));
        turn(author, conversation, reads_main())
    }),
    check("parallel-calls", "Two calls in one turn", Needs::Tools, |author| {
        let calls = ["notes.txt", "README.md"].map(|path| ("read_file", json!({"path": path})));
        let conversation = author.asking(r#"Read "notes.txt" and "README.md""#, &[read_file()]);
        turn(author, conversation, Expect::Calls(calls.into()))
    }),
    check("hyphenated-name", "A tool with a hyphen in its name", Needs::Tools, |author| {
        call(author, r#"Search the web for "rust parsers""#, web_search(), "web-search", json!({}))
    })
    .against("call", FaultKind::GrammarVariant),
    check("long-arguments", "Long arguments arrive whole", Needs::Tools, |author| writes(author, LONG_TEXT)),
    check("non-ascii", "Arguments that are not ASCII arrive whole", Needs::Tools, |author| {
        writes(author, "naïve café 北京 🦀")
    }),
    check("quoted-in-call", "An argument can quote a marker", Needs::Both, |author| {
        turn(author, author.asking(&write_request("the </think> tag"), &[write_file()]), QUOTATION)
    })
    .against("non-ascii", FaultKind::QuotedMarker),
    check("schema", "Typed arguments fit their schema", Needs::Tools, |author| {
        call(author, "Add 12 and 30", add(), "add", json!({"a": 12, "b": 30}))
    }),
    check("tool-result", "An answer after a tool's result", Needs::Tools, |author| {
        turn(author, answered(author), Expect::Answer("main.rs"))
    }),
    check("next-call", "A second call after a tool's result", Needs::Tools, |author| {
        turn(author, author.after_a_call(TWO_STEPS, &[glob(), read_file()], &own_id(author)), reads_main())
    }),
    check("foreign-ids", "A second call after one with a client's own id", Needs::Tools, |author| {
        turn(author, author.after_a_call(TWO_STEPS, &[glob(), read_file()], "call_1"), reads_main())
    })
    .against("next-call", FaultKind::ToolId),
    check("agent-loop", "Two calls and an answer, in three rounds", Needs::Tools, |author| {
        Script::AgentLoop(author.asking(TWO_STEPS, &[glob(), read_file()]))
    }),
    check("reasoning-kept", "Reasoning in the history reaches the prompt", Needs::Both, |author| {
        Script::ReasoningHistory(answered(author))
    }),
    check("reasoning-absent", "A history without its reasoning is accepted", Needs::Both, |author| {
        let mut body = author.body(answered(author));
        for message in body["messages"].as_array_mut().into_iter().flatten().filter_map(Value::as_object_mut)
        {
            message.retain(|field, _| !field.starts_with("reasoning"));
        }
        Script::Turn(body.into(), Expect::Answer("main.rs"))
    })
    .against("tool-result", FaultKind::ReasoningHistory),
    check("empty-message", "A history with an empty assistant turn is accepted", Needs::Nothing, |author| {
        let mut conversation = author.asking(GREETING, &[]);
        conversation.messages.extend([Message::new(Role::Assistant, ""), Message::new(Role::User, GREETING)]);
        turn(author, conversation, Expect::Answer(""))
    }),
    check("cut-answer", "An answer that is cut says length", Needs::Nothing, |author| {
        Script::Turn(author.body_within(author.asking(COUNT, &[]), 16).into(), Expect::Cut)
    }),
    check("cut-call", "A call that is cut says length", Needs::Tools, |author| {
        let mut conversation = author.asking(&write_request(&[LONG_TEXT; 2].join(" ")), &[write_file()]);
        // Otherwise the cut would fall in the reasoning.
        conversation.thinking = author.profile.reasons.then_some(false);
        Script::Turn(author.body_within(conversation, 40).into(), Expect::Cut)
    }),
    check("shape", "Every client can read the reply's events", Needs::Nothing, |author| {
        let has_tools = author.profile.without_tools.is_none();
        Script::Turn(if has_tools { author.first_call() } else { author.greeting() }, Expect::Shape)
    }),
    check("usage", "Tokens are counted where clients look", Needs::Nothing, |author| {
        Script::Turn(author.greeting(), Expect::Usage)
    }),
    check(
        "template",
        "The server's prompt ids are those of the model's own template",
        Needs::Nothing,
        |author| {
            if !author.target.compares_prompts {
                return Script::Skip("needs --model");
            }
            let mut conversations = vec![author.asking(GREETING, &[])];
            if author.profile.without_tools.is_none() {
                conversations.push(answered(author));
            }
            Script::Prompts(conversations)
        },
    ),
];

/// The names of the built-in checks, in the order in which they run.
pub fn check_names() -> impl Iterator<Item = &'static str> {
    CATALOGUE.iter().map(|entry| entry.name)
}

/// The checks that were asked for and their controls, or else all.
pub(super) fn checks(author: &Author<'_>) -> Vec<Check> {
    let only = &author.options.checks;
    let named =
        || CATALOGUE.iter().filter(|entry| only.is_empty() || only.iter().any(|name| name == entry.name));
    let is_wanted = |entry: &&Entry| {
        named().any(|named| {
            named.name == entry.name || named.contrast.is_some_and(|it| it.control == entry.name)
        })
    };
    let check = |entry: &Entry| Check {
        name: entry.name.into(),
        about: entry.about.into(),
        contrast: entry.contrast,
        script: match (entry.needs, author.profile.without_tools) {
            (Needs::Tools | Needs::Both, Some(reason)) => Script::Skip(reason),
            (Needs::Reasoning | Needs::Both, _) if !author.profile.reasons => {
                Script::Skip("the model does not reason")
            }
            _ => (entry.script)(author),
        },
    };
    CATALOGUE.iter().filter(is_wanted).map(check).collect()
}

fn turn(author: &Author<'_>, conversation: Conversation, expect: Expect) -> Script {
    Script::Turn(author.body(conversation).into(), expect)
}

fn thinking(thinks: bool, conversation: Conversation) -> Conversation {
    Conversation { thinking: Some(thinks), ..conversation }
}

fn call(author: &Author<'_>, question: &str, tool: Tool, name: &'static str, arguments: Value) -> Script {
    turn(author, author.asking(question, &[tool]), Expect::Calls(vec![(name, arguments)]))
}

/// The choice is written as a client writes it, whatever the server is known to make of it.
fn choosing(author: &Author<'_>, question: &str, tools: &[Tool], choice: Value) -> Script {
    let mut body = author.body(author.asking(question, tools));
    body["tool_choice"] = choice;
    Script::Turn(body.into(), Expect::Anything)
}

fn write_request(text: &str) -> String {
    format!(r#"Write "{text}" to notes.txt"#)
}

fn writes(author: &Author<'_>, text: &str) -> Script {
    call(author, &write_request(text), write_file(), "write_file", json!({"content": text}))
}

fn reads_main() -> Expect {
    Expect::Calls(vec![("read_file", json!({"path": "src/main.rs"}))])
}

/// A conversation in which a tool has just given all that was asked for.
fn answered(author: &Author<'_>) -> Conversation {
    author.after_a_call("List all .rs files", &[glob()], &own_id(author))
}

/// Where the prompt shows no ids, nine letters and digits suit every server, Mistral's included.
fn own_id(author: &Author<'_>) -> String {
    author.profile.family.call_id("glob", 0).unwrap_or_else(|| "a1B2c3D4e".into())
}
