//! Fetching `--model` from a stand-in for the Hugging Face hub.

use std::{
    collections::VecDeque,
    fs,
    path::PathBuf,
    process::{Command, Stdio},
    sync::{Arc, Mutex},
};

use axum::{
    Json, Router,
    extract::{Path, State},
    http::{HeaderMap, StatusCode},
    response::{Html, IntoResponse, Response},
    routing::get,
};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{net::TcpListener, runtime::Runtime};
use truetoken_testkit::toy_plain;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const OTHER_COMMIT: &str = "fedcba9876543210fedcba9876543210fedcba98";
const SERVE: [&str; 5] = ["serve", "--port", "0", "--model", "toy/open"];
const OFFLINE: [(&str, &str); 1] = [("HF_HUB_OFFLINE", "1")];
const PAGE: &str = "\n<!DOCTYPE html><title>Sign in</title>";

/// Serves the toy model as `toy/open` and, to the token `secret`, as `toy/gated`.
struct Hub {
    endpoint: String,
    model: TempDir,
    home: TempDir,
    state: Arc<Mutex<HubState>>,
    server: Option<Runtime>,
}

#[derive(Default)]
struct HubState {
    folder: PathBuf,
    /// The name of each file that was served, and the byte that it was served from.
    served: Vec<(String, usize)>,
    /// Given in place of the next listings.
    listing_faults: VecDeque<Response>,
    /// Given in place of the next files.
    file_faults: VecDeque<Response>,
}

async fn listing(
    State(state): State<Arc<Mutex<HubState>>>,
    Path((name, revision)): Path<(String, String)>,
) -> Response {
    let mut state = state.lock().unwrap();
    if let Some(fault) = state.listing_faults.pop_front() {
        return fault;
    }
    if name != "open" && name != "gated" {
        return StatusCode::UNAUTHORIZED.into_response();
    }
    let commit = match revision.as_str() {
        "main" => COMMIT,
        "refs/pr/1" | OTHER_COMMIT => OTHER_COMMIT,
        _ => return (StatusCode::NOT_FOUND, [("x-error-code", "RevisionNotFound")]).into_response(),
    };
    let files = fs::read_dir(&state.folder).unwrap().map(|file| file.unwrap().file_name());
    let files: Vec<_> = files.map(|name| json!({"rfilename": name.to_str()})).collect();
    Json(json!({"sha": commit, "siblings": files})).into_response()
}

async fn file(
    State(state): State<Arc<Mutex<HubState>>>,
    Path((name, commit, file)): Path<(String, String, String)>,
    headers: HeaderMap,
) -> Response {
    assert!(commit == COMMIT || commit == OTHER_COMMIT);
    let mut state = state.lock().unwrap();
    if let Some(fault) = state.file_faults.pop_front() {
        return fault;
    }
    if name == "gated" && headers.get("authorization").is_none_or(|value| value != "Bearer secret") {
        return StatusCode::UNAUTHORIZED.into_response();
    }
    let range = headers.get("range").map_or("bytes=0-", |range| range.to_str().unwrap());
    let start = range.trim_start_matches("bytes=").trim_end_matches('-').parse().unwrap();
    let bytes = fs::read(state.folder.join(&file)).unwrap().split_off(start);
    state.served.push((file, start));
    (if start > 0 { StatusCode::PARTIAL_CONTENT } else { StatusCode::OK }, bytes).into_response()
}

fn busy(status: u16, retry_after: &'static str) -> Response {
    (StatusCode::from_u16(status).unwrap(), [("retry-after", retry_after)]).into_response()
}

impl Hub {
    fn start() -> Self {
        let model = toy_plain();
        let state = Arc::new(Mutex::new(HubState { folder: model.path().into(), ..Default::default() }));
        let routes = Router::new()
            .route("/api/models/toy/{name}/revision/{revision}", get(listing))
            .route("/toy/{name}/resolve/{commit}/{file}", get(file))
            .with_state(state.clone());
        let server = Runtime::new().unwrap();
        let listener = server.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let endpoint = format!("http://{}/", listener.local_addr().unwrap());
        server.spawn(async { axum::serve(listener, routes).await });
        Self { endpoint, model, home: TempDir::new().unwrap(), state, server: Some(server) }
    }

