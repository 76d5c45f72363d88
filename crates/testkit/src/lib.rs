//! truetoken's testkit crate.
