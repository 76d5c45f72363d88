//! Each family's own version of the common failures, in both modes.

use std::fs;

use serde_json::{Value, json};
use truetoken_testkit::{Field, Reply, Request, SPECIMENS, Server, Specimen, Upstream};

use super::rig::{Mode, Rig};
use super::script::{GLOB, Script, always, parsed_call, question, task, task_after, with};

const CALLED: [&str; 4] = ["Plan.", "", GLOB, "tool_calls"];

fn rig(specimen: &Specimen, mode: Mode, server: Server) -> Rig {
    println!("== {} on {server:?}", specimen.model);
    Rig::in_mode(mode, Upstream::of(server).model(specimen.toy()).names(&[specimen.model]).start(), &[])
}

fn thinking(specimen: &Specimen, body: &Value) -> Value {
    with(body, json!({"model": specimen.model, "chat_template_kwargs": {"thinking": true}}))
}

/// The model writes `text`, and in chat mode the server has no parser for it.
fn raw(specimen: &Specimen, request: &Request, text: &str) -> Reply {
    if request.is_chat() {
        Reply::fields([Field::Content(text.into())]).in_chunks_of(3)
    } else {
        let end = if text == specimen.answer { specimen.end_after_answer } else { specimen.end_after_call };
        Reply::writes(text).ended_by(end)
    }
}

/// The rest of `turn` after what the prompt holds of it, which must be its start.
fn resume(specimen: &Specimen, request: &Request, turn: &str) -> Reply {
    let written = request.prompt.rfind("Plan.").map(|at| &request.prompt[at..]);
    let opening = &turn[..turn.find("Plan.").unwrap()];
    let unbegun = if request.prompt.ends_with(opening) { &turn[opening.len()..] } else { turn };
    let rest = written.map_or(unbegun, |written| {
        let rest = turn[opening.len()..].strip_prefix(written);
        rest.unwrap_or_else(|| panic!("the model would not have written {written:?}"))
    });
    // A schema leaves only the JSON, and a grammar ends with the call.
    let end = if request.schema().is_some() {
        let mut values = serde_json::Deserializer::from_str(rest).into_iter::<Value>();
        values.next().unwrap().unwrap();
        values.byte_offset()
    } else {
        let closers = ["invoke>\n", "<|close|>call<|sep|>", "</tool_call:opensource>"];
        let end = closers.iter().find_map(|closer| Some(rest.find(closer)? + closer.len()));
        end.filter(|_| request.grammar().is_some_and(|grammar| grammar.contains("pattern")))
            .unwrap_or(rest.len())
    };
    raw(specimen, request, &rest[..end])
}

/// `first`, and from then on the sound call.
fn once(specimen: &'static Specimen, first: String) -> impl Script {
    move |request: &Request| match request.number {
        0 => raw(specimen, request, &first),
        _ => resume(specimen, request, specimen.call),
    }
}

#[test]
fn raw_markup_never_reaches_the_client_and_one_bad_attempt_never_shows() {
    for (specimen, mode) in
        SPECIMENS.iter().flat_map(|specimen| [(specimen, Mode::Tokens), (specimen, Mode::Chat)])
    {
        let (rig, task) = (rig(specimen, mode, Server::Sglang), thinking(specimen, &task()));
        for (turn, expected) in [(specimen.answer, ["Plan.", "Hi.", "", "stop"]), (specimen.call, CALLED)] {
            for answer in rig.both_ways(&task, once(specimen, turn.into())) {
                assert_eq!((answer.turn(), answer.sent.len()), (expected.map(String::from), 1));
            }
        }
        let call = specimen.call;
        for bad in [
            specimen.empty.into(),
            call[..call.find("Plan.").unwrap() + "Plan.".len()].into(),
            specimen.damaged_call(),
            call.replace("pattern", "patter"),
            call[..call.find('*').unwrap()].into(),
        ] {
            println!("{bad:?}");
            for answer in rig.both_ways(&task, once(specimen, bad)) {
                assert_eq!(answer.outcome(), CALLED[1..]);
            }
        }
        for answer in rig.both_ways(&task, once(specimen, call.replace("glob", "globe"))) {
            assert_eq!(answer.outcome(), ["", &CALLED[2].replace("glob", "globe"), "tool_calls"]);
            assert_eq!(answer.sent.len(), 1);
        }
        let never_closed = move |request: &Request| raw(specimen, request, &call[..call.find('*').unwrap()]);
        if mode == Mode::Chat {
            rig.ask(&task, never_closed).assert_fails(502, "attempts");
        }
    }
}

