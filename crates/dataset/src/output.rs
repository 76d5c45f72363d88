//! What an output's ids say. Rows take their readable form from here, so that it cannot stray from their ids.

use truetoken_codec::{Codec, Error, FaultKind, Faults, Message, Parser, Role, Start, Tool};

pub(crate) struct Output {
    /// The turn with every call that the model began, sound or not.
    pub(crate) message: Message,
    pub(crate) reasoning_tokens: usize,
    pub(crate) defects: Faults,
}

impl Output {
    /// `cut` says that the token limit ended the output, which excuses whatever is left open.
    pub(crate) fn read(
        codec: &Codec,
        start: Start,
        tools: &[Tool],
        ids: &[u32],
        cut: bool,
    ) -> Result<Self, Error> {
        let tokenizer = codec.tokenizer()?;
        let body = match ids {
            [body @ .., last] if codec.end_ids().contains(last) => body,
            _ => ids,
        };
        let mut parser = Parser::new(codec.family(), start, tools);
        let mut reasoning_tokens = 0;
        for &id in body {
            let was_reasoning = parser.reading().in_reasoning;
            parser.push_ids(&[id], tokenizer)?;
            reasoning_tokens += usize::from(was_reasoning || parser.reading().in_reasoning);
        }
        let reading = parser.finish(cut);

        let mut defects = Faults::default();
        let call_defects = reading.calls.iter().filter_map(|call| call.defect);
        let faults = reading.repairs.iter().copied().chain(call_defects);
        defects.extend(faults.filter(|fault| is_defect(fault.kind, cut)));
        let message = Message {
            reasoning: Some(reading.reasoning).filter(|reasoning| !reasoning.is_empty()),
            tool_calls: reading.calls.into_iter().map(|call| call.call).collect(),
            ..Message::new(Role::Assistant, reading.content)
        };
        Ok(Self { message, reasoning_tokens, defects })
    }
}

fn is_defect(kind: FaultKind, cut: bool) -> bool {
    match kind {
        // Padding and the like are the model's own way to write, which a drafter should learn.
        FaultKind::GrammarVariant | FaultKind::QuotedMarker => false,
        FaultKind::Truncation => !cut,
        _ => true,
    }
}
