//! Extends an agent's last prompt by its next round of calls, without rendering its past again.
//!
//! A template may rewrite any earlier message, so nothing is taken on trust. The conversation is abridged to its
//! opening and its last turn, and rendered with and without the new round. The difference is put on the last prompt
//! only if the abridged prompt is that prompt with one span cut out. That fails for a template that counts, prints the
//! time or gathers later messages at the top.
//!
//! That leaves a template in which a new round changes the span that was cut out. It shows on a long sample
//! conversation, or when an extension is compared with the whole rendering, as every sixteenth is.

use std::sync::{
    Mutex, MutexGuard, OnceLock, PoisonError,
    atomic::{AtomicBool, Ordering},
};

use crate::{
    Conversation, Error, ImagePlaceholder, Message, Part, Prompt, Quoting, Role, Tokenizer, ToolCall,
    shared_length,
};

/// Some twenty-five conversations of 200,000 tokens.
const CAPACITY_BYTES: usize = 64 << 20;
/// A shorter prompt is rendered whole as quickly.
const SHORTEST_KEPT_BYTES: usize = 64 << 10;
const EXTENSIONS_BETWEEN_CHECKS: u32 = 15;
const SAMPLE_ROUNDS: usize = 128;

/// How a conversation is rendered.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Rendering {
    pub(crate) quoting: Quoting,
    pub(crate) images: ImagePlaceholder,
}

/// The last prompts of long conversations.
#[derive(Default)]
pub(crate) struct RecentPrompts {
    /// The least recently used comes first.
    entries: Mutex<Vec<Entry>>,
    extends_sample: OnceLock<bool>,
    /// Set for good once an extension has differed from the whole rendering.
    rewrites_past: AtomicBool,
}

struct Entry {
    conversation: Conversation,
    rendering: Rendering,
    prompt: Prompt,
    extensions_until_check: u32,
    bytes: usize,
}

impl RecentPrompts {
    /// The prompt that `render_whole` gives the conversation.
    pub(crate) fn render(
        &self,
        conversation: &Conversation,
        rendering: Rendering,
        tokenizer: &Tokenizer,
        render_whole: impl Fn(&Conversation) -> Result<Prompt, Error>,
    ) -> Result<Prompt, Error> {
        if self.rewrites_past.load(Ordering::Relaxed) {
            return render_whole(conversation);
        }
        let last = self.take_predecessor(conversation, rendering);
        if last.is_some()
            && !self.extends_sample.get_or_init(|| extends_sample(rendering, tokenizer, &render_whole))
        {
            self.stop_extending();
            return render_whole(conversation);
        }
        let Some(mut entry) = last.and_then(|last| last.extend(conversation, tokenizer, &render_whole))
        else {
            let prompt = render_whole(conversation)?;
            if prompt.text.len() >= SHORTEST_KEPT_BYTES {
                self.keep(Entry::new(conversation, rendering, &prompt));
            }
            return Ok(prompt);
        };

        if entry.extensions_until_check > 0 {
            entry.extensions_until_check -= 1;
        } else {
            let whole = render_whole(conversation)?;
            if whole != entry.prompt {
                self.stop_extending();
                return Ok(whole);
            }
            entry.extensions_until_check = EXTENSIONS_BETWEEN_CHECKS;
        }
        let prompt = entry.prompt.clone();
        self.keep(entry);
        Ok(prompt)
    }

    fn stop_extending(&self) {
        self.rewrites_past.store(true, Ordering::Relaxed);
        self.entries().clear();
    }

    /// The entry that `conversation` adds messages to.
    fn take_predecessor(&self, conversation: &Conversation, rendering: Rendering) -> Option<Entry> {
        let mut entries = self.entries();
        let place =
            entries.iter().rposition(|entry| entry.rendering == rendering && entry.precedes(conversation));
        place.map(|place| entries.remove(place))
    }

    fn keep(&self, entry: Entry) {
        if entry.bytes > CAPACITY_BYTES / 4 {
            return;
        }
        let mut entries = self.entries();
        entries.push(entry);
        let mut bytes: usize = entries.iter().map(|entry| entry.bytes).sum();
        while bytes > CAPACITY_BYTES {
            bytes -= entries.remove(0).bytes;
        }
    }

