//! Kimi K2 to K2.6.
//!
//! ```text
//! turn    = [ <think> REASONING </think> ] CONTENT [ section ] <|im_end|>
//! section = <|tool_calls_section_begin|> call+ <|tool_calls_section_end|>
//! call    = <|tool_call_begin|> functions.NAME:N <|tool_call_argument_begin|> JSON <|tool_call_end|>
//! ```

mod declarations;

use serde_json::{Map, Value};

use super::{Format, Layout, Marker, Serving};
use crate::Tool;

pub(super) static VARIANTS: &[&dyn Format] = &[&KimiK2];

const SECTION_OPEN: &str = "<|tool_calls_section_begin|>";
const SECTION_CLOSE: &str = "<|tool_calls_section_end|>";
const CALL_OPEN: &str = "<|tool_call_begin|>";
const ARGUMENTS_OPEN: &str = "<|tool_call_argument_begin|>";
const CALL_CLOSE: &str = "<|tool_call_end|>";

struct KimiK2;

impl Format for KimiK2 {
    fn name(&self) -> &'static str {
        "kimi-k2"
    }

    fn owns_template(&self, template: &str) -> bool {
        template.contains(SECTION_OPEN)
    }

    fn owns_name(&self, name: &str) -> bool {
        let mut words = name.split(|c: char| !c.is_ascii_alphanumeric());
        let is_k2 = |word: &str| word.trim_start_matches("kimi").starts_with("k2");
        (name.contains("kimi") && !name.contains("k3")) && (name == "kimi" || words.any(is_k2))
    }

    fn thinks_by_default(&self, name: &str) -> bool {
        // Only the first K2 releases cannot think. Hosts list them by these suffixes, or as bare `kimi-k2`.
        let first_release = ["k2-instruct", "k2-base", "k2-0711", "k2-0905", "k2-turbo", "k2:"];
        !(name.ends_with("k2") || first_release.iter().any(|suffix| name.contains(suffix)))
    }

    fn architectures(&self) -> &'static [&'static str] {
        &["kimi_k2", "kimi_k25"]
    }

    fn serving(&self) -> Serving {
        Serving::new(["kimi_k2", "kimi_k2"], ["kimi_k2", "kimi_k2"])
    }

    fn markers(&self) -> &'static [(&'static str, Marker)] {
        &[
            ("<think>", Marker::ThinkOpen),
            ("</think>", Marker::ThinkClose),
            (SECTION_OPEN, Marker::SectionOpen),
            (SECTION_CLOSE, Marker::SectionClose),
            (CALL_OPEN, Marker::CallOpen),
            (ARGUMENTS_OPEN, Marker::ArgumentsOpen),
            (CALL_CLOSE, Marker::CallClose),
            ("<|im_user|>", Marker::TurnOpen),
            ("<|im_assistant|>", Marker::TurnOpen),
            ("<|im_system|>", Marker::TurnOpen),
            ("<|im_end|>", Marker::TurnClose),
            // The tokenizer's own end token, which the model writes now and then.
            ("[EOS]", Marker::TurnClose),
            // Not tokens, but the model sometimes spells them out.
            ("<|tool_call_section_begin|>", Marker::SectionOpen),
            ("<|tool_call_section_end|>", Marker::SectionClose),
        ]
    }

    fn layout(&self) -> &'static Layout {
        &Layout {
            reasoning: ["<think>", "</think>"],
            section: [SECTION_OPEN, SECTION_CLOSE],
            call: [CALL_OPEN, ARGUMENTS_OPEN, CALL_CLOSE],
            ..Layout::BARE
        }
    }

    fn prepare(&self, variables: &mut Map<String, Value>) {
        declarations::prepare(variables);
    }

    fn call_id(&self, name: &str, index: usize) -> Option<String> {
        Some(format!("functions.{name}:{index}"))
    }

    fn read_header(&self, header: &str, tools: &[Tool]) -> Option<(String, bool)> {
        match regular_name(header) {
            // A well-formed header that names another tool is that tool, however like a declared one it is.
            Some(name) => Some((name.into(), true)),
            None => damaged_name(header, tools.iter().map(Tool::name)).map(|name| (name.into(), false)),
        }
    }
}

/// NAME in `functions.NAME:N`.
fn regular_name(header: &str) -> Option<&str> {
    let (name, index) = header.strip_prefix("functions.")?.rsplit_once(':')?;
    let is_number = !index.is_empty() && index.bytes().all(|byte| byte.is_ascii_digit());
    (is_number && !name.is_empty() && name.trim() == name).then_some(name)
}

/// The declared name in a header that imitates a client's mangled ids, such as `functions_read_file_3`.
///
/// Readings are tried from the most literal to the least, and one counts only if a single name fits it.
fn damaged_name<'a>(header: &str, names: impl Iterator<Item = &'a str> + Clone) -> Option<&'a str> {
    let unprefixed =
        header.strip_prefix("functions").map(|rest| rest.strip_prefix(['.', '_', '-', ':']).unwrap_or(rest));
    let stems = [Some(header), unprefixed];
    let bare = |text: &str| text.replace(|c: char| !c.is_alphanumeric(), "");
    let is_counter =
        |rest: &str| rest.trim_start_matches(['_', '-', '.']).bytes().all(|byte| byte.is_ascii_digit());
    type Fits<'a> = &'a dyn Fn(&str, &str) -> bool;
    let readings: [Fits<'_>; 3] = [
        &|stem, name| stem.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with(':')),
        &|stem, name| stem.strip_prefix(name).is_some_and(is_counter),
        &|stem, name| !bare(name).is_empty() && bare(stem).strip_prefix(&bare(name)).is_some_and(is_counter),
    ];
    for fits in readings {
        let mut fitting = names.clone().filter(|name| stems.iter().flatten().any(|stem| fits(stem, name)));
        if let Some(name) = fitting.next() {
            return fitting.all(|other| other == name).then_some(name);
        }
    }
    None
}
