//! The lines that serve a model with its drafter.

use std::io::Write;

use anyhow::Result;
use truetoken_drafter::Launch;

use crate::terminal::printable;

pub(super) fn print(out: &mut impl Write, launch: &Launch) -> Result<()> {
    writeln!(out, "\nServe it with vLLM:\n  {}", shell_line(&launch.vllm)?)?;
    match &launch.sglang {
        Some(words) => writeln!(out, "or with SGLang:\n  {}", shell_line(words)?)?,
        None => writeln!(out, "SGLang cannot serve it, as it lacks norm_before_residual.")?,
    }
    match launch.gpus {
        1 => {}
        gpus @ ..8 => writeln!(out, "That takes {gpus} GPUs of 80 GB.")?,
        8 => writeln!(out, "That takes 8 GPUs, which for a model of Kimi's size must be of 141 GB.")?,
        gpus => writeln!(out, "That takes {gpus} GPUs of 141 GB; add the server's flags for several nodes.")?,
    }
    Ok(())
}

fn shell_line(words: &[String]) -> Result<String> {
    Ok(printable(&shlex::try_join(words.iter().map(String::as_str))?))
}
