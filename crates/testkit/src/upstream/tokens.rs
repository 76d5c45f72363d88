//! Token mode: vLLM's `/v1/completions`, SGLang's `/generate` and llama.cpp's `/completion`.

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
        ids.extend(reply.fault.is_none().then_some(end_token));
        let stop_ids = stop_ids(setup, request);
        ids.truncate(ids.iter().position(|id| stop_ids.contains(id)).map_or(usize::MAX, |last| last + 1));
        let room = setup.context.saturating_sub(request.prompt_ids.len());
        let limit = request.limit().map_or(room, |limit| limit.min(room));
        let is_cut = ids.len() > limit;
        ids.truncate(limit);
        let (mut bytes, mut ends) = (Vec::new(), vec![0]);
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
        let starts_character = |&at: &usize| self.bytes.get(at).is_none_or(|byte| byte & 0xC0 != 0x80);
        (0..=self.ends[count]).rfind(starts_character).unwrap_or(0)
    }

    /// The span of ids in each event.
    fn spans(&self, chunk: usize) -> impl Iterator<Item = (usize, usize)> {
        let count = self.ids.len();
        (0..count).step_by(chunk).map(move |from| (from, from.saturating_add(chunk).min(count)))
    }
}

/// The ids at which the request asks to stop. llama.cpp stops only at text, which a marker has only if preserved.
fn stop_ids(setup: &Setup, request: &Request) -> Vec<u32> {
    let sampling = request.sampling();
    if setup.server != Server::LlamaCpp {
        return serde_json::from_value(sampling["stop_token_ids"].clone()).unwrap_or_default();
    }
    let list = |name: &str| sampling[name].as_array().into_iter().flatten().filter_map(Value::as_str);
    let markers = list("stop").filter(|stop| list("preserved_tokens").any(|kept| kept == *stop));
    markers.flat_map(|marker| setup.encode(marker)).collect()
}

pub(super) fn answer(setup: &Setup, request: &Request, reply: &Reply, sampled: &Sampled) -> Delivery {
    match setup.server {
        Server::LlamaCpp => llama_cpp(setup, request, reply, sampled),
        server if server.is_sglang() => sglang(request, reply, sampled),
        _ => vllm(setup, request, reply, sampled),
    }
}

/// The events before the finish, and the span that shares an event with it.
fn split_last(reply: &Reply, sampled: &Sampled) -> (Vec<(usize, usize)>, (usize, usize)) {
    let mut spans: Vec<_> = sampled.spans(reply.chunk).collect();
    let last = if reply.fault.is_none() { spans.pop() } else { None };
    (spans, last.unwrap_or((sampled.ids.len(), sampled.ids.len())))
}

fn vllm(setup: &Setup, request: &Request, reply: &Reply, sampled: &Sampled) -> Delivery {
    let (prompt, count) = (request.prompt_ids.len(), sampled.ids.len());
    let usage = json!({"prompt_tokens": prompt, "total_tokens": prompt + count, "completion_tokens": count});
    let finish = match reply.fault {
        Some(Fault::Abort) => "abort",
        _ if sampled.is_cut => "length",
        _ => "stop",
    };
    let returns_ids = request.body["return_token_ids"] == true;
    let event = |(from, to), finish: Option<&str>| {
        json!({"id": "cmpl-1", "object": "text_completion", "created": 1, "model": setup.names[0], "choices": [{
            "index": 0,
            "text": sampled.text_between(from, to),
            "logprobs": null,
            "finish_reason": finish,
            "stop_reason": null,
            "prompt_token_ids": (returns_ids && from == 0).then_some(&request.prompt_ids),
            "token_ids": returns_ids.then(|| &sampled.ids[from..to]),
        }]})
    };
    if !request.is_streamed() {
        let mut body = event((0, count), Some(finish));
        body["usage"] = usage;
        return Delivery::whole(request, reply, &body);
    }
    let (spans, last) = split_last(reply, sampled);
    let mut ending = vec![event(last, Some(finish))];
    if request.body["stream_options"]["include_usage"] == true {
        ending.push(json!({"id": "cmpl-1", "object": "text_completion", "choices": [], "usage": usage}));
    }
    Delivery::stream(request, reply, spans.into_iter().map(|span| event(span, None)).collect(), ending)
}

