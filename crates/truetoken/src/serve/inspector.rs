//! `--inspect`: the turn inspector, and its key.

use std::env;

use clap::error::ErrorKind as Usage;
use truetoken_gateway::{Inspector, Keys};

/// An inspector with `TRUETOKEN_INSPECT_KEY`, which none of the `clients` may hold.
pub(super) fn start(memory: usize, clients: Option<&Keys>) -> Result<Inspector, clap::Error> {
    let key = env::var_os("TRUETOKEN_INSPECT_KEY").unwrap_or_default();
    let key = key.to_string_lossy().trim().to_owned();
    let problem = if key.is_empty() {
        "--inspect shows every caller's prompts, so it needs a key of its own; set TRUETOKEN_INSPECT_KEY, say to \
         the output of `openssl rand -hex 16`"
    } else if !key.bytes().all(|byte| byte.is_ascii_graphic()) {
        "TRUETOKEN_INSPECT_KEY must be ASCII, without spaces"
    } else if clients.is_some_and(|clients| clients.contains(key.as_bytes())) {
        "TRUETOKEN_INSPECT_KEY is also a client's key, who could then read the others' prompts; choose another"
    } else {
        return Ok(Inspector::new(key, memory));
    };
    Err(clap::Error::raw(Usage::ValueValidation, format!("{problem}\n")))
}
