//! A tiny random model, and runs that it wrote.

use std::{
    collections::BTreeMap,
    fs,
    num::NonZeroUsize,
    ops::ControlFlow,
    path::{Path, PathBuf},
};

use half::bf16;
use rand_pcg::{
    Pcg32,
    rand_core::{Rng, SeedableRng},
};
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::{Value, json};
use tempfile::TempDir;
use truetoken_codec::Codec;
use truetoken_drafter::{Corpus, Error, Extraction, Options, Report, Selection, Source, Target, Training};
use truetoken_engine::{Engine, Event, Request, Sampling};

pub(crate) const HIDDEN: usize = 32;
pub(crate) const VOCABULARY: usize = 528;
/// The taps of seven blocks, and the final state.
pub(crate) const SLOTS: [usize; 4] = [2, 3, 4, 7];
pub(crate) const PROMPT: usize = 6;

/// Tensors by name, each with its shape.
pub(crate) type Tensors = BTreeMap<String, (Vec<usize>, Vec<f32>)>;

pub(crate) fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

pub(crate) fn floats(file: &SafeTensors, name: &str) -> Vec<f32> {
    let tensor = file.tensor(name).unwrap();
    match tensor.dtype() {
        Dtype::BF16 => {
            tensor.data().as_chunks().0.iter().map(|&two| bf16::from_le_bytes(two).into()).collect()
        }
        _ => tensor.data().as_chunks().0.iter().copied().map(f32::from_le_bytes).collect(),
    }
}

pub(crate) fn stored_ids(path: &Path) -> Vec<u32> {
    let bytes = fs::read(path).unwrap();
    let ids = SafeTensors::deserialize(&bytes).unwrap().tensor("token_ids").unwrap().data().as_chunks().0;
    ids.iter().map(|&id| i64::from_le_bytes(id) as u32).collect()
}

/// Varied tokens, which depend on `seed` from the first on.
pub(crate) fn text(seed: u64, length: usize) -> Vec<u32> {
    let mut random = Pcg32::seed_from_u64(seed);
    (0..length).map(|_| random.next_u32() % 256).collect()
}

pub(crate) fn copy_folder(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        if entry.path().is_dir() {
            copy_folder(&entry.path(), &to.join(entry.file_name()));
        } else {
            fs::copy(entry.path(), to.join(entry.file_name())).unwrap();
        }
    }
}

pub(crate) fn rounded(values: &[f32]) -> Vec<f32> {
    values.iter().map(|&value| bf16::from_f32(value).into()).collect()
}

pub(crate) fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

pub(crate) fn edit_json(path: &Path, edit: impl FnOnce(&mut Value)) {
    let mut json = read_json(path);
    edit(&mut json);
    fs::write(path, json.to_string()).unwrap();
}

pub(crate) fn flip_last_byte(path: &Path) {
    let mut bytes = fs::read(path).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(path, bytes).unwrap();
}

#[track_caller]
pub(crate) fn assert_fails<T>(result: Result<T, Error>, words: &str) {
    let message = result.err().expect("it should have failed").to_string();
    assert!(message.contains(words), "{message:?} does not say {words:?}");
}

