//! `/v1/responses`.

use std::time::Duration;

use serde_json::{Value, json};
use truetoken_testkit::{Fault, Reply, Request, Server, Upstream};

use super::{
    PICTURE, QUESTION, assert_sends_server_fields, events, extend, glob_schema, json_of, post,
    reluctant_to_write_json, sent, tool_names, types, user, without_ids,
};
use crate::serve::rig::{Mode, Rig, fetch};
use crate::serve::script::{ARGUMENTS, CALL, GREETING, PLAN, Script, always, kimi, reply, with, writes};

const ROUTE: &str = "/v1/responses";

fn function(name: &str) -> Value {
    json!({"type": "function", "name": name, "parameters": glob_schema(), "strict": false})
}

fn task() -> Value {
    json!({"model": "any", "input": QUESTION, "tools": [function("glob")]})
}

/// The last event's response, whose items must be those that the other events spelled out, one after another.
fn assemble(mut events: Vec<Value>) -> Value {
    assert!(events.iter().enumerate().all(|(number, event)| event["sequence_number"] == number));
    events.retain(|event| event["type"] != "response.in_progress");
    let [first, items @ .., last] = &events[..] else { panic!("too few events") };
    let response = &last["response"];
    assert_eq!([&first["type"], &first["response"]["id"]], [&json!("response.created"), &response["id"]]);
    assert_eq!(last["type"], format!("response.{}", response["status"].as_str().unwrap()));
    let items = items.split_inclusive(|event| event["type"] == "response.output_item.done");
    let output = items.enumerate().map(|(index, events)| {
        assert!(events.iter().all(|event| event["output_index"] == index));
        let [added, between @ .., done] = events else { panic!("an item that was never added") };
        let item = &done["item"];
        assert_eq!([&added["item"]["id"], &added["item"]["status"]], [&item["id"], &json!("in_progress")]);
        assert!(between.iter().all(|event| event["item_id"] == item["id"]));
        let mut text = json!("");
        between.iter().filter_map(|event| event.get("delta")).for_each(|delta| extend(&mut text, delta));
        let whole =
            ["/content/0/text", "/summary/0/text", "/arguments", "/input"].map(|path| item.pointer(path));
        assert!(
            whole.contains(&Some(&text)) || item["type"] == "tool_search_call",
            "{text} is not in {item}"
        );
        item.clone()
    });
    assert_eq!(output.collect::<Value>(), response["output"]);
    response.clone()
}

/// The response, which but for its ids must be the same streamed and not.
fn ask(rig: &Rig, body: &Value, script: impl Script) -> Value {
    let whole = json_of(&post(rig, ROUTE, body, script.clone()), 200);
    assert_eq!(without_ids(whole.clone()), without_ids(assemble(events(rig, ROUTE, body, script))));
    whole
}

#[test]
fn a_turn_is_reasoning_then_a_message_then_calls() {
    let turn = "PLAN</think>Looking.«‹functions.glob:0¦ARGS›‹functions.glob:1¦ARGS›»";
    let leaking = Rig::new(Mode::Chat, Server::VllmWithoutParsers, &[]);
    for rig in Rig::each_mode(&[]).chain([leaking]) {
        let response = ask(&rig, &task(), writes(turn));
        let call = json!({"type": "function_call", "name": "glob", "arguments": ARGUMENTS});
        let text = json!({"type": "output_text", "text": "Looking.", "annotations": [], "logprobs": []});
        let output = [
            json!({"type": "reasoning", "summary": [{"type": "summary_text", "text": PLAN}], "content": [{"type": "reasoning_text", "text": PLAN}]}),
            json!({"type": "message", "role": "assistant", "content": [text]}),
            call.clone(),
            call,
        ];
        let output = output.map(|item| with(&item, json!({"status": "completed"})));
        assert_eq!(without_ids(response["output"].clone()), json!(output));
        assert_ne!(response["output"][2]["call_id"], response["output"][3]["call_id"]);
        let count = |name: &str| response["usage"][name].as_u64().unwrap();
        assert_eq!(count("input_tokens") + count("output_tokens"), count("total_tokens"));

        let one = ask(&rig, &with(&task(), json!({"parallel_tool_calls": false})), writes(turn));
        assert_eq!(types(one["output"].as_array().unwrap()), ["reasoning", "message", "function_call"]);
    }
}

