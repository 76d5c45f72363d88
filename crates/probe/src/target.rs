//! One model on one server, and how names and servers pair up.

use std::sync::Arc;

use truetoken_codec::{Codec, Family};
use truetoken_turn::{Hosting, ServedModel, Server};

use crate::Error;

/// One model on one server.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Target {
    /// The server.
    pub server: Server,
    /// The name that requests use.
    pub model: String,
    /// The model's markup, where it should not be recognised from its files, name or output.
    pub family: Option<Family>,
    /// The model's own files, and the folder or id that they came from. With them, token mode can find a cause.
    pub files: Option<(String, Arc<Codec>)>,
    /// Whether the server's prompts should equal those that the files give.
    pub compares_prompts: bool,
    /// The environment variable that holds the server's key, for messages and curl lines.
    pub key_variable: Option<String>,
}

impl Target {
    /// Gives each server those of `names` that it serves, or else its only model.
    pub fn pair(servers: Vec<Server>, names: &[String]) -> Result<Vec<Self>, Error> {
        let mut targets = Vec::new();
        for server in &servers {
            let mut chosen: Vec<_> = names.iter().filter(|name| serves(server, name, &servers)).collect();
            if chosen.is_empty() {
                let [only] = server.models.as_slice() else {
                    return Err(choose_a_model(server, names.first()));
                };
                chosen.push(&only.name);
            }
            targets.extend(chosen.into_iter().map(|model| Self {
                server: server.clone(),
                model: model.clone(),
                family: None,
                files: None,
                compares_prompts: false,
                key_variable: None,
            }));
        }
        let unserved = names.iter().find(|name| targets.iter().all(|target| target.model != **name));
        match (unserved, servers.first()) {
            (Some(name), Some(server)) => Err(choose_a_model(server, Some(name))),
            _ => Ok(targets),
        }
    }

    /// Whether the server is an inference engine that its operator can upgrade and launch again.
    pub fn is_self_hosted(&self) -> bool {
        self.server.capabilities().hosting == Hosting::Own
    }

    /// Whether a request could cost money. Many hosts run a stock engine and say so, but they all want a key.
    pub(crate) fn may_charge(&self) -> bool {
        let has_price = self.listed().is_some_and(|listed| !listed.card["pricing"].is_null());
        !self.is_self_hosted() || self.server.endpoint.has_key() || has_price
    }

    /// The most tokens in a prompt and its turn together, if the server says.
    pub(crate) fn context(&self) -> Option<usize> {
        self.listed()?.context
    }

    /// Whether the model takes images, if the server says. OpenRouter says it in the model's card.
    pub(crate) fn sees_images(&self) -> Option<bool> {
        let listed = self.listed()?;
        let inputs = listed.card["architecture"]["input_modalities"].as_array();
        listed.sees_images.or(inputs.map(|inputs| inputs.contains(&"image".into())))
    }

    pub(crate) fn listed(&self) -> Option<&ServedModel> {
        self.server.model(&self.model)
    }

    pub(crate) fn codec(&self) -> Option<&Arc<Codec>> {
        self.files.as_ref().map(|(_, codec)| codec)
    }

    /// The family as far as it can be told without asking the model.
    pub(crate) fn known_family(&self) -> Family {
        let of_files = self.codec().map(|codec| codec.family());
        self.family.or(of_files).unwrap_or_else(|| self.advertised_family())
    }

    /// The family that the server's own description suggests.
    pub(crate) fn advertised_family(&self) -> Family {
        self.listed().map_or_else(|| Family::of_model_name(&self.model), |listed| listed.family)
    }

    pub(crate) fn is_gateway(&self) -> bool {
        is_gateway(&self.server)
    }

    pub(crate) fn server_name(&self) -> &'static str {
        if self.is_gateway() { "truetoken" } else { self.server.dialect.title() }
    }
}

/// Whether `server`, which is one of `all`, should be asked for the model called `name`.
fn serves(server: &Server, name: &str, all: &[Server]) -> bool {
    if server.models.is_empty() || server.model(name).is_some() {
        return true;
    }
    // A name that another server lists was meant for that one.
    let is_listed_elsewhere = all.iter().any(|other| other.model(name).is_some());
    server.may_serve(name) && !is_gateway(server) && !is_listed_elsewhere
}

fn is_gateway(server: &Server) -> bool {
    server.models.first().is_some_and(|model| model.card["owned_by"] == "truetoken")
}

pub(crate) fn choose_a_model(server: &Server, wrong: Option<&String>) -> Error {
    const SHOWN: usize = 10;
    let url = &server.endpoint;
    if server.models.is_empty() {
        return Error::new(format!(
            "{url} lists no models; check that it is the API's URL, or give --served-model"
        ));
    }
    let mut names: Vec<_> = server.models.iter().map(|model| model.name.as_str()).collect();
    // A host lists hundreds, so those that share most words with the wrong name come first.
    let wanted = wrong.map(|name| name.to_lowercase()).unwrap_or_default();
    let words = wanted.split(|character: char| !character.is_alphanumeric());
    names.sort_by_cached_key(|name| words.clone().filter(|word| !name.to_lowercase().contains(word)).count());
    let more = if names.len() > SHOWN { format!(" and {} more", names.len() - SHOWN) } else { String::new() };
    names.truncate(SHOWN);
    let choice = format!("give --served-model one of {}{more}", names.join(", "));
    Error::new(match wrong {
        Some(name) => format!("{url} does not serve {name}; {choice}"),
        None => format!("{url} serves several models; {choice}"),
    })
}
