//! Finds out which server is at an endpoint, and what it serves.

use std::{fmt, str::FromStr};

use reqwest::Method;
use serde_json::{Value, json};
use truetoken_codec::{Family, Tokenizer};

use super::Endpoint;
use crate::{Error, ErrorKind};

/// A kind of server, with its own way of speaking the chat API.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "they are the servers' names")]
pub enum Dialect {
    Vllm,
    Sglang,
    LlamaCpp,
    OpenRouter,
    Moonshot,
    /// Any other OpenAI-compatible server.
    OpenAi,
}

impl Dialect {
    const ALL: [Self; 6] =
        [Self::Vllm, Self::Sglang, Self::LlamaCpp, Self::OpenRouter, Self::Moonshot, Self::OpenAi];

    /// The name that `--dialect` takes.
    pub fn name(self) -> &'static str {
        match self {
            Self::Vllm => "vllm",
            Self::Sglang => "sglang",
            Self::LlamaCpp => "llama.cpp",
            Self::OpenRouter => "openrouter",
            Self::Moonshot => "moonshot",
            Self::OpenAi => "openai",
        }
    }

    /// Whether it takes and returns token ids. These are also the servers that people run themselves.
    pub fn has_token_mode(self) -> bool {
        matches!(self, Self::Vllm | Self::Sglang | Self::LlamaCpp)
    }

    fn recognise(host: &str, card: &Value) -> Self {
        match (host, card["owned_by"].as_str().unwrap_or_default()) {
            ("openrouter.ai", _) => Self::OpenRouter,
            ("api.moonshot.ai" | "api.moonshot.cn", _) | (_, "moonshot") => Self::Moonshot,
            (_, "vllm") => Self::Vllm,
            (_, "sglang") => Self::Sglang,
            (_, "llamacpp") => Self::LlamaCpp,
            _ if card["top_provider"].is_object() => Self::OpenRouter,
            _ => Self::OpenAi,
        }
    }
}

impl FromStr for Dialect {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|dialect| dialect.name().eq_ignore_ascii_case(name));
        found.ok_or_else(|| format!("choose one of {}", Self::ALL.map(Self::name).join(", ")))
    }
}

impl fmt::Display for Dialect {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

/// A model that a server lists.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ServedModel {
    /// The name that requests use.
    pub name: String,
    /// Where the server loaded it from, if it says: a hub id, or a path on the server's machine.
    pub source: Option<String>,
    /// The most tokens in a prompt and its completion together, if it says.
    pub context: Option<usize>,
    /// The family of the server's own template, if it shows it; else the one that the source or name suggests.
    pub family: Family,
    /// Its entry in the server's list.
    pub card: Value,
}

impl ServedModel {
    /// `settings` is what the server says of itself, which tells more than a card does.
    fn read(card: &Value, settings: &Value) -> Option<Self> {
        let name = card["id"].as_str()?;
        let sources =
            [&settings["tokenizer_path"], &settings["model_path"], &card["root"], &card["hugging_face_id"]];
        let source = sources.into_iter().filter_map(Value::as_str).find(|source| !source.is_empty());
        let contexts = [
            &card["max_model_len"],
            &card["meta"]["n_ctx"],
            &settings["default_generation_settings"]["n_ctx"],
            &card["context_length"],
        ];
        let guesses = [
            settings["chat_template"].as_str().map(Family::of_template),
            source.map(Family::of_model_name),
            Some(Family::of_model_name(name)),
        ];
        Some(Self {
            name: name.into(),
            source: source.map(Into::into),
            context: contexts
                .into_iter()
                .find_map(|count| count.as_u64().filter(|&count| count > 0)?.try_into().ok()),
            family: guesses
                .into_iter()
                .flatten()
                .find(|&family| family != Family::PLAIN)
                .unwrap_or(Family::PLAIN),
            card: card.clone(),
        })
    }
}

/// A server that has answered.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Server {
    /// Where it is.
    pub endpoint: Endpoint,
    /// Which one it is.
    pub dialect: Dialect,
    /// What it serves. Empty if it has no list.
    pub models: Vec<ServedModel>,
}

