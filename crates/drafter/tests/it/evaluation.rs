//! The figures of an evaluation, on answers and drafts that are known beforehand.

use std::{
    fs,
    num::NonZeroUsize,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
};

use axum::{
    Json, Router,
    routing::{get, post},
};
use safetensors::{Dtype, tensor::TensorView};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use truetoken_dataset::{
    Run,
    prompts::{Mix, Source},
};
use truetoken_drafter::{
    Error,
    eval::{Evaluation, Report, Settings},
};
use truetoken_turn::{Connection, Connector, Endpoint, ModelFiles};

use crate::support::{HIDDEN, VOCABULARY, World, assert_fails, edit_json, save};

/// Sixteen tokens, no two alike.
pub(crate) const ANSWER: &str = "ab</think>cd<|tool_calls_section_begin|><|tool_call_begin|>f:0<|tool_call_argument_begin|>{}\
                      <|tool_call_end|><|tool_calls_section_end|><|im_end|>";
const HOSTILE: &str = "</pre><script>alert(1)</script>\u{202e}";

/// A model that always writes [`ANSWER`], a drafter that always guesses `d`, and two sources of prompts.
pub(crate) fn scripted() -> World {
    let world = World::new(1);
    let codec = world.codec();
    let tokenizer = codec.tokenizer().unwrap();
    let mut tensors = world.tensors.clone();
    for (_, values) in tensors.values_mut().filter(|(shape, _)| shape.len() == 2) {
        values.fill(0.0);
    }
    for (axis, pair) in tokenizer.encode(&format!("<think>{ANSWER}")).unwrap().windows(2).enumerate() {
        for (name, id) in [("model.embed_tokens.weight", pair[0]), ("lm_head.weight", pair[1])] {
            tensors.get_mut(name).unwrap().1[id as usize * HIDDEN + axis] = 1.0;
        }
    }
    save(&world.model.path().join("model.safetensors"), &tensors);

    // Every logit is zero, so the first token of the draft vocabulary wins.
    let draft_tokens = "d{<|im_end|><|tool_calls_section_begin|><|tool_call_begin|><|tool_call_end|>";
    let vocabulary = tokenizer.encode(draft_tokens).unwrap();
    let offsets = (0..).zip(&vocabulary).flat_map(|(index, &id)| (i64::from(id) - index).to_le_bytes());
    let offsets = offsets.collect::<Vec<_>>();
    let blank = vec![0; 3 * HIDDEN * HIDDEN * 2];
    let mut shapes = vec![("fc".to_owned(), vec![HIDDEN, 3 * HIDDEN]), ("norm".into(), vec![HIDDEN])];
    shapes.push(("lm_head".into(), vec![vocabulary.len(), HIDDEN]));
    for (parts, shape) in [
        (&["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"][..], vec![HIDDEN, 2 * HIDDEN]),
        (&["self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"], vec![HIDDEN, HIDDEN]),
        (&["input_layernorm", "hidden_norm", "post_attention_layernorm"], vec![HIDDEN]),
    ] {
        shapes.extend(parts.iter().map(|part| (format!("midlayer.{part}"), shape.clone())));
    }
    let weights = shapes.into_iter().map(|(name, shape)| {
        let bytes = &blank[..2 * shape.iter().product::<usize>()];
        (name + ".weight", TensorView::new(Dtype::BF16, shape, bytes).unwrap())
    });
    let d2t = ("d2t".into(), TensorView::new(Dtype::I64, vec![vocabulary.len()], &offsets).unwrap());
    let config = json!({
        "architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1, "hidden_size": HIDDEN,
        "intermediate_size": HIDDEN, "num_attention_heads": 2, "vocab_size": VOCABULARY,
        "draft_vocab_size": vocabulary.len(),
    });
    let drafter_weights = safetensors::serialize(weights.chain([d2t]), None).unwrap();
    fs::create_dir(world.path("drafter")).unwrap();
    fs::write(world.path("drafter/config.json"), config.to_string()).unwrap();
    fs::write(world.path("drafter/model.safetensors"), drafter_weights).unwrap();
    fs::write(world.path("<i>one.jsonl"), json!({"prompt": HOSTILE}).to_string()).unwrap();
    fs::write(world.path("two.txt"), "Hi\nHello\n").unwrap();
    world
}

/// Of the two sources, without a drafter.
fn evaluation_with(world: &World, settings: Settings) -> Result<Evaluation, Error> {
    let sources = Source::find(&[world.path("<i>one.jsonl"), world.path("two.txt")])?;
    let mut evaluation = Evaluation::new("tiny", Arc::new(world.codec()), settings);
    evaluation.add_prompts(&Mix::read(&sources, &Default::default())?)?;
    Ok(evaluation)
}

