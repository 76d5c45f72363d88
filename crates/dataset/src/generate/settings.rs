//! The user's choices, and the request that they make of every turn.

use std::{num::NonZeroUsize, str::FromStr};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use truetoken_codec::{Conversation, Message, Quoting, Role, Start};
use truetoken_turn::{Connection, Hosting, Request, Sampling, ToolChoice};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{Error, Model};

/// The token limits where the user sets none. A thinking model that is cut short has often not begun its answer.
const MAX_TOKENS: usize = 4096;
const MAX_TOKENS_THINKING: usize = 16384;

/// How to generate. Those up to `seed` decide what the model writes, and cannot change within a run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// What is left out is the model's own setting. Its `seed` is ignored.
    pub sampling: Sampling,
    /// The most tokens in one turn.
    pub max_tokens: Option<NonZeroUsize>,
    /// Whether the model reasons first. `None` leaves it to the template.
    pub thinking: Option<bool>,
    /// Each turn's own seed follows from this one and the turn's id. Without it, a server is sent none.
    pub seed: Option<u64>,
    /// Whose earlier turns the model is shown. `None` keeps the run's choice, or else takes the default.
    pub history: Option<HistorySource>,
    /// When a recorded tool result may answer a call of the model's own.
    pub call_match: CallMatch,
    /// The most requests in flight, over all replicas.
    pub concurrency: NonZeroUsize,
    /// How often a failed request is sent again.
    pub retries: u32,
    /// The most US dollars for the run, earlier invocations included. Each shard has an equal part.
    pub budget: Option<f64>,
    /// The price for a server that reports no cost.
    pub price: Option<Price>,
    /// Which of OpenRouter's providers may serve.
    pub routing: Routing,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            sampling: Sampling::default(),
            max_tokens: None,
            thinking: None,
            seed: None,
            history: None,
            call_match: CallMatch::default(),
            concurrency: const { NonZeroUsize::new(128).unwrap() },
            retries: 8,
            budget: None,
            price: None,
            routing: Routing::default(),
        }
    }
}

/// Whose earlier turns stand in the prompt of a conversation's next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum HistorySource {
    /// The dataset's, where it has them. Every turn then gives a row, whatever the model wrote before.
    #[default]
    Recorded,
    /// The model's. A conversation ends where its calls are not the recorded ones, as no result fits them.
    Own,
}

/// What a model's call must share with a recorded one to get its result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CallMatch {
    /// The tool, and the arguments as JSON values.
    #[default]
    Arguments,
    /// The tool alone, though the result may then answer another question.
    Name,
}

/// US dollars for a million tokens, written `PROMPT,COMPLETION`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Price {
    /// Of the prompt.
    pub prompt: f64,
    /// Of the output.
    pub completion: f64,
}

impl Price {
    pub(super) fn of(self, prompt_tokens: u64, completion_tokens: u64) -> f64 {
        (prompt_tokens as f64 * self.prompt + completion_tokens as f64 * self.completion) / 1e6
    }

    /// The price in a model's entry of OpenRouter's `/models`, which has dollars for one token, as text.
    fn listed(card: &Value) -> Option<Self> {
        let prompt = dollars(card["pricing"]["prompt"].as_str()?)?;
        let completion = dollars(card["pricing"]["completion"].as_str()?)?;
        Some(Self { prompt: prompt * 1e6, completion: completion * 1e6 })
    }
}

impl FromStr for Price {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const HINT: &str = "write dollars per million prompt and output tokens, as in 0.6,3";
        let (prompt, completion) = text.split_once(',').ok_or(HINT)?;
        Ok(Self { prompt: dollars(prompt).ok_or(HINT)?, completion: dollars(completion).ok_or(HINT)? })
    }
}

fn dollars(text: &str) -> Option<f64> {
    text.trim().parse().ok().filter(|amount: &f64| amount.is_finite() && *amount >= 0.0)
}

/// OpenRouter's provider routing. An empty list sets no condition.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Routing {
    /// The only providers to use.
    pub only: Vec<String>,
    /// Providers never to use.
    pub ignore: Vec<String>,
    /// The precisions at which the model may be served, such as `int4`.
    pub quantizations: Vec<String>,
    /// The most that a provider may charge.
    pub max_price: Option<Price>,
}

impl Routing {
    /// The request's `provider` object.
    fn to_json(&self, also_ignore: &[String]) -> Map<String, Value> {
        let ignore = [&self.ignore, also_ignore].concat();
        let mut provider = Map::new();
        for (name, list) in
            [("only", &self.only), ("ignore", &ignore), ("quantizations", &self.quantizations)]
        {
            if !list.is_empty() {
                provider.insert(name.into(), json!(list));
            }
        }
        if let Some(Price { prompt, completion }) = self.max_price {
            // OpenRouter's request schema has prices as text.
            let price = json!({"prompt": prompt.to_string(), "completion": completion.to_string()});
            provider.insert("max_price".into(), price);
        }
        provider
    }
}

/// What all of a job's requests to one server share.
#[derive(Clone)]
pub(super) struct RequestTemplate {
    sampling: Sampling,
    thinking: Option<bool>,
    tool_choice: ToolChoice,
    seed: Option<u64>,
    /// Present if the server is OpenRouter.
    routing: Option<Routing>,
    pub(super) hosting: Hosting,
    pub(super) max_tokens: usize,
    /// The best that is known of what tokens cost before any are bought.
    pub(super) price: Option<Price>,
    /// The settings as the manifest stores them.
    pub(super) recorded: Map<String, Value>,
}

