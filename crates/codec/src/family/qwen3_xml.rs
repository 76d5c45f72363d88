//! Qwen3-Coder, Qwen3.5 and Qwen3.6. Values are untyped.
//!
//! ```text
//! turn      = [ <think>⏎ REASONING ⏎</think>⏎⏎ ] [ CONTENT ⏎⏎ ] call ( ⏎ call )* <|im_end|>
//! call      = <tool_call>⏎<function=NAME>⏎ parameter* </function>⏎</tool_call>
//! parameter = <parameter=KEY>⏎ VALUE ⏎</parameter>⏎
//! ```

use serde_json::{Map, Value};

use super::{Arguments, Elements, Format, Framing, Layout, Marker, Serving, Tag, history};

pub(super) static VARIANTS: &[&dyn Format] = &[&Qwen3Xml::PythonScalars, &Qwen3Xml::JsonScalars];

/// Qwen3.6 writes `true` where the earlier models write `True`.
#[derive(PartialEq)]
enum Qwen3Xml {
    PythonScalars,
    JsonScalars,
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
    reasoning: ["<think>\n", "\n</think>\n\n"],
    after_answer: "\n\n",
    call: ["<tool_call>\n<function=", ">\n", "</function>\n</tool_call>"],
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
        ["<|im_start|>", "<tool_call>", "<function="].iter().all(|part| template.contains(part))
            && template.contains("preserve_thinking") == (*self == Self::JsonScalars)
    }

    fn owns_name(&self, name: &str) -> bool {
        match self {
            Self::PythonScalars => ["qwen3-coder", "qwen3.5"].iter().any(|part| name.contains(part)),
            Self::JsonScalars => name.contains("qwen3.6"),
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

    fn serving(&self) -> Serving {
        Serving::new(["qwen3_coder", "qwen3"], ["qwen3_coder", "qwen3"])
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
            Self::PythonScalars => &Layout { arguments: Arguments::Elements(&PYTHON), ..LAYOUT },
            Self::JsonScalars => &LAYOUT,
        }
    }

    fn prepare(&self, variables: &mut Map<String, Value>) {
        history::use_objects(variables, false);
    }

    fn pause(&self) -> Option<&'static str> {
        Some("<tool_call>")
    }
}