fn evaluation(world: &World) -> Result<Evaluation, Error> {
    let mut settings = Settings::default();
    settings.max_tokens = Some(40);
    settings.timed = 1;
    let mut evaluation = evaluation_with(world, settings)?;
    evaluation.set_drafter(&world.path("drafter"))?;
    Ok(evaluation)
}

fn on_engine(world: &World) -> Report {
    evaluation(world).unwrap().on_engine(world.model.path(), || {}).unwrap()
}

#[test]
fn passes_are_counted_by_position_source_and_segment() {
    let report = json!(on_engine(&scripted()));
    // The first token comes with the prompt, and one pass yields two.
    for (figures, prompts) in
        [(&report, 3), (&report["sources"]["<i>one.jsonl"], 1), (&report["sources"]["two.txt"], 2)]
    {
        assert_eq!(
            [&figures["prompts"], &figures["tokens"], &figures["passes"]],
            [prompts, 16 * prompts, 14 * prompts]
        );
        assert_eq!(figures["acceptance_length"], 1.0 + 1.0 / 14.0);
        assert_eq!(figures["acceptance_by_position"], json!([1.0 / 14.0, 0.0, 0.0]));
        assert_eq!(figures["vocabulary_coverage"], 6.0 / 16.0);
        assert_eq!(figures["speed"]["identical"], true);
    }
    assert_eq!(report["speed"]["prompts"], 2);
    let segments = json!({
        "reasoning": {"tokens": 6, "checked": 3, "accepted": 0, "acceptance_rate": 0.0},
        "content": {"tokens": 6, "checked": 6, "accepted": 3, "acceptance_rate": 0.5},
        "tool_calls": {"tokens": 15, "checked": 15, "accepted": 0, "acceptance_rate": 0.0},
        "markers": {"tokens": 21, "checked": 21, "accepted": 0, "acceptance_rate": 0.0},
    });
    assert_eq!(report["segments"], segments);
}

#[test]
fn it_warns_of_missing_markers_a_useless_drafter_and_prompts_left_out() {
    let world = scripted();
    fs::write(world.path("two.txt"), "x".repeat(170)).unwrap();
    let report = on_engine(&world);
    let missing = ["<|tool_calls_section_end|>", "<|tool_call_argument_begin|>", "</think>"];
    assert_eq!(report.missing_markers, missing);
    assert_eq!(report.warnings.len(), 3, "{:?}", report.warnings);
    for (warning, words) in report.warnings.iter().zip(["</think>", "Hardly a draft", "context: 1"]) {
        assert!(warning.contains(words), "{warning}");
    }
}

