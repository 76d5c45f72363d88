//! Advice on leaked markup: which of the server's parsers is missing, and the flags that start it.

use super::{Case, advice};
use crate::judge::Symptom;

/// The cause and the fix.
pub(super) fn advise(case: &Case<'_>) -> (String, String) {
    let leaks_calls = [Symptom::CallsInContent, Symptom::CallsInReasoning, Symptom::ToolsRefused];
    let lacks_calls = !case.parses_calls && leaks_calls.into_iter().any(|symptom| case.shows(symptom));
    let lacks_reasoning = !case.parses_reasoning && case.shows(Symptom::ReasoningInContent);
    let missing = match (lacks_calls, lacks_reasoning) {
        _ if case.is_streaming_only => return faulty_parser(case),
        (true, true) => "calls or reasoning",
        (true, false) => "calls",
        (false, true) => "reasoning",
        (false, false) => return faulty_parser(case),
    };
    let flags = |dialect| flags(case, dialect, lacks_calls, lacks_reasoning);
    let mut fix = match case.target.server.dialect.name() {
        _ if case.target.is_gateway() => "Restart `truetoken serve` with the model's --family.".into(),
        dialect @ ("vllm" | "sglang" | "llama.cpp") => {
            format!("Restart {} with `{}`.", case.target.server_name(), flags(dialect))
        }
        "openai" => format!(
            "If the server is SGLang, restart it with `{}`; if it is vLLM, with `{}`.",
            flags("sglang"),
            flags("vllm")
        ),
        _ => advice::mend_server(case),
    };
    if fix.contains(UNKNOWN_NAME) {
        fix += &format!(" The server's --help lists the choices for {UNKNOWN_NAME}.");
    }
    if case.shows(Symptom::CallsInReasoning) && case.target.server.capabilities().token_ids {
        fix += " If it has those flags already, upgrade it.";
    }
    (format!("The server does not parse this model's {missing}."), fix)
}

const UNKNOWN_NAME: &str = "NAME";

fn flags(case: &Case<'_>, dialect: &str, calls: bool, reasoning: bool) -> String {
    let serving = case.family.serving();
    let names = if dialect == "vllm" { serving.vllm } else { serving.sglang };
    let named = |flag: &str, name: Option<&str>| format!("{flag} {}", name.unwrap_or(UNKNOWN_NAME));
    let flags = match dialect {
        // It derives both parsers from the model's template.
        "llama.cpp" => {
            vec![(true, "--jinja".into()), (reasoning, "--reasoning-format deepseek".into())]
        }
        _ => vec![
            (calls && dialect == "vllm", "--enable-auto-tool-choice".into()),
            (calls, named("--tool-call-parser", names.calls)),
            (reasoning, named("--reasoning-parser", names.reasoning)),
        ],
    };
    flags
        .into_iter()
        .filter_map(|(is_missing, flag)| is_missing.then_some(flag))
        .collect::<Vec<_>>()
        .join(" ")
}

/// Other replies were parsed, so no flag is missing.
fn faulty_parser(case: &Case<'_>) -> (String, String) {
    let cause = if case.is_streaming_only {
        "The server's parsers work on whole replies, but miss markers in a stream."
    } else if case.shows(Symptom::CallsInReasoning) {
        "The model begins a call without closing its reasoning, and the server's parser does not look for one there."
    } else {
        "The server's parsers are on, but miss some of the model's markup."
    };
    (cause.into(), advice::mend_server(case))
}
