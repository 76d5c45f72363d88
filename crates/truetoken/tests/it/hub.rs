//! Fetching `--model` from a stand-in for the Hugging Face hub.

use std::{
    fs,
    path::PathBuf,
    process::{Command, Stdio},
    sync::{Arc, Mutex},
};

use axum::{
    Json, Router,
    extract::Path,
    http::{HeaderMap, StatusCode},
    routing::get,
};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{net::TcpListener, runtime::Runtime};
use truetoken_testkit::toy_plain;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const SERVE: [&str; 5] = ["serve", "--port", "0", "--model", "toy/open"];

/// Serves the toy model as `toy/open` and, to the token `secret`, as `toy/gated`.
struct Hub {
    endpoint: String,
    model: TempDir,
    home: TempDir,
    /// The name of each file that was served, and the byte that it was served from.
    served: Arc<Mutex<Vec<(String, usize)>>>,
    server: Option<Runtime>,
}

impl Hub {
    fn start() -> Self {
        let (model, served) = (toy_plain(), Arc::new(Mutex::new(Vec::new())));
        let folder = model.path().to_owned();
        let listing = move |Path(name): Path<String>| async move {
            let files = fs::read_dir(folder).unwrap().map(|file| file.unwrap().file_name());
            let files: Vec<_> = files.map(|name| json!({"rfilename": name.to_str()})).collect();
            let listing = json!({"sha": COMMIT, "siblings": files});
            ["open", "gated"]
                .contains(&name.as_str())
                .then_some(Json(listing))
                .ok_or(StatusCode::UNAUTHORIZED)
        };
        let (folder, log) = (model.path().to_owned(), served.clone());
        let file = move |Path((name, file)): Path<(String, String)>, headers: HeaderMap| async move {
            let header = |name| headers.get(name).and_then(|value| value.to_str().ok());
            if name == "gated" && header("authorization") != Some("Bearer secret") {
                return (StatusCode::UNAUTHORIZED, Vec::new());
            }
            let start =
                header("range").map_or(0, |range| range["bytes=".len()..range.len() - 1].parse().unwrap());
            let bytes = fs::read(folder.join(&file)).unwrap().split_off(start);
            log.lock().unwrap().push((file, start));
            (if start > 0 { StatusCode::PARTIAL_CONTENT } else { StatusCode::OK }, bytes)
        };
        let routes = Router::new()
            .route("/api/models/toy/{name}/revision/main", get(listing))
            .route(&format!("/toy/{{name}}/resolve/{COMMIT}/{{file}}"), get(file));
        let server = Runtime::new().unwrap();
        let listener = server.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let endpoint = format!("http://{}/", listener.local_addr().unwrap());
        server.spawn(async { axum::serve(listener, routes).await });
        Self { endpoint, model, home: TempDir::new().unwrap(), served, server: Some(server) }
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
        std::mem::take(&mut self.served.lock().unwrap())
    }
}

#[test]
fn a_model_is_fetched_once_without_its_weights_and_then_works_offline() {
    let mut hub = Hub::start();
    hub.add("model.safetensors", json!("weights"));
    let offline = [("HF_HUB_OFFLINE", "1")];
    assert!(hub.load("toy/open", &offline).unwrap_err().contains("unset HF_HUB_OFFLINE"));
    assert!(hub.load("toy/open", &[]).unwrap().contains("fetching tokenizer.json"));
    assert_eq!(hub.take_served(), [("tokenizer_config.json".into(), 0), ("tokenizer.json".into(), 0)]);
    assert_eq!(fs::read_to_string(hub.cache().join("refs/main")).unwrap(), COMMIT);

    assert_eq!(hub.load("toy/open", &[]).unwrap(), "");
    assert_eq!(hub.load("toy/open", &offline).unwrap(), "");
    assert_eq!(hub.take_served(), []);
    hub.server = None;
    assert!(hub.load("toy/open", &[]).unwrap().contains("using the cached copy"));
}

#[test]
fn a_download_that_broke_off_is_resumed() {
    let hub = Hub::start();
    let whole = fs::read(hub.model.path().join("tokenizer.json")).unwrap();
    fs::create_dir_all(hub.cache().join("blobs")).unwrap();
    fs::write(hub.cache().join(format!("blobs/{COMMIT}-tokenizer.json.incomplete")), &whole[..100]).unwrap();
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