impl RequestTemplate {
    pub(super) fn new(
        settings: &Settings,
        model: &Model,
        connection: Option<&Connection>,
    ) -> Result<Self, Error> {
        let codec = &model.codec;
        let server = connection.and_then(Connection::server);
        let is_router = server.is_some_and(|server| server.capabilities().routes_providers);
        let given = &settings.sampling;
        if let Some(server) = server
            && server.capabilities().fixed_sampling
            && *given != Sampling::default()
        {
            let title = server.dialect.title();
            return Err(Error::Refused(format!(
                "{title}'s API fixes its sampling; leave out the sampling flags"
            )));
        }

        let thinks = settings.thinking.unwrap_or(thinks_by_default(model)?);
        let default_max_tokens = if thinks { MAX_TOKENS_THINKING } else { MAX_TOKENS };
        let max_tokens = settings.max_tokens.map_or(default_max_tokens, usize::from);

        let filled = given.filled(codec.sampling_defaults());
        let mut recorded = json!(filled).as_object().cloned().unwrap_or_default();
        recorded.insert("max_tokens".into(), max_tokens.into());
        recorded.insert("thinking".into(), thinks.into());
        recorded.insert("seed".into(), settings.seed.unwrap_or(0).into());

        let hosting = server.map_or(Hosting::Own, |server| server.capabilities().hosting);
        let served = connection.and_then(Connection::model);
        let listed_price = served.and_then(|served| Price::listed(&served.listed().card));
        let max_price = settings.routing.max_price.filter(|_| is_router || connection.is_none());
        Ok(Self {
            sampling: if hosting == Hosting::Own { filled } else { without_neutral_extensions(filled) },
            // Some of a router's providers think only when asked.
            thinking: settings.thinking.or((is_router && thinks).then_some(true)),
            // With no markup to read, calls stay the text that the model wrote, and token mode can be used.
            tool_choice: if codec.family().has_calls() { ToolChoice::Auto } else { ToolChoice::None },
            // vLLM samples each seeded request apart from the batch, and its CPU build (0.32) crashes on one under
            // chunked prefill. The embedded engine has no such cost.
            seed: settings.seed.or(server.is_none().then_some(0)),
            routing: is_router.then(|| settings.routing.clone()),
            hosting,
            max_tokens,
            price: settings.price.or(max_price).or(listed_price),
            recorded,
        })
    }

    pub(super) fn is_routed(&self) -> bool {
        self.routing.is_some()
    }

    /// Whether another provider could be asked in the place of one.
    pub(super) fn can_reroute(&self) -> bool {
        self.routing.as_ref().is_some_and(|routing| routing.only.len() != 1)
    }

    pub(super) fn with_thinking(&self, conversation: Conversation) -> Conversation {
        Conversation { thinking: self.thinking, ..conversation }
    }

    /// `sample` names the reply that is asked for, and decides its seed.
    ///
    /// Never streamed: llama.cpp (build 9222) leaves out of a stream the id of a token that ends inside a
    /// character, and other servers' parsers lose text between deltas.
    pub(super) fn request(
        &self,
        conversation: &Conversation,
        sample: &str,
        avoided_providers: &[String],
    ) -> Request {
        let mut request = Request::default();
        request.conversation = self.with_thinking(conversation.clone());
        request.max_tokens = Some(self.max_tokens);
        request.tool_choice = self.tool_choice.clone();
        request.sampling = self.sampling.clone();
        // Every server takes a seed of 31 bits.
        request.sampling.seed =
            self.seed.map(|seed| (xxh3_64_with_seed(sample.as_bytes(), seed) >> 33) as i64);
        if let Some(routing) = &self.routing {
            let provider = routing.to_json(avoided_providers);
            if !provider.is_empty() {
                request.passthrough.insert("provider", provider.into());
            }
            // By default, OpenRouter silently cuts the middle out of a long prompt on endpoints with a context of
            // 8,192 tokens or less. See "Message Transforms" in its docs.
            request.passthrough.insert("plugins", json!([{"id": "context-compression", "enabled": false}]));
        }
        request
    }
}

/// Hosted APIs may refuse a setting that they don't know, even at the value that changes nothing.
fn without_neutral_extensions(mut sampling: Sampling) -> Sampling {
    sampling.top_k.take_if(|count| *count < 0);
    sampling.repetition_penalty.take_if(|penalty| *penalty == 1.0);
    for setting in [&mut sampling.min_p, &mut sampling.presence_penalty, &mut sampling.frequency_penalty] {
        setting.take_if(|value| *value == 0.0);
    }
    sampling
}

/// Whether the model reasons where a request does not say.
fn thinks_by_default(model: &Model) -> Result<bool, Error> {
    let family = model.codec.family();
    let hello = Conversation { messages: vec![Message::new(Role::User, "Hello")], ..Conversation::default() };
    let prompt = model.codec.render(&hello, Quoting::Guarded)?;
    let opens_reasoning = Start::after(&prompt.text, family) == Start::Reasoning;
    Ok(opens_reasoning || family.thinks_by_default(&model.name))
}