    /// Fills the cache as Hugging Face's own tools would have, when the main branch was at another commit.
    fn cache_for_a_server(&self) -> PathBuf {
        let snapshot = self.cache().join("snapshots").join(OTHER_COMMIT);
        fs::create_dir_all(&snapshot).unwrap();
        for file in fs::read_dir(self.model.path()).unwrap().map(Result::unwrap) {
            std::os::unix::fs::symlink(file.path(), snapshot.join(file.file_name())).unwrap();
        }
        fs::create_dir(self.cache().join("refs")).unwrap();
        fs::write(self.cache().join("refs/main"), OTHER_COMMIT).unwrap();
        snapshot
    }

    fn add(&self, name: &str, content: Value) {
        fs::write(self.model.path().join(name), content.to_string()).unwrap();
    }

    fn load(&self, model: &str, variables: &[(&str, &str)]) -> Result<String, String> {
        self.run(&["codec", "render", "--model", model], variables)
    }

    /// The command's log, as a success or a failure.
    fn run(&self, arguments: &[&str], variables: &[(&str, &str)]) -> Result<String, String> {
        let mut command = Command::new(env!("CARGO_BIN_EXE_truetoken"));
        command.args(arguments).stdin(Stdio::null());
        for name in ["HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN", "HF_TOKEN_PATH", "RUST_LOG"] {
            command.env_remove(name);
        }
        command
            .env("HF_HOME", self.home.path())
            .env("HF_ENDPOINT", &self.endpoint)
            .envs(variables.iter().copied());
        let output = command.output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        if output.status.success() { Ok(log) } else { Err(log) }
    }

    fn cache(&self) -> PathBuf {
        self.home.path().join("hub/models--toy--open")
    }

    fn take_served(&self) -> Vec<(String, usize)> {
        std::mem::take(&mut self.state.lock().unwrap().served)
    }
}

#[test]
fn a_model_is_fetched_once_without_its_weights_and_then_works_offline() {
    let mut hub = Hub::start();
    hub.add("model.safetensors", json!("weights"));
    assert!(hub.load("toy/open", &OFFLINE).unwrap_err().contains("unset HF_HUB_OFFLINE"));
    assert!(hub.load("toy/open", &[]).unwrap().contains("fetching tokenizer.json"));
    assert_eq!(hub.take_served(), [("tokenizer_config.json".into(), 0), ("tokenizer.json".into(), 0)]);
    assert!(!hub.cache().join("refs").exists());

    assert_eq!(hub.load("toy/open", &[]).unwrap(), "");
    assert_eq!(hub.load("toy/open", &OFFLINE).unwrap(), "");
    assert_eq!(hub.take_served(), []);
    hub.server = None;
    assert!(hub.load("toy/open", &[]).unwrap().contains("using the cached copy"));
}

#[test]
fn an_offline_server_keeps_the_snapshot_that_it_runs_from() {
    let mut hub = Hub::start();
    let servers_snapshot = hub.cache_for_a_server();
    hub.load("toy/open", &[]).unwrap();
    assert_eq!(fs::read_to_string(hub.cache().join("refs/main")).unwrap(), OTHER_COMMIT);

    // Damage shows which snapshot is read: the server's when offline, and ours in an outage.
    fs::write(hub.cache().join(format!("snapshots/{COMMIT}/tokenizer_config.json")), "damaged").unwrap();
    hub.server = None;
    hub.load("toy/open", &OFFLINE).unwrap();
    assert!(hub.load("toy/open", &[]).unwrap_err().contains(COMMIT));
    fs::remove_dir_all(servers_snapshot).unwrap();
    assert!(hub.load("toy/open", &OFFLINE).unwrap_err().contains(COMMIT));
}

