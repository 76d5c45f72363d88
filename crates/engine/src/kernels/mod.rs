//! The SIMD kernels, each written once over `pulp` and dispatched by the `Arch` that it is given.
//!
//! All data comes in [`Line`]s of 64 numbers. SIMD lanes run across a line and sums run from one line to the
//! next, in order, so no result depends on the vector width or on what else is computed in the same call.

mod elementwise;
mod product;
mod rows;
mod simd;

pub(crate) use elementwise::{exp_from_max, rms_norm};
pub(crate) use product::{Bf16Line, Product, TILE_ROWS, Write};
pub(crate) use rows::{LINE, Line, Rows, floats, floats_mut};
pub use simd::Simd;