fn sglang(request: &Request, reply: &Reply, sampled: &Sampled) -> Delivery {
    let (server, count) = (request.server, sampled.ids.len());
    let is_aborted = matches!(reply.fault, Some(Fault::Abort));
    let finish = match is_aborted {
        true => json!({"type": "abort", "message": "Aborted", "status_code": null, "err_type": null}),
        false if sampled.is_cut => json!({"type": "length", "length": count}),
        false => json!({"type": "stop", "matched": sampled.ids.last()}),
    };
    let text_is_delta = server == Server::SglangIncremental;
    let ids_are_deltas = text_is_delta || server == Server::Sglang059StreamOutput;
    let event = |(from, to), finish: &Value| {
        json!({
            "text": sampled.text_between(if text_is_delta { from } else { 0 }, to),
            "output_ids": sampled.ids[if ids_are_deltas { from } else { 0 }..to],
            "meta_info": {
                "id": "1",
                "finish_reason": finish,
                "prompt_tokens": request.prompt_ids.len(),
                "completion_tokens": to,
                "cached_tokens": 0,
            },
        })
    };
    if !request.is_streamed() {
        return Delivery::whole(request, reply, &event((0, count), &finish));
    }
    let (spans, last) = split_last(reply, sampled);
    let mut ending = event(last, &finish);
    if is_aborted && (ids_are_deltas || server.is_old_sglang()) {
        // An abort repeats the last id, which was already sent.
        ending["output_ids"] = json!(sampled.ids[count.saturating_sub(1)..]);
    }
    Delivery::stream(
        request,
        reply,
        spans.into_iter().map(|span| event(span, &Value::Null)).collect(),
        vec![ending],
    )
}

fn llama_cpp(setup: &Setup, request: &Request, reply: &Reply, sampled: &Sampled) -> Delivery {
    let (prompt, count) = (request.prompt_ids.len(), sampled.ids.len());
    let event = |content: &str, ids: &[u32], predicted: usize| {
        json!({
            "index": 0,
            "content": content,
            "tokens": ids,
            "stop": false,
            "tokens_predicted": predicted,
            "tokens_evaluated": prompt,
        })
    };
    let last = |content: &str, ids: &[u32]| {
        let mut last = event(content, ids, count);
        last["stop"] = true.into();
        let at_word = sampled.ids.last().is_some_and(|id| stop_ids(setup, request).contains(id));
        last["stop_type"] = [("limit", sampled.is_cut), ("word", at_word)]
            .into_iter()
            .find_map(|(kind, holds)| holds.then_some(kind))
            .unwrap_or("eos")
            .into();
        last["stopping_word"] = "".into();
        last["truncated"] = (prompt + count >= setup.context).into();
        last
    };
    if !request.is_streamed() {
        let ids = if request.body["return_tokens"] == true { &sampled.ids[..] } else { &[] };
        return Delivery::whole(request, reply, &last(sampled.text(), ids));
    }
    // One token to an event, and no event for a token that leaves a character unfinished: its id is lost.
    let (mut events, mut sent) = (Vec::new(), 0);
    for to in (1..=count).filter(|&to| sampled.whole_characters(to) == sampled.ends[to]) {
        let content = sampled.text_between(sent, to);
        if content.len() == sampled.ends[to] - sampled.ends[sent] {
            events.push(event(content, &sampled.ids[to - 1..to], to));
            sent = to;
        }
    }
    Delivery::stream(request, reply, events, vec![last("", &[])])
}
