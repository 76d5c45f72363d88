//! The servers whose flags the advice knows.

use truetoken_turn::Dialect;

/// A command line that starts a server.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Launcher {
    Vllm,
    Sglang,
    /// llama.cpp's, whose flags for templates and parsers ik_llama.cpp shares.
    LlamaServer,
}

impl Launcher {
    pub(super) fn of(dialect: Dialect) -> Option<Self> {
        if dialect == Dialect::VLLM {
            Some(Self::Vllm)
        } else if dialect == Dialect::SGLANG {
            Some(Self::Sglang)
        } else if dialect == Dialect::LLAMA_CPP || dialect == Dialect::IK_LLAMA_CPP {
            Some(Self::LlamaServer)
        } else {
            None
        }
    }
}
