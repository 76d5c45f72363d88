//! `truetoken codec`: the codec's five verbs, as JSON Lines filters.

use anyhow::{Context, Result, bail, ensure};
use clap::{ValueEnum, builder::PossibleValuesParser, builder::TypedValueParser};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use truetoken_codec::{
    Circumstances, Codec, Conversation, Family, Message, Parser, Role, Start, Tokenizer, Tool,
};

use crate::{
    hub::{self, Need},
    json_lines::{self, Line},
};

#[derive(clap::Args)]
#[command(after_help = "\
Each line of stdin is a JSON object, and gets one line of stdout.

Examples:
  truetoken codec parse --family kimi-k2 < examples/leaked-turn.jsonl
  truetoken codec render --model moonshotai/Kimi-K2.5 < conversations.jsonl
  echo '{\"text\": \"Hello\"}' | truetoken codec encode --model moonshotai/Kimi-K2.5")]
pub(crate) struct Args {
    /// What to do with each line
    verb: Verb,
    /// A Hugging Face id or a folder. Only `parse` works without one
    #[arg(
        long,
        required_unless_present = "family",
        required_if_eq_any = ["render", "encode", "decode", "rebuild"].map(|verb| ("verb", verb)),
    )]
    model: Option<String>,
    #[command(flatten)]
    revision: hub::RevisionFlag,
    /// The model's markup [default: recognised from its template]
    #[arg(long, value_parser = family_parser())]
    family: Option<Family>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Verb {
    /// {messages, tools, options} to {prompt, ids}
    Render,
    /// {text} to {ids}
    Encode,
    /// {ids} to {text}
    Decode,
    /// {output, thinking, tools, messages, finish} to {reasoning, content, tool_calls, finish_reason, repairs}
    Parse,
    /// {message, finish_reason, thinking} to {ids}
    Rebuild,
}

/// Reads `--family`, and lists the families in the help.
pub(crate) fn family_parser() -> impl TypedValueParser<Value = Family> {
    PossibleValuesParser::new(Family::all().map(Family::name)).try_map(|name| name.parse::<Family>())
}

pub(crate) async fn run(Args { verb, model, revision, family }: Args) -> Result<()> {
    let Some(model) = model else {
        let family = family.context("name a --model or a --family")?;
        return json_lines::filter(|line| parse(line, family, None));
    };
    let folder = hub::model_folder(&revision.pin(&model), Need::Codec).await?;
    match verb {
        Verb::Render => {
            let codec = Codec::open(&folder, family)?;
            json_lines::filter(|line| render(line, &codec))
        }
        Verb::Encode => {
            let tokenizer = Tokenizer::open(&folder)?;
            json_lines::filter(|mut line| {
                Ok(json!({"ids": tokenizer.encode(&line.required::<String>("text")?)?}))
            })
        }
        Verb::Decode => {
            let tokenizer = Tokenizer::open(&folder)?;
            json_lines::filter(|mut line| {
                Ok(json!({"text": tokenizer.decode(&line.required::<Vec<_>>("ids")?)?}))
            })
        }
        Verb::Parse | Verb::Rebuild => {
            let codec = Codec::open(&folder, family)?;
            if family.is_none() && codec.family() == Family::PLAIN {
                tracing::warn!(
                    "no family is known for {model}, so it is read as `plain`; --family chooses one"
                );
            }
            if matches!(verb, Verb::Parse) {
                return json_lines::filter(|line| parse(line, codec.family(), Some(&codec)));
            }
            codec.tokenizer()?;
            json_lines::filter(|line| rebuild(line, &codec))
        }
    }
}

