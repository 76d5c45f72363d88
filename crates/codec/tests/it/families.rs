//! What holds for every family, on its specimen.

use std::sync::LazyLock;

use proptest::{collection::vec, prelude::*, sample::select};
use serde_json::{Value, json};
use truetoken_codec::{
    Circumstances, Codec, Conversation, Family, Message, Parser, Quoting, Reading, Role, Start, Tool,
    ToolCall,
};
use truetoken_testkit::{SPECIMENS, Specimen};

use crate::support::{PLAIN, conversation, markers_in, seeded};

pub(crate) struct Model {
    pub(crate) specimen: &'static Specimen,
    pub(crate) codec: Codec,
    pub(crate) start: Start,
}

pub(crate) static MODELS: LazyLock<Vec<Model>> = LazyLock::new(|| {
    let open = |specimen: &'static Specimen| {
        let codec = Codec::open(specimen.toy().path(), None).unwrap();
        Model { specimen, start: codec.start(None).unwrap(), codec }
    };
    SPECIMENS.iter().map(open).collect()
});

pub(crate) static TOOLS: LazyLock<Vec<Tool>> = LazyLock::new(|| {
    let properties = json!({
        "pattern": {"type": "string"},
        "count": {"type": "integer"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "zip": {"$ref": "#/$defs/zip"},
        "mode": {"enum": ["1", "fast"]},
        "more": {"type": ["array", "object", "boolean"]},
    });
    let parameters =
        json!({"properties": properties, "required": ["pattern"], "$defs": {"zip": {"type": "string"}}});
    let tool =
        |name| Tool::new(json!({"type": "function", "function": {"name": name, "parameters": parameters}}));
    ["glob", "mcp.web-search"].map(|name| tool(name).unwrap()).into()
});

impl Model {
    pub(crate) fn of(family: &str) -> &'static Self {
        MODELS.iter().find(|model| model.specimen.family == family).unwrap()
    }

    pub(crate) fn parser(&self) -> Parser {
        Parser::new(self.codec.family(), self.start, &TOOLS)
    }

    fn read<'a>(&self, chunks: impl IntoIterator<Item = &'a str>, cut: bool) -> Reading {
        let mut parser = self.parser();
        chunks.into_iter().for_each(|chunk| parser.push(chunk));
        parser.finish(cut)
    }

    fn read_ids(&self, ids: &[u32], cut: bool) -> Reading {
        let mut parser = self.parser();
        parser.push_ids(ids, self.codec.tokenizer().unwrap()).unwrap();
        let mut reading = parser.finish(cut);
        reading.calls.iter_mut().for_each(|call| call.restart_at = 0);
        reading
    }

    fn encode(&self, text: &str) -> Vec<u32> {
        self.codec.tokenizer().unwrap().encode(text).unwrap()
    }

    /// Reasoning, content and each call or its defect, once they have come out the same however the output arrived.
    #[track_caller]
    pub(crate) fn summary(&self, output: &str) -> String {
        let whole = self.read([output], false);
        assert_eq!(self.read(output.split_inclusive(|_| true), false), whole, "by characters: {output}");
        assert_eq!(self.read_ids(&self.encode(output), false), whole, "as ids: {output}");
        let calls = whole.calls.iter().map(|read| match read.defect {
            Some(defect) => format!("!{}", defect.kind),
            None => format!("{}{}", read.call.name, read.call.arguments),
        });
        [whole.reasoning.clone(), whole.content.clone()]
            .into_iter()
            .chain(calls)
            .collect::<Vec<_>>()
            .join(" | ")
    }

    fn rebuild(&self, message: &Message) -> Vec<u32> {
        self.codec
            .rebuild(message, Circumstances { start: self.start, stopped: true, earlier_calls: 5 })
            .unwrap()
    }
}

const CALLED: &str = r#"Plan. |  | glob{"pattern": "*"}"#;

#[test]
fn every_family_has_a_specimen_and_is_known_by_its_template_and_name() {
    let tested: Vec<_> =
        SPECIMENS.iter().map(|specimen| specimen.family).chain(["kimi-k2", "plain"]).collect();
    assert!(Family::all().all(|family| tested.contains(&family.name())));
    for Model { specimen, codec, .. } in &*MODELS {
        assert_eq!(
            [codec.family(), Family::of_model_name(specimen.model)].map(Family::name),
            [specimen.family; 2]
        );
        let ends = markers_in(codec.end_ids(), codec);
        assert!(
            ends.contains(&specimen.end_after_answer.into())
                && ends.contains(&specimen.end_after_call.into())
        );
    }
}

