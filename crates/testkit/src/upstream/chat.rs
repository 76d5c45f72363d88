//! Chat mode: a server's own Kimi parsers, and its dialect of `/v1/chat/completions`.

use serde_json::{Value, json};

use super::delivery::Delivery;
use super::tokens::Sampled;
use super::{Fault, Field, Reply, Request, Server, Setup};

const SECTION_OPEN: &str = "<|tool_calls_section_begin|>";

/// Reads the output as servers do: by substring, with no checks, dropping a call whose header is irregular.
pub(super) fn parse(request: &Request, text: &str) -> Vec<Field> {
    if request.server == Server::VllmWithoutParsers {
        return vec![Field::Content(text.into())];
    }
    let (reasoning, rest) = if request.thinks() { split_reasoning(text) } else { ("", text) };
    let (content, section) =
        rest.split_once(SECTION_OPEN).filter(|_| request.allows_calls()).unwrap_or((rest, ""));
    let mut fields = vec![Field::Reasoning(reasoning.into()), Field::Content(content.into())];
    fields.extend(section.split("<|tool_call_begin|>").filter_map(parse_call));
    fields
}

/// The reasoning, and what follows it. Calls end it too.
fn split_reasoning(text: &str) -> (&str, &str) {
    let section_start = text.find(SECTION_OPEN).unwrap_or(text.len());
    text.split_once("</think>").unwrap_or(text.split_at(section_start))
}

fn parse_call(markup: &str) -> Option<Field> {
    let (header, rest) = markup.split_once("<|tool_call_argument_begin|>")?;
    let (name, _) = header.trim().strip_prefix("functions.")?.rsplit_once(':')?;
    let arguments = rest.split("<|tool_call_end|>").next()?;
    Some(Field::Call { name: name.into(), arguments: arguments.trim().into() })
}

/// The response that carries `fields`. `sampled` is what they were parsed from, if anything.
pub(super) fn answer(
    setup: &Setup,
    request: &Request,
    reply: &Reply,
    fields: &[Field],
    sampled: Option<&Sampled>,
) -> Delivery {
    let server = setup.server;
    let finish = reply.finish.as_deref().unwrap_or(match reply.fault {
        Some(Fault::Abort) => "abort",
        _ if sampled.is_some_and(|sampled| sampled.is_cut) => "length",
        _ if fields.iter().any(|field| matches!(field, Field::Call { .. })) => "tool_calls",
        _ => "stop",
    });
    let count = reply.completion_tokens.or(sampled.map(|sampled| sampled.ids.len())).unwrap_or(fields.len());
    let prompt = reply.prompt_tokens.unwrap_or_else(|| request.body["messages"].to_string().len() / 4);
    let mut usage = usage(server, prompt, count);
    if let Some(cached) = reply.cached_tokens {
        usage["prompt_tokens_details"] = json!({"cached_tokens": cached});
    }
    if !request.is_streamed() {
        let choice = json!({"index": 0, "message": message(server, fields), "finish_reason": finish});
        let mut body = envelope(request, "chat.completion", json!([choice]));
        body["usage"] = usage;
        return Delivery::whole(request, reply, &body);
    }
    let events =
        deltas(server, fields, reply.chunk).into_iter().map(|delta| chunk(request, delta, None)).collect();
    let mut ending = vec![chunk(request, json!({}), Some(finish))];
    if server == Server::Moonshot {
        ending[0]["choices"][0]["usage"] = usage;
    } else if server == Server::OpenRouter {
        // Its usage event has a choice, which gives the finish reason again.
        ending.push(chunk(request, json!({"content": ""}), Some(finish)));
        ending[1]["usage"] = usage;
    } else if request.body["stream_options"]["include_usage"] == true {
        ending.push(envelope(request, "chat.completion.chunk", json!([])));
        ending[1]["usage"] = usage;
    }
    let stream = Delivery::stream(request, reply, events, ending);
    if server == Server::OpenRouter { stream.after_comment("OPENROUTER PROCESSING") } else { stream }
}

fn envelope(request: &Request, object: &str, choices: Value) -> Value {
    let mut body =
        json!({"id": "chatcmpl-1", "object": object, "created": 1, "model": request.body["model"]});
    body["choices"] = choices;
    if request.server == Server::OpenRouter {
        body["id"] = "gen-1".into();
        body["provider"] = "Scripted".into();
    }
    body
}

fn chunk(request: &Request, delta: Value, finish: Option<&str>) -> Value {
    envelope(request, "chat.completion.chunk", json!([{"index": 0, "delta": delta, "finish_reason": finish}]))
}

fn usage(server: Server, prompt: usize, completion: usize) -> Value {
    let mut usage = json!({"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion});
    match server {
        Server::OpenRouter => usage["cost"] = ((prompt + 2 * completion) as f64 / 1e6).into(),
        Server::Moonshot => usage["cached_tokens"] = 0.into(),
        _ => {}
    }
    usage
}

fn reasoning(server: Server, text: &str) -> Value {
    match server {
        Server::OpenRouter => {
            json!({"reasoning": text, "reasoning_details": [{"type": "reasoning.text", "text": text}]})
        }
        _ if server.is_vllm() => json!({"reasoning": text}),
        _ => json!({"reasoning_content": text}),
    }
}

fn call(index: usize, name: &str, arguments: &str) -> Value {
    let id = format!("functions.{name}:{index}");
    json!({"index": index, "id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
}

fn message(server: Server, fields: &[Field]) -> Value {
    let mut thought = String::new();
    let mut content = String::new();
    let mut calls = Vec::new();
    for field in fields {
        match field {
            Field::Reasoning(text) => thought += text,
            Field::Content(text) => content += text,
            Field::Call { name, arguments } => calls.push(call(calls.len(), name, arguments)),
        }
    }
    let mut message = if thought.is_empty() { json!({}) } else { reasoning(server, &thought) };
    message["role"] = "assistant".into();
    message["content"] = (!content.is_empty()).then_some(content).into();
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    message
}

fn deltas(server: Server, fields: &[Field], piece_length: usize) -> Vec<Value> {
    let mut deltas = vec![json!({"role": "assistant", "content": ""})];
    let mut index = 0;
    for field in fields {
        match field {
            Field::Reasoning(text) => {
                deltas.extend(pieces(text, piece_length).iter().map(|piece| reasoning(server, piece)))
            }
            Field::Content(text) => {
                deltas.extend(pieces(text, piece_length).iter().map(|piece| json!({"content": piece})))
            }
            Field::Call { name, arguments } => {
                deltas.push(json!({"tool_calls": [call(index, name, "")]}));
                for piece in pieces(arguments, piece_length) {
                    deltas.push(json!({"tool_calls": [{"index": index, "function": {"arguments": piece}}]}));
                }
                index += 1;
            }
        }
    }
    deltas
}

fn pieces(text: &str, length: usize) -> Vec<String> {
    let characters: Vec<_> = text.chars().collect();
    characters.chunks(length).map(String::from_iter).collect()
}
