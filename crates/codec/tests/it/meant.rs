//! Only calls that the model meant are delivered, in every family.

use std::{fs, sync::LazyLock};

use proptest::{collection::vec, prelude::*, sample::select};
use serde_json::{Value, json};
use truetoken_codec::{
    Circumstances, Codec, FaultKind, Message, Parser, Reading, Role, Start, Tool, ToolCall,
};
use truetoken_testkit::{SPECIMENS, shared_data};

use crate::{
    families::{MODELS, TOOLS},
    support::{KIMI, markers_in, seeded},
};

/// Ways to quote `@`, each of which ends its paragraph.
const QUOTATIONS: [&str; 14] = [
    "Write `@` for that.",
    "Write `` @ `` for that.",
    "The ` key. Write `@` for that.",
    "Like so:\n```xml\n@\n```",
    "Like so:\n~~~\n@\n~~~",
    "Like so: ```xml\n@\n```",
    "Like so:\n```\n@```",
    "````md\n```\n@\n```\n````",
    "```md\n```xml\n@\n```\n```",
    "1. First:\n   ```\n   @\n   ```",
    "- ~~~\n  @\n  ~~~",
    "The log says:\n\n> @",
    "- > It wrote @",
    "Like so:\n\n    @",
];
const PLAIN_TEXTS: [&str; 4] = ["So be it.", "A stray ` mark.", "Use `ls` here.", "- a\n    - b"];

/// Writes turns in one family's markup.
struct Writer {
    codec: &'static Codec,
    start: Start,
    end_of_reasoning: &'static str,
}

static WRITERS: LazyLock<Vec<Writer>> = LazyLock::new(|| {
    let others = MODELS.iter().map(|model| Writer {
        codec: &model.codec,
        start: model.start,
        end_of_reasoning: model.specimen.end_of_reasoning,
    });
    others.chain([Writer { codec: &KIMI, start: Start::Reasoning, end_of_reasoning: "</think>" }]).collect()
});

impl Writer {
    fn turn(&self, reasoning: &str, content: &str, pattern: Option<&str>) -> String {
        // Rebuilding would take markup in the texts for a leak, so they go in afterwards.
        let message = Message {
            reasoning: Some("§".into()),
            tool_calls: Vec::from_iter(pattern.map(glob)),
            ..Message::new(Role::Assistant, if content.is_empty() { "" } else { "¶" })
        };
        let circumstances = Circumstances { start: self.start, stopped: true, earlier_calls: 0 };
        let ids = self.codec.rebuild(&message, circumstances).unwrap();
        self.codec.tokenizer().unwrap().decode(&ids).unwrap().replace('§', reasoning).replace('¶', content)
    }

    /// A call's markup alone.
    fn call(&self, pattern: &str) -> String {
        let turn = self.turn("Plan.", "Hi.", Some(pattern));
        let markup = turn.split_once("Hi.").unwrap().1;
        let markup = markup.trim_start_matches("<|close|>response<|sep|>").trim_start_matches("<|end|>");
        let mut ends = markers_in(self.codec.end_ids(), self.codec);
        ends.retain(|end| end != "<|call|>");
        ends.push("<|close|>message<|sep|>".into());
        ends.iter().fold(markup, |markup, end| markup.trim_end_matches(end)).trim().into()
    }

    fn parser(&self) -> Parser {
        Parser::new(self.codec.family(), self.start, &TOOLS)
    }

    fn read(&self, output: &str) -> Reading {
        read_every_way(self.codec, self.start, &TOOLS, output)
    }
}

fn glob(pattern: &str) -> ToolCall {
    ToolCall {
        name: "glob".into(),
        arguments: json!({"pattern": pattern}).to_string(),
        ..ToolCall::default()
    }
}

/// The reading, once it has come out the same whole, by characters and as ids, with nothing shown too early.
pub(crate) fn read_every_way(codec: &Codec, start: Start, tools: &[Tool], output: &str) -> Reading {
    let mut parser = Parser::new(codec.family(), start, tools);
    parser.push(output);
    let whole = parser.finish(false);

    let mut parser = Parser::new(codec.family(), start, tools);
    for character in output.split_inclusive(|_| true) {
        parser.push(character);
        let so_far = parser.reading();
        assert!(whole.reasoning.starts_with(&so_far.reasoning) && whole.content.starts_with(&so_far.content));
        assert!(whole.calls.starts_with(&so_far.calls), "{output}");
        if let Some(open) = parser.open_call() {
            let call = &whole.calls[so_far.calls.len()].call;
            assert!(call.arguments.trim().starts_with(open.arguments.trim()), "{output}");
        }
    }
    assert_eq!(parser.finish(false), whole, "by characters: {output}");

    let tokenizer = codec.tokenizer().unwrap();
    let mut parser = Parser::new(codec.family(), start, tools);
    parser.push_ids(&tokenizer.encode(output).unwrap(), tokenizer).unwrap();
    let mut by_ids = parser.finish(false);
    by_ids.calls.iter_mut().for_each(|call| call.restart_at = 0);
    assert_eq!(by_ids, whole, "as ids: {output}");
    whole
}

