//! A turn that gave no row, as the run folder stores it.

use std::mem;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::folder::{Content, Extensible, Extension};

/// A line of `failures/*.jsonl`: a turn that failed, or a reply that was paid for and thrown away.
///
/// The fields from `request_id` on, and `id`, belong to captured turns alone.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Failure {
    /// Unique in its run.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub id: String,
    /// As in the conversation's rows.
    pub conversation: String,
    /// How many assistant turns came before this one.
    pub turn: usize,
    /// The prompt file that it came from, or `capture`.
    pub source: String,
    /// The kind of error, as in the log.
    pub kind: String,
    /// The error, which may quote the server.
    pub message: String,
    /// Who served a reply that was thrown away.
    pub provider: Option<String>,
    /// What that reply cost in US dollars.
    pub cost: Option<f64>,
    /// The id that the client and the gateway's log know the request by.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request_id: Option<String>,
    /// When it failed, in UTC and RFC 3339's form.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time: Option<String>,
    /// The name of the client's key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub caller: Option<String>,
    /// The conversation as the client sent it, in the chat API's form.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub messages: Vec<Value>,
    /// The tools on offer.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tools: Vec<Value>,
    /// The template variables that were set, `thinking` among them.
    #[serde(skip_serializing_if = "Map::is_empty")]
    pub options: Map<String, Value>,
    #[serde(skip_serializing)]
    pub(crate) extends: Option<Box<Extension>>,
}

impl Extensible for Failure {
    fn id(&self) -> &str {
        &self.id
    }

    fn swap_content(&mut self, content: &mut Content) {
        mem::swap(&mut self.messages, &mut content.messages);
        mem::swap(&mut self.tools, &mut content.tools);
    }

    fn take_extension(&mut self) -> Option<Box<Extension>> {
        self.extends.take()
    }
}
