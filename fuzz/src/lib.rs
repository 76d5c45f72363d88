//! Makes texts and JSON from a fuzzer's bytes. They lean on given words, so no corpus is needed to get started.

use libfuzzer_sys::arbitrary::{Result, Unstructured};
use serde_json::{Map, Value, json};

/// Up to `most` pieces, each a word or any character.
pub fn text(input: &mut Unstructured, words: &[impl AsRef<str>], most: usize) -> Result<String> {
    let mut text = String::new();
    for _ in 0..input.int_in_range(0..=most)?.min(input.len()) {
        match input.arbitrary::<u8>()? {
            byte @ ..0x80 => text.push(byte.into()),
            0x80..0x84 => text.push(input.arbitrary()?),
            _ => text.push_str(input.choose(words)?.as_ref()),
        }
    }
    Ok(text)
}

/// Any JSON value, whose keys and strings are mostly single words.
pub fn value(input: &mut Unstructured, words: &[impl AsRef<str>], depth: usize) -> Result<Value> {
    let word = |input: &mut Unstructured| match input.ratio(1, 8)? {
        true => text(input, words, 6),
        false => Ok(input.choose(words)?.as_ref().to_owned()),
    };
    let count = |input: &mut Unstructured| input.int_in_range(0..=4).map(|count| 0..count);
    Ok(match input.int_in_range(0..=if depth == 0 { 5 } else { 10 })? {
        0 => Value::Null,
        1 => input.arbitrary::<bool>()?.into(),
        2 => input.choose(&[json!(0), json!(1), json!(97), json!(-1), json!(0.5), json!(u64::MAX)])?.clone(),
        3..=5 => word(input)?.into(),
        6 | 7 => count(input)?.map(|_| value(input, words, depth - 1)).collect::<Result<_>>()?,
        _ => {
            let fields = count(input)?.map(|_| Ok((word(input)?, value(input, words, depth - 1)?)));
            fields.collect::<Result<Map<_, _>>>()?.into()
        }
    })
}

/// `text` in pieces of about these sizes, in turn.
pub fn chunks(mut text: &str, sizes: [u8; 3]) -> impl Iterator<Item = &str> {
    sizes.into_iter().cycle().map_while(move |size| {
        let chunk;
        (chunk, text) = text.split_at(text.ceil_char_boundary(1 + usize::from(size % 40)));
        (!chunk.is_empty()).then_some(chunk)
    })
}
