//! Whole training runs on a tiny model.

use std::{fs, num::NonZeroUsize, ops::ControlFlow, path::Path};

use safetensors::{Dtype, SafeTensors};
use serde_json::json;
use truetoken_drafter::{Curve, Device, Loss, Norms, Target, Training, unroll};

use crate::support::{
    HIDDEN, PROMPT, SLOTS, Tensors, VOCABULARY, World, assert_fails, edit_json, flip_last_byte, options,
    read_json, save, with,
};

const FILES: [&str; 4] = ["config.json", "model.safetensors", "training.jsonl", "trainer/state.safetensors"];
const TAPS: &str = "eagle_aux_hidden_state_layer_ids";

fn contents(out: &Path) -> [Vec<u8>; 4] {
    FILES.map(|name| fs::read(out.join(name)).unwrap())
}

fn draft_ids(out: &Path) -> Vec<u32> {
    let bytes = fs::read(out.join("model.safetensors")).unwrap();
    let offsets = SafeTensors::deserialize(&bytes).unwrap().tensor("d2t").unwrap().data().as_chunks().0;
    offsets.iter().zip(0..).map(|(&offset, index)| (i64::from_le_bytes(offset) + index) as u32).collect()
}

#[tokio::test]
async fn a_drafter_learns_and_its_checkpoint_guesses_as_well_as_validation_said() {
    let world = World::new(0);
    let rows = world.generate(60).await;
    let after = world.train("out", &options(15)).await.unwrap().after.unwrap();
    assert!(after.accuracy.iter().all(|&share| share > 0.6) && after.acceptance_length > 2.2, "{after:?}");

    let curve = Curve::read(&world.path("out")).unwrap();
    assert!(curve.iter().map(|point| point.step).eq(1..=curve.len()));
    assert_eq!(curve.iter().filter(|point| point.validation.is_some()).count(), 10);
    let first = &curve[0];
    let last = curve.last().unwrap();
    assert_eq!((last.epoch, last.tokens, last.validation.as_ref()), (15.0, 15 * 57 * 23, Some(&after)));
    assert!(first.learning_rate.max(last.learning_rate) < curve[curve.len() / 3].learning_rate / 4.0);

    // From the exported files alone, on raw states.
    let vocabulary = draft_ids(&world.path("out"));
    let mut right = 0;
    for ids in &rows[..10] {
        let states = world.engine.hidden_states(ids.clone(), &SLOTS).await.unwrap();
        let logits = unroll(&world.path("out"), &world.target(), ids, &states, 1).unwrap().remove(0);
        for (t, logits) in logits.iter().enumerate().skip(PROMPT - 1) {
            let best = (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap();
            right += usize::from(vocabulary[best] == ids[t + 2]);
        }
    }
    assert!(right as f64 / 230.0 > after.accuracy[0] - 0.15, "{right} of 230, and {after:?}");
}

#[tokio::test]
async fn the_checkpoint_has_what_both_servers_read() {
    let world = World::new(0);
    world.generate(4).await;
    world
        .train("out", &with(options(1), |options| options.draft_vocabulary = NonZeroUsize::new(260)))
        .await
        .unwrap();

    let config = read_json(&world.path("out/config.json"));
    assert_eq!(config["architectures"], json!(["LlamaForCausalLMEagle3"]));
    assert_eq!(config[TAPS], json!([2, 3, 4]));
    assert!(config["sliding_window"].is_null());
    assert_eq!(config["eagle_config"][TAPS], json!([1, 2, 3]));
    assert_eq!((&config["tie_word_embeddings"], &config["draft_vocab_size"]), (&json!(false), &json!(260)));

    let ids = draft_ids(&world.path("out"));
    let tokenizer = world.codec().tokenizer().unwrap().clone();
    let markers: Vec<u32> = (0..VOCABULARY as u32).filter(|&id| tokenizer.is_marker(id)).collect();
    assert!(ids.is_sorted() && markers.len() >= 14 && markers.iter().all(|id| ids.contains(id)));
    let bytes = fs::read(world.path("out/model.safetensors")).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let members = file.tensor("t2d").unwrap();
    assert!((0..).zip(members.data()).filter(|(_, member)| **member == 1).map(|(id, _)| id).eq(ids));
    let shapes =
        [("lm_head", [260, HIDDEN]), ("fc", [HIDDEN, 96]), ("midlayer.self_attn.v_proj", [HIDDEN, 64])];
    for (name, shape) in shapes {
        let tensor = file.tensor(&format!("{name}.weight")).unwrap();
        assert_eq!((tensor.dtype(), tensor.shape()), (Dtype::BF16, &shape[..]));
    }
    assert_eq!(file.len(), 15);

    // A whole vocabulary has no maps, and one without room for the markers is refused.
    world
        .train("whole", &with(options(1), |options| options.draft_vocabulary = NonZeroUsize::new(9999)))
        .await
        .unwrap();
    assert_eq!(
        SafeTensors::deserialize(&fs::read(world.path("whole/model.safetensors")).unwrap()).unwrap().len(),
        13
    );
    let tiny = with(options(1), |options| options.draft_vocabulary = NonZeroUsize::new(10));
    assert_fails(world.prepare("tiny", &tiny), "to hold the model's markers");
}

#[tokio::test]
async fn a_run_that_stops_and_resumes_ends_with_the_same_bytes() {
    let world = World::new(0);
    world.generate(20).await;
    let steps = world.train("straight", &options(3)).await.unwrap().step;
    for stop in [1, 5, 6] {
        assert_eq!(world.train_until("pieces", &options(3), stop).await.unwrap().step, stop);
    }
    // As after a crash between the state and the files that follow from it.
    fs::remove_file(world.path("pieces/model.safetensors")).unwrap();
    assert_eq!(world.prepare("pieces", &options(3)).unwrap().plan().resumed_steps, 6);
    for _ in 0..2 {
        assert_eq!(world.train("pieces", &options(3)).await.unwrap().step, steps);
        assert!(contents(&world.path("pieces")) == contents(&world.path("straight")));
    }
    world.train("reseeded", &with(options(3), |options| options.seed = 1)).await.unwrap();
    assert!(contents(&world.path("reseeded"))[1] != contents(&world.path("straight"))[1]);
}

#[tokio::test]
async fn another_run_or_a_foreign_folder_is_never_written_over() {
    let world = World::new(0);
    world.generate(6).await;
    world.train_until("out", &options(3), 1).await.unwrap();
    let before = contents(&world.path("out"));
    assert_fails(world.prepare("out", &options(4)), "differs in its epochs: 3, not 4");
    assert_fails(
        world.prepare(world.model.path().to_str().unwrap(), &options(3)),
        "already has a config.json",
    );
    world.generate(7).await;
    assert_fails(world.prepare("out", &options(3)), "differs in its rows");
    assert!(contents(&world.path("out")) == before);

    world.generate(6).await;
    flip_last_byte(&world.path("out/trainer/state.safetensors"));
    assert_fails(world.prepare("out", &options(3)), "state.safetensors: it is damaged");
    world.write_run(&[(0, vec![1, 2, 3], 1)]);
    assert_fails(world.prepare("single", &options(3)), "too short to hold some of it out");
}

#[tokio::test]
async fn a_full_disk_or_a_diverged_loss_leaves_the_last_checkpoint() {
    let world = World::new(0);
    world.generate(20).await;
    world.train_until("out", &options(3), 2).await.unwrap();
    let before = contents(&world.path("out"));
    if cfg!(target_os = "linux") {
        std::os::unix::fs::symlink("/dev/full", world.path("out/trainer/state.safetensors.partial")).unwrap();
        assert_fails(world.train("out", &options(3)).await, "No space left on device");
        assert!(contents(&world.path("out")) == before);
    }
    world.train("out", &options(3)).await.unwrap();

    let wild = with(options(30), |options| options.learning_rate = Some(1e30));
    world.train_until("wild", &wild, 1).await.unwrap();
    let before = contents(&world.path("wild"));
    assert_fails(world.train("wild", &wild).await, "not finite at step");
    assert!(contents(&world.path("wild")) == before);
}

#[tokio::test]
async fn init_starts_where_a_drafter_is_and_only_for_its_own_model() {
    let world = World::new(0);
    let other = World::new(1);
    world.generate(40).await;
    let first = with(options(4), |options| options.selection.taps = Some([1, 3, 5]));
    let left_off = world.train("first", &first).await.unwrap().after.unwrap();
    let further = with(options(8), |options| options.init = Some(world.path("first")));
    let report = world.train("second", &further).await.unwrap();

    let before = report.before.unwrap();
    let after = report.after.unwrap();
    assert!((before.loss / left_off.loss - 1.0).abs() < 0.01, "{before:?} is not {left_off:?}");
    assert!(after.loss < before.loss);
    assert_eq!(read_json(&world.path("second/config.json"))[TAPS], json!([1, 3, 5]));

    other.generate(2).await;
    assert_fails(other.prepare("out", &further), "a drafter for another model: it was trained for \"tiny\"");
    edit_json(&world.path("first/config.json"), |config| config["vocab_size"] = json!(1000));
    assert_fails(
        world.prepare("third", &further),
        "a drafter for another model: it has hidden size 32 and 1000",
    );
}

#[tokio::test]
async fn init_reads_sglangs_list_as_sglang_does_for_the_model() {
    for (architecture, taps) in [("LlamaForCausalLM", [3, 4, 5]), ("DeepseekV3ForCausalLM", [2, 3, 4])] {
        let world = World::new(0);
        world.generate(2).await;
        world.train("first", &options(1)).await.unwrap();
        edit_json(&world.path("first/config.json"), |config| {
            config["eagle_config"][TAPS] = config[TAPS].take();
        });
        edit_json(&world.model.path().join("config.json"), |config| {
            config["architectures"] = json!([architecture])
        });
        fs::remove_dir_all(world.path("run/hidden_states")).unwrap();
        let further = with(options(1), |options| options.init = Some(world.path("first")));
        world.train("second", &further).await.unwrap();
        assert_eq!(read_json(&world.path("second/config.json"))[TAPS], json!(taps), "{architecture}");
    }
}

#[tokio::test]
async fn a_recipe_is_written_for_the_servers_and_kept_by_a_resumed_run() {
    let world = World::new(0);
    world.generate(20).await;
    let recipe = with(options(3), |options| {
        options.norms = Some(Norms::Eagle31);
        options.window = Some(40);
        options.loss = Some(Loss::Lk);
    });
    world.train("straight", &recipe).await.unwrap();
    let config = read_json(&world.path("straight/config.json"));
    assert_eq!([&config["fc_norm"], &config["norm_output"]], [true, true]);
    assert_eq!(config["sliding_window"], 40);
    assert_eq!(config["layer_types"], json!(["sliding_attention"]));

    world.train_until("pieces", &recipe, 2).await.unwrap();
    let other_loss = with(recipe.clone(), |options| options.loss = Some(Loss::CrossEntropy));
    assert_fails(world.prepare("pieces", &other_loss), "differs in its loss");
    world.train("pieces", &options(3)).await.unwrap();
    assert!(contents(&world.path("pieces")) == contents(&world.path("straight")));

    let on_gpu = with(recipe, |options| options.device = Device::Cuda);
    assert_fails(world.prepare("gpu", &on_gpu), "--loss lk runs only on the CPU");
    assert_fails(
        world.prepare("narrow", &with(options(1), |options| options.window = Some(2))),
        "--window is at least",
    );
}

#[tokio::test]
async fn a_sharded_kimi_checkpoint_needs_only_the_shards_of_three_tensors() {
    let world = World::new(0);
    world.generate(4).await;
    world.train("plain", &options(1)).await.unwrap();

    let folder = world.model.path();
    let mut index = json!({"language_model.model.layers.0.mlp.up_proj.weight": "absent.safetensors"});
    for (shard, names) in [("a", &["model.embed_tokens"][..]), ("b", &["model.norm", "lm_head"])] {
        let mut tensors = Tensors::new();
        for name in names {
            let renamed = format!("language_model.{name}.weight");
            index[&renamed] = json!(shard);
            tensors.insert(renamed, world.tensors[&format!("{name}.weight")].clone());
        }
        save(&folder.join(shard), &tensors);
    }
    fs::remove_file(folder.join("model.safetensors")).unwrap();
    fs::write(folder.join("model.safetensors.index.json"), json!({"weight_map": index}).to_string()).unwrap();
    edit_json(&folder.join("config.json"), |config| {
        *config = json!({"model_type": "kimi_k25", "text_config": config})
    });

    let training = Training::prepare(
        &[world.path("run")],
        world.target(),
        &world.codec(),
        &world.path("kimi"),
        &options(1),
    );
    training.unwrap().run(|_| ControlFlow::Continue(())).unwrap();
    assert!(contents(&world.path("kimi")) == contents(&world.path("plain")));

    fs::remove_file(folder.join("b")).unwrap();
    assert_fails(Target::open("tiny", folder), "/b: No such file");
}

#[tokio::test]
#[cfg(not(feature = "cuda"))]
async fn cuda_needs_its_feature() {
    let options = with(options(1), |options| options.device = Device::Cuda);
    assert_fails(World::new(0).prepare("out", &options), "--features cuda");
}
