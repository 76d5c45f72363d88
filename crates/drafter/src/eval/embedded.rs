//! Evaluation on the embedded engine, which shows every draft and can be timed without them.

use std::{path::Path, time::Instant};

use truetoken_codec::{Message, Parser, Role};
use truetoken_engine::{Engine, Event, Options, Request, Sampling, Speculation};
use truetoken_turn::DraftCounts;

use super::{
    Evaluation, Report,
    answer::{Answer, Origin, TimedPair, Timing, Trial},
    dialogue::{Dialogue, Question},
    repetition::Repetition,
};
use crate::error::Result;

/// Separate engines, so that none pays for another's drafts or finds its prompts in the cache.
struct Engines {
    /// The drafter alone, as a server would run it. Without one, acceptance is that of `served`.
    drafter: Option<Engine>,
    /// As `serve` runs.
    served: Engine,
    /// Absent if nothing is timed.
    plain: Option<Engine>,
}

/// One engine's answer.
struct Decoded {
    ids: Vec<u32>,
    origins: Vec<Origin>,
    tally: DraftCounts,
    timing: Timing,
}

impl Evaluation {
    /// Holds the conversations one at a time with the model in `folder`, and calls `progress` after each.
    ///
    /// It blocks, and must not be called from async code.
    pub fn on_engine(&self, folder: &Path, mut progress: impl FnMut()) -> Result<Report> {
        let engines = Engines {
            drafter: self.drafter.as_ref().map(|_| self.engine(folder, Speculation::Fixed)).transpose()?,
            served: self.engine(folder, Speculation::Adaptive)?,
            plain: (self.settings.timed > 0).then(|| self.engine(folder, Speculation::Off)).transpose()?,
        };
        let chain =
            if self.drafter.is_some() { self.settings.draft_tokens } else { Options::MAX_DRAFT_TOKENS };
        let mut trials = Vec::new();
        for source in &self.sources {
            let mut trial = Trial { tally: DraftCounts::for_chains_of(chain), ..Trial::new(&source.name) };
            for dialogue in &source.dialogues {
                self.converse_on_engine(&engines, dialogue, &mut trial)?;
                progress();
            }
            trials.push(trial);
        }
        self.report(None, &trials)
    }

    fn engine(&self, folder: &Path, speculation: Speculation) -> Result<Engine> {
        let options = Options {
            threads: self.settings.threads,
            speculation,
            drafter: self.drafter.as_ref().map(|drafter| drafter.folder.clone()),
            draft_tokens: self.settings.draft_tokens,
            ..Default::default()
        };
        Ok(Engine::load(folder, options)?)
    }

    fn converse_on_engine(&self, engines: &Engines, dialogue: &Dialogue, trial: &mut Trial) -> Result<()> {
        let mut so_far = None;
        for turn in 0..self.turns_of(dialogue) {
            let Some(question) = self.question(dialogue, turn, so_far.take())? else {
                trial.left_out.off_script += 1;
                continue;
            };
            if !self.fits(&question, engines.served.context_length()) {
                trial.left_out.too_long += 1;
                continue;
            }
            let Decoded { ids, origins, tally, .. } = self.answer(engines, &question, &mut trial.races)?;
            so_far = Some(question.answered(self.message(&question, &ids)?));
            trial.tally.add(&tally);
            trial.answers.push(Answer { question, ids, origins });
        }
        Ok(())
    }

    /// The answer whose acceptance counts. It is also timed, if the source's `races` are still too few.
    fn answer(&self, engines: &Engines, question: &Question, races: &mut Vec<TimedPair>) -> Result<Decoded> {
        let Some(plain) = engines.plain.as_ref().filter(|_| races.len() < self.settings.timed) else {
            return self.decode(engines.drafter.as_ref().unwrap_or(&engines.served), question);
        };
        // They take turns to go first, so that a change in the machine's load falls on both.
        let plain_before = races.len().is_multiple_of(2).then(|| self.decode(plain, question)).transpose()?;
        let served = self.decode(&engines.served, question)?;
        let plain = plain_before.map_or_else(|| self.decode(plain, question), Ok)?;
        let alone = engines.drafter.as_ref().map(|engine| self.decode(engine, question)).transpose()?;
        let is_identical =
            served.ids == plain.ids && alone.as_ref().is_none_or(|alone| alone.ids == plain.ids);
        races.push(TimedPair { drafted: served.timing, plain: plain.timing, is_identical });
        Ok(alone.unwrap_or(served))
    }

    fn decode(&self, engine: &Engine, question: &Question) -> Result<Decoded> {
        let temperature = self.settings.temperature as f32;
        let request = Request {
            prompt: question.ids.clone(),
            max_tokens: question.max_tokens,
            sampling: Sampling { temperature, seed: question.seed.into(), ..Default::default() },
            stop_ids: self.codec.end_ids().into(),
            report_drafts: true,
            ..Default::default()
        };
        let mut ids = Vec::new();
        let mut origins = Vec::new();
        let mut tally = DraftCounts::default();
        let mut timing = Timing::default();
        let mut repetition = Repetition::default();
        let started = Instant::now();
        let mut generation = engine.generate(request)?;
        'answer: loop {
            match generation.blocking_next().ok_or(truetoken_engine::Error::Stopped)? {
                Event::Drafted { drafts, accepted } => {
                    tally.count(1, accepted);
                    origins.resize(ids.len() + accepted, Origin::Accepted);
                    origins.extend(drafts.get(accepted).copied().map(Origin::Corrected));
                }
                Event::Tokens(more) => {
                    timing.note(more.len(), started.elapsed());
                    origins.resize(ids.len() + more.len(), Origin::Undrafted);
                    for id in more {
                        ids.push(id);
                        repetition.note(&ids);
                        // A small model would go on until the context is full.
                        if repetition.is_looping() && self.settings.max_tokens.is_none() {
                            break 'answer;
                        }
                    }
                }
                Event::Finished { .. } => break,
                _ => {}
            }
        }
        origins.truncate(ids.len());
        Ok(Decoded { ids, origins, tally, timing })
    }

    /// The answer as the next turn's history has it.
    fn message(&self, question: &Question, ids: &[u32]) -> Result<Message> {
        let tokenizer = self.codec.tokenizer()?;
        let ends = self.codec.end_ids();
        // A model's head may be wider than its vocabulary.
        let text: Vec<u32> =
            ids.iter().copied().filter(|id| !ends.contains(id) && tokenizer.bytes(*id).is_some()).collect();
        let mut parser =
            Parser::new(self.codec.family(), question.start, &question.conversation.declared_tools());
        parser.push_ids(&text, tokenizer)?;
        let reading = parser.finish(!ids.last().is_some_and(|id| ends.contains(id)));

        let mut message = Message::new(Role::Assistant, &reading.content);
        message.tool_calls = reading.sound_calls().cloned().collect();
        for (index, call) in message.tool_calls.iter_mut().enumerate().filter(|(_, call)| call.id.is_empty())
        {
            call.id = format!("call_{}_{index}", question.conversation.messages.len());
        }
        message.reasoning = Some(reading.reasoning).filter(|reasoning| !reasoning.is_empty());
        Ok(message)
    }
}