pub(crate) fn float_bytes(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

pub(crate) fn save(path: &Path, tensors: &Tensors) {
    let stored: Vec<_> =
        tensors.iter().map(|(name, (shape, values))| (name, shape, float_bytes(values))).collect();
    let views = stored
        .iter()
        .map(|(name, shape, bytes)| (name, TensorView::new(Dtype::F32, shape.to_vec(), bytes).unwrap()));
    fs::write(path, safetensors::serialize(views, None).unwrap()).unwrap();
}

/// A Llama of seven blocks with a toy Kimi vocabulary, and a folder to work in.
pub(crate) struct World {
    pub(crate) model: TempDir,
    pub(crate) tensors: Tensors,
    pub(crate) engine: Engine,
    work: TempDir,
}

impl World {
    pub(crate) fn new(seed: u64) -> Self {
        Self::with_context(seed, 200)
    }

    pub(crate) fn with_context(seed: u64, context: usize) -> Self {
        let mut shapes = vec![
            ("model.embed_tokens".to_owned(), vec![VOCABULARY, HIDDEN], 1.0),
            ("model.norm".to_owned(), vec![HIDDEN], 0.0),
            ("lm_head".to_owned(), vec![VOCABULARY, HIDDEN], 2.0),
        ];
        for layer in 0..7 {
            let matrices = ["q", "k", "v", "o"].map(|name| format!("self_attn.{name}_proj")).into_iter();
            let matrices = matrices.chain(["gate", "up", "down"].map(|name| format!("mlp.{name}_proj")));
            shapes.extend(
                matrices.map(|name| (format!("model.layers.{layer}.{name}"), vec![HIDDEN, HIDDEN], 0.06)),
            );
            let norms =
                ["input", "post_attention"].map(|name| format!("model.layers.{layer}.{name}_layernorm"));
            shapes.extend(norms.map(|name| (name, vec![HIDDEN], 0.0)));
        }
        let mut random = Pcg32::seed_from_u64(seed);
        let mut tensors = Tensors::new();
        for (name, shape, size) in shapes {
            let noise =
                (0..shape.iter().product()).map(|_: usize| random.next_u32() as i32 as f32 / i32::MAX as f32);
            let values =
                noise.map(|noise| if shape.len() == 1 { 1.0 + 0.1 * noise } else { size * noise }).collect();
            tensors.insert(format!("{name}.weight"), (shape, values));
        }

        let model = truetoken_testkit::toy_kimi();
        let config = json!({
            "model_type": "llama", "hidden_size": HIDDEN, "intermediate_size": HIDDEN, "num_hidden_layers": 7,
            "num_attention_heads": 2, "vocab_size": VOCABULARY, "max_position_embeddings": context,
        });
        fs::write(model.path().join("config.json"), config.to_string()).unwrap();
        save(&model.path().join("model.safetensors"), &tensors);
        let options = truetoken_engine::Options { threads: NonZeroUsize::new(1), ..Default::default() };
        let engine = Engine::load(model.path(), options).unwrap();
        Self { model, tensors, engine, work: TempDir::new().unwrap() }
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.work.path().join(name)
    }

    pub(crate) fn target(&self) -> Target {
        Target::open("tiny", self.model.path()).unwrap()
    }

    pub(crate) fn codec(&self) -> Codec {
        Codec::open(self.model.path(), None).unwrap()
    }

    /// `prompt`, and then `length` greedy tokens.
    pub(crate) async fn complete(&self, mut prompt: Vec<u32>, length: usize) -> Vec<u32> {
        let sampling = Sampling { temperature: 0.0, ..Default::default() };
        let request = Request { prompt: prompt.clone(), max_tokens: length, sampling, ..Default::default() };
        let mut generation = self.engine.generate(request).unwrap();
        while let Some(Event::Tokens(ids)) = generation.next().await {
            prompt.extend(ids);
        }
        prompt
    }

    /// Writes `run` with a conversation of one cut row for each of `count` prompts, and gives their ids.
    pub(crate) async fn generate(&self, count: u32) -> Vec<Vec<u32>> {
        let mut rows = Vec::new();
        for row in 0..count {
            let ids =
                self.complete((0..PROMPT as u32).map(|at| (row * 7 + at * 31) % 256).collect(), 24).await;
            rows.push((row, ids, PROMPT));
        }
        self.write_run(&rows);
        rows.into_iter().map(|(_, ids, _)| ids).collect()
    }

    /// Writes `run` from each row's conversation, ids and prompt length.
    pub(crate) fn write_run(&self, rows: &[(u32, Vec<u32>, usize)]) {
        let manifest = json!({
            "format_version": 1, "model": "tiny", "model_files": "tiny", "family": "kimi-k2", "sources": [],
            "tokenizer_sha256": self.codec().fingerprints().0, "template_sha256": "",
        });
        let lines = rows.iter().enumerate().map(|(index, (conversation, ids, prompt))| {
            let mask: Vec<u8> = (0..ids.len()).map(|at| u8::from(at >= *prompt)).collect();
            let row = json!({
                "id": index.to_string(), "conversation": conversation.to_string(), "turn": 0, "source": "test",
                "input_ids": ids, "loss_mask": mask, "origin": "sampled", "messages": [], "finish_reason": "length",
            });
            format!("{row}\n")
        });
        fs::create_dir_all(self.path("run/rows")).unwrap();
        fs::write(self.path("run/manifest.json"), manifest.to_string()).unwrap();
        fs::write(self.path("run/rows/0.jsonl"), lines.collect::<String>()).unwrap();
    }

    pub(crate) fn corpus(&self, selection: &Selection) -> Result<Corpus, Error> {
        Corpus::open(&[self.path("run")], self.target(), &self.codec(), selection)
    }

    /// Gives how many rows were missing.
    pub(crate) async fn extract(&self, corpus: &Corpus) -> Result<usize, Error> {
        let job = Extraction::plan(corpus)?;
        let rows = job.rows();
        job.run(Source::Engine(&self.engine), |_| {}).await.map(|()| rows)
    }

    /// The files of `run`'s states, each with its token ids.
    pub(crate) fn states_files(&self) -> Vec<(PathBuf, Vec<u32>)> {
        let mut files = Vec::new();
        for entry in fs::read_dir(self.path("run/hidden_states")).unwrap() {
            let path = entry.unwrap().path();
            if path.extension().is_some_and(|extension| extension == "safetensors") {
                let ids = stored_ids(&path);
                files.push((path, ids));
            }
        }
        files
    }

    /// How many tokens each of those has, from the fewest.
    pub(crate) fn stored_lengths(&self) -> Vec<usize> {
        let mut lengths: Vec<_> = self.states_files().iter().map(|(_, ids)| ids.len()).collect();
        lengths.sort_unstable();
        lengths
    }

    /// The one that holds exactly these tokens.
    pub(crate) fn states_file(&self, ids: &[u32]) -> PathBuf {
        self.states_files().into_iter().find(|(_, stored)| stored == ids).expect("no file has them").0
    }

    pub(crate) fn prepare(&self, out: &str, options: &Options) -> Result<Training, Error> {
        Training::prepare(&[self.path("run")], self.target(), &self.codec(), &self.path(out), options)
    }

    /// Trains into `out`, up to step `stop`.
    pub(crate) async fn train_until(
        &self,
        out: &str,
        options: &Options,
        stop: usize,
    ) -> Result<Report, Error> {
        let training = self.prepare(out, options)?;
        self.extract(training.corpus()).await?;
        training
            .run(|point| if point.step == stop { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    }

    pub(crate) async fn train(&self, out: &str, options: &Options) -> Result<Report, Error> {
        self.train_until(out, options, usize::MAX).await
    }
}

pub(crate) fn with<T>(mut value: T, change: impl FnOnce(&mut T)) -> T {
    change(&mut value);
    value
}

pub(crate) fn options(epochs: usize) -> Options {
    let mut options = Options::default();
    options.epochs = NonZeroUsize::new(epochs);
    options.batch_tokens = NonZeroUsize::new(100);
    options
}