/// The sound calls, in the form that the cases give them.
pub(crate) fn arguments_of_calls(reading: &Reading) -> Vec<Value> {
    let calls = reading.sound_calls();
    calls
        .map(|call| json!({"name": call.name, "arguments": call.arguments.parse::<Value>().unwrap()}))
        .collect()
}

fn patterns(reading: &Reading) -> Vec<Value> {
    reading.sound_calls().map(|call| call.arguments.parse::<Value>().unwrap()["pattern"].take()).collect()
}

#[test]
#[ignore = "needs TRUETOKEN_DATA"]
fn unsure_outputs_read_right_however_they_arrive() {
    let cases = fs::read_to_string(shared_data().join("cases/unsure-outputs.jsonl")).unwrap();
    assert!(!cases.is_empty());
    for line in cases.lines() {
        let case: Value = line.parse().unwrap();
        let name = &case["name"];
        let expected = &case["expect"];
        let codec =
            WRITERS.iter().find(|writer| case["family"] == writer.codec.family().name()).unwrap().codec;
        let tools: Vec<_> = case["tools"].as_array().unwrap().iter().cloned().filter_map(Tool::new).collect();
        let start = if case["thinking"] == true { Start::Reasoning } else { Start::Content };
        let output = case["output"].as_str().unwrap();
        let reading = read_every_way(codec, start, &tools, output);
        for (at, _) in output.char_indices() {
            let mut parser = Parser::new(codec.family(), start, &tools);
            parser.push(&output[..at]);
            parser.push(&output[at..]);
            assert_eq!(parser.finish(false), reading, "{name} split at {at}");
        }

        match expected["reasoning_has"].as_str() {
            Some(part) => assert!(reading.reasoning.contains(part), "{name}: {reading:?}"),
            None => assert_eq!(reading.reasoning.trim(), expected["reasoning"], "{name}"),
        }
        assert_eq!(reading.content.trim(), expected["content"], "{name}");
        let calls = arguments_of_calls(&reading);
        if calls.len() < reading.calls.len() {
            assert!(case["or_none"] == true && calls.is_empty(), "{name}: {reading:?}");
        } else {
            assert_eq!(json!(calls), expected["tool_calls"], "{name}");
            let counted = [FaultKind::BadArguments, FaultKind::ToolId, FaultKind::Truncation];
            assert!(!reading.repairs.iter().any(|repair| counted.contains(&repair.kind)), "{name}");
        }
    }
}

#[test]
fn a_sketch_that_is_never_closed_is_reasoning() {
    for writer in &*WRITERS {
        let call = writer.call("rm *");
        let reasoning = format!("Maybe {} but no.", &call[..call.find('*').unwrap()]);
        for pattern in [None, Some("ls")] {
            let reading = writer.read(&writer.turn(&reasoning, "Hi.", pattern));
            assert_eq!([&reading.reasoning, &reading.content], [&reasoning, "Hi."]);
            assert_eq!(patterns(&reading), Vec::from_iter(pattern));
        }
    }
}

#[test]
fn a_fence_that_never_closes_quotes_nothing() {
    let file = "# Title\n```\ncode\n```\n";
    for writer in &*WRITERS {
        for reasoning in ["Plan.", "```\nPlan.", "A ` mark.", "> Plan."] {
            for content in ["```sh\nls", "A ` mark.", "> Said.", "```py\nx\n```\nDone."] {
                let output = writer.turn(reasoning, content, Some(file));
                let reading = writer.read(&output);
                assert_eq!([&reading.reasoning, &reading.content], [reasoning, content], "{output}");
                assert_eq!(patterns(&reading), [file], "{output}");
            }
        }
    }
}