/// The rules of Open Responses for a response, at any point of its stream.
#[track_caller]
fn assert_has_required_fields(response: &Value) {
    let never_null = "id object created_at status model output tools tool_choice truncation parallel_tool_calls \
        text temperature top_p presence_penalty frequency_penalty top_logprobs store background service_tier";
    for name in never_null.split(' ') {
        assert!(!response[name].is_null(), "no {name} in {response}");
    }
    let may_be_null = "completed_at incomplete_details previous_response_id instructions error reasoning usage \
        max_output_tokens max_tool_calls safety_identifier prompt_cache_key metadata";
    for name in may_be_null.split(' ') {
        assert!(response.get(name).is_some(), "no {name} in {response}");
    }
    assert_eq!(response["completed_at"].is_u64(), response["status"] == "completed");
}

#[test]
fn every_response_has_the_fields_that_open_responses_requires() {
    let rig = Rig::new(Mode::Tokens, Server::Sglang, &[]);
    let cut = with(&task(), json!({"max_output_tokens": 3}));
    for (body, reply) in
        [(task(), reply(CALL)), (cut, reply(CALL)), (task(), reply(GREETING).then(Fault::Close))]
    {
        let events = events(&rig, ROUTE, &body, always(reply));
        let responses: Vec<_> = events.iter().filter_map(|event| event.get("response")).collect();
        assert!(responses.len() >= 3);
        responses.into_iter().for_each(assert_has_required_fields);
    }
}

#[test]
fn settings_are_repeated_with_every_field_of_their_own() {
    let rig = Rig::new(Mode::Tokens, Server::Sglang, &[]);
    let allowed = json!({"type": "allowed_tools", "tools": [{"type": "function", "name": "now"}]});
    let asked = json!({
        "input": QUESTION,
        "tools": [{"type": "function", "name": "now"}],
        "tool_choice": allowed,
        "reasoning": {"effort": "low"},
        "text": {"verbosity": "low"},
        "temperature": 0.5,
        "store": true,
        "truncation": "auto",
    });
    let expected = json!({
        "tools": [{"type": "function", "name": "now", "description": null, "parameters": null, "strict": null}],
        "tool_choice": with(&allowed, json!({"mode": "auto"})),
        "reasoning": {"effort": "low", "summary": null},
        "text": {"verbosity": "low", "format": {"type": "text"}},
        "temperature": 0.5,
        "store": false,
        "truncation": "disabled",
    });
    let response = ask(&rig, &asked, writes(GREETING));
    assert_eq!(with(&response, expected), response);
}

/// Open Responses and OpenAI have different names for the events of a reasoning item's `content`.
#[test]
fn reasoning_is_streamed_in_the_events_that_all_clients_know() {
    let rig = Rig::new(Mode::Tokens, Server::Sglang, &[]);
    let mut events = events(&rig, ROUTE, &task(), writes(GREETING));
    events.retain(|event| event["output_index"] == 0);
    let mut names = types(&events);
    names.dedup();
    let expected = [
        "response.output_item.added",
        "response.reasoning_summary_part.added",
        "response.reasoning_summary_text.delta",
        "response.reasoning_summary_text.done",
        "response.reasoning_summary_part.done",
        "response.output_item.done",
    ];
    assert_eq!(names, expected);
}

#[test]
fn a_format_binds_the_answer_and_not_the_reasoning() {
    let format = json!({"type": "json_schema", "name": "files", "schema": glob_schema()});
    let body = json!({"input": QUESTION, "text": {"format": format}});
    let response = ask(&Rig::new(Mode::Tokens, Server::Sglang, &[]), &body, reluctant_to_write_json);
    let output = &response["output"];
    assert_eq!([&output[0]["content"][0]["text"], &output[1]["content"][0]["text"]], [PLAN, ARGUMENTS]);
    assert_eq!(response["text"]["format"], with(&format, json!({"description": null, "strict": false})));
}