    fn entries(&self) -> MutexGuard<'_, Vec<Entry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Entry {
    fn new(conversation: &Conversation, rendering: Rendering, prompt: &Prompt) -> Self {
        Self {
            conversation: conversation.clone(),
            rendering,
            prompt: prompt.clone(),
            extensions_until_check: 0,
            bytes: settings_bytes(conversation)
                + messages_bytes(&conversation.messages)
                + prompt_bytes(prompt),
        }
    }

    fn precedes(&self, later: &Conversation) -> bool {
        let earlier = &self.conversation;
        // Conversations share their openings, so the last message tells them apart soonest.
        let mut pairs = earlier.messages.iter().zip(&later.messages).rev();
        earlier.messages.len() < later.messages.len()
            && pairs.all(|(earlier, later)| is_same_message(earlier, later))
            && earlier.thinking == later.thinking
            && earlier.variables == later.variables
            && earlier.tools == later.tools
    }

    fn extend(
        mut self,
        conversation: &Conversation,
        tokenizer: &Tokenizer,
        render_whole: impl Fn(&Conversation) -> Result<Prompt, Error>,
    ) -> Option<Self> {
        let (known, added) = conversation.messages.split_at(self.conversation.messages.len());
        // After an answer or a user's message, templates drop earlier reasoning.
        if !added.iter().all(is_part_of_round) {
            return None;
        }
        let mut abridged = Conversation {
            messages: abridge(known)?,
            tools: conversation.tools.clone(),
            thinking: conversation.thinking,
            variables: conversation.variables.clone(),
        };
        let before = render_whole(&abridged).ok()?;
        abridged.messages.extend_from_slice(added);
        let after = render_whole(&abridged).ok()?;

        self.bytes -= prompt_bytes(&self.prompt);
        self.prompt = apply_difference(self.prompt, &before, &after, tokenizer)?;
        self.bytes += prompt_bytes(&self.prompt) + messages_bytes(added);
        self.conversation.messages.extend_from_slice(added);
        Some(self)
    }
}

/// Whether one more round on a long conversation gives what the whole rendering does.
fn extends_sample(
    rendering: Rendering,
    tokenizer: &Tokenizer,
    render_whole: impl Fn(&Conversation) -> Result<Prompt, Error>,
) -> bool {
    let mut sample = Conversation::default();
    sample.messages.push(Message::new(Role::User, "Go on."));
    sample.messages.extend((0..SAMPLE_ROUNDS).flat_map(sample_round));
    let Ok(prompt) = render_whole(&sample) else { return false };
    let entry = Entry::new(&sample, rendering, &prompt);
    sample.messages.extend(sample_round(SAMPLE_ROUNDS));
    let extended = entry.extend(&sample, tokenizer, &render_whole);
    extended.is_some_and(|extended| render_whole(&sample).is_ok_and(|whole| whole == extended.prompt))
}

fn sample_round(number: usize) -> [Message; 2] {
    // Mistral's templates take only ids of nine characters.
    let id = format!("{number:09}");
    let call = ToolCall { id: id.clone(), name: "look".into(), arguments: "{}".into() };
    let turn = Message::new(Role::Assistant, "");
    [
        Message { reasoning: Some(format!("Thought {number}.")), tool_calls: vec![call], ..turn },
        Message { tool_call_id: Some(id), ..Message::new(Role::Tool, format!("Result {number}.")) },
    ]
}

/// Objects are equal whatever the order of their keys, which a template prints.
fn is_same_message(one: &Message, other: &Message) -> bool {
    one == other && (one.extra.is_empty() || json_text(&one.extra) == json_text(&other.extra))
}

fn is_part_of_round(message: &Message) -> bool {
    let is_call_or_result = message.role == Role::Tool || !message.tool_calls.is_empty();
    is_call_or_result && message.role != Role::User && !message.has_media() && message.extra.is_empty()
}

