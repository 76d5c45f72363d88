//! One assistant turn, as the run folder stores it.

use std::mem;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use truetoken_codec::{Conversation, Message, Tool};

use crate::folder::{Content, Extensible, Extension};

/// One assistant turn: the ids that a trainer reads, and what a person needs to judge them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Row {
    /// Unique in its run. A generated row has the same one in every run.
    pub id: String,
    /// Shared by the rows of one conversation.
    pub conversation: String,
    /// How many assistant turns came before this one.
    pub turn: usize,
    /// The prompt file that it came from, or `capture`.
    pub source: String,
    /// For a captured turn, the id that its client and the gateway's log know it by.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request_id: Option<String>,
    /// When a captured turn ended, in UTC and RFC 3339's form.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time: Option<String>,
    /// The name of the key that a captured turn's client presented.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub caller: Option<String>,
    /// The prompt, then the output, unshifted.
    #[serde(default)]
    pub input_ids: Vec<u32>,
    /// As long as `input_ids`: 1 on each token that the model chose, else 0.
    #[serde(default)]
    pub loss_mask: Vec<u8>,
    /// Where the output's ids come from.
    pub origin: Origin,
    /// The conversation in the chat API's form, ending with this turn.
    #[serde(default)]
    pub messages: Vec<Value>,
    /// The tools on offer.
    #[serde(default)]
    pub tools: Vec<Value>,
    /// The template variables that were set, `thinking` among them.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub options: Map<String, Value>,
    /// `stop` or `tool_calls`; or what cut the turn: `length`, `stop_string` or `content_filter`.
    pub finish_reason: String,
    /// How many of the output's tokens are reasoning, its markers included.
    #[serde(default)]
    pub reasoning_tokens: usize,
    /// The server's own counts, if it gave any.
    pub usage: Option<Usage>,
    /// How far rebuilt ids are from `usage`. Absent where they agree.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub count_difference: Option<CountDifference>,
    /// Who served the turn, where a router says so.
    pub provider: Option<String>,
    /// What the turn cost in US dollars, if that is known.
    pub cost: Option<f64>,
    /// What is wrong with the turn. Reaching the token limit is no defect.
    #[serde(default)]
    pub defects: Vec<Defect>,
    /// Present only between parsing a line and making it whole.
    #[serde(default, skip_serializing)]
    pub(crate) extends: Option<Box<Extension>>,
}

impl Extensible for Row {
    fn id(&self) -> &str {
        &self.id
    }

    fn swap_content(&mut self, content: &mut Content) {
        mem::swap(&mut self.input_ids, &mut content.input_ids);
        mem::swap(&mut self.loss_mask, &mut content.loss_mask);
        mem::swap(&mut self.messages, &mut content.messages);
        mem::swap(&mut self.tools, &mut content.tools);
    }

    fn take_extension(&mut self) -> Option<Box<Extension>> {
        self.extends.take()
    }
}

impl Row {
    /// Whether something other than the model ended the turn: as a rule, the token limit.
    pub fn is_cut(&self) -> bool {
        is_cut(&self.finish_reason)
    }

    /// Whether it has a defect beside any in its counts.
    pub(crate) fn is_broken(&self) -> bool {
        self.defects.iter().any(|defect| !defect.is_miscount())
    }

    /// How many tokens the model chose.
    pub fn generated_tokens(&self) -> usize {
        self.loss_mask.iter().filter(|&&bit| bit == 1).count()
    }

    /// The messages, tools and options as the codec's types, or why they are not such.
    pub fn conversation(&self) -> Result<Conversation, String> {
        let mut messages = Vec::new();
        for json in &self.messages {
            let message = Message::from_json(json.as_object().cloned().unwrap_or_default());
            messages.push(message.map_err(|error| format!("in one of its messages, {error}"))?);
        }
        let mut variables = self.options.clone();
        Ok(Conversation {
            messages,
            tools: self.tools.iter().cloned().filter_map(Tool::new).collect(),
            thinking: variables.shift_remove("thinking").and_then(|thinking| thinking.as_bool()),
            variables,
        })
    }

    /// Why no trainer could use the ids and the mask, whatever the vocabulary.
    pub(crate) fn malformation(&self) -> Option<&'static str> {
        if self.input_ids.is_empty() {
            Some("it has no `input_ids`")
        } else if self.input_ids.len() != self.loss_mask.len() {
            Some("`input_ids` and `loss_mask` differ in length")
        } else if self.loss_mask.iter().any(|&bit| bit > 1) {
            Some("`loss_mask` holds more than 0 and 1")
        } else {
            None
        }
    }
}

pub(crate) fn is_cut(finish_reason: &str) -> bool {
    !matches!(finish_reason, "stop" | "tool_calls")
}

/// Where an output's ids come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    /// The server sent the ids that it sampled.
    Sampled,
    /// They were encoded from text, which the model may have split otherwise.
    Rebuilt,
}

impl Origin {
    /// The name that rows store.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sampled => "sampled",
            Self::Rebuilt => "rebuilt",
        }
    }
}

/// A server's token counts for one turn.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Usage {
    /// The prompt's length.
    pub prompt_tokens: u64,
    /// The output's length, reasoning included.
    pub completion_tokens: u64,
}

/// Our count of tokens less the server's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CountDifference {
    /// In the prompt. Anything but 0 suggests that the server has another template.
    pub prompt: i64,
    /// In the output.
    pub completion: i64,
}

/// One thing that is wrong with a turn.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Defect {
    /// The name of a [`FaultKind`](truetoken_codec::FaultKind), perhaps of a later release; or [`Defect::MISCOUNTED`].
    pub kind: String,
    /// What exactly happened.
    pub detail: String,
}

impl Defect {
    /// The kind for rebuilt ids that are more or fewer than their provider counted.
    pub const MISCOUNTED: &str = "miscounted";

    pub(crate) fn is_miscount(&self) -> bool {
        self.kind == Self::MISCOUNTED
    }
}

/// Whether a row that held this value could not be read back, since JSON readers stop at 128 levels.
pub(crate) fn nests_too_deep(value: &Value) -> bool {
    is_deeper_than(120, value)
}

fn is_deeper_than(levels: usize, value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(|item| levels == 0 || is_deeper_than(levels - 1, item)),
        Value::Object(fields) => {
            fields.values().any(|field| levels == 0 || is_deeper_than(levels - 1, field))
        }
        _ => false,
    }
}
