//! How outputs are read, sound and odd. Each one is fed in every chunking and as ids.

use truetoken_codec::{Family, FaultKind, Parser, Reading, Start, ToolCall};

use crate::support::{KIMI, Turn, kimi_k2, markup, tools};

const TOOLS: [&str; 7] = ["ls", "cat", "read_file", "read_file_2", "web-search", "mcp.fs.stat", "查询"];

fn read(shorthand: &str, start: Start) -> Reading {
    Turn { output: &markup(shorthand), start, tools: &tools(&TOOLS), cut: false }
        .read_every_way(KIMI.tokenizer().unwrap())
}

/// Reasoning, content and each call, joined by ` | `. A call with a defect shows only the defect's kind.
fn summary(reading: &Reading) -> String {
    let calls = reading.calls.iter().map(|read| match read.defect {
        Some(defect) => format!("!{}", defect.kind),
        None => format!("{}{}", read.call.name, read.call.arguments),
    });
    let texts = [&reading.reasoning, &reading.content].map(|text| text.trim().to_owned());
    texts.into_iter().chain(calls).collect::<Vec<_>>().join(" | ")
}

#[track_caller]
fn check(start: Start, cases: &[(&str, &str)]) {
    for (output, expected) in cases {
        assert_eq!(summary(&read(output, start)), markup(expected), "{output}");
    }
}

#[test]
fn a_sound_turn_keeps_its_bytes_and_needs_no_repair() {
    let reading = read("\nWhy 🦀?\n</think> Look:\n«‹functions.cat:7¦{\"n\" : 1.50}›»∎", Start::Reasoning);
    assert_eq!((reading.reasoning.as_str(), reading.content.as_str()), ("\nWhy 🦀?\n", " Look:\n"));
    let call =
        ToolCall { id: "functions.cat:7".into(), name: "cat".into(), arguments: "{\"n\" : 1.50}".into() };
    assert_eq!(reading.sound_calls().collect::<Vec<_>>(), [&call]);
    assert!(reading.repairs.is_empty() && reading.saw_reasoning_marker && !reading.in_reasoning);
}

#[test]
fn padded_missing_and_doubled_markers_are_repaired() {
    for calls in [
        " « ‹ functions.ls:0 ¦ {} › » ",
        "\r\n«\r\n‹\tfunctions.ls:0\r\n¦\n{}\n›\n»\n∎\n",
        "‹functions.ls:0¦{}›",
        "‹ ls ¦{}›»",
        "«functions.ls:0¦{}›»",
        "«‹functions.ls:0 {}›»",
        "«‹functions.ls:0›»",
        "«‹functions.ls:0¦ \n›∎",
        "«1. ‹functions.ls:0¦{}›»",
        "«‹functions.ls:0¦\"{}\"›»",
    ] {
        let reading = read(&format!("r</think>{calls}"), Start::Reasoning);
        assert_eq!(summary(&reading), "r |  | ls{}", "{calls}");
        assert!(!reading.repairs.is_empty(), "{calls}");
    }
    check(
        Start::Content,
        &[
            ("««‹‹functions.ls:0¦¦{}››»»∎∎", " |  | ls{}"),
            ("<|tool_call_section_begin|>‹functions.ls:0¦{}›<|tool_call_section_end|>", " |  | ls{}"),
            ("«‹functions.ls:0¦{}›, ‹functions.cat:1¦{}›[EOS]", " |  | ls{} | cat{}"),
            ("a «‹functions.ls:0¦{}›»b «‹functions.ls:0¦{}›c", " | a b c | ls{} | ls{}"),
            ("Nothing.« »", " | Nothing."),
        ],
    );
}

#[test]
fn a_call_ends_the_reasoning() {
    check(
        Start::Reasoning,
        &[
            ("r«‹functions.ls:0¦{}›»", "r |  | ls{}"),
            ("r‹functions.ls:0¦{}›</think>", "r |  | ls{}"),
            ("r«</think>‹functions.ls:0¦{}›»", "r |  | ls{}"),
            ("r«‹functions.ls:0¦{}›»\n</think>Done, see `</think>`.", "r | Done, see `</think>`. | ls{}"),
            ("```sh\nls«‹functions.ls:0¦{}›»", "```sh\nls |  | ls{}"),
        ],
    );
}

