//! A drafter's rotary position embedding, as `transformers` defines each kind.

use std::f64::consts::TAU;

use serde_json::Value;

#[derive(Clone, Debug)]
pub(crate) struct Rope {
    pub(super) theta: f64,
    /// As a config holds it. The other fields follow from it.
    pub(super) scaling: Option<Value>,
    factor: f64,
    stretch: Stretch,
    /// Multiplies every sine and cosine.
    amplitude: f64,
}

/// Which waves are slowed by the factor. `fast` and `slow` count a wave's turns in the original context.
#[derive(Clone, Copy, Debug)]
enum Stretch {
    All,
    Llama3 { context: f64, fast: f64, slow: f64 },
    Yarn { context: f64, fast: f64, slow: f64 },
}

impl Rope {
    pub(super) fn plain(theta: f64) -> Self {
        Self { theta, scaling: None, factor: 1.0, stretch: Stretch::All, amplitude: 1.0 }
    }

    pub(super) fn new(theta: f64, scaling: Option<Value>) -> Result<Self, String> {
        let Some(settings) = &scaling else { return Ok(Self::plain(theta)) };
        let optional = |name: &str| settings[name].as_f64().filter(|&value| value > 0.0);
        let number =
            |name: &str| optional(name).ok_or(format!("the rope setting {name} is not a positive number"));
        let (factor, context) = (number("factor")?, number("original_max_position_embeddings"));
        let (stretch, amplitude) = match settings["rope_type"].as_str().or(settings["type"].as_str()) {
            Some("linear") => (Stretch::All, 1.0),
            Some("llama3") => {
                let (fast, slow) = (number("high_freq_factor")?, number("low_freq_factor")?);
                (Stretch::Llama3 { context: context?, fast, slow }, 1.0)
            }
            Some("yarn") => {
                let (fast, slow) =
                    (optional("beta_fast").unwrap_or(32.0), optional("beta_slow").unwrap_or(1.0));
                let growth = |rate: f64| 0.1 * rate * factor.max(1.0).ln() + 1.0;
                let rates = optional("mscale").zip(optional("mscale_all_dim"));
                let implied = rates.map_or(growth(1.0), |(over, under)| growth(over) / growth(under));
                (
                    Stretch::Yarn { context: context?, fast, slow },
                    optional("attention_factor").unwrap_or(implied),
                )
            }
            other => return Err(format!("rope_type {:?} is not supported", other.unwrap_or_default())),
        };
        Ok(Self { theta, scaling, factor, stretch, amplitude })
    }

    /// `[positions, head_dim]`: the cosines for a head's pairs, then the sines.
    pub(crate) fn table(&self, positions: usize, head_dim: usize) -> Vec<f32> {
        let frequencies: Vec<f64> = (0..head_dim / 2).map(|pair| self.frequency(pair, head_dim)).collect();
        let mut table = Vec::with_capacity(positions * head_dim);
        for position in 0..positions {
            for wave in [f64::cos, f64::sin] {
                let angles = frequencies.iter().map(|frequency| frequency * position as f64);
                table.extend(angles.map(|angle| (self.amplitude * wave(angle)) as f32));
            }
        }
        table
    }

    fn frequency(&self, pair: usize, head_dim: usize) -> f64 {
        let (pair, head_dim) = (pair as f64, head_dim as f64);
        let plain = self.theta.powf(-2.0 * pair / head_dim);
        let stretched = match self.stretch {
            Stretch::All => 1.0,
            Stretch::Llama3 { context, fast, slow } => (fast - context * plain / TAU) / (fast - slow),
            Stretch::Yarn { context, fast, slow } => {
                let pair_with = |turns: f64| head_dim / 2.0 * (context / (turns * TAU)).log(self.theta);
                let (first, last) =
                    (pair_with(fast).floor().max(0.0), pair_with(slow).ceil().min(head_dim - 1.0));
                (pair - first) / (last - first).max(0.001)
            }
        };
        plain + stretched.clamp(0.0, 1.0) * (plain / self.factor - plain)
    }
}