fn render(mut line: Line, codec: &Codec) -> Result<Value> {
    let messages: Vec<Map<_, _>> = line.required("messages")?;
    let messages: Vec<Value> = messages.into_iter().map(Value::Object).collect();
    let tools: Vec<Value> = line.optional("tools")?.unwrap_or_default();
    let options = line.optional("options")?.unwrap_or_default();
    if codec.tokenizer().is_err() {
        return Ok(json!({"prompt": codec.render_json(&messages, &tools, &options)?}));
    }
    let prompt = codec.encode_json(&messages, &tools, &options)?;
    Ok(json!({"prompt": prompt.text, "ids": prompt.ids}))
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, a list of strings or a list of ids")]
enum Output {
    Text(String),
    Chunks(Vec<String>),
    Ids(Vec<u32>),
}

/// Why the output ended, by the chat API's names.
#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Finish {
    #[default]
    #[serde(alias = "tool_calls", alias = "function_call")]
    Stop,
    #[serde(alias = "content_filter")]
    Length,
}

fn parse(mut line: Line, family: Family, codec: Option<&Codec>) -> Result<Value> {
    let start = match (line.optional("thinking")?, codec) {
        (Some(true), _) => Start::Reasoning,
        (Some(false), _) => Start::Content,
        (None, Some(codec)) => codec.start(None)?,
        (None, None) => Start::Unknown,
    };
    let mut parser = match declared_tools(&mut line)? {
        Some(tools) => Parser::new(family, start, &tools),
        None => Parser::for_unknown_tools(family, start),
    };
    let cut = line.optional("finish")? == Some(Finish::Length);
    match (line.required("output")?, codec) {
        (Output::Text(text), _) => parser.push(&text),
        (Output::Chunks(chunks), _) => chunks.iter().for_each(|chunk| parser.push(chunk)),
        (Output::Ids(ids), Some(codec)) => parser.push_ids(&ids, codec.tokenizer()?)?,
        (Output::Ids(_), None) => bail!("`output` holds ids, which need a vocabulary; add --model"),
    }
    let reading = parser.finish(cut);

    let calls: Vec<_> = reading.sound_calls().collect();
    let mut repairs = reading.repairs.clone();
    repairs.extend(reading.calls.iter().filter_map(|call| call.defect));
    let finish_reason = if cut {
        "length"
    } else if calls.is_empty() {
        "stop"
    } else {
        "tool_calls"
    };
    Ok(json!({
        "reasoning": reading.reasoning,
        "content": reading.content,
        "tool_calls": calls,
        "finish_reason": finish_reason,
        "repairs": repairs,
    }))
}

/// The line's `tools` and those that its `messages` declare, or `None` if it tells of none.
fn declared_tools(line: &mut Line) -> Result<Option<Vec<Tool>>> {
    let tools: Option<Vec<Value>> = line.optional("tools")?;
    let is_given = tools.is_some();
    let tools = tools.into_iter().flatten().enumerate().map(read_tool).collect::<Result<_>>()?;
    let messages: Vec<Map<_, _>> = line.optional("messages")?.unwrap_or_default();
    let messages =
        messages.into_iter().map(Message::from_json).collect::<Result<_, _>>().context("`messages`")?;
    let declared = Conversation { messages, tools, ..Conversation::default() }.declared_tools();
    Ok((is_given || !declared.is_empty()).then_some(declared))
}

/// Parsing needs only a tool's name, and its schema where values are untyped, so a bare name or function will do.
fn read_tool((index, tool): (usize, Value)) -> Result<Tool> {
    let function = tool.get("function").unwrap_or(&tool);
    let name = function.as_str().or(function["name"].as_str());
    Tool::new(json!({"type": "function", "function": {"name": name, "parameters": function["parameters"]}}))
        .with_context(|| format!("`tools[{index}]` must be a name, or a declaration with `function.name`"))
}

fn rebuild(mut line: Line, codec: &Codec) -> Result<Value> {
    let mut fields: Map<String, Value> = line.required("message")?;
    fields.entry("role").or_insert("assistant".into());
    let message = Message::from_json(fields).context("`message`")?;
    ensure!(message.role == Role::Assistant, "`message` must be an assistant's; `render` takes the others");
    let circumstances = Circumstances {
        start: codec.start(line.optional("thinking")?)?,
        stopped: line.optional("finish_reason")? != Some(Finish::Length),
        earlier_calls: line.optional::<u32>("earlier_calls")?.unwrap_or(0) as usize,
    };
    Ok(json!({"ids": codec.rebuild(&message, circumstances)?}))
}
