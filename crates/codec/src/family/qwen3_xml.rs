//! Qwen3-Coder and Qwen3.5 to Qwen3.8, and Nemotron 3 and Step 3.5, which put other newlines around the same calls.
//! Values are untyped.
//!
//! ```text
//! turn      = [ <think>⏎ REASONING ⏎</think>⏎⏎ ] [ CONTENT ⏎⏎ ] call ( ⏎ call )* <|im_end|>
//! call      = <tool_call>⏎<function=NAME>⏎ parameter* </function>⏎</tool_call>
//! parameter = <parameter=KEY>⏎ VALUE ⏎</parameter>⏎
//! ```

use serde_json::{Map, Value};

use super::{
    Arguments, Elements, Format, Framing, Layout, Marker, ParserNames, Serving, Tag, effort, history,
};

pub(super) static VARIANTS: &[&dyn Format] = &[
    &Qwen3Xml::V35,
    &Qwen3Xml::V36,
    &Qwen3Xml::V38,
    &Qwen3Xml::Nemotron,
    &Qwen3Xml::NemotronUltra,
    &Qwen3Xml::Step,
];

#[derive(PartialEq)]
enum Qwen3Xml {
    /// Qwen3-Coder and Qwen3.5, which write `True` where the later models write `true`.
    V35,
    V36,
    /// Takes an effort.
    V38,
    /// Nemotron 3 Nano and Super.
    Nemotron,
    NemotronUltra,
    /// Step 3.5, which always thinks.
    Step,
}

pub(super) const MARKERS: &[(&str, Marker)] = &[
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
];

pub(super) const ELEMENTS: Elements = Elements {
    open: &|key, _| format!("<parameter={key}>\n"),
    close: "\n</parameter>\n",
    tag_end: ">",
    read_tag: &Tag::untyped,
    none: "",
    python_scalars: false,
};

pub(super) const LAYOUT: Layout = Layout {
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

const V35: Layout =
    Layout { arguments: Arguments::Elements(&Elements { python_scalars: true, ..ELEMENTS }), ..LAYOUT };
const STEP: Layout = Layout { reasoning_close: "\n</think>\n", after_answer: "", between_calls: "", ..V35 };
const NEMOTRON: Layout = Layout { section_open: "\n", section_close: "\n", between_calls: "\n", ..STEP };
const NEMOTRON_ULTRA: Layout = Layout { reasoning_close: "</think>", ..NEMOTRON };

impl Format for Qwen3Xml {
    fn name(&self) -> &'static str {
        "qwen3-xml"
    }

    fn owns_template(&self, template: &str) -> bool {
        let version = if template.contains("truncate_history_thinking") {
            if template.contains("medium_effort") { Self::NemotronUltra } else { Self::Nemotron }
        } else if template.contains("<|im_start|>tool_response") {
            Self::Step
        } else if !template.contains("preserve_thinking") {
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
        let is_nemotron = name.contains("nemotron-3") || name.contains("nemotron3");
        match self {
            Self::V35 => ["qwen3-coder", "qwen3.5"].iter().any(|part| name.contains(part)),
            Self::V36 => name.contains("qwen3.6"),
            Self::V38 => name.contains("qwen3.8"),
            Self::Nemotron => is_nemotron && !name.contains("ultra"),
            Self::NemotronUltra => is_nemotron && name.contains("ultra"),
            Self::Step => ["step-3.5", "step3.5", "step3p5"].iter().any(|part| name.contains(part)),
        }
    }

    fn thinks_by_default(&self, name: &str) -> bool {
        !name.contains("coder")
    }

    fn opens_reasoning(&self, name: &str, thinks: bool) -> bool {
        *self == Self::Step || (thinks && !name.contains("coder"))
    }

    fn has_one_system_message(&self) -> bool {
        matches!(self, Self::V35 | Self::V36 | Self::V38)
    }

    fn architectures(&self) -> &'static [&'static str] {
        match self {
            Self::Step => &["step3p5"],
            _ => &["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"],
        }
    }

    fn parser_aliases(&self) -> &'static [&'static str] {
        &["qwen3_xml"]
    }

    /// The earlier models ignore the effort. They get none, since an unknown model may be Qwen3.8, which refuses `high`.
    fn efforts(&self) -> &'static [&'static str] {
        match self {
            Self::V38 => &["low", "medium", "xhigh"],
            Self::Nemotron | Self::NemotronUltra => effort::USUAL,
            Self::V35 | Self::V36 | Self::Step => &[],
        }
    }

    fn serving(&self) -> Serving {
        let qwen = ParserNames { calls: Some("qwen3_coder"), reasoning: Some("qwen3") };
        let step = ParserNames { calls: Some("step3p5"), reasoning: Some("step3p5") };
        match self {
            Self::V35 | Self::V36 | Self::V38 => Serving { vllm: qwen, sglang: qwen, keeps_reasoning: true },
            Self::Nemotron | Self::NemotronUltra => Serving {
                vllm: ParserNames { reasoning: Some("nemotron_v3"), ..qwen },
                sglang: ParserNames { reasoning: Some("nemotron_3"), ..qwen },
                keeps_reasoning: true,
            },
            Self::Step => Serving { vllm: step, sglang: step, keeps_reasoning: true },
        }
    }

    fn markers(&self) -> &'static [(&'static str, Marker)] {
        MARKERS
    }

    fn layout(&self) -> &'static Layout {
        match self {
            Self::V35 => &V35,
            Self::V36 | Self::V38 => &LAYOUT,
            Self::Nemotron => &NEMOTRON,
            Self::NemotronUltra => &NEMOTRON_ULTRA,
            Self::Step => &STEP,
        }
    }

    fn prepare(&self, variables: &mut Map<String, Value>) {
        history::use_objects(variables, false);
        // Nemotron 3 has a switch for less effort: Super's is `low_effort`, and Ultra's is `medium_effort`.
        let switch = match (self, variables.get("reasoning_effort").and_then(Value::as_str)) {
            (Self::Nemotron, Some("low")) => "low_effort",
            (Self::NemotronUltra, Some("low" | "medium")) => "medium_effort",
            _ => return,
        };
        variables.entry(switch).or_insert(true.into());
    }

    fn pause(&self) -> Option<&'static str> {
        Some("<tool_call>")
    }
}
