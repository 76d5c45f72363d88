//! Turns a finished turn into a row. Nothing that the model wrote is repaired here.

use std::{
    path::{self, PathBuf},
    sync::Arc,
};

use serde_json::{Map, Value};
use truetoken_codec::{
    Circumstances, Codec, Conversation, Family, Fault, FaultKind, Message, Quoting, Start,
};
use truetoken_turn::{self as turn, Finish, Record};

use crate::{CountDifference, Defect, Error, Manifest, Origin, Row, Usage, output::Output};

/// A row with this defect has ids that the model never wrote.
pub(crate) const REASONING_LOST: Fault =
    Fault { kind: FaultKind::ThinkingMode, detail: "the reply came without the model's reasoning" };

/// How far a count may fall short because the model split its text otherwise, and not because text is missing.
const SPLIT_SLACK: i64 = 4;

/// The model whose turns are recorded.
#[derive(Clone, Debug)]
pub struct Model {
    /// What requests call it.
    pub(crate) name: String,
    pub(crate) codec: Arc<Codec>,
    pub(crate) manifest: Manifest,
}

/// Where a turn belongs.
pub(crate) struct Label {
    pub(crate) id: String,
    pub(crate) conversation: String,
    pub(crate) turn: usize,
    pub(crate) source: String,
}

/// A turn's ids, before they are read.
struct Ids {
    prompt: Vec<u32>,
    start: Start,
    output: Vec<u32>,
    chosen: Vec<bool>,
    origin: Origin,
}

impl Ids {
    fn difference_from(&self, usage: Usage) -> CountDifference {
        let prompt = (self.prompt.len() as i64).saturating_sub_unsigned(usage.prompt_tokens);
        CountDifference {
            // No prompt is empty, so 0 means that it was not counted.
            prompt: if usage.prompt_tokens == 0 { 0 } else { prompt },
            completion: (self.output.len() as i64).saturating_sub_unsigned(usage.completion_tokens),
        }
    }
}

impl Model {
    /// The model called `name`. `files` is the hub id or folder that `codec` came from, which needs a vocabulary.
    pub fn new(name: &str, files: &str, codec: Arc<Codec>) -> Result<Self, Error> {
        // A folder is the same one however its path was written, and must be found again from elsewhere.
        let stored_files = match path::absolute(files) {
            Ok(folder) if folder.is_dir() => PathBuf::from_iter(&folder).display().to_string(),
            _ => files.into(),
        };
        let stored_name = if name == files { &stored_files } else { name };
        let manifest = Manifest::new(stored_name, &stored_files, &codec)?;
        Ok(Self { name: name.into(), codec, manifest })
    }

    /// This model, which other servers know by `names`. A run takes it under any name that it has had.
    pub fn with_aliases(mut self, names: impl IntoIterator<Item = String>) -> Self {
        self.manifest.add_aliases(names);
        self
    }

    pub(crate) fn row(&self, record: Record, label: Label) -> Result<Row, truetoken_codec::Error> {
        let finish_reason = if record.stop_string.is_some() { "stop_string" } else { record.finish.name() };
        let stopped =
            matches!(record.finish, Finish::Stop | Finish::ToolCalls) && record.stop_string.is_none();
        let ids = self.ids(&record, stopped)?;
        let output = Output::read(&self.codec, ids.start, &record.conversation.tools, &ids.output, !stopped)?;

        let usage = server_usage(&record, ids.origin);
        let difference = match usage {
            Some(usage) if ids.origin == Origin::Rebuilt => Some(ids.difference_from(usage)),
            _ => None,
        };
        let defects = self.defects(&record, &ids, &output, difference, stopped);

        let Record { conversation, extras, usage: charge, .. } = record;
        let messages = conversation.messages.iter().chain([&output.message]);
        let mut loss_mask = vec![0; ids.prompt.len()];
        loss_mask.extend(ids.chosen.into_iter().map(u8::from));
        Ok(Row {
            id: label.id,
            conversation: label.conversation,
            turn: label.turn,
            source: label.source,
            request_id: None,
            time: None,
            caller: None,
            input_ids: [ids.prompt, ids.output].concat(),
            loss_mask,
            origin: ids.origin,
            messages: messages.map(|message| message.to_json().into()).collect(),
            tools: conversation.tools.iter().map(|tool| tool.as_json().clone()).collect(),
            options: options_of(&conversation),
            finish_reason: finish_reason.into(),
            reasoning_tokens: output.reasoning_tokens,
            usage,
            count_difference: difference.filter(|difference| *difference != CountDifference::default()),
            provider: extras.reply.get("provider").and_then(|name| name.as_str()).map(str::to_owned),
            cost: charge.and_then(|charge| charge.cost()),
            defects,
            extends: None,
        })
    }

