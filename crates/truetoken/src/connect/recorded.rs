//! The model as a run records it: its name, and the tokenizer and template that its rows are made with.

use std::sync::Arc;

use anyhow::{Context, Result};
use truetoken_dataset::Model;
use truetoken_turn::{Connection, Connector};

use super::ModelArgs;

impl ModelArgs {
    /// The model that the flags name, without its weights or any server.
    pub(crate) async fn offline_model(&self) -> Result<Model> {
        let source = self.embedded_model_id();
        let codec = self.file_source().fetch(source).await?;
        Ok(Model::new(self.served_model.as_deref().unwrap_or(source), &self.revision.pin(source), codec)?)
    }

    /// The model behind a connection from [`ModelArgs::embed`].
    pub(crate) fn embedded_model(&self, connection: &Connection) -> Result<Model> {
        let model = connection.model().context("the engine has no model")?;
        let codec = model.codec().context("the engine has no tokenizer")?;
        Ok(Model::new(model.name(), &self.revision.pin(self.embedded_model_id()), Arc::clone(codec))?)
    }

    /// The model behind a connection that `connector` made.
    pub(crate) async fn upstream_model(
        &self,
        connector: &Connector,
        connection: &Connection,
    ) -> Result<Model> {
        let files = connector.files_of(connection).await?;
        let model = connection.model().context("the upstream has no one model")?;
        Ok(Model::new(model.name(), &self.revision.pin(&files.source), files.codec)?)
    }
}