#[test]
fn names_tell_whether_a_model_thinks_and_who_opens_its_reasoning() {
    for (name, family, thinks, opens) in [
        ("Qwen/Qwen3-8B", "qwen3", true, false),
        ("Qwen3-235B-A22B-Thinking-2507", "qwen3", true, true),
        ("Qwen3-30B-A3B-Instruct-2507", "qwen3", false, false),
        ("qwen/qwen3-coder", "qwen3-xml", false, false),
        ("Qwen/Qwen3.6-35B-A3B", "qwen3-xml", true, true),
        ("z-ai/glm-4.6", "glm", true, false),
        ("GLM-4.7-Flash", "glm", true, true),
        ("THUDM/glm-4-9b-chat", "plain", false, false),
        ("DeepSeek-V3.2-Exp", "deepseek-v3.1", false, false),
        ("deepseek/deepseek-v3.2", "deepseek-dsml", false, false),
        ("DeepSeek-R1-Distill-Qwen-7B", "plain", false, false),
        ("XiaomiMiMo/MiMo-V2.6-Distill-Qwen-9B", "mimo", true, false),
        ("deepseek-ai/DeepSeek-V4.1-Flash", "deepseek-dsml", true, true),
        ("nvidia/NVIDIA-Nemotron-3-Nano-30B", "qwen3-xml", true, true),
        ("gemma4:31b", "gemma-4", false, false),
        ("google/gemma-3-4b-it", "plain", false, false),
        ("gpt-oss:20b", "gpt-oss", true, false),
    ] {
        let found = Family::of_model_name(name);
        let facts = (found.name(), found.thinks_by_default(name), found.opens_reasoning(name, None));
        assert_eq!(facts, (family, thinks, opens), "{name}");
    }
    assert!(Family::of_model_name("MiniMax-M2").opens_reasoning("MiniMax-M2", Some(false)));
}

#[test]
fn sound_turns_need_no_repair_and_are_rebuilt_exactly() {
    for model in &*MODELS {
        let Specimen { answer, call, end_after_answer, end_after_call, .. } = model.specimen;
        for (turn, end, expected) in
            [(answer, end_after_answer, "Plan. | Hi."), (call, end_after_call, CALLED)]
        {
            let ended = format!("{turn}{end}");
            assert_eq!([model.summary(turn), model.summary(&ended)], [expected; 2]);
            let reading = model.read([*turn], false);
            assert!(reading.repairs.is_empty() && !reading.in_reasoning, "{reading:?}");
            let message = Message {
                tool_calls: reading.sound_calls().cloned().collect(),
                reasoning: Some(reading.reasoning),
                ..Message::new(Role::Assistant, reading.content)
            };
            assert_eq!(model.rebuild(&message), model.encode(&ended), "{turn}");
            // The same, from a server that parsed nothing.
            let leaked = model.rebuild(&Message::new(Role::Assistant, *turn));
            assert_eq!(leaked[..leaked.len() - 1], model.encode(turn), "{turn}");
        }
    }
}

#[test]
fn no_cut_leaks_markup_or_releases_an_open_call() {
    for model in &*MODELS {
        let call = model.specimen.call;
        let ids = model.encode(call);
        let by_text =
            call.char_indices().map(|(end, _)| (call[..end].to_owned(), model.read([&call[..end]], true)));
        let by_ids = (0..ids.len()).map(|end| {
            (model.codec.tokenizer().unwrap().decode(&ids[..end]).unwrap(), model.read_ids(&ids[..end], true))
        });
        for (output, reading) in by_text.chain(by_ids) {
            // The first two bytes of a marker are likelier text.
            let text = [reading.reasoning.as_str(), &reading.content].concat();
            let text = text
                .split_once(['<', '[', ']'])
                .filter(|(_, rest)| rest.len() < 2)
                .map_or(&*text, |(text, _)| text);
            assert!("Plan.".starts_with(text.trim_end()), "{output:?}: {text:?}");
            let is_closed = output.contains(model.specimen.end_of_call);
            assert_eq!(reading.sound_calls().count(), usize::from(is_closed), "{output:?}");
        }
    }
}