#[test]
fn a_revision_is_fetched_and_then_found_offline_by_its_name_or_commit() {
    let hub = Hub::start();
    hub.run(&["codec", "render", "--model", "toy/open", "--revision", "refs/pr/1"], &[]).unwrap();
    assert!(hub.cache().join(format!("snapshots/{OTHER_COMMIT}/tokenizer.json")).is_file());
    hub.load("toy/open@refs/pr/1", &OFFLINE).unwrap();
    hub.load(&format!("toy/open@{OTHER_COMMIT}"), &OFFLINE).unwrap();
    assert!(hub.load("toy/open", &OFFLINE).unwrap_err().contains("unset HF_HUB_OFFLINE"));
}

#[test]
fn a_wrong_revision_says_what_to_do() {
    let hub = Hub::start();
    let error = hub.run(&SERVE, &[("TRUETOKEN_REVISION", "v9")]).unwrap_err();
    assert!(error.contains("toy/open has no branch, tag or commit v9"), "{error}");
    assert!(hub.run(&SERVE, &[("TRUETOKEN_REVISION", "../v9")]).unwrap_err().contains("give a branch"));
    let folder = hub.model.path().to_str().unwrap();
    let error = hub.run(&["codec", "render", "--model", folder, "--revision", "v1"], &[]).unwrap_err();
    assert!(error.contains("has no revisions"), "{error}");
}

#[test]
fn a_busy_hub_is_asked_again_after_the_wait_that_it_names() {
    let hub = Hub::start();
    hub.state.lock().unwrap().listing_faults = [busy(429, "1"), busy(502, "0")].into();
    hub.state.lock().unwrap().file_faults = [busy(503, "0"), busy(429, "0")].into();
    let log = hub.load("toy/open", &[]).unwrap();
    assert!(log.contains("429 Too Many Requests; trying again in 1s"), "{log}");
    assert_eq!(log.matches("trying again").count(), 4);

    hub.state.lock().unwrap().listing_faults = [busy(429, "60")].into();
    assert!(hub.load("toy/open", &[]).unwrap().contains("using the cached copy"));
}

#[test]
fn a_hub_that_stays_busy_is_given_up() {
    let hub = Hub::start();
    hub.state.lock().unwrap().listing_faults = [busy(429, "86400")].into();
    assert!(hub.load("toy/open", &[]).unwrap_err().contains("429 Too Many Requests; try again later"));
    hub.state.lock().unwrap().file_faults = (0..5).map(|_| busy(500, "0")).collect();
    assert!(hub.load("toy/open", &[]).unwrap_err().contains("500 Internal Server Error; try again later"));
}

#[test]
fn a_web_page_is_never_taken_for_a_file() {
    let hub = Hub::start();
    let stored = hub.cache().join(format!("snapshots/{COMMIT}/tokenizer_config.json"));
    for page in [Html("Sign in").into_response(), PAGE.into_response()] {
        hub.state.lock().unwrap().file_faults = [page].into();
        assert!(hub.load("toy/open", &[]).unwrap_err().contains("a web page came in its place"));
        assert!(!stored.exists());
    }
    fs::write(&stored, PAGE).unwrap();
    hub.load("toy/open", &[]).unwrap();
    assert_eq!(fs::read(stored).unwrap(), fs::read(hub.model.path().join("tokenizer_config.json")).unwrap());
}

#[test]
fn a_download_that_broke_off_is_resumed() {
    let hub = Hub::start();
    let whole = fs::read(hub.model.path().join("tokenizer.json")).unwrap();
    fs::create_dir_all(hub.cache().join(".truetoken/partial")).unwrap();
    fs::write(hub.cache().join(format!(".truetoken/partial/{COMMIT}-tokenizer.json")), &whole[..100])
        .unwrap();
    hub.load("toy/open", &[]).unwrap();
    assert!(hub.take_served().contains(&("tokenizer.json".into(), 100)));
    assert_eq!(fs::read(hub.cache().join(format!("snapshots/{COMMIT}/tokenizer.json"))).unwrap(), whole);
}

