//! vLLM's `extract_hidden_states` method, which leaves each prompt's states in a file on shared storage.

use std::path::PathBuf;

use futures_util::future::BoxFuture;
use serde_json::{Value, json};

use super::Vllm;
use crate::{Endpoint, Error, HiddenStates, StatesRequest, server::HiddenStatesApi};

impl HiddenStatesApi for Vllm {
    fn launch_advice(&self, layers: &[usize]) -> String {
        let speculation = json!({
            "method": "extract_hidden_states",
            "num_speculative_tokens": 1,
            "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": layers}},
        });
        let transfer = json!({
            "kv_connector": "ExampleHiddenStatesConnector",
            "kv_role": "kv_producer",
            "kv_connector_extra_config": {"shared_storage_path": "SHARED_FOLDER"},
        });
        format!("Launch it with --speculative-config '{speculation}' --kv-transfer-config '{transfer}'")
    }

    /// Its prefix cache holds the states too, and the file has those of every token. See `_submit_async_write` in
    /// vllm/distributed/kv_transfer/kv_connector/v1/example_hidden_states_connector.py.
    fn skips_cached_prefix(&self) -> bool {
        false
    }

    fn fetch<'a>(
        &self,
        endpoint: &'a Endpoint,
        request: StatesRequest<'a>,
    ) -> BoxFuture<'a, Result<Option<HiddenStates>, Error>> {
        Box::pin(async move {
            let body = json!({"model": request.model, "prompt": request.ids, "max_tokens": 1});
            let reply: Value = endpoint.post_for_states("/v1/completions", &body).await?;
            let path = reply["kv_transfer_params"]["hidden_states_path"].as_str().map(PathBuf::from);
            Ok(path.map(|path| HiddenStates::File { lock: path.with_added_extension("lock"), path }))
        })
    }
}
