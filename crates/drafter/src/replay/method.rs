//! The ways to draft that are replayed, and the flags that turn each on.

use std::path::Path;

use serde::Serialize;
use serde_json::{Value, json};
use truetoken_engine::Options;

use super::{CHAIN_LENGTHS, Settings, drafter};
use crate::{Error, Launch, error::Result};

/// A way to draft.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Method {
    /// vLLM 0.36's `suffix`.
    VllmSuffix,
    /// vLLM 0.36's `ngram`.
    VllmNgram,
    /// vLLM 0.32's `ngram`.
    OlderVllmNgram,
    /// SGLang 1.0.1's `NGRAM`.
    SglangNgram,
    /// An EAGLE-3 drafter's chain, on either.
    Drafter,
    /// The embedded engine's suffix drafts.
    Embedded,
    /// Those beside the drafter.
    EmbeddedWithDrafter,
}

/// What to add to a server's command.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Flags {
    /// The server's name.
    pub server: &'static str,
    /// Quoted for a POSIX shell.
    pub flags: String,
}

impl Method {
    pub(super) const ALL: [Self; 7] = [
        Self::VllmSuffix,
        Self::VllmNgram,
        Self::OlderVllmNgram,
        Self::SglangNgram,
        Self::Drafter,
        Self::Embedded,
        Self::EmbeddedWithDrafter,
    ];

    /// What a table calls it.
    pub fn name(self) -> &'static str {
        match self {
            Self::VllmSuffix => "vLLM 0.36 suffix",
            Self::VllmNgram => "vLLM 0.36 ngram",
            Self::OlderVllmNgram => "vLLM 0.32 ngram",
            Self::SglangNgram => "SGLang 1.0.1 NGRAM",
            Self::Drafter => "EAGLE-3 drafter",
            Self::Embedded => "embedded engine",
            Self::EmbeddedWithDrafter => "embedded, with drafter",
        }
    }

    pub(super) fn needs_drafter(self) -> bool {
        matches!(self, Self::Drafter | Self::EmbeddedWithDrafter)
    }

    pub(super) fn chain_lengths(self) -> &'static [usize] {
        match self {
            // The engine chooses each chain's length itself.
            Self::Embedded | Self::EmbeddedWithDrafter => &[Options::MAX_DRAFT_TOKENS],
            Self::Drafter => {
                &CHAIN_LENGTHS[..CHAIN_LENGTHS.partition_point(|&length| length <= drafter::STEPS)]
            }
            _ => &CHAIN_LENGTHS,
        }
    }

    /// For this many drafts a pass. `drafter` is the folder of the one that was replayed, if any.
    pub(super) fn flags(
        self,
        drafts: usize,
        settings: &Settings,
        drafter: Option<&Path>,
    ) -> Result<Vec<Flags>> {
        let flags = match (self, drafter) {
            (Self::VllmSuffix, _) => vllm(json!({"method": "suffix", "num_speculative_tokens": drafts})),
            (Self::VllmNgram | Self::OlderVllmNgram, _) => vllm(json!({
                "method": "ngram", "num_speculative_tokens": drafts,
                "prompt_lookup_min": settings.lookup_min, "prompt_lookup_max": settings.lookup_max,
            })),
            (Self::SglangNgram, _) => {
                // Its count includes the token that the tree grows from.
                let count = (drafts + 1).to_string();
                Flags::new(
                    "SGLang",
                    ["--speculative-algorithm", "NGRAM", "--speculative-num-draft-tokens", &count],
                )
            }
            (Self::Drafter, Some(folder)) => return drafter_flags(folder, drafts),
            (Self::EmbeddedWithDrafter, Some(folder)) => {
                Flags::new("truetoken", ["--drafter", &folder.to_string_lossy()])
            }
            _ => return Ok(Vec::new()),
        };
        Ok(vec![flags?])
    }
}

impl Flags {
    fn new<'a>(server: &'static str, words: impl IntoIterator<Item = &'a str>) -> Result<Self> {
        let flags = shlex::try_join(words).map_err(|error| Error::Refused(error.to_string()))?;
        Ok(Self { server, flags })
    }

    /// Those of a whole `command` that are about speculation, which come last.
    fn speculative_part(server: &'static str, command: &[String]) -> Result<Self> {
        Self::new(
            server,
            command.iter().map(String::as_str).skip_while(|word| !word.starts_with("--speculative")),
        )
    }
}

fn vllm(config: Value) -> Result<Flags> {
    Flags::new("vLLM", ["--speculative-config", &config.to_string()])
}

fn drafter_flags(folder: &Path, drafts: usize) -> Result<Vec<Flags>> {
    let launch = Launch::for_chain("", folder, drafts)?;
    let mut flags = vec![Flags::speculative_part("vLLM", &launch.vllm)?];
    if let Some(command) = &launch.sglang {
        flags.push(Flags::speculative_part("SGLang", command)?);
    }
    Ok(flags)
}
