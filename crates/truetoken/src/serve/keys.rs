//! The clients' keys: `TRUETOKEN_API_KEY`, and the named ones in `--keys`, which is followed as it changes.

use std::{
    collections::HashMap,
    env,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use truetoken_gateway::{Key, Keys};

use super::toml_file;

const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// The keys to ask for, or `None` if the operator has given none.
pub(super) fn start(file: Option<&Path>) -> Result<Option<Keys>> {
    let keys = Keys::default();
    let Some(path) = file else {
        keys.replace(from_environment().into_iter().collect());
        return Ok(from_environment().map(|_| keys));
    };
    let text = toml_file::read(path).with_context(|| cannot_use(path))?;
    keys.replace(parse(&text).with_context(|| cannot_use(path))?);
    let follower = Follower { path: path.into(), keys: keys.clone(), applied: Ok(text) };
    thread::spawn(move || follower.run());
    Ok(Some(keys))
}

/// Polling also sees a file that is replaced through a link, as Kubernetes does with a Secret.
struct Follower {
    path: PathBuf,
    keys: Keys,
    /// The text that was last acted on, or why there was none.
    applied: Result<String, String>,
}

impl Follower {
    fn run(mut self) {
        let mut seen = self.applied.clone();
        loop {
            thread::sleep(POLL_INTERVAL);
            let now = toml_file::read(&self.path).map_err(|error| error.to_string());
            // Twice the same, so that a file is not taken while it is being written.
            if now == seen && now != self.applied {
                self.applied = now.clone();
                self.apply();
            }
            seen = now;
        }
    }

    fn apply(&self) {
        match self.applied.clone().map_err(anyhow::Error::msg).and_then(|text| parse(&text)) {
            Ok(keys) => {
                let count = keys.len();
                self.keys.replace(keys);
                tracing::info!(keys = count, "the keys have changed");
            }
            Err(error) => {
                tracing::error!("{}: {error:#}; the earlier keys stay in force", cannot_use(&self.path))
            }
        }
    }
}

/// The file's keys, and the variable's.
fn parse(text: &str) -> Result<Vec<Key>> {
    let table: toml::Table = toml_file::parse(text)?;
    let mut holders = HashMap::new();
    let mut keys = Vec::new();
    for (name, secret) in &table {
        toml_file::check_name(name)?;
        let Some(secret) = secret.as_str().map(str::trim) else {
            bail!("the key of {name:?} must be in quotes, and so must a name with a dot");
        };
        let is_sendable = !secret.is_empty() && secret.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(is_sendable, "the key of {name:?} must be ASCII, without spaces, and not empty");
        if let Some(other) = holders.insert(secret, name) {
            bail!("{other:?} and {name:?} have the same key; give each their own");
        }
        keys.push(Key { name: Some(name.as_str().into()), secret: secret.into() });
    }
    keys.extend(from_environment());
    Ok(keys)
}

fn from_environment() -> Option<Key> {
    let secret = env::var("TRUETOKEN_API_KEY").ok()?.trim().to_owned();
    (!secret.is_empty()).then_some(Key { name: None, secret })
}

fn cannot_use(path: &Path) -> String {
    format!("cannot use the keys in {}", path.display())
}
