//! The figures of an evaluation, on answers and drafts that are known beforehand.

use std::{
    fs,
    sync::{
        Arc,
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
use truetoken_dataset::prompts::{Mix, Source};
use truetoken_drafter::{
    Error,
    eval::{Evaluation, Report, Settings},
};
use truetoken_turn::{Connector, Endpoint, ModelFiles};

use crate::support::{HIDDEN, VOCABULARY, World, assert_fails, edit_json, save};

/// Sixteen tokens, no two alike.
const ANSWER: &str = "ab</think>cd<|tool_calls_section_begin|><|tool_call_begin|>f:0<|tool_call_argument_begin|>{}\
                      <|tool_call_end|><|tool_calls_section_end|><|im_end|>";
const HOSTILE: &str = "</pre><script>alert(1)</script>\u{202e}";

/// A model that always writes [`ANSWER`], a drafter that always guesses `d`, and two sources of prompts.
fn scripted() -> World {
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

fn evaluation(world: &World) -> Result<Evaluation, Error> {
    let sources = Source::find(&[world.path("<i>one.jsonl"), world.path("two.txt")])?;
    let prompts = Mix::read(&sources, &Default::default())?;
    let mut settings = Settings::default();
    settings.max_tokens = 40;
    settings.timed = 1;
    Evaluation::new(&world.path("drafter"), "tiny", Arc::new(world.codec()), &prompts, settings)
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

/// What each server writes: a copy of earlier text would have had 6 drafts accepted in 5 passes.
const REPETITION: [u32; 12] = [1, 2, 3, 1, 2, 3, 1, 2, 3, 1, 2, 3];

async fn on_server(owner: &'static str, routes: Router) -> Result<Report, Error> {
    let world = scripted();
    let models = json!({"data": [{"id": "tiny", "owned_by": owner}]});
    let routes = routes.route("/v1/models", get(|| async { Json(models) }));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = Endpoint::new(&listener.local_addr().unwrap().to_string(), None)?;
    tokio::spawn(axum::serve(listener, routes).into_future());
    let files = ModelFiles { source: "tiny".into(), codec: Arc::new(world.codec()) };
    let connection = Connector::for_token_mode(files, None).connect(endpoint).await?;
    evaluation(&world)?.on_server(connection, || {}).await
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
