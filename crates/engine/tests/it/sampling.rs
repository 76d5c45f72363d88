//! Which tokens are drawn, and how often.

use truetoken_engine::{Engine, Request, Sampling};

use crate::reference::{self, ranked, softmax};
use crate::tiny::{Tiny, VOCAB, prompt};
use crate::{complete, complete_together, greedy, threads};

const PROMPT: [u32; 2] = [3, 4];

fn mass(chances: &[f64], tokens: &[usize]) -> f64 {
    tokens.iter().map(|&token| chances[token]).sum()
}

fn request(sampling: Sampling, max_tokens: usize) -> Request {
    Request { sampling, ..greedy(&PROMPT, max_tokens) }
}

fn tokens(engine: &Engine, sampling: Sampling) -> Vec<u32> {
    complete(engine, request(sampling, VOCAB)).tokens
}

/// The chances that the settings give each token, by sorting the whole vocabulary.
fn chances(logits: &[f64], settings: &Sampling) -> Vec<f64> {
    let scaled: Vec<f64> = logits.iter().map(|logit| logit / f64::from(settings.temperature)).collect();
    let all = softmax(&scaled);
    let mut kept = ranked(logits);
    let floor = all[kept[0]] * f64::from(settings.min_p);
    kept.retain(|&token| all[token] >= floor);
    kept.truncate(settings.top_k.unwrap_or(VOCAB));
    let wanted = f64::from(settings.top_p) * mass(&all, &kept);
    kept.truncate((1..kept.len()).find(|&count| mass(&all, &kept[..count]) >= wanted).unwrap_or(VOCAB));
    (0..VOCAB).map(|token| if kept.contains(&token) { all[token] / mass(&all, &kept) } else { 0.0 }).collect()
}

#[test]
fn tokens_are_drawn_as_often_as_the_settings_say() {
    const DRAWS: u64 = 4000;
    let model = Tiny::new();
    let engine = model.engine(threads(1));
    let logits = reference::logits(&model, &PROMPT).remove(1);
    let plain = Sampling::default;
    for settings in [
        plain(),
        Sampling { temperature: 0.5, ..plain() },
        Sampling { temperature: 2.0, top_k: Some(5), ..plain() },
        Sampling { top_k: Some(1000), ..plain() },
        Sampling { top_p: 0.6, ..plain() },
        Sampling { top_p: 0.98, ..plain() },
        Sampling { top_p: 0.0, ..plain() },
        Sampling { min_p: 0.2, ..plain() },
        Sampling { temperature: 1.5, min_p: 0.05, top_k: Some(20), top_p: 0.7, ..plain() },
    ] {
        let draws = (0..DRAWS).map(|seed| request(Sampling { seed, ..settings.clone() }, 1));
        let mut counts = [0.0; VOCAB];
        for completion in complete_together(&engine, draws) {
            counts[completion.tokens[0] as usize] += 1.0;
        }
        for (token, (count, chance)) in counts.into_iter().zip(chances(&logits, &settings)).enumerate() {
            let expected = chance * DRAWS as f64;
            // Four standard deviations, and a little for rare tokens, whose counts are far from normal.
            let slack = if chance == 0.0 { 0.0 } else { 4.0 * (expected * (1.0 - chance)).sqrt() + 2.0 };
            assert!((count - expected).abs() <= slack, "{token}: {count}, not {expected}, with {settings:?}");
        }
    }
}

#[test]
fn a_seed_gives_its_own_tokens_alone_and_in_a_batch() {
    let engine = Tiny::new().engine(threads(2));
    let requests = (0..8).map(|seed| request(Sampling { seed, ..Default::default() }, 30));
    let batch = complete_together(&engine, requests.clone());
    for (request, completion) in requests.zip(&batch) {
        assert_eq!(complete(&engine, request).tokens, completion.tokens);
        assert_eq!(batch.iter().filter(|other| other.tokens == completion.tokens).count(), 1);
    }
}

#[test]
fn penalties_move_the_logits_as_documented() {
    let model = Tiny::new();
    let engine = model.engine(threads(1));
    let start = prompt(2, 20);
    let unpenalised = complete(&engine, greedy(&start, 60)).tokens;
    for (repetition, presence, frequency) in
        [(1.5, 0.0, 0.0), (1.0, 1.0, 0.0), (1.0, 0.0, -0.5), (0.8, 2.0, -1.0)]
    {
        let mut request = greedy(&start, 60);
        request.sampling.repetition_penalty = repetition as f32;
        request.sampling.presence_penalty = presence as f32;
        request.sampling.frequency_penalty = frequency as f32;
        let output = complete(&engine, request).tokens;
        assert_ne!(output, unpenalised);

        let mut logits = reference::logits(&model, &[&start[..], &output].concat());
        for (step, (logits, &chosen)) in logits[start.len() - 1..].iter_mut().zip(&output).enumerate() {
            for (token, logit) in (0..).zip(logits.iter_mut()) {
                let count = output[..step].iter().filter(|&&earlier| earlier == token).count() as f64;
                if count > 0.0 || start.contains(&token) {
                    *logit *= if *logit > 0.0 { 1.0 / repetition } else { repetition };
                }
                *logit -= presence * count.min(1.0) + frequency * count;
            }
            assert_eq!(ranked(logits)[0], chosen as usize, "step {step}");
        }
    }
}

#[test]
fn extreme_settings_still_mean_what_they_say() {
    let engine = Tiny::new().engine(threads(1));
    let likeliest = complete(&engine, greedy(&PROMPT, VOCAB)).tokens;
    let plain = Sampling::default;
    for temperature in [1e-20, 1e-44] {
        assert_eq!(tokens(&engine, Sampling { temperature, ..plain() }), likeliest);
    }
    assert_eq!(tokens(&engine, Sampling { min_p: 1.0, ..plain() }), likeliest);
    assert_eq!(tokens(&engine, Sampling { logit_bias: vec![(9, f32::MAX); 2], ..plain() }), [9; VOCAB]);

    let mut each_once =
        tokens(&engine, Sampling { presence_penalty: f32::MAX, frequency_penalty: f32::MAX, ..plain() });
    each_once.sort_unstable();
    assert!(each_once.into_iter().eq(0..VOCAB as u32));
}
