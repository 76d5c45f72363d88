//! Llama and EAGLE-3 written plainly, in f64, a token at a time.

use std::f64::consts::TAU;

use crate::tiny::Tiny;

type Vector = Vec<f64>;

/// The logits after each of the `tokens`.
pub(crate) fn logits(model: &Tiny, tokens: &[u32]) -> Vec<Vector> {
    let head = if model.config["tie_word_embeddings"] == true { "model.embed_tokens" } else { "lm_head" };
    let states = streams(model, tokens).pop().unwrap();
    states.iter().map(|state| linear(model, head, &norm(model, "model.norm", state))).collect()
}

/// Each token's residual stream before each block, and after the last.
pub(crate) fn streams(model: &Tiny, tokens: &[u32]) -> Vec<Vec<Vector>> {
    let mut streams: Vec<Vec<Vector>> =
        vec![tokens.iter().map(|&token| embed(model, "model.embed_tokens", token)).collect()];
    for layer in 0..model.size("num_hidden_layers") {
        let prefix = format!("model.layers.{layer}");
        let mut block = Block { model, prefix: &prefix, keys: Vec::new(), values: Vec::new() };
        let mut next = Vec::new();
        for state in &streams[layer] {
            let input = norm(model, &format!("{prefix}.input_layernorm"), state);
            next.push(block.step(&input, state.clone()));
        }
        streams.push(next);
    }
    streams
}

/// The `count` tokens that `drafter` guesses after `tokens`, given the model's `streams` for all but the last.
pub(crate) fn drafts(
    model: &Tiny,
    drafter: &Tiny,
    streams: &[Vec<Vector>],
    tokens: &[u32],
    count: usize,
) -> Vec<u32> {
    let mut block = Block { model: drafter, prefix: "midlayer", keys: Vec::new(), values: Vec::new() };
    let mut output = Vector::new();
    for (position, &next) in tokens[1..].iter().enumerate() {
        output = draft_step(model, &mut block, fuse_taps(drafter, streams, position), next);
    }

    let mut drafts = Vec::new();
    for _ in 0..count {
        let normed = norm(drafter, "norm", &output);
        let index = ranked(&linear(drafter, "lm_head", &normed))[0];
        let token = index as u32 + drafter.tensors["d2t"].values[index] as u32;
        let feature = if drafter.has("norm_output") { normed } else { output };
        output = draft_step(model, &mut block, feature, token);
        drafts.push(token);
    }
    drafts
}

/// The drafter's first feature at `position`, from the model's three tapped streams.
fn fuse_taps(drafter: &Tiny, streams: &[Vec<Vector>], position: usize) -> Vector {
    let mut taps = Vector::new();
    for slot in 0..3 {
        let tap = drafter.config["eagle_aux_hidden_state_layer_ids"][slot].as_u64().unwrap();
        let state = &streams[tap as usize][position];
        if drafter.has("fc_norm") {
            taps.extend(norm(drafter, &format!("fc_norm.{slot}"), state));
        } else {
            taps.extend(state);
        }
    }
    if drafter.has("norm_before_fc") {
        taps = norm(drafter, "input_norm", &taps);
    }
    linear(drafter, "fc", &taps)
}

/// Runs the drafter's `block` on a feature and the token that follows it.
fn draft_step(model: &Tiny, block: &mut Block, feature: Vector, token: u32) -> Vector {
    let drafter = block.model;
    let embedded = if drafter.tensors.contains_key("embed_tokens.weight") {
        embed(drafter, "embed_tokens", token)
    } else {
        embed(model, "model.embed_tokens", token)
    };
    let normed = norm(drafter, "midlayer.hidden_norm", &feature);
    let input = [norm(drafter, "midlayer.input_layernorm", &embedded), normed.clone()].concat();
    block.step(&input, if drafter.has("norm_before_residual") { normed } else { feature })
}

struct Block<'a> {
    model: &'a Tiny,
    prefix: &'a str,
    keys: Vec<Vector>,
    values: Vec<Vector>,
}

impl Block<'_> {
    /// Adds attention over `input`, and then the MLP, to the next position's `state`.
    fn step(&mut self, input: &[f64], mut state: Vector) -> Vector {
        let model = self.model;
        let position = self.keys.len();
        let query = rotate(model, self.linear("self_attn.q_proj", input), position);
        self.keys.push(rotate(model, self.linear("self_attn.k_proj", input), position));
        self.values.push(self.linear("self_attn.v_proj", input));
        let window = model.config["sliding_window"].as_u64().map_or(usize::MAX, |window| window as usize);
        let first = self.keys.len().saturating_sub(window);
        let attended = attend(model, &query, &self.keys[first..], &self.values[first..]);
        add(&mut state, 1.0, &self.linear("self_attn.o_proj", &attended));

        let x = norm(model, &format!("{}.post_attention_layernorm", self.prefix), &state);
        let gated = self.linear("mlp.gate_proj", &x).into_iter().zip(self.linear("mlp.up_proj", &x));
        let inner: Vector = gated.map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect();
        add(&mut state, 1.0, &self.linear("mlp.down_proj", &inner));
        state
    }

    fn linear(&self, part: &str, x: &[f64]) -> Vector {
        linear(self.model, &format!("{}.{part}", self.prefix), x)
    }
}

