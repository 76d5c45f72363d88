//! Kimi K3 and K3.1. Every tag is a name between two tokens: O(x) is `<|open|>x<|sep|>`, and C(x) is `<|close|>x<|sep|>`.
//!
//! ```text
//! turn     = [ O(think) REASONING C(think) ] O(response) CONTENT C(response) [ O(tools) call+ C(tools) ]
//!            C(message) <|end_of_msg|>
//! call     = O(call tool="NAME" index="N") ( argument* | O(json type="object") JSON C(json) ) C(call)
//! argument = O(argument key="KEY" type="TYPE") VALUE C(argument)
//! ```

mod encoder;

use serde_json::{Map, Value};

use super::{
    Arguments, CallNumber, Elements, Format, Layout, Marker, OwnPrompt, ParserNames, Serving, Tag,
    attribute_value, effort, history,
};

pub(super) static VARIANTS: &[&dyn Format] = &[&KimiK3];

const EFFORTS: &[&str] = &["low", "high", "max"];

const LAYOUT: Layout = Layout {
    reasoning_open: "<|open|>think<|sep|>",
    reasoning_close: "<|close|>think<|sep|><|open|>response<|sep|>",
    section_open: "<|close|>response<|sep|><|open|>tools<|sep|>",
    section_close: "<|close|>tools<|sep|>",
    call_open: "<|open|>call tool=",
    arguments_open: "<|sep|>",
    call_close: "<|close|>call<|sep|>",
    ending_after_answer: "<|close|>response<|sep|><|close|>message<|sep|>",
    ending_after_calls: "<|close|>message<|sep|>",
    arguments: Arguments::Elements(&Elements {
        open: &|key, kind| format!(r#"<|open|>argument key="{}" type="{kind}"<|sep|>"#, escape(key)),
        close: "<|close|>argument<|sep|>",
        tag_end: "<|sep|>",
        read_tag: &read_tag,
        none: "",
        python_scalars: false,
    }),
    ..Layout::BARE
};

struct KimiK3;

impl Format for KimiK3 {
    fn name(&self) -> &'static str {
        "kimi-k3"
    }

    fn owns_template(&self, template: &str) -> bool {
        ["<|open|>", "<|sep|>", "<|end_of_msg|>"].iter().all(|part| template.contains(part))
    }

    fn owns_name(&self, name: &str) -> bool {
        name.contains("kimi") && name.contains("k3")
    }

    fn thinks_by_default(&self, _name: &str) -> bool {
        true
    }

    fn architectures(&self) -> &'static [&'static str] {
        &["kimi_k3", "kimi_k31"]
    }

    fn efforts(&self) -> &'static [&'static str] {
        EFFORTS
    }

    fn own_prompt(&self) -> Option<OwnPrompt> {
        Some(OwnPrompt::Encoder(encoder::ENCODER))
    }

    /// No template can encode piece by piece, so no port of the encoder has its ids.
    fn is_inexact_port(&self, template: &str) -> bool {
        template.contains("thinking-effort") && template.contains("tool-declare")
    }

    fn serving(&self) -> Serving {
        Serving {
            vllm: ParserNames { calls: Some("kimi_k3"), reasoning: Some("kimi_k3") },
            sglang: ParserNames { calls: Some("kimi_k3"), reasoning: Some("kimi_k3") },
            keeps_reasoning: true,
        }
    }

    fn markers(&self) -> &'static [(&'static str, Marker)] {
        &[
            ("<|open|>think<|sep|>", Marker::ThinkOpen),
            ("<|close|>think<|sep|>", Marker::ThinkClose),
            ("<|open|>response<|sep|>", Marker::AnswerOpen),
            ("<|close|>response<|sep|>", Marker::MessageClose),
            ("<|close|>message<|sep|>", Marker::MessageClose),
            ("<|open|>tools<|sep|>", Marker::SectionOpen),
            ("<|close|>tools<|sep|>", Marker::SectionClose),
            ("<|open|>call tool=", Marker::CallOpen),
            ("<|sep|>", Marker::ArgumentsOpen),
            ("<|close|>call<|sep|>", Marker::CallClose),
            ("<|open|>argument key=", Marker::KeyOpen),
            ("<|close|>argument<|sep|>", Marker::ValueClose),
            ("<|open|>json type=\"object\"<|sep|>", Marker::Wrapper),
            ("<|close|>json<|sep|>", Marker::Wrapper),
            ("<|open|>message", Marker::TurnOpen),
            ("<|end_of_msg|>", Marker::TurnClose),
            ("[EOS]", Marker::TurnClose),
            // As servers show them with `spaces_between_special_tokens`, which is on by default in vLLM and SGLang.
            ("<|open|> think <|sep|>", Marker::ThinkOpen),
            ("<|close|> think <|sep|>", Marker::ThinkClose),
            ("<|open|> response <|sep|>", Marker::AnswerOpen),
            ("<|close|> response <|sep|>", Marker::MessageClose),
            ("<|close|> message <|sep|>", Marker::MessageClose),
            ("<|open|> tools <|sep|>", Marker::SectionOpen),
            ("<|close|> tools <|sep|>", Marker::SectionClose),
            ("<|open|> call tool=", Marker::CallOpen),
            ("<|close|> call <|sep|>", Marker::CallClose),
            ("<|open|> argument key=", Marker::KeyOpen),
            ("<|close|> argument <|sep|>", Marker::ValueClose),
            ("<|open|> json type=\"object\" <|sep|>", Marker::Wrapper),
            ("<|close|> json <|sep|>", Marker::Wrapper),
            ("<|open|> message", Marker::TurnOpen),
        ]
    }

    fn layout(&self) -> &'static Layout {
        &LAYOUT
    }

    fn prepare(&self, variables: &mut Map<String, Value>) {
        history::use_objects(variables, true);
        if let Some(effort) = thinking_effort(variables) {
            variables.insert("thinking_effort".into(), effort);
        }
    }

    fn write_header(&self, name: &str, number: CallNumber) -> String {
        format!(r#""{}" index="{}""#, escape(name), number.in_turn + 1)
    }
}

/// The model has its own name for the effort.
fn thinking_effort(variables: &Map<String, Value>) -> Option<Value> {
    if let Some(effort) = variables.get("thinking_effort") {
        return Some(effort.clone());
    }
    effort::nearest(variables.get("reasoning_effort")?.as_str()?, EFFORTS).map(Value::from)
}

fn escape(attribute: &str) -> String {
    attribute.replace('&', "&amp;").replace('"', "&quot;")
}

fn read_tag(tag: &str) -> Option<Tag> {
    let (key, rest) = attribute_value(tag);
    let kind = rest.trim_start().strip_prefix("type=").map(|kind| attribute_value(kind).0);
    let key = key.replace("&quot;", "\"").replace("&amp;", "&");
    Some(Tag { key, is_string: kind.map(|kind| kind == "string") })
}
