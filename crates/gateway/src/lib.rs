//! truetoken's gateway crate.
