//! Rebuilds what a model wrote from the message that an API made of it.

use serde_json::Value;

use crate::{
    Codec, Error, Family, Message, Start, ToolCall,
    family::{CallNumber, Elements, Marker},
    schema::type_of,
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
        let (tokenizer, guard) = self.encoder()?;
        let family = self.family();
        let reasons = message.reasoning.as_ref().is_some_and(|reasoning| !reasoning.is_empty());
        if (reasons && family.layout().reasoning[1].is_empty())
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
        let mut ids = tokenizer.encode_stencilled(
            text,
            guard.stencil_of_output(text, family).as_deref().unwrap_or(text),
            None,
        )?;
        ids.extend(end);
        Ok(ids)
    }
}

fn output_text(family: Family, message: &Message, circumstances: Circumstances) -> String {
    let layout = family.layout();
    let [open, close] = layout.reasoning;
    let opened = circumstances.start == Start::Reasoning;
    let content = message.text();
    let has_calls = !message.tool_calls.is_empty();
    let spells = |text: &str, meanings: &[Marker]| {
        family
            .0
            .markers()
            .iter()
            .any(|(spelling, meaning)| meanings.contains(meaning) && text.contains(spelling))
    };
    let reasoning = message.reasoning.as_deref().unwrap_or_default();
    // Leaked markup is already all that the model wrote.
    let is_raw = reasoning.is_empty() && spells(&content, &[Marker::ThinkClose, Marker::MessageOpen]);
    let reasoning_is_raw = spells(reasoning, &[Marker::ThinkClose, Marker::CallOpen, Marker::MessageClose]);
    let answer = if is_raw { &content } else { family.unframed(&content) };

    let mut text = String::new();
    let inline = content.strip_prefix(open).filter(|_| opened && message.reasoning.is_none());
    if !reasoning.is_empty() {
        // With nothing after it, reasoning was closed only if the turn stopped.
        let closed = !content.is_empty() || has_calls || (circumstances.stopped && !reasoning_is_raw);
        text.extend([
            if opened { "" } else { open },
            family.unframed(reasoning),
            if closed { close } else { "" },
        ]);
    } else if opened {
        // An empty reasoning field shows that a parser has been here, so the content is the answer.
        let was_parsed = message.reasoning.is_some() && !content.is_empty();
        let skipped = inline.is_none() && !is_raw && (circumstances.stopped || has_calls);
        text.push_str(if was_parsed || skipped { close } else { "" });
    }
    if !answer.is_empty() {
        // Servers that show reasoning inline repeat the marker that the prompt already holds.
        let is_answer = !is_raw && inline.is_none() && (!opened || !text.is_empty());
        text.extend([
            if is_answer { layout.answer[usize::from(has_calls)] } else { "" },
            inline.unwrap_or(answer),
            if has_calls { layout.after_answer } else { "" },
        ]);
    }
    if has_calls {
        text.push_str(&calls_text(family, message, circumstances));
    }
    let has_ended = !has_calls && (reasoning_is_raw || spells(&content, &[Marker::MessageClose]));
    if circumstances.stopped && !has_ended {
        text.push_str(layout.ending[usize::from(has_calls)]);
    }
    text
}

/// The calls with the model's own ids where the server kept them, and else the headers that it is taught to write.
fn calls_text(family: Family, message: &Message, circumstances: Circumstances) -> String {
    let layout = family.layout();
    let calls = message.tool_calls.iter().enumerate().map(|(in_turn, call)| {
        let number = CallNumber { in_turn, in_conversation: circumstances.earlier_calls + in_turn };
        let is_own = family.call_id(&call.name, 0).is_some()
            && family.0.read_header(&call.id, &[]).is_some_and(|(name, _)| name == call.name);
        let header = if is_own { call.id.clone() } else { family.0.write_header(&call.name, number) };
        let elements = layout.elements().and_then(|elements| elements_text(elements, &call.arguments));
        [
            layout.call[0],
            &header,
            layout.call[1],
            elements.as_ref().unwrap_or(&call.arguments),
            layout.call[2],
        ]
        .concat()
    });
    let calls = calls.collect::<Vec<_>>().join(layout.between_calls);
    // Servers deliver a call that the token limit cut short, but the model never closed it.
    let is_open = |call: &ToolCall| serde_json::from_str::<Value>(&call.arguments).is_err();
    if !circumstances.stopped && message.tool_calls.last().is_some_and(is_open) {
        return [layout.section[0], calls.strip_suffix(layout.call[2]).unwrap_or(&calls)].concat();
    }
    [layout.section[0], &calls, layout.section[1]].concat()
}

/// The arguments as elements, if they are a JSON object.
fn elements_text(elements: &Elements, arguments: &str) -> Option<String> {
    let Value::Object(fields) = serde_json::from_str(arguments).ok()? else { return None };
    let element = |(key, value): (&String, &Value)| {
        (elements.open)(key, type_of(value)) + &elements.write_value(value) + elements.close
    };
    Some(if fields.is_empty() { elements.none.into() } else { fields.iter().map(element).collect() })
}
