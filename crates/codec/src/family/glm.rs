//! GLM-4.5 to GLM-5.2. Values are untyped, and the model ends its turn by writing the next role.
//!
//! ```text
//! turn = ⏎<think> REASONING </think> [ ⏎ CONTENT ] ( ⏎ call )* ( <|observation|> | <|user|> )
//! call = <tool_call> NAME ⏎ ( <arg_key> KEY </arg_key>⏎<arg_value> VALUE </arg_value>⏎ )* </tool_call>
//! ```

use serde_json::{Map, Value};

use super::{Arguments, Elements, Format, Framing, Layout, Marker, Serving, Tag, history};

pub(super) static VARIANTS: &[&dyn Format] = &[&Glm::Compact, &Glm::WithNewlines];

/// From GLM-4.7 on, the markup has no newlines and the prompt opens the reasoning.
#[derive(PartialEq)]
enum Glm {
    Compact,
    WithNewlines,
}

const ELEMENTS: Elements = Elements {
    open: |key, _| format!("<arg_key>{key}</arg_key><arg_value>"),
    close: "</arg_value>",
    tag_end: "<arg_value>",
    read_tag: |tag| Tag::untyped(tag.trim_end().strip_suffix("</arg_key>")?),
    none: "",
    python_scalars: false,
};

const COMPACT: Layout = Layout {
    reasoning: ["<think>", "</think>"],
    call: ["<tool_call>", "", "</tool_call>"],
    ending: ["", "<|observation|>"],
    arguments: Arguments::Elements(&ELEMENTS),
    framing: Framing::All,
    ..Layout::BARE
};

const WITH_NEWLINES: Layout = Layout {
    reasoning: ["\n<think>", "</think>"],
    answer: ["\n", "\n"],
    section: ["\n", ""],
    call: ["<tool_call>", "\n", "</tool_call>"],
    between_calls: "\n",
    arguments: Arguments::Elements(&Elements {
        open: |key, _| format!("<arg_key>{key}</arg_key>\n<arg_value>"),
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
        ["<|observation|>", "<arg_key>"].iter().all(|part| template.contains(part))
            && template.contains("</arg_key><arg_value>") == (*self == Self::Compact)
    }

    fn owns_name(&self, name: &str) -> bool {
        let versions = if *self == Self::Compact { ["4.7", "5"] } else { ["4.5", "4.6"] };
        let mut after_glm = name.split("glm").skip(1).map(|rest| rest.trim_start_matches(['-', '_']));
        after_glm.any(|rest| versions.iter().any(|version| rest.starts_with(version)))
    }

    fn thinks_by_default(&self, _name: &str) -> bool {
        true
    }

    fn opens_reasoning(&self, _name: &str, thinks: bool) -> bool {
        thinks && *self == Self::Compact
    }

    fn serving(&self) -> Serving {
        match self {
            Self::Compact => Serving::new(["glm47", "glm45"], ["glm47", "glm45"]),
            Self::WithNewlines => Serving::new(["glm45", "glm45"], ["glm", "glm45"]),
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
        if *self == Self::Compact { &COMPACT } else { &WITH_NEWLINES }
    }

    fn prepare(&self, variables: &mut Map<String, Value>) {
        history::use_objects(variables, false);
    }

    fn pause(&self) -> Option<&'static str> {
        Some("<tool_call>")
    }
}