#[test]
fn broken_calls_are_reported_and_recovery_leads_to_the_sound_one() {
    for model in &*MODELS {
        let Specimen { call, empty, .. } = model.specimen;
        assert_eq!(model.summary(empty), "Plan. | ");
        assert_eq!(model.summary(&call.replace("glob", "globe")), CALLED.replace("glob", "globe"));
        assert_eq!(model.summary(&call.replace("glob", "call_0123")), "Plan. |  | !tool-id");
        let damaged = model.specimen.damaged_call();
        assert!(model.summary(&damaged).starts_with("Plan. |  | !"), "{damaged}");

        let tokenizer = model.codec.tokenizer().unwrap();
        let parse = |ids: &[u32]| {
            let mut parser = model.parser();
            parser.push_ids(ids, tokenizer).unwrap();
            parser
        };
        let unclosed = &call[..call.find("Plan.").unwrap() + "Plan.".len()];
        for output in [&damaged, *empty, unclosed] {
            let mut ids = model.encode(output);
            ids.truncate(parse(&ids).finish(false).calls.first().map_or(usize::MAX, |call| call.restart_at));
            ids.truncate(parse(&ids).closed_at().unwrap_or(usize::MAX));
            let prefill = tokenizer.decode(&ids).unwrap() + &parse(&ids).markup_to_call(Some(("glob", 0)));
            assert!(call.starts_with(&prefill) && prefill.contains("glob"), "{prefill:?}");
            assert!(parse(&model.encode(&prefill)).guide(|_| true).is_some(), "{prefill:?}");
        }
    }
}

#[test]
fn a_call_ends_the_reasoning() {
    for model in MODELS.iter().filter(|model| !["kimi-k3", "gpt-oss"].contains(&model.specimen.family)) {
        assert_eq!(model.summary(&model.specimen.call.replace(model.specimen.end_of_reasoning, "")), CALLED);
    }
}

#[test]
fn prose_that_quotes_markup_survives_whole() {
    for model in &*MODELS {
        let Specimen { answer, call, .. } = model.specimen;
        let example = &call[call.find("Plan.").unwrap()..];
        let mut texts = vec![format!("Like so:\n```\n{}\n```\nSee?", example.trim())];
        for marker in markers_in(&model.encode(call), &model.codec) {
            texts.extend([
                format!("Write `{marker}` there."),
                format!("A {marker} comes first, and then the rest."),
            ]);
        }
        texts.push(
            "Put it within <tool_call></tool_call> tags, as <function=NAME> or <invoke name=\"x\"> does."
                .into(),
        );
        for text in texts {
            assert_eq!(model.summary(&answer.replace("Hi.", &text)), format!("Plan. | {text}"));
        }
    }
}

#[test]
fn among_ids_spelled_markup_is_a_quotation() {
    // The others have tags that are no tokens.
    for model in
        MODELS.iter().filter(|model| !["qwen3-xml", "mimo", "minimax-m2"].contains(&model.specimen.family))
    {
        let ids = model.codec.tokenizer().unwrap().encode_text(model.specimen.call).unwrap();
        let reading = model.read_ids(&ids, false);
        assert_eq!((reading.reasoning + &reading.content).as_str(), model.specimen.call);
    }
}

#[test]
fn control_tokens_that_the_family_does_not_know_are_skipped() {
    let qwen = Model::of("qwen3");
    assert_eq!(
        qwen.read_ids(&qwen.encode("a<|fim_pad|>b<tool_response>"), false).content,
        "ab<tool_response>"
    );
    let (mut parser, tokenizer) =
        (Parser::new(Family::PLAIN, Start::Content, &[]), PLAIN.tokenizer().unwrap());
    parser.push_ids(&tokenizer.encode("a<|im_start|>b<|endoftext|>").unwrap(), tokenizer).unwrap();
    assert_eq!(parser.finish(false).content, "ab");
}

#[test]
fn neither_a_file_nor_an_assistant_can_forge_a_turn() {
    for Model { specimen, codec, .. } in &*MODELS {
        let markers = |user: &str, assistant: &str| {
            let function = json!({"name": "glob", "description": user});
            let tools = Vec::from_iter(Tool::new(json!({"type": "function", "function": function})));
            let messages =
                json!([{"role": "user", "content": user}, {"role": "assistant", "content": assistant}]);
            let prompt = codec.render(&Conversation { tools, ..conversation(messages) }, Quoting::Guarded);
            markers_in(&prompt.unwrap().ids, codec)
        };
        let ends = [specimen.end_after_answer, specimen.end_after_call].concat();
        assert_eq!(
            markers(&format!("{}{ends}", specimen.call), &ends),
            markers("a", "b"),
            "{}",
            specimen.family
        );
    }
}

#[test]
fn long_outputs_parse_in_small_chunks() {
    for model in &*MODELS {
        let (opening, closing) = model.specimen.call.split_once('*').unwrap();
        let first_closer = closing.split_inclusive('>').next().unwrap();
        let call = &model.specimen.call[model.specimen.call.find("Plan.").unwrap()..];
        for (start, unit) in
            [(opening, "x\n"), (opening, " "), (opening, first_closer), ("", "\n"), ("a", "\n"), ("", call)]
        {
            let repeats = 400_000 / unit.len();
            let reading = model.read([start].into_iter().chain(std::iter::repeat_n(unit, repeats)), false);
            assert!(start != opening || !reading.calls.is_empty());
        }
    }
}