#[test]
fn a_damaged_header_counts_only_if_one_tool_fits() {
    for (header, expected) in [
        ("functions.web-search:0", "web-search{}"),
        ("functions.mcp.fs.stat:31", "mcp.fs.stat{}"),
        ("functions.查询:0", "查询{}"),
        ("cat", "cat{}"),
        ("cat:3", "cat{}"),
        ("functions.cat:", "cat{}"),
        ("functions.cat :3", "cat{}"),
        ("functions.cat:toolu_01", "cat{}"),
        ("functions.cat.3", "cat{}"),
        ("functions-cat-3", "cat{}"),
        ("functionscat12", "cat{}"),
        ("functions_web_search_4", "web-search{}"),
        ("functionsmcpfsstat0", "mcp.fs.stat{}"),
        ("functions_read_file_2", "read_file_2{}"),
        ("functions_read_file_2_0", "read_file_2{}"),
        ("functionsreadfile20", "!tool-id"),
        ("functions.cats:0", "cats{}"),
        ("functions.cat2:0", "cat2{}"),
        ("functions.call_5d2f90ab:0", "!tool-id"),
        ("call_00003", "!tool-id"),
        ("no such tool", "!tool-id"),
        ("", "!tool-id"),
    ] {
        check(Start::Content, &[(&format!("«‹{header}¦{{}}›»"), &format!(" |  | {expected}"))]);
    }
}

#[test]
fn broken_calls_are_reported_and_never_mended() {
    check(
        Start::Content,
        &[
            ("«‹functions.ls:0¦{\"a\": 1›»", " |  | !bad-arguments"),
            ("«‹functions.ls:0¦{'a': 1}›»", " |  | !bad-arguments"),
            ("«‹functions.ls:0¦[1]›»", " |  | !bad-arguments"),
            ("«‹functions.ls:0¦{}{}›»", " |  | !bad-arguments"),
            ("«‹functions.ls:0¦{\"a\": \"b}›»", " |  | !truncation"),
            ("«‹functions.ls:0¦{}‹functions.cat:1¦{}›»", " |  | !truncation | cat{}"),
            ("Now.«∎", " | Now. | !truncation"),
            ("Now.‹functions.re", " | Now. | !truncation"),
        ],
    );
}

#[test]
fn markers_in_json_strings_are_data() {
    let arguments = r#"{"a\\": "\"›»∎</think>«‹functions.cat:1¦{}›»\\", "›": 1}"#;
    check(Start::Content, &[(&format!("«‹functions.ls:0¦{arguments}›»"), &format!(" |  | ls{arguments}"))]);
}

#[test]
fn prose_that_quotes_markers_survives_whole() {
    for prose in [
        "Write `«` first, then `‹`.",
        "A list opens with « and each call with ‹, then comes the id.",
        "The markers are «, ‹, ¦, › and ».",
        "- «\n- ‹\n- ¦\n- ›\n- »\nThat is all.",
        "«‹ are the two openers.",
        "A call starts with ‹.",
        "Put ‹ first",
        "Use ‹ then ¦ then {the JSON} then › to call.",
        "调用以‹开头",
        "Turns end with ∎ and begin with <|im_user|>, not [EOS] or <think>.",
        "Close it with </think> and go on.",
        "Like so:\n```\n«‹functions.ls:0¦{}›»\n```\nSee?",
        "a <| b <|tool_call c [EO d <<|tool_",
    ] {
        let reading = read(&format!("r</think>{prose}"), Start::Reasoning);
        assert_eq!((reading.content, reading.calls.len(), reading.repairs.len()), (markup(prose), 0, 0));
        let then_call = format!("r</think>{prose}\n\nNow I call.«‹functions.cat:0¦{{}}›»");
        check(Start::Reasoning, &[(&then_call, &format!("r | {prose}\n\nNow I call. | cat{{}}"))]);
    }
    check(Start::Reasoning, &[("I need « and ‹ here.</think>Done.", "I need « and ‹ here. | Done.")]);
}

#[test]
fn no_cut_leaks_markup_or_releases_an_open_call() {
    let output = markup("r</think>«‹functions.ls:0¦{\"a\": 1}›‹functions.cat:1¦{}›»");
    let first_marker = output.find("<|").unwrap();
    for end in first_marker + "<|t".len()..=output.len() {
        let turn = Turn { output: &output[..end], start: Start::Reasoning, tools: &[], cut: true };
        let reading = turn.read([turn.output]);
        assert_eq!((reading.reasoning.as_str(), reading.content.as_str()), ("r", ""), "{}", &output[..end]);
        assert_eq!(reading.sound_calls().count(), output[..end].matches("<|tool_call_end|>").count());
    }
}

#[test]
fn the_start_decides_what_unmarked_text_is() {
    check(Start::Reasoning, &[("a", "a | "), ("<think>a</think>b", "a | b"), ("a</think> ∎", "a | ")]);
    check(
        Start::Content,
        &[("a", " | a"), ("\n<think>a</think>b", "a | b"), ("a</think>b", " | a</think>b")],
    );
    check(Start::Unknown, &[("a", " | a"), ("a</think>b", "a | b"), ("a«‹ls¦{}›»", "a |  | ls{}")]);
    check(Start::LikelyContent, &[("a", " | a"), ("a</think>b", " | ab")]);
}

