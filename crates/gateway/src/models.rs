//! The models on the gateway's port, and which of them a request's name stands for.

use axum::http::StatusCode;
use truetoken_codec::Conversation;
use truetoken_turn::{Driver, Error, Record};

use crate::failure::Failure;

/// Sees each turn that is delivered or fails. It is called on the turn's own task, so it must not block.
pub type Observer = Box<dyn Fn(EndedTurn<'_>) + Send + Sync>;

/// What an [`Observer`] is told.
#[non_exhaustive]
pub struct EndedTurn<'a> {
    /// The id that its client and the log know it by.
    pub request_id: &'a str,
    /// The name of the key that its client presented, if that has one.
    pub key_name: Option<&'a str>,
    /// The conversation as its client sent it.
    pub conversation: Conversation,
    /// The turn that was delivered, or why none was.
    pub outcome: Result<&'a Record, &'a Error>,
}

/// One upstream, as clients reach it.
#[non_exhaustive]
pub struct Served {
    /// What runs its turns.
    pub driver: Driver,
    /// How clients ask for it. Without that, it takes every request, and its driver reads the request's name.
    pub naming: Option<Naming>,
    /// Told of every turn that ends, unless its client cancelled it.
    pub observer: Option<Observer>,
}

/// The names of one model among several.
pub struct Naming {
    /// Its name in the list of models, the metrics and the log.
    pub name: String,
    /// Other names for it. One that ends in `*` stands for all that begin so, and the longest match counts.
    pub aliases: Vec<String>,
    /// The name that its driver is asked for.
    pub upstream_name: String,
}

impl Served {
    /// A model that takes every request.
    pub fn new(driver: Driver) -> Self {
        Self { driver, naming: None, observer: None }
    }

    pub(crate) fn name(&self) -> Option<&str> {
        self.naming.as_ref().map(|naming| naming.name.as_str())
    }
}

impl Naming {
    /// How closely these names match `asked`, if they do. A whole name outranks every pattern.
    fn closeness(&self, asked: &str) -> Option<usize> {
        let matches =
            self.aliases.iter().chain([&self.name]).filter_map(|name| match name.strip_suffix('*') {
                Some(start) => asked.starts_with(start).then_some(start.len()),
                None => (name == asked).then_some(usize::MAX),
            });
        matches.max()
    }
}

/// The place among `models` of the one that answers to `asked`.
pub(crate) fn find(models: &[Served], asked: Option<&str>) -> Result<usize, Failure> {
    let asked = asked.unwrap_or_default();
    let matches = models.iter().enumerate().filter_map(|(place, model)| {
        let closeness = model.naming.as_ref().map_or(Some(0), |naming| naming.closeness(asked))?;
        Some((closeness, place))
    });
    if let Some((_, place)) = matches.max() {
        return Ok(place);
    }
    let names: Vec<_> = models.iter().filter_map(Served::name).collect();
    let message =
        format!("there is no model called {:?}; choose one of {}", format!("{asked:.200}"), names.join(", "));
    Err(Failure::new(StatusCode::NOT_FOUND, "model_not_found", message))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_whole_name_outranks_a_long_pattern_and_that_a_short_one() {
        let aliases = ["claude-*", "claude-haiku-*"].map(String::from).into();
        let naming = Naming { name: "small".into(), aliases, upstream_name: String::new() };
        let closeness =
            ["gpt-5", "smaller", "claude-opus", "claude-haiku-4", "small"].map(|name| naming.closeness(name));
        assert_eq!(closeness, [None, None, Some(7), Some(13), Some(usize::MAX)]);
    }
}
