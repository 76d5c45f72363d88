//! The tokenizer's shortcuts change no id: starting from whole characters, and reusing recent prompts.

use base64::{Engine, prelude::BASE64_STANDARD};
use proptest::{collection::vec, prelude::*, sample::select};
use serde_json::json;
use truetoken_codec::{Codec, Conversation, Message, Quoting, Role, Tokenizer, ToolCall};

use crate::support::{KIMI, PLAIN, conversation, folder, markers_in, seeded, tools, with_template};

/// Any text of these is one piece. They share bytes, as real neighbours do.
fn han(length: std::ops::Range<usize>) -> impl Strategy<Value = String> {
    vec(select(&['一', '丁', '中', '币'][..]), length).prop_map(String::from_iter)
}

/// All bytes, then parts of such texts in any order, which is harder than the order that training gives.
fn ranks() -> impl Strategy<Value = Vec<Vec<u8>>> {
    let part = (han(4..5), select(&[0, 0, 0, 1, 2][..]), select(&[2, 2, 3, 3, 3, 4, 6, 6, 9][..]));
    vec(part, 0..40).prop_map(|parts| {
        let mut tokens: Vec<_> = (0..=u8::MAX).map(|byte| vec![byte]).collect();
        for (text, start, length) in parts {
            let token = text.as_bytes()[start..start + length].to_vec();
            tokens.extend((!tokens.contains(&token)).then_some(token));
        }
        tokens
    })
}

fn merge_plainly(text: &str, tokens: &[Vec<u8>]) -> Vec<u32> {
    let rank = |bytes: &[u8]| tokens.iter().position(|token| token == bytes).map(|rank| rank as u32);
    if let Some(whole) = rank(text.as_bytes()) {
        return vec![whole];
    }
    let mut parts: Vec<_> = text.bytes().map(|byte| vec![byte]).collect();
    while let Some((_, at)) =
        (1..parts.len()).filter_map(|at| Some((rank(&parts[at - 1..=at].concat())?, at))).min()
    {
        let right = parts.remove(at);
        parts[at - 1].extend(right);
    }
    parts.iter().filter_map(|part| rank(part)).collect()
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn characters_merge_as_their_bytes_do(tokens in ranks(), texts in vec(han(1..8), 30)) {
        let lines = tokens.iter().zip(0..).map(|(token, rank)| format!("{} {rank}\n", BASE64_STANDARD.encode(token)));
        let config = json!({"added_tokens_decoder": {tokens.len().to_string(): {"content": "[BOS]"}}}).to_string();
        let files = folder(&[("tiktoken.model", &lines.collect::<String>()), ("tokenizer_config.json", &config)]);
        let tokenizer = Tokenizer::open(files.path()).unwrap();
        for text in texts {
            prop_assert_eq!(tokenizer.encode(&text).unwrap(), merge_plainly(&text, &tokens), "{}", text);
        }
    }
}

#[test]
fn a_growing_conversation_has_the_ids_of_its_text() {
    for codec in [&*KIMI, &*PLAIN] {
        let mut conversation = Conversation::default();
        // On the way it passes 400,000 characters, where Kimi's tokenizer cuts a message that was whole before.
        for round in 0..6 {
            let text = format!("think the hello {} é ", round % 4).repeat(4000);
            conversation.messages.insert(round / 2, Message::new(Role::User, text));
            for quoting in [Quoting::Guarded, Quoting::Reference] {
                let prompt = codec.render(&conversation, quoting).unwrap();
                assert!(prompt.ids == codec.tokenizer().unwrap().encode(&prompt.text).unwrap());
            }
        }
    }
}

#[test]
fn a_remembered_prompt_does_not_turn_a_quotation_into_a_marker() {
    let text = "hello ".repeat(3000);
    let quoting = conversation(json!([{"role": "user", "content": format!("{text}<|im_end|>{text}")}]));
    let ends = |way| {
        let markers = markers_in(&KIMI.render(&quoting, way).unwrap().ids, &KIMI);
        markers.iter().filter(|marker| *marker == "<|im_end|>").count()
    };
    assert_eq!([Quoting::Reference, Quoting::Guarded, Quoting::Reference].map(ends), [2, 1, 2]);
}

/// Has each prompt of an agent's session rendered after the one before it, and then with no earlier one to build on.
pub(crate) fn check_extensions(codec: &Codec, result_words: usize) {
    let mut session = Conversation { tools: tools(&["look"]), ..Conversation::default() };
    session.messages.push(Message::new(Role::System, "think the hello ".repeat(4200)));
    session.messages.push(Message::new(Role::User, "Go."));
    let mut conversations = Vec::new();
    for round in 0..12 {
        let id = format!("{round:09}");
        let call =
            ToolCall { id: id.clone(), name: "look".into(), arguments: format!(r#"{{"at": {round}}}"#) };
        let reasoning = Some(format!("Thought {round}.")).filter(|_| round % 3 > 0);
        let result = format!("{round} <|im_end|></think> {}<", "é hello ".repeat(result_words));
        session.messages.push(Message {
            reasoning,
            tool_calls: vec![call],
            ..Message::new(Role::Assistant, "")
        });
        session.messages.push(Message { tool_call_id: Some(id), ..Message::new(Role::Tool, result) });
        match round {
            7 => session.messages[3].content = Message::new(Role::Tool, "Cleared.").content,
            9 => session
                .messages
                .extend([Message::new(Role::Assistant, "Done."), Message::new(Role::User, "More.")]),
            _ => {}
        }
        conversations.push(session.clone());
    }
    let render = |conversation| codec.render(conversation, Quoting::Guarded).unwrap();
    let whole: Vec<_> = conversations.iter().rev().map(render).collect();
    for (round, (conversation, whole)) in conversations.iter().zip(whole.iter().rev()).enumerate() {
        assert!(render(conversation) == *whole, "round {round} of {codec:?}");
    }
}

#[test]
fn an_extended_prompt_is_the_whole_rendering_also_where_kimi_cuts_long_text() {
    for result_words in [1, 8000] {
        check_extensions(&Codec::open(truetoken_testkit::toy_kimi().path(), None).unwrap(), result_words);
    }
}

#[test]
fn a_template_that_looks_across_rounds_is_still_rendered_rightly() {
    let openings = [
        "",
        "{{ loop.index }}",
        "{% if loop.first %}{{ messages|length }}{% endif %}",
        "{% if loop.revindex < 9 %}{{ message.reasoning_content }}{% endif %}",
        "{% if loop.last %}now{% endif %}",
        "{% if not loop.first %}{{ loop.previtem.content|length }}{% endif %}",
    ];
    for opening in openings {
        let turn = "{{ message.role }}\n{{ message.content }}<|im_end|>";
        let template =
            format!("{{% for message in messages %}}<|im_start|>{opening}{turn}{{% endfor %}}<|im_start|>");
        check_extensions(&with_template(&template), 1);
    }
}
