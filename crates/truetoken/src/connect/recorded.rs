//! Finds the tokenizer and template that a model's turns are recorded with. Chat mode runs without them.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use truetoken_codec::Codec;
use truetoken_dataset::Model;
use truetoken_turn::{Driver, Mode};

use super::{Connector, DEFAULT_MODEL, ModelArgs, findable_source};
use crate::hub::{self, Need};

impl ModelArgs {
    /// The model that the flags name, without its weights or any server.
    pub(crate) async fn offline_model(&self) -> Result<Model> {
        let model = self.model.as_deref().unwrap_or(DEFAULT_MODEL);
        let files = &self.revision.pin(model);
        let codec = self.open_codec(&hub::model_folder(files, Need::Codec).await?)?;
        Ok(Model::new(self.served_model.as_deref().unwrap_or(model), files, codec)?)
    }

    /// The model behind a driver from [`ModelArgs::embed`].
    pub(crate) fn embedded_model(&self, driver: &Driver) -> Result<Model> {
        let (name, codec) = driver.model().zip(driver.codec()).context("the engine has no model")?;
        Ok(Model::new(
            name,
            &self.revision.pin(self.model.as_deref().unwrap_or(DEFAULT_MODEL)),
            Arc::clone(codec),
        )?)
    }
}

impl Connector {
    /// Whether `--model` was given.
    pub(crate) fn has_model(&self) -> bool {
        self.codec.is_some()
    }

    /// The model behind a driver from [`Connector::connect`].
    pub(crate) async fn model_behind(&self, driver: &Driver) -> Result<Model> {
        let (name, server) = driver
            .model()
            .zip(driver.server())
            .context("a run holds one model's turns; name it with --served-model")?;
        let listed = server.model(name);
        let files = self.args.model.as_ref().or_else(|| findable_source(listed?));
        let files = files.context("rows need the model's tokenizer and template; name them with --model")?;
        let files = &self.args.revision.pin(files);
        let codec: Arc<Codec> = match driver.codec().or(self.codec.as_ref()) {
            Some(codec) => Arc::clone(codec),
            None => {
                let folder = hub::model_folder(files, Need::Codec).await;
                self.args
                    .open_codec(&folder.context("rows need the model's tokenizer; name it with --model")?)?
            }
        };
        // Token mode has made this check already.
        if driver.mode() == Mode::Chat && server.dialect.has_token_mode() {
            ensure!(
                server.shares_vocabulary(name, codec.tokenizer()?).await != Some(false),
                "the upstream's vocabulary is not that of {files}; name its model with --model"
            );
        }
        Ok(Model::new(name, files, codec)?)
    }
}
