//! What a schema, another caller and a web page cannot reach.

use std::io::ErrorKind;
use std::net::TcpListener;

use truetoken_testkit::Reply;

use super::*;
use crate::serve::rig::fetch;
use crate::serve::script::{CALL, PLAN, always, parsed_call, with};

#[test]
fn no_kind_of_reference_in_a_schema_is_fetched() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let address = format!("http://{}/schema.json", listener.local_addr().unwrap());
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, r#"{"required": ["absent"]}"#).unwrap();
    let rig = Rig::new(Mode::Chat, Server::Vllm, &[]);
    for schema in [
        json!({"properties": {"a": {"$ref": address}}}),
        json!({"$id": address, "$ref": "other.json"}),
        json!({"$defs": {"a": {"$id": address, "$ref": "#/b"}}, "$ref": "#/$defs/a"}),
        json!({"$dynamicRef": address}),
        json!({"$schema": address}),
        json!({"$ref": format!("file://{}", file.path().display())}),
    ] {
        let tools = json!([{"type": "function", "function": {"name": "f", "parameters": schema}}]);
        let call = always(Reply::fields([parsed_call("f", r#"{"a": 1}"#)]));
        let answer = rig.ask(&with(&question(), json!({"tools": tools})), call);
        assert_eq!((answer.calls.len(), answer.sent.len()), (1, 1));
    }
    assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn users_who_share_a_key_do_not_share_reasoning_in_any_api() {
    let rig = Rig::new(Mode::Tokens, Server::Vllm, &[]);
    let task = with(&crate::serve::script::task(), json!({"user": "ann"}));
    let id = rig.ask(&task, writes(CALL)).calls[0]["id"].clone();
    let asked = json!({"role": "user", "content": "Well?"});
    for user in [json!("ann"), json!("bob"), Value::Null] {
        let chat = json!([asked,
            {"role": "assistant", "tool_calls": [{"id": id, "function": {"name": "glob", "arguments": "{}"}}]},
            {"role": "tool", "tool_call_id": id, "content": "a.rs"},
        ]);
        let blocks = json!([asked,
            {"role": "assistant", "content": [{"type": "tool_use", "id": id, "name": "glob", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": id, "content": "a.rs"}]},
        ]);
        let items = json!([asked,
            {"type": "function_call", "call_id": id, "name": "glob", "arguments": "{}"},
            {"type": "function_call_output", "call_id": id, "output": "a.rs"},
        ]);
        for (route, body) in [
            (CHAT_ROUTE, json!({"messages": chat, "user": user})),
            ("/v1/messages", json!({"messages": blocks, "metadata": {"user_id": user}})),
            ("/v1/responses", json!({"input": items, "safety_identifier": user})),
        ] {
            rig.upstream.script(writes(GREETING));
            assert_eq!(fetch(rig.post(route, &body)).status, 200);
            assert_eq!(rig.upstream.requests()[0].prompt.contains(PLAN), user == "ann");
        }
    }
}

#[test]
fn a_page_reaches_nothing_by_rebinding_its_name_or_by_a_get_without_an_origin() {
    let rig = Rig::new(Mode::Chat, Server::Vllm, &["--pass-route", "/v1/files"]);
    let status = |request: reqwest::RequestBuilder, headers: &[(&str, &str)]| {
        rig.upstream.script(|sent| {
            if sent.is_chat() { Reply::writes(GREETING) } else { Reply::json(200, &json!({})) }
        });
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let status = fetch(request).status;
        assert!(status == 200 || rig.upstream.requests().is_empty());
        status
    };
    let rebound = ("host", "rebound.example:8080");
    for route in [CHAT_ROUTE, "/v1/messages", "/v1/responses", "/v1/embeddings"] {
        for origin in ["http://rebound.example:8080", "http://localhost.rebound.example", "null"] {
            assert_eq!(status(rig.post(route, &question()), &[rebound, ("origin", origin)]), 403);
        }
    }
    for header in [rebound, ("host", "127.0.0.1.rebound.example"), ("sec-fetch-site", "cross-site")] {
        assert_eq!(status(rig.get("/v1/files"), &[header]), 403);
    }
    // Containers, other machines and proxies call it by other names, and desktop apps count as another site.
    for host in ["gateway:8080", "host.docker.internal", "GPU.local:80", "192.168.1.7:8080", "[fd00::7]:8080"]
    {
        assert_eq!(status(rig.get("/v1/files"), &[("host", host)]), 200);
    }
    for request in [rig.post(CHAT_ROUTE, &question()), rig.get("/v1/models"), rig.get("/health")] {
        assert_eq!(status(request, &[("host", "llm.corp.example"), ("sec-fetch-site", "cross-site")]), 200);
    }
}
