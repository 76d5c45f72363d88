//! The streaming parser, in every family. Chunking never changes a reading, a reading only grows, ids read as their
//! text does, a sound call is a JSON object, and a value comes out as it was written.

#![no_main]

use std::sync::LazyLock;

use libfuzzer_sys::arbitrary::{Result, Unstructured};
use libfuzzer_sys::fuzz_target;
use serde_json::{Value, json};
use truetoken_codec::{Codec, Family, Parser, Reading, Start, Tokenizer, Tool};
use truetoken_fuzz::{chunks, text};
use truetoken_testkit::{SPECIMENS, toy_kimi, toy_plain};

const KIMI_CALL: &str = "Plan.</think><|tool_calls_section_begin|><|tool_call_begin|>functions.glob:0\
    <|tool_call_argument_begin|>{\"pattern\": \"*\"}<|tool_call_end|><|tool_calls_section_end|>";
const WORDS: [&str; 16] = [
    "<think>",
    "</think>",
    "glob",
    "pattern",
    "count",
    "{}",
    "{\"a\": [",
    "]}",
    "\\\"",
    "\n```",
    "\n\n",
    "é",
    "🦀",
    "12",
    "null",
    "Hi.",
];
const STARTS: [Start; 4] = [Start::Reasoning, Start::Content, Start::LikelyContent, Start::Unknown];

struct Model {
    family: Family,
    tokenizer: Tokenizer,
    /// A sound turn that calls `glob` with the pattern `*`.
    call: &'static str,
    /// Its turns: whole, up to each place where a marker may begin or end, and from each such place to the next.
    words: Vec<&'static str>,
}

static MODELS: LazyLock<Vec<Model>> = LazyLock::new(|| {
    let own = [(toy_kimi(), [KIMI_CALL, "<|im_end|>", ""]), (toy_plain(), ["", "<|im_end|>", ""])];
    let others = SPECIMENS.iter().map(|it| (it.toy(), [it.call, it.answer, it.end_after_call]));
    let models = own.into_iter().chain(others).map(|(folder, turns)| {
        let mut words = WORDS.to_vec();
        for turn in turns {
            let is_edge =
                |&at: &usize| turn[at..].starts_with('<') || turn[..at].ends_with('>') || at == turn.len();
            let edges =
                Vec::from_iter((1..=turn.len()).filter(|&at| turn.is_char_boundary(at)).filter(is_edge));
            words.extend(edges.windows(2).map(|edge| &turn[edge[0]..edge[1]]));
            words.extend(edges.iter().flat_map(|&at| [&turn[..at], &turn[at..]]));
        }
        Model {
            family: Codec::open(folder.path(), None).unwrap().family(),
            tokenizer: Tokenizer::open(folder.path()).unwrap(),
            call: turns[0],
            words,
        }
    });
    let models = Vec::from_iter(models);
    assert!(Family::all().all(|family| models.iter().any(|model| model.family.name() == family.name())));
    models
});

static TOOLS: LazyLock<[Tool; 2]> = LazyLock::new(|| {
    let properties = json!({"pattern": {"type": "string"}, "count": {"type": ["integer", "array", "null"]}});
    ["glob", "glob.all"].map(|name| {
        Tool::new(
            json!({"type": "function", "function": {"name": name, "parameters": {"properties": properties}}}),
        )
        .unwrap()
    })
});

struct Turn<'a> {
    family: Family,
    start: Start,
    tools: &'a [Tool],
    cut: bool,
}

impl Turn<'_> {
    /// Reads `pieces`, and checks that nothing which could have been shown on the way is taken back.
    fn read<T>(&self, pieces: impl IntoIterator<Item = T>, push: impl Fn(&mut Parser, T)) -> Reading {
        let (mut parser, mut shown) = (Parser::new(self.family, self.start, self.tools), Reading::default());
        let mut open_calls = Vec::new();
        for piece in pieces {
            push(&mut parser, piece);
            assert_grew(&shown, parser.reading());
            shown = parser.reading().clone();
            open_calls.extend(parser.open_call().map(|call| (shown.calls.len(), call.arguments.clone())));
        }
        let reading = parser.finish(self.cut);
        assert_grew(&shown, &reading);
        for (place, begun) in open_calls.iter().filter(|(_, begun)| begun.trim_start().starts_with('{')) {
            let sound = reading.calls.get(*place).filter(|call| call.defect.is_none());
            assert!(
                sound.is_none_or(|sound| sound.call.arguments.starts_with(begun.trim())),
                "{begun:?} {reading:?}"
            );
        }
        for call in reading.sound_calls() {
            assert!(call.arguments.starts_with('{'), "{call:?}");
            // Unlike a `Value`, this takes all that JSON allows, such as 1e999.
            serde_json::from_str::<&serde_json::value::RawValue>(&call.arguments).unwrap();
        }
        reading
    }
}