#[test]
fn token_mode_counts_the_reasoning() {
    let rig = Rig::new(Mode::Tokens, Server::Sglang, &[]);
    let usage = ask(&rig, &task(), writes(GREETING))["usage"].take();
    assert_eq!(
        usage["output_tokens_details"]["reasoning_tokens"],
        rig.upstream.encode("Easy.</think>").len()
    );
}

#[test]
fn a_salt_and_a_priority_reach_the_server() {
    assert_sends_server_fields(ROUTE, &task());
}

/// SGLang writes these ids, and gives each the negative of its place as its log-probability.
fn scored(ids: Vec<u32>) -> impl Script {
    move |request: &Request| {
        assert_eq!(request.body["return_logprob"], true);
        let scores: Vec<_> =
            ids.iter().enumerate().map(|(place, id)| json!([-(place as f64), id, null])).collect();
        let body = json!({"output_ids": ids, "meta_info": {
            "finish_reason": {"type": "stop"},
            "completion_tokens": ids.len(),
            "output_token_logprobs": scores,
            "output_top_logprobs": scores.iter().map(|score| [score]).collect::<Vec<_>>(),
        }});
        if request.is_streamed() {
            Reply::events(format!("data: {body}\n\ndata: [DONE]\n\n"))
        } else {
            Reply::json(200, &body)
        }
    }
}

#[test]
fn the_answer_has_the_log_probabilities_of_its_own_tokens() {
    let rig = Rig::new(Mode::Tokens, Server::Sglang, &[]);
    let reasoning = "Say Hi 北.</think>";
    let start = rig.upstream.encode(reasoning).len();
    let places = start..start + rig.upstream.encode("Hi 北.").len();
    let included = json!({"include": ["message.output_text.logprobs"]});
    for (calls, options, top_count) in
        [("", included, 0), ("«‹functions.glob:0¦ARGS›»", json!({"top_logprobs": 1}), 1)]
    {
        let script = scored(rig.upstream.encode(&kimi(&format!("{reasoning}Hi 北.{calls}<|im_end|>"))));
        let body = with(&task(), options);
        let logprobs = ask(&rig, &body, script.clone())["output"][1]["content"][0]["logprobs"].take();
        let entries = logprobs.as_array().unwrap();
        let scores: Vec<_> =
            entries.iter().map(|entry| -entry["logprob"].as_f64().unwrap() as usize).collect();
        assert_eq!(scores, Vec::from_iter(places.clone()));
        assert!(entries.iter().all(|entry| entry["top_logprobs"].as_array().unwrap().len() == top_count));

        let events = events(&rig, ROUTE, &body, script);
        for name in ["response.output_text.delta", "response.output_text.done"] {
            let named = events.iter().filter(|event| event["type"] == name);
            let gathered: Value =
                named.flat_map(|event| event["logprobs"].as_array().unwrap().clone()).collect();
            assert_eq!(gathered, logprobs);
        }
    }
}

#[test]
fn a_hosts_log_probabilities_get_the_fields_that_it_left_null() {
    let rig = Rig::new(Mode::Chat, Server::OpenAi, &[]);
    let logprobs = json!({"content": [{"token": "Hi", "logprob": -0.5, "bytes": null}]});
    let message = json!({"content": "Hi", "reasoning_content": "Hi it is."});
    let choice = json!({"message": message, "logprobs": logprobs, "finish_reason": "stop"});
    let body = with(&task(), json!({"top_logprobs": 2}));
    let response =
        json_of(&post(&rig, ROUTE, &body, always(Reply::json(200, &json!({"choices": [choice]})))), 200);
    assert_eq!(rig.upstream.requests()[0].body["top_logprobs"], 2);
    let expected = json!([{"token": "Hi", "logprob": -0.5, "bytes": b"Hi", "top_logprobs": []}]);
    assert_eq!(response["output"][1]["content"][0]["logprobs"], expected);
}