impl Server {
    /// Asks the server about itself. `dialect` overrides what it seems to be.
    pub async fn detect(endpoint: Endpoint, dialect: Option<Dialect>) -> Result<Self, Error> {
        let list = if_present(endpoint.get("/v1/models").await)?.unwrap_or_default();
        let cards = list["data"].as_array().or(list.as_array()).map_or(&[][..], Vec::as_slice);
        let first = cards.first().unwrap_or(&Value::Null);
        let dialect =
            dialect.unwrap_or_else(|| Dialect::recognise(&endpoint.host().unwrap_or_default(), first));
        let settings = match dialect {
            Dialect::Sglang => match if_present(endpoint.get("/model_info").await)? {
                None => if_present(endpoint.get("/get_model_info").await)?,
                found => found,
            },
            // With several models it is a router, whose settings are no one model's.
            Dialect::LlamaCpp if cards.len() == 1 => if_present(endpoint.get("/props").await)?,
            _ => None,
        };
        let settings = settings.unwrap_or_default();
        let models = cards.iter().filter_map(|card| ServedModel::read(card, &settings)).collect();
        Ok(Self { endpoint, dialect, models })
    }

    /// A server that cannot be asked about itself.
    pub fn unlisted(endpoint: Endpoint, dialect: Dialect) -> Self {
        Self { endpoint, dialect, models: Vec::new() }
    }

    /// Whether the server now serves other models than it did, or the same with another context, or is away and
    /// may come back so.
    pub async fn has_changed(&self) -> bool {
        let facts = |model: &ServedModel| {
            (
                model.name.clone(),
                model.source.clone(),
                model.context,
                model.family,
                model.card["meta"].clone(),
            )
        };
        match Self::detect(self.endpoint.clone(), Some(self.dialect)).await {
            Ok(now) => !now.models.iter().map(facts).eq(self.models.iter().map(facts)),
            Err(error) => error.kind == ErrorKind::Unavailable,
        }
    }

    /// The listed model of this name.
    pub fn model(&self, name: &str) -> Option<&ServedModel> {
        self.models.iter().find(|model| model.name == name)
    }

    /// Fails unless the server could take a request now.
    pub async fn check_health(&self) -> Result<(), Error> {
        let own_route = match self.dialect {
            dialect if dialect.has_token_mode() => Some("/health"),
            // Its list of models is public, and so says nothing of our key.
            Dialect::OpenRouter => Some("/v1/key"),
            _ => None,
        };
        for route in own_route.into_iter().chain(["/v1/models"]) {
            match self.endpoint.get(route).await {
                Err(error) if is_absent(&error) => {}
                // A 200 is healthy whatever its body.
                Err(Error { kind: ErrorKind::Broken, status: Some(200), .. }) | Ok(_) => break,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Whether the server's ids for a sample of text are `tokenizer`'s, or `None` if it will not say.
    pub async fn shares_vocabulary(&self, model: &str, tokenizer: &Tokenizer) -> Option<bool> {
        const SAMPLE: &str = "The quick brown fox jumps over the lazy dog";
        let body = match self.dialect {
            Dialect::LlamaCpp => json!({"model": model, "content": SAMPLE, "add_special": false}),
            _ => json!({"model": model, "prompt": SAMPLE, "add_special_tokens": false}),
        };
        let mut reply =
            self.endpoint.look_up(self.endpoint.request(Method::POST, "/tokenize").json(&body)).await.ok()?;
        let ids: Vec<u32> = serde_json::from_value(reply.get_mut("tokens")?.take()).ok()?;
        // Decoding, unlike encoding, does not depend on how each side splits the text.
        Some(tokenizer.decode(&ids).is_ok_and(|text| text.contains(SAMPLE)))
    }
}

/// Whether the route is missing, or a proxy in front of the server hides it.
fn is_absent(error: &Error) -> bool {
    error.kind == ErrorKind::Refused || error.status == Some(501)
}

fn if_present(answer: Result<Value, Error>) -> Result<Option<Value>, Error> {
    answer.map(Some).or_else(|error| if is_absent(&error) { Ok(None) } else { Err(error) })
}
