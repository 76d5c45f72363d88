//! What is particular to each way of writing calls: elements, trees, literals, envelopes and messages.

use serde_json::json;
use truetoken_codec::{Guide, Parser, Start, Tool};

use crate::families::Model;

#[track_caller]
fn check(family: &str, cases: &[(&str, &str)]) {
    for (output, expected) in cases {
        assert_eq!(Model::of(family).summary(output), *expected, "{output}");
    }
}

#[test]
fn untyped_values_take_their_type_from_the_schema() {
    for (key, value, expected) in [
        ("pattern", "02134", r#""02134""#),
        ("pattern", "3", r#""3""#),
        ("pattern", "{\"a\": null}", r#""{\"a\": null}""#),
        ("pattern", "\n a \n", r#""\n a \n""#),
        ("pattern", "", r#""""#),
        ("zip", "12134", r#""12134""#),
        ("mode", "1", r#""1""#),
        ("count", " 30", "30"),
        ("count", "02134", r#""02134""#),
        ("note", "None", "null"),
        ("note", "None at all", r#""None at all""#),
        ("note", "7", r#""7""#),
        ("more", "True", "true"),
        ("more", "[1.50,  2]", "[1.50,  2]"),
        ("more", r#"['it\'s "None"', None]"#, r#"["it's \"None\"", null]"#),
        ("more", "[1, 2", r#""[1, 2""#),
        ("undeclared", "3", "3"),
        ("undeclared", "\"a\"", r#""\"a\"""#),
    ] {
        for family in ["qwen3-xml", "glm", "minimax-m2", "mimo", "hy4"] {
            let model = Model::of(family);
            let output = model.specimen.call.replace("pattern", key).replace('*', value);
            assert_eq!(
                model.summary(&output),
                format!("Plan. |  | glob{{\"{key}\": {expected}}}"),
                "{output}"
            );
        }
    }
}

#[test]
fn a_type_in_the_tag_outranks_the_schema() {
    for (family, typed, untyped) in
        [("deepseek-dsml", "\"true\"", "\"false\""), ("kimi-k3", "\"string\"", "\"number\"")]
    {
        let (model, call) = (Model::of(family), Model::of(family).specimen.call.replace('*', "3"));
        assert_eq!(model.summary(&call.replace("pattern", "count")), r#"Plan. |  | glob{"count": "3"}"#);
        assert_eq!(model.summary(&call.replace(typed, untyped)), r#"Plan. |  | glob{"pattern": 3}"#);
    }
}

#[test]
fn a_value_may_hold_markup_and_even_its_own_closing_tag() {
    for family in ["qwen3-xml", "glm", "minimax-m2", "deepseek-dsml", "kimi-k3", "mimo", "hy4"] {
        let model = Model::of(family);
        let (opening, closing) = model.specimen.call.split_once('*').unwrap();
        let closer = closing.split_inclusive("<|sep|>").next().unwrap();
        let closer = if family == "kimi-k3" { closer } else { closing.split_inclusive('>').next().unwrap() };
        // These could as well be a call that was begun again, and a tag that was closed twice.
        for value in [opening.into(), format!("a{closer}")] {
            let summary = model.summary(&format!("{opening}{value}{closing}"));
            assert!(summary.starts_with("Plan. |  | !"), "{summary}");
        }
        let whole_call = format!("See:\n{}\nThat is all.", model.specimen.call);
        for value in [whole_call, format!("a{closer} b"), format!("a{closer}<parameter>")] {
            let expected = format!("Plan. |  | glob{{\"pattern\": {}}}", json!(value));
            assert_eq!(model.summary(&format!("{opening}{value}{closing}")), expected);
        }
    }
}

#[test]
fn a_string_value_is_shown_as_it_is_written() {
    for (family, key) in [
        ("qwen3-xml", "pattern"),
        ("glm", "note"),
        ("kimi-k3", "pattern"),
        ("qwen3", "pattern"),
        ("minimax-m3", "pattern"),
        ("gemma-4", "pattern"),
        ("mistral", "pattern"),
    ] {
        let model = Model::of(family);
        let mut parser = model.parser();
        parser.push(&(model.specimen.call.split('*').next().unwrap().replace("pattern", key) + "no end yet"));
        let call = parser.open_call().unwrap();
        assert_eq!([&call.name, &call.arguments], ["glob", &format!("{{\"{key}\": \"no end yet")]);
    }
}

#[test]
fn sound_calls_in_unusual_markup_are_read() {
    const CALLED: &str = r#"r |  | glob{"count": 1}"#;
    check(
        "qwen3-xml",
        &[
            ("r</think><function=glob><parameter=count>1</parameter></function></tool_call>", CALLED),
            (
                "r</think><tool_call>\n{\"name\": \"glob\", \"arguments\": {\"count\": 1}}\n</tool_call>",
                CALLED,
            ),
            ("r</think>a\n\n<tool_call>\n<function=glob>\n</function>\n</tool_call>\nb", "r | a\nb | glob{}"),
            ("r</think><tool_call>\n<function=glob>\nls\n</function>\n</tool_call>", "r |  | !tool-id"),
        ],
    );
    check(
        "glm",
        &[(
            "r</think>\n<tool_call>glob\n<arg_key>count</arg_key>\n<arg_value>1</arg_value>\n</tool_call>",
            CALLED,
        )],
    );
    check(
        "minimax-m2",
        &[("r</think><invoke name=glob><parameter name='count'>1</parameter></invoke>", CALLED)],
    );
    check(
        "deepseek-dsml",
        &[(
            "r</think><｜DSML｜function_calls><｜DSML｜invoke name=\"glob\">\n{\"count\": 1}\n</｜DSML｜invoke>",
            CALLED,
        )],
    );
    let json = "r<|open|>tools<|sep|><|open|>call tool=\"glob\" index=\"1\"<|sep|><|open|>json type=\"object\"<|sep|>\
                {\"count\": 1}<|close|>json<|sep|><|close|>call<|sep|>";
    check("kimi-k3", &[(json, CALLED)]);
}

#[test]
fn an_envelope_keeps_the_bytes_of_its_arguments() {
    for (envelope, expected) in [
        (r#"{"arguments" : {"a" :1.50, "name": "}"} , "name":"glob"}"#, r#"glob{"a" :1.50, "name": "}"}"#),
        (r#"{"name": "glob", "parameters": {"a": "</tool_call>"}}"#, r#"glob{"a": "</tool_call>"}"#),
        (r#"{"name": "glob", "arguments": "{\"a\": 1}"}"#, r#"glob{"a": 1}"#),
        (r#"{"name": "glob"}"#, "glob{}"),
        (r#"{"name": "glob", "pattern": "*"}"#, "!bad-arguments"),
        (r#"{"name": "glob", "arguments": {}}}"#, "!bad-arguments"),
        (r#"{"name": "glob", "arguments": {}, "arguments": {}}"#, "!bad-arguments"),
        (r#"{"arguments": {}}"#, "!tool-id"),
        ("glob(pattern='*')", "!tool-id"),
    ] {
        check("qwen3", &[(&format!("<tool_call>\n{envelope}\n</tool_call>"), &format!(" |  | {expected}"))]);
    }
}

#[test]
fn a_messages_header_says_what_it_is() {
    check(
        "gpt-oss",
        &[
            (" to=functions.glob<|channel|>commentary json<|message|>{}<|call|>", " |  | glob{}"),
            ("<|channel|>commentary to=functions.glob <|constrain|>json<|message|>{}", " |  | glob{}"),
            (
                "<|channel|>analysis<|message|>r<|start|>assistant<|channel|>analysis to=glob code<|message|>{}",
                "r |  | glob{}",
            ),
            (
                "<|channel|>commentary<|message|>a<|end|><|start|>assistant to=browser.open<|message|>{}",
                " | a | browser.open{}",
            ),
            ("<|channel|>final<|message|>a<|end|><|start|>user<|message|>b", " | a"),
            (
                "<|channel|>final<|message|>Say <|channel|>analysis<|message|> first.",
                " | Say <|channel|>analysis<|message|> first.",
            ),
            ("final", " | final"),
            ("to be or not", " | to be or not"),
        ],
    );
}

#[test]
fn a_grammar_that_would_be_huge_is_not_built() {
    let has_guide = |size: usize| {
        let keys = (0..size).map(|key| (format!("k{key}"), json!({"$ref": "#/$defs/choice"})));
        let choice = json!({"enum": Vec::from_iter(0..size)});
        let schema = json!({"properties": serde_json::Map::from_iter(keys), "$defs": {"choice": choice}});
        let tool = Tool::new(json!({"function": {"name": "f", "parameters": schema}})).unwrap();
        let mut parser = Parser::new("minimax-m2".parse().unwrap(), Start::Content, &[tool]);
        parser.push("<minimax:tool_call>");
        parser.guide(|_| true).is_some()
    };
    assert_eq!([50, 5000].map(has_guide), [true, false]);
}

#[test]
fn a_grammar_has_the_declared_keys_and_their_types() {
    let mut parser = Model::of("minimax-m2").parser();
    parser.push("r</think>\n<minimax:tool_call>");
    let Some(Guide::Grammar(grammar)) = parser.guide(|tool| tool.name() == "glob") else {
        panic!("no grammar")
    };
    for part in [
        r#"root ::= ("\n<invoke name=\"glob\">\n" (("<parameter name=\"pattern\">" text) "</parameter>\n") (("#,
        r#"(("<parameter name=\"count\">" integer) "</parameter>\n")? "#,
        r#""<parameter name=\"mode\">" "1" | "<parameter name=\"mode\">" "fast""#,
        r#"| ("\n<invoke name=\"mcp.web-search\">\n" (("<parameter name=\"" key "\">" text | "#,
    ] {
        assert!(grammar.contains(part), "{part}\n{grammar}");
    }
}

#[test]
fn an_envelopes_schema_keeps_each_tools_references() {
    let mut parser = Model::of("qwen3").parser();
    parser.push("<tool_call>");
    let Some(Guide::Json { lead: "\n", schema }) = parser.guide(|_| true) else { panic!("no schema") };
    let target =
        |reference: &serde_json::Value| schema.pointer(&reference["$ref"].as_str().unwrap()[1..]).unwrap();
    let call = &schema["anyOf"][1]["properties"];
    assert_eq!(call["name"]["const"], "mcp.web-search");
    assert_eq!(target(&target(&call["arguments"])["properties"]["zip"]), &json!({"type": "string"}));
}

#[test]
fn a_literal_is_read_as_it_was_meant_or_withheld() {
    // `'` stands for the quote marker.
    for (literal, expected) in [
        (
            r#"{a:1.50,b:[true,null,'x',[]],c:{d:'"\n'}}"#,
            r#"glob{"a": 1.50, "b": [true, null, "x", []], "c": {"d": "\"\\n"}}"#,
        ),
        ("{ a : 'x' , 'b c':'},{' ,}", r#"glob{"a": "x", "b c": "},{"}"#),
        ("{a:'say 'hi' now'}", r#"glob{"a": "say <|\"|>hi<|\"|> now"}"#),
        ("{}", "glob{}"),
        ("{a:'x,b:'y'}", "!bad-arguments"),
        ("{a:1,a:2}", "!bad-arguments"),
        ("{a:word}", "!bad-arguments"),
        ("{a:[1}", "!bad-arguments"),
        ("{a:1},b:2}", "!bad-arguments"),
        (&format!("{{a:{}{}}}", "[".repeat(200), "]".repeat(200)), "!bad-arguments"),
    ] {
        let output = format!("<|tool_call>call:glob{}<tool_call|>", literal.replace('\'', "<|\"|>"));
        check("gemma-4", &[(&output, &format!(" |  | {expected}"))]);
    }
}

#[test]
fn a_trees_types_come_from_the_schema_at_every_depth() {
    let row =
        json!({"type": "object", "properties": {"zip": {"type": "string"}, "size": {"type": "integer"}}});
    let properties = json!({
        "rows": {"anyOf": [{"type": "array", "items": {"$ref": "#/$defs/row"}}, {"type": "null"}]},
        "names": {"type": "object", "additionalProperties": {"type": "string"}},
        "text": {"type": "string"},
    });
    let schema = json!({"properties": properties, "$defs": {"row": row}});
    let tool = Tool::new(json!({"function": {"name": "f", "parameters": schema}})).unwrap();
    // `«` stands for the prefix and `<`.
    for (elements, expected) in [
        (
            "«rows>«item>«zip>12«/zip>«size>12«/size>«/item>\n«item>«/item>«/rows>",
            json!({"rows": [{"zip": "12", "size": 12}, {}]}),
        ),
        ("«rows>«/rows>«names>«/names>«text>«/text>", json!({"rows": [], "names": {}, "text": ""})),
        ("«names>«item>1«/item>«/names>", json!({"names": {"item": "1"}})),
        ("«text>\n<b>1</b></text>\n«/text>", json!({"text": "\n<b>1</b></text>\n"})),
        ("«text>a«names>«/names>", json!(null)),
        ("«text>a«/text>b«/text>", json!(null)),
        ("«text>a«/text>«text>b«/text>", json!(null)),
    ] {
        let mut parser =
            Parser::new("minimax-m3".parse().unwrap(), Start::Content, std::slice::from_ref(&tool));
        let output = format!("</mm:think>«tool_call>\n«invoke name=\"f\">{elements}«/invoke>\n«/tool_call>");
        parser.push(&output.replace('«', "]<]minimax[>[<"));
        let reading = parser.finish(false);
        let arguments =
            reading.sound_calls().next().map(|call| call.arguments.parse::<serde_json::Value>().unwrap());
        assert_eq!(json!(arguments), expected, "{elements}");
        assert!(reading.calls.len() == 1 && reading.repairs.is_empty(), "{reading:?}");
    }
}

#[test]
fn a_call_without_a_closing_marker_ends_with_its_json() {
    check(
        "mistral",
        &[
            (
                r#"[TOOL_CALLS]glob[ARGS]{"a": "}[TOOL_CALLS]"}[TOOL_CALLS]glob[ARGS]{}"#,
                r#" |  | glob{"a": "}[TOOL_CALLS]"} | glob{}"#,
            ),
            (r#"[TOOL_CALLS]glob[ARGS]{"a": {}}Done."#, r#" | Done. | glob{"a": {}}"#),
            (r#"[TOOL_CALLS]glob[ARGS]{"a": 1}, "b": 2}"#, " |  | !truncation"),
            (r#"[TOOL_CALLS]glob[ARGS]{"a": 1[TOOL_CALLS]glob[ARGS]{}"#, " |  | !truncation | glob{}"),
        ],
    );
}

#[test]
fn literals_and_trees_have_grammars_of_their_own() {
    for (family, part) in [
        (
            "gemma-4",
            r#"(("count" ":" (integer)) ",")? (("mode" ":" ("<|\"|>1<|\"|>" | "<|\"|>fast<|\"|>")) ",")?"#,
        ),
        ("gemma-4", r#" ("pattern" ":" (string)) ("," ("zip" ":" (string)))? "}<tool_call|>")"#),
        ("minimax-m3", r#" ("]<]minimax[>[<" "count" ">" (integer) "]<]minimax[>[</" "count" ">")? "#),
    ] {
        let mut parser = Model::of(family).parser();
        parser.expect_call();
        parser.push(&parser.markup_to_call(Some(("glob", 0))));
        let Some(Guide::Grammar(grammar)) = parser.guide(|_| true) else { panic!("no grammar") };
        assert!(grammar.contains(part), "{part}\n{grammar}");
    }
}
