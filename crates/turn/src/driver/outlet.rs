//! Keeps track of what the caller has been sent, which can be neither repeated nor taken back.

use truetoken_codec::ToolCall;

use crate::{Error, Event};

#[derive(Default)]
pub(super) struct Outlet {
    pub(super) reasoning: String,
    pub(super) content: String,
    /// The calls that were shown as they were written.
    calls: Vec<ToolCall>,
}

impl Outlet {
    pub(super) fn has_sent_text(&self) -> bool {
        !(self.reasoning.is_empty() && self.content.is_empty())
    }

    pub(super) fn has_begun_calls(&self) -> bool {
        !self.calls.is_empty()
    }

    /// Sends what is new in texts that begin with all that was sent.
    pub(super) fn follow(&mut self, reasoning: &str, content: &str) -> impl Iterator<Item = Event> + use<> {
        let is_first = self.content.is_empty() && self.calls.is_empty();
        let reasoning = is_first.then(|| extend(&mut self.reasoning, reasoning)).flatten();
        let content = extend(&mut self.content, content);
        reasoning.map(Event::Reasoning).into_iter().chain(content.map(Event::Content))
    }

    /// Sends what is new in calls that begin with all that were sent. One waits until its arguments open an
    /// object, since others may yet be repaired.
    pub(super) fn follow_calls<'a>(&mut self, calls: impl Iterator<Item = &'a ToolCall>) -> Vec<Event> {
        let mut events = Vec::new();
        for (place, call) in calls.enumerate().skip(self.calls.len().saturating_sub(1)) {
            let arguments = call.arguments.trim();
            if !arguments.starts_with('{') {
                break;
            }
            match self.calls.get_mut(place) {
                Some(sent) => events.extend(extend(&mut sent.arguments, arguments).map(Event::Arguments)),
                None => {
                    let begun = ToolCall { arguments: arguments.into(), ..call.clone() };
                    events.push(Event::Call(begun.clone()));
                    self.calls.push(begun);
                }
            }
        }
        events
    }

    /// Sends the rest of the calls that were begun. Fails if `calls` are not those after all.
    pub(super) fn close_calls(&mut self, calls: &[ToolCall]) -> Result<Vec<Event>, Error> {
        let events = self.follow_calls(calls.iter().take(self.calls.len()));
        let is_same =
            |(sent, call): (&ToolCall, &ToolCall)| sent.name == call.name && sent.arguments == call.arguments;
        if calls.len() < self.calls.len() || !self.calls.iter().zip(calls).all(is_same) {
            return Err(Error::broken("a call changed after it had begun to be streamed; try again"));
        }
        Ok(events)
    }

    /// Sends what can still be sent of the final attempt. Once begun, a text goes on only in an attempt that
    /// `continues` it.
    pub(super) fn close(
        &mut self,
        reasoning: &str,
        content: &str,
        continues: bool,
    ) -> impl Iterator<Item = Event> + use<> {
        let goes_on = |sent: &str, text: &str| sent.is_empty() || (continues && text.starts_with(sent));
        let reasoning = if goes_on(&self.reasoning, reasoning) { reasoning } else { "" };
        let content = if goes_on(&self.content, content) { content } else { "" };
        self.follow(reasoning, content)
    }
}

fn extend(sent: &mut String, text: &str) -> Option<String> {
    let new = text.get(sent.len()..).filter(|new| !new.is_empty())?;
    sent.push_str(new);
    Some(new.into())
}