#[test]
fn the_page_has_the_curves_and_the_drafts_and_text_stays_text() {
    let world = scripted();
    let validation = json!({"loss": 2.0, "accuracy": [0.5, 0.25], "acceptance_length": 1.6});
    let point = json!({"step": 1, "epoch": 1.0, "loss": 3.0, "learning_rate": 0.1, "tokens": 9, "validation": validation});
    assert!(!on_engine(&world).to_html().contains("<svg"));
    fs::write(world.path("drafter/training.jsonl"), point.to_string()).unwrap();
    let page = on_engine(&world).to_html();
    assert_eq!(page.matches("<polyline").count(), 5);
    assert!(page.contains(r#"<del>d</del><span class="corrected">c</span><span class="accepted">d</span>"#));
    assert!(page.contains("&lt;script&gt;alert(1)"));
    for raw in ["<script", "<i>", "</think>", "<|", "\u{202e}", "NaN"] {
        assert!(!page.contains(raw), "{raw}");
    }
}

#[test]
fn a_drafter_for_another_vocabulary_is_refused() {
    let world = scripted();
    edit_json(&world.path("drafter/config.json"), |config| config["vocab_size"] = 300.into());
    assert_fails(evaluation(&world), "another model");
}

#[test]
fn without_a_drafter_the_engines_suffix_drafts_are_measured() {
    let world = scripted();
    let evaluation = evaluation_with(&world, Settings::default()).unwrap();
    let report = evaluation.on_engine(world.model.path(), || {}).unwrap();
    // The first answer has nothing to copy, and the others copy it.
    assert_eq!(report.sources["<i>one.jsonl"].tokens_per_pass, 1.0);
    let later = &report.sources["two.txt"];
    assert!(later.tokens_per_pass > 2.0 && later.speed.as_ref().unwrap().identical, "{later:?}");
    assert_eq!([later.vocabulary_coverage.is_none(), report.warnings.is_empty()], [true; 2]);
    assert!(report.to_html().contains("<h1>tiny</h1>"));
}

/// Makes the first source one conversation, in which a call to `tool` has a result and the user then goes on.
fn write_conversation(world: &World, tool: &str) {
    let call = json!({"id": "a", "type": "function", "function": {"name": tool, "arguments": "{}"}});
    let messages = json!([
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "7"},
        {"role": "assistant", "content": "Seven"},
        {"role": "user", "content": "More"},
    ]);
    let tools = json!([{"type": "function", "function": {"name": "f"}}]);
    fs::write(world.path("<i>one.jsonl"), json!({"messages": messages, "tools": tools}).to_string()).unwrap();
    edit_json(&world.model.path().join("config.json"), |config| {
        config["max_position_embeddings"] = 2000.into()
    });
}

#[test]
fn a_conversation_goes_on_for_as_long_as_its_script_fits_the_models_turns() {
    let world = scripted();
    // The model calls `f` in every turn, which the script expects of the first at most.
    for (tool, most_turns, answered, left_out) in [("f", None, 2, 1), ("g", None, 1, 2), ("f", Some(1), 1, 0)]
    {
        write_conversation(&world, tool);
        let mut settings = Settings::default();
        settings.turns = most_turns.and_then(NonZeroUsize::new);
        let report = evaluation_with(&world, settings).unwrap().on_engine(world.model.path(), || {}).unwrap();
        assert_eq!(report.sources["<i>one.jsonl"].prompts, answered);
        let warned = report.warnings.iter().any(|warning| warning.ends_with(&format!("file's: {left_out}.")));
        assert_eq!(warned, left_out > 0, "{:?}", report.warnings);
    }
}

/// What each server writes: a copy of earlier text would have had 6 drafts accepted in 5 passes.
const REPETITION: [u32; 12] = [1, 2, 3, 1, 2, 3, 1, 2, 3, 1, 2, 3];

async fn on_server(owner: &'static str, routes: Router) -> Result<Report, Error> {
    let world = scripted();
    evaluation(&world)?.on_server(connect(&world, owner, routes).await?, || {}).await
}

async fn connect(world: &World, owner: &'static str, routes: Router) -> Result<Connection, Error> {
    let models = json!({"data": [{"id": "tiny", "owned_by": owner}]});
    let routes = routes.route("/v1/models", get(|| async { Json(models) }));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = Endpoint::new(&listener.local_addr().unwrap().to_string(), None)?;
    tokio::spawn(axum::serve(listener, routes).into_future());
    let files = ModelFiles { source: "tiny".into(), codec: Arc::new(world.codec()) };
    Ok(Connector::for_token_mode(files, None).connect(endpoint).await?)
}

/// A vLLM with two engines and earlier traffic. `metrics` gets the count of all requests so far.
fn vllm(metrics: fn(u64) -> String) -> Router {
    let requests = Arc::new(AtomicU64::new(100));
    let seen = Arc::clone(&requests);
    let complete = post(move |Json(body): Json<Value>| async move {
        assert_eq!([&body["temperature"], &body["top_p"]], [0.0, 1.0]);
        requests.fetch_add(1, Ordering::SeqCst);
        Json(
            json!({"choices": [{"index": 0, "text": "", "token_ids": REPETITION, "finish_reason": "length"}]}),
        )
    });
    let read = get(move || async move { metrics(seen.load(Ordering::SeqCst)) });
    Router::new().route("/v1/completions", complete).route("/metrics", read)
}

fn counters(requests: u64) -> String {
    let samples = [
        ("drafts", "", 2),
        ("draft_tokens", "", 6),
        ("accepted_tokens", "", 3),
        ("accepted_tokens_per_pos", ",position=\"0\"", 2),
        ("accepted_tokens_per_pos", ",position=\"1\"", 1),
        ("accepted_tokens_per_pos", ",position=\"2\"", 0),
    ];
    let lines = samples.iter().flat_map(|(name, position, count)| {
        [0, 1].map(|engine| {
            let name = format!("vllm:spec_decode_num_{name}");
            let labels = format!("engine=\"{engine}\"{position}");
            let count = count * requests;
            format!("# TYPE {name}_total counter\n{name}_total{{{labels}}} {count}.0\n{name}_created{{{labels}}} 1.79e+09\n")
        })
    });
    lines.collect()
}

fn sglang(mut meta_info: Value) -> Router {
    meta_info["completion_tokens"] = REPETITION.len().into();
    meta_info["finish_reason"] = json!({"type": "length"});
    let reply = json!({"text": "", "output_ids": REPETITION, "meta_info": meta_info});
    Router::new().route("/generate", post(move || async move { Json(reply) }))
}

#[tokio::test]
async fn every_server_gives_the_same_figures_from_its_own_counts() {
    let new = json!({
        "spec_verify_ct": 4, "spec_num_correct_drafts": 6, "spec_num_proposed_drafts": 12,
        "spec_correct_drafts_histogram": [0, 2, 2],
    });
    let old = json!({
        "spec_verify_ct": 4, "spec_accept_token_num": 6, "spec_draft_token_num": 12, "spec_accept_histogram": [0, 2, 2],
    });
    for (owner, routes) in [("vllm", vllm(counters)), ("sglang", sglang(new)), ("sglang", sglang(old))] {
        let report = json!(on_server(owner, routes).await.unwrap());
        for (figures, prompts) in [(&report, 3), (&report["sources"]["two.txt"], 2)] {
            assert_eq!([&figures["passes"], &figures["tokens"]], [4 * prompts, 12 * prompts], "{owner}");
            assert_eq!(figures["acceptance_length"], 2.5);
            assert_eq!(figures["acceptance_by_position"], json!([1.0, 0.5, 0.0]));
            assert_eq!(figures["prompt_lookup"]["acceptance_length"], 2.2);
        }
        assert_eq!([&report["warnings"], &report["speed"]], [&json!([]), &Value::Null]);
    }
}

#[tokio::test]
async fn counts_that_cannot_be_ours_are_not_passed_off_as_ours() {
    assert_fails(
        on_server("vllm", vllm(|_| "vllm:num_requests_running 0".into())).await,
        "--speculative-config",
    );
    assert_fails(on_server("sglang", sglang(json!({}))).await, "--speculative-algorithm");
    assert_fails(on_server("vllm", Router::new()).await, "/metrics cannot be read");
    assert_fails(on_server("vllm", vllm(|requests| counters(1000 - requests))).await, "counters fell");
    let busy = on_server("vllm", vllm(|requests| counters(2 * requests))).await.unwrap();
    assert!(busy.warnings[0].contains("other traffic"), "{:?}", busy.warnings);
}

#[tokio::test]
async fn a_server_is_measured_with_a_drafter_that_only_it_can_load() {
    let world = scripted();
    for config in [
        json!({"architectures": ["Eagle3DeepseekV2ForCausalLM"], "model_type": "kimi_k2", "kv_lora_rank": 512}),
        json!({"architectures": ["DSparkDraftModel"], "speculators_model_type": "dspark"}),
    ] {
        fs::write(world.path("drafter/config.json"), config.to_string()).unwrap();
        let connection = connect(&world, "vllm", vllm(counters)).await.unwrap();
        let report = evaluation(&world).unwrap().on_server(connection, || {}).await.unwrap();
        assert_eq!(report.total.drafter.acceptance_length, 2.5);
        // vLLM counted four passes for an answer. A fifth, without drafts, gave the last of its twelve tokens.
        assert_eq!(report.total.tokens_per_pass, 2.2);
        assert_eq!((report.total.vocabulary_coverage, report.missing_markers), (None, Vec::new()));
    }
}

#[tokio::test]
async fn a_runs_conversations_are_asked_whole_and_at_their_own_lengths() {
    let world = scripted();
    world.write_run(&[]);
    let mut lines = String::new();
    for conversation in 0..5 {
        let mut messages = Vec::new();
        for finish_reason in ["stop", "length"] {
            messages.extend([
                json!({"role": "user", "content": "Hi"}),
                json!({"role": "assistant", "content": "Ho"}),
            ]);
            let row = json!({
                "id": lines.len().to_string(), "conversation": conversation.to_string(), "turn": 0, "source": "test",
                "input_ids": vec![1; 20], "loss_mask": vec![1; 20], "origin": "sampled", "messages": messages,
                "finish_reason": finish_reason,
            });
            lines += &format!("{row}\n");
        }
    }
    fs::write(world.path("run/rows/0.jsonl"), lines).unwrap();

    let asked = Arc::new(Mutex::new(Vec::new()));
    let log = Arc::clone(&asked);
    let complete = post(move |Json(body): Json<Value>| async move {
        log.lock().unwrap().push((body["prompt"].as_array().unwrap().len(), body["max_tokens"].clone()));
        Json(
            json!({"choices": [{"index": 0, "text": "", "token_ids": REPETITION, "finish_reason": "length"}]}),
        )
    });
    let log = Arc::clone(&asked);
    let metrics = get(move || async move { counters(log.lock().unwrap().len() as u64) });
    let routes = Router::new().route("/v1/completions", complete).route("/metrics", metrics);

    let mut evaluation = Evaluation::new("tiny", Arc::new(world.codec()), Settings::default());
    evaluation.add_run(&Run::open(&world.path("run")).unwrap(), 3).unwrap();
    let report = evaluation.on_server(connect(&world, "vllm", routes).await.unwrap(), || {}).await.unwrap();
    assert_eq!((report.total.prompts, report.total.drafter.acceptance_length), (6, 2.5));
    let mut asked = asked.lock().unwrap().clone();
    asked.sort_by_key(|(prompt_length, _)| *prompt_length);
    let limits: Vec<_> = asked.into_iter().map(|(_, limit)| limit).collect();
    assert_eq!(limits, [16_384, 16_384, 16_384, 20, 20, 20]);
}
