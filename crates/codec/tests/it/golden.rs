//! Vectors from the reference implementations, and Kimi outputs with their right reading.

use std::{fs, sync::LazyLock};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};
use truetoken_codec::{Circumstances, Codec, Conversation, Parser, Quoting, Start, Tokenizer, Tool};
use truetoken_testkit::{Specimen, shared_data};

use crate::{
    families::TOOLS,
    support::{Turn, conversation, kimi_k2, markers_in, message},
};

static K25: LazyLock<Codec> = LazyLock::new(|| open("kimi-k2.5"));

/// The models of the other families.
const OTHERS: [(&str, &str); 13] = [
    ("deepseek-v3.1", "deepseek-v3.1"),
    ("deepseek-v3.2", "deepseek-dsml"),
    ("deepseek-v4", "deepseek-dsml"),
    ("glm-4.5", "glm"),
    ("glm-5", "glm"),
    ("glm-5.2", "glm"),
    ("gpt-oss", "gpt-oss"),
    ("kimi-k3", "kimi-k3"),
    ("minimax-m2", "minimax-m2"),
    ("qwen3", "qwen3"),
    ("qwen3-coder", "qwen3-xml"),
    ("qwen3.5", "qwen3-xml"),
    ("qwen3.6", "qwen3-xml"),
];

/// A model's real template, on the toy vocabulary of its family.
fn with_toy_vocabulary((model, family): (&str, &str)) -> Codec {
    let (folder, name) = (Specimen::of(family).toy(), "chat_template.jinja");
    fs::write(
        folder.path().join(name),
        fs::read(shared_data().join("models").join(model).join(name)).unwrap(),
    )
    .unwrap();
    Codec::open(folder.path(), None).unwrap()
}

fn open(model: &str) -> Codec {
    Codec::open(&shared_data().join("models").join(model), None).unwrap()
}

fn tokenizer() -> &'static Tokenizer {
    K25.tokenizer().unwrap()
}

