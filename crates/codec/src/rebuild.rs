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
    /// They are the encoder's ids for that text. The model may have sampled another split of it. Markers of
    /// turns and roles within the text stay text, as they do in a guarded prompt.
    pub fn rebuild(&self, message: &Message, circumstances: Circumstances) -> Result<Vec<u32>, Error> {
        let (tokenizer, guard) = self.encoder()?;
        let family = self.family();
        let reasons = message.reasoning.as_ref().is_some_and(|reasoning| !reasoning.is_empty());
        if (reasons && family.spelling(Marker::ThinkClose).is_none())
            || (!message.tool_calls.is_empty() && !family.has_calls())
        {
            return Err(Error::NoMarkup(family));
        }
        let text = output_text(family, message, circumstances);
        // Some servers leave the end token in the text.
        let leaked_end = self.end_ids().iter().find_map(|&id| {
            let spelling = str::from_utf8(tokenizer.bytes(id).filter(|_| tokenizer.is_marker(id))?).ok()?;
            Some((text.strip_suffix(spelling)?, Some(id)))
        });
        let usual_end = self.end_ids().first().copied().filter(|_| circumstances.stopped);
        let (text, end) = leaked_end.unwrap_or((&text, usual_end));
        let mut ids =
            tokenizer.encode_stencilled(text, guard.stencil_of_output(text).as_deref().unwrap_or(text))?;
        ids.extend(end);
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
        // An empty reasoning field shows that a parser has been here, so the content is the answer.
        None if opened && message.reasoning.is_some() && !content.is_empty() => {
            text.extend([close, &content])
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
