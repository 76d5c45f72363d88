//! SGLang's auxiliary hidden states, which come as JSON.
//!
//! They replace the final state in its reply, so that state must be captured as one more layer. SGLang's code for
//! DeepSeek and Kimi can do so, and its code for Llama cannot.

use futures_util::future::BoxFuture;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json};

use super::Sglang;
use crate::{Endpoint, Error, HiddenStates, StatesRequest, server::HiddenStatesApi};

#[derive(Deserialize)]
struct Reply {
    meta_info: MetaInfo,
}

#[derive(Deserialize)]
struct MetaInfo {
    /// A matrix for the prompt. With one token generated, no decoding step adds a vector after it.
    #[serde(default)]
    hidden_states: Vec<Vec<Vec<Number>>>,
}

/// JSON has no NaN or infinity, and orjson writes null for them.
#[derive(Deserialize)]
#[serde(from = "Option<f32>")]
struct Number(f32);

impl From<Option<f32>> for Number {
    fn from(number: Option<f32>) -> Self {
        Self(number.unwrap_or(f32::NAN))
    }
}

impl HiddenStatesApi for Sglang {
    fn launch_advice(&self, layers: &[usize]) -> String {
        // Its code for these models adds one to each id of a list that starts with 1.
        let offset = usize::from(layers.first() == Some(&2));
        let ids: Vec<_> = layers.iter().map(|layer| layer.saturating_sub(offset).to_string()).collect();
        format!(
            "For a DeepSeek or Kimi model, launch it with --enable-return-aux-hidden-states \
             --speculative-algorithm EAGLE3 --return-aux-hidden-state-layer-ids {} --chunked-prefill-size -1. \
             For other models, use vLLM",
            ids.join(" ")
        )
    }

    /// See `_append_prefill_hidden_states` in srt/managers/scheduler_components/batch_result_processor.py.
    fn skips_cached_prefix(&self) -> bool {
        true
    }

    fn fetch<'a>(
        &self,
        endpoint: &'a Endpoint,
        request: StatesRequest<'a>,
    ) -> BoxFuture<'a, Result<Option<HiddenStates>, Error>> {
        Box::pin(async move {
            // This puts the unwanted prefix into the cache if it is not there, which costs far less than its JSON.
            // It stops one token short, in case the token that the server then samples is cached too.
            if request.start > 1 {
                let body = body(&request.ids[..request.start - 1], request.cache_salt, false);
                let _: IgnoredAny = endpoint.post_for_states("/generate", &body).await?;
            }
            let body = body(request.ids, request.cache_salt, true);
            let reply: Reply = endpoint.post_for_states("/generate", &body).await?;
            let Some(prompt) = reply.meta_info.hidden_states.into_iter().next() else { return Ok(None) };
            let rows = prompt.into_iter().map(|row| row.into_iter().map(|number| number.0).collect());
            Ok(Some(HiddenStates::Rows(rows.collect())))
        })
    }
}

fn body(ids: &[u32], cache_salt: u64, wants_states: bool) -> Value {
    json!({
        "input_ids": ids,
        "sampling_params": {"max_new_tokens": 1},
        "cache_salt": format!("{cache_salt:016x}"),
        "return_hidden_states": wants_states,
    })
}
