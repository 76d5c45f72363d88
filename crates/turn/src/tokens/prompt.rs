//! The ids that a turn is sampled after.

use truetoken_codec::{Conversation, Quoting, Role, Start};

use crate::{
    Error, Model, Session, TokenOutput, ToolChoice,
    driver::Prepared,
    pool::TokenMode,
    session::{Continuation, Position, PromptKey},
};

pub(crate) struct TurnPrompt {
    pub(crate) ids: Vec<u32>,
    /// Under `tool_choice: none`, for a model that calls a tool all the same. The first attempt keeps the tools, and so
    /// the server's cached prefix.
    pub(super) without_tools: Option<Vec<u32>>,
    pub(super) start: Start,
    /// Absent without a session.
    pub(crate) place: Option<PlaceInSession>,
}

/// How a prompt stands to its session's earlier turns, and how later ones will find it.
#[derive(Clone, Copy)]
pub(crate) struct PlaceInSession {
    key: PromptKey,
    position: Position,
    /// Whether it begins with the last turn's prompt and sampled ids. Absent for a first turn.
    pub(crate) extends_stream: Option<bool>,
}

impl TurnPrompt {
    /// It blocks for as long as the prompt takes to render.
    pub(crate) fn render(
        model: &Model,
        turn: &Prepared,
        quoting: Quoting,
        session: Option<&Session>,
    ) -> Result<Self, Error> {
        let TokenMode { backend, codec } = model.token_mode()?;
        let conversation = &turn.request.conversation;
        let render = |conversation: &Conversation| {
            codec.render_with_images(conversation, quoting, backend.image_placeholder())
        };
        let mut without_tools = None;
        if turn.request.tool_choice == ToolChoice::None && !conversation.tools.is_empty() {
            let toolless = Conversation { tools: Vec::new(), ..conversation.clone() };
            // If the template refuses it, the retry keeps the tools.
            without_tools = render(&toolless).ok().map(|rendered| rendered.ids);
        }

        let rendered = render(conversation)?;
        let start = Start::after(&rendered.text, codec.family());
        let Some(session) = session else {
            return Ok(Self { ids: rendered.ids, without_tools, start, place: None });
        };

        let earlier_turns = codec.earlier_turns(&rendered, &turn.tools)?;
        let Continuation { ids, key, opening_len, continued_turns } =
            session.continuation(model.name(), &rendered.ids, &earlier_turns);
        let turns_before =
            conversation.messages.iter().filter(|message| message.role == Role::Assistant).count();
        let place = PlaceInSession {
            key,
            position: Position { tokens_before: ids.len() - opening_len, turns_before },
            extends_stream: (turns_before > 0).then_some(continued_turns == turns_before),
        };
        Ok(Self { ids, without_tools, start, place: Some(place) })
    }
}

impl PlaceInSession {
    /// Keeps the ids of the turn that followed the prompt, and ended with an end token.
    pub(crate) fn remember(self, session: &Session, output: &TokenOutput) {
        let opening = &output.prompt[self.position.tokens_before..];
        if let Some((_end_token, ids)) = output.ids.split_last() {
            session.remember_ids(self.key, self.position, [opening, ids].concat().into());
        }
    }
}
