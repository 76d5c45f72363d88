//! An agent's long conversation, rendered and encoded again after each round.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use truetoken_codec::{Codec, Conversation, Message, Quoting, Role, Tool, ToolCall};

use crate::{
    Setup, percentile, print_head, python, timed,
    tokenizers::{read_corpus, take},
};

/// With these sizes, the rounds before the first timed one make about 200,000 tokens.
const ROUNDS: usize = 180;
const REASONING_BYTES: usize = 500;
const RESULT_BYTES: usize = 4000;
const TIMED_ROUNDS: usize = 21;
const TOOLS: usize = 12;

pub(crate) fn compare(setup: &Setup) -> Result<()> {
    let codec = Codec::open(&setup.model, None)?;
    let english = read_corpus(setup, "English")?;
    let code = read_corpus(setup, "Code")?;
    let mut english = english.as_str();
    let mut code = code.as_str();
    let mut conversation = Conversation {
        tools: (0..TOOLS).filter_map(|number| tool(number, take(&mut english, 600))).collect(),
        messages: vec![
            Message::new(Role::System, take(&mut english, 8000)),
            Message::new(Role::User, take(&mut english, 400)),
        ],
        ..Conversation::default()
    };

    let mut prompts = Vec::new();
    let mut times = Vec::new();
    let mut variables = Vec::new();
    for round in 0..=ROUNDS + TIMED_ROUNDS {
        let reasoning = take(&mut english, REASONING_BYTES);
        let result = take(&mut code, RESULT_BYTES);
        conversation.messages.extend(messages(round, reasoning, result));
        if round >= ROUNDS {
            let (prompt, time) = timed(|| codec.render(&conversation, Quoting::Guarded));
            let prompt = prompt?;
            variables.push(template_variables(&conversation, &prompt.text)?);
            prompts.push(prompt.ids);
            times.push(time);
        }
    }
    let (expected, mut their_times): (Vec<_>, Vec<_>) =
        python::run(setup, "render", variables.into())?.into_iter().unzip();
    ensure!(prompts == expected, "truetoken's prompts differ from the reference's");

    let title =
        format!("Rendering and encoding {} tokens in {} messages, in ms", prompts[0].len(), 2 * ROUNDS + 4);
    print_head(&title, &["Turn", "truetoken", "jinja2 with tiktoken", "Ratio"]);
    print_row("The first", times[0], their_times[0]);
    print_row("Each next one", percentile(&mut times[1..], 50), percentile(&mut their_times[1..], 50));
    Ok(())
}

fn tool(number: usize, description: &str) -> Option<Tool> {
    let properties =
        json!({"path": {"type": "string", "description": "Where to look."}, "limit": {"type": "integer"}});
    let parameters = json!({"type": "object", "properties": properties, "required": ["path"]});
    let function =
        json!({"name": format!("tool_{number}"), "description": description, "parameters": parameters});
    Tool::new(json!({"type": "function", "function": function}))
}

fn messages(round: usize, reasoning: &str, result: &str) -> [Message; 2] {
    let name = format!("tool_{}", round % TOOLS);
    let id = format!("functions.{name}:{round}");
    let call =
        ToolCall { id: id.clone(), name, arguments: format!(r#"{{"path": "src/module_{round}.py"}}"#) };
    [
        Message {
            reasoning: Some(reasoning.into()),
            tool_calls: vec![call],
            ..Message::new(Role::Assistant, "")
        },
        Message { tool_call_id: Some(id), ..Message::new(Role::Tool, result) },
    ]
}

/// The reference is handed the tools' TypeScript ready made, which favours it.
fn template_variables(conversation: &Conversation, prompt: &str) -> Result<Value> {
    let declared = prompt.split_once("<|im_middle|>").and_then(|(_, rest)| rest.split_once("<|im_end|>"));
    let (typescript, _) = declared.context("no tools")?;
    let messages: Vec<_> = conversation.messages.iter().map(Message::to_json).collect();
    Ok(json!({"messages": messages, "tools": conversation.tools, "tools_ts_str": typescript}))
}

fn print_row(turn: &str, ours: Duration, theirs: Duration) {
    let ours = ours.as_secs_f64() * 1e3;
    let theirs = theirs.as_secs_f64() * 1e3;
    println!("| {turn} | {ours:.2} | {theirs:.1} | {:.1} |", theirs / ours);
}
