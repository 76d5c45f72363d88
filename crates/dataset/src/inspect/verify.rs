//! Checks that a row's ids are those of its messages.

use truetoken_codec::{Codec, Conversation, Message, Prompt, Quoting, Start, Tokenizer};

use crate::{Error, Manifest, Row, output::Output};

pub(super) struct Verifier<'a> {
    codec: &'a Codec,
    tokenizer: &'a Tokenizer,
    /// Whether rendering today gives the prompt of the day on which the row was made.
    prompts_repeat: bool,
}

impl<'a> Verifier<'a> {
    pub(super) fn new(codec: &'a Codec, manifest: &Manifest) -> Result<Self, Error> {
        let prints_date = codec.template_source().contains("strftime_now");
        let (_, template_sha256) = codec.fingerprints();
        let prompts_repeat = template_sha256 == manifest.template_sha256 && !prints_date;
        Ok(Self { codec, tokenizer: codec.tokenizer()?, prompts_repeat })
    }

    pub(super) fn check(&self, row: &Row) -> Result<(), String> {
        if let Some(id) = row.input_ids.iter().find(|&&id| self.tokenizer.bytes(id).is_none()) {
            return Err(format!("the id {id} is not in the vocabulary"));
        }
        let mut conversation = row.conversation()?;
        let turn = conversation.messages.pop().ok_or("it has no messages")?;
        let first_chosen = row.loss_mask.iter().position(|&bit| bit == 1).unwrap_or(row.loss_mask.len());
        let prompt = self.prompt_of(&conversation, row)?;
        let mut output_start = first_chosen;
        if self.prompts_repeat {
            output_start = self.length_in(row, &prompt, &conversation)?;
        }
        if first_chosen < output_start {
            return Err(format!("its mask is 1 at token {first_chosen}, inside the prompt"));
        }
        // A defective row already says what is wrong with its output.
        if row.is_broken() {
            return Ok(());
        }

        let ids = &row.input_ids[output_start..];
        if first_chosen == row.loss_mask.len() {
            return Err("its mask is all 0".into());
        }
        if !row.is_cut() && !ids.last().is_some_and(|id| self.codec.end_ids().contains(id)) {
            return Err("it stopped, but its last token does not end a turn".into());
        }
        let start = Start::after(&prompt.text, self.codec.family());
        let output = Output::read(self.codec, start, &conversation.tools, ids, row.is_cut());
        let said = output.map_err(|error| error.to_string())?.message;
        if !say_the_same(&said, &turn) {
            return Err("its output's ids do not spell its last message".into());
        }
        Ok(())
    }

    /// The prompt under the quoting that the row was made with. A gateway may have been told to take quoted markers
    /// for real ones.
    fn prompt_of(&self, conversation: &Conversation, row: &Row) -> Result<Prompt, String> {
        match self.codec.render(conversation, Quoting::Guarded) {
            Ok(prompt) if self.length_in(row, &prompt, conversation).is_ok() => Ok(prompt),
            _ => self.codec.render(conversation, Quoting::Reference).map_err(|error| error.to_string()),
        }
    }

    /// The length of the prompt in the row, whose earlier turns may stand as they were sampled.
    fn length_in(&self, row: &Row, prompt: &Prompt, conversation: &Conversation) -> Result<usize, String> {
        let tools = conversation.declared_tools();
        let turns = self.codec.earlier_turns(prompt, &tools).map_err(|error| error.to_string())?;
        turns
            .length_in(&row.input_ids)
            .map_err(|place| format!("its prompt departs from the rendered messages at token {place}"))
    }
}

fn say_the_same(a: &Message, b: &Message) -> bool {
    a.text().trim() == b.text().trim() && reasoning(a) == reasoning(b) && arguments(a).eq(arguments(b))
}

fn reasoning(message: &Message) -> &str {
    message.reasoning.as_deref().unwrap_or_default().trim()
}

fn arguments(message: &Message) -> impl Iterator<Item = &String> {
    message.tool_calls.iter().map(|call| &call.arguments)
}
