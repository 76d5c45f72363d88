//! The flags of `generate`.

use std::{num::NonZeroUsize, ops::RangeBounds, path::PathBuf, time::Duration};

use anyhow::{Result, bail};
use clap::{ValueEnum, builder::BoolishValueParser, error::ErrorKind as Usage};
use truetoken_dataset::{
    generate::{CallMatch, HistorySource, Price, Settings},
    prompts::{Selection, Shard, Source},
};

use crate::{
    connect::{ModelArgs, seconds_or_none},
    terminal::printable,
};

#[derive(clap::Args)]
#[command(after_help = "\
Environment:
  TRUETOKEN_UPSTREAM_KEY    The upstreams' key; beside OpenRouter or Moonshot, that service's alone
  TRUETOKEN_UPSTREAM_KEY_N  The key of the Nth --upstream, counting from 1

Examples:
  truetoken generate examples/prompts.jsonl --out run
  truetoken generate chats.parquet code/ --out run --upstream http://127.0.0.1:30000 --limit 100000
  truetoken generate mlabonne/open-perfectblend --out run --limit 10000 --budget 150 \\
      --upstream https://openrouter.ai/api/v1 --model moonshotai/Kimi-K2.5 --dry-run")]
pub(crate) struct Args {
    /// Files (JSON Lines, JSON, Parquet, Arrow, Excel, CSV, text or agents' session logs), folders, or hub datasets as OWNER/NAME[/PATH]
    #[arg(required = true)]
    pub(super) prompts: Vec<PathBuf>,

    /// The run folder. If it holds a run, that run goes on
    #[arg(long, value_name = "RUN")]
    pub(super) out: PathBuf,

    /// The model server; repeat it for replicas, or to add OpenRouter. Without one, the embedded engine runs the model
    #[arg(long, value_name = "URL", value_delimiter = ',')]
    pub(super) upstream: Vec<String>,

    /// How long to wait for a server if none is up at the start; without a value, half an hour
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = seconds_or_none)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "1800")]
    pub(super) wait: Duration,

    /// Show the counts, one rendered prompt, the settings and a cost ceiling, and generate nothing
    #[arg(long)]
    pub(super) dry_run: bool,

    /// Print the result as JSON
    #[arg(long)]
    pub(super) json: bool,

    /// The most requests in flight, over all replicas
    #[arg(long, value_name = "N", default_value_t = Settings::default().concurrency)]
    concurrency: NonZeroUsize,

    /// How often a failed request is sent again
    #[arg(long, value_name = "N", default_value_t = Settings::default().retries)]
    retries: u32,

    /// Stop before the run has cost more than this in all. Each shard gets an equal part
    #[arg(long, value_name = "USD", value_parser = within(0.0..f64::INFINITY, "dollars, such as 25 or 0.5"))]
    budget: Option<f64>,

    /// Dollars per million prompt and output tokens, for an upstream that reports no cost
    #[arg(long, value_name = "IN,OUT")]
    price: Option<Price>,

    #[command(flatten)]
    selection: SelectionArgs,

    #[command(flatten)]
    sampling: SamplingArgs,

    #[command(flatten)]
    routing: RoutingArgs,

    #[command(flatten)]
    pub(super) model: ModelArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Prompts")]
struct SelectionArgs {
    /// The most prompts, over all sources and shards. A conversation counts once
    #[arg(long, value_name = "N")]
    limit: Option<NonZeroUsize>,

    /// The most prompts from each source, or from the one that is named; repeatable
    #[arg(long, value_name = "[SOURCE=]N", value_parser = cap)]
    cap: Vec<Cap>,

    #[command(flatten)]
    fields: FieldArgs,

    /// Take one of N disjoint parts of the prompts, counting from 0
    #[arg(long, value_name = "I/N", default_value_t)]
    shard: Shard,

    /// Whose earlier turns the model is shown in a conversation [default: recorded, or as the run was begun]
    #[arg(long, value_name = "WHOSE")]
    history: Option<HistoryChoice>,

    /// What a call must share with a recorded one to get its result; implies --history own [default: arguments]
    #[arg(long, value_name = "WHAT")]
    match_calls: Option<MatchChoice>,
}

#[derive(Clone, Copy, ValueEnum)]
enum HistoryChoice {
    /// The dataset's, so that every turn gives a row
    Recorded,
    /// Its own, as long as it makes the recorded calls
    Own,
}

/// The flags that say which fields make a prompt.
#[derive(clap::Args)]
pub(crate) struct FieldArgs {
    /// The field, column or dotted path that holds the prompt, in the records that have it; repeatable
    #[arg(long, value_name = "NAME", help_heading = "Prompts")]
    field: Vec<String>,

    /// Also send this field or dotted path, before the prompt; repeatable
    #[arg(long, value_name = "NAME", help_heading = "Prompts")]
    with_field: Vec<String>,

    /// Read the records as if they lacked this field; repeatable
    #[arg(long, value_name = "NAME", help_heading = "Prompts")]
    ignore_field: Vec<String>,
}

