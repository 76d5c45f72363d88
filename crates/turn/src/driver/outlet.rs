//! Keeps track of the text that the caller has been sent, which can be neither repeated nor taken back.

use crate::Event;

#[derive(Default)]
pub(super) struct Outlet {
    pub(super) reasoning: String,
    pub(super) content: String,
}

impl Outlet {
    pub(super) fn has_sent_text(&self) -> bool {
        !(self.reasoning.is_empty() && self.content.is_empty())
    }

    /// Sends what is new in texts that begin with all that was sent.
    pub(super) fn follow(&mut self, reasoning: &str, content: &str) -> impl Iterator<Item = Event> + use<> {
        let reasoning = self.content.is_empty().then(|| extend(&mut self.reasoning, reasoning)).flatten();
        let content = extend(&mut self.content, content);
        reasoning.map(Event::Reasoning).into_iter().chain(content.map(Event::Content))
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