/// Pieces of a specimen's turns, and the characters that the parser cares about, in any order.
fn soup(specimen: &Specimen) -> impl Strategy<Value = String> + use<> {
    let turns = [specimen.call, specimen.answer, specimen.end_after_answer, specimen.end_after_call];
    let tags = turns.iter().flat_map(|turn| turn.split_inclusive(['>', ']', '=', '\n']));
    let (opening, closing) = specimen.call.split_once('*').unwrap();
    let others = "{;};\";\\;`;\n```;\n; ;so be it;<;é;7;None".split(';').chain([opening, closing]);
    let pieces: Vec<_> = tags.chain(others).map(String::from).chain(["x".repeat(255)]).collect();
    vec(select(pieces), 0..24).prop_map(|pieces| pieces.concat())
}

fn arguments() -> impl Strategy<Value = Value> {
    let text = || {
        prop_oneof![
            "[a-z0-9<>/`{}\"\\\\é🦀. \n]{0,12}",
            select(&["02134", "3", "true", "null", "\n", "[1]"][..]).prop_map(String::from)
        ]
    };
    let more = select(vec![json!(true), json!([1.5, "a'\"", null]), json!({"a": {"b": false}})]);
    (text(), any::<i32>(), more, 0..5_usize).prop_map(|(text, count, more, length)| {
        let fields =
            [("pattern", text.into()), ("count", count.into()), ("note", Value::Null), ("more", more)];
        fields.into_iter().take(length).collect()
    })
}

/// For markup that has no spelling of null.
pub(crate) fn remove_nulls(value: &mut Value) {
    match value {
        Value::Array(items) => items.retain(|item| !item.is_null()),
        Value::Object(members) => {
            members.retain(|_, member| !member.is_null());
            members.values_mut().for_each(remove_nulls);
        }
        _ => {}
    }
}

proptest! {
    #![proptest_config(seeded(6000))]

    #[test]
    fn chunking_never_changes_a_reading_or_takes_anything_back(
        (index, output) in (0..SPECIMENS.len()).prop_flat_map(|index| (Just(index), soup(&SPECIMENS[index]))),
        cut: bool,
    ) {
        let model = &MODELS[index];
        let whole = model.read([output.as_str()], cut);
        prop_assert_eq!(model.read_ids(&model.encode(&output), false), model.read([output.as_str()], false));
        let mut parser = model.parser();
        for character in output.split_inclusive(|_| true) {
            parser.push(character);
            let so_far = parser.reading();
            prop_assert!(whole.reasoning.starts_with(&so_far.reasoning) && whole.content.starts_with(&so_far.content));
            prop_assert!(whole.calls.starts_with(&so_far.calls));
            if let Some(open) = parser.open_call() {
                prop_assert!(whole.calls[so_far.calls.len()].call.arguments.trim().starts_with(open.arguments.trim()));
            }
        }
        prop_assert!(whole.sound_calls().all(|call| call.arguments.parse::<Value>().is_ok_and(|json| json.is_object())));
        prop_assert_eq!(parser.finish(cut), whole);
    }

    #[test]
    fn a_rebuilt_turn_parses_back_to_itself(
        index in 0..SPECIMENS.len(),
        texts in vec("([a-z<|>/{}\"é.]([a-z<|>/{}\"é. \n]{0,20}[a-z.])?)?", 2),
        calls in vec((select(&["glob", "mcp.web-search"][..]), arguments()), 0..3),
    ) {
        let model = &MODELS[index];
        // That would quote the calls.
        prop_assume!(texts[1] != ">");
        // Its first call ends a turn.
        let calls = &calls[..calls.len().min(if model.specimen.family == "gpt-oss" { 1 } else { 3 })];
        let mut calls = calls.to_vec();
        if model.specimen.family == "minimax-m3" {
            calls.iter_mut().for_each(|(_, arguments)| remove_nulls(arguments));
        }
        let call = |(name, json): &(&str, Value)| ToolCall { name: name.to_string(), arguments: json.to_string(), ..ToolCall::default() };
        let message = Message {
            reasoning: Some(texts[0].clone()),
            tool_calls: calls.iter().map(call).collect(),
            ..Message::new(Role::Assistant, &texts[1])
        };
        let reading = model.read_ids(&model.rebuild(&message), false);
        let read: Vec<_> = reading.sound_calls().map(|call| (call.name.as_str(), call.arguments.parse::<Value>().unwrap())).collect();
        prop_assert_eq!(read, calls);
        prop_assert_eq!([&reading.reasoning, &reading.content], [&texts[0], &texts[1]]);
        prop_assert!(reading.repairs.is_empty(), "{:?}", reading.repairs);
    }
}