#[test]
fn a_cut_turn_is_incomplete_and_has_no_calls() {
    let rig = Rig::new(Mode::Tokens, Server::Sglang, &[]);
    let response = ask(&rig, &with(&task(), json!({"max_output_tokens": 20})), writes(CALL));
    assert_eq!(
        [&response["status"], &response["incomplete_details"]["reason"]],
        ["incomplete", "max_output_tokens"]
    );
    assert_eq!(types(response["output"].as_array().unwrap()), ["reasoning"]);

    let in_the_answer =
        with(&task(), json!({"max_output_tokens": rig.upstream.encode("Easy.</think>H").len()}));
    let output = ask(&rig, &in_the_answer, writes("Easy.</think>Hello there."))["output"].take();
    assert_eq!([&output[0]["status"], &output[1]["status"]], ["completed", "incomplete"]);
}

#[test]
fn reasoning_comes_back_from_whichever_field_the_client_kept() {
    let (rig, restarted) =
        (Rig::new(Mode::Tokens, Server::Sglang, &[]), Rig::new(Mode::Tokens, Server::Sglang, &[]));
    let cases = [
        ("content", json!({})),
        ("summary", json!({"reasoning": {"summary": "auto"}})),
        ("encrypted_content", json!({"include": ["reasoning.encrypted_content"]})),
    ];
    for (field, options) in cases {
        let output = ask(&rig, &with(&task(), options), writes(CALL))["output"].take();
        let so_far = rig.upstream.requests()[0].prompt.clone() + &kimi(CALL);
        let result =
            json!({"type": "function_call_output", "call_id": output[1]["call_id"], "output": "a.rs"});
        let input =
            json!([user(QUESTION), {"type": "reasoning", field: output[0][field]}, output[1], result]);
        let prompt = sent(&restarted, ROUTE, &with(&task(), json!({"input": input}))).prompt;
        assert!(prompt.starts_with(&so_far) && prompt.contains("of functions.glob:0\na.rs"), "{prompt}");
    }
}

#[test]
fn items_become_the_messages_that_templates_take() {
    let developer = |text| json!({"type": "message", "role": "developer", "content": [{"type": "input_text", "text": text}]});
    let input = json!([
        developer("Be kind."),
        user("Hello"),
        {"type": "reasoning", "summary": [], "encrypted_content": "gAAAAB"},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Hi."}]},
        developer("It is Friday."),
        user([json!({"type": "input_image", "image_url": PICTURE})]),
    ]);
    let body = with(&task(), json!({"instructions": "Be brief.", "input": input}));
    let request = sent(&Rig::new(Mode::Chat, Server::Sglang, &[]), ROUTE, &body);
    let last = [
        json!({"type": "text", "text": "<system-reminder>\nIt is Friday.\n</system-reminder>"}),
        json!({"type": "image_url", "image_url": {"url": PICTURE}}),
    ];
    let expected = json!([
        {"role": "system", "content": "Be brief.\n\nBe kind."},
        user("Hello"),
        {"role": "assistant", "content": "Hi."},
        user(last),
    ]);
    assert_eq!(request.body["messages"], expected);
}

#[test]
fn what_agents_add_stays_in_token_mode_and_leaves_the_prompt_alone() {
    let rig = Rig::new(Mode::Tokens, Server::Sglang, &[]);
    let additions = json!({
        "input": [{"type": "additional_tools", "role": "developer", "tools": [function("glob")]}, user(QUESTION)],
        "tools": [{"type": "web_search", "external_web_access": false}],
        "reasoning": {"effort": "low", "summary": "auto", "context": "all_turns"},
        "text": {"verbosity": "low", "format": {"type": "text"}},
        "include": ["reasoning.encrypted_content"],
        "store": true,
        "background": false,
        "previous_response_id": null,
        "prompt_cache_key": "a",
        "client_metadata": {"turn_id": "b"},
    });
    let request = sent(&rig, ROUTE, &with(&task(), additions));
    assert!(!request.is_chat());
    assert_eq!(request.prompt, sent(&rig, ROUTE, &task()).prompt);
    let count = json_of(&post(&rig, "/v1/responses/input_tokens", &task(), writes(GREETING)), 200);
    assert_eq!(count["input_tokens"], request.prompt_ids.len());
}

