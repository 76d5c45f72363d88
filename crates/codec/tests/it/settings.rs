//! What is known of a model from its names and files, and the settings that it takes.

use std::fs;

use serde_json::{Map, json};
use truetoken_codec::{Codec, Conversation, Family, Quoting, Tool};
use truetoken_testkit::shared_data;

use crate::support::{conversation, tools, with_template};

const ASKED: [&str; 7] = ["minimal", "low", "medium", "high", "xhigh", "max", "whatever"];

#[test]
fn every_effort_becomes_the_nearest_that_the_named_model_takes() {
    for (name, expected) in [
        ("Qwen/Qwen3.8-27B", "low low medium xhigh xhigh xhigh -"),
        ("Qwen/Qwen3.5-27B", "- - - - - - -"),
        ("moonshotai/Kimi-K3", "low low high high max max -"),
        ("zai-org/GLM-5.2", "high high high high max max -"),
        ("zai-org/GLM-5.3", "low low high high max max -"),
        ("openai/gpt-oss-120b", "low low medium high high high -"),
        ("tencent/Hy4-flash", "high high high high max max -"),
        ("unknown", "minimal low medium high xhigh max -"),
    ] {
        let family = Family::of_model_name(name);
        let efforts = ASKED.map(|asked| family.effort(asked).unwrap_or("-".into()));
        assert_eq!(efforts.join(" "), expected, "{name}");
    }
    assert_eq!(Family::of_model_name("Qwen/Qwen3.8-27B").name(), "qwen3-xml");
}

#[test]
fn a_conversation_is_rendered_with_an_effort_that_its_template_takes() {
    let codec = with_template(
        "{% if reasoning_effort is defined and reasoning_effort not in ['off', 'low', 'max'] %}\
         {{ raise_exception('no') }}{% endif %}{{ reasoning_effort }}",
    );
    for (asked, expected) in [("medium", "low"), ("high", "max"), ("off", "off"), ("whatever", "")] {
        let variables = Map::from_iter([("reasoning_effort".into(), asked.into())]);
        let conversation = Conversation { variables, ..Conversation::default() };
        assert_eq!(codec.render(&conversation, Quoting::Guarded).unwrap().text, expected);
    }
}

#[test]
#[ignore = "needs TRUETOKEN_DATA"]
fn no_real_template_refuses_the_effort_that_its_name_or_codec_gives() {
    let question = [json!({"role": "user", "content": "Well?"})];
    for entry in fs::read_dir(shared_data().join("models")).unwrap() {
        let folder = entry.unwrap().path();
        if !folder.join("chat_template.jinja").exists() {
            continue;
        }
        let codec = Codec::open(&folder, None).unwrap();
        let by_name = Family::of_model_name(folder.file_name().unwrap().to_str().unwrap());
        for effort in ASKED.iter().flat_map(|asked| [codec.effort(asked), by_name.effort(asked)]).flatten() {
            let mut options = by_name.thinking_variables(true);
            options.insert("reasoning_effort".into(), effort.as_str().into());
            assert!(codec.render_json(&question, &[], &options).is_ok(), "{folder:?} refuses {effort}");
        }
        if by_name != Family::PLAIN {
            assert_eq!(ASKED.map(|asked| codec.effort(asked)), ASKED.map(|asked| by_name.effort(asked)));
        }
    }
}

#[test]
fn parsers_and_architectures_name_a_family() {
    for family in Family::all().filter(|family| family.has_calls()) {
        for names in [family.serving().vllm, family.serving().sglang] {
            assert_eq!(Family::of_parser_name(names.calls.unwrap()), Some(family));
        }
    }
    assert_eq!(Family::of_parser_name("qwen25").map(Family::name), Some("qwen3"));
    assert_eq!(Family::of_parser_name("llama3"), None);
    assert_eq!(Family::of_architecture("kimi_k31").map(Family::name), Some("kimi-k3"));
    // Qwen3 and Qwen3-Coder share this one, and write different calls.
    assert_eq!(Family::of_architecture("qwen3_moe"), None);
}

#[test]
fn messages_may_declare_tools() {
    let later = json!([{"function": {"name": "cat"}}, {"function": {"name": "ls", "strict": true}}, 7]);
    let history = conversation(json!([{"role": "system", "tools": later}]));
    let declared = Conversation { tools: tools(&["ls"]), ..history }.declared_tools();
    assert_eq!(declared.iter().map(Tool::name).collect::<Vec<_>>(), ["ls", "cat"]);
    assert!(declared[0].is_strict());
}
