//! Token mode: vLLM's `/v1/completions`, SGLang's `/generate` and llama.cpp's `/completion`.

use std::ops::Range;

use serde_json::{Value, json};

use super::delivery::Delivery;
use super::{Fault, Reply, Request, Server, Setup};

/// The tokens that the model got to write.
pub(super) struct Sampled {
    pub(super) ids: Vec<u32>,
    /// Whether the limit or the context ended it.
    pub(super) is_cut: bool,
    bytes: Vec<u8>,
    /// For each count of ids, how many bytes they spell. The end token spells none.
    ends: Vec<usize>,
}

impl Sampled {
    pub(super) fn new(setup: &Setup, request: &Request, reply: &Reply, text: &str) -> Self {
        let end_token = setup.encode(reply.end_token)[0];
        let mut ids = setup.encode(text);
        if reply.spells_out {
            ids = ids.into_iter().flat_map(|id| setup.spell_out(id)).collect();
        }
        ids = ids.into_iter().take(reply.part.end).skip(reply.part.start).collect();
        ids.extend(reply.fault.is_none().then_some(end_token));
        let stop_ids = stop_ids(setup, request);
        if let Some(last) = ids.iter().position(|id| stop_ids.contains(id)) {
            ids.truncate(last + 1);
        }
        let room = setup.context.saturating_sub(request.prompt_ids.len());
        let limit = request.limit().map_or(room, |limit| limit.min(room));
        let is_cut = ids.len() > limit;
        ids.truncate(limit);
        let mut bytes = Vec::new();
        let mut ends = vec![0];
        for &id in &ids {
            if id != end_token {
                bytes.extend(setup.bytes(id));
            }
            ends.push(bytes.len());
        }
        Self { ids, is_cut, bytes, ends }
    }

    pub(super) fn text(&self) -> &str {
        self.text_between(0, self.ids.len())
    }

    /// The characters that `ids[from..to]` complete.
    fn text_between(&self, from: usize, to: usize) -> &str {
        let bytes = &self.bytes[self.whole_characters(from)..self.whole_characters(to)];
        bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid())
    }

    /// The length in bytes of the whole characters that the first `count` ids spell.
    fn whole_characters(&self, count: usize) -> usize {
        (0..=self.ends[count]).rfind(|&at| self.is_character_boundary(at)).unwrap_or(0)
    }

    fn is_character_boundary(&self, at: usize) -> bool {
        self.bytes.get(at).is_none_or(|byte| byte & 0xC0 != 0x80)
    }

    /// The ids of each event of a stream.
    fn spans(&self, reply: &Reply) -> Spans {
        let count = self.ids.len();
        let starts = (0..count).step_by(reply.chunk);
        let mut before_finish: Vec<_> =
            starts.map(|from| from..from.saturating_add(reply.chunk).min(count)).collect();
        let last = if reply.fault.is_none() { before_finish.pop() } else { None };
        Spans { before_finish, with_finish: last.unwrap_or(count..count) }
    }
}

struct Spans {
    before_finish: Vec<Range<usize>>,
    with_finish: Range<usize>,
}

/// The ids at which the request asks to stop. llama.cpp stops only at text, which a marker has only if preserved.
fn stop_ids(setup: &Setup, request: &Request) -> Vec<u32> {
    let sampling = request.sampling();
    if setup.server != Server::LlamaCpp {
        return serde_json::from_value(sampling["stop_token_ids"].clone()).unwrap_or_default();
    }
    let preserved = strings(&sampling["preserved_tokens"]);
    let markers = strings(&sampling["stop"]).into_iter().filter(|stop| preserved.contains(stop));
    markers.flat_map(|marker| setup.encode(marker)).collect()
}

fn strings(list: &Value) -> Vec<&str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str).collect()
}

pub(super) fn answer(setup: &Setup, request: &Request, reply: &Reply, sampled: &Sampled) -> Delivery {
    match setup.server {
        Server::LlamaCpp => llama_cpp(setup, request, reply, sampled),
        server if server.is_sglang() => sglang(request, reply, sampled),
        _ => vllm(setup, request, reply, sampled),
    }
}

fn vllm(setup: &Setup, request: &Request, reply: &Reply, sampled: &Sampled) -> Delivery {
    let prompt = request.prompt_ids.len();
    let count = sampled.ids.len();
    let usage = json!({"prompt_tokens": prompt, "total_tokens": prompt + count, "completion_tokens": count});
    let finish = match reply.fault {
        Some(Fault::Abort) => "abort",
        _ if sampled.is_cut => "length",
        _ => "stop",
    };
    if !request.is_streamed() {
        let mut body = vllm_event(setup, request, sampled, 0..count, Some(finish));
        body["usage"] = usage;
        return Delivery::whole(request, reply, &body);
    }
    let spans = sampled.spans(reply);
    let events = spans.before_finish.into_iter().map(|span| vllm_event(setup, request, sampled, span, None));
    let mut ending = vec![vllm_event(setup, request, sampled, spans.with_finish, Some(finish))];
    if request.body["stream_options"]["include_usage"] == true {
        ending.push(json!({"id": "cmpl-1", "object": "text_completion", "choices": [], "usage": usage}));
    }
    Delivery::stream(request, reply, events.collect(), ending)
}