#[test]
fn options_reach_the_server_under_its_own_names() {
    let format = json!({"type": "json_schema", "name": "files", "schema": glob_schema(), "strict": true});
    let options = json!({"reasoning": {"effort": "low"}, "text": {"format": format}, "top_p": 0.5});
    let body = sent(&Rig::new(Mode::Chat, Server::OpenAi, &[]), ROUTE, &with(&task(), options)).body;
    let schema = json!({"name": "files", "schema": glob_schema(), "strict": true});
    assert_eq!(body["response_format"], json!({"type": "json_schema", "json_schema": schema}));
    assert_eq!(
        json!([body["reasoning_effort"], body["top_p"], body["chat_template_kwargs"]]),
        json!(["low", 0.5, null])
    );

    let off = with(&task(), json!({"reasoning": {"effort": "none"}}));
    assert!(
        sent(&Rig::new(Mode::Tokens, Server::Sglang, &[]), ROUTE, &off).prompt.ends_with("<think></think>")
    );
}

#[test]
fn every_kind_of_tool_is_a_function_to_the_model_and_itself_to_the_client() {
    let rig = Rig::new(Mode::Tokens, Server::Sglang, &[]);
    let grammar = json!({"type": "grammar", "syntax": "lark", "definition": "start: patch"});
    let tools = json!([
        {"type": "namespace", "name": "files", "description": "On disk.", "tools": [function("glob")]},
        {"type": "custom", "name": "apply_patch", "format": grammar},
        {"type": "tool_search", "execution": "client", "parameters": glob_schema()},
    ]);
    let body = with(&task(), json!({"tools": tools}));
    let turn = r#"PLAN</think>«‹functions.files__glob:0¦ARGS›‹functions.apply_patch:1¦{"input": "+a\n"}›‹functions.tool_search:2¦ARGS›»"#;
    let output = ask(&rig, &body, writes(turn))["output"].take();
    let field = |index: usize, names: [&str; 3]| json!(names.map(|name| &output[index][name]));
    assert_eq!(field(1, ["type", "namespace", "name"]), json!(["function_call", "files", "glob"]));
    assert_eq!(field(2, ["type", "name", "input"]), json!(["custom_tool_call", "apply_patch", "+a\n"]));
    assert_eq!(
        field(3, ["type", "execution", "arguments"]),
        json!(["tool_search_call", "client", {"pattern": "*"}])
    );
    let first = rig.upstream.requests().remove(0).prompt;
    assert!(first.contains("On disk.") && first.contains("start: patch"), "{first}");

    let mut input = vec![user(QUESTION)];
    input.extend(output.as_array().unwrap().iter().cloned());
    input
        .push(json!({"type": "custom_tool_call_output", "call_id": output[2]["call_id"], "output": "Done."}));
    let prompt = sent(&rig, ROUTE, &with(&body, json!({"input": input}))).prompt;
    assert!(
        prompt.starts_with(&(first + &kimi(turn))) && prompt.contains("apply_patch:1\nDone."),
        "{prompt}"
    );
}

