//! Reference data that is too large, or not ours, to keep in the repository.

use std::{env, path::PathBuf};

/// The folder that `TRUETOKEN_DATA` names. Tests that call this are `#[ignore = "needs TRUETOKEN_DATA"]`.
///
/// # Panics
///
/// If the variable is unset or names no folder.
pub fn shared_data() -> PathBuf {
    let Some(folder) = env::var_os("TRUETOKEN_DATA").map(PathBuf::from) else {
        panic!("set TRUETOKEN_DATA to the folder that holds models/, golden/ and cases/");
    };
    assert!(folder.is_dir(), "TRUETOKEN_DATA is {}, which is not a folder", folder.display());
    folder
}
