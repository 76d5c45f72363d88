//! Evaluation on a server that speculates in any way, from the counts that it reports.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use truetoken_turn::{
    Connection, DraftCounts, Driver, ErrorKind, Mode, Output, Policy, Record, Replica, Request, Sampling,
    Server,
};

use super::{
    Evaluation, Report,
    answer::{Answer, Trial},
    dialogue::{Dialogue, Question},
};
use crate::{Error, error::Result};

impl Evaluation {
    /// Has a vLLM, SGLang or llama.cpp server hold the conversations, and calls `progress` after each. The
    /// connection must be in token mode.
    pub async fn on_server(&self, connection: Connection, mut progress: impl FnMut()) -> Result<Report> {
        let connection = Arc::new(connection);
        let (Some(server), Some(model), Mode::Tokens) =
            (connection.server(), connection.model(), connection.mode())
        else {
            return Err(Error::Refused("only a server in token mode can report on its drafts".into()));
        };
        let driver = &Driver::new(Replica::fixed(Arc::clone(&connection)).into(), Policy::without_recovery());
        let context = model.listed().context.unwrap_or(usize::MAX);
        // A server's counters do not tell one request from another, so the sources take turns.
        let mut trials = Vec::new();
        for source in &self.sources {
            let mut trial = Trial::new(&source.name);
            let before = read_counters(server).await?;
            let mut conversations = stream::iter(&source.dialogues)
                .map(|dialogue| self.converse_on_server(driver, dialogue, context))
                .buffer_unordered(self.settings.concurrency.get());
            while let Some(conversation) = conversations.next().await {
                trial.merge(conversation?);
                progress();
            }
            let after = read_counters(server).await?;
            trial.tally.add(&after.since(&before).ok_or_else(counters_fell)?);
            trials.push(trial);
        }
        // An answer of three tokens has had a pass with room for a draft.
        let had_room = trials.iter().flat_map(|trial| &trial.answers).any(|answer| answer.ids.len() > 2);
        if had_room && trials.iter().all(|trial| trial.tally.passes == 0) {
            return Err(not_speculating(server));
        }
        self.report(Some(server.endpoint.to_string()), &trials)
    }

    async fn converse_on_server(
        &self,
        driver: &Driver,
        dialogue: &Dialogue,
        context: usize,
    ) -> Result<Trial<'_>> {
        let mut trial = Trial::default();
        let mut so_far = None;
        for turn in 0..self.turns_of(dialogue) {
            let Some(question) = self.question(dialogue, turn, so_far.take())? else {
                trial.left_out.off_script += 1;
                continue;
            };
            let Some(record) = self.ask_server(driver, &question, context).await? else {
                trial.left_out.too_long += 1;
                continue;
            };
            let Output::Tokens(output) = record.output else {
                return Err(Error::Refused(
                    "a prompt needs chat mode, as for tools without a known markup; leave such prompts out"
                        .into(),
                ));
            };
            so_far = Some(question.answered(record.message));
            trial.tally.add(&output.drafts);
            trial.answers.push(Answer { question, ids: output.ids, origins: Vec::new() });
        }
        Ok(trial)
    }

    /// `None` if the question is too long for the model.
    async fn ask_server(
        &self,
        driver: &Driver,
        question: &Question,
        context: usize,
    ) -> Result<Option<Record>> {
        if !self.fits(question, context) {
            return Ok(None);
        }
        let mut sampling = Sampling::default();
        sampling.temperature = Some(self.settings.temperature);
        sampling.seed = Some(question.seed.into());
        let mut request = Request::default();
        request.conversation = question.conversation.clone();
        request.max_tokens = Some(question.max_tokens);
        // Filled, so that the model's own settings do not apply.
        request.sampling = sampling.filled(&Default::default());
        match driver.complete(request).await {
            Err(error) if error.kind == ErrorKind::ContextOverflow => Ok(None),
            record => Ok(Some(record?)),
        }
    }
}

/// The server's counts so far. They stay at zero where it counts in each reply.
async fn read_counters(server: &Server) -> Result<DraftCounts> {
    if !server.capabilities().draft_counters {
        return Ok(DraftCounts::default());
    }
    server.draft_counters().await?.ok_or_else(|| not_speculating(server))
}

fn counters_fell() -> Error {
    Error::Refused(
        "the upstream's counters fell, so it restarted or is several servers; give one server's URL".into(),
    )
}

fn not_speculating(server: &Server) -> Error {
    let mut message = String::from("the upstream reports no drafts; launch it with speculative decoding");
    if let Some(flags) = server.dialect.drafter_flags() {
        message += &format!(", such as by {flags}");
    }
    Error::Refused(message)
}
