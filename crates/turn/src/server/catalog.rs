//! One running server: which kind it is, and which models it lists.

use reqwest::Method;
use serde_json::Value;
use truetoken_codec::{Family, Tokenizer};

use super::{Capabilities, Description, Dialect, Hosting, Signs};
use crate::{Endpoint, Error, ErrorKind};

/// A server that has answered.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Server {
    /// Where it is.
    pub endpoint: Endpoint,
    /// Which kind it is.
    pub dialect: Dialect,
    /// What it serves. Empty if it has no list.
    pub models: Vec<ServedModel>,
    pub(crate) description: Description,
}

/// A model that a server lists.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ServedModel {
    /// The name that requests use.
    pub name: String,
    /// The model that it adapts, if it is a LoRA adapter.
    pub base: Option<String>,
    /// Where the server loaded it from, if it says: a hub id, or a path on the server's machine.
    pub source: Option<String>,
    /// The most tokens in a prompt and its completion together, if the server says.
    pub context: Option<usize>,
    /// The family that the server's template or parsers show; else the one that the source or name suggests.
    pub family: Family,
    /// Whether it can see images, if the server says.
    pub sees_images: Option<bool>,
    /// Its entry in the server's list.
    pub card: Value,
}

impl Server {
    /// Asks the server about itself. `dialect` overrides what it seems to be.
    pub async fn detect(endpoint: Endpoint, dialect: Option<Dialect>) -> Result<Self, Error> {
        let mut software = String::new();
        let mut list = Value::Null;
        if let Some(mut answer) =
            if_present(endpoint.open_lookup(endpoint.request(Method::GET, "/v1/models")).await)?
        {
            list = answer.next().await?.unwrap_or_default();
            software = answer.software;
        }
        let cards = list["data"].as_array().or(list.as_array()).map_or(&[][..], Vec::as_slice);
        let host = endpoint.host().unwrap_or_default();
        let signs = Signs { host: &host, software: &software, card: cards.first().unwrap_or(&Value::Null) };
        let is_guess = dialect.is_none();
        let mut dialect = dialect.unwrap_or_else(|| Dialect::recognise(&signs));
        let mut description = dialect.0.describe(&endpoint, cards).await?;
        if is_guess && !dialect.0.is_confirmed_by(&description) {
            dialect = Dialect::GENERIC;
            description = Description::default();
        }

        let mut models: Vec<_> =
            cards.iter().filter_map(|card| ServedModel::read(card, &description)).collect();
        inherit_from_bases(&mut models);
        Ok(Self { endpoint, dialect, models, description })
    }

    /// A server that cannot be asked about itself.
    pub fn unlisted(endpoint: Endpoint, dialect: Dialect) -> Self {
        Self { endpoint, dialect, models: Vec::new(), description: Description::default() }
    }

    /// What a server of its kind can do.
    pub fn capabilities(&self) -> Capabilities {
        self.dialect.capabilities()
    }

    /// Its version, if it says.
    pub fn version(&self) -> Option<String> {
        self.description.version.map(|version| version.to_string())
    }

    /// The listed model of this name.
    pub fn model(&self, name: &str) -> Option<&ServedModel> {
        self.models.iter().find(|model| model.name == name)
    }

    /// The model that the server would take this name for: one that it lists, or an adapter in its own spelling.
    pub(crate) fn resolve(&self, name: &str) -> Option<ServedModel> {
        if let Some(listed) = self.model(name) {
            return Some(listed.clone());
        }
        self.models.iter().find_map(|base| {
            let adapter = self.dialect.0.adapter_in(name, &base.name)?;
            Some(ServedModel { name: adapter.into(), base: Some(base.name.clone()), ..base.clone() })
        })
    }

    /// Whether a request under this name could be served. Services accept names that they don't list, such as
    /// OpenRouter's with a `:nitro` suffix.
    pub fn may_serve(&self, name: &str) -> bool {
        self.capabilities().hosting != Hosting::Own || self.models.is_empty() || self.resolve(name).is_some()
    }

