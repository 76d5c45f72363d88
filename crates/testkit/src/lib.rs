//! What truetoken's tests share: toy models and scripted model servers. No shipped crate depends on it.

mod data;
mod toy;

pub use data::shared_data;
pub use toy::{toy_kimi, toy_plain};
