//! The `truetoken` command.

fn main() {}
