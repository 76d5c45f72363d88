//! Reads a config's rotary position embedding.

use std::path::Path;

use serde_json::Value;

use crate::Error;
use crate::rope::{Blend, Rope, Scaling};

pub(super) const DEFAULT_THETA: f64 = 10_000.0;
const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";

/// `transformers` 4 writes `rope_theta` beside `rope_scaling`; version 5 puts both in `rope_parameters`.
pub(super) struct RopeSettings<'a> {
    pub(super) file: &'a Value,
    pub(super) path: &'a Path,
}

impl<'a> RopeSettings<'a> {
    pub(super) fn theta(&self) -> Result<f64, Error> {
        self.number_or("rope_theta", DEFAULT_THETA)
    }

    /// The object that names a kind of scaling, if there is one.
    pub(super) fn scaling(&self) -> Option<&'a Value> {
        [&self.file["rope_scaling"], &self.file["rope_parameters"]]
            .into_iter()
            .find(|place| kind_in(place).is_some())
    }

    pub(super) fn read(&self) -> Result<Rope, Error> {
        if let Some(part) = self.get("partial_rotary_factor").filter(|part| part.as_f64() != Some(1.0)) {
            return Err(Error::Unsupported(format!("partial_rotary_factor {part}")));
        }
        let plain = Rope::plain(self.theta()?);
        let Some(kind) = self.scaling().and_then(kind_in) else { return Ok(plain) };
        match kind.as_str() {
            Some("linear") => Ok(Rope { factor: self.number("factor")?, ..plain }),
            Some("llama3") => self.llama3(plain),
            Some("yarn") => self.yarn(plain),
            _ => Err(Error::Unsupported(format!("rope_type {kind}"))),
        }
    }

    fn llama3(&self, plain: Rope) -> Result<Rope, Error> {
        let factor = self.number("factor")?;
        let blend = Blend {
            slow: self.number("low_freq_factor")?,
            fast: self.number("high_freq_factor")?,
            context: self.number(ORIGINAL_CONTEXT)?,
        };
        Ok(Rope { scaling: Scaling::Llama3(blend), factor, ..plain })
    }

    fn yarn(&self, plain: Rope) -> Result<Rope, Error> {
        let factor = self.number("factor")?;
        let context = match self.get(ORIGINAL_CONTEXT) {
            Some(_) => self.number(ORIGINAL_CONTEXT)?,
            None => self.number("max_position_embeddings")?,
        };
        let blend = Blend {
            context,
            fast: self.positive("beta_fast").unwrap_or(32.0),
            slow: self.positive("beta_slow").unwrap_or(1.0),
        };
        let truncate = self.get("truncate").is_none_or(|truncate| *truncate != false);
        let implied_amplitude = match (self.positive("mscale"), self.positive("mscale_all_dim")) {
            (Some(over), Some(under)) => yarn_gain(factor, over) / yarn_gain(factor, under),
            _ => yarn_gain(factor, 1.0),
        };
        let amplitude = self.positive("attention_factor").unwrap_or(implied_amplitude);
        Ok(Rope { scaling: Scaling::Yarn { blend, truncate }, factor, amplitude, ..plain })
    }

    fn get(&self, name: &str) -> Option<&'a Value> {
        let places = [&self.file["rope_scaling"], &self.file["rope_parameters"], self.file];
        places.iter().map(|place| &place[name]).find(|value| !value.is_null())
    }

    fn positive(&self, name: &str) -> Option<f64> {
        self.get(name)?.as_f64().filter(|&value| value > 0.0)
    }

    fn number(&self, name: &str) -> Result<f64, Error> {
        self.positive(name).ok_or_else(|| {
            Error::damaged(self.path, format!("the rope setting {name} is not a positive number"))
        })
    }

    fn number_or(&self, name: &str, default: f64) -> Result<f64, Error> {
        if self.get(name).is_some() { self.number(name) } else { Ok(default) }
    }
}

/// The kind of scaling that `place` names, unless it is none.
fn kind_in(place: &Value) -> Option<&Value> {
    [&place["rope_type"], &place["type"]].into_iter().find(|kind| !kind.is_null() && *kind != "default")
}

fn yarn_gain(factor: f64, rate: f64) -> f64 {
    0.1 * rate * factor.max(1.0).ln() + 1.0
}
