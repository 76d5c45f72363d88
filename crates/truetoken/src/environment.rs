//! Flags that environment variables can set: `TRUETOKEN_STALL_TIMEOUT` for `--stall-timeout`, and so on.
//!
//! Only `serve` reads them. One that was exported for a gateway must not send a batch job to a paid API.

use std::{
    env,
    io::{self, Write},
};

use clap::{Arg, ArgAction, CommandFactory, builder::BoolishValueParser};

use crate::cli::Cli;

/// Lets a variable stand in for `flag` where the command line leaves it out.
pub(crate) fn with_variable(flag: Arg) -> Arg {
    let Some(name) = flag.get_long().map(variable_for).filter(|name| !is_ignored(name)) else {
        return flag;
    };
    let is_switch = matches!(flag.get_action(), ArgAction::SetTrue);
    let flag = if is_switch { flag.value_parser(BoolishValueParser::new()) } else { flag };
    // A URL may hold a password.
    flag.env(name).hide_env_values(true)
}

/// clap blames a flag even for a value that came from its variable, which the user may have forgotten.
pub(crate) fn name_those_behind(usage: &clap::Error) {
    let cli = Cli::command();
    let message = usage.to_string();
    let complaint = message.split("\n\n").next().unwrap_or_default();
    let words: Vec<_> = complaint.split(|letter: char| !letter.is_alphanumeric() && letter != '-').collect();
    for flag in cli.find_subcommand("serve").into_iter().flat_map(clap::Command::get_arguments) {
        if let Some(long) = flag.get_long()
            && let Some(name) = flag.get_env()
            && words.contains(&format!("--{long}").as_str())
            && env::var_os(name).is_some()
        {
            _ = writeln!(io::stderr(), "note: {} is set, and stands for --{long}", name.display());
        }
    }
}

/// Warns a command that was given no `--upstream`, if the gateway's variable suggests that one was meant.
pub(crate) fn warn_of_unread_upstream() {
    let name = variable_for("upstream");
    if env::var_os(&name).is_some_and(|url| !url.is_empty()) {
        tracing::warn!("only `serve` reads {name}; to use that server here, give it as --upstream");
    }
}

fn variable_for(long: &str) -> String {
    format!("TRUETOKEN_{}", long.replace('-', "_").to_uppercase())
}

/// Deployment templates leave unused variables empty. Beside a Service named truetoken, Kubernetes sets
/// `TRUETOKEN_PORT` to that Service's URL.
fn is_ignored(name: &str) -> bool {
    env::var(name)
        .is_ok_and(|value| value.is_empty() || (name == "TRUETOKEN_PORT" && value.starts_with("tcp://")))
}
