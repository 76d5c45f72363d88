//! Qwen3-Coder and Qwen3.5 to Qwen3.8. Values are untyped.
//!
//! ```text
//! turn      = [ <think>⏎ REASONING ⏎</think>⏎⏎ ] [ CONTENT ⏎⏎ ] call ( ⏎ call )* <|im_end|>
//! call      = <tool_call>⏎<function=NAME>⏎ parameter* </function>⏎</tool_call>
//! parameter = <parameter=KEY>⏎ VALUE ⏎</parameter>⏎
//! ```

use serde_json::{Map, Value};

use super::{Arguments, Elements, Format, Framing, Layout, Marker, ParserNames, Serving, Tag, history};

pub(super) static VARIANTS: &[&dyn Format] = &[&Qwen3Xml::V35, &Qwen3Xml::V36, &Qwen3Xml::V38];

#[derive(PartialEq)]
enum Qwen3Xml {
    /// Qwen3-Coder and Qwen3.5, which write `True` where the later models write `true`.
    V35,
    V36,
    /// Takes an effort.
    V38,
}

const ELEMENTS: Elements = Elements {
    open: |key, _| format!("<parameter={key}>\n"),
    close: "\n</parameter>\n",
    tag_end: ">",
    read_tag: Tag::untyped,
    none: "",
    python_scalars: false,
};

const LAYOUT: Layout = Layout {
    reasoning_open: "<think>\n",
    reasoning_close: "\n</think>\n\n",
    after_answer: "\n\n",
    call_open: "<tool_call>\n<function=",
    arguments_open: ">\n",
    call_close: "</function>\n</tool_call>",
    between_calls: "\n",
    arguments: Arguments::Elements(&ELEMENTS),
    framing: Framing::All,
    ..Layout::BARE
};

impl Format for Qwen3Xml {
    fn name(&self) -> &'static str {
        "qwen3-xml"
    }

    fn owns_template(&self, template: &str) -> bool {
        let version = if !template.contains("preserve_thinking") {
            Self::V35
        } else if template.contains("reasoning_effort") {
            Self::V38
        } else {
            Self::V36
        };
        *self == version
            && ["<|im_start|>", "<tool_call>", "<function="].iter().all(|part| template.contains(part))
    }

    fn owns_name(&self, name: &str) -> bool {
        match self {
            Self::V35 => ["qwen3-coder", "qwen3.5"].iter().any(|part| name.contains(part)),
            Self::V36 => name.contains("qwen3.6"),
            Self::V38 => name.contains("qwen3.8"),
        }
    }

    fn thinks_by_default(&self, name: &str) -> bool {
        !name.contains("coder")
    }

    fn opens_reasoning(&self, name: &str, thinks: bool) -> bool {
        thinks && !name.contains("coder")
    }

    fn has_one_system_message(&self) -> bool {
        true
    }

    fn architectures(&self) -> &'static [&'static str] {
        &["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"]
    }

    fn parser_aliases(&self) -> &'static [&'static str] {
        &["qwen3_xml"]
    }

    /// The earlier models ignore the effort. They get none, since an unknown model may be Qwen3.8, which refuses `high`.
    fn efforts(&self) -> &'static [&'static str] {
        if *self == Self::V38 { &["low", "medium", "xhigh"] } else { &[] }
    }

    fn serving(&self) -> Serving {
        Serving {
            vllm: ParserNames { calls: Some("qwen3_coder"), reasoning: Some("qwen3") },
            sglang: ParserNames { calls: Some("qwen3_coder"), reasoning: Some("qwen3") },
            keeps_reasoning: true,
        }
    }

    fn markers(&self) -> &'static [(&'static str, Marker)] {
        &[
            ("<think>", Marker::ThinkOpen),
            ("</think>", Marker::ThinkClose),
            ("<tool_call>", Marker::SectionOpen),
            ("</tool_call>", Marker::SectionClose),
            ("<function=", Marker::CallOpen),
            ("</function>", Marker::CallClose),
            ("<parameter=", Marker::KeyOpen),
            ("</parameter>", Marker::ValueClose),
            ("<|im_start|>", Marker::TurnOpen),
            ("<|im_end|>", Marker::TurnClose),
            ("<|endoftext|>", Marker::TurnClose),
        ]
    }

    fn layout(&self) -> &'static Layout {
        const PYTHON: Elements = Elements { python_scalars: true, ..ELEMENTS };
        match self {
            Self::V35 => &Layout { arguments: Arguments::Elements(&PYTHON), ..LAYOUT },
            Self::V36 | Self::V38 => &LAYOUT,
        }
    }

    fn prepare(&self, variables: &mut Map<String, Value>) {
        history::use_objects(variables, false);
    }

    fn pause(&self) -> Option<&'static str> {
        Some("<tool_call>")
    }
}
