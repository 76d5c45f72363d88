//! truetoken's turn crate.
