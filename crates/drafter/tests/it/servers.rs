//! Hidden states from scripted servers that answer as vLLM and SGLang do.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use axum::{
    Json, Router,
    routing::{MethodRouter, get, post},
};
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use truetoken_drafter::{Error, Extraction, Selection, Source};
use truetoken_turn::{Endpoint, Server};

use crate::support::{HIDDEN, World, assert_fails, float_bytes, floats};

/// States that show which token they belong to.
fn states(ids: &[i64], slots: usize) -> Vec<Vec<f32>> {
    ids.iter().map(|&id| (0..slots * HIDDEN).map(|at| (id % 100 + at as i64) as f32).collect()).collect()
}

/// A route that answers the ids in the body's `field` with `reply`.
fn answer(
    field: &'static str,
    reply: impl Fn(Vec<i64>) -> Value + Clone + Send + Sync + 'static,
) -> MethodRouter {
    post(move |Json(body): Json<Value>| async move {
        Json(reply(serde_json::from_value(body[field].clone()).unwrap()))
    })
}

/// Extracts a run of three rows from a server of this `owner`, which answers each row's ids with `reply`.
async fn extract(
    world: &World,
    owner: &str,
    reply: impl Fn(Vec<i64>) -> Value + Clone + Send + Sync + 'static,
) -> Result<(), Error> {
    let rows = world.generate(3).await;
    let models = json!({"data": [{"id": "tiny", "owned_by": owner, "max_model_len": 200}]});
    let routes = Router::new()
        .route("/v1/models", get(|| async { Json(models) }))
        .route("/v1/completions", answer("prompt", reply.clone()))
        .route("/generate", answer("input_ids", reply));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = Endpoint::new(&format!("http://{}", listener.local_addr().unwrap()), None)?;
    tokio::spawn(async { axum::serve(listener, routes).await });

    let server = Server::detect(endpoint, None).await?;
    let corpus = world.corpus(&Selection::default())?;
    Extraction::plan(&corpus)?.run(Source::Server(&server, "tiny"), |_| {}).await?;
    for (row, ids) in rows.iter().enumerate() {
        let bytes = fs::read(world.states_file(row)).unwrap();
        let ids: Vec<i64> = ids.iter().map(|&id| id.into()).collect();
        assert_eq!(
            floats(&SafeTensors::deserialize(&bytes).unwrap(), "hidden_states"),
            states(&ids, 4).concat()
        );
    }
    Ok(())
}

/// Like vLLM, it answers while it still holds the lock of a file that it has yet to write.
fn vllm(
    folder: &Path,
    slots: usize,
    tamper: fn(&mut [i64], &mut [f32]),
) -> impl Fn(Vec<i64>) -> Value + Clone + use<> {
    let folder = folder.to_owned();
    fs::create_dir_all(&folder).unwrap();
    move |mut ids| {
        let path = folder.join(format!("{}.safetensors", ids[0]));
        let lock = File::create(path.with_added_extension("lock")).unwrap();
        lock.lock().unwrap();
        let reply = json!({"kv_transfer_params": {"hidden_states_path": path}});
        thread::spawn(move || {
            thread::sleep(Duration::from_millis(50));
            let mut values = states(&ids, slots).concat();
            tamper(&mut ids, &mut values);
            let id_bytes: Vec<u8> = ids.iter().flat_map(|id| id.to_le_bytes()).collect();
            let bytes = float_bytes(&values);
            let tensors = [
                ("token_ids", TensorView::new(Dtype::I64, vec![ids.len()], &id_bytes).unwrap()),
                (
                    "hidden_states",
                    TensorView::new(Dtype::F32, vec![ids.len(), slots, HIDDEN], &bytes).unwrap(),
                ),
            ];
            _ = fs::write(path, safetensors::serialize(tensors, None).unwrap());
            drop(lock);
        });
        reply
    }
}

/// A vLLM that names a file, and never writes it.
fn vllm_naming(path: PathBuf) -> impl Fn(Vec<i64>) -> Value + Clone {
    move |_| json!({"kv_transfer_params": {"hidden_states_path": path}})
}

/// An SGLang that gives no states for the first `skipped` tokens.
fn sglang(skipped: usize, slots: usize) -> impl Fn(Vec<i64>) -> Value + Clone {
    move |ids| json!({"meta_info": {"hidden_states": [states(&ids[skipped..], slots)]}})
}

#[tokio::test]
async fn vllms_files_are_awaited_taken_and_deleted() {
    let world = World::new(0);
    extract(&world, "vllm", vllm(&world.path("shared"), 4, |_, _| {})).await.unwrap();
    assert_eq!(fs::read_dir(world.path("shared")).unwrap().count(), 0);
}

#[tokio::test]
async fn a_vllm_that_is_set_up_wrongly_gets_its_flags() {
    let world = World::new(0);
    let shared = world.path("shared");
    let flags = r#""eagle_aux_hidden_state_layer_ids":[2,3,4,7]"#;
    assert_fails(extract(&world, "vllm", |_| json!({"kv_transfer_params": null})).await, flags);
    assert_fails(extract(&world, "llamacpp", |_| unreachable!()).await, flags);
    assert_fails(extract(&world, "vllm", vllm(&shared, 3, |_, _| {})).await, "[30, 3, 32], not [30, 4, 32]");
    assert_fails(
        extract(&world, "vllm", vllm(&shared, 4, |_, values| values[9] = f32::NAN)).await,
        "not finite",
    );
    let name_only = vllm_naming(world.path("elsewhere"));
    assert_fails(extract(&world, "vllm", name_only.clone()).await, "not on this machine");
    fs::write(world.path("elsewhere.lock"), "").unwrap();
    assert_fails(extract(&world, "vllm", name_only).await, "vLLM failed before it wrote");

    assert_fails(extract(&world, "vllm", vllm(&shared, 4, |ids, _| ids[3] += 1)).await, "other tokens");
    assert!(world.path("shared/0.safetensors").exists(), "a file that is not ours must stay");
    assert!(!world.states_file(0).exists());
}

#[tokio::test]
async fn sglang_serves_if_it_returns_all_four_states_of_every_token() {
    let world = World::new(0);
    assert_fails(extract(&world, "sglang", |_| json!({"meta_info": {}})).await, "layer-ids 1 2 3 6");
    assert_fails(extract(&world, "sglang", sglang(0, 3)).await, "96 numbers, not the 128");
    assert_fails(extract(&world, "sglang", sglang(4, 4)).await, "cover 26 of the row's 30 tokens");
    extract(&world, "sglang", sglang(0, 4)).await.unwrap();
}
