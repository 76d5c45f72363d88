//! `--config`: several models on one port. A model's settings are its flags, and are checked as those are.

use std::{collections::HashSet, env, path::Path};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Parser;
use serde::Deserialize;
use toml::{Table, Value};
use truetoken_gateway::Naming;
use truetoken_turn::Endpoint;

use super::{toml_file, upstream::UpstreamArgs};

/// One model to serve.
pub(super) struct Entry {
    pub(super) naming: Option<Naming>,
    pub(super) endpoint: Option<Endpoint>,
    pub(super) args: UpstreamArgs,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    models: Table,
}

#[derive(Parser)]
#[command(no_binary_name = true, disable_help_flag = true)]
struct Settings {
    #[arg(long)]
    aliases: Vec<String>,

    #[arg(long, requires = "upstream")]
    key_variable: Option<String>,

    #[command(flatten)]
    args: UpstreamArgs,
}

pub(super) fn read(path: &Path) -> Result<Vec<Entry>> {
    let entries = toml_file::read(path).and_then(|text| parse(&text));
    entries.with_context(|| format!("cannot use the config file {}", path.display()))
}

fn parse(text: &str) -> Result<Vec<Entry>> {
    let File { models } = toml_file::parse(text)?;
    ensure!(!models.is_empty(), "it has no model; add a table such as [models.kimi]");
    let mut entries = Vec::new();
    for (name, settings) in models {
        entries.push(read_entry(&name, settings).with_context(|| format!("in the model {name:?}"))?);
    }

    let mut names = HashSet::new();
    for naming in entries.iter().filter_map(|entry| entry.naming.as_ref()) {
        if let Some(name) = naming.aliases.iter().chain([&naming.name]).find(|&name| !names.insert(name)) {
            bail!("the name {name:?} is given twice; leave it to one model");
        }
    }
    let mut runs = HashSet::new();
    if let Some(run) =
        entries.iter().filter_map(|entry| entry.args.capture.as_ref()).find(|&run| !runs.insert(run))
    {
        bail!("two models are captured in {}; give each its own run folder", run.display());
    }
    Ok(entries)
}

fn read_entry(name: &str, settings: Value) -> Result<Entry> {
    toml_file::check_name(name)?;
    let Value::Table(settings) = settings else { bail!("it must be a table of settings") };
    let mut flags = Vec::new();
    for (key, value) in settings {
        let values = match value {
            Value::Array(items) => items,
            single => vec![single],
        };
        for value in values {
            flags.push(format!("--{}={}", key.replace('_', "-"), flag_value(value)?));
        }
    }
    let Settings { aliases, key_variable, args } = Settings::try_parse_from(flags).map_err(in_files_words)?;
    if let Some(alias) = aliases.iter().find(|alias| alias.trim_end_matches('*').contains('*')) {
        bail!("the alias {alias:?} may have a `*` only at its end");
    }
    ensure!(
        args.upstream.is_some() || args.model.names_files(),
        "give it an `upstream`, or a `model` to run here"
    );

    // TRUETOKEN_UPSTREAM_KEY is not used, or one host's key would go to all the others.
    let key = key_variable.as_deref().map(read_key).transpose()?;
    let endpoint = args.upstream.as_deref().map(|url| Endpoint::new(url, key.as_deref())).transpose()?;
    let key_source = key_variable.as_deref().unwrap_or("the variable that `key-variable` names");
    let upstream_name = args.model.served_model().unwrap_or(name).into();
    Ok(Entry {
        naming: Some(Naming { name: name.into(), aliases, upstream_name }),
        endpoint: endpoint.map(|endpoint| args.model.with_timeouts(endpoint.with_key_variable(key_source))),
        args,
    })
}

fn flag_value(value: Value) -> Result<String> {
    Ok(match value {
        Value::String(text) => text,
        other => serde_json::to_string(&other)?,
    })
}

/// The error leaves the name out, since it may be the key itself.
fn read_key(variable: &str) -> Result<String> {
    let key = env::var(variable).ok().filter(|key| !key.trim().is_empty());
    key.context("`key-variable` must name an environment variable that is set to the upstream's key")
}

/// clap's first paragraph, with settings where it speaks of flags.
fn in_files_words(error: clap::Error) -> anyhow::Error {
    let message = error.to_string();
    let complaint = message.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
    let complaint = complaint.replace("--", "").replace("argument", "setting");
    anyhow!("{}; the settings are named after the flags in `truetoken serve --help`", complaint.trim_end())
}