#[test]
fn a_required_call_is_opened_for_the_model_and_a_strict_one_is_held_to_its_schema() {
    for (specimen, server) in
        SPECIMENS.iter().zip([Server::Vllm, Server::Sglang, Server::LlamaCpp].iter().cycle())
    {
        let rig = rig(specimen, Mode::Tokens, *server);
        let is_held = |request: &Request| {
            let rule =
                request.schema().map(|schema| schema.to_string()).or(request.grammar().map(String::from));
            rule.is_some_and(|rule| rule.contains("pattern"))
        };
        let named = json!({"tool_choice": {"type": "function", "function": {"name": "glob"}}});
        let stops_unless_held = move |request: &Request| {
            let has_begun = is_held(request) || request.prompt.contains('*');
            resume(specimen, request, if has_begun { specimen.call } else { specimen.empty })
        };
        assert_eq!(rig.ask(&thinking(specimen, &with(&task(), named)), stops_unless_held).turn(), CALLED);

        let mut strict = thinking(specimen, &task());
        strict["tools"][0]["function"]["strict"] = true.into();
        for answer in
            rig.both_ways(&strict, move |request: &Request| resume(specimen, request, specimen.call))
        {
            assert_eq!(answer.turn(), CALLED);
            assert!(answer.sent.iter().any(is_held), "the arguments were sampled freely");
        }
    }
}

#[test]
fn a_quoted_marker_does_not_force_a_strict_call() {
    let specimen = Specimen::of("qwen3");
    let mut strict = thinking(specimen, &task());
    strict["tools"][0]["function"]["strict"] = true.into();
    let turn = "<think>\nPlan. No <tool_call> is needed.\n</think>\n\nCalls open with `<tool_call>`.";
    let answer = rig(specimen, Mode::Tokens, Server::Vllm)
        .ask(&strict, |request: &Request| resume(specimen, request, turn));
    assert_eq!(
        answer.turn(),
        ["Plan. No <tool_call> is needed.", "Calls open with `<tool_call>`.", "", "stop"]
    );
}

#[test]
fn history_is_put_in_the_order_and_roles_that_the_model_takes() {
    let specimen = Specimen::of("qwen3-xml");
    let call = |id| json!({"id": id, "type": "function", "function": {"name": "glob", "arguments": "{}"}});
    let mut body = task_after([
        json!({"role": "assistant", "content": "<think>\nr\n</think>\n\nOn it.", "tool_calls": [call("a"), call("b")]}),
        json!({"role": "tool", "tool_call_id": "b", "content": "second"}),
        json!({"role": "tool", "tool_call_id": "a", "content": "first"}),
        json!({"role": "system", "content": "Hurry."}),
    ]);
    let system = ["system", "developer"].map(|role| json!({"role": role, "content": role}));
    body["messages"].as_array_mut().unwrap().splice(..0, system);
    let answers = always(Reply::fields([Field::Content("Hi.".into())]));
    let answer = rig(specimen, Mode::Chat, Server::Sglang).ask(&thinking(specimen, &body), answers);
    let sent: Vec<_> = answer.sent[0].messages().iter().map(|m| json!([m["role"], m["content"]])).collect();
    let expected = [
        ["system", "system\n\ndeveloper"],
        ["user", "What files are here?"],
        ["assistant", "On it."],
        ["tool", "first"],
        ["tool", "second"],
        ["user", "Hurry."],
    ];
    assert_eq!(json!(sent), json!(expected));
    assert_eq!(answer.sent[0].history_reasoning(), [Some("r")]);
}

