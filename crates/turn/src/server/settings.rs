//! How a server was launched, as far as it says.

use serde_json::{Map, Value};

use super::Server;

/// A server's version and settings. Each server's module picks settings by name, since the rest can hold keys.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Settings {
    /// Its version or build, in its own words.
    pub version: Option<String>,
    /// The settings that bear on its output, under its own names.
    pub values: Map<String, Value>,
    /// The text of the chat template that it has loaded.
    pub chat_template: Option<String>,
}

impl Server {
    /// Asks for its settings. A server that does not answer has none.
    pub async fn settings(&self) -> Settings {
        self.dialect.0.settings(&self.endpoint).await
    }
}

impl Settings {
    pub(super) fn of_version(version: &Value) -> Self {
        Self { version: version.as_str().map(Into::into), ..Self::default() }
    }

    /// Takes the fields of these names, but for a URL, which can hold a password or a signature.
    pub(super) fn pick(&mut self, from: &Value, names: &[&str]) {
        for &name in names {
            if let Some(value) = from.get(name).filter(|value| !value.to_string().contains("://")) {
                self.values.insert(name.into(), value.clone());
            }
        }
    }
}
