//! Keeps track of what the caller has been sent, which can be neither repeated nor taken back.

use truetoken_codec::ToolCall;

use crate::{Error, Event, fresh_id};

pub(super) struct SentOutput {
    pub(super) reasoning: String,
    pub(super) content: String,
    /// The calls, as far as they were shown.
    pub(super) calls: Vec<ToolCall>,
    /// Whether calls get ids of ours. The model's own repeat across conversations, and have characters that some
    /// clients refuse.
    issues_ids: bool,
}

impl SentOutput {
    pub(super) fn new(issues_ids: bool) -> Self {
        Self { reasoning: String::new(), content: String::new(), calls: Vec::new(), issues_ids }
    }

    /// Whether `content` begins with all the words that were sent.
    pub(super) fn is_continued_by(&self, content: &str) -> bool {
        content.starts_with(&self.content) || content.trim_end() == self.content.trim_end()
    }

    /// Sends what is new in `reasoning`, which begins with all that was sent. None may follow content or a call.
    pub(super) fn follow_reasoning(&mut self, reasoning: &str) -> Option<Event> {
        if !self.content.is_empty() || !self.calls.is_empty() {
            return None;
        }
        extend(&mut self.reasoning, reasoning).map(Event::Reasoning)
    }

    /// Sends what is new in `content`, which begins with all that was sent.
    pub(super) fn follow_content(&mut self, content: &str) -> Option<Event> {
        extend(&mut self.content, content).map(Event::Content)
    }

    /// Sends what is new in calls that begin with all that were sent. One waits until its arguments open an
    /// object, since others may yet be repaired.
    pub(super) fn follow_calls<'a>(&mut self, calls: impl Iterator<Item = &'a ToolCall>) -> Vec<Event> {
        let mut events = Vec::new();
        for (index, call) in calls.enumerate().skip(self.calls.len().saturating_sub(1)) {
            let arguments = call.arguments.trim();
            if !arguments.starts_with('{') {
                break;
            }
            match self.calls.get_mut(index) {
                Some(sent) => events.extend(extend(&mut sent.arguments, arguments).map(Event::Arguments)),
                None => events.push(self.begin_call(call, arguments)),
            }
        }
        events
    }

    /// Sends the rest of the calls that were begun. Fails if `calls` are not those after all.
    pub(super) fn finish_begun_calls(&mut self, calls: &[ToolCall]) -> Result<Vec<Event>, Error> {
        let events = self.follow_calls(calls.iter().take(self.calls.len()));
        let mut pairs = self.calls.iter().zip(calls);
        let are_same = pairs.all(|(sent, call)| sent.name == call.name && sent.arguments == call.arguments);
        if calls.len() < self.calls.len() || !are_same {
            return Err(Error::broken("a call changed after it had begun to be streamed; try again"));
        }
        Ok(events)
    }

    /// Sends what can still be sent of the final attempt's reasoning. If another attempt's was sent, this one's is
    /// left out, unless that other one was a loop that says nothing.
    pub(super) fn finish_reasoning(&mut self, reasoning: &str, follows_loop: bool) -> Option<Event> {
        if reasoning.starts_with(&self.reasoning) {
            return self.follow_reasoning(reasoning);
        }
        let shared =
            self.reasoning.bytes().zip(reasoning.bytes()).take_while(|(sent, new)| sent == new).count();
        let last_shared_sentence_end = reasoning[..reasoning.floor_char_boundary(shared)].rfind(['.', '\n']);
        let rest = reasoning[last_shared_sentence_end.map_or(0, |end| end + 1)..].trim_start();
        if !follows_loop || shared == reasoning.len() {
            return None;
        }
        self.follow_reasoning(&format!("{}\n\n{rest}", self.reasoning))
    }

    /// Sends what can still be sent of the final attempt's content.
    pub(super) fn finish_content(&mut self, content: &str) -> Option<Event> {
        if content.starts_with(&self.content) { self.follow_content(content) } else { None }
    }

    fn begin_call(&mut self, call: &ToolCall, arguments: &str) -> Event {
        let id = if self.issues_ids { fresh_id("call_") } else { call.id.clone() };
        let begun = ToolCall { id, name: call.name.clone(), arguments: arguments.into() };
        self.calls.push(begun.clone());
        Event::Call(begun)
    }
}

/// Adds to `sent` what `text` has beyond its length, and returns that.
fn extend(sent: &mut String, text: &str) -> Option<String> {
    let new = text.get(sent.len()..).filter(|new| !new.is_empty())?;
    sent.push_str(new);
    Some(new.into())
}
