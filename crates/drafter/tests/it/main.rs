//! The drafter crate, through its public interface.

mod agreement;
mod conversion;
mod evaluation;
mod extraction;
mod launch;
mod reference;
mod replay;
mod servers;
mod support;
mod training;
