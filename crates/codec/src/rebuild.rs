//! Rebuilds what a model wrote from the message that an API made of it.

use serde_json::Value;

use crate::{
    Codec, Error, Family, Message, Start, ToolCall,
    family::{CallNumber, Marker},
};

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
        let (tokenizer, guard) = self.vocabulary()?;
        let family = self.family();
        let reasons = message.reasoning.as_ref().is_some_and(|reasoning| !reasoning.is_empty());
        if (reasons && family.layout().reasoning_close.is_empty())
            || (!message.tool_calls.is_empty() && !family.has_calls())
        {
            return Err(Error::NoMarkup(family));
        }
        let text = output_text(family, message, circumstances);
        // Some servers leave the end token in the text, and some families have their own after calls.
        let leaked_end = self.end_ids().iter().find_map(|&id| {
            let spelling = str::from_utf8(tokenizer.bytes(id).filter(|_| tokenizer.is_marker(id))?).ok()?;
            Some((text.strip_suffix(spelling)?, Some(id)))
        });
        let usual_end = self.end_ids().first().copied().filter(|_| circumstances.stopped);
        let (text, end) = leaked_end.unwrap_or((&text, usual_end));
        let mut ids = tokenizer.encode_guarded(
            text,
            guard.masked_output(text, family).as_deref().unwrap_or(text),
            None,
        )?;
        ids.extend(end);
        Ok(ids)
    }
}

fn output_text(family: Family, message: &Message, circumstances: Circumstances) -> String {
    let layout = family.layout();
    let prompt_opened_reasoning = circumstances.start == Start::Reasoning;
    let reasoning = message.reasoning.as_deref().unwrap_or_default();
    let content = message.text();
    let has_calls = !message.tool_calls.is_empty();
    // Leaked markup is already all that the model wrote.
    let content_is_raw =
        reasoning.is_empty() && spells(family, &content, &[Marker::ThinkClose, Marker::MessageOpen]);
    let reasoning_is_raw =
        spells(family, reasoning, &[Marker::ThinkClose, Marker::CallOpen, Marker::MessageClose]);
    // Servers that show reasoning inline repeat the marker that the prompt already holds.
    let may_be_inline = prompt_opened_reasoning && message.reasoning.is_none();
    let inline = content.strip_prefix(layout.reasoning_open).filter(|_| may_be_inline);
    let content_is_answer = !content_is_raw && inline.is_none();

    let mut text = String::new();
    if !reasoning.is_empty() {
        if !prompt_opened_reasoning {
            text.push_str(layout.reasoning_open);
        }
        let is_open = content.is_empty() && !has_calls && !circumstances.stopped;
        text.push_str(unframed(family, reasoning, is_open));
        // With nothing after it, reasoning was closed only if the turn stopped.
        if !content.is_empty() || has_calls || (circumstances.stopped && !reasoning_is_raw) {
            text.push_str(layout.reasoning_close);
        }
    } else if prompt_opened_reasoning {
        // An empty reasoning field shows that a parser has been here, so the content is the answer.
        let was_parsed = message.reasoning.is_some() && !content.is_empty();
        if was_parsed || (content_is_answer && (circumstances.stopped || has_calls)) {
            text.push_str(layout.reasoning_close);
        }
    }

    let answer = if content_is_raw {
        &content
    } else {
        unframed(family, &content, !has_calls && !circumstances.stopped)
    };
    if !answer.is_empty() {
        let is_in_reasoning = prompt_opened_reasoning && text.is_empty();
        if content_is_answer && !is_in_reasoning {
            text.push_str(if has_calls { layout.preamble_open } else { layout.answer_open });
        }
        text.push_str(inline.unwrap_or(answer));
        if has_calls {
            text.push_str(layout.after_answer);
        }
    }

    if has_calls {
        text.push_str(&calls_text(family, message, circumstances));
    }
    let has_ended = !has_calls && (reasoning_is_raw || spells(family, &content, &[Marker::MessageClose]));
    if circumstances.stopped && !has_ended {
        text.push_str(if has_calls { layout.ending_after_calls } else { layout.ending_after_answer });
    }
    text
}

/// Text that `is_open` will be continued, so newlines at its end are its own and no frame.
fn unframed(family: Family, text: &str, is_open: bool) -> &str {
    let inner = family.unframed(text);
    match text.find(inner) {
        Some(start) if is_open && !inner.is_empty() => &text[start..],
        _ => inner,
    }
}

/// Whether `text` holds a marker with one of these meanings.
fn spells(family: Family, text: &str, meanings: &[Marker]) -> bool {
    let mut markers = family.0.markers().iter();
    markers.any(|(spelling, meaning)| meanings.contains(meaning) && text.contains(spelling))
}

/// The calls with the model's own ids where the server kept them, and else the headers that it is taught to write.
pub(crate) fn calls_text(family: Family, message: &Message, circumstances: Circumstances) -> String {
    let layout = family.layout();
    let calls = message.tool_calls.iter().enumerate().map(|(in_turn, call)| {
        let number = CallNumber { in_turn, in_conversation: circumstances.earlier_calls + in_turn };
        let is_own = family.shows_call_ids()
            && family.0.read_header(&call.id, &[]).is_some_and(|header| header.name == call.name);
        let header = if is_own { call.id.clone() } else { family.0.write_header(&call.name, number) };
        let arguments = layout.arguments.write(&call.arguments);
        [
            layout.call_open,
            &header,
            layout.arguments_open,
            arguments.as_ref().unwrap_or(&call.arguments),
            layout.call_close,
        ]
        .concat()
    });
    let calls = calls.collect::<Vec<_>>().join(layout.between_calls);
    // Servers deliver a call that the token limit cut short, but the model never closed it.
    if !circumstances.stopped && message.tool_calls.last().is_some_and(is_open) {
        return [layout.section_open, calls.strip_suffix(layout.call_close).unwrap_or(&calls)].concat();
    }
    [layout.section_open, &calls, layout.section_close].concat()
}

fn is_open(call: &ToolCall) -> bool {
    serde_json::from_str::<Value>(&call.arguments).is_err()
}
