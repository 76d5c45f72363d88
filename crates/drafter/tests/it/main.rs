//! The drafter crate, through its public interface.