#[test]
fn placeholders_and_markup_without_tools_are_text() {
    for writer in &*WRITERS {
        let sentence = format!("It is written {} in general.", writer.call("x").replace("glob", "NAME"));
        let reading = writer.read(&writer.turn("Plan.", &sentence, None));
        assert_eq!(reading.content, sentence);
        assert!(reading.calls.is_empty() && reading.repairs.is_empty());

        let output = writer.turn("Plan.", "", Some("x"));
        let reading = read_every_way(writer.codec, writer.start, &[], &output);
        assert_eq!(reading.content.trim(), writer.call("x"));
        assert!(reading.calls.is_empty());
    }
}

#[test]
fn a_call_that_ends_the_reasoning_and_is_written_again_runs_once() {
    for writer in WRITERS.iter().filter(|writer| writer.codec.family().name() != "gpt-oss") {
        let output = writer.turn(&format!("Plan.\n{}", writer.call("x")), "", Some("x"));
        assert_eq!(patterns(&writer.read(&output)), ["x"], "{output}");
    }
}

#[test]
fn a_value_that_quotes_the_end_of_its_call_is_never_cut() {
    // In JSON, a value cannot end before its string does.
    for model in MODELS.iter().filter(|model| !model.specimen.call.contains("\"*\"")) {
        let (opening, closing) = model.specimen.call.split_once('*').unwrap();
        let output = format!("{opening}It ends with {closing} as a rule.{closing}");
        assert_eq!(model.summary(&output), "Plan. |  | !bad-arguments", "{output}");

        let writer = WRITERS.iter().find(|writer| std::ptr::eq(writer.codec, &model.codec)).unwrap();
        let example = writer.call("rm");
        for rest in [example.clone(), format!("{example}\nas a rule."), format!("{example}\n{example}")] {
            let output = format!("{opening}It ends with {closing}{rest}{closing}");
            let reading = writer.read(&output);
            assert!(!reading.calls.is_empty() && patterns(&reading).is_empty(), "{output}: {reading:?}");
        }
        assert_eq!(patterns(&writer.read(&format!("{opening}ls{closing}{example}"))), ["ls", "rm"]);
    }
}

#[test]
fn a_sketch_before_a_late_end_of_reasoning_is_no_call() {
    for writer in &*WRITERS {
        let read = |output: &str| read_every_way(writer.codec, Start::LikelyContent, &TOOLS, output);
        let sketch = writer.call("rm");
        for reasoning in [format!("Maybe {sketch} but no."), format!("First:\n{sketch}\nNo.")] {
            let output = writer.turn(&reasoning, "", Some("ls"));
            assert_eq!(patterns(&read(&output)), ["ls"], "{output}");
        }
        // Without that marker, the server has only left a call in its content.
        assert_eq!(patterns(&read(&format!("On it.\n{sketch}\nDone."))), ["rm"], "{sketch}");
    }
}

#[test]
fn a_servers_right_reading_stands() {
    for writer in &*WRITERS {
        let sketch = format!("Maybe {}", writer.call("rm"));
        let undeclared = ToolCall { name: "other".into(), id: "x".into(), ..glob("ls") };
        for (reasoning, content, calls) in [
            (format!("{sketch} but no."), String::new(), vec![]),
            (sketch.clone(), "Hi.".into(), vec![]),
            (sketch.clone(), String::new(), vec![undeclared]),
            (sketch.replace("rm", "rm\u{0}").split('\u{0}').next().unwrap().into(), "Hi.".into(), vec![]),
            ("Plan.".into(), format!("Write `{}` there.", writer.call("rm")), vec![]),
        ] {
            let mut parser = Parser::new(writer.codec.family(), Start::Unknown, &TOOLS);
            parser.push_reasoning(&reasoning);
            parser.push(&content);
            assert!(parser.open_call().is_none() && parser.reading().calls.is_empty());
            let reading = parser.finish_with_calls(false, calls.clone());
            assert_eq!([&reading.reasoning, &reading.content], [&reasoning, &content]);
            assert_eq!(Vec::from_iter(reading.calls.iter().map(|read| read.call.clone())), calls);
            assert!(reading.repairs.is_empty() && reading.sound_calls().count() == calls.len());
        }
        let mut parser = writer.parser();
        parser.push_reasoning(&sketch);
        parser.push("\n");
        parser.push_reasoning(" No.");
        assert_eq!(parser.finish(false).reasoning, format!("{sketch} No."));
        // With nothing after it, the server has left a call in the reasoning.
        let mut parser = Parser::new(writer.codec.family(), Start::Unknown, &TOOLS);
        parser.push_reasoning(&sketch);
        parser.push("\n");
        assert_eq!(patterns(&parser.finish(false)), ["rm"]);
    }
}