#[test]
fn the_model_is_shown_the_tools_that_are_loaded_and_allowed() {
    let rig = Rig::new(Mode::Chat, Server::Sglang, &[]);
    let deferred = with(&function("b"), json!({"defer_loading": true}));
    let body = with(&task(), json!({"tools": [function("a"), deferred]}));
    let shown = |fields| tool_names(&sent(&rig, ROUTE, &with(&body, fields))).join(" ");
    assert_eq!(shown(json!({})), "a");
    let call = json!({"type": "tool_search_call", "call_id": "1", "arguments": {}});
    let found = json!({"type": "tool_search_output", "call_id": "1", "tools": [deferred, function("c")]});
    assert_eq!(shown(json!({"input": [user(QUESTION), call, found]})), "a b c");
    assert_eq!(shown(json!({"tools": [deferred, {"type": "tool_search"}]})), "b");
    let allowed =
        json!({"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "b"}]});
    assert_eq!(shown(json!({"tool_choice": allowed})), "b");

    let named = json!({"type": "function", "name": "glob"});
    let theirs = json!({"type": "function", "function": {"name": "glob"}});
    for (choice, theirs) in [(json!("required"), json!("required")), (named, theirs)] {
        ask(&rig, &with(&task(), json!({"tool_choice": choice})), writes(CALL));
        assert_eq!(rig.upstream.requests()[0].body["tool_choice"], theirs);
    }
}

#[test]
fn a_silent_stream_gets_events_and_a_broken_one_fails() {
    let rig = Rig::new(Mode::Tokens, Server::Sglang, &["--keep-alive", "0.02"]);
    let script = always(reply(GREETING).after(Duration::from_millis(300)).then(Fault::Close));
    let events = events(&rig, ROUTE, &task(), script);
    assert_eq!(types(&events)[1..3], ["response.in_progress"; 2]);
    let [.., error, failed] = &events[..] else { panic!("too few events") };
    assert_eq!([&error["type"], &failed["type"]], ["error", "response.failed"]);
    let codes = [&error["code"], &error["error"]["code"], &failed["response"]["error"]["code"]];
    assert_eq!(codes, ["upstream_broken"; 3]);
}

#[test]
fn an_overflow_is_a_status_or_in_a_stream_a_failed_response() {
    let rig = Rig::in_mode(Mode::Tokens, Upstream::of(Server::Sglang).context(500).start(), &[]);
    let body = with(&task(), json!({"input": "x".repeat(600)}));
    let whole = json_of(&post(&rig, ROUTE, &body, writes(GREETING)), 400);
    let streamed = events(&rig, ROUTE, &body, writes(GREETING)).pop().unwrap();
    assert_eq!(
        [&whole["error"]["code"], &streamed["response"]["error"]["code"]],
        ["context_length_exceeded"; 2]
    );
}

#[test]
fn what_is_wrong_or_not_served_is_refused_by_name() {
    let rig = Rig::new(Mode::Tokens, Server::Sglang, &[]);
    let namespace = json!({"type": "namespace", "name": "a", "tools": [function("b")]});
    let cases = [
        ("previous_response_id", json!({"previous_response_id": "resp_1"})),
        ("conversation", json!({"conversation": {"id": "conv_1"}})),
        ("background", json!({"background": true})),
        ("top_logprobs", json!({"top_logprobs": -1})),
        ("reasoning", json!({"reasoning": "high"})),
        ("text.format", json!({"text": {"format": 7}})),
        ("input", json!({"input": []})),
        ("input", json!({"input": 7})),
        ("input[0].type", json!({"input": [{"id": "msg_1"}]})),
        ("input[0].content", json!({"input": [{"role": "user", "text": "Hi"}]})),
        ("input[0].role", json!({"input": [{"role": "tool", "content": "Hi"}]})),
        ("input[0].content[0].file_data", json!({"input": [user([json!({"type": "input_file"})])]})),
        ("input[0].arguments", json!({"input": [{"type": "function_call", "call_id": "1", "name": "glob"}]})),
        ("text.format.type", json!({"text": {"format": {"type": "yaml"}}})),
        ("tools", json!({"tools": [{"type": "web_search"}]})),
        ("tools[1].tools[0].name", json!({"tools": [function("a__b"), namespace]})),
        ("tool_choice", json!({"tool_choice": {"type": "function", "name": "grep"}})),
        ("tool_choice.type", json!({"tool_choice": {"type": "web_search"}})),
    ];
    for (name, fields) in cases {
        let error = json_of(&post(&rig, ROUTE, &with(&task(), fields), writes(GREETING)), 400);
        assert_eq!(error["error"]["param"], name);
    }
    let stored = json_of(&fetch(rig.get("/v1/responses/resp_1")), 404);
    assert!(stored["error"]["message"].as_str().unwrap().contains("nothing is stored"));
}
