//! DeepSeek V3.2 and V4. Each tag is ordinary text around the one token `｜DSML｜`, written D here.
//!
//! ```text
//! turn      = [ REASONING </think> ] CONTENT [ ⏎⏎<Dtool_calls>⏎ call+ </Dtool_calls> ] <｜end▁of▁sentence｜>
//! call      = <Dinvoke name="NAME">⏎ parameter* </Dinvoke>⏎
//! parameter = <Dparameter name="KEY" string="true|false"> VALUE </Dparameter>⏎
//! ```

use serde_json::{Map, Value};

use super::{
    Arguments, CallNumber, Elements, Format, Framing, Layout, Marker, ParserNames, Serving, Tag,
    attribute_value, effort, history,
};

pub(super) static VARIANTS: &[&dyn Format] = &[&Dsml::V4, &Dsml::V32];

/// V3.2 calls its section `function_calls`.
#[derive(PartialEq)]
enum Dsml {
    V4,
    V32,
}

const ELEMENTS: Elements = Elements {
    open: |key, kind| format!(r#"<｜DSML｜parameter name="{key}" string="{}">"#, kind == "string"),
    close: "</｜DSML｜parameter>\n",
    tag_end: ">",
    read_tag,
    none: "\n",
    python_scalars: false,
};

const V4: Layout = Layout {
    reasoning_open: "<think>",
    reasoning_close: "</think>",
    section_open: "\n\n<｜DSML｜tool_calls>\n",
    section_close: "</｜DSML｜tool_calls>",
    call_open: "<｜DSML｜invoke name=",
    arguments_open: ">\n",
    call_close: "</｜DSML｜invoke>\n",
    arguments: Arguments::Elements(&ELEMENTS),
    framing: Framing::BeforeCalls,
    ..Layout::BARE
};

const V32: Layout = Layout {
    section_open: "\n\n<｜DSML｜function_calls>\n",
    section_close: "</｜DSML｜function_calls>",
    arguments: Arguments::Elements(&Elements { none: "", ..ELEMENTS }),
    ..V4
};

impl Format for Dsml {
    fn name(&self) -> &'static str {
        "deepseek-dsml"
    }

    fn owns_template(&self, template: &str) -> bool {
        template.contains("｜DSML｜")
            && template.contains(if *self == Self::V32 { "function_calls>" } else { "tool_calls>" })
    }

    fn owns_name(&self, name: &str) -> bool {
        // V4.1 spells its tags in another way.
        name.contains("deepseek")
            && !name.contains("v4.1")
            && name.contains(if *self == Self::V32 { "v3.2" } else { "v4" })
    }

    /// V3.2 shares its architecture with V3.2-Exp, which writes V3.1's markup.
    fn architectures(&self) -> &'static [&'static str] {
        if *self == Self::V4 { &["deepseek_v4"] } else { &[] }
    }

    fn efforts(&self) -> &'static [&'static str] {
        if *self == Self::V4 { &["low", "high", "max"] } else { effort::USUAL }
    }

    fn serving(&self) -> Serving {
        match self {
            Self::V4 => Serving {
                vllm: ParserNames { calls: Some("deepseek_v4"), reasoning: Some("deepseek_v4") },
                sglang: ParserNames { calls: Some("deepseekv4"), reasoning: Some("deepseek-v4") },
                keeps_reasoning: true,
            },
            Self::V32 => Serving {
                vllm: ParserNames { calls: Some("deepseek_v32"), reasoning: Some("deepseek_v3") },
                sglang: ParserNames { calls: Some("deepseekv32"), reasoning: Some("deepseek-v3") },
                keeps_reasoning: true,
            },
        }
    }

    fn markers(&self) -> &'static [(&'static str, Marker)] {
        &[
            ("<think>", Marker::ThinkOpen),
            ("</think>", Marker::ThinkClose),
            ("<｜DSML｜tool_calls>", Marker::SectionOpen),
            ("</｜DSML｜tool_calls>", Marker::SectionClose),
            ("<｜DSML｜function_calls>", Marker::SectionOpen),
            ("</｜DSML｜function_calls>", Marker::SectionClose),
            ("<｜DSML｜invoke name=", Marker::CallOpen),
            ("</｜DSML｜invoke>", Marker::CallClose),
            ("<｜DSML｜parameter name=", Marker::KeyOpen),
            ("</｜DSML｜parameter>", Marker::ValueClose),
            ("<｜User｜>", Marker::TurnOpen),
            ("<｜Assistant｜>", Marker::TurnOpen),
            ("<｜end▁of▁sentence｜>", Marker::TurnClose),
            // The tags' names are ordinary text, which models misspell.
            ("<｜DSML｜toolcalls>", Marker::SectionOpen),
            ("</｜DSML｜toolcalls>", Marker::SectionClose),
            ("<｜DSML｜tool_call>", Marker::SectionOpen),
            ("</｜DSML｜tool_call>", Marker::SectionClose),
            ("<｜DSML｜functioncalls>", Marker::SectionOpen),
            ("</｜DSML｜functioncalls>", Marker::SectionClose),
            ("<｜DSML｜calls>", Marker::SectionOpen),
            ("</｜DSML｜calls>", Marker::SectionClose),
            ("<｜DSML｜ calls>", Marker::SectionOpen),
            ("</｜DSML｜ calls>", Marker::SectionClose),
            ("<｜DSML｜ invoke name=", Marker::CallOpen),
            ("</｜DSML｜ invoke>", Marker::CallClose),
            ("<｜DSML｜ parameter name=", Marker::KeyOpen),
            ("</｜DSML｜ parameter>", Marker::ValueClose),
        ]
    }

    fn layout(&self) -> &'static Layout {
        if *self == Self::V32 { &V32 } else { &V4 }
    }

    fn prepare(&self, variables: &mut Map<String, Value>) {
        history::use_objects(variables, false);
    }

    fn write_header(&self, name: &str, _number: CallNumber) -> String {
        format!("\"{name}\"")
    }

    fn pause(&self) -> Option<&'static str> {
        Some("｜DSML｜")
    }
}

fn read_tag(tag: &str) -> Option<Tag> {
    let (key, rest) = attribute_value(tag);
    let flag =
        rest.trim_start().strip_prefix("string=").and_then(|flag| attribute_value(flag).0.parse().ok());
    Some(Tag { is_string: flag, ..Tag::untyped(key)? })
}
