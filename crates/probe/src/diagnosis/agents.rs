//! Advice on what agents need beyond a short chat: formats, images, long prompts, a cache and the other APIs.

use truetoken_turn::Dialect;

use super::{
    Case,
    advice::{Advice, Cover, mend_server},
    launcher::Launcher,
};
use crate::judge::Symptom;

pub(super) fn bad_format(case: &Case<'_>) -> Advice {
    let cause = if case.shows(Symptom::FormatIgnored) {
        "The server accepts `response_format`, but does not hold the answer to it."
    } else {
        "The server's grammar for `response_format` and its parser for the model's markup do not work together."
    };
    let fix = if case.target.server.capabilities().routes_providers {
        "Send `provider.require_parameters: true`, which keeps to providers that honour it.".into()
    } else {
        mend_server(case)
    };
    let cover = Cover::Tokens {
        how: "It holds the answer to its schema once the reasoning is over, and checks it.",
        in_chat: Some("It checks each answer, and asks again after a bad one."),
    };
    Advice { cause: cause.into(), fix, cover }
}

pub(super) fn lost_image(case: &Case<'_>) -> Advice {
    let cause = if case.shows(Symptom::ImageDropped) {
        "The server, its template or a proxy leaves images out, where it should show or refuse them."
    } else if case.shows(Symptom::ImageUnseen) {
        "The model gets something in the image's place, but not what its vision encoder should make of it."
    } else {
        "The server says that the model takes images, but fails on one."
    };
    let restart = match case.launcher() {
        Some(Launcher::LlamaServer) => {
            case.restart("with `--mmproj` and the projector made for this very model")
        }
        Some(_) => case.restart("without `--chat-template`, since the model's own marks where an image goes"),
        None => mend_server(case),
    };
    Advice {
        cause: cause.into(),
        fix: format!("{restart} If the model cannot see, switch images off in the client."),
        cover: Cover::Never("It leaves images to the server."),
    }
}

pub(super) fn lost_context(case: &Case<'_>) -> Advice {
    if case.shows(Symptom::PromptTruncated) {
        return truncated(case);
    }
    let flags = match case.launcher() {
        Some(Launcher::Vllm) => Some("`--kv-cache-dtype`, or RoPE settings in `--hf-overrides`"),
        Some(Launcher::Sglang) => {
            Some("`--kv-cache-dtype`, or RoPE settings in `--json-model-override-args`")
        }
        Some(Launcher::LlamaServer) => Some("`--cache-type-k`, `--cache-type-v` or any `--rope` flag"),
        None => None,
    };
    let mend = flags.map_or_else(|| mend_server(case), |flags| case.restart(&format!("without {flags}")));
    Advice {
        cause: "At this length, a quantised KV cache or wrong RoPE settings spoil attention, or the model itself is \
                past what it can use."
            .into(),
        fix: format!(
            "{mend} If the fault stays, find a length that passes with --long-prompt, and give your agent that as its \
             context."
        ),
        cover: Cover::Never("It cannot change what the model makes of a prompt."),
    }
}

fn truncated(case: &Case<'_>) -> Advice {
    let fix = match case.launcher() {
        Some(Launcher::Sglang) => case.restart("without `--allow-auto-truncate`"),
        Some(Launcher::LlamaServer) => case.restart("with `--no-context-shift`, and a larger `--ctx-size`"),
        // It cuts only a request that has `truncate_prompt_tokens`.
        Some(Launcher::Vllm) => "vLLM does not do this unasked, so look at any proxy in front of it.".into(),
        None if case.target.server.capabilities().routes_providers => {
            r#"Send `"plugins": [{"id": "context-compression", "enabled": false}]`."#.into()
        }
        None => "Raise the server's context length, and give your agent no more than that.".into(),
    };
    Advice {
        cause: "The server cuts a prompt that does not fit, where it should refuse it. An agent compacts its history \
                only when it is refused."
            .into(),
        fix,
        cover: Cover::Tokens {
            how: "Token mode counts each prompt, and refuses one that does not fit.",
            in_chat: None,
        },
    }
}

pub(super) fn cache_miss(case: &Case<'_>) -> Advice {
    if let Some(how) = switch_cache_on(case) {
        return Advice {
            cause: "The server's prefix cache is off.".into(),
            fix: case.restart(how),
            cover: Cover::Never("It cannot switch the server's cache on."),
        };
    }
    let dialect = case.target.server.dialect;
    let fix = if dialect == Dialect::LLAMA_CPP {
        case.restart("without `--no-cache-prompt`, and with `--swa-full` if the model has a sliding window")
    } else if case.target.server.capabilities().routes_providers {
        "Keep to one provider that caches this model, with `provider.only`.".into()
    } else if case.setting("dp_size").as_u64() > Some(1) {
        "Put SGLang's router in front of the ranks, with `--dp-aware`.".into()
    } else {
        "Have any load balancer keep a conversation on one replica, and switch the server's prefix cache on."
            .into()
    };
    Advice {
        cause: "The server keeps no prefix, or a conversation's turns go to different replicas.".into(),
        fix,
        cover: Cover::Partly("It gives routers a key that keeps a session on one replica."),
    }
}

/// How to start a server whose settings show that its cache is off.
fn switch_cache_on(case: &Case<'_>) -> Option<&'static str> {
    if case.setting("disable_radix_cache") == true {
        Some("without `--disable-radix-cache`")
    } else if case.setting("enable_prefix_caching") == false {
        Some("with `--enable-prefix-caching`, in place of any `--no-enable-prefix-caching`")
    } else {
        None
    }
}

pub(super) fn agent_prompt(case: &Case<'_>) -> Advice {
    let is_refused = case.shows(Symptom::Refused) || case.shows(Symptom::ServerError);
    if is_refused {
        return Advice {
            cause: "The server takes two plain tools, but not an agent's: too many, or a schema with a keyword such as \
                    `$ref`, `anyOf` or `pattern` that its template or grammar cannot handle."
                .into(),
            fix: format!("{} Meanwhile, leave out the tool or keyword that its message names.", mend_server(case)),
            cover: Cover::Tokens { how: "Token mode declares the tools itself.", in_chat: None },
        };
    }
    Advice {
        cause: "The same task works with a short prompt and two tools. The server cuts or drops part of an agent's \
                prompt, or the model cannot follow one."
            .into(),
        fix: "Mend any `wrong-template` or `lost-context` first; the former needs --model. Else declare \
              fewer tools."
            .into(),
        cover: Cover::Partly("It renders the whole prompt in token mode, and repairs a broken turn."),
    }
}

/// `name` is that of the Messages or the Responses API.
pub(super) fn other_api(case: &Case<'_>, name: &str) -> Advice {
    let mut cause =
        format!("The server's {name} API loses or misframes what its chat API delivers for the same task.");
    // SGLang 1.0.1's Responses API gives Kimi's calls ids such as `call_73137f08`, and then drops the next call.
    if case.shows(Symptom::Empty) && case.family.shows_call_ids() {
        cause += " Look at its call ids: this model imitates any that are not of its own form.";
    }
    Advice {
        cause,
        fix: format!("{} Meanwhile, point the client at the gateway.", mend_server(case)),
        cover: Cover::Always("It serves this API itself, and never uses the server's."),
    }
}