#[test]
fn what_follows_the_end_of_the_turn_is_dropped() {
    let reading = read("Done.∎<|im_user|>user<|im_middle|>«‹functions.ls:0¦{}›»", Start::Content);
    assert_eq!(summary(&reading), " | Done.");
    assert_eq!(reading.repairs[0].kind, FaultKind::MarkersLeak);
}

#[test]
fn among_ids_a_spelled_marker_is_a_quotation() {
    let tokenizer = KIMI.tokenizer().unwrap();
    let quoted = markup("a</think>«‹functions.ls:0¦{}›»");
    let ids = [tokenizer.encode_text(&quoted).unwrap(), tokenizer.encode("</think>b").unwrap()].concat();
    let reading =
        Turn { output: "", start: Start::Reasoning, tools: &[], cut: false }.read_ids(&ids, tokenizer);
    assert_eq!(summary(&reading), format!("{quoted} | b"));
}

#[test]
fn a_broken_call_says_where_to_sample_it_again() {
    let tokenizer = KIMI.tokenizer().unwrap();
    let ids = tokenizer.encode(&markup("r</think>«‹functions.ls:0¦{}›‹functions.ls:1¦{›»")).unwrap();
    let mut parser = Parser::new(kimi_k2(), Start::Reasoning, &tools(&TOOLS));
    parser.push_ids(&ids, tokenizer).unwrap();
    assert!(parser.push_ids(&[u32::MAX], tokenizer).unwrap_err().is_callers_fault());
    let kept = &ids[..parser.finish(false).calls[1].restart_at];
    assert_eq!(tokenizer.decode(kept).unwrap(), markup("r</think>«‹functions.ls:0¦{}›‹"));
}

#[test]
fn markup_for_recovery_leads_on_from_where_the_output_stands() {
    for (output, to_call) in
        [("r", "</think>«‹"), ("r</think>", "«‹"), ("r</think>«", "‹"), ("r</think>«‹", "")]
    {
        let mut parser = Parser::new(kimi_k2(), Start::Reasoning, &tools(&TOOLS));
        parser.push(&markup(output));
        assert_eq!(parser.markup_to_answer(), if output == "r" { "</think>" } else { "" });
        assert_eq!(parser.markup_to_call(None), markup(to_call));
        parser.push(&parser.markup_to_call(Some(("ls", 4))));
        parser.push(parser.markup_to_end_call());
        assert_eq!(summary(&parser.finish(false)), "r |  | ls{}");
    }
}

#[test]
fn a_servers_own_fields_and_calls_are_checked_and_not_doubled() {
    let call = |id: &str, name: &str, arguments: &str| ToolCall {
        id: id.into(),
        name: name.into(),
        arguments: arguments.into(),
    };
    let mut parser = Parser::new(kimi_k2(), Start::Unknown, &tools(&TOOLS));
    parser.push_reasoning(&markup("r«‹functions.cat:0¦{\"a\":1,"));
    parser.push(&markup("\"b\":2}›‹functions.ls:1¦{}›»Done."));
    let parsed = [
        call("x", "cat", r#"{"b": 2, "a": 1}"#),
        call("functions.web-search:1", "search", ""),
        call("y", "cat", "{"),
    ];
    let reading = parser.finish_with_calls(false, parsed);
    assert_eq!(
        summary(&reading),
        r#"r | Done. | cat{"b": 2, "a": 1} | web-search{} | !bad-arguments | ls{}"#
    );
}

#[test]
fn a_plain_model_streams_all_it_writes_as_content() {
    for start in [Start::Reasoning, Start::Content, Start::Unknown] {
        let mut parser = Parser::new(Family::PLAIN, start, &[]);
        parser.push("a</think>b <");
        assert_eq!(parser.reading().content, "a</think>b <");
    }
}

#[test]
fn names_suggest_a_family_and_whether_it_thinks() {
    for (name, thinks) in [
        ("moonshotai/Kimi-K2.5", true),
        ("kimi-k2-thinking", true),
        ("Kimi-K2-Instruct-0905", false),
        ("moonshotai/kimi-k2", false),
    ] {
        assert_eq!(Family::of_model_name(name), kimi_k2());
        assert_eq!(kimi_k2().thinks_by_default(name), thinks, "{name}");
    }
    for name in ["moonshotai/Kimi-VL-A3B", "LLM360/K2"] {
        assert_eq!(Family::of_model_name(name), Family::PLAIN);
    }
}
