//! One model's template and vocabulary.

use std::{path::PathBuf, pin::pin, time::Duration};

use pyo3::prelude::*;
use serde_json::{Map, Value};
use tokio::{runtime, time::timeout};
use truetoken_codec::{Circumstances, Conversation, Message, Quoting, Role, Tool};

use crate::{
    errors::{ModelError, raised, read_family, read_ids, read_json, wrong_input},
    sized,
};

/// How soon Ctrl-C ends a download.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(100);

#[pyclass(frozen, module = "truetoken._native")]
pub(crate) struct Codec(pub(crate) truetoken_codec::Codec);

#[pymethods]
impl Codec {
    #[new]
    fn new(py: Python<'_>, model: &str, family: Option<&str>) -> PyResult<Self> {
        let family = family.map(read_family).transpose()?;
        py.detach(|| truetoken_codec::Codec::open(&fetch(model)?, family).map(Self).map_err(raised))
    }

    #[getter]
    fn family(&self) -> &'static str {
        self.0.family().name()
    }

    #[getter]
    fn end_ids(&self) -> &[u32] {
        self.0.end_ids()
    }

    fn render(&self, py: Python<'_>, messages: &str, tools: &str, variables: &str) -> PyResult<String> {
        sized(py, messages.len() + tools.len(), || {
            let messages: Vec<Map<_, _>> = read_json("messages", messages)?;
            let messages: Vec<_> = messages.into_iter().map(Value::Object).collect();
            let tools: Vec<Value> = read_json("tools", tools)?;
            self.0.render_json(&messages, &tools, &read_json("variables", variables)?).map_err(raised)
        })
    }

    fn render_guarded(
        &self,
        py: Python<'_>,
        messages: &str,
        tools: &str,
        variables: &str,
    ) -> PyResult<Vec<u32>> {
        sized(py, messages.len() + tools.len(), || {
            let messages = read_json::<Vec<_>>("messages", messages)?.into_iter().enumerate();
            let messages =
                messages.map(|(index, fields)| read_message(&format!("messages[{index}]"), fields));
            let conversation = Conversation {
                messages: messages.collect::<PyResult<_>>()?,
                tools: read_tools(tools)?,
                thinking: None,
                variables: read_json("variables", variables)?,
            };
            Ok(self.0.render(&conversation, Quoting::Guarded).map_err(raised)?.ids)
        })
    }

    fn encode(&self, py: Python<'_>, text: &str, markers: bool) -> PyResult<Vec<u32>> {
        let tokenizer = self.0.tokenizer().map_err(raised)?;
        let ids =
            sized(
                py,
                text.len(),
                || if markers { tokenizer.encode(text) } else { tokenizer.encode_text(text) },
            );
        ids.map_err(raised)
    }

    fn decode(&self, py: Python<'_>, #[pyo3(from_py_with = read_ids)] ids: Vec<u32>) -> PyResult<String> {
        sized(py, ids.len(), || self.0.tokenizer()?.decode(&ids)).map_err(raised)
    }

    fn rebuild(
        &self,
        py: Python<'_>,
        message: &str,
        thinking: Option<bool>,
        cut: bool,
        earlier_calls: u32,
    ) -> PyResult<Vec<u32>> {
        sized(py, message.len(), || {
            let mut fields: Map<_, _> = read_json("message", message)?;
            fields.entry("role").or_insert("assistant".into());
            let message = read_message("message", fields)?;
            if message.role != Role::Assistant {
                return Err(wrong_input("`message` must be an assistant's; `render` takes the others"));
            }
            let start = self.0.start(thinking).map_err(raised)?;
            let circumstances = Circumstances { start, stopped: !cut, earlier_calls: earlier_calls as usize };
            self.0.rebuild(&message, circumstances).map_err(raised)
        })
    }
}

/// Python's signal handlers run only when they are asked to, so this asks while it waits.
fn fetch(model: &str) -> PyResult<PathBuf> {
    let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
    let fetched = runtime.block_on(async {
        let mut fetching = pin!(truetoken::codec_folder(model));
        loop {
            match timeout(SIGNAL_INTERVAL, &mut fetching).await {
                Ok(folder) => return folder.map_err(|error| ModelError::new_err(format!("{error:#}"))),
                Err(_waiting) => Python::attach(|py| py.check_signals())?,
            }
        }
    });
    // A lookup of the hub's address may still be blocked.
    runtime.shutdown_background();
    fetched
}

fn read_message(name: &str, fields: Map<String, Value>) -> PyResult<Message> {
    Message::from_json(fields).map_err(|error| wrong_input(format!("`{name}`: {error}")))
}

pub(crate) fn read_tools(json: &str) -> PyResult<Vec<Tool>> {
    let mut tools = Vec::new();
    for (index, declaration) in read_json::<Vec<_>>("tools", json)?.into_iter().enumerate() {
        let Some(tool) = Tool::new(declaration) else {
            return Err(wrong_input(format!("`tools[{index}]` must be a declaration with `function.name`")));
        };
        tools.push(tool);
    }
    Ok(tools)
}
