//! What holds for any output, on seeded random ones.

use proptest::{collection::vec, prelude::*, sample::select};
use serde_json::json;
use truetoken_codec::{Circumstances, Conversation, Message, Parser, Quoting, Role, Start, ToolCall};

use crate::support::{KIMI, PLAIN, Turn, kimi_k2, markup, seeded, tools};

/// Markers, parts of markers, and the characters that the parser cares about, in any order.
fn soup() -> impl Strategy<Value = String> {
    let pieces = "«;»;‹;›;¦;∎;«‹;›»;‹functions.ls:0¦;{}›;<think>;</think>;<|im_user|>;[EOS];<|tool_call_section_begin|>;\
        <;<|tool_call;_end|>;</th;[;functions.ls:0;ls;call_1;{;};\";\\;`;\n```;\n; ;so be it;.;é;🦀";
    let piece = prop_oneof![40 => select(pieces.split(';').map(markup).collect::<Vec<_>>()), 1 => Just("x".repeat(255))];
    vec(piece, 0..24).prop_map(|pieces| pieces.concat())
}

/// A turn that the grammar can hold: prose spells no whole marker, and arguments spell anything.
fn turn() -> impl Strategy<Value = Message> {
    let prose = || "([ \n]?[a-z<|>/`{}\"\\\\é北🦀.][a-z<|>/`{}\"\\\\é北🦀. \n]{0,30})?";
    let calls = vec((select(&["ls", "web-search", "a.b:c"][..]), soup()), 0..3);
    (prose(), prose(), calls).prop_map(|(reasoning, content, calls)| Message {
        reasoning: Some(reasoning),
        tool_calls: (calls.into_iter().enumerate())
            .map(|(index, (name, text))| ToolCall {
                id: format!("functions.{name}:{index}"),
                name: name.into(),
                arguments: json!({"text": text}).to_string(),
            })
            .collect(),
        ..Message::new(Role::Assistant, content)
    })
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn chunking_never_changes_a_reading(
        output in soup(),
        sizes in vec(1..40_usize, 1..8),
        start in select(&[Start::Reasoning, Start::Content, Start::LikelyContent, Start::Unknown][..]),
        cut: bool,
    ) {
        let turn = Turn { output: &output, start, tools: &tools(&["ls"]), cut };
        let whole = turn.read([output.as_str()]);
        prop_assert_eq!(&turn.read(output.split_inclusive(|_| true)), &whole);
        // A limit can cut text inside a marker, but not ids: among them, the start of a marker is only text.
        let (tokenizer, stopped) = (KIMI.tokenizer().unwrap(), Turn { cut: false, ..turn });
        let ids = tokenizer.encode(&output).unwrap();
        prop_assert_eq!(stopped.read_ids(&ids, tokenizer), stopped.read([output.as_str()]));

        let mut parser = Parser::new(kimi_k2(), start, turn.tools);
        let (mut rest, mut sizes) = (output.as_str(), sizes.into_iter().cycle());
        while !rest.is_empty() {
            let chunk;
            (chunk, rest) = rest.split_at(rest.ceil_char_boundary(sizes.next().unwrap()));
            parser.push(chunk);
            // What has been shown is never taken back.
            let so_far = parser.reading();
            prop_assert!(whole.reasoning.starts_with(&so_far.reasoning) && whole.content.starts_with(&so_far.content));
            prop_assert!(whole.calls.starts_with(&so_far.calls));
        }
        prop_assert_eq!(parser.finish(cut), whole);
    }

    #[test]
    fn a_rendered_turn_parses_back_to_itself(mut message in turn()) {
        // Markdown would quote the marker between these texts, or the calls after them.
        let content = message.text();
        let spans_marker = message.reasoning.as_ref().is_some_and(|it| it.contains('`')) && content.trim_start().starts_with('`');
        let last_line = content.rsplit('\n').next().unwrap();
        prop_assume!(!spans_marker && !last_line.trim_start().starts_with('>'));
        let question = Message::new(Role::User, "Well?");
        let asked = Conversation { messages: vec![question.clone()], ..Conversation::default() };
        let variables = [("add_generation_prompt".into(), false.into())].into_iter().collect();
        let answered = Conversation { messages: vec![question, message.clone()], variables, ..asked.clone() };
        let [prompt, whole] = [asked, answered].map(|conversation| KIMI.render(&conversation, Quoting::Guarded).unwrap());
        let ids = whole.ids.strip_prefix(&prompt.ids[..]).unwrap();
        // The template keeps reasoning only while a tool loop is open.
        if message.tool_calls.is_empty() {
            message.reasoning = Some(String::new());
        }

        let start = Start::after(&prompt.text, kimi_k2());
        let turn = Turn { output: &whole.text[prompt.text.len()..], start, tools: &[], cut: false };
        for reading in [turn.read([turn.output]), turn.read_ids(ids, KIMI.tokenizer().unwrap())] {
            prop_assert_eq!(reading.sound_calls().cloned().collect::<Vec<_>>(), &message.tool_calls[..]);
            prop_assert_eq!((Some(reading.reasoning), reading.content), (message.reasoning.clone(), message.text()));
            prop_assert!(reading.repairs.is_empty());
        }
        let rebuilt = KIMI.rebuild(&message, Circumstances { start, stopped: true, earlier_calls: 0 });
        prop_assert_eq!(rebuilt.unwrap(), ids);
    }

    #[test]
    fn any_text_decodes_to_itself(text in prop_oneof![any::<String>(), soup()]) {
        for tokenizer in [&KIMI, &PLAIN].map(|codec| codec.tokenizer().unwrap()) {
            let plain = tokenizer.encode_text(&text).unwrap();
            prop_assert!(!plain.iter().any(|&id| tokenizer.is_marker(id)));
            prop_assert_eq!(&tokenizer.decode(&plain).unwrap(), &text);
            prop_assert_eq!(&tokenizer.decode(&tokenizer.encode(&text).unwrap()).unwrap(), &text);
        }
    }
}
