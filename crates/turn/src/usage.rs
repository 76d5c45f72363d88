//! What a turn cost.

use std::{iter::Sum, ops::AddAssign};

use serde_json::{Map, Value, json};

/// The fields in which OpenRouter reports money.
const CHARGES: [&str; 2] = ["cost", "cost_details"];

/// Tokens sent and sampled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TokenCounts {
    /// The tokens that were sent.
    pub prompt: usize,
    /// The tokens that were sampled.
    pub completion: usize,
}

impl TokenCounts {
    /// What is left of these counts without `part`.
    pub fn less(self, part: Self) -> Self {
        Self {
            prompt: self.prompt.saturating_sub(part.prompt),
            completion: self.completion.saturating_sub(part.completion),
        }
    }
}

impl AddAssign for TokenCounts {
    fn add_assign(&mut self, more: Self) {
        self.prompt = self.prompt.saturating_add(more.prompt);
        self.completion = self.completion.saturating_add(more.completion);
    }
}

impl Sum for TokenCounts {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        let mut total = Self::default();
        for part in parts {
            total += part;
        }
        total
    }
}

/// The size of a turn, as the chat API's `usage` gives it. Agents compact their history by it.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Usage {
    /// The length of the prompt.
    pub prompt_tokens: usize,
    /// The length of the output.
    pub completion_tokens: usize,
    /// The other fields of the chat API's `usage`.
    pub details: Map<String, Value>,
}

impl Usage {
    pub(crate) fn new(counts: TokenCounts) -> Self {
        Self { prompt_tokens: counts.prompt, completion_tokens: counts.completion, details: Map::new() }
    }

    pub(crate) fn from_json(mut fields: Map<String, Value>) -> Self {
        let prompt = take_count(&mut fields, "prompt_tokens").unwrap_or(0);
        let completion = take_count(&mut fields, "completion_tokens").unwrap_or(0);
        fields.shift_remove("total_tokens");
        let mut usage = Self::new(TokenCounts { prompt, completion });
        // Only Moonshot has this one at the top.
        if let Some(count) = take_count(&mut fields, "cached_tokens") {
            usage.set_cached_tokens(count);
        }
        fields.retain(|_, value| !value.is_null());
        usage.details.extend(fields);
        usage
    }

    /// The prompt's and the output's length.
    pub fn counts(&self) -> TokenCounts {
        TokenCounts { prompt: self.prompt_tokens, completion: self.completion_tokens }
    }

    /// The part of the prompt that the server had in its cache, if it says.
    pub fn cached_tokens(&self) -> Option<u64> {
        self.details.get("prompt_tokens_details")?["cached_tokens"].as_u64()
    }

    /// The part of the output that was reasoning, if that is known.
    pub fn reasoning_tokens(&self) -> Option<u64> {
        self.details.get("completion_tokens_details")?["reasoning_tokens"].as_u64()
    }

    /// All that the turn cost in US dollars, if the provider says.
    ///
    /// Under OpenRouter's bring-your-own-key, `cost` is only its fee, and the provider bills the rest. Other replies
    /// may repeat `cost` as the provider's part. The example in its "Usage Accounting" page has no `is_byok`.
    pub fn cost(&self) -> Option<f64> {
        let charge = self.details.get("cost").and_then(Value::as_f64);
        let breakdown = self.details.get("cost_details").unwrap_or(&Value::Null);
        let Some(providers_part) = breakdown["upstream_inference_cost"].as_f64() else { return charge };
        let fee = charge.unwrap_or(0.0);
        let is_byok = self.details.get("is_byok").and_then(Value::as_bool).unwrap_or(providers_part > fee);
        if is_byok { Some(fee + providers_part) } else { charge }
    }

    /// The chat API's form.
    pub fn to_json(&self) -> Value {
        let mut usage = json!({
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens.saturating_add(self.completion_tokens),
        });
        for (name, value) in &self.details {
            usage[name] = value.clone();
        }
        usage
    }

    pub(crate) fn set_cached_tokens(&mut self, count: usize) {
        self.set_detail("prompt_tokens_details", "cached_tokens", count);
    }

    pub(crate) fn set_reasoning_tokens(&mut self, count: usize) {
        self.set_detail("completion_tokens_details", "reasoning_tokens", count.min(self.completion_tokens));
    }

    fn set_detail(&mut self, group: &str, name: &str, count: usize) {
        match self.details.get_mut(group) {
            Some(Value::Object(details)) => _ = details.insert(name.into(), count.into()),
            _ => _ = self.details.insert(group.into(), json!({name: count})),
        }
    }
}

/// The money that a host charged for a turn's attempts together.
#[derive(Debug, Default)]
pub(crate) struct Charges(Map<String, Value>);

impl Charges {
    pub(crate) fn add(&mut self, usage: &Usage) {
        for name in CHARGES {
            if let Some(charge) = usage.details.get(name) {
                add_numbers(self.0.entry(name).or_insert(Value::Null), charge);
            }
        }
    }

    /// Puts the sum in place of the one attempt's charge that `usage` has.
    pub(crate) fn write_into(self, usage: &mut Usage) {
        usage.details.extend(self.0);
    }
}

fn take_count(fields: &mut Map<String, Value>, name: &str) -> Option<usize> {
    fields.shift_remove(name)?.as_u64()?.try_into().ok()
}

fn add_numbers(total: &mut Value, more: &Value) {
    match (&mut *total, more) {
        (Value::Object(totals), Value::Object(more)) => {
            for (name, value) in more {
                add_numbers(totals.entry(name).or_insert(Value::Null), value);
            }
        }
        (Value::Number(sum), Value::Number(more)) => {
            *total = (sum.as_f64().unwrap_or(0.0) + more.as_f64().unwrap_or(0.0)).into();
        }
        (_, Value::Null) => {}
        _ => *total = more.clone(),
    }
}
