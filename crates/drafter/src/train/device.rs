//! Opens the device, and makes a GPU prove its kernels against the CPU's before it trains.

use candle_core::{DType, Device, Tensor};

use crate::{
    Error, Target,
    checkpoint::PerParameter,
    error::Result,
    model::{Batch, Model},
};

/// How far a gradient in bf16 may be from the one in f32, as a share of its norm. A wrong kernel is off by about 1.
const TOLERANCE: f32 = 0.25;

pub(crate) fn open(device: super::Device) -> Result<Device> {
    match device {
        super::Device::Cpu => Ok(Device::Cpu),
        super::Device::Cuda if cfg!(feature = "cuda") => Device::new_cuda(0)
            .map_err(|error| Error::Refused(format!("cannot use a GPU ({error}); check `nvidia-smi`"))),
        super::Device::Cuda => {
            Err(Error::Refused("this build has no CUDA; build truetoken with `--features cuda`".into()))
        }
    }
}

/// Fails unless `model`'s device finds the same gradients on `batch` as the CPU does.
pub(super) fn check_against_cpu(
    model: &Model,
    target: &Target,
    values: &PerParameter<Vec<f32>>,
    batch: &Batch,
) -> Result<()> {
    let on_device = gradients(model, values, batch)?;
    let on_cpu = gradients(&model.on_cpu(target)?, values, batch)?;
    for ((parameter, found), expected) in on_device.iter().zip(on_cpu.values()) {
        let expected = expected.to_device(&model.device)?;
        let error = (found.to_dtype(DType::F32)? - &expected)?;
        let share = (sum_of_squares(&error)? / sum_of_squares(&expected)?.max(f32::MIN_POSITIVE)).sqrt();
        if share.is_nan() || share > TOLERANCE {
            return Err(Error::Refused(format!(
                "the GPU's gradient of {} is {:.0}% off the CPU's; please report this, and use --device cpu",
                parameter.names()[0],
                100.0 * share
            )));
        }
    }
    Ok(())
}

fn gradients(model: &Model, values: &PerParameter<Vec<f32>>, batch: &Batch) -> Result<PerParameter<Tensor>> {
    let weights = model.weights(values)?;
    let (_, pass) = model.score(&weights, batch)?;
    Ok(pass.backward()?)
}

fn sum_of_squares(x: &Tensor) -> Result<f32> {
    Ok(x.sqr()?.sum_all()?.to_scalar()?)
}