/// The messages before the model's first turn, and those from its last turn on, if any lie between.
fn abridge(messages: &[Message]) -> Option<Vec<Message>> {
    let first_turn = messages.iter().position(|message| message.role == Role::Assistant)?;
    let last_turn = messages.iter().rposition(|message| message.role == Role::Assistant)?;
    (first_turn < last_turn).then(|| [&messages[..first_turn], &messages[last_turn..]].concat())
}

/// Changes the end of `prompt` as the end of `before` was changed to give `after`.
fn apply_difference(
    mut prompt: Prompt,
    before: &Prompt,
    after: &Prompt,
    tokenizer: &Tokenizer,
) -> Option<Prompt> {
    let opening = shared_length(prompt.text.as_bytes(), before.text.as_bytes());
    if !prompt.text.as_bytes().ends_with(&before.text.as_bytes()[opening..]) {
        return None;
    }
    // Text never merges across a marker, so the ids are joined at the last that both renderings have.
    let shared_ids = shared_length(&before.ids, &after.ids);
    let id_seam = before.ids[..shared_ids].iter().rposition(|&id| tokenizer.is_marker(id))?;
    let old_end = tokenizer.decode(&before.ids[id_seam..]).ok()?;
    let shared_text = before.text.strip_suffix(&old_end)?;
    let new_end = after.text.strip_prefix(shared_text)?;

    let kept_ids = prompt.ids.strip_suffix(&before.ids[id_seam..])?.len();
    let kept_text = prompt.text.strip_suffix(&old_end)?.len();
    prompt.ids.splice(kept_ids.., after.ids[id_seam..].iter().copied());
    prompt.text.replace_range(kept_text.., new_end);

    let is_exact = tokenizer.encodes_alone(&prompt.text, kept_text)
        && tokenizer.encodes_alone(&after.text, shared_text.len());
    is_exact.then_some(prompt)
}

fn prompt_bytes(prompt: &Prompt) -> usize {
    prompt.text.capacity() + prompt.ids.capacity() * size_of::<u32>()
}

fn settings_bytes(conversation: &Conversation) -> usize {
    json_text(&conversation.tools).len() + json_text(&conversation.variables).len()
}

fn messages_bytes(messages: &[Message]) -> usize {
    messages.iter().map(message_bytes).sum()
}

fn message_bytes(message: &Message) -> usize {
    let parts = message.content.iter().map(|part| match part {
        Part::Text(text, extra) => size_of_val(part) + text.len() + json_text(extra).len(),
        Part::Media(media) => size_of_val(part) + json_text(media).len(),
    });
    let calls = (message.tool_calls.iter())
        .map(|call| size_of_val(call) + call.id.len() + call.name.len() + call.arguments.len());
    let fields =
        [&message.name, &message.reasoning, &message.tool_call_id].into_iter().flatten().map(String::len);
    size_of::<Message>() + json_text(&message.extra).len() + parts.chain(calls).chain(fields).sum::<usize>()
}

fn json_text(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use truetoken_testkit::toy_kimi;

    use super::*;
    use crate::Codec;

    #[test]
    fn most_rounds_render_only_a_few_messages() {
        let codec = Codec::open(toy_kimi().path(), None).unwrap();
        let rendering = Rendering { quoting: Quoting::Guarded, images: ImagePlaceholder::Makers };
        let recent = RecentPrompts::default();
        let mut conversation = Conversation::default();
        conversation.messages.push(Message::new(Role::User, "hello ".repeat(11_000)));
        conversation.messages.extend((0..3).flat_map(sample_round));

        let mut rendered_whole = Vec::new();
        for round in 3..23 {
            let longest = Cell::new(0);
            conversation.messages.extend(sample_round(round));
            let prompt = recent.render(&conversation, rendering, codec.tokenizer().unwrap(), |asked| {
                longest.set(longest.get().max(asked.messages.len()));
                codec.render_whole(asked, rendering)
            });
            assert!(prompt.unwrap() == codec.render_whole(&conversation, rendering).unwrap());
            rendered_whole.extend((longest.get() > 5).then_some(round));
        }
        assert_eq!(rendered_whole, [3, 4, 20]);
    }
}
