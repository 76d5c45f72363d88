//! The likely cause of each kind of fault, its fix, and what the gateway can do about it.

use std::collections::BTreeSet;

use truetoken_codec::FaultKind;
use truetoken_turn::Dialect;

use super::{
    Case,
    commands::model_files,
    parsers,
    token_mode::{Culprit, TokenModeResult},
};
use crate::judge::Symptom;

pub(super) struct Advice {
    pub(super) cause: String,
    pub(super) fix: String,
    pub(super) cover: Cover,
}

/// When `truetoken serve` covers a fault, and how.
#[derive(Clone, Copy)]
pub(super) enum Cover {
    Always(&'static str),
    /// If it knows the model's markup.
    Reading(&'static str),
    /// In token mode, and in chat mode perhaps in part.
    Tokens(&'static str, Option<&'static str>),
    Partly(&'static str),
    Never(&'static str),
}

const BYPASSES_PARSERS: &str = "Token mode reads the model's ids itself, past the server's parsers.";

pub(super) fn advise(case: &Case<'_>) -> Advice {
    let mend = mend_server(case);
    let (cause, fix, cover): (String, String, _) = match case.kind {
        FaultKind::MarkersLeak => {
            let (cause, fix) = parsers::advise(case);
            (cause, fix, Cover::Reading("It parses the markup itself."))
        }
        FaultKind::EmptyTurn => empty_turn(case),
        FaultKind::ToolId => tool_id(case),
        FaultKind::ReasoningHistory => reasoning_history(case),
        FaultKind::RequestRejected => request_rejected(case),
        FaultKind::ToolChoice => tool_choice(case),
        FaultKind::DeltaBoundary => (
            "The server's streaming parser loses text where a marker shares a delta with it.".into(),
            mend,
            Cover::Tokens(BYPASSES_PARSERS, Some("It asks again for a broken call, but cannot see lost prose.")),
        ),
        FaultKind::WireShape if case.shows(Symptom::BrokenReply) || case.shows(Symptom::Stalled) => (
            "The server fails during a turn, or a proxy in front of it cuts or alters the reply.".into(),
            "See the server's log, and any proxy's timeouts and buffering.".into(),
            Cover::Partly("It reports a broken reply as an error, never as a normal stop."),
        ),
        FaultKind::WireShape => (
            "The server, or a proxy in front of it, frames replies in a way that some clients misread.".into(),
            mend,
            match case.shows(Symptom::NoUsage) {
                true => Cover::Tokens("It frames each reply and counts its tokens.", Some("It frames each reply, but has no counts to add.")),
                false => Cover::Always("It sends every reply in one shape that all clients read."),
            },
        ),
        FaultKind::BadArguments => (
            "Nothing holds the model's arguments to the schema, and the server passes them on unchecked.".into(),
            "Declare tools with `\"strict\": true` where the server honours that, or lower the temperature.".into(),
            Cover::Tokens(
                "It checks each call, and samples a bad one again under its schema.",
                Some("It checks each call, and asks again after a bad one."),
            ),
        ),
        FaultKind::GrammarVariant => (
            "The server's parser does not accept a hyphen in a tool's name; other names work.".into(),
            format!("{mend} Meanwhile, name tools with letters, digits and underscores."),
            Cover::Tokens(BYPASSES_PARSERS, Some("It recovers a call that leaks, but not one that is dropped.")),
        ),
        FaultKind::Truncation => (
            "The server overwrites the finish reason, so a client may run half a call.".into(),
            format!("{mend} Meanwhile, treat a turn that used all its tokens as cut."),
            Cover::Always("It labels such a turn `length`, and withholds its calls."),
        ),
        FaultKind::Loop if case.shows(Symptom::Runaway) => (
            "A numerical fault in the server, such as NaN in a kernel or a quantised cache, or the model itself.".into(),
            "Check the sampling settings against the model's card; then try without KV-cache quantisation.".into(),
            Cover::Partly("It aborts a runaway, and tries again if nothing was sent."),
        ),
        FaultKind::Loop => (
            "The model does not see the tool's result, or has lost the reasoning that led to it.".into(),
            format!("Compare the server's prompts with the model's own: probe with --model {}.", model_files(case.target)),
            Cover::Partly("It repairs the history, but lets repeated calls through, since agents poll."),
        ),
        FaultKind::ThinkingMode => (
            "The server's template and its reasoning parser follow different switches for thinking.".into(),
            format!("{mend} Meanwhile, leave thinking on."),
            Cover::Tokens("Its parser starts from what the prompt opened.", Some("It delivers such reasoning as the content.")),
        ),
        FaultKind::QuotedMarker => (
            "The server's parser matches a marker wherever it stands, even in quoted text.".into(),
            mend,
            Cover::Tokens(BYPASSES_PARSERS, None),
        ),
        FaultKind::WrongTemplate => (
            "The server has another template or tokenizer, or renders without the model's own code.".into(),
            match case.target.server.dialect {
                Dialect::LlamaCpp => "Give llama.cpp the model's template with `--chat-template-file`.".into(),
                _ => "Load the model's current files with `--trust-remote-code`, and drop any `--chat-template`.".into(),
            },
            Cover::Tokens("Token mode renders each prompt itself.", None),
        ),
        _ => ("The cause is not known.".into(), mend, Cover::Never("It has no remedy for this.")),
    };
    let fix = match case.target.is_gateway() && case.kind != FaultKind::MarkersLeak {
        true => "Probe the gateway's upstream, and run the gateway with `--mode tokens` if it can.".into(),
        false => fix,
    };
    Advice { cause: cause + on_speculation(case), fix, cover }
}

/// What to do about a bug in the server.
pub(super) fn mend_server(case: &Case<'_>) -> String {
    let mend = match case.target.server.dialect {
        dialect if dialect.has_token_mode() => {
            format!("Upgrade {}, and report the curl line if the fault stays.", case.target.server_name())
        }
        Dialect::OpenRouter => {
            "Keep to providers that pass, with `provider.only` or `provider.ignore`.".into()
        }
        _ => "Send the curl line to whoever runs the server.".into(),
    };
    if case.is_streaming_only { mend + " Requests that are not streamed are spared." } else { mend }
}

/// The drafter is the first suspect of many, and correct speculation cannot change what a model writes.
fn on_speculation(case: &Case<'_>) -> &'static str {
    use FaultKind::{BadArguments, DeltaBoundary, EmptyTurn, Loop, MarkersLeak};
    match case.kind {
        _ if !case.speculates => "",
        DeltaBoundary | EmptyTurn | MarkersLeak if case.is_streaming_only => {
            " Speculative decoding puts several tokens in one delta, which exposes such a parser; the drafter itself \
             does not change the output."
        }
        BadArguments | EmptyTurn | Loop => {
            " Nothing points at the drafter: correct speculation does not change the output."
        }
        _ => "",
    }
}

fn empty_turn(case: &Case<'_>) -> (String, String, Cover) {
    let culprit = case.token_mode.as_ref().and_then(|token_mode| token_mode.culprit);
    let culprit = if case.is_streaming_only { Some(Culprit::Server) } else { culprit };
    let mut cause = match culprit {
        Some(Culprit::Model)
            if case.token_mode.as_ref().is_some_and(|token_mode| token_mode.in_reasoning) =>
        {
            "The model itself ends the turn, inside its reasoning."
        }
        Some(Culprit::Model) => "The model itself ends the turn.",
        Some(Culprit::Server) if case.is_streaming_only => {
            "The server's streaming parser drops what the model wrote, since whole replies have it."
        }
        Some(Culprit::Server) => "The server's chat API loses the turn, most likely in its parser.",
        None => "Either the model ends its turn early, or the server's parser drops what it wrote.",
    }
    .to_owned();
    match &case.token_mode {
        Some(TokenModeResult { empty, renamed_ids, .. }) => {
            let ids = if *renamed_ids { " and with the model's own call ids" } else { "" };
            cause += &format!(
                " In token mode, past the parsers{ids}, {} of {} turns were empty.",
                empty.count, empty.trials
            );
        }
        None if culprit.is_none()
            && case.target.server.dialect.has_token_mode()
            && case.target.files.is_none() =>
        {
            cause += &format!(" To settle which, probe with --model {}.", model_files(case.target));
        }
        None => {}
    }
    let fix = match culprit {
        Some(Culprit::Server) => mend_server(case),
        Some(Culprit::Model) => {
            "No flag prevents it. Continue the turn from the same ids, with stopping barred.".into()
        }
        None => {
            "Retry such a turn, or continue it with stopping barred; check that the server is up to date."
                .into()
        }
    };
    let how =
        if culprit == Some(Culprit::Server) { BYPASSES_PARSERS } else { "Token mode continues such a turn." };
    (cause, fix, Cover::Tokens(how, Some("It asks again, which does not always help.")))
}

fn tool_id(case: &Case<'_>) -> (String, String, Cover) {
    if case.symptoms.iter().all(|&symptom| symptom == Symptom::RepeatedId) {
        let cause = "The server does not make its ids unique, so clients pair results with the wrong call.";
        return (cause.into(), mend_server(case), Cover::Always("It gives each call an id of its own."));
    }
    match case.family.call_id("NAME", 0) {
        Some(own) => (
            "A client's own call id in the history reaches the prompt, and the model imitates it. With the model's \
             own id, the same request works."
                .into(),
            format!("Rename the history's ids to `{own}` and so on, with one counter for the conversation."),
            Cover::Always("It renames the history's ids."),
        ),
        None => (
            "The server or its template takes only call ids of its own form.".into(),
            "Send each call back with the id that the server gave it.".into(),
            Cover::Never("It knows no form of id for this model."),
        ),
    }
}

fn reasoning_history(case: &Case<'_>) -> (String, String, Cover) {
    if case.shows(Symptom::ReasoningDropped) {
        (
            "The server reads reasoning in the history under another name, or its template leaves it out."
                .into(),
            format!("Send it as both `reasoning_content` and `reasoning`. {}", mend_server(case)),
            Cover::Tokens(
                "Token mode renders each prompt itself.",
                Some("It sends the name that the server reads."),
            ),
        )
    } else {
        (
            "The server needs each call's reasoning back, and many clients drop it.".into(),
            "Make the client send `reasoning_content` back with every turn that has calls.".into(),
            Cover::Always("It restores the reasoning that a client drops."),
        )
    }
}

fn request_rejected(case: &Case<'_>) -> (String, String, Cover) {
    if case.shows(Symptom::ServerError) {
        let cause = "The server fails while it renders the request or parses the model's output.";
        let cover = Cover::Tokens("Token mode uses neither the server's template nor its parsers.", None);
        return (cause.into(), "See the server's log for the request in the curl line.".into(), cover);
    }
    (
        "The server is stricter than the clients that work elsewhere, and one stored message can block a whole \
         conversation."
            .into(),
        "Leave out what the server's message names, such as an empty assistant turn.".into(),
        Cover::Partly("It drops empty turns and parts, and mends empty arguments."),
    )
}

fn tool_choice(case: &Case<'_>) -> (String, String, Cover) {
    let spoils =
        |symptoms: &BTreeSet<Symptom>| symptoms.iter().any(|&symptom| symptom != Symptom::ChoiceIgnored);
    let parts = [
        (
            case.shows(Symptom::ChoiceIgnored),
            "The server does not enforce every `tool_choice`.",
            "Declare only the tools that may be called, and check that the call came.",
        ),
        (
            spoils(&case.when_forced),
            "The server mishandles a call that it forces, though under `auto` its parser works.",
            "Use `auto`, and ask for the call in the prompt.",
        ),
        (
            spoils(&case.when_free),
            "Under `none` the server still shows the model its tools, but stops parsing calls.",
            "Send no tools in place of `none`.",
        ),
    ];
    let (causes, fixes): (Vec<_>, Vec<_>) =
        parts.into_iter().filter(|part| part.0).map(|(_, cause, fix)| (cause, fix)).unzip();
    let cover = Cover::Tokens(
        "It opens a call that is required, and withholds one that is not allowed.",
        Some("It asks again for a call that is required, and withholds one that is not allowed."),
    );
    (causes.join(" "), fixes.join(" "), cover)
}
