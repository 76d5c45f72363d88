//! Hidden states from scripted servers that answer as vLLM and SGLang do.

use std::{
    collections::{HashMap, VecDeque},
    fs::{self, File},
    path::PathBuf,
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use axum::{
    Json, Router,
    extract::State,
    http::StatusCode,
    routing::{get, post},
};
use safetensors::{Dtype, tensor::TensorView};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use truetoken_drafter::{Error, Extraction, Selection, Source, detect_server};
use truetoken_engine::Engine;
use truetoken_turn::Endpoint;

use crate::support::{HIDDEN, SLOTS, World, assert_fails, float_bytes, text};

const WIDTH: usize = SLOTS.len() * HIDDEN;

/// A server of the world's model.
struct Script {
    owner: &'static str,
    taps: Vec<usize>,
    tamper: fn(&mut [u32], &mut [f32]),
    /// Takes the place of every reply.
    reply: Option<Value>,
    /// The statuses that the next lists of models fail with, and the next prompts once they are read.
    listing_failures: VecDeque<u16>,
    failures: VecDeque<u16>,
    has_prefix_cache: bool,
    /// Whether SGLang returns only the last chunk of a prefill, of this many tokens.
    prefill_chunk: usize,
    trusts_states: bool,
}

/// What it has done.
#[derive(Default)]
struct Log {
    /// The prompts in its cache, by their salt.
    cache: HashMap<String, Vec<Vec<u32>>>,
    computed_tokens: usize,
    /// How many tokens' states each reply had.
    returned: Vec<usize>,
}

struct Upstream {
    engine: Engine,
    shared: PathBuf,
    script: Mutex<Script>,
    log: Mutex<Log>,
}

type Reply = (StatusCode, Json<Value>);

fn script(owner: &'static str) -> Script {
    Script {
        owner,
        taps: SLOTS.into(),
        tamper: |_, _| {},
        reply: None,
        listing_failures: VecDeque::new(),
        failures: VecDeque::new(),
        has_prefix_cache: true,
        prefill_chunk: usize::MAX,
        trusts_states: false,
    }
}

fn reply_or_failure(reply: Value, failures: &mut VecDeque<u16>) -> Reply {
    match failures.pop_front() {
        Some(status) => (StatusCode::from_u16(status).unwrap(), Json(json!({"error": {"message": "later"}}))),
        None => (StatusCode::OK, Json(reply)),
    }
}

impl Upstream {
    async fn states(&self, ids: &Value) -> (Vec<u32>, Vec<f32>) {
        let mut ids: Vec<u32> = serde_json::from_value(ids.clone()).unwrap();
        let taps = self.script.lock().unwrap().taps.clone();
        let mut states = self.engine.hidden_states(ids.clone(), &taps).await.unwrap();
        (self.script.lock().unwrap().tamper)(&mut ids, &mut states);
        (ids, states)
    }

    fn answer(&self, reply: Value) -> Reply {
        let script = &mut *self.script.lock().unwrap();
        reply_or_failure(script.reply.clone().unwrap_or(reply), &mut script.failures)
    }
}

async fn models(State(upstream): State<Arc<Upstream>>) -> Reply {
    let script = &mut *upstream.script.lock().unwrap();
    let model =
        json!({"id": "tiny", "owned_by": script.owner, "max_model_len": upstream.engine.context_length()});
    reply_or_failure(json!({"data": [model]}), &mut script.listing_failures)
}

/// Like vLLM, it answers while it still holds the lock of a file that it has yet to write.
async fn completions(State(upstream): State<Arc<Upstream>>, Json(body): Json<Value>) -> Reply {
    let (ids, states) = upstream.states(&body["prompt"]).await;
    let returned = &mut upstream.log.lock().unwrap().returned;
    let path = upstream.shared.join(format!("{}.safetensors", returned.len()));
    returned.push(ids.len());
    let lock = File::create(path.with_added_extension("lock")).unwrap();
    lock.lock().unwrap();
    let reply = upstream.answer(json!({"kv_transfer_params": {"hidden_states_path": path}}));
    thread::spawn(move || {
        thread::sleep(Duration::from_millis(20));
        let shape = vec![ids.len(), states.len() / ids.len() / HIDDEN, HIDDEN];
        let id_bytes: Vec<u8> = ids.iter().flat_map(|&id| i64::from(id).to_le_bytes()).collect();
        let bytes = float_bytes(&states);
        let tensors = [
            ("token_ids", TensorView::new(Dtype::I64, vec![ids.len()], &id_bytes).unwrap()),
            ("hidden_states", TensorView::new(Dtype::F32, shape, &bytes).unwrap()),
        ];
        _ = fs::write(path, safetensors::serialize(tensors, None).unwrap());
        drop(lock);
    });
    reply
}

/// Like SGLang, it gives no states for the tokens that it finds in its cache.
async fn generate(State(upstream): State<Arc<Upstream>>, Json(body): Json<Value>) -> Reply {
    let (ids, states) = upstream.states(&body["input_ids"]).await;
    let log = &mut *upstream.log.lock().unwrap();
    let prompts = log.cache.entry(body["cache_salt"].to_string()).or_default();
    let matches = prompts.iter().map(|prompt| prompt.iter().zip(&ids).take_while(|(a, b)| a == b).count());
    let cached = matches.max().unwrap_or(0).min(ids.len() - 1);
    let Script { has_prefix_cache, prefill_chunk, .. } = *upstream.script.lock().unwrap();
    if has_prefix_cache {
        prompts.push(ids.clone());
    }
    log.computed_tokens += ids.len() - cached;
    if body["return_hidden_states"] != true {
        return upstream.answer(json!({"meta_info": {}}));
    }
    let first = cached.max(ids.len().saturating_sub(prefill_chunk));
    let rows: Vec<_> = states.chunks(states.len() / ids.len()).skip(first).collect();
    log.returned.push(rows.len());
    upstream.answer(json!({"meta_info": {"hidden_states": [rows]}}))
}

/// Extracts the world's run from a server that follows `script`.
async fn extract(world: &World, script: Script) -> Result<Log, Error> {
    let trusts_states = script.trusts_states;
    let upstream = Arc::new(Upstream {
        engine: Engine::load(world.model.path(), Default::default())?,
        shared: world.path("shared"),
        script: Mutex::new(script),
        log: Mutex::default(),
    });
    _ = fs::remove_dir_all(&upstream.shared);
    fs::create_dir(&upstream.shared).unwrap();
    let routes = Router::new()
        .route("/v1/models", get(models))
        .route("/v1/completions", post(completions))
        .route("/generate", post(generate))
        .with_state(upstream.clone());
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = Endpoint::new(&format!("http://{}", listener.local_addr().unwrap()), None)?;
    tokio::spawn(async { axum::serve(listener, routes).await });

    let server = detect_server(endpoint, None).await?;
    let corpus = world.corpus(&Selection::default())?;
    let mut job = Extraction::plan(&corpus)?;
    if trusts_states {
        job.trust_states();
    }
    job.run(Source::Server(&server, "tiny"), |_| {}).await?;
    Ok(std::mem::take(&mut upstream.log.lock().unwrap()))
}

/// Deletes the stored states, which must be those that the embedded engine gives.
async fn assert_stored_rightly(world: &World) {
    let folder = world.path("run/hidden_states");
    let take = || {
        let files = world.states_files().into_iter().map(|(path, ids)| (ids, fs::read(path).unwrap()));
        let files: HashMap<_, _> = files.collect();
        fs::remove_dir_all(&folder).unwrap();
        files
    };
    let from_server = take();
    world.extract(&world.corpus(&Selection::default()).unwrap()).await.unwrap();
    assert!(from_server == take());
}

/// Three rows that start with the same `shared` tokens, and have 40 more in the prompt and 20 in the answer.
async fn three_rows(shared: usize) -> World {
    let world = World::with_context(0, 3_000);
    let mut rows = Vec::new();
    for row in 1..=3 {
        let prompt = [text(0, shared), text(row.into(), 40)].concat();
        rows.push((row, world.complete(prompt, 20).await, shared + 40));
    }
    world.write_run(&rows);
    world
}

#[tokio::test]
async fn vllms_files_are_awaited_taken_and_deleted() {
    let world = three_rows(2_100).await;
    assert_eq!(extract(&world, script("vllm")).await.unwrap().returned, [2_160; 3]);
    assert_eq!(fs::read_dir(world.path("shared")).unwrap().count(), 0);
    assert_stored_rightly(&world).await;
}

#[tokio::test]
async fn a_vllm_that_is_set_up_wrongly_gets_its_flags() {
    let world = three_rows(0).await;
    let flags = r#""eagle_aux_hidden_state_layer_ids":[2,3,4,7]"#;
    let replying =
        |parameters| Script { reply: Some(json!({"kv_transfer_params": parameters})), ..script("vllm") };
    assert_fails(extract(&world, replying(Value::Null)).await, flags);
    assert_fails(extract(&world, script("llamacpp")).await, flags);
    let three_taps = Script { taps: vec![2, 3, 4], ..script("vllm") };
    assert_fails(extract(&world, three_taps).await, "[60, 3, 32], not [60, 4, 32]");
    let elsewhere = json!({"hidden_states_path": world.path("elsewhere")});
    assert_fails(extract(&world, replying(elsewhere.clone())).await, "not on this machine");
    fs::write(world.path("elsewhere.lock"), "").unwrap();
    assert_fails(extract(&world, replying(elsewhere)).await, "vLLM failed before it wrote");
    assert!(world.states_files().is_empty());
}

#[tokio::test]
async fn a_file_of_other_tokens_is_not_ours_and_stays() {
    let world = three_rows(0).await;
    assert_fails(
        extract(&world, Script { tamper: |ids, _| ids[3] += 1, ..script("vllm") }).await,
        "other tokens",
    );
    assert!(world.path("shared/0.safetensors").exists());
}

#[tokio::test]
async fn sglang_serves_if_it_returns_all_four_states_of_every_token() {
    let world = three_rows(0).await;
    let no_states = Script { reply: Some(json!({"meta_info": {}})), ..script("sglang") };
    assert_fails(extract(&world, no_states).await, "layer-ids 1 2 3 6");
    let three_taps = Script { taps: vec![2, 3, 4], ..script("sglang") };
    assert_fails(extract(&world, three_taps).await, "96 numbers, not the 128");
    let chunked = Script { prefill_chunk: 26, ..script("sglang") };
    assert_fails(extract(&world, chunked).await, "cover 26 of the 60 tokens");
    extract(&world, script("sglang")).await.unwrap();
    assert_stored_rightly(&world).await;
}

#[tokio::test]
async fn sglang_computes_and_sends_a_shared_prefix_once() {
    // One that is too short to share is computed for each row, and never skipped.
    for (shared, returned) in [(2_100, &[1024, 1024, 112, 60, 60][..]), (10, &[70; 3])] {
        let world = three_rows(shared).await;
        let log = extract(&world, script("sglang")).await.unwrap();
        assert_eq!(log.returned, returned);
        assert!(log.computed_tokens <= returned.iter().sum::<usize>() + returned.len());
        assert_stored_rightly(&world).await;
    }
}

#[tokio::test]
async fn sglang_without_its_prefix_cache_is_soon_asked_for_all_the_rest() {
    let world = World::with_context(0, 5_000);
    world.write_run(&[(0, world.complete(text(0, 4_200), 20).await, 4_200)]);
    let log = extract(&world, Script { has_prefix_cache: false, ..script("sglang") }).await.unwrap();
    assert_eq!(log.returned, [1024, 2048, 4220]);
    assert_stored_rightly(&world).await;
}

#[tokio::test]
async fn a_failure_that_may_pass_is_waited_out() {
    let world = three_rows(50).await;
    for (owner, failures) in [("vllm", [503, 429]), ("sglang", [502, 500])] {
        let script = Script { listing_failures: [503].into(), failures: failures.into(), ..script(owner) };
        extract(&world, script).await.unwrap();
        assert_stored_rightly(&world).await;
    }
    assert_fails(extract(&world, Script { failures: [400].into(), ..script("vllm") }).await, "later");
    assert_fails(extract(&world, Script { failures: [500; 4].into(), ..script("vllm") }).await, "later");
}

fn replace_with_noise(states: &mut [f32], slots: std::ops::Range<usize>) {
    let noise = text(7, states.len());
    for (index, (value, noise)) in states.iter_mut().zip(noise).enumerate() {
        if slots.contains(&(index % WIDTH / HIDDEN)) {
            *value = noise as f32 / 128.0 - 1.0;
        }
    }
}

#[tokio::test]
async fn noise_is_never_stored() {
    type Tamper = fn(&mut [u32], &mut [f32]);
    let cases: [(Tamper, &str); 7] = [
        (|_, states| states[9] = f32::NAN, "not finite"),
        (|_, states| states[9] = f32::INFINITY, "not finite"),
        (|_, states| states[..8 * WIDTH].fill(0.0), "all zeros"),
        (|_, states| replace_with_noise(states, 0..4), "do not predict"),
        (|_, states| states.rotate_right(WIDTH), "do not predict"),
        (|_, states| replace_with_noise(states, 0..3), "tap 1 of 3 has no relation"),
        (|_, states| replace_with_noise(states, 2..3), "tap 3 of 3 has no relation"),
    ];
    let world = three_rows(0).await;
    for owner in ["vllm", "sglang"] {
        for (tamper, words) in cases {
            assert_fails(extract(&world, Script { tamper, ..script(owner) }).await, words);
            assert!(world.states_files().is_empty());
        }
    }
    let trusting = |tamper| Script { tamper, trusts_states: true, ..script("sglang") };
    assert_fails(extract(&world, trusting(cases[0].0)).await, "not finite");
    extract(&world, trusting(cases[3].0)).await.unwrap();
}
