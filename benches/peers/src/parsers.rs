//! Kimi K2.5's output, streamed through each parser. Making a parser and its input is not timed.

use std::{iter, time::Duration};

use anyhow::{Context, Result, ensure};
use dynamo_parsers::{
    ReasoningParser as _, ReasoningParserType, ToolDefinition,
    jail::{Annotated, apply_tool_calling_jail},
};
use dynamo_parsers_v2::{UnifiedEvent, UnifiedParserInit, UnifiedParserOutput, UnifiedParserStartingState};
use dynamo_protocols::types::{ChatCompletionMessageContent, CreateChatCompletionStreamResponse};
use futures::{StreamExt, executor::block_on, stream};
use serde_json::{Value, json};
use tool_parser::ToolParser as _;
use truetoken_codec::{Parser, Start, Tool};

use crate::{percentile, print_head, timed};

const TOOL: &str = "write_file";
const PROSE: &str = "The test fails because the path is relative, so I should look at the config first.\n";
const SOURCE: &str =
    "def area(side: int) -> str:\n    return f\"{side * side} m\\u00b2\" if side < 9 else ''\n\n";
/// Each parser is run again and again for this long.
const MEASURING_TIME: Duration = Duration::from_millis(500);
/// SMG's time grows with the square of a call's size, and 400 KB would take it many minutes.
const MAX_CHUNKS_FOR_SMG: usize = 20_000;

#[derive(Default)]
struct Turn {
    reasoning: String,
    content: String,
    arguments: Vec<String>,
}

impl Turn {
    fn new(reasoning_bytes: usize, content_bytes: usize, call_bytes: &[usize]) -> Self {
        Self {
            reasoning: fill(PROSE, reasoning_bytes),
            content: fill(PROSE, content_bytes),
            arguments: call_bytes.iter().map(|&bytes| arguments_of_size(bytes)).collect(),
        }
    }

    /// Markers whole, and all else four bytes at a time.
    fn chunks(&self) -> Vec<String> {
        let mut chunks = cut(&self.reasoning);
        chunks.push("</think>".into());
        chunks.extend(cut(&self.content));
        chunks.push("<|tool_calls_section_begin|>".into());
        for (index, arguments) in self.arguments.iter().enumerate() {
            chunks.push("<|tool_call_begin|>".into());
            chunks.extend(cut(&format!("functions.{TOOL}:{index}")));
            chunks.push("<|tool_call_argument_begin|>".into());
            chunks.extend(cut(arguments));
            chunks.push("<|tool_call_end|>".into());
        }
        chunks.push("<|tool_calls_section_end|>".into());
        chunks
    }

    fn add_arguments(&mut self, index: usize, text: &str) {
        self.arguments.resize(self.arguments.len().max(index + 1), String::new());
        self.arguments[index].push_str(text);
    }

    /// Some parsers trim text, and write arguments again.
    fn meaning(&self) -> (&str, &str, Vec<Option<Value>>) {
        let arguments = self.arguments.iter().map(|text| serde_json::from_str(text).ok());
        (self.reasoning.trim(), self.content.trim(), arguments.collect())
    }
}

/// `text`, which is ASCII, repeated to this length.
fn fill(text: &str, bytes: usize) -> String {
    text.chars().cycle().take(bytes).collect()
}

/// Arguments of about this length, once the JSON around the source and its escapes are counted.
fn arguments_of_size(bytes: usize) -> String {
    json!({"path": "a.py", "text": fill(SOURCE, (bytes - 25) * 14 / 15)}).to_string()
}

fn cut(text: &str) -> Vec<String> {
    text.as_bytes().chunks(4).map(|chunk| String::from_utf8_lossy(chunk).into()).collect()
}

type Contender = fn(&[&str]) -> Result<(Turn, Duration)>;

pub(crate) fn compare() -> Result<()> {
    let columns = ["Turn", "truetoken", "SMG", "Dynamo v1", "Dynamo v2", "Fastest peer ÷ truetoken"];
    print_head("Parsing, in ns a chunk", &columns);
    for (name, turn) in [
        ("Typical", Turn::new(2000, 200, &[150, 150])),
        ("A call of 40 KB", Turn::new(20, 0, &[40_000])),
        ("400 KB", Turn::new(20, 0, &[400_000])),
        ("4 MB", Turn::new(20, 0, &[4_000_000])),
    ] {
        let chunks = turn.chunks();
        let chunks: Vec<&str> = chunks.iter().map(String::as_str).collect();
        let ours = nanoseconds_a_chunk(truetoken, &chunks, &turn).context("truetoken")?;
        let smg_time = if chunks.len() <= MAX_CHUNKS_FOR_SMG {
            Some(nanoseconds_a_chunk(smg, &chunks, &turn).context("SMG")?)
        } else {
            None
        };
        let peers = [
            smg_time,
            Some(nanoseconds_a_chunk(dynamo_v1, &chunks, &turn).context("Dynamo v1")?),
            Some(nanoseconds_a_chunk(dynamo_v2, &chunks, &turn).context("Dynamo v2")?),
        ];
        let fastest = peers.into_iter().flatten().fold(f64::INFINITY, f64::min);
        let cells = peers.map(|time| time.map_or("not run".into(), |time| format!("{time:.0}")));
        println!("| {name} | {ours:.1} | {} | {:.1} |", cells.join(" | "), fastest / ours);
    }
    Ok(())
}

