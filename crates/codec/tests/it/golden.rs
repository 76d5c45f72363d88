//! Vectors from the reference implementations, and Kimi outputs with their right reading.

use std::{fs, sync::LazyLock};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};
use tempfile::TempDir;
use truetoken_codec::{
    Circumstances, Codec, Conversation, Family, Parser, Quoting, Recognition, Start, Tokenizer, Tool,
};
use truetoken_testkit::{Specimen, shared_data};

use crate::{
    families::{TOOLS, remove_nulls},
    meant::{arguments_of_calls, read_every_way},
    support::{Turn, conversation, kimi_k2, markers_in, message},
};

static K25: LazyLock<Codec> = LazyLock::new(|| open("kimi-k2.5"));

/// The models of the other families.
const OTHERS: [(&str, &str); 23] = [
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
    ("qwen3.8", "qwen3-xml"),
    ("nemotron-3", "qwen3-xml"),
    ("step-3.5", "qwen3-xml"),
    ("mimo-v2.6", "mimo"),
    ("glm-5.3", "glm"),
    ("hy4", "hy4"),
    ("deepseek-v4.1", "deepseek-dsml"),
    ("minimax-m3", "minimax-m3"),
    ("gemma-4", "gemma-4"),
    ("mistral-large-4", "mistral"),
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
        assert_eq!((codec.family(), codec.recognition()), (kimi_k2(), Recognition::Confirmed), "{model}");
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
        assert_eq!([codec.family(), Family::of_model_name(model)].map(Family::name), [family; 2], "{model}");
        let recognition = if model == "kimi-k3" { Recognition::Unchecked } else { Recognition::Confirmed };
        assert_eq!(codec.recognition(), recognition, "{model}");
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
    let call = |id, arguments: &Value| {
        // With the spaces that models write, since some templates keep the text and others write it again.
        let text = arguments.to_string().replace(':', ": ").replace(',', ", ");
        json!({"id": id, "function": {"name": "glob", "arguments": text}})
    };
    for model in OTHERS {
        let codec = with_toy_vocabulary(model);
        let tokenizer = codec.tokenizer().unwrap();
        // In the order of their keys, since Gemma's template sorts them.
        let mut arguments =
            json!({"count": 3, "more": [true, "é"], "note": null, "pattern": "\n02134\n <a> \n"});
        if model.0 == "minimax-m3" {
            remove_nulls(&mut arguments);
        }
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
            let turn = message(turn);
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
        let conversation = conversation_of(&vector);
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
                "> [a]<|im_end|>\n<|im_start|><|im_system|><|user|><|end|><|close|>[e~[<｜User｜>｜DSML｜\
                 <turn|><|turn>[INST]</s><｜hy_end:opensource｜>]<]minimax[>[ <"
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
        let calls = arguments_of_calls(&reading);
        let expected = |name: &str| case["expect"][name].as_str().unwrap().trim();
        assert_eq!(reading.reasoning.trim(), expected("reasoning"), "{}", case["name"]);
        assert_eq!(reading.content.trim(), expected("content"), "{}", case["name"]);
        assert_eq!(json!(calls), case["expect"]["tool_calls"], "{}", case["name"]);
    }
}

/// Kimi K3.1's folder as Moonshot ships it.
fn kimi_k31() -> Codec {
    let folder = TempDir::new().unwrap();
    let models = shared_data().join("models");
    for name in ["config.json", "generation_config.json", "tokenizer_config.json"] {
        fs::copy(models.join("kimi-k3.1").join(name), folder.path().join(name)).unwrap();
    }
    fs::copy(models.join("kimi-k2.5/tiktoken.model"), folder.path().join("tiktoken.model")).unwrap();
    Codec::open(folder.path(), None).unwrap()
}

fn conversation_of(vector: &Value) -> Conversation {
    Conversation {
        tools: field::<Vec<_>>(&vector["tools"]).into_iter().filter_map(Tool::new).collect(),
        variables: field(&vector["options"]),
        ..conversation(vector["messages"].clone())
    }
}

