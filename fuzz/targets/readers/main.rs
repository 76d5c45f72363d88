//! The readers of what comes from outside: an upstream's replies, and files of prompts.

#![no_main]

mod files;
mod replies;

use libfuzzer_sys::arbitrary::Unstructured;
use libfuzzer_sys::fuzz_target;

fuzz_target!(|bytes: &[u8]| {
    let input = &mut Unstructured::new(bytes);
    let checks = [replies::any_bytes, replies::any_framing, files::any_text, files::any_records];
    _ = input.choose(&checks).and_then(|check| check(input));
});
