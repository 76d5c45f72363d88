//! The Llama forward pass written plainly, in f64, a token at a time.

use std::f64::consts::TAU;

use crate::tiny::Tiny;

type Vector = Vec<f64>;

/// The logits after each of the `tokens`.
pub(crate) fn logits(model: &Tiny, tokens: &[u32]) -> Vec<Vector> {
    let hidden = model.size("hidden_size");
    let embedding = &model.tensors["model.embed_tokens.weight"].values;
    let embed = |token: usize| embedding[token * hidden..][..hidden].iter().map(|&x| x.into()).collect();
    let mut states: Vec<Vector> = tokens.iter().map(|&token| embed(token as usize)).collect();

    for layer in 0..model.size("num_hidden_layers") {
        let name = |part: &str| format!("model.layers.{layer}.{part}");
        let linear = |part: &str, x: &[f64]| linear(model, &name(part), x);
        let (mut keys, mut values) = (Vec::new(), Vec::new());
        for (position, state) in states.iter_mut().enumerate() {
            let x = norm(model, &name("input_layernorm"), state);
            let query = rotate(model, linear("self_attn.q_proj", &x), position);
            keys.push(rotate(model, linear("self_attn.k_proj", &x), position));
            values.push(linear("self_attn.v_proj", &x));
            add(state, 1.0, &linear("self_attn.o_proj", &attend(model, &query, &keys, &values)));

            let x = norm(model, &name("post_attention_layernorm"), state);
            let gated = linear("mlp.gate_proj", &x).into_iter().zip(linear("mlp.up_proj", &x));
            let inner: Vector = gated.map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect();
            add(state, 1.0, &linear("mlp.down_proj", &inner));
        }
    }
    let head = if model.config["tie_word_embeddings"] == true { "model.embed_tokens" } else { "lm_head" };
    states.iter().map(|state| linear(model, head, &norm(model, "model.norm", state))).collect()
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
            let (a, b) = (head[pair], head[pair + half]);
            (head[pair], head[pair + half]) = (a * cos - b * sin, b * cos + a * sin);
        }
    }
    heads
}

fn frequency(model: &Tiny, exponent: f64) -> f64 {
    let plain = model.config["rope_theta"].as_f64().unwrap().powf(-exponent);
    let scaling = &model.config["rope_scaling"];
    let setting = |name: &str| scaling[name].as_f64().unwrap();
    match scaling["rope_type"].as_str() {
        None => plain,
        Some("linear") => plain / setting("factor"),
        Some(_) => {
            let (low, high) = (setting("low_freq_factor"), setting("high_freq_factor"));
            let (context, wavelength) = (setting("original_max_position_embeddings"), TAU / plain);
            if wavelength < context / high {
                plain
            } else if wavelength > context / low {
                plain / setting("factor")
            } else {
                let smooth = (context / wavelength - low) / (high - low);
                (1.0 - smooth) * plain / setting("factor") + smooth * plain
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
