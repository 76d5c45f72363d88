//! The list of commands.

use clap::{Parser, Subcommand};

use crate::{codec, completions, drafter, export, generate, inspect, probe, serve};

/// Whole, well-formed turns from open reasoning models.
#[derive(Parser)]
#[command(version, max_term_width = 110)]
#[command(after_help = "\
Examples:
  truetoken serve --upstream http://127.0.0.1:30000 --model moonshotai/Kimi-K2.5
  truetoken probe http://127.0.0.1:30000
  truetoken generate examples/prompts.jsonl --out run")]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Give agents whole, well-formed turns from any model server
    Serve(Box<serve::Args>),
    /// Test a deployment, and name the cause and the fix of each fault
    Probe(Box<probe::Args>),
    /// Turn prompts into token-exact training rows
    Generate(Box<generate::Args>),
    /// Summarise and verify a run, or show one of its rows
    Inspect(inspect::Args),
    /// Write runs as one file for a trainer
    Export(export::Args),
    /// Train, evaluate and export an EAGLE-3 drafter
    Drafter(Box<drafter::Args>),
    /// Render, encode, decode, parse or rebuild, as a JSON Lines filter
    Codec(codec::Args),
    /// Print a script that completes commands and flags in your shell
    Completions(completions::Args),
}

/// Not a test of the binary, since it would run the examples rather than only read them.
#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    fn check_examples(command: &clap::Command, path: &str) {
        let help = command.get_after_help().map(ToString::to_string).unwrap_or_default().replace("\\\n", "");
        let (_, examples) =
            help.split_once("Examples:\n").unwrap_or_else(|| panic!("{path} has no examples"));
        for example in examples.lines() {
            let from_program = example.split_whitespace().skip_while(|word| *word != "truetoken");
            let words: Vec<_> = from_program.take_while(|word| !["<", ">", "|"].contains(word)).collect();
            assert!(words.join(" ").starts_with(path), "{example:?} is not an example of {path}");
            if let Err(error) = Cli::try_parse_from(words) {
                panic!("{example}\n{error}");
            }
        }
        for verb in command.get_subcommands() {
            if cfg!(feature = "trainer") || verb.get_name() != "drafter" {
                check_examples(verb, &format!("{path} {verb}"));
            }
        }
    }

    #[test]
    fn every_command_has_examples_that_parse() {
        check_examples(&Cli::command(), "truetoken");
    }
}