#[test]
#[ignore = "needs TRUETOKEN_DATA"]
fn kimi_k3_has_the_ids_of_moonshots_encoder() {
    let codec = kimi_k31();
    assert_eq!(codec.end_ids(), [163586, 163585]);
    for vector in vectors("golden/encoders/kimi-k3.jsonl") {
        let messages: Vec<_> = field(&vector["messages"]);
        let tools: Vec<_> = field(&vector["tools"]);
        let prompt = codec.encode_json(&messages, &tools, &field(&vector["options"])).unwrap();
        assert_eq!(prompt.text, vector["prompt"], "{}", vector["name"]);
        assert_eq!(json!(prompt.ids), vector["ids"], "{}", vector["name"]);
        assert_eq!(codec.render(&conversation_of(&vector), Quoting::Guarded).unwrap(), prompt);
    }
}

#[test]
#[ignore = "needs TRUETOKEN_DATA"]
fn deepseek_v4_has_the_prompts_of_its_encoder_with_the_port_or_without() {
    let bare = crate::support::folder(&[("config.json", r#"{"model_type": "deepseek_v4"}"#)]);
    for codec in [Codec::open(bare.path(), None).unwrap(), open("deepseek-v4")] {
        for vector in vectors("golden/encoders/deepseek-v4.jsonl") {
            assert_eq!(render(&codec, &vector), vector["prompt"], "{}", vector["name"]);
        }
    }
}

#[test]
#[ignore = "needs TRUETOKEN_DATA"]
fn current_models_outputs_read_right_however_they_arrive() {
    for case in vectors("cases/new-families.jsonl") {
        let model = case["model"].as_str().unwrap();
        let other = OTHERS.into_iter().find(|(name, _)| *name == model);
        let codec = other.map_or_else(kimi_k31, with_toy_vocabulary);
        let tools: Vec<_> = field::<Vec<_>>(&case["tools"]).into_iter().filter_map(Tool::new).collect();
        let start = if case["thinking"] == true { Start::Reasoning } else { Start::Content };
        let reading = read_every_way(&codec, start, &tools, case["output"].as_str().unwrap());
        let expected = &case["expect"];
        assert_eq!(
            json!([reading.reasoning, reading.content]),
            json!([expected["reasoning"], expected["content"]])
        );
        assert_eq!(json!(arguments_of_calls(&reading)), expected["tool_calls"], "{}", case["name"]);
        assert!(reading.repairs.is_empty(), "{}: {:?}", case["name"], reading.repairs);
    }
}

#[test]
#[ignore = "needs TRUETOKEN_DATA"]
fn real_templates_take_the_switch_for_thinking_and_empty_messages() {
    let call = json!({"id": "a", "function": {"name": "glob", "arguments": ""}});
    let messages = json!([
        {"role": "user", "content": "Well?"},
        {"role": "assistant", "content": ""},
        {"role": "user", "content": "Go on."},
        {"role": "assistant", "content": "On it.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": ""},
    ]);
    for model in OTHERS {
        let codec = with_toy_vocabulary(model);
        let prompts = [true, false].map(|thinks| {
            let conversation = Conversation {
                tools: TOOLS.clone(),
                thinking: Some(thinks),
                ..conversation(messages.clone())
            };
            codec
                .render(&conversation, Quoting::Guarded)
                .unwrap_or_else(|error| panic!("{model:?}: {error}"))
                .text
        });
        let has_no_switch = ["qwen3-coder", "deepseek-v3.1", "minimax-m2", "step-3.5"].contains(&model.0);
        assert_eq!(prompts[0] == prompts[1], has_no_switch, "{model:?}");
    }
}

#[test]
#[ignore = "needs TRUETOKEN_DATA"]
fn an_extended_prompt_is_the_whole_rendering_with_real_templates() {
    for codec in OTHERS.into_iter().map(with_toy_vocabulary).chain([open("kimi-k2.5"), kimi_k31()]) {
        crate::shortcuts::check_extensions(&codec, 20);
    }
}
