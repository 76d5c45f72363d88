//! The trainer's arithmetic against PyTorch's. `reference/eagle3.py` wrote the fixtures.

use std::{fs, path::Path};

use safetensors::SafeTensors;
use truetoken_drafter::{Device, Loss, workbench::Workbench};

use crate::support::{fixture, floats};

const CASES: [&str; 4] = ["plain", "speculators", "yarn", "llama3"];

/// The error's norm as a share of the expected one's.
fn distance(found: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(found.len(), expected.len());
    let errors = found.iter().zip(expected).map(|(found, expected)| (found - expected).powi(2));
    (errors.sum::<f32>() / expected.iter().map(|value| value * value).sum::<f32>()).sqrt()
}

fn compare(case: &Path, device: Device, loss: Loss, tolerance: f32) {
    let bytes = fs::read(case.join("expected.safetensors")).unwrap();
    let expected = SafeTensors::deserialize(&bytes).unwrap();
    let mut bench = Workbench::open(case, device).unwrap().with_loss(loss);

    let gradients = bench.gradients().unwrap();
    assert_eq!(gradients.len() + 1, expected.len(), "{case:?}");
    for (name, gradient) in gradients {
        let error = distance(&gradient, &floats(&expected, name));
        assert!(error < tolerance, "{case:?}: the gradient of {name} is off by {error}");
    }
    // Each loss after the first depends on clipping, the moments and weight decay.
    for (step, expected) in floats(&expected, "losses").into_iter().enumerate() {
        let loss = bench.step(0.01).unwrap() as f32;
        assert!(
            distance(&[loss], &[expected]) < tolerance / 2.0,
            "{case:?}: loss {step} is {loss}, not {expected}"
        );
    }
}

#[test]
fn losses_gradients_and_updates_agree_with_pytorch() {
    for case in CASES {
        compare(&fixture("reference").join(case), Device::Cpu, Loss::CrossEntropy, 2e-5);
    }
    // On this case, PyTorch's own gradients in f32 and f64 differ by 4e-5.
    compare(&fixture("reference/eagle3.1-lk"), Device::Cpu, Loss::Lk, 1e-4);
}

#[test]
#[cfg(feature = "cuda")]
fn they_agree_on_a_gpu_within_bf16() {
    for case in CASES {
        compare(&fixture("reference").join(case), Device::Cuda, Loss::CrossEntropy, 0.1);
    }
}