fn embed(model: &Tiny, table: &str, token: u32) -> Vector {
    let hidden = model.size("hidden_size");
    let row = &model.tensors[&format!("{table}.weight")].values[token as usize * hidden..][..hidden];
    row.iter().map(|&x| x.into()).collect()
}

pub(crate) fn softmax(logits: &[f64]) -> Vector {
    let total: f64 = logits.iter().map(|logit| logit.exp()).sum();
    logits.iter().map(|logit| logit.exp() / total).collect()
}

/// The token ids from the likeliest down.
pub(crate) fn ranked(logits: &[f64]) -> Vec<usize> {
    let mut tokens: Vec<usize> = (0..logits.len()).collect();
    tokens.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    tokens
}

fn attend(model: &Tiny, query: &[f64], keys: &[Vector], values: &[Vector]) -> Vector {
    let size = model.size("head_dim");
    let group = model.size("num_attention_heads") / model.size("num_key_value_heads");
    let mut result = vec![0.0; query.len()];
    for (head, (query, result)) in query.chunks(size).zip(result.chunks_mut(size)).enumerate() {
        let start = head / group * size;
        let scores: Vector =
            keys.iter().map(|key| dot(query, &key[start..]) / (size as f64).sqrt()).collect();
        for (weight, value) in softmax(&scores).into_iter().zip(values) {
            add(result, weight, &value[start..]);
        }
    }
    result
}

fn rotate(model: &Tiny, mut heads: Vector, position: usize) -> Vector {
    let half = model.size("head_dim") / 2;
    for pair in 0..half {
        let (sin, cos) = (position as f64 * frequency(model, pair as f64 / half as f64)).sin_cos();
        for head in heads.chunks_mut(2 * half) {
            let a = head[pair] * amplitude(model);
            let b = head[pair + half] * amplitude(model);
            head[pair] = a * cos - b * sin;
            head[pair + half] = b * cos + a * sin;
        }
    }
    heads
}

fn scaling_setting(model: &Tiny, name: &str) -> f64 {
    model.config["rope_scaling"][name].as_f64().unwrap()
}

fn amplitude(model: &Tiny) -> f64 {
    let scaling = &model.config["rope_scaling"];
    if scaling["rope_type"] == "yarn" { 1.0 + scaling_setting(model, "factor").ln() / 10.0 } else { 1.0 }
}

/// How much of a wave YaRN stretches, found by counting the waves that are fast and those that are not slow.
fn yarn_ramp(model: &Tiny, exponent: f64) -> f64 {
    let half = (model.size("head_dim") / 2) as f64;
    let theta = model.config["rope_theta"].as_f64().unwrap();
    let context = scaling_setting(model, "original_max_position_embeddings");
    let turns: Vec<f64> = (0..100).map(|pair| context * theta.powf(-f64::from(pair) / half) / TAU).collect();
    let first = turns.iter().rposition(|&turns| turns >= scaling_setting(model, "beta_fast")).unwrap() as f64;
    let last = turns.iter().position(|&turns| turns <= 1.0).unwrap() as f64;
    ((exponent * half - first) / (last - first)).clamp(0.0, 1.0)
}

fn frequency(model: &Tiny, exponent: f64) -> f64 {
    let plain = model.config["rope_theta"].as_f64().unwrap().powf(-exponent);
    let scaling = &model.config["rope_scaling"];
    match scaling["rope_type"].as_str() {
        None => plain,
        Some("linear") => plain / scaling_setting(model, "factor"),
        Some("yarn") => {
            let ramp = yarn_ramp(model, exponent);
            ramp * plain / scaling_setting(model, "factor") + (1.0 - ramp) * plain
        }
        Some(_) => {
            let low = scaling_setting(model, "low_freq_factor");
            let high = scaling_setting(model, "high_freq_factor");
            let context = scaling_setting(model, "original_max_position_embeddings");
            let wavelength = TAU / plain;
            if wavelength < context / high {
                plain
            } else if wavelength > context / low {
                plain / scaling_setting(model, "factor")
            } else {
                let smooth = (context / wavelength - low) / (high - low);
                (1.0 - smooth) * plain / scaling_setting(model, "factor") + smooth * plain
            }
        }
    }
}

fn norm(model: &Tiny, name: &str, x: &[f64]) -> Vector {
    let root = (dot(x, x) / x.len() as f64 + model.config["rms_norm_eps"].as_f64().unwrap()).sqrt();
    let weights = &model.tensors[&format!("{name}.weight")].values;
    x.iter().zip(weights).map(|(x, &weight)| x / root * f64::from(weight)).collect()
}

fn linear(model: &Tiny, name: &str, x: &[f64]) -> Vector {
    model.tensors[&format!("{name}.weight")].values.chunks(x.len()).map(|row| dot(x, row)).collect()
}

fn dot<T: Copy + Into<f64>>(a: &[f64], b: &[T]) -> f64 {
    a.iter().zip(b).map(|(a, &b)| a * b.into()).sum()
}

fn add(sum: &mut [f64], weight: f64, more: &[f64]) {
    sum.iter_mut().zip(more).for_each(|(sum, more)| *sum += weight * more);
}
