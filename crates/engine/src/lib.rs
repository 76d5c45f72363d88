//! truetoken's engine crate.
