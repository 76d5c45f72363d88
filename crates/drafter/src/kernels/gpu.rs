//! Launches the kernels of `kernels.cu`, which NVRTC compiles on first use.

use candle_core::{Result, Tensor};

/// The threads of a block, as `kernels.cu` assumes.
pub(super) const THREADS: usize = 256;

/// A kernel's argument: a pointer, a `size_t` or a `float`.
#[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "only a launch reads them"))]
pub(super) enum Argument<'a> {
    Tensor(&'a Tensor),
    Size(usize),
    Float(f32),
}

impl<'a> From<&'a Tensor> for Argument<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self::Tensor(tensor)
    }
}

impl From<usize> for Argument<'_> {
    fn from(size: usize) -> Self {
        Self::Size(size)
    }
}

impl From<f32> for Argument<'_> {
    fn from(float: f32) -> Self {
        Self::Float(float)
    }
}

/// `launch!(kernel[blocks](out, arguments...))` runs on the GPU that holds `out`.
macro_rules! launch {
    ($kernel:ident[$blocks:expr]($out:expr $(, $argument:expr)*)) => {
        super::gpu::run(stringify!($kernel), $blocks, $out, &[$out.into() $(, $argument.into())*])
    };
}
pub(super) use launch;

#[cfg(not(feature = "cuda"))]
pub(super) fn run(kernel: &str, _: usize, _: &Tensor, _: &[Argument]) -> Result<()> {
    candle_core::bail!("{kernel} needs the cuda feature")
}

#[cfg(feature = "cuda")]
pub(super) fn run(kernel: &str, blocks: usize, out: &Tensor, arguments: &[Argument]) -> Result<()> {
    use std::sync::LazyLock;

    use candle_core::{
        DType, Error, Storage, bail,
        cuda::{
            WrapErr,
            cudarc::{
                driver::{DevicePtr, LaunchConfig, PushKernelArg},
                nvrtc::compile_ptx,
            },
        },
    };

    static PTX: LazyLock<std::result::Result<String, String>> = LazyLock::new(|| {
        compile_ptx(include_str!("kernels.cu")).map(|ptx| ptx.to_src()).map_err(|error| error.to_string())
    });

    let device = out.device().as_cuda_device()?;
    let function = device.get_or_load_custom_func(kernel, "truetoken", PTX.as_ref().map_err(Error::msg)?)?;
    let stream = device.cuda_stream();
    let address = |tensor: &Tensor| {
        let (storage, layout) = tensor.storage_and_layout();
        let (Storage::Cuda(storage), true) = (&*storage, layout.is_contiguous()) else {
            bail!("{kernel} needs contiguous tensors on the GPU")
        };
        let base = match tensor.dtype() {
            DType::BF16 => storage.as_cuda_slice::<half::bf16>()?.device_ptr(&stream).0,
            DType::U32 => storage.as_cuda_slice::<u32>()?.device_ptr(&stream).0,
            _ => storage.as_cuda_slice::<f32>()?.device_ptr(&stream).0,
        };
        Ok(base + (layout.start_offset() * tensor.dtype().size_in_bytes()) as u64)
    };
    // The driver copies as many bytes of each word as the kernel's parameter has, and the low ones come first.
    let word = |argument: &Argument| match *argument {
        Argument::Tensor(tensor) => address(tensor),
        Argument::Size(size) => Ok(size as u64),
        Argument::Float(float) => Ok(float.to_bits().into()),
    };
    let words = arguments.iter().map(word).collect::<Result<Vec<u64>>>()?;
    let mut builder = function.builder();
    words.iter().for_each(|word| _ = builder.arg(word));
    let config = LaunchConfig {
        grid_dim: (blocks as u32, 1, 1),
        block_dim: (THREADS as u32, 1, 1),
        shared_mem_bytes: 0,
    };
    #[expect(unsafe_code, reason = "a GPU kernel cannot be launched otherwise")]
    // SAFETY: each caller passes its kernel's parameters in order, with sizes taken from the tensors themselves.
    // All work runs on one stream, so no tensor is freed or read before the kernel is done with it.
    unsafe { builder.launch(config) }.w().map(drop)
}
