//! The drafter crate, through its public interface.

mod conversion;
mod extraction;
mod reference;
mod servers;
mod support;
mod training;
