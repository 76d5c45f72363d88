//! vLLM's `extract_hidden_states` method, which leaves each prompt's states in a file on shared storage.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use serde::Deserialize;
use serde_json::json;
use truetoken_turn::Endpoint;

use super::{Wanted, post};
use crate::{
    Error,
    error::Result,
    states::{IDS, SLOTS, STATES},
    tensors::TensorFile,
};

#[derive(Deserialize)]
struct Completion {
    kv_transfer_params: Option<Transfer>,
}

#[derive(Deserialize)]
struct Transfer {
    hidden_states_path: Option<PathBuf>,
}

/// What vLLM must be launched with.
pub(super) fn flags(wanted: &Wanted) -> String {
    let speculation = json!({
        "method": "extract_hidden_states",
        "num_speculative_tokens": 1,
        "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": wanted.slots}},
    });
    let transfer = json!({
        "kv_connector": "ExampleHiddenStatesConnector",
        "kv_role": "kv_producer",
        "kv_connector_extra_config": {"shared_storage_path": "SHARED_FOLDER"},
    });
    format!("--speculative-config '{speculation}' --kv-transfer-config '{transfer}'")
}

pub(super) async fn states(
    endpoint: &Endpoint,
    model: &str,
    ids: &[u32],
    wanted: &Wanted,
) -> Result<Vec<f32>> {
    let unfit = |problem: &str| {
        Error::Refused(format!("vLLM gave no usable states: {problem}. Launch it with {}", flags(wanted)))
    };
    let body = json!({"model": model, "prompt": ids, "max_tokens": 1});
    let reply = post::<Completion>(endpoint, "/v1/completions", &body).await?;
    let path =
        reply.map_err(|problem| unfit(&problem))?.kv_transfer_params.and_then(|to| to.hidden_states_path);
    let path = path.ok_or_else(|| unfit("its reply names no file"))?;

    // vLLM answers before it has written the file, and holds this lock until then.
    let lock = path.with_added_extension("lock");
    if let Ok(file) = File::open(&lock) {
        let waited = tokio::task::spawn_blocking(move || file.lock_shared()).await;
        waited.expect("waiting cannot panic").map_err(|error| Error::read(&lock, error))?;
    }
    if !path.is_file() && lock.exists() {
        return Err(Error::Refused(format!("vLLM failed before it wrote {path:?}; its log says why")));
    } else if !path.is_file() {
        return Err(unfit(&format!(
            "{path:?} is not on this machine, which must see the folder at that path"
        )));
    }
    let states = take(&path, ids, wanted)?.map_err(|problem| unfit(&problem))?;
    _ = fs::remove_file(lock);
    Ok(states)
}

/// Reads the file and deletes it, but only once its ids show that it is ours.
fn take(path: &Path, ids: &[u32], wanted: &Wanted) -> Result<Result<Vec<f32>, String>> {
    let file = TensorFile::open(path, "check the server's disk and dtype, and run it again to resume")?;
    if !file.require(IDS)?.equals(ids)? {
        return Ok(Err("its file holds other tokens than the row".into()));
    }
    if let Err(error) = fs::remove_file(path) {
        tracing::warn!("cannot delete {path:?}, so it takes room until you do: {error}");
    }
    let states = file.require(STATES)?;
    match (states.shape(), [ids.len(), SLOTS, wanted.hidden]) {
        (found, expected) if found == expected => Ok(Ok(states.floats()?)),
        (found, expected) => Ok(Err(format!("they have shape {found:?}, not {expected:?}"))),
    }
}
