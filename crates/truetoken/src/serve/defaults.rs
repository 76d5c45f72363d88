//! The flags that say what requests get where they say nothing.

use std::ops::RangeInclusive;

use clap::builder::BoolishValueParser;
use serde_json::{Map, Value};
use truetoken_turn::Defaults;

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Defaults, for requests that leave them out")]
pub(super) struct DefaultArgs {
    /// [default: the server's own, else the model's]
    #[arg(long, value_name = "T", value_parser = |text: &str| number(text, 0.0..=100.0))]
    temperature: Option<f64>,

    /// [default: the server's own, else the model's]
    #[arg(long, value_name = "P", value_parser = |text: &str| number(text, 0.0..=1.0))]
    top_p: Option<f64>,

    /// 0 keeps every token [default: the server's own, else the model's]
    #[arg(long, value_name = "K")]
    top_k: Option<u32>,

    /// [default: the server's own, else the model's]
    #[arg(long, value_name = "P", value_parser = |text: &str| number(text, 0.0..=1.0))]
    min_p: Option<f64>,

    /// [default: the server's own, else the model's]
    #[arg(long, value_name = "X", value_parser = |text: &str| number(text, 0.0..=100.0))]
    repetition_penalty: Option<f64>,

    /// [default: the server's own]
    #[arg(long, value_name = "X", allow_negative_numbers = true, value_parser = |text: &str| number(text, -2.0..=2.0))]
    presence_penalty: Option<f64>,

    /// [default: the server's own]
    #[arg(long, value_name = "X", allow_negative_numbers = true, value_parser = |text: &str| number(text, -2.0..=2.0))]
    frequency_penalty: Option<f64>,

    /// Whether the model reasons first: on or off [default: as its template does]
    #[arg(long, value_name = "SWITCH", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    thinking: Option<bool>,

    /// How hard it reasons, such as low or high. The model gets the nearest effort that it takes
    #[arg(long, value_name = "EFFORT")]
    reasoning_effort: Option<String>,

    /// The most tokens of reasoning in a turn
    #[arg(long, value_name = "TOKENS")]
    thinking_budget: Option<usize>,

    /// Template variables as a JSON object, such as '{"preserve_thinking": true}'
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    chat_template_kwargs: Option<Map<String, Value>>,
}

impl From<DefaultArgs> for Defaults {
    fn from(args: DefaultArgs) -> Self {
        let mut defaults = Self::default();
        defaults.sampling.temperature = args.temperature;
        defaults.sampling.top_p = args.top_p;
        defaults.sampling.top_k = args.top_k.map(i64::from);
        defaults.sampling.min_p = args.min_p;
        defaults.sampling.repetition_penalty = args.repetition_penalty;
        defaults.sampling.presence_penalty = args.presence_penalty;
        defaults.sampling.frequency_penalty = args.frequency_penalty;
        defaults.thinks = args.thinking;
        defaults.thinking.effort = args.reasoning_effort;
        defaults.thinking.budget = args.thinking_budget;
        defaults.variables = args.chat_template_kwargs.unwrap_or_default();

        // As variables these would outrank a request's own switch and effort, which no default may.
        for name in ["thinking", "enable_thinking"] {
            let thinks = defaults.variables.shift_remove(name).and_then(|value| value.as_bool());
            defaults.thinks = defaults.thinks.or(thinks);
        }
        if let Some(Value::String(effort)) = defaults.variables.get("reasoning_effort") {
            defaults.thinking.effort.get_or_insert(effort.clone());
            defaults.variables.shift_remove("reasoning_effort");
        }
        defaults
    }
}

fn number(text: &str, range: RangeInclusive<f64>) -> Result<f64, String> {
    let number = text.parse().ok().filter(|number| range.contains(number));
    number.ok_or_else(|| format!("give a number from {} to {}", range.start(), range.end()))
}

fn json_object(text: &str) -> Result<Map<String, Value>, String> {
    serde_json::from_str(text)
        .map_err(|error| format!(r#"give a JSON object, such as '{{"name": true}}' ({error})"#))
}