fn assert_grew(before: &Reading, after: &Reading) {
    let has_grown = after.reasoning.starts_with(&before.reasoning)
        && after.content.starts_with(&before.content)
        && after.calls.starts_with(&before.calls);
    assert!(has_grown, "{before:?} became {after:?}");
}

fn any_output(input: &mut Unstructured, model: &Model) -> Result<()> {
    let turn = Turn {
        // Some families come in two layouts.
        family: if input.ratio(1, 8)? { model.family.for_model_name("glm-4.5") } else { model.family },
        start: *input.choose(&STARTS)?,
        tools: &TOOLS[..input.int_in_range(0..=2)?],
        cut: input.arbitrary()?,
    };
    let sizes: [u8; 3] = input.arbitrary()?;
    let output = text(input, &model.words, 255)?;
    let reasoning_field = text(input, &model.words, 8)?;
    let case = || format!("{} {:?} {reasoning_field:?} {output:?}", turn.family.name(), turn.start);

    let push = |parser: &mut Parser, (is_reasoning, text)| match is_reasoning {
        true => parser.push_reasoning(text),
        false => parser.push(text),
    };
    let fields = [(true, &*reasoning_field), (false, &*output)];
    let whole = turn.read(fields, push);
    for sizes in [sizes, [0; 3]] {
        let pieces =
            fields.iter().flat_map(|&(field, text)| chunks(text, sizes).map(move |chunk| (field, chunk)));
        assert_eq!(turn.read(pieces, push), whole, "{}", case());
    }

    let ids = model.tokenizer.encode(&output).unwrap();
    let push_ids = |parser: &mut Parser, ids| parser.push_ids(ids, &model.tokenizer).unwrap();
    let mut from_ids = turn.read([&ids[..]], push_ids);
    assert_eq!(turn.read(ids.chunks(1), push_ids), from_ids, "{}", case());
    // Among ids, a control token that the family does not know is skipped, and a limit cuts no marker in two.
    let is_known = |&id: &u32| {
        !model.tokenizer.is_marker(id) || model.call.contains(&model.tokenizer.decode(&[id]).unwrap())
    };
    if reasoning_field.is_empty() && !turn.cut && ids.iter().all(is_known) {
        from_ids.calls.iter_mut().for_each(|call| call.restart_at = 0);
        assert_eq!(from_ids, whole, "{}", case());
    }
    Ok(())
}

fn any_value(input: &mut Unstructured, model: &Model) -> Result<()> {
    let sizes = input.arbitrary()?;
    let mut value = text(input, &model.words, 64)?;
    let output = if model.call.contains("\"*\"") {
        model.call.replace("\"*\"", &json!(value).to_string())
    } else {
        // These families write a value as it is, so it cannot hold their markup.
        value = value.replace(['<', '[', ']'], "");
        model.call.replace('*', &value)
    };
    let start = if model.call.starts_with("Plan.") { Start::Reasoning } else { Start::Content };
    let turn = Turn { family: model.family, start, tools: &*TOOLS, cut: false };
    let reading = turn.read(chunks(&output, sizes), Parser::push);
    let arguments = reading.sound_calls().map(|call| serde_json::from_str::<Value>(&call.arguments).unwrap());
    assert_eq!(Vec::from_iter(arguments), [json!({"pattern": value})], "{output:?} gave {reading:?}");
    Ok(())
}

fn run(input: &mut Unstructured) -> Result<()> {
    let model = input.choose(&MODELS)?;
    if model.family.has_calls() && input.ratio(1, 8)? {
        any_value(input, model)
    } else {
        any_output(input, model)
    }
}

fuzz_target!(|bytes: &[u8]| {
    _ = run(&mut Unstructured::new(bytes));
});