fn vllm_event(
    setup: &Setup,
    request: &Request,
    sampled: &Sampled,
    span: Range<usize>,
    finish: Option<&str>,
) -> Value {
    let returns_ids = request.body["return_token_ids"] == true;
    json!({"id": "cmpl-1", "object": "text_completion", "created": 1, "model": setup.names[0], "choices": [{
        "index": 0,
        "text": sampled.text_between(span.start, span.end),
        "logprobs": null,
        "finish_reason": finish,
        "stop_reason": null,
        "prompt_token_ids": (returns_ids && span.start == 0).then_some(&request.prompt_ids),
        "token_ids": returns_ids.then_some(&sampled.ids[span]),
    }]})
}

fn sglang(request: &Request, reply: &Reply, sampled: &Sampled) -> Delivery {
    let count = sampled.ids.len();
    let is_aborted = matches!(reply.fault, Some(Fault::Abort));
    let finish = if is_aborted {
        json!({"type": "abort", "message": "Aborted", "status_code": null, "err_type": null})
    } else if sampled.is_cut {
        json!({"type": "length", "length": count})
    } else {
        json!({"type": "stop", "matched": sampled.ids.last()})
    };
    if !request.is_streamed() {
        return Delivery::whole(request, reply, &sglang_event(request, sampled, 0..count, &finish));
    }
    let spans = sampled.spans(reply);
    let events =
        spans.before_finish.into_iter().map(|span| sglang_event(request, sampled, span, &Value::Null));
    let mut ending = sglang_event(request, sampled, spans.with_finish, &finish);
    if is_aborted && (streams_only_new_ids(request.server) || request.server.is_old_sglang()) {
        // An abort repeats the last id, which was already sent.
        ending["output_ids"] = json!(sampled.ids[count.saturating_sub(1)..]);
    }
    Delivery::stream(request, reply, events.collect(), vec![ending])
}

fn streams_only_new_ids(sglang: Server) -> bool {
    matches!(sglang, Server::SglangIncremental | Server::Sglang059StreamOutput)
}

fn sglang_event(request: &Request, sampled: &Sampled, span: Range<usize>, finish: &Value) -> Value {
    let text_start = if request.server == Server::SglangIncremental { span.start } else { 0 };
    let ids_start = if streams_only_new_ids(request.server) { span.start } else { 0 };
    json!({
        "text": sampled.text_between(text_start, span.end),
        "output_ids": sampled.ids[ids_start..span.end],
        "meta_info": {
            "id": "1",
            "finish_reason": finish,
            "prompt_tokens": request.prompt_ids.len(),
            "completion_tokens": span.end,
            "cached_tokens": 0,
        },
    })
}

fn llama_cpp(setup: &Setup, request: &Request, reply: &Reply, sampled: &Sampled) -> Delivery {
    let count = sampled.ids.len();
    let stop_type = if sampled.is_cut {
        "limit"
    } else if sampled.ids.last().is_some_and(|id| stop_ids(setup, request).contains(id)) {
        "word"
    } else {
        "eos"
    };
    let mut last = llama_cpp_event(request, "", &[], count);
    last["stop"] = true.into();
    last["stop_type"] = stop_type.into();
    last["stopping_word"] = "".into();
    last["truncated"] = (request.prompt_ids.len() + count >= setup.context).into();
    if !request.is_streamed() {
        last["content"] = sampled.text().into();
        if request.body["return_tokens"] == true {
            last["tokens"] = json!(sampled.ids);
        }
        return Delivery::whole(request, reply, &last);
    }
    // One token to an event, and no event for a token that leaves a character unfinished: its id is lost.
    let mut events = Vec::new();
    let mut sent = 0;
    for to in (1..=count).filter(|&to| sampled.whole_characters(to) == sampled.ends[to]) {
        let content = sampled.text_between(sent, to);
        if content.len() == sampled.ends[to] - sampled.ends[sent] {
            events.push(llama_cpp_event(request, content, &sampled.ids[to - 1..to], to));
            sent = to;
        }
    }
    Delivery::stream(request, reply, events, vec![last])
}

fn llama_cpp_event(request: &Request, content: &str, ids: &[u32], predicted: usize) -> Value {
    json!({
        "index": 0,
        "content": content,
        "tokens": ids,
        "stop": false,
        "tokens_predicted": predicted,
        "tokens_evaluated": request.prompt_ids.len(),
    })
}
