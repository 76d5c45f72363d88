//! GLM-4.5 to GLM-5.3. Values are untyped, and the model ends its turn by writing the next role.
//!
//! ```text
//! turn = ⏎<think> REASONING </think> [ ⏎ CONTENT ] ( ⏎ call )* ( <|observation|> | <|user|> )
//! call = <tool_call> NAME ⏎ ( <arg_key> KEY </arg_key>⏎<arg_value> VALUE </arg_value>⏎ )* </tool_call>
//! ```

use serde_json::{Map, Value};

use super::{
    Arguments, Elements, Format, Framing, Layout, Marker, ParserNames, Serving, Tag, effort, history,
};

pub(super) static VARIANTS: &[&dyn Format] = &[&Glm::V47, &Glm::V45, &Glm::V52, &Glm::V53];

#[derive(PartialEq)]
enum Glm {
    /// GLM-4.5 and 4.6, whose markup has newlines and who open the reasoning themselves.
    V45,
    /// GLM-4.7 to 5.1.
    V47,
    /// GLM-5.2 and 5.3 each take efforts of their own, and read any other as `max`. GLM-5.3 always thinks.
    V52,
    V53,
}

const ELEMENTS: Elements = Elements {
    open: &|key, _| format!("<arg_key>{key}</arg_key><arg_value>"),
    close: "</arg_value>",
    tag_end: "<arg_value>",
    read_tag: &|tag| Tag::untyped(tag.trim_end().strip_suffix("</arg_key>")?),
    none: "",
    python_scalars: false,
};

const COMPACT: Layout = Layout {
    reasoning_open: "<think>",
    reasoning_close: "</think>",
    call_open: "<tool_call>",
    call_close: "</tool_call>",
    ending_after_calls: "<|observation|>",
    arguments: Arguments::Elements(&ELEMENTS),
    framing: Framing::All,
    ..Layout::BARE
};

const WITH_NEWLINES: Layout = Layout {
    reasoning_open: "\n<think>",
    reasoning_close: "</think>",
    answer_open: "\n",
    preamble_open: "\n",
    section_open: "\n",
    call_open: "<tool_call>",
    arguments_open: "\n",
    call_close: "</tool_call>",
    between_calls: "\n",
    arguments: Arguments::Elements(&Elements {
        open: &|key, _| format!("<arg_key>{key}</arg_key>\n<arg_value>"),
        close: "</arg_value>\n",
        ..ELEMENTS
    }),
    ..COMPACT
};

impl Format for Glm {
    fn name(&self) -> &'static str {
        "glm"
    }

    fn owns_template(&self, template: &str) -> bool {
        let version = if !template.contains("</arg_key><arg_value>") {
            Self::V45
        } else if !template.contains("reasoning_effort") {
            Self::V47
        } else if template.contains("'low'") {
            Self::V53
        } else {
            Self::V52
        };
        *self == version && template.contains("<|observation|>") && template.contains("<arg_key>")
    }

    fn owns_name(&self, name: &str) -> bool {
        let mut after_glm = name.split("glm").skip(1);
        after_glm.any(|rest| match rest.trim_start_matches(['-', '_']).as_bytes() {
            [b'4', b'.', b'5' | b'6', ..] => *self == Self::V45,
            [b'5', b'.', b'2', ..] => *self == Self::V52,
            [b'5', b'.', b'3'..=b'9', ..] => *self == Self::V53,
            [b'4', b'.', b'7', ..] | [b'5', ..] => *self == Self::V47,
            _ => false,
        })
    }

    fn thinks_by_default(&self, _name: &str) -> bool {
        true
    }

    fn opens_reasoning(&self, _name: &str, thinks: bool) -> bool {
        *self == Self::V53 || (thinks && *self != Self::V45)
    }

    fn architectures(&self) -> &'static [&'static str] {
        &["glm4_moe", "glm4_moe_lite", "glm_moe_dsa"]
    }

    fn efforts(&self) -> &'static [&'static str] {
        match self {
            Self::V45 | Self::V47 => effort::USUAL,
            Self::V52 => &["high", "max"],
            Self::V53 => &["low", "high", "max"],
        }
    }

    fn serving(&self) -> Serving {
        match self {
            Self::V47 | Self::V52 | Self::V53 => Serving {
                vllm: ParserNames { calls: Some("glm47"), reasoning: Some("glm45") },
                sglang: ParserNames { calls: Some("glm47"), reasoning: Some("glm45") },
                keeps_reasoning: true,
            },
            Self::V45 => Serving {
                vllm: ParserNames { calls: Some("glm45"), reasoning: Some("glm45") },
                sglang: ParserNames { calls: Some("glm"), reasoning: Some("glm45") },
                keeps_reasoning: true,
            },
        }
    }

    fn markers(&self) -> &'static [(&'static str, Marker)] {
        &[
            ("<think>", Marker::ThinkOpen),
            ("</think>", Marker::ThinkClose),
            ("<tool_call>", Marker::CallOpen),
            ("</tool_call>", Marker::CallClose),
            ("<arg_key>", Marker::KeyOpen),
            ("</arg_key>", Marker::InTag),
            ("<arg_value>", Marker::InTag),
            ("</arg_value>", Marker::ValueClose),
            ("<|assistant|>", Marker::TurnOpen),
            ("<|user|>", Marker::TurnClose),
            ("<|observation|>", Marker::TurnClose),
            ("<|endoftext|>", Marker::TurnClose),
        ]
    }

    fn layout(&self) -> &'static Layout {
        if *self == Self::V45 { &WITH_NEWLINES } else { &COMPACT }
    }

    fn prepare(&self, variables: &mut Map<String, Value>) {
        history::use_objects(variables, false);
        if *self == Self::V53 {
            effort::stand_in_for_switch(variables);
        }
    }

    fn pause(&self) -> Option<&'static str> {
        Some("<tool_call>")
    }
}
