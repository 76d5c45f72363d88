//! All of training's arithmetic apart from matrix products, as fused operations with their own backward passes.
//!
//! Each function here holds its CPU code, in f32, and launches its twin in `kernels.cu` on a GPU, in bf16; the LK
//! loss has no twin. Tensors must be contiguous.
//! No sum depends on the number of threads, which is what makes a resumed run exact.

mod adamw;
mod attention;
mod cpu;
mod elementwise;
mod gpu;
mod loss;
mod norm;

pub(crate) use adamw::{Update, adamw};
pub(crate) use attention::{
    Heads, Mask, gather_heads, masked_softmax, rotate, scatter_heads, softmax_backward,
};
pub(crate) use elementwise::{add_into, swiglu, swiglu_backward};
pub(crate) use loss::{cross_entropy, entropies, lk_loss, softmax};
pub(crate) use norm::{Normed, mean_squares};
