//! Advice on leaked markup: which of the server's parsers is missing, and the flags that start it.

use truetoken_codec::Family;
use truetoken_turn::Dialect;

use super::{
    Case,
    advice::{Advice, Cover, mend_server},
    launcher::Launcher,
};
use crate::judge::Symptom;

const COVER: Cover = Cover::Reading("It parses the markup itself.");
/// Stands for the name of a parser that we don't know.
const UNKNOWN_NAME: &str = "NAME";

/// The parsers that a server lacks.
#[derive(Clone, Copy)]
struct Missing {
    calls: bool,
    reasoning: bool,
}

pub(super) fn advise(case: &Case<'_>) -> Advice {
    let leaks_calls = [Symptom::CallsInContent, Symptom::CallsInReasoning, Symptom::ToolsRefused];
    let missing = Missing {
        calls: !case.parses_calls && leaks_calls.into_iter().any(|symptom| case.shows(symptom)),
        reasoning: !case.parses_reasoning && case.shows(Symptom::ReasoningInContent),
    };
    if case.is_streaming_only || !(missing.calls || missing.reasoning) {
        return faulty_parser(case);
    }
    let mut fix = start_parsers(case, missing);
    if fix.contains(UNKNOWN_NAME) {
        fix += &format!(" The server's --help lists the choices for {UNKNOWN_NAME}.");
    }
    if case.shows(Symptom::CallsInReasoning) && case.target.is_self_hosted() {
        fix += " If it has those flags already, upgrade it.";
    }
    Advice { cause: format!("The server does not parse this model's {}.", missing.name()), fix, cover: COVER }
}

fn start_parsers(case: &Case<'_>, missing: Missing) -> String {
    let dialect = case.target.server.dialect;
    if case.target.is_gateway() {
        "Restart `truetoken serve` with the model's --family.".into()
    } else if let Some(launcher) = case.launcher() {
        // Under the first flag it parses nothing, and under the second it leaves the end of the turn in the text.
        let undo = if launcher == Launcher::LlamaServer {
            ", and without `--skip-chat-parsing` or `--special`"
        } else {
            ""
        };
        case.restart(&format!("with `{}`{undo}", missing.flags(launcher, case.family)))
    } else if dialect == Dialect::GENERIC {
        format!(
            "If the server is SGLang, restart it with `{}`; if it is vLLM, with `{}`.",
            missing.flags(Launcher::Sglang, case.family),
            missing.flags(Launcher::Vllm, case.family)
        )
    } else {
        mend_server(case)
    }
}

impl Missing {
    fn name(self) -> &'static str {
        if self.calls && self.reasoning {
            "calls or reasoning"
        } else if self.calls {
            "calls"
        } else {
            "reasoning"
        }
    }

    fn flags(self, launcher: Launcher, family: Family) -> String {
        let names = match launcher {
            Launcher::Vllm => family.serving().vllm,
            Launcher::Sglang => family.serving().sglang,
            // It derives both parsers from the model's template.
            Launcher::LlamaServer if self.reasoning => return "--jinja --reasoning-format deepseek".into(),
            Launcher::LlamaServer => return "--jinja".into(),
        };
        let mut flags = Vec::new();
        if self.calls && launcher == Launcher::Vllm {
            flags.push("--enable-auto-tool-choice");
        }
        if self.calls {
            flags.extend(["--tool-call-parser", names.calls.unwrap_or(UNKNOWN_NAME)]);
        }
        if self.reasoning {
            flags.extend(["--reasoning-parser", names.reasoning.unwrap_or(UNKNOWN_NAME)]);
        }
        flags.join(" ")
    }
}

/// Other replies were parsed, so no flag is missing.
fn faulty_parser(case: &Case<'_>) -> Advice {
    let is_stray = case.symptoms.iter().all(|&symptom| symptom == Symptom::StrayMarker);
    if is_stray && !case.is_streaming_only && case.launcher() == Some(Launcher::LlamaServer) {
        return Advice {
            cause: "The server prints special tokens, such as the one that ends a turn.".into(),
            fix: case.restart("without `--special`") + " If it lacks that flag already, upgrade it.",
            cover: COVER,
        };
    }
    let cause = if case.is_streaming_only {
        "The server's parsers work on whole replies, but miss markers in a stream."
    } else if case.shows(Symptom::CallsInReasoning) {
        "The model begins a call without closing its reasoning, and the server's parser does not look for one there."
    } else {
        "The server's parsers are on, but miss some of the model's markup."
    };
    Advice { cause: cause.into(), fix: mend_server(case), cover: COVER }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ik_llama_cpp_gets_the_flags_of_llama_cpp() {
        let launcher = Launcher::of(Dialect::IK_LLAMA_CPP).unwrap();
        let both = Missing { calls: true, reasoning: true };
        assert_eq!(both.flags(launcher, Family::PLAIN), "--jinja --reasoning-format deepseek");
    }
}
