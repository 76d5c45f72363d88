//! No bit of a sum depends on how the work was arranged.

use truetoken_engine::{Options, Request, Simd};

use crate::tiny::{PAGE_BYTES, Tiny, prompt};
use crate::{complete, complete_together, greedy, threads};

/// Prompts that end on both sides of the edges of pages and chunks, some with a common start.
fn requests() -> Vec<Request> {
    let lengths = [1, 2, 5, 47, 63, 64, 65, 96, 97, 128, 200, 3, 130];
    (0..).zip(lengths).map(|(index, length)| greedy(&prompt(index % 5, length), 20 + length % 9)).collect()
}

/// Each request's tokens from an engine that has seen nothing else.
fn alone(model: &Tiny, simd: Option<Simd>) -> Vec<Vec<u32>> {
    let options = Options { simd, ..threads(1) };
    requests().into_iter().map(|request| complete(&model.engine(options.clone()), request).tokens).collect()
}

fn together(model: &Tiny, options: Options, copies: usize) -> Vec<Vec<u32>> {
    let completions = complete_together(&model.engine(options), (0..copies).flat_map(|_| requests()));
    completions.into_iter().map(|completion| completion.tokens).collect()
}

#[test]
fn batching_and_threads_change_nothing() {
    let model = Tiny::bit_sensitive();
    for simd in Simd::available().into_iter().map(Some) {
        let expected = alone(&model, simd);
        for count in [1, 2, 5] {
            assert_eq!(
                together(&model, Options { simd, ..threads(count) }, 1),
                expected,
                "{simd:?}, {count}"
            );
        }
    }
}

#[test]
fn more_requests_than_run_at_once_change_nothing() {
    let model = Tiny::bit_sensitive();
    assert_eq!(together(&model, threads(2), 7), vec![alone(&model, None); 7].concat());
}

#[test]
fn a_cache_too_small_for_the_batch_changes_nothing() {
    let model = Tiny::bit_sensitive();
    let expected = vec![alone(&model, None); 2].concat();
    for pages in [4, 5, 7, 12] {
        let options = Options { cache_bytes: pages * PAGE_BYTES, ..threads(2) };
        assert_eq!(together(&model, options, 2), expected, "{pages} pages");
    }
}

#[test]
fn tokens_read_as_a_prompt_leave_the_state_that_generating_them_did() {
    let model = Tiny::bit_sensitive();
    let start = prompt(1, 3);
    let whole = [start.clone(), complete(&model.engine(threads(1)), greedy(&start, 220)).tokens].concat();
    for length in (4..20).chain([63, 64, 65, 96, 97, 98, 193, 210]) {
        let rest = complete(&model.engine(threads(1)), greedy(&whole[..length], 10)).tokens;
        assert_eq!(rest, whole[length..][..10], "from {length}");
    }
}

#[test]
fn reusing_a_prefix_changes_nothing() {
    let model = Tiny::bit_sensitive();
    let engine = model.engine(threads(2));
    let first = (0..150).collect::<Vec<u32>>();
    let expected = complete(&engine, greedy(&first, 10)).tokens;
    for shared in [1, 30, 63, 64, 65, 128, 140] {
        let request = greedy(&[&first[..shared], &[0; 40]].concat(), 10);
        let reused = complete(&engine, request.clone());
        assert_eq!(reused.cached_tokens, shared);
        assert_eq!(reused.tokens, complete(&model.engine(threads(1)), request).tokens);
    }
    assert_eq!(complete(&engine, greedy(&first, 10)).tokens, expected, "a fork wrote to a shared page");
}

/// The difference from the portable kernels also shows that this model detects a change in rounding.
#[test]
fn simd_levels_agree_with_each_other_to_the_bit_but_not_with_portable_code() {
    let model = Tiny::bit_sensitive();
    let best = alone(&model, None);
    let portable = alone(&model, Some(Simd::Portable));
    for simd in Simd::available().into_iter().filter(|&simd| simd != Simd::Portable) {
        let tokens = alone(&model, Some(simd));
        assert_eq!(tokens, best, "{simd:?}");
        assert!(tokens.iter().zip(&portable).all(|(fused, plain)| fused != plain), "{simd:?}");
    }
}
