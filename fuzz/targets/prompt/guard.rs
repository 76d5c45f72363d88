//! No string or schema of a caller's adds a marker to a prompt or changes its text, and every tool is declared.

use std::sync::LazyLock;

use libfuzzer_sys::arbitrary::{Result, Unstructured};
use serde_json::{Value, json};
use truetoken_codec::{Codec, Conversation, Message, Quoting, Role, Tool, ToolCall};
use truetoken_fuzz::{text, value};
use truetoken_testkit::{SPECIMENS, toy_kimi, toy_plain};

use crate::SCHEMA_WORDS;

/// Each model, with its markers and their halves.
static MODELS: LazyLock<Vec<(Codec, Vec<String>)>> = LazyLock::new(|| {
    // Kimi's template is the only one that declares tools.
    let kimi = std::iter::repeat_with(toy_kimi).take(SPECIMENS.len());
    let folders = kimi.chain([toy_plain()]).chain(SPECIMENS.iter().map(|specimen| specimen.toy()));
    let model = |folder: tempfile::TempDir| {
        let codec = Codec::open(folder.path(), None).unwrap();
        let tokenizer = codec.tokenizer().unwrap();
        let markers = (0..tokenizer.len() as u32).filter(|&id| tokenizer.is_marker(id)).take(16);
        let halves = |marker: String| {
            let (start, end) = marker.split_at(marker.ceil_char_boundary(marker.len() / 2));
            [start, end, &marker].map(String::from)
        };
        let words = markers.flat_map(|id| halves(tokenizer.decode(&[id]).unwrap())).collect();
        (codec, words)
    };
    folders.map(model).collect()
});

fn conversation([system, user, name, id, result, description]: &[String; 6], schema: Value) -> Conversation {
    let call = ToolCall { id: id.clone(), name: name.clone(), arguments: "{}".into() };
    let messages = vec![
        Message::new(Role::System, system),
        Message { name: Some(name.clone()), ..Message::new(Role::User, user) },
        Message { tool_calls: vec![call], ..Message::new(Role::Assistant, "Looking.") },
        Message { tool_call_id: Some(id.clone()), ..Message::new(Role::Tool, result) },
    ];
    let tool = |function| Tool::new(json!({"type": "function", "function": function}));
    let tools = [
        json!({"name": name, "description": description, "parameters": schema}),
        json!({"name": "last_tool"}),
    ];
    Conversation { messages, tools: tools.into_iter().filter_map(tool).collect(), ..Conversation::default() }
}

fn markers(codec: &Codec, conversation: &Conversation) -> Vec<u32> {
    let tokenizer = codec.tokenizer().unwrap();
    let render = |quoting| {
        codec.render(conversation, quoting).unwrap_or_else(|error| panic!("{error}: {conversation:?}"))
    };
    let [guarded, reference] = [Quoting::Guarded, Quoting::Reference].map(render);
    assert_eq!(guarded.text, reference.text);
    assert_eq!(tokenizer.decode(&guarded.ids).unwrap(), guarded.text);
    assert_eq!(tokenizer.encode(&reference.text).unwrap(), reference.ids);
    assert!(guarded.text.contains("last_tool") || !codec.template_source().contains("tools_ts_str"));
    guarded.ids.into_iter().filter(|&id| tokenizer.is_marker(id)).collect()
}

pub fn check(input: &mut Unstructured) -> Result<()> {
    let (codec, words) = input.choose(&MODELS)?;
    let field = value(input, &SCHEMA_WORDS, 4)?;
    let schema =
        if input.arbitrary()? { json!({"type": "object", "properties": {"a": field}}) } else { field };
    let mut strings: [String; 6] = Default::default();
    for string in &mut strings {
        *string = text(input, words, 6)?;
    }
    let harmless = conversation(&strings.each_ref().map(|text| "x".repeat(text.len().min(1))), json!({}));
    let hostile = conversation(&strings, schema);
    assert_eq!(markers(codec, &hostile), markers(codec, &harmless), "{hostile:?}");
    Ok(())
}