impl FieldArgs {
    /// A selection of all prompts, read from these fields.
    pub(crate) fn selection(&self) -> Selection {
        let mut selection = Selection::default();
        selection.fields = self.field.clone();
        selection.added_fields = self.with_field.clone();
        selection.ignored_fields = self.ignore_field.clone();
        selection
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum MatchChoice {
    /// The tool and its arguments
    Arguments,
    /// The tool alone
    Name,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling (the model's own by default; fixed for a run)")]
struct SamplingArgs {
    /// The most tokens in one turn [default: 16384 if the model thinks, else 4096]
    #[arg(long, value_name = "N")]
    max_tokens: Option<NonZeroUsize>,

    /// 0 always takes the likeliest token
    #[arg(long, value_name = "T", value_parser = within(0.0..=2.0, "a number from 0 to 2"))]
    temperature: Option<f64>,

    /// Sample from the likeliest tokens that have this much of the probability
    #[arg(long, value_name = "P", value_parser = within(f64::MIN_POSITIVE..=1.0, "a number above 0, up to 1"))]
    top_p: Option<f64>,

    /// Sample from this many of the likeliest tokens; 0 takes all
    #[arg(long, value_name = "K")]
    top_k: Option<u32>,

    /// Whether the model reasons first
    #[arg(long, value_name = "on|off", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    thinking: Option<bool>,

    /// Decides the shuffle, and gives each request a seed. Without it, a server is sent none
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

#[derive(clap::Args)]
#[group(requires = "upstream")]
#[command(next_help_heading = "OpenRouter's routing")]
struct RoutingArgs {
    /// Use only these providers
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    provider_only: Vec<String>,

    /// Never use these providers
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    provider_ignore: Vec<String>,

    /// Use only providers that serve one of these precisions, such as int4,fp8
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    quantizations: Vec<String>,

    /// Use only providers that charge at most these dollars per million prompt and output tokens
    #[arg(long, value_name = "IN,OUT")]
    max_price: Option<Price>,
}

impl Args {
    pub(super) fn selection(&self) -> Selection {
        let mut selection = self.selection.fields.selection();
        selection.limit = self.selection.limit.map(usize::from);
        selection.seed = self.sampling.seed.unwrap_or(0);
        selection.shard = self.selection.shard;
        selection
    }

    pub(super) fn settings(&self) -> Settings {
        let mut settings = Settings::default();
        settings.sampling.temperature = self.sampling.temperature;
        settings.sampling.top_p = self.sampling.top_p;
        settings.sampling.top_k = self.sampling.top_k.map(i64::from);
        settings.max_tokens = self.sampling.max_tokens;
        settings.thinking = self.sampling.thinking;
        settings.seed = self.sampling.seed;
        settings.history = match self.selection.history {
            Some(HistoryChoice::Recorded) => Some(HistorySource::Recorded),
            Some(HistoryChoice::Own) => Some(HistorySource::Own),
            None => self.selection.match_calls.map(|_| HistorySource::Own),
        };
        settings.call_match = match self.selection.match_calls {
            None | Some(MatchChoice::Arguments) => CallMatch::Arguments,
            Some(MatchChoice::Name) => CallMatch::Name,
        };
        settings.concurrency = self.concurrency;
        settings.retries = self.retries;
        settings.budget = self.budget;
        settings.price = self.price;
        settings.routing.only = self.routing.provider_only.clone();
        settings.routing.ignore = self.routing.provider_ignore.clone();
        settings.routing.quantizations = self.routing.quantizations.clone();
        settings.routing.max_price = self.routing.max_price;
        settings
    }

    /// A named cap holds over a general one. A name may be the source's, a part of it, or the path that was given.
    pub(super) fn apply_caps(&self, sources: &mut [Source]) -> Result<()> {
        let mut caps: Vec<_> = self.selection.cap.iter().collect();
        caps.sort_by_key(|cap| cap.source.is_some());
        for cap in caps {
            let name = cap.source.as_deref().unwrap_or_default();
            let named = sources_named(name, sources);
            if named.is_empty() {
                let names: Vec<_> = sources.iter().map(|source| printable(&source.name)).collect();
                let message = format!("--cap names {name:?}, but the sources are {}\n", names.join(", "));
                bail!(clap::Error::raw(Usage::InvalidValue, message));
            }
            for source in named {
                source.cap = Some(cap.prompts);
            }
        }
        Ok(())
    }
}

/// The source of exactly this name, or else all that it names loosely.
fn sources_named<'a>(name: &str, sources: &'a mut [Source]) -> Vec<&'a mut Source> {
    if sources.iter().any(|source| source.name == name) {
        return sources.iter_mut().filter(|source| source.name == name).collect();
    }
    sources
        .iter_mut()
        .filter(|source| source.name.contains(name) || name.ends_with(&format!("/{}", source.name)))
        .collect()
}

/// One `--cap`.
#[derive(Clone)]
struct Cap {
    /// `None` for every source.
    source: Option<String>,
    prompts: usize,
}

fn cap(text: &str) -> Result<Cap, &'static str> {
    const HINT: &str = "give a number of prompts, as in 5000 or gsm8k.jsonl=5000";
    match text.rsplit_once('=') {
        Some((source, count)) => {
            Ok(Cap { source: Some(source.into()), prompts: count.parse().or(Err(HINT))? })
        }
        None => Ok(Cap { source: None, prompts: text.parse().or(Err(HINT))? }),
    }
}

/// Reads a number in `range`, which `what` describes.
pub(crate) fn within(
    range: impl RangeBounds<f64> + Clone,
    what: &'static str,
) -> impl Fn(&str) -> Result<f64, String> + Clone {
    move |text| {
        text.parse().ok().filter(|number| range.contains(number)).ok_or_else(|| format!("give {what}"))
    }
}