    /// Fails unless the server could take a request now.
    pub async fn check_health(&self) -> Result<(), Error> {
        for route in self.dialect.0.health_route().into_iter().chain(["/v1/models"]) {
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
        let request = self.endpoint.request(Method::POST, "/tokenize");
        let request = request.json(&self.dialect.0.tokenize_body(model, SAMPLE));
        let mut reply = self.endpoint.look_up(request).await.ok()?;
        let ids: Vec<u32> = serde_json::from_value(reply.get_mut("tokens")?.take()).ok()?;
        // Decoding, unlike encoding, does not depend on how each side splits the text.
        Some(tokenizer.decode(&ids).is_ok_and(|text| text.contains(SAMPLE)))
    }
}

impl ServedModel {
    /// A model of which only the name is known.
    pub(crate) fn named(name: &str) -> Self {
        Self {
            name: name.into(),
            base: None,
            source: None,
            context: None,
            family: Family::of_model_name(name),
            sees_images: None,
            card: Value::Null,
        }
    }

    /// Whether `other` is the same model, so that what was settled for this one still holds.
    pub(crate) fn has_weights_of(&self, other: &Self) -> bool {
        let same_card = ["owned_by", "meta"].iter().all(|field| self.card[field] == other.card[field]);
        same_card && self.source == other.source && self.family == other.family
    }

    /// Whether `other` says all that this does.
    pub(crate) fn is_described_as(&self, other: &Self) -> bool {
        self.name == other.name && self.context == other.context && self.has_weights_of(other)
    }

    fn read(card: &Value, server: &Description) -> Option<Self> {
        let name = card["id"].as_str()?;
        let source = server.source.as_deref().or(text(&card["root"])).or(text(&card["hugging_face_id"]));
        let listed_context = positive(&card["max_model_len"])
            .or(positive(&card["meta"]["n_ctx"]))
            .or(positive(&card["context_length"]))
            .or(positive(&card["context_window"]));
        // A parser or an architecture is shared by models whose markup differs.
        let shown = server.family.map(|family| family.for_model_name(source.unwrap_or(name)));
        let families = [
            shown,
            source.map(Family::of_model_name),
            Some(Family::of_model_name(name)),
            server.vocabulary_family,
        ];
        Some(Self {
            name: name.into(),
            base: text(&card["parent"]).filter(|&parent| parent != name).map(Into::into),
            source: source.map(Into::into),
            context: listed_context.into_iter().chain(server.context).min(),
            family: families
                .into_iter()
                .flatten()
                .find(|&family| family != Family::PLAIN)
                .unwrap_or(Family::PLAIN),
            sees_images: server.sees_images,
            card: card.clone(),
        })
    }
}

/// An adapter's card has no context, and the path of the adapter rather than of a tokenizer.
fn inherit_from_bases(models: &mut [ServedModel]) {
    for index in 0..models.len() {
        let Some(base_name) = &models[index].base else { continue };
        let Some(base) = models.iter().find(|model| model.name == *base_name).cloned() else { continue };
        let adapter = &mut models[index];
        adapter.source = base.source;
        adapter.context = base.context;
        adapter.family = base.family;
    }
}

pub(super) fn text(value: &Value) -> Option<&str> {
    value.as_str().filter(|text| !text.is_empty())
}

pub(super) fn positive(value: &Value) -> Option<usize> {
    value.as_u64().filter(|&count| count > 0)?.try_into().ok()
}

/// Whether the route is missing, or a proxy in front of the server hides it.
fn is_absent(error: &Error) -> bool {
    error.kind == ErrorKind::Refused || error.status == Some(501)
}

pub(super) fn if_present<T>(answer: Result<T, Error>) -> Result<Option<T>, Error> {
    match answer {
        Ok(value) => Ok(Some(value)),
        Err(error) if is_absent(&error) => Ok(None),
        Err(error) => Err(error),
    }
}
