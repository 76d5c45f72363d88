//! Both vocabulary formats, on vocabularies small enough to work out by hand.

use serde_json::{Map, Value, json};
use truetoken_codec::{Error, Tokenizer};

use crate::support::{KIMI, PLAIN, folder};

fn tokens(tokenizer: &Tokenizer, text: &str) -> String {
    let ids = tokenizer.encode(text).unwrap();
    ids.iter().map(|&id| String::from_utf8_lossy(tokenizer.bytes(id).unwrap())).collect::<Vec<_>>().join("·")
}

/// A SentencePiece-style `tokenizer.json`, with `stages` laid over it.
fn sentencepiece(stages: Value) -> Result<Tokenizer, Error> {
    let tokens = ["<unk>", "<s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "ab", "▁ab", "bb"];
    let vocabulary: Map<_, _> =
        tokens.iter().zip(0..).map(|(token, id)| (token.to_string(), json!(id))).collect();
    let mut file = json!({
        "added_tokens": [{"id": 1, "content": "<s>"}],
        "decoder": {"type": "Sequence", "decoders": [{"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
        "model": {
            "vocab": vocabulary, "merges": ["b b", "a b", "▁ ab"],
            "unk_token": "<unk>", "fuse_unk": true, "byte_fallback": true,
        },
    });
    file.as_object_mut().unwrap().extend(stages.as_object().unwrap().clone());
    Tokenizer::open(folder(&[("tokenizer.json", &file.to_string())]).path())
}

#[test]
fn both_formats_merge_by_rank_within_pieces() {
    for tokenizer in [&KIMI, &PLAIN].map(|codec| codec.tokenizer().unwrap()) {
        assert_eq!(
            tokens(tokenizer, "thinker   the hello<|im_end|><|"),
            "think·er·  · the· ·hello·<|im_end|>·<|"
        );
        // A piece this long is merged with a heap.
        assert_eq!(tokens(tokenizer, &"thehello".repeat(20)), ["the·hello"; 20].join("·"));
    }
}

#[test]
fn unnamed_slots_are_markers_too() {
    let tokenizer = KIMI.tokenizer().unwrap();
    assert_eq!(tokenizer.len(), 256 + 16 + 256);
    assert_eq!(tokenizer.encode("<|reserved_token_527|>").unwrap(), [527]);
    assert!(matches!(tokenizer.decode(&[528]), Err(Error::UnknownId(528))));
}

#[test]
fn half_a_character_decodes_to_the_replacement_character() {
    assert_eq!(KIMI.tokenizer().unwrap().decode(&[0xc3, 0xa9, 0xc3]).unwrap(), "é\u{fffd}");
}

#[test]
fn sentencepiece_vocabularies_add_a_space_and_fall_back_to_bytes() {
    let metaspace =
        json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false});
    let tokenizer = sentencepiece(json!({"pre_tokenizer": metaspace})).unwrap();
    assert_eq!(tokenizer.encode("ab abbé??<s>ab").unwrap(), [8, 4, 5, 9, 2, 3, 0, 1, 7]);
    assert_eq!(tokenizer.decode(&[8, 8, 2, 3]).unwrap(), "ab abé");

    let replace = json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"});
    let legacy = json!({"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace]});
    assert_eq!(sentencepiece(json!({"normalizer": legacy})).unwrap().encode("ab<s>ab").unwrap(), [8, 1, 8]);
}

#[test]
fn a_step_that_we_cannot_follow_exactly_is_refused() {
    let looks_behind = json!({"type": "Split", "pattern": {"Regex": "(?<=a)b"}, "behavior": "Isolated"});
    for stages in [json!({"normalizer": {"type": "Lowercase"}}), json!({"pre_tokenizer": looks_behind})] {
        assert!(sentencepiece(stages).unwrap_err().to_string().contains("not supported"));
    }
}