fn nanoseconds_a_chunk(contender: Contender, chunks: &[&str], expected: &Turn) -> Result<f64> {
    let mut times = Vec::new();
    let mut spent = Duration::ZERO;
    while spent < MEASURING_TIME {
        let (outcome, with_setup) = timed(|| contender(chunks));
        let (turn, time) = outcome?;
        ensure!(turn.meaning() == expected.meaning(), "the turn was read wrongly");
        times.push(time);
        spent += with_setup;
    }
    Ok(percentile(&mut times, 50).as_nanos() as f64 / chunks.len() as f64)
}

fn schema() -> Value {
    json!({"type": "object", "properties": {"path": {"type": "string"}, "text": {"type": "string"}}})
}

fn declaration() -> Value {
    json!({"type": "function", "function": {"name": TOOL, "parameters": schema()}})
}

fn truetoken(chunks: &[&str]) -> Result<(Turn, Duration)> {
    let mut parser = Parser::new("kimi-k2".parse()?, Start::Reasoning, Tool::new(declaration()).as_slice());
    let (reading, time) = timed(|| {
        for chunk in chunks {
            parser.push(chunk);
            std::hint::black_box(parser.reading());
        }
        parser.finish(false)
    });
    let arguments = reading.sound_calls().map(|call| call.arguments.clone()).collect();
    Ok((Turn { reasoning: reading.reasoning, content: reading.content, arguments }, time))
}

/// The reasoning parser, then the tool parser on what that leaves, as in SMG's gRPC router.
fn smg(chunks: &[&str]) -> Result<(Turn, Duration)> {
    let mut reasoning = reasoning_parser::ParserFactory::new().create("kimi-k2.5");
    reasoning.mark_reasoning_started();
    reasoning.mark_think_start_stripped();
    let mut calls = tool_parser::KimiK2Parser::new();
    let tools = [serde_json::from_value(declaration())?];
    let mut turn = Turn::default();
    let work = async {
        for chunk in chunks {
            let split = reasoning.parse_reasoning_streaming_incremental(chunk)?;
            turn.reasoning += &split.reasoning_text;
            if !reasoning.is_in_reasoning() {
                let parsed = calls.parse_incremental(&split.normal_text, &tools).await?;
                turn.content += &parsed.normal_text;
                for call in &parsed.calls {
                    turn.add_arguments(call.tool_index, &call.parameters);
                }
            }
        }
        anyhow::Ok(())
    };
    let (outcome, time) = timed(|| block_on(work));
    outcome.map(|()| (turn, time))
}

/// The reasoning parser, then the stream wrapper that holds calls back.
fn dynamo_v1(chunks: &[&str]) -> Result<(Turn, Duration)> {
    let mut reasoning = ReasoningParserType::get_reasoning_parser_from_name("kimi_k25");
    reasoning.set_in_reasoning(true);
    let mut turn = Turn::default();
    let (texts, splitting) = timed(|| {
        let split = chunks.iter().map(|chunk| reasoning.parse_reasoning_streaming_incremental(chunk, &[]));
        let texts = split.map(|split| {
            turn.reasoning += &split.reasoning_text;
            split.normal_text
        });
        texts.filter(|text| !text.is_empty()).collect::<Vec<_>>()
    });

    let choices = texts.iter().map(|text| json!({"index": 0, "delta": {"content": text}}));
    let choices = choices.chain(iter::once(json!({"index": 0, "delta": {}, "finish_reason": "stop"})));
    let responses = choices.map(|choice| {
        let response = json!({"id": "", "object": "", "created": 0, "model": "", "choices": [choice]});
        let data: CreateChatCompletionStreamResponse = serde_json::from_value(response)?;
        Ok(Annotated { data: Some(data), id: None, event: None, comment: None, error: None })
    });
    let responses = stream::iter(responses.collect::<Result<Vec<_>>>()?);
    let tools = vec![ToolDefinition { name: TOOL.into(), parameters: Some(schema()), strict: None }];
    let held = apply_tool_calling_jail(Some("kimi_k2".into()), None, Some(tools), false, responses);
    let work = held.for_each(|response| {
        for choice in response.data.into_iter().flat_map(|data| data.choices) {
            if let Some(ChatCompletionMessageContent::Text(text)) = choice.delta.content {
                turn.content += &text;
            }
            let calls = choice.delta.tool_calls.into_iter().flatten();
            turn.arguments.extend(calls.filter_map(|call| call.function?.arguments));
        }
        async {}
    });
    let ((), holding) = timed(|| block_on(work));
    Ok((turn, splitting + holding))
}

fn dynamo_v2(chunks: &[&str]) -> Result<(Turn, Duration)> {
    let tool =
        dynamo_parsers_v2::Tool { name: TOOL.into(), description: None, parameters: schema(), strict: None };
    let mut parser = dynamo_parsers_v2::create_unified_parser_for_family("kimi_k2", &[tool])?;
    let starting_state = UnifiedParserStartingState::Reasoning;
    parser.initialize_request(UnifiedParserInit { starting_state, ..UnifiedParserInit::default() })?;
    let mut output = UnifiedParserOutput::default();
    let (outcome, time) = timed(|| {
        chunks.iter().try_for_each(|chunk| parser.parse_into(chunk, &mut output))?;
        parser.finish().map(|mut tail| output.append(&mut tail))
    });
    outcome?;
    let mut turn = Turn::default();
    for event in output.assembled() {
        match event {
            UnifiedEvent::Reasoning { text } => turn.reasoning += &text,
            UnifiedEvent::Text { text } => turn.content += &text,
            UnifiedEvent::ToolCall { arguments, .. } => turn.arguments.push(arguments.to_string()),
            _ => {}
        }
    }
    Ok((turn, time))
}
