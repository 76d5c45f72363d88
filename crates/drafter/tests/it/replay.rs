//! A replay counts what the servers' own drafting code, and the embedded engine, would have had accepted.

use serde_json::json;
use truetoken_dataset::Run;
use truetoken_drafter::{
    Error,
    eval::Segment,
    replay::{Chain, Method, Replay, Report, Settings, StoredDrafter},
};
use truetoken_engine::{Engine, Event, Options, Request, Sampling, Speculation};

use crate::{
    evaluation::ANSWER,
    support::{PROMPT, World, assert_fails, options},
};

fn replay(world: &World, settings: Settings, drafter: Option<&StoredDrafter>) -> Result<Report, Error> {
    Replay::new(settings, Some(&world.codec()), drafter).run(&Run::open(&world.path("run"))?, || {})
}

fn chain(report: &Report, method: Method, drafts: usize) -> &Chain {
    let replayed = report.replayed.iter().find(|replayed| replayed.method == method).unwrap();
    replayed.chains.iter().find(|chain| chain.draft_tokens == drafts).unwrap()
}

/// Twelve rows of a few tokens' noise and of copies from anywhere earlier. One prompt is longer than SGLang reads.
fn patchwork() -> Vec<(u32, Vec<u32>, usize)> {
    let mut state = 1_u32;
    let mut below = |bound: usize| {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (state >> 8) as usize % bound
    };
    let mut text = vec![1];
    let mut rows = Vec::new();
    for row in 0..12 {
        let start = text.len();
        let prompt = if row == 11 { 1100 } else { 10 };
        while text.len() < start + prompt + 40 {
            let from = below(text.len());
            text.extend_from_within(from..text.len().min(from + below(24)));
            text.extend([1 + below(12) as u32, 1 + below(12) as u32]);
        }
        rows.push((row, text[start..][..prompt + 40].to_vec(), prompt));
    }
    rows
}

/// The passes were counted by running the servers' own code on these rows: vLLM's Triton kernels in Triton's
/// interpreter, its older proposer as plain Python, and SGLang's C++ trie. Only the count for suffixes with eight
/// drafts is the replay's own.
#[test]
fn each_method_takes_as_many_passes_as_its_server_does() {
    let world = World::new(1);
    world.write_run(&patchwork());
    let report = replay(&world, Settings::default(), None).unwrap();
    assert_eq!(report.traffic.tokens, 12 * 39);
    let methods = [Method::VllmSuffix, Method::VllmNgram, Method::OlderVllmNgram, Method::SglangNgram];
    let passes = methods.map(|method| [3, 8].map(|drafts| chain(&report, method, drafts).passes));
    assert_eq!(passes, [[241, 211], [322, 307], [321, 302], [222, 180]]);
}

/// Two rows with the same answer, whose sixteen tokens all differ.
fn same_answer_twice() -> World {
    let world = World::new(1);
    let ids = world.codec().tokenizer().unwrap().encode(&format!("xyz<think>{ANSWER}")).unwrap();
    world.write_run(&[(0, ids.clone(), 4), (1, ids, 4)]);
    world
}

#[test]
fn passes_are_counted_by_segment() {
    let report = replay(&same_answer_twice(), Settings::default(), None).unwrap();
    assert_eq!(report.traffic.segments.values().sum::<usize>(), 30);
    // The first row takes 15 passes, and the second 4, of which two start in the call.
    let suffix = chain(&report, Method::VllmSuffix, 3);
    assert_eq!((suffix.passes, suffix.tokens_per_pass), (19, 30.0 / 19.0));
    assert_eq!(suffix.segments[&Segment::Reasoning], 5.0 / 2.0);
    assert_eq!(suffix.segments.len(), 3);
    assert_eq!(chain(&report, Method::VllmNgram, 3).passes, 30);
}

#[test]
fn costs_choose_the_chain_and_its_flags_and_change_no_count() {
    let world = same_answer_twice();
    let [cheap, dear] = [0.0, 1.0].map(|draft_cost| {
        let mut settings = Settings::default();
        settings.draft_cost = draft_cost;
        replay(&world, settings, None).unwrap()
    });
    assert_eq!(json!(cheap.replayed), json!(dear.replayed));
    let suffix = &cheap.estimates.methods[0];
    assert_eq!((suffix.best_draft_tokens, suffix.speed_up), (16, 30.0 / 16.0));
    assert_eq!(
        suffix.launch[0].flags,
        r#"--speculative-config '{"method":"suffix","num_speculative_tokens":16}'"#
    );
    assert!(dear.estimates.methods.iter().all(|estimate| estimate.launch.is_empty()));

    let page = cheap.to_html();
    assert!(
        page.contains("&quot;suffix&quot;") && page.contains("about 1.9×") && !page.contains("NaN"),
        "{page}"
    );
    assert!(dear.to_html().contains("it would not pay"));
}

#[test]
fn a_run_without_output_is_refused() {
    let world = World::new(1);
    world.write_run(&[(0, vec![1, 2, 3], 2), (1, vec![1, 2], 2)]);
    assert_fails(replay(&world, Settings::default(), None), "no sound row");
}

/// The passes after the first that `engine` takes to write a row again.
async fn passes_on(engine: &Engine, row: &[u32]) -> usize {
    let sampling = Sampling { temperature: 0.0, ..Default::default() };
    let request = Request {
        prompt: row[..PROMPT].into(),
        max_tokens: row.len() - PROMPT,
        sampling,
        ..Default::default()
    };
    let mut generation = engine.generate(request).unwrap();
    let mut passes = 0;
    while let Some(Event::Tokens(_)) = generation.next().await {
        passes += 1;
    }
    passes - 1
}

#[tokio::test]
async fn a_drafter_takes_as_many_passes_on_stored_states_as_on_the_engine() {
    let world = World::new(1);
    let rows = world.generate(40).await;
    world.train("drafter", &options(6)).await.unwrap();
    let folder = world.path("drafter");
    let open = || StoredDrafter::open(&folder, &world.path("run"), world.target(), &world.codec()).unwrap();
    let report = replay(&world, Settings::default(), Some(&open())).unwrap();

    let options =
        Options { drafter: Some(folder.clone()), speculation: Speculation::Fixed, ..Default::default() };
    let engine = Engine::load(world.model.path(), options).unwrap();
    let mut measured = 0;
    for row in &rows {
        measured += passes_on(&engine, row).await;
    }
    let replayed = chain(&report, Method::Drafter, 3);
    assert!(replayed.tokens_per_pass > 1.2, "{replayed:?}");
    // Stored states are rounded to bf16, which can swap a near tie.
    assert!(replayed.passes.abs_diff(measured) * 50 < measured, "{replayed:?} against {measured}");

    std::fs::remove_dir_all(world.path("run/hidden_states")).unwrap();
    assert_fails(replay(&world, Settings::default(), Some(&open())), "drafter extract");
}
