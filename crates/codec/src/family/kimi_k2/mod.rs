//! Kimi K2 to K2.6.
//!
//! ```text
//! turn    = [ <think> REASONING </think> ] CONTENT [ section ] <|im_end|>
//! section = <|tool_calls_section_begin|> call+ <|tool_calls_section_end|>
//! call    = <|tool_call_begin|> functions.NAME:N <|tool_call_argument_begin|> JSON <|tool_call_end|>
//! ```

mod declarations;

use serde_json::{Map, Value};

use super::{Format, Header, Layout, Marker, ParserNames, Serving};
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
        let says_k2 = words.any(|word| word.trim_start_matches("kimi").starts_with("k2"));
        name == "kimi" || (name.contains("kimi") && says_k2 && !name.contains("k3"))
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
        Serving {
            vllm: ParserNames { calls: Some("kimi_k2"), reasoning: Some("kimi_k2") },
            sglang: ParserNames { calls: Some("kimi_k2"), reasoning: Some("kimi_k2") },
            keeps_reasoning: true,
        }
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
            reasoning_open: "<think>",
            reasoning_close: "</think>",
            section_open: SECTION_OPEN,
            section_close: SECTION_CLOSE,
            call_open: CALL_OPEN,
            arguments_open: ARGUMENTS_OPEN,
            call_close: CALL_CLOSE,
            ..Layout::BARE
        }
    }

    fn prepare(&self, variables: &mut Map<String, Value>) {
        declarations::prepare(variables);
    }

    fn rewrites_tools(&self) -> bool {
        true
    }

    fn shows_call_ids(&self) -> bool {
        true
    }

    fn call_id(&self, name: &str, index: usize) -> Option<String> {
        Some(format!("functions.{name}:{index}"))
    }

    fn read_header(&self, header: &str, tools: &[Tool]) -> Option<Header> {
        // A well-formed header that names another tool is that tool, however like a declared one it is.
        if let Some(name) = regular_name(header) {
            return Header::regular(name);
        }
        Some(Header { name: damaged_name(header, tools)?.into(), is_damaged: true })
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
fn damaged_name<'a>(header: &str, tools: &'a [Tool]) -> Option<&'a str> {
    let unprefixed = match header.strip_prefix("functions") {
        Some(rest) => rest.strip_prefix(['.', '_', '-', ':']).unwrap_or(rest),
        None => header,
    };
    for fits in [is_name_and_id, is_name_and_counter, is_unpunctuated_name_and_counter] {
        let mut fitting =
            tools.iter().map(Tool::name).filter(|name| fits(header, name) || fits(unprefixed, name));
        if let Some(name) = fitting.next() {
            return fitting.all(|other| other == name).then_some(name);
        }
    }
    None
}

/// As in `read_file` and `read_file:toolu_01`.
fn is_name_and_id(text: &str, name: &str) -> bool {
    text.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with(':'))
}

/// As in `read_file_3`.
fn is_name_and_counter(text: &str, name: &str) -> bool {
    let Some(rest) = text.strip_prefix(name) else { return false };
    rest.trim_start_matches(['_', '-', '.']).bytes().all(|byte| byte.is_ascii_digit())
}

/// As in `readfile3`.
fn is_unpunctuated_name_and_counter(text: &str, name: &str) -> bool {
    let name = unpunctuated(name);
    !name.is_empty() && is_name_and_counter(&unpunctuated(text), &name)
}

fn unpunctuated(text: &str) -> String {
    text.replace(|c: char| !c.is_alphanumeric(), "")
}
