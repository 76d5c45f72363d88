//! Log-probabilities are those of the model's own distribution.

use truetoken_engine::{Request, Sampling, ScoredToken};

use crate::masks::only;
use crate::reference::{self, ranked, softmax};
use crate::speculation::{drafter, run_lengths, sampled};
use crate::tiny::{Tiny, prompt};
use crate::{complete, finish, greedy, threads};

#[test]
fn they_equal_the_reference_whatever_the_settings_and_the_mask() {
    let model = Tiny::new();
    let engine = model.engine(threads(1));
    let start = prompt(3, 7);
    let sampling = Sampling {
        logit_bias: vec![(40, 2.0)],
        repetition_penalty: 1.4,
        temperature: 0.6,
        top_k: Some(2),
        ..Default::default()
    };
    for top_count in [0, 1, 20] {
        let request = Request { sampling: sampling.clone(), logprobs: Some(top_count), ..greedy(&start, 12) };
        let completion = finish(engine.generate_masked(request, only(&[5, 40, 149])).unwrap());
        assert_eq!(completion.logprobs.len(), 12);

        let logits = reference::logits(&model, &[&start[..], &completion.tokens].concat());
        for (step, logprobs) in completion.logprobs.iter().enumerate() {
            let logits = &logits[start.len() - 1 + step];
            assert_eq!(logprobs.sampled.id, completion.tokens[step]);
            let top_ids: Vec<usize> = logprobs.top.iter().map(|token| token.id as usize).collect();
            assert_eq!(top_ids, ranked(logits)[..top_count]);

            let chances = softmax(logits);
            for &ScoredToken { id, logprob } in logprobs.top.iter().chain([&logprobs.sampled]) {
                let expected = chances[id as usize].ln();
                assert!((f64::from(logprob) - expected).abs() < 1e-3, "{id}: {logprob}, not {expected}");
            }
        }
    }
}

#[test]
fn asking_for_them_changes_no_token_and_a_drafter_changes_none_of_them() {
    let model = Tiny::new();
    let plain = model.engine(threads(1));
    let speculating = model.speculating(&drafter(), threads(2));
    let mut drafted = Vec::new();
    for seed in 0..6 {
        let request = sampled(seed, &prompt(seed, 5), 60);
        let unscored = complete(&plain, request.clone());
        assert_eq!(unscored.logprobs, []);

        let request = Request { logprobs: Some(3), ..request };
        let expected = complete(&plain, request.clone());
        assert_eq!(expected.tokens, unscored.tokens);
        assert_eq!(expected.logprobs.len(), 60);

        let completion = complete(&speculating, request);
        assert_eq!(completion.logprobs, expected.logprobs);
        drafted.push(completion);
    }
    assert!(run_lengths(&drafted).any(|accepted| accepted == 3));
}
