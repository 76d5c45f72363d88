//! The drafter crate, through its public interface.

mod agreement;
mod conversion;
mod evaluation;
mod extraction;
mod format_1;
mod launch;
mod long_rows;
mod mixing;
mod reference;
mod replay;
mod servers;
mod support;
mod training;
