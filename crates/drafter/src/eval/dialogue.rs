//! The conversations that the model is taken through, turn by turn.

use std::collections::BTreeMap;

use truetoken_codec::{Conversation, Message, Quoting, Start};
use truetoken_dataset::{
    Row, Run,
    prompts::{Mix, Prompt},
};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::Evaluation;
use crate::{Error, error::Result};

/// As `generate` allows a model that thinks.
const LONGEST_ANSWER: usize = 16_384;
/// The room that a prompt must leave in the context, if no length was asked for.
const LEAST_ROOM: usize = 256;

#[derive(Debug)]
pub(super) struct Source {
    pub(super) name: String,
    pub(super) dialogues: Vec<Dialogue>,
}

#[derive(Debug)]
pub(super) struct Dialogue {
    turns: Turns,
    seed: u64,
}

#[derive(Debug)]
enum Turns {
    /// Each follows the model's own last answer.
    Scripted(Prompt),
    /// Each is asked as it was in a run.
    Recorded(Vec<RecordedTurn>),
}

#[derive(Debug)]
struct RecordedTurn {
    conversation: Conversation,
    /// Its length, if it was cut there.
    max_tokens: Option<usize>,
}

/// What the model answers once.
#[derive(Debug)]
pub(super) struct Question {
    pub(super) conversation: Conversation,
    pub(super) ids: Vec<u32>,
    pub(super) start: Start,
    pub(super) seed: u32,
    pub(super) max_tokens: usize,
}

impl Question {
    /// The conversation with the model's answer.
    pub(super) fn answered(&self, answer: Message) -> Conversation {
        let mut conversation = self.conversation.clone();
        conversation.messages.push(answer);
        conversation
    }
}

impl RecordedTurn {
    fn of(row: &Row, run: &Run) -> Result<Self> {
        let conversation = row.conversation();
        let mut conversation = conversation
            .map_err(|reason| Error::read(run.path(), format!("row {:?} is damaged: {reason}", row.id)))?;
        conversation.messages.pop();
        Ok(Self { conversation, max_tokens: row.is_cut().then(|| row.generated_tokens().max(1)) })
    }
}

impl Evaluation {
    /// Adds the conversations of prompt files.
    pub fn add_prompts(&mut self, prompts: &Mix) -> Result<()> {
        for count in prompts.counts() {
            self.source_named(&count.source);
        }
        for (index, prompt) in (0u64..).zip(prompts.prompts()) {
            let prompt = prompt?;
            let seed = xxh3_64_with_seed(&index.to_le_bytes(), self.settings.seed);
            self.source_named(prompt.source())
                .dialogues
                .push(Dialogue { turns: Turns::Scripted(prompt), seed });
        }
        Ok(())
    }

    /// Adds at most this many of a run's conversations, as one source. The seed decides which.
    pub fn add_run(&mut self, run: &Run, most: usize) -> Result<()> {
        let mut chosen = BTreeMap::<u64, Vec<RecordedTurn>>::new();
        for row in run.rows() {
            let row = row?;
            let rank = xxh3_64_with_seed(row.conversation.as_bytes(), self.settings.seed);
            chosen.entry(rank).or_default().push(RecordedTurn::of(&row, run)?);
            if chosen.len() > most {
                chosen.pop_last();
            }
        }
        if chosen.is_empty() && most > 0 {
            return Err(Error::read(run.path(), "it has no rows yet"));
        }
        let dialogues =
            chosen.into_iter().map(|(seed, turns)| Dialogue { turns: Turns::Recorded(turns), seed });
        self.source_named(&run.path().display().to_string()).dialogues.extend(dialogues);
        Ok(())
    }

    /// How many conversations there are.
    pub fn conversations(&self) -> usize {
        self.sources.iter().map(|source| source.dialogues.len()).sum()
    }

    fn source_named(&mut self, name: &str) -> &mut Source {
        let place = self.sources.iter().position(|source| source.name == name).unwrap_or(self.sources.len());
        if place == self.sources.len() {
            self.sources.push(Source { name: name.into(), dialogues: Vec::new() });
        }
        &mut self.sources[place]
    }

    pub(super) fn turns_of(&self, dialogue: &Dialogue) -> usize {
        let turns = match &dialogue.turns {
            Turns::Scripted(prompt) => prompt.turns(),
            Turns::Recorded(turns) => turns.len(),
        };
        self.settings.turns.map_or(turns, |most| turns.min(most.get()))
    }

    /// The question of this `turn`, given the conversation `so_far` with its last answer. `None` if a script cannot
    /// go on from that answer.
    pub(super) fn question(
        &self,
        dialogue: &Dialogue,
        turn: usize,
        so_far: Option<Conversation>,
    ) -> Result<Option<Question>> {
        let (conversation, recorded_limit) = match (&dialogue.turns, so_far) {
            (Turns::Recorded(turns), _) => (Some(turns[turn].conversation.clone()), turns[turn].max_tokens),
            (Turns::Scripted(prompt), _) if turn == 0 => (Some(prompt.opening()), None),
            (Turns::Scripted(prompt), so_far) => {
                (so_far.and_then(|so_far| prompt.continued(so_far, turn)), None)
            }
        };
        let Some(mut conversation) = conversation else { return Ok(None) };
        conversation.thinking = self.settings.thinking.or(conversation.thinking);
        let rendered = self.codec.render(&conversation, Quoting::Guarded)?;
        Ok(Some(Question {
            conversation,
            start: Start::after(&rendered.text, self.codec.family()),
            ids: rendered.ids,
            // Some servers' seeds have 31 bits.
            seed: (xxh3_64_with_seed(&(turn as u64).to_le_bytes(), dialogue.seed) >> 33) as u32,
            max_tokens: self.settings.max_tokens.or(recorded_limit).unwrap_or(LONGEST_ANSWER),
        }))
    }

    /// Whether the question leaves room for an answer in a context of this length.
    pub(super) fn fits(&self, question: &Question, context: usize) -> bool {
        // A larger limit than this is not meant to be reached.
        let room = self.settings.max_tokens.unwrap_or(LEAST_ROOM).min(context / 2);
        question.ids.len() + room < context
    }
}
