//! Advice on a prompt that is not the model's own. A template file mends only some of the causes.

use super::{
    Case,
    advice::{Advice, Cover, RENDERS_PROMPTS},
    commands::{has_token_mode, model_files},
    launcher::Launcher,
};
use crate::judge::Symptom;

const COVER: Cover = Cover::Tokens { how: RENDERS_PROMPTS, in_chat: None };
const USE_GATEWAY: &str = "Put the gateway in front of it, with the command below.";

pub(super) fn advise(case: &Case<'_>) -> Advice {
    if case.shows(Symptom::OtherVocabulary) {
        return Advice {
            cause: "The server has loaded another model's tokenizer, or --model names another model.".into(),
            fix: "Give --model the model that the server runs. If it is that one, download or convert it again.".into(),
            cover: Cover::Never("Token mode needs the server's vocabulary."),
        };
    }
    if case.target.codec().is_some_and(|codec| codec.needs_code_for_tools()) {
        return without_makers_code(case);
    }
    if has_models_template(case) {
        return rendered_otherwise(case);
    }
    let files = model_files(case.target);
    let fix = match case.launcher() {
        Some(Launcher::LlamaServer) => {
            let restart =
                case.restart("with `--jinja --chat-template-file FILE`, in place of any `--chat-template`");
            format!(
                "{restart} FILE is the chat_template.jinja of {files}, or else holds the `chat_template` of its \
                 tokenizer_config.json."
            )
        }
        _ => case.restart(&format!("with `{}`, and {WITHOUT_OVERRIDES}", tokenizer_flag(case))),
    };
    Advice { cause: "The server has another template than the model's files.".into(), fix, cover: COVER }
}

const WITHOUT_OVERRIDES: &str = "without `--chat-template` or `--default-chat-template-kwargs`";

/// vLLM and SGLang take the template, and any code that comes with it, from where they take the tokenizer.
fn tokenizer_flag(case: &Case<'_>) -> String {
    let flag = if case.launcher() == Some(Launcher::Vllm) { "--tokenizer" } else { "--tokenizer-path" };
    format!("{flag} {}", model_files(case.target))
}

/// Kimi's tokenizer, for one, sorts the tools' keys, and since K2.5 writes the tools as TypeScript.
fn without_makers_code(case: &Case<'_>) -> Advice {
    let fix = match case.launcher() {
        Some(Launcher::LlamaServer) if has_token_mode(case) => {
            format!("No flag or template file of llama.cpp runs that code. {USE_GATEWAY}")
        }
        Some(Launcher::LlamaServer) => format!(
            "No flag or template file of {} runs that code. Serve the model with llama.cpp, vLLM or SGLang, behind \
             `truetoken serve --mode tokens`.",
            case.target.server_name()
        ),
        _ => format!(
            "{USE_GATEWAY} The server alone needs the maker's own repository, since a converted copy lacks the code: \
             load that with `--trust-remote-code`, and {WITHOUT_OVERRIDES}."
        ),
    };
    let cause =
        "Code, and not a template alone, writes this model's prompts, and the server renders without it.";
    Advice { cause: cause.into(), fix, cover: COVER }
}

/// Only llama.cpp and its fork show their template.
fn has_models_template(case: &Case<'_>) -> bool {
    let templates = case.settings.chat_template.as_ref().zip(case.target.codec());
    templates.is_some_and(|(theirs, codec)| theirs.trim() == codec.template_source().trim())
}

fn rendered_otherwise(case: &Case<'_>) -> Advice {
    let restart = case.restart("with `--jinja`, and without `--chat-template-kwargs` or `--reasoning off`");
    let otherwise = if has_token_mode(case) { format!(" {USE_GATEWAY}") } else { String::new() };
    Advice {
        cause: "The server has the model's template, but renders it with other settings or in its own way."
            .into(),
        fix: format!("{restart} If it was started so, no flag helps.{otherwise}"),
        cover: COVER,
    }
}
