//! DeepSeek V3.2 to V4.1. Each tag is ordinary text around the one token `｜DSML｜`, written D here.
//!
//! ```text
//! turn      = [ REASONING </think> ] CONTENT [ ⏎⏎<Dtool_calls>⏎ call+ </Dtool_calls> ] <｜end▁of▁sentence｜>
//! call      = <Dinvoke name="NAME">⏎ parameter* </Dinvoke>⏎
//! parameter = <Dparameter name="KEY" string="true|false"> VALUE </Dparameter>⏎
//! ```

mod template;

use serde_json::{Map, Value};

use super::{
    Arguments, CallNumber, Elements, Format, Framing, Layout, Marker, OwnPrompt, ParserNames, Serving, Tag,
    attribute_value, effort, history,
};

pub(super) static VARIANTS: &[&dyn Format] = &[&Dsml::V4, &Dsml::V32, &Dsml::V41];

#[derive(PartialEq)]
enum Dsml {
    V4,
    /// Calls its section `function_calls`.
    V32,
    /// Calls it `calls`, and has a space before every tag's name.
    V41,
}

const ELEMENTS: Elements = Elements {
    open: &|key, kind| format!(r#"<｜DSML｜parameter name="{key}" string="{}">"#, kind == "string"),
    close: "</｜DSML｜parameter>\n",
    tag_end: ">",
    read_tag: &read_tag,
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

const V41: Layout = Layout {
    section_open: "\n\n<｜DSML｜ calls>\n",
    section_close: "</｜DSML｜ calls>",
    call_open: "<｜DSML｜ invoke name=",
    call_close: "</｜DSML｜ invoke>\n",
    arguments: Arguments::Elements(&Elements {
        open: &|key, kind| format!(r#"<｜DSML｜ parameter name="{key}" string="{}">"#, kind == "string"),
        close: "</｜DSML｜ parameter>\n",
        ..ELEMENTS
    }),
    ..V4
};

impl Format for Dsml {
    fn name(&self) -> &'static str {
        "deepseek-dsml"
    }

    fn owns_template(&self, template: &str) -> bool {
        let section = match self {
            Self::V32 => "function_calls>",
            Self::V4 => "tool_calls>",
            Self::V41 => " calls>",
        };
        template.contains("｜DSML｜") && template.contains(section)
    }

    fn owns_name(&self, name: &str) -> bool {
        let is_v41 = ["v4.1", "v41", "v4_1", "v4p1"].iter().any(|part| name.contains(part));
        let has_version = match self {
            Self::V32 => name.contains("v3.2"),
            Self::V4 => name.contains("v4") && !is_v41,
            Self::V41 => is_v41,
        };
        name.contains("deepseek") && has_version
    }

    /// V3.2 shares its architecture with V3.2-Exp, which writes V3.1's markup.
    fn architectures(&self) -> &'static [&'static str] {
        match self {
            Self::V32 => &[],
            Self::V4 => &["deepseek_v4"],
            Self::V41 => &["deepseek_v41", "deepseek_v41_text"],
        }
    }

    fn thinks_by_default(&self, _name: &str) -> bool {
        *self == Self::V41
    }

    fn own_prompt(&self) -> Option<OwnPrompt> {
        (*self == Self::V4).then_some(OwnPrompt::Template(template::V4))
    }

    /// llama.cpp's port, models/templates/deepseek-ai-DeepSeek-V4.jinja, has the efforts from before the 0731 release.
    fn is_inexact_port(&self, template: &str) -> bool {
        template.contains("reasoning_effort_max") && !template.contains("Beyond maximum")
    }

    fn efforts(&self) -> &'static [&'static str] {
        if *self == Self::V32 { effort::USUAL } else { &["low", "high", "max"] }
    }

    fn serving(&self) -> Serving {
        match self {
            Self::V4 => Serving {
                vllm: ParserNames { calls: Some("deepseek_v4"), reasoning: Some("deepseek_v4") },
                sglang: ParserNames { calls: Some("deepseekv4"), reasoning: Some("deepseek-v4") },
                keeps_reasoning: true,
            },
            Self::V41 => Serving {
                vllm: ParserNames { calls: Some("deepseek_v41"), reasoning: Some("deepseek_v41") },
                sglang: ParserNames { calls: Some("deepseekv41"), reasoning: Some("deepseek-v41") },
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
            // V4.1's spellings.
            ("<｜System｜>", Marker::TurnOpen),
            ("<｜DSML｜ calls>", Marker::SectionOpen),
            ("</｜DSML｜ calls>", Marker::SectionClose),
            ("<｜DSML｜ invoke name=", Marker::CallOpen),
            ("</｜DSML｜ invoke>", Marker::CallClose),
            ("<｜DSML｜ parameter name=", Marker::KeyOpen),
            ("</｜DSML｜ parameter>", Marker::ValueClose),
        ]
    }

    fn layout(&self) -> &'static Layout {
        match self {
            Self::V32 => &V32,
            Self::V4 => &V4,
            Self::V41 => &V41,
        }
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