#[test]
fn unknown_and_gated_models_say_what_to_do() {
    let hub = Hub::start();
    assert!(hub.load("toy/opne", &[]).unwrap_err().contains("neither a folder nor a model"));
    assert!(hub.load("toy/gated", &[]).unwrap_err().contains("accept its terms"));
    assert!(!hub.load("toy/gated", &[("HF_TOKEN", "secret")]).unwrap().contains("secret"));
}

#[test]
fn a_model_that_the_engine_cannot_run_is_refused_before_its_weights() {
    let hub = Hub::start();
    hub.add("config.json", json!({"model_type": "kimi_k25"}));
    hub.add("model.safetensors", json!("weights"));
    assert!(hub.run(&SERVE, &[]).unwrap_err().contains("kimi_k25"));
    assert_eq!(hub.take_served(), [("config.json".into(), 0)]);
}

#[test]
fn sharded_weights_are_fetched_as_their_index_lists_them() {
    let hub = Hub::start();
    let config = json!({
        "model_type": "llama", "vocab_size": 275, "hidden_size": 16, "intermediate_size": 16,
        "num_hidden_layers": 1, "num_attention_heads": 2,
    });
    hub.add("config.json", config);
    let weight_map = json!({"a": "1.safetensors", "b": "2.safetensors", "c": "1.safetensors"});
    hub.add("model.safetensors.index.json", json!({"weight_map": weight_map}));
    for name in ["1.safetensors", "2.safetensors", "unlisted.safetensors"] {
        hub.add(name, json!("not weights, so the engine stops at the first"));
    }
    assert!(hub.run(&SERVE, &[]).unwrap_err().lines().last().unwrap().contains("1.safetensors"));
    let served = hub.take_served().into_iter().map(|(name, _)| name);
    let shards: Vec<_> = served.filter(|name| name.ends_with(".safetensors")).collect();
    assert_eq!(shards, ["1.safetensors", "2.safetensors"]);
}

#[test]
#[cfg(feature = "trainer")]
fn training_fetches_only_the_shards_of_the_embedding_the_final_norm_and_the_head() {
    let (hub, run) = (Hub::start(), TempDir::new().unwrap());
    let shape = json!({"vocab_size": 275, "hidden_size": 16, "num_hidden_layers": 61});
    hub.add("config.json", json!({"model_type": "kimi_k25", "text_config": shape}));
    let tensors = ["model.embed_tokens", "model.layers.0.input_layernorm", "model.norm", "lm_head"];
    let mut weight_map = json!({});
    for (shard, tensor) in tensors.iter().enumerate() {
        weight_map[format!("language_model.{tensor}.weight")] = json!(format!("{shard}.safetensors"));
        hub.add(&format!("{shard}.safetensors"), json!("not weights, so training stops at the first"));
    }
    hub.add("model.safetensors.index.json", json!({"weight_map": weight_map}));
    let manifest = json!({
        "format_version": 1, "model": "", "model_files": "", "family": "plain", "sources": [],
        "tokenizer_sha256": "", "template_sha256": "",
    });
    fs::write(run.path().join("manifest.json"), manifest.to_string()).unwrap();

    let extract = ["drafter", "extract", run.path().to_str().unwrap(), "--model", "toy/open"];
    assert!(hub.run(&extract, &[]).unwrap_err().lines().last().unwrap().contains("0.safetensors"));
    let served = hub.take_served().into_iter().map(|(name, _)| name);
    let shards: Vec<_> = served.filter(|name| name.ends_with(".safetensors")).collect();
    assert_eq!(shards, ["0.safetensors", "2.safetensors", "3.safetensors"]);
}
