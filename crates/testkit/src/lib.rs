//! What truetoken's tests share: toy models, scripted model servers and a running gateway.
//!
//! The servers are written from the real ones' source and traffic, and know nothing of our clients for them.
//! No shipped crate depends on this one.

mod data;
mod families;
mod gateway;
mod obedient;
mod toy;
pub mod traffic;
mod upstream;

pub use data::shared_data;
pub use families::{SPECIMENS, Specimen};
pub use gateway::{Gateway, eventually};
pub use obedient::Turn;
pub use toy::{toy_kimi, toy_plain};
pub use upstream::{Damage, Fault, Field, Gate, Reply, Request, Server, Setup, Upstream};
