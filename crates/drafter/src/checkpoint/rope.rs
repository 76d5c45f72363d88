//! A drafter's rotary position embedding, as `transformers` defines each kind.

use std::f64::consts::TAU;

use serde_json::Value;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Rope {
    theta: f64,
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
    /// `transformers` 4 writes `rope_theta` beside `rope_scaling`; version 5 puts both in `rope_parameters`.
    pub(super) fn read(config: &Value) -> Result<Self, String> {
        let places = [&config["rope_scaling"], &config["rope_parameters"], config];
        let find = |name: &str| places.iter().map(|place| &place[name]).find(|value| !value.is_null());
        let optional = |name: &str| find(name).and_then(Value::as_f64).filter(|&value| value > 0.0);
        let number =
            |name: &str| optional(name).ok_or(format!("the rope setting {name} is not a positive number"));
        if optional("partial_rotary_factor").is_some_and(|part| part != 1.0) {
            return Err("partial_rotary_factor is not supported".into());
        }

        let theta = optional("rope_theta").unwrap_or(10_000.0);
        let plain = Self { theta, factor: 1.0, stretch: Stretch::All, amplitude: 1.0 };
        let kind = find("rope_type").or(find("type")).and_then(Value::as_str).unwrap_or("default");
        if kind == "default" {
            return Ok(plain);
        }
        let scaled = Self { factor: number("factor")?, ..plain };
        let context = number("original_max_position_embeddings");
        match kind {
            "linear" => Ok(scaled),
            "llama3" => {
                let (fast, slow) = (number("high_freq_factor")?, number("low_freq_factor")?);
                Ok(Self { stretch: Stretch::Llama3 { context: context?, fast, slow }, ..scaled })
            }
            "yarn" => {
                let (fast, slow) =
                    (optional("beta_fast").unwrap_or(32.0), optional("beta_slow").unwrap_or(1.0));
                let growth = |rate: f64| 0.1 * rate * scaled.factor.max(1.0).ln() + 1.0;
                let rates = optional("mscale").zip(optional("mscale_all_dim"));
                let implied = rates.map_or(growth(1.0), |(over, under)| growth(over) / growth(under));
                let amplitude = optional("attention_factor").unwrap_or(implied);
                Ok(Self { stretch: Stretch::Yarn { context: context?, fast, slow }, amplitude, ..scaled })
            }
            other => Err(format!("rope_type {other:?} is not supported")),
        }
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
