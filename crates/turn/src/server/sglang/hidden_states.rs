//! SGLang's auxiliary hidden states, which come as JSON.
//!
//! They replace the final state in its reply, so that state must be captured as one more layer. SGLang's code for
//! DeepSeek and Kimi can do so, and its code for Llama cannot.

use futures_util::future::BoxFuture;
use serde::Deserialize;
use serde_json::json;

use super::Sglang;
use crate::{Endpoint, Error, HiddenStates, server::HiddenStatesApi};

#[derive(Deserialize)]
struct Reply {
    meta_info: MetaInfo,
}

#[derive(Deserialize)]
struct MetaInfo {
    /// A matrix for the prompt. With one token generated, no decoding step adds a vector after it.
    #[serde(default)]
    hidden_states: Vec<Vec<Vec<f32>>>,
}

impl HiddenStatesApi for Sglang {
    fn launch_advice(&self, layers: &[usize]) -> String {
        // Its code for these models adds one to each id of a list that starts with 1.
        let offset = usize::from(layers.first() == Some(&2));
        let ids: Vec<_> = layers.iter().map(|layer| layer.saturating_sub(offset).to_string()).collect();
        format!(
            "For a DeepSeek or Kimi model, launch it with --enable-return-aux-hidden-states \
             --speculative-algorithm EAGLE3 --return-aux-hidden-state-layer-ids {} --disable-radix-cache \
             --chunked-prefill-size -1. For other models, use vLLM",
            ids.join(" ")
        )
    }

    fn fetch<'a>(
        &self,
        endpoint: &'a Endpoint,
        _: &'a str,
        ids: &'a [u32],
    ) -> BoxFuture<'a, Result<Option<HiddenStates>, Error>> {
        Box::pin(async move {
            let body = json!({"input_ids": ids, "sampling_params": {"max_new_tokens": 1}, "return_hidden_states": true});
            let reply: Reply = endpoint.post_for_states("/generate", &body).await?;
            Ok(reply.meta_info.hidden_states.into_iter().next().map(HiddenStates::Rows))
        })
    }
}
