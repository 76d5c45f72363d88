//! The likely cause of each kind of fault, its fix, and what the gateway can do about it.

use std::collections::BTreeSet;

use truetoken_codec::FaultKind;

use super::{
    Case, agents,
    commands::model_files,
    launcher::Launcher,
    parsers, template,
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
    Tokens {
        how: &'static str,
        in_chat: Option<&'static str>,
    },
    Partly(&'static str),
    Never(&'static str),
}

const BYPASSES_PARSERS: &str = "Token mode reads the model's ids itself, past the server's parsers.";
pub(super) const RENDERS_PROMPTS: &str = "Token mode renders each prompt itself.";

pub(super) fn advise(case: &Case<'_>) -> Advice {
    let mut advice = match case.kind {
        FaultKind::MarkersLeak => parsers::advise(case),
        FaultKind::EmptyTurn => empty_turn(case),
        FaultKind::ToolId => tool_id(case),
        FaultKind::ReasoningHistory => reasoning_history(case),
        FaultKind::RequestRejected => request_rejected(case),
        FaultKind::ToolChoice => tool_choice(case),
        FaultKind::DeltaBoundary => delta_boundary(case),
        FaultKind::WireShape => wire_shape(case),
        FaultKind::BadArguments => bad_arguments(),
        FaultKind::GrammarVariant => grammar_variant(case),
        FaultKind::Truncation => truncation(case),
        FaultKind::Loop => looping(case),
        FaultKind::ThinkingMode => thinking_mode(case),
        FaultKind::QuotedMarker => quoted_marker(case),
        FaultKind::WrongTemplate => template::advise(case),
        FaultKind::BadFormat => agents::bad_format(case),
        FaultKind::LostImage => agents::lost_image(case),
        FaultKind::LostContext => agents::lost_context(case),
        FaultKind::CacheMiss => agents::cache_miss(case),
        FaultKind::AgentPrompt => agents::agent_prompt(case),
        FaultKind::MessagesApi => agents::other_api(case, "Messages"),
        FaultKind::ResponsesApi => agents::other_api(case, "Responses"),
        _ => Advice {
            cause: "The cause is not known.".into(),
            fix: mend_server(case),
            cover: Cover::Never("It has no remedy for this."),
        },
    };
    advice.cause += on_speculation(case);
    if case.target.is_gateway() && case.kind != FaultKind::MarkersLeak {
        advice.fix =
            "Probe the gateway's upstream, and run the gateway with `--mode tokens` if it can.".into();
    }
    advice
}

/// What to do about a bug in the server.
pub(super) fn mend_server(case: &Case<'_>) -> String {
    let mend = if case.target.is_self_hosted() {
        format!("Upgrade {}, and report the curl line if the fault stays.", case.target.server_name())
    } else if case.target.server.capabilities().routes_providers {
        "Keep to providers that pass, with `provider.only` or `provider.ignore`.".into()
    } else {
        "Send the curl line to whoever runs the server.".into()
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

fn empty_turn(case: &Case<'_>) -> Advice {
    let culprit = if case.is_streaming_only {
        Some(Culprit::Server)
    } else {
        case.token_mode.as_ref().and_then(|result| result.culprit)
    };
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
    Advice {
        cause: empty_turn_cause(case, culprit),
        fix,
        cover: Cover::Tokens { how, in_chat: Some("It asks again, which does not always help.") },
    }
}

fn empty_turn_cause(case: &Case<'_>, culprit: Option<Culprit>) -> String {
    let in_reasoning = case.token_mode.as_ref().is_some_and(|result| result.in_reasoning);
    let cause = match culprit {
        Some(Culprit::Model) if in_reasoning => "The model itself ends the turn, inside its reasoning.",
        Some(Culprit::Model) => "The model itself ends the turn.",
        Some(Culprit::Server) if case.is_streaming_only => {
            "The server's streaming parser drops what the model wrote, since whole replies have it."
        }
        Some(Culprit::Server) => "The server's chat API loses the turn, most likely in its parser.",
        None => "Either the model ends its turn early, or the server's parser drops what it wrote.",
    };
    if let Some(TokenModeResult { empty, renamed_ids, .. }) = &case.token_mode {
        let ids = if *renamed_ids { " and with the model's own call ids" } else { "" };
        return format!(
            "{cause} In token mode, past the parsers{ids}, {} of {} turns were empty.",
            empty.count, empty.trials
        );
    }
    let lacks_only_files = case.target.server.capabilities().token_ids && case.target.files.is_none();
    if culprit.is_none() && lacks_only_files {
        return format!("{cause} To settle which, probe with --model {}.", model_files(case.target));
    }
    cause.into()
}

fn tool_id(case: &Case<'_>) -> Advice {
    if case.symptoms.iter().all(|&symptom| symptom == Symptom::RepeatedId) {
        return Advice {
            cause: "The server does not make its ids unique, so clients pair results with the wrong call."
                .into(),
            fix: mend_server(case),
            cover: Cover::Always("It gives each call an id of its own."),
        };
    }
    match case.family.call_id("NAME", 0) {
        Some(own) => Advice {
            cause:
                "A client's own call id in the history reaches the prompt, and the model imitates it. With \
                    the model's own id, the same request works."
                    .into(),
            fix: format!(
                "In the client, rename the history's ids to `{own}` and so on, with one counter for the conversation."
            ),
            cover: Cover::Always("It renames the history's ids."),
        },
        None => Advice {
            cause: "The server or its template takes only call ids of its own form.".into(),
            fix: "Send each call back with the id that the server gave it.".into(),
            cover: Cover::Never("It knows no form of id for this model."),
        },
    }
}

fn reasoning_history(case: &Case<'_>) -> Advice {
    if case.shows(Symptom::ReasoningDropped) {
        return Advice {
            cause:
                "The server reads reasoning in the history under another name, or its template leaves it out."
                    .into(),
            fix: format!("Send it as both `reasoning_content` and `reasoning`. {}", mend_server(case)),
            cover: Cover::Tokens {
                how: RENDERS_PROMPTS,
                in_chat: Some("It sends the name that the server reads."),
            },
        };
    }
    Advice {
        cause: "The server needs each call's reasoning back, and many clients drop it.".into(),
        fix: "Make the client send `reasoning_content` back with every turn that has calls.".into(),
        cover: Cover::Always("It restores the reasoning that a client drops."),
    }
}

fn request_rejected(case: &Case<'_>) -> Advice {
    if case.shows(Symptom::ServerError) {
        let mut fix = "See the server's log for the request in the curl line.".to_owned();
        if case.launcher() == Some(Launcher::LlamaServer) {
            fix += " If it fails to parse the token that ends a turn, restart it without `--special`.";
        }
        return Advice {
            cause: "The server fails while it renders the request or parses the model's output.".into(),
            fix,
            cover: Cover::Tokens {
                how: "Token mode uses neither the server's template nor its parsers.",
                in_chat: None,
            },
        };
    }
    Advice {
        cause:
            "The server is stricter than the clients that work elsewhere, and one stored message can block \
                a whole conversation."
                .into(),
        fix: "Leave out what the server's message names, such as an empty assistant turn.".into(),
        cover: Cover::Partly("It drops empty turns and parts, and mends empty arguments."),
    }
}

fn tool_choice(case: &Case<'_>) -> Advice {
    let mut causes = Vec::new();
    let mut fixes = Vec::new();
    if case.shows(Symptom::ChoiceIgnored) {
        causes.push("The server does not enforce every `tool_choice`.");
        fixes.push(
            "In the client, declare only the tools that may be called, send `required` in place of a tool's name, \
             and check that the call came.",
        );
    }
    if spoils_turns(&case.when_forced) {
        causes.push("The server mishandles a call that it forces, though under `auto` its parser works.");
        fixes.push("Use `auto`, and ask for the call in the prompt.");
    }
    if spoils_turns(&case.when_free) {
        causes.push("Under `none` the server still shows the model its tools, but stops parsing calls.");
        fixes.push(match case.launcher() {
            Some(Launcher::Vllm) => "Restart vLLM with `--exclude-tools-when-tool-choice-none`.",
            _ => "In place of `none`, send no tools.",
        });
    }
    let cover = Cover::Tokens {
        how: "It opens a call that is required, and withholds one that is not allowed.",
        in_chat: Some("It asks again for a call that is required, and withholds one that is not allowed."),
    };
    Advice { cause: causes.join(" "), fix: fixes.join(" "), cover }
}

/// Whether a `tool_choice` did worse than be ignored.
fn spoils_turns(symptoms: &BTreeSet<Symptom>) -> bool {
    symptoms.iter().any(|&symptom| symptom != Symptom::ChoiceIgnored)
}

fn delta_boundary(case: &Case<'_>) -> Advice {
    let in_chat = "It asks again for a broken call, but cannot see lost prose.";
    Advice {
        cause: "The server's streaming parser loses text where a marker shares a delta with it.".into(),
        fix: mend_server(case),
        cover: Cover::Tokens { how: BYPASSES_PARSERS, in_chat: Some(in_chat) },
    }
}

fn wire_shape(case: &Case<'_>) -> Advice {
    if case.shows(Symptom::BrokenReply) || case.shows(Symptom::Stalled) {
        return Advice {
            cause: "The server fails during a turn, or a proxy in front of it cuts or alters the reply."
                .into(),
            fix: "See the server's log, and any proxy's timeouts and buffering.".into(),
            cover: Cover::Partly("It reports a broken reply as an error, never as a normal stop."),
        };
    }
    let cover = if case.shows(Symptom::NoUsage) {
        let in_chat = "It frames each reply, but has no counts to add.";
        Cover::Tokens { how: "It frames each reply and counts its tokens.", in_chat: Some(in_chat) }
    } else {
        Cover::Always("It sends every reply in one shape that all clients read.")
    };
    let cause = "The server, or a proxy in front of it, frames replies in a way that some clients misread.";
    Advice { cause: cause.into(), fix: mend_server(case), cover }
}

fn bad_arguments() -> Advice {
    let cause = "Nothing holds the model's arguments to the schema, and the server passes them on unchecked.";
    let fix =
        "Declare tools with `\"strict\": true` where the server honours that, or lower the temperature.";
    let cover = Cover::Tokens {
        how: "It checks each call, and samples a bad one again under its schema.",
        in_chat: Some("It checks each call, and asks again after a bad one."),
    };
    Advice { cause: cause.into(), fix: fix.into(), cover }
}

fn grammar_variant(case: &Case<'_>) -> Advice {
    let in_chat = "It recovers a call that leaks, but not one that is dropped.";
    Advice {
        cause: "The server's parser does not accept a hyphen in a tool's name; other names work.".into(),
        fix: format!("{} Meanwhile, name tools with letters, digits and underscores.", mend_server(case)),
        cover: Cover::Tokens { how: BYPASSES_PARSERS, in_chat: Some(in_chat) },
    }
}

fn truncation(case: &Case<'_>) -> Advice {
    Advice {
        cause: "The server overwrites the finish reason, so a client may run half a call.".into(),
        fix: format!("{} Meanwhile, treat a turn that used all its tokens as cut.", mend_server(case)),
        cover: Cover::Always("It labels such a turn `length`, and withholds its calls."),
    }
}

fn looping(case: &Case<'_>) -> Advice {
    if case.shows(Symptom::Runaway) {
        let cause = "A numerical fault in the server, such as NaN in a kernel or a quantised cache, or the \
                     model itself.";
        let fix =
            "Check the sampling settings against the model's card; then try without KV-cache quantisation.";
        let cover = Cover::Partly("It aborts a runaway, and tries again if nothing was sent.");
        return Advice { cause: cause.into(), fix: fix.into(), cover };
    }
    let files = model_files(case.target);
    Advice {
        cause: "The model does not see the tool's result, or has lost the reasoning that led to it.".into(),
        fix: format!("Compare the server's prompts with the model's own: probe with --model {files}."),
        cover: Cover::Partly("It repairs the history, but lets repeated calls through, since agents poll."),
    }
}

fn thinking_mode(case: &Case<'_>) -> Advice {
    let in_chat = "It delivers such reasoning as the content.";
    Advice {
        cause: "The server's template and its reasoning parser follow different switches for thinking."
            .into(),
        fix: format!("{} Meanwhile, leave thinking on.", mend_server(case)),
        cover: Cover::Tokens {
            how: "Its parser starts from what the prompt opened.",
            in_chat: Some(in_chat),
        },
    }
}

fn quoted_marker(case: &Case<'_>) -> Advice {
    Advice {
        cause: "The server's parser matches a marker wherever it stands, even in quoted text.".into(),
        fix: mend_server(case),
        cover: Cover::Tokens { how: BYPASSES_PARSERS, in_chat: None },
    }
}