#[test]
fn a_sketch_is_reasoning_even_if_nobody_knows_how_the_turn_began() {
    for writer in &*WRITERS {
        let output = writer.turn(&format!("Maybe {} but no.", writer.call("rm")), "", Some("ls"));
        assert_eq!(patterns(&read_every_way(writer.codec, Start::Unknown, &TOOLS, &output)), ["ls"]);
    }
}

#[test]
fn only_an_expected_call_is_steered() {
    for writer in &*WRITERS {
        let turn = writer.turn("Plan.", "Hi.", None);
        let in_reasoning = &turn[..turn.find("Plan.").unwrap()];
        let in_answer = &turn[..turn.find("Hi.").unwrap()];
        let call = writer.call("rm");
        for (lead, text) in
            [(in_reasoning, "Maybe\n"), (in_answer, "```\n"), (in_answer, "> "), (in_answer, "Say `")]
        {
            let mut parser = writer.parser();
            parser.push(&[lead, text].concat());
            for character in call.split_inclusive(|_| true) {
                parser.push(character);
                assert!(!parser.is_calling() && parser.guide(|_| true).is_none(), "{text}{call}");
            }

            let mut parser = writer.parser();
            parser.push(&[lead, text].concat());
            parser.expect_call();
            parser.push(&parser.markup_to_call(Some(("glob", 0))));
            assert!(parser.guide(|_| true).is_some(), "{text} {:?}", writer.codec.family());
        }
    }
}

#[test]
fn a_schemas_branch_follows_from_the_arguments_before() {
    let branches = json!([
        {"properties": {"by": {"const": "code"}, "value": {"allOf": [{"title": "Code"}, {"type": "string"}]}}},
        {"properties": {"by": {"const": "age"}, "value": {"type": "integer"}}},
        {"$ref": "#"},
    ]);
    let tool = Tool::new(json!({"function": {"name": "f", "parameters": {"oneOf": branches}}})).unwrap();
    for (by, value) in [("code", json!("42")), ("age", json!(42))] {
        let mut parser = Parser::new("glm".parse().unwrap(), Start::Content, std::slice::from_ref(&tool));
        parser.push(&format!("<tool_call>f<arg_key>by</arg_key><arg_value>{by}</arg_value>"));
        parser.push("<arg_key>value</arg_key><arg_value>42</arg_value></tool_call>");
        assert_eq!(parser.finish(false).calls[0].call.arguments.parse::<Value>().unwrap()["value"], value);
    }
}

#[test]
fn markers_in_doubt_cost_linear_time() {
    let writer = WRITERS.last().unwrap();
    let opened = writer.call("*").split('*').next().unwrap().to_owned();
    for unit in ["```\n</think>\n```\n".to_owned(), format!("`{opened}` "), format!("{opened}\\\" ")] {
        let mut parser = writer.parser();
        parser.push(&unit.repeat(600_000 / unit.len()));
        assert_eq!(parser.finish(false).sound_calls().count(), 0);
    }
}

/// Paragraphs, in which `@` stands for markup.
fn paragraphs(more: &[&'static str]) -> impl Strategy<Value = String> + use<> {
    let forms = [&QUOTATIONS[..], &PLAIN_TEXTS, more].concat();
    vec(select(forms), 1..4).prop_map(|paragraphs| paragraphs.join("\n\n"))
}

proptest! {
    #![proptest_config(seeded(1600))]

    #[test]
    fn markup_in_reasoning_quotations_or_arguments_never_yields_what_was_not_meant(
        index in 0..=SPECIMENS.len(),
        reasoning in paragraphs(&["Maybe @ but no.", "First:\n@\nNo.", "It ends at `%`.", "```\n%\n```"]),
        content in paragraphs(&["It ends at `%`."]),
        file in proptest::option::of(paragraphs(&["@", "It ends at %."])),
    ) {
        let writer = &WRITERS[index];
        let [reasoning, content, pattern] = [reasoning, content, file.clone().unwrap_or_default()]
            .map(|text| text.replace('@', &writer.call("rm")).replace('%', writer.end_of_reasoning));
        let pattern = file.map(|_| pattern);
        // A call that adjoined quoted markup would be one more of the calls there.
        let content = if pattern.is_some() { content + "\n\nNow." } else { content };
        let output = writer.turn(&reasoning, &content, pattern.as_deref());
        let reading = writer.read(&output);
        prop_assert_eq!(patterns(&reading), Vec::from_iter(pattern), "{}", output);
        prop_assert_eq!([&reading.reasoning, &reading.content], [&reasoning, &content]);
        prop_assert!(reading.calls.len() <= 1 && reading.repairs.is_empty(), "{:?}", reading);
    }
}
