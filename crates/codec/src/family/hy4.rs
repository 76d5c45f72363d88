//! Hy4. Every tag's name ends in a suffix that changes between releases, written S here. Values are untyped.
//!
//! ```text
//! turn = REASONING </thinkS> CONTENT [ <tool_callsS> call+ </tool_callsS> ] <｜hy_endS｜>
//! call = <tool_callS> NAME ( <arg_keyS> KEY </arg_keyS><arg_valueS> VALUE </arg_valueS> )* </tool_callS>
//! ```

use std::sync::{Mutex, OnceLock};

use serde_json::{Map, Value};

use super::{Arguments, Elements, Format, Framing, Layout, Marker, ParserNames, Serving, Tag, history};

pub(super) static VARIANTS: &[&dyn Format] = &[&FLASH];

static FLASH: Hy4 = Hy4 { suffix: ":opensource", tables: OnceLock::new() };

/// The releases that templates have shown. Each is made once, and lasts as long as the program.
static RELEASES: Mutex<Vec<&'static Hy4>> = Mutex::new(Vec::new());

const LONGEST_SUFFIX: usize = 64;

struct Hy4 {
    suffix: &'static str,
    tables: OnceLock<&'static Tables>,
}

struct Tables {
    markers: [(&'static str, Marker); 12],
    layout: Layout,
}

impl Hy4 {
    fn tag(&self, name: &str) -> &'static str {
        format!("<{name}{}>", self.suffix).leak()
    }

    fn tables(&self) -> &'static Tables {
        self.tables.get_or_init(|| Box::leak(Box::new(self.make_tables())))
    }

    fn make_tables(&self) -> Tables {
        let key_open = self.tag("arg_key");
        let key_close = self.tag("/arg_key");
        let value_open = self.tag("arg_value");
        let value_close = self.tag("/arg_value");
        let elements = Elements {
            open: Box::leak(Box::new(move |key: &str, _: &str| {
                [key_open, key, key_close, value_open].concat()
            })),
            close: value_close,
            tag_end: value_open,
            read_tag: Box::leak(Box::new(move |tag: &str| {
                Tag::untyped(tag.trim_end().strip_suffix(key_close)?)
            })),
            none: "",
            python_scalars: false,
        };
        let layout = Layout {
            reasoning_open: self.tag("think"),
            reasoning_close: self.tag("/think"),
            section_open: self.tag("tool_calls"),
            section_close: self.tag("/tool_calls"),
            call_open: self.tag("tool_call"),
            call_close: self.tag("/tool_call"),
            arguments: Arguments::Elements(Box::leak(Box::new(elements))),
            framing: Framing::All,
            ..Layout::BARE
        };
        let markers = [
            (layout.reasoning_open, Marker::ThinkOpen),
            (layout.reasoning_close, Marker::ThinkClose),
            (layout.section_open, Marker::SectionOpen),
            (layout.section_close, Marker::SectionClose),
            (layout.call_open, Marker::CallOpen),
            (layout.call_close, Marker::CallClose),
            (key_open, Marker::KeyOpen),
            (key_close, Marker::InTag),
            (value_open, Marker::InTag),
            (value_close, Marker::ValueClose),
            (&*format!("<｜hy_start{}｜>", self.suffix).leak(), Marker::TurnOpen),
            (&*format!("<｜hy_end{}｜>", self.suffix).leak(), Marker::TurnClose),
        ];
        Tables { markers, layout }
    }
}

impl Format for Hy4 {
    fn name(&self) -> &'static str {
        "hy4"
    }

    fn owns_template(&self, template: &str) -> bool {
        template.contains("hy_start")
    }

    /// The template builds its tags from the variable `HYTK`.
    fn spelled_as_in(&self, template: &str) -> Option<&'static dyn Format> {
        let (_, assigned) = template.split_once("set HYTK")?;
        let suffix = assigned.split(['\'', '"']).nth(1).filter(|suffix| suffix.len() <= LONGEST_SUFFIX)?;
        let mut releases = RELEASES.lock().ok()?;
        if let Some(&known) = releases.iter().find(|release| release.suffix == suffix) {
            return Some(known);
        }
        let release: &Self =
            Box::leak(Box::new(Self { suffix: String::from(suffix).leak(), tables: OnceLock::new() }));
        releases.push(release);
        Some(release)
    }

    fn owns_name(&self, name: &str) -> bool {
        name.contains("hy4")
    }

    fn architectures(&self) -> &'static [&'static str] {
        &["hy_v4", "hy_v4_flash"]
    }

    fn thinks_by_default(&self, _name: &str) -> bool {
        true
    }

    /// Its switch is an effort.
    fn thinking_variables(&self, thinks: bool) -> Map<String, Value> {
        if thinks { Map::new() } else { Map::from_iter([("reasoning_effort".into(), "no_think".into())]) }
    }

    fn efforts(&self) -> &'static [&'static str] {
        &["high", "max"]
    }

    fn serving(&self) -> Serving {
        Serving {
            vllm: ParserNames { calls: Some("hy_v4"), reasoning: Some("hy_v4") },
            sglang: ParserNames { calls: Some("hunyuan"), reasoning: Some("hunyuan") },
            keeps_reasoning: true,
        }
    }

    fn markers(&self) -> &'static [(&'static str, Marker)] {
        &self.tables().markers
    }

    fn layout(&self) -> &'static Layout {
        &self.tables().layout
    }

    fn prepare(&self, variables: &mut Map<String, Value>) {
        history::use_objects(variables, false);
        if let Some(keeps) = variables.get("preserve_thinking").cloned() {
            variables.entry("preserved_thinking").or_insert(keeps);
        }
    }

    fn pause(&self) -> Option<&'static str> {
        Some(self.layout().call_open)
    }
}
