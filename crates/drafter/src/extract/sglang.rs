//! SGLang's auxiliary hidden states, which come as JSON.
//!
//! They replace the final state in its reply, so that state must be captured as a fourth tap. SGLang's code for
//! DeepSeek and Kimi can do so, and its code for Llama cannot.

use serde::Deserialize;
use serde_json::json;
use truetoken_turn::Endpoint;

use super::{Wanted, post};
use crate::{Error, checkpoint::sglang_layer_ids, error::Result, states::SLOTS};

#[derive(Deserialize)]
struct Reply {
    meta_info: Details,
}

#[derive(Deserialize)]
struct Details {
    /// A matrix for the prompt. With one token generated, no decoding step adds a vector after it.
    #[serde(default)]
    hidden_states: Vec<Vec<Vec<f32>>>,
}

pub(super) async fn states(endpoint: &Endpoint, ids: &[u32], wanted: &Wanted) -> Result<Vec<f32>> {
    let unfit = |problem: String| {
        let layers = sglang_layer_ids(wanted.slots, true).map(|id| id.to_string()).join(" ");
        Error::Refused(format!(
            "SGLang gave no usable states: {problem}. For a DeepSeek or Kimi model, launch it with \
             --enable-return-aux-hidden-states --speculative-algorithm EAGLE3 --return-aux-hidden-state-layer-ids \
             {layers} --disable-radix-cache --chunked-prefill-size -1. For other models, use vLLM"
        ))
    };
    let body =
        json!({"input_ids": ids, "sampling_params": {"max_new_tokens": 1}, "return_hidden_states": true});
    let reply = post::<Reply>(endpoint, "/generate", &body).await?.map_err(unfit)?;
    let rows = reply.meta_info.hidden_states.into_iter().next().unwrap_or_default();
    let width = SLOTS * wanted.hidden;
    if let Some(row) = rows.iter().find(|row| row.len() != width) {
        return Err(unfit(format!("a token has {} numbers, not the {width} of four states", row.len())));
    }
    if rows.len() != ids.len() {
        return Err(unfit(format!("they cover {} of the row's {} tokens", rows.len(), ids.len())));
    }
    Ok(rows.concat())
}
