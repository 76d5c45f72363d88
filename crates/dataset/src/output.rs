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
        let body =
            ids.split_last().filter(|(last, _)| codec.end_ids().contains(last)).map_or(ids, |(_, body)| body);
        let mut parser = Parser::new(codec.family(), start, tools);
        let mut reasoning_tokens = 0;
        for &id in body {
            let was_reasoning = parser.reading().in_reasoning;
            parser.push_ids(&[id], tokenizer)?;
            reasoning_tokens += usize::from(was_reasoning || parser.reading().in_reasoning);
        }
        let reading = parser.finish(cut);

        let mut defects = Faults::default();
        // Padding and the like are the model's own habits, which a drafter should learn.
        let is_defect = |kind| kind != FaultKind::GrammarVariant && kind != FaultKind::QuotedMarker;
        let faults =
            reading.repairs.iter().copied().chain(reading.calls.iter().filter_map(|call| call.defect));
        defects.extend(
            faults.filter(|fault| is_defect(fault.kind) && !(cut && fault.kind == FaultKind::Truncation)),
        );
        let message = Message {
            reasoning: Some(reading.reasoning).filter(|reasoning| !reasoning.is_empty()),
            tool_calls: reading.calls.into_iter().map(|call| call.call).collect(),
            ..Message::new(Role::Assistant, reading.content)
        };
        Ok(Self { message, reasoning_tokens, defects })
    }
}
