//! The commands that a finding offers.

use std::path::Path;

use truetoken_codec::Family;

use super::{Case, advice::Cover};
use crate::{
    Target,
    api::Api,
    report::{Coverage, Exhibit, Remedy},
    text::shell_word,
};

/// Linux gives a program no argument of over 128 KiB. `printf` is part of the shell, and takes any length.
const MAX_ARGUMENT_BYTES: usize = 100_000;

/// Whether `truetoken serve` covers a fault on this server, and how to start it.
pub(super) fn remedy(case: &Case<'_>, cover: Cover) -> Remedy {
    let target = case.target;
    let has_tokens = has_token_mode(case);
    let (covers, how) = match cover {
        _ if target.is_gateway() => (Coverage::No, "This is the gateway already; its log names each repair."),
        Cover::Always(how) => (Coverage::Yes, how),
        Cover::Reading(_) if case.family == Family::PLAIN => {
            (Coverage::No, "It must know the model's markup; name the family with --family if it has one.")
        }
        Cover::Reading(how) => (Coverage::Yes, how),
        Cover::Tokens { how, .. } if has_tokens => (Coverage::Yes, how),
        Cover::Tokens { in_chat: Some(how), .. } | Cover::Partly(how) => (Coverage::Partly, how),
        Cover::Tokens { in_chat: None, .. } => {
            (Coverage::No, "That takes token mode, on vLLM, SGLang or llama.cpp.")
        }
        Cover::Never(why) => (Coverage::No, why),
    };
    let command = (covers != Coverage::No).then(|| serve(target, case.family, has_tokens));
    Remedy { covers, how: how.into(), command }
}

pub(super) fn has_token_mode(case: &Case<'_>) -> bool {
    case.target.server.capabilities().token_ids && case.family != Family::PLAIN
}

fn serve(target: &Target, family: Family, has_tokens: bool) -> String {
    let mut command =
        format!("truetoken serve --upstream {}", shell_word(&target.server.endpoint.to_string()));
    if target.server.models.len() != 1 {
        command += &format!(" --served-model {}", shell_word(&target.model));
    }
    if has_tokens {
        command += &format!(" --mode tokens --model {}", model_files(target));
    } else if family != target.advertised_family() {
        command += &format!(" --family {family}");
    }
    command
}

/// What `--model` should be given, as far as we know.
pub(super) fn model_files(target: &Target) -> String {
    let is_gguf =
        |source: &str| Path::new(source).extension().is_some_and(|kind| kind.eq_ignore_ascii_case("gguf"));
    let source = target.listed().and_then(|listed| listed.source.as_ref()).filter(|source| !is_gguf(source));
    let files = target.files.as_ref().map(|(name, _)| name).or(source);
    files.map_or("HUB_ID_OR_FOLDER".into(), |files| shell_word(files))
}

pub(super) fn curl(exhibit: &Exhibit, api: Api, target: &Target) -> String {
    let mut curl = format!("curl -sSN {}", shell_word(&exhibit.url));
    if let Some(variable) = &target.key_variable {
        curl += &format!(" -H \"Authorization: Bearer ${variable}\"");
    }
    for (name, value) in [("Content-Type", "application/json")].iter().chain(api.headers()) {
        curl += &format!(" -H '{name}: {value}'");
    }
    let body = shell_word(&exhibit.request);
    if body.len() > MAX_ARGUMENT_BYTES {
        return format!("printf %s {body} | {curl} -d @-");
    }
    format!("{curl} -d {body}")
}