    /// What the ids show to be wrong with the turn, and then what only the record shows.
    fn defects(
        &self,
        record: &Record,
        ids: &Ids,
        output: &Output,
        difference: Option<CountDifference>,
        stopped: bool,
    ) -> Vec<Defect> {
        let mut faults = output.defects.clone();
        for fault in record.defects.iter() {
            if output.defects.iter().all(|known| known.kind != fault.kind) {
                faults.note(fault.kind, fault.detail);
            }
        }
        if record.finish == Finish::ContentFilter {
            faults.note(FaultKind::Truncation, "the provider's filter cut the turn");
        }
        let has_end_token = ids.output.last().is_some_and(|id| self.codec.end_ids().contains(id));
        if stopped && !has_end_token {
            faults.note(FaultKind::WireShape, "the turn stopped without an end token");
        }
        if let turn::Output::Chat(reply) = &record.output {
            if reply.tool_calls.len() > output.message.tool_calls.len() {
                faults.note(FaultKind::MarkersLeak, "the server's calls could not be written as tokens");
            }
            let shortfall = difference.map(|difference| difference.completion.saturating_neg());
            if reply.reasoning.is_none()
                && self.should_think(record, ids.start)
                && lacks_reasoning(&output.message, ids, shortfall, stopped)
            {
                faults.note(REASONING_LOST.kind, REASONING_LOST.detail);
            }
        }
        faults
            .iter()
            .map(|fault| Defect { kind: fault.kind.name().into(), detail: fault.detail.into() })
            .collect()
    }

    fn ids(&self, record: &Record, stopped: bool) -> Result<Ids, truetoken_codec::Error> {
        Ok(match &record.output {
            turn::Output::Tokens(tokens) => Ids {
                prompt: tokens.prompt.clone(),
                start: tokens.start,
                output: tokens.ids.clone(),
                chosen: tokens.chosen.clone(),
                origin: if tokens.exact { Origin::Sampled } else { Origin::Rebuilt },
            },
            turn::Output::Chat(reply) => {
                let prompt = self.codec.render(&record.conversation, Quoting::Guarded)?;
                let start = Start::after(&prompt.text, self.codec.family());
                let earlier_calls =
                    record.conversation.messages.iter().map(|message| message.tool_calls.len()).sum();
                let output = self.codec.rebuild(reply, Circumstances { start, stopped, earlier_calls })?;
                Ids {
                    prompt: prompt.ids,
                    start,
                    chosen: vec![true; output.len()],
                    output,
                    origin: Origin::Rebuilt,
                }
            }
        })
    }

    fn should_think(&self, record: &Record, start: Start) -> bool {
        let family = self.codec.family();
        let is_asked =
            record.conversation.thinking.unwrap_or_else(|| family.thinks_by_default(&record.model));
        start == Start::Reasoning || (is_asked && family != Family::PLAIN)
    }
}

/// The conversation's template variables, as a run stores them.
pub(crate) fn options_of(conversation: &Conversation) -> Map<String, Value> {
    let mut options = conversation.variables.clone();
    if let Some(thinking) = conversation.thinking {
        options.insert("thinking".into(), thinking.into());
    }
    options
}

/// The server's counts, where they describe the output that the row holds.
fn server_usage(record: &Record, origin: Origin) -> Option<Usage> {
    let usage = record.usage.as_ref().filter(|usage| usage.completion_tokens > 0)?;
    // After a retry the counts are sums, which say nothing of the one output that was rebuilt.
    if origin == Origin::Rebuilt && record.attempts != 1 {
        return None;
    }
    Some(Usage {
        prompt_tokens: usage.prompt_tokens as u64,
        completion_tokens: usage.completion_tokens as u64,
    })
}

/// Judges a thinking model's reply that had no reasoning field, and was rebuilt as `read`. A model may skip its
/// reasoning, but then the server's count is ours: `shortfall` is how many more tokens it counted.
fn lacks_reasoning(read: &Message, ids: &Ids, shortfall: Option<i64>, stopped: bool) -> bool {
    match (&read.reasoning, shortfall) {
        (None, None) => true,
        // Where the prompt opened the reasoning, even a surplus is wrong: the model never wrote the closing marker.
        (None, Some(shortfall)) => {
            shortfall > SPLIT_SLACK || (ids.start == Start::Reasoning && shortfall != 0)
        }
        // The text of a cut turn was taken for inline reasoning, but may be the answer that followed it.
        (Some(_), Some(shortfall)) if !stopped && read.content.is_empty() => {
            shortfall > SPLIT_SLACK + ids.output.len() as i64 / 10
        }
        (Some(_), _) => false,
    }
}