#[test]
fn text_is_not_held_back_where_the_model_opens_its_own_reasoning() {
    let specimen = Specimen::of("qwen3");
    let breaks_off = Reply::fields([Field::Content("So far".into())]).then(truetoken_testkit::Fault::Close);
    let answer =
        rig(specimen, Mode::Chat, Server::Sglang).stream(&thinking(specimen, &task()), always(breaks_off));
    assert_eq!(answer.turn(), ["", "So far", "", "error"]);
}

/// A gateway in `mode`, for a ChatML model of this name whose template writes each call as `call` does.
fn made_up_model(name: &str, call: &str, mode: &str) -> Rig {
    let model = Specimen::of("qwen3").toy();
    let template = format!(
        "{{# <tool_call> <function= #}}{{% for m in messages %}}<|im_start|>{{{{ m.content }}}}\
         {{% for call in m.tool_calls or [] %}}{call}{{% endfor %}}<|im_end|>{{% endfor %}}"
    );
    fs::write(model.path().join("chat_template.jinja"), template).unwrap();
    let folder = model.path().display().to_string();
    let upstream = Upstream::of(Server::Sglang).model(model).names(&[name]).start();
    Rig::start(upstream, &["--mode", mode, "--model", &folder], &[])
}

#[test]
fn a_model_whose_calls_no_family_reads_is_left_to_its_servers_parsers() {
    let call = "[{{ call.function.name }}]";
    let rig = made_up_model("Qwen4", call, "auto");
    let answer = rig.ask(&task(), always(Reply::fields([parsed_call("glob", r#"{"pattern": "*"}"#)])));
    assert_eq!(answer.outcome(), CALLED[1..]);
    assert!(answer.sent[0].is_chat());
    assert_eq!(rig.gateway.log().matches("no family reads the calls").count(), 1);

    let rig = made_up_model("Qwen4", call, "tokens");
    rig.ask(&task(), always(Reply::writes("Hi."))).assert_fails(400, "`tools`");
    assert_eq!(rig.ask(&question(), always(Reply::writes("Hi."))).outcome(), ["Hi.", "", "stop"]);
}

#[test]
fn the_family_that_reads_the_templates_call_outranks_its_text_and_the_models_name() {
    let rig = made_up_model("zai-org/GLM-5", "<tool_call>{{ call.function | tojson }}</tool_call>", "auto");
    let answer = rig.ask(&task(), always(Reply::writes(Specimen::of("qwen3").call)));
    assert_eq!(answer.turn(), CALLED);
    assert!(!answer.sent[0].is_chat());
    let log = rig.gateway.log();
    assert!(log.contains("looks like `qwen3-xml`") && log.contains("suggests `glm`"), "{log}");
}

#[test]
fn kimi_k3_is_served_from_a_folder_without_a_template() {
    let specimen = Specimen::of("kimi-k3");
    let model = specimen.toy();
    fs::write(model.path().join("tokenizer_config.json"), "{}").unwrap();
    fs::write(model.path().join("config.json"), r#"{"model_type": "kimi_k31"}"#).unwrap();
    let rig = Rig::in_mode(Mode::Tokens, Upstream::of(Server::Sglang).model(model).start(), &[]);

    let image = json!({"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}});
    let body = json!({
        "messages": [{"role": "user", "content": [image]}, {"role": "system", "tools": task()["tools"]}],
        "tool_choice": "required",
        "reasoning_effort": "medium",
    });
    let answer = rig.ask(&body, move |request: &Request| resume(specimen, request, specimen.call));
    assert_eq!(answer.turn(), CALLED);
    let prompt = &answer.sent[0].prompt;
    for part in
        ["thinking_effort=high", "<|sep|><|media_pad|><|close|>", "## New Tools", "tool_choice=required"]
    {
        assert!(prompt.contains(part), "{part}: {prompt}");
    }
}
