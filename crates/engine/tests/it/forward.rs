//! The engine's logits against the reference's.

use serde_json::json;
use truetoken_engine::{Options, Simd};

use crate::tiny::{Tiny, prompt};
use crate::{complete, greedy, reference, threads};

const TOLERANCE: f64 = 2e-4;

/// Checks at every SIMD level that greedy tokens are the reference's, and that the gaps between logits are
/// too: a bias just short of the gap leaves the winner in place, and one just past it does not.
fn agrees_with_reference(model: &Tiny) {
    const PROMPT: usize = 125;
    let start = prompt(7, PROMPT);
    let tokens = [start.clone(), complete(&model.engine(threads(1)), greedy(&start, 12)).tokens].concat();
    let logits = reference::logits(model, &tokens);
    let winners: Vec<u32> = logits.iter().map(|logits| reference::ranked(logits)[0] as u32).collect();

    for simd in Simd::available() {
        let engine = model.engine(Options { simd: Some(simd), ..threads(2) });
        assert_eq!(complete(&engine, greedy(&start, 12)).tokens, winners[PROMPT - 1..][..12], "{simd:?}");
        for length in [1, 2, 63, 64, 65, 97, 128, 129, tokens.len()] {
            let logits = &logits[length - 1];
            let winner = winners[length - 1];
            for rival in reference::ranked(logits).into_iter().skip(1).step_by(37) {
                let gap = logits[winner as usize] - logits[rival];
                for (bias, expected) in [(gap - TOLERANCE, winner), (gap + TOLERANCE, rival as u32)] {
                    let mut request = greedy(&tokens[..length], 1);
                    request.sampling.logit_bias = vec![(rival as u32, bias as f32)];
                    assert_eq!(complete(&engine, request).tokens, [expected], "{simd:?} after {length}");
                }
            }
        }
    }
}

#[test]
fn grouped_queries_and_an_untied_head() {
    agrees_with_reference(&Tiny::new());
}

#[test]
fn a_key_head_for_each_query_and_a_tied_head() {
    agrees_with_reference(&Tiny::with(json!({"num_key_value_heads": 6, "tie_word_embeddings": true})));
}

#[test]
fn wide_heads_and_a_huge_rope_theta() {
    let shape =
        json!({"head_dim": 80, "num_attention_heads": 2, "num_key_value_heads": 1, "rope_theta": 1e12});
    agrees_with_reference(&Tiny::with(shape));
}

#[test]
fn linear_rope_scaling() {
    agrees_with_reference(&Tiny::with(json!({"rope_scaling": {"rope_type": "linear", "factor": 4}})));
}

#[test]
fn llama3_rope_scaling() {
    // The wavelengths are 6, 29, 135 and more: one is kept, one is blended, and the rest are stretched.
    agrees_with_reference(&Tiny::with(json!({"rope_scaling": {
        "rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
        "original_max_position_embeddings": 64,
    }})));
}

#[test]
fn yarn_rope_scaling() {
    agrees_with_reference(&Tiny::with(json!({"rope_scaling": {
        "rope_type": "yarn", "factor": 4, "beta_fast": 4, "original_max_position_embeddings": 256,
    }})));
}
