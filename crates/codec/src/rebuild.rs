//! Rebuilds what a model wrote from the message that an API made of it.

use crate::{Codec, Error, Family, Message, Start, ToolCall, family::Marker};

/// What is known of a turn beside its message.
#[derive(Clone, Copy, Debug)]
pub struct Circumstances {
    /// Where the prompt left the model.
    pub start: Start,
    /// Whether the model ended the turn itself, rather than a limit.
    pub stopped: bool,
    /// The number of calls earlier in the conversation, which some families count on from.
    pub earlier_calls: usize,
}

impl Codec {
    /// The ids of the output behind `message`, with the end token if the model stopped. Nothing is repaired.
    ///
    /// They are the encoder's ids for that text. The model may have sampled another split of it.
    pub fn rebuild(&self, message: &Message, circumstances: Circumstances) -> Result<Vec<u32>, Error> {
        let mut ids = self.tokenizer()?.encode(&output_text(self.family(), message, circumstances))?;
        let ended = ids.last().is_some_and(|id| self.end_ids().contains(id));
        if circumstances.stopped && !ended {
            ids.extend(self.end_ids().first());
        }
        Ok(ids)
    }
}

fn output_text(family: Family, message: &Message, circumstances: Circumstances) -> String {
    let spell = |marker| family.spelling(marker).unwrap_or_default();
    let (open, close) = (spell(Marker::ThinkOpen), spell(Marker::ThinkClose));
    let opened = circumstances.start == Start::Reasoning;
    let content = message.text();
    let calls = if message.tool_calls.is_empty() {
        String::new()
    } else {
        calls_text(family, message, circumstances)
    };

    let mut text = String::new();
    match message.reasoning.as_deref().filter(|reasoning| !reasoning.is_empty()) {
        Some(reasoning) => {
            // With nothing after it, reasoning was closed only if the turn stopped. Leaked markup is
            // already all that the model wrote.
            let leaked =
                [Marker::ThinkClose, Marker::CallOpen].map(spell).iter().any(|m| reasoning.contains(m));
            let closed = !(content.is_empty() && calls.is_empty()) || (circumstances.stopped && !leaked);
            text.extend([
                if opened { "" } else { open },
                reasoning,
                if closed { close } else { "" },
                &content,
            ]);
        }
        // Servers that show reasoning inline repeat the marker that the prompt already holds.
        None if opened && content.starts_with(open) => text.push_str(&content[open.len()..]),
        None if opened && !content.contains(close) && (circumstances.stopped || !calls.is_empty()) => {
            text.extend([close, &content]);
        }
        None => text.push_str(&content),
    }
    text + &calls
}

/// The calls with the model's own ids where the server kept them, and else the ids that it is taught to write.
fn calls_text(family: Family, message: &Message, circumstances: Circumstances) -> String {
    let calls = message.tool_calls.iter().zip(circumstances.earlier_calls..).map(|(call, index)| {
        let is_own = family.0.read_header(&call.id, &[]).is_some_and(|(name, _)| name == call.name);
        let id = family.call_id(&call.name, index).filter(|_| !is_own).unwrap_or_else(|| call.id.clone());
        ToolCall { id, ..call.clone() }
    });
    family.0.write_calls(&calls.collect::<Vec<_>>())
}