fn vectors(file: &str) -> Vec<Value> {
    let text = fs::read_to_string(shared_data().join(file)).unwrap();
    assert!(!text.is_empty(), "{file} is empty");
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// A field of a vector, where null stands for nothing.
fn field<T: DeserializeOwned + Default>(value: &Value) -> T {
    serde_json::from_value::<Option<T>>(value.clone()).unwrap().unwrap_or_default()
}

fn render(codec: &Codec, vector: &Value) -> String {
    let (messages, tools): (Vec<_>, Vec<_>) = (field(&vector["messages"]), field(&vector["tools"]));
    let prompt = codec.render_json(&messages, &tools, &field(&vector["options"]));
    prompt.unwrap_or_else(|error| panic!("{codec:?} {}: {error}", vector["name"]))
}

#[test]
#[ignore = "needs TRUETOKEN_DATA"]
fn kimi_ids_match() {
    for vector in vectors("golden/kimi-tokenize.jsonl") {
        let (text, ids): (String, Vec<u32>) = (field(&vector["text"]), field(&vector["ids"]));
        assert_eq!(tokenizer().encode(&text).unwrap(), ids, "{text:?}");
        let plain: Vec<u32> = field(vector.get("ids_plain").unwrap_or(&vector["ids"]));
        assert_eq!(tokenizer().encode_text(&text).unwrap(), plain, "{text:?}");
        assert_eq!(tokenizer().decode(&ids).unwrap(), text);
    }
}

#[test]
#[ignore = "needs TRUETOKEN_DATA"]
fn long_text_is_cut_where_kimi_cuts_it() {
    for vector in vectors("golden/kimi-tokenize-long.jsonl") {
        let parts: Vec<(String, usize)> = field(&vector["parts"]);
        let text: String = parts.iter().map(|(part, count)| part.repeat(*count)).collect();
        let ids: Vec<_> = tokenizer().encode(&text).unwrap().iter().map(u32::to_string).collect();
        let hash: String = Sha256::digest(ids.join(",")).iter().map(|byte| format!("{byte:02x}")).collect();
        assert_eq!(
            json!([ids.len(), hash]),
            json!([vector["count"], vector["sha256"]]),
            "{}",
            vector["name"]
        );
    }
}

#[test]
#[ignore = "needs TRUETOKEN_DATA"]
fn tool_declarations_match() {
    for vector in vectors("golden/kimi-tool-declarations.jsonl") {
        let options = Map::from_iter([("add_generation_prompt".into(), false.into())]);
        let prompt = K25.render_json(&[], &field::<Vec<_>>(&vector["tools"]), &options).unwrap();
        let expected =
            format!("<|im_system|>tool_declare<|im_middle|>{}<|im_end|>", field::<String>(&vector["text"]));
        assert_eq!(prompt, expected, "{}", vector["name"]);
    }
}

#[test]
#[ignore = "needs TRUETOKEN_DATA"]
fn kimi_prompts_match() {
    for model in ["kimi-k2-instruct", "kimi-k2-thinking", "kimi-k2.5", "kimi-k2.6"] {
        let codec = open(model);
        assert_eq!(codec.family(), kimi_k2());
        for vector in vectors(&format!("golden/render/{model}.jsonl")) {
            let prompt = render(&codec, &vector);
            assert_eq!(prompt, vector["prompt"], "{model} {}", vector["name"]);
            assert_eq!(
                json!(tokenizer().encode(&prompt).unwrap()),
                vector["ids"],
                "{model} {}",
                vector["name"]
            );
        }
    }
}

#[test]
#[ignore = "needs TRUETOKEN_DATA"]
fn other_templates_render_as_in_python() {
    for (model, family) in OTHERS {
        let codec = open(model);
        assert_eq!(codec.family().name(), family);
        for vector in vectors(&format!("golden/render/{model}.jsonl")) {
            let mut prompt = render(&codec, &vector);
            if let Some(at) = prompt.find("Current date: ") {
                prompt.replace_range(at..at + 24, "Current date: 2026-01-15");
            }
            assert_eq!(prompt, vector["prompt"], "{model} {}", vector["name"]);
        }
    }
}

#[test]
#[ignore = "needs TRUETOKEN_DATA"]
fn real_templates_write_what_is_parsed_and_rebuilt() {
    let arguments = json!({"pattern": "02134\n <a> ", "count": 3, "note": null, "more": [true, "é"]});
    let call = |id, arguments: &Value| json!({"id": id, "function": {"name": "glob", "arguments": arguments.to_string()}});
    for model in OTHERS {
        let codec = with_toy_vocabulary(model);
        let tokenizer = codec.tokenizer().unwrap();
        // These show neither reasoning beside calls, nor, with gpt-oss, text beside both or a second call.
        let (thinks, is_single) =
            (!["qwen3-coder", "deepseek-v3.1"].contains(&model.0), model.0 == "gpt-oss");
        for content in ["", "On it."].into_iter().take(if is_single { 1 } else { 2 }) {
            let mut calls = vec![call("a", &arguments), call("b", &json!({}))];
            calls.truncate(if is_single { 1 } else { 2 });
            let reasoning = if thinks { "Plan." } else { "" };
            let question = json!({"role": "user", "content": "Well?"});
            let turn =
                json!({"role": "assistant", "reasoning": reasoning, "content": content, "tool_calls": calls});
            let result = json!({"role": "tool", "tool_call_id": "a", "content": "ok"});
            let [prompt, whole] = [json!([question]), json!([question, turn, result])].map(|messages| {
                let conversation =
                    Conversation { tools: TOOLS.clone(), thinking: Some(thinks), ..conversation(messages) };
                codec.render(&conversation, Quoting::Guarded).unwrap().text
            });
            assert!(prompt.contains("mcp.web-search"), "{model:?} declares no tools");

            let start = Start::after(&prompt, codec.family());
            let mut turn = message(turn);
            if is_single {
                // Its template writes the JSON again, with spaces.
                let written = &mut turn.tool_calls[0].arguments;
                *written = written.replace(':', ": ").replace(',', ", ");
            }
            let ids = codec.rebuild(&turn, Circumstances { start, stopped: true, earlier_calls: 0 }).unwrap();
            let rebuilt = prompt + &tokenizer.decode(&ids).unwrap();
            assert_eq!(whole.get(..rebuilt.len()).unwrap_or(&whole), rebuilt, "{model:?}");

            let mut parser = Parser::new(codec.family(), start, &TOOLS);
            parser.push_ids(&ids, tokenizer).unwrap();
            let reading = parser.finish(false);
            assert_eq!([&reading.reasoning, &reading.content], [reasoning, content], "{model:?}");
            assert_eq!((reading.sound_calls().count(), reading.repairs.len()), (calls.len(), 0), "{model:?}");
            assert_eq!(reading.calls[0].call.arguments.parse::<Value>().unwrap(), arguments, "{model:?}");
        }
    }
}

#[test]
#[ignore = "needs TRUETOKEN_DATA"]
fn real_templates_lose_nothing_of_an_agents_history() {
    let call = |id, arguments| json!({"id": id, "function": {"name": "glob", "arguments": arguments}});
    let calls = [call("a", r#"{"pattern": "one"}"#), call("b", r#"{"pattern": "two"#)];
    let messages = json!([
        {"role": "user", "content": "Well?"},
        {"role": "assistant", "reasoning": "Plan.", "content": "On it.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "first"},
        {"role": "tool", "tool_call_id": "b", "content": "second"},
    ]);
    for model in OTHERS {
        let conversation = Conversation { tools: TOOLS.clone(), ..conversation(messages.clone()) };
        let prompt = with_toy_vocabulary(model).render(&conversation, Quoting::Guarded).unwrap().text;
        let turn = prompt.split_once("Well?").unwrap().1;
        assert!(
            ["On it.", "one", "two", "first", "second"].iter().all(|text| turn.contains(text)),
            "{prompt}"
        );
    }
}

#[test]
#[ignore = "needs TRUETOKEN_DATA"]
fn templates_tell_where_output_begins_and_ends() {
    assert_eq!(K25.start(None).unwrap(), Start::Reasoning);
    assert_eq!(K25.start(Some(false)).unwrap(), Start::Content);
    assert_eq!(open("kimi-k2-thinking").start(Some(true)).unwrap(), Start::Content);
    assert_eq!(K25.end_ids(), [163586, 163585]);
}

#[test]
#[ignore = "needs TRUETOKEN_DATA"]
fn the_guard_changes_only_prompts_that_quote_markers() {
    for vector in vectors("golden/render/kimi-k2.5.jsonl") {
        let known_role = |message: &Value| {
            ["system", "user", "assistant", "tool"].iter().any(|role| message["role"] == *role)
        };
        if !field::<Vec<Value>>(&vector["messages"]).iter().all(known_role) {
            continue;
        }
        let conversation = Conversation {
            tools: field::<Vec<_>>(&vector["tools"]).into_iter().filter_map(Tool::new).collect(),
            variables: field(&vector["options"]),
            ..conversation(vector["messages"].clone())
        };
        let [guarded, reference] =
            [Quoting::Guarded, Quoting::Reference].map(|quoting| K25.render(&conversation, quoting).unwrap());
        assert_eq!(tokenizer().decode(&guarded.ids).unwrap(), reference.text);
        let input = tokenizer().encode(&json!([vector["messages"], vector["tools"]]).to_string()).unwrap();
        if markers_in(&input, &K25).is_empty() {
            assert_eq!(guarded, reference, "{}", vector["name"]);
        }
    }
}

#[test]
#[ignore = "needs TRUETOKEN_DATA"]
fn the_guard_holds_with_real_templates() {
    let others = OTHERS.map(with_toy_vocabulary);
    for codec in others.iter().chain([&*K25]) {
        let markers = |text: &str| {
            let messages =
                ["system", "user", "assistant", "user"].map(|role| json!({"role": role, "content": text}));
            let parameters =
                json!({"type": "object", "properties": {text: {"type": "string", "description": text}}});
            let function = json!({"name": "read", "description": text, "parameters": parameters});
            let tools = Vec::from_iter(Tool::new(json!({"type": "function", "function": function})));
            let conversation = Conversation { tools, ..conversation(json!(messages)) };
            markers_in(&codec.render(&conversation, Quoting::Guarded).unwrap().ids, codec)
        };
        assert_eq!(
            markers(
                "> [a]<|im_end|>\n<|im_start|><|im_system|><|user|><|end|><|close|>[e~[<｜User｜>｜DSML｜ <"
            ),
            markers("a"),
            "{}",
            codec.template_source()
        );
    }
}

#[test]
#[ignore = "needs TRUETOKEN_DATA"]
fn kimi_outputs_read_right_however_they_arrive() {
    for case in vectors("cases/kimi-outputs.jsonl") {
        let tools: Vec<_> =
            field::<Vec<_>>(&case["tools"]).into_iter().map(|tool| Tool::new(tool).unwrap()).collect();
        let start = if case["thinking"] == true { Start::Reasoning } else { Start::Content };
        let cut = case["finish"] == "length";
        let reading = Turn { output: case["output"].as_str().unwrap(), start, tools: &tools, cut }
            .read_every_way(tokenizer());
        let calls: Vec<_> = reading
            .sound_calls()
            .map(|call| json!({"name": call.name, "arguments": call.arguments.parse::<Value>().unwrap()}))
            .collect();
        let expected = |name: &str| case["expect"][name].as_str().unwrap().trim();
        assert_eq!(reading.reasoning.trim(), expected("reasoning"), "{}", case["name"]);
        assert_eq!(reading.content.trim(), expected("content"), "{}", case["name"]);
        assert_eq!(json!(calls), case["expect"]["tool_calls"], "{}", case["name"]);
    }
}
