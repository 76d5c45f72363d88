//! Evaluation on a server that was launched with the drafter, from the counts that it reports.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use truetoken_turn::{
    Connection, DraftCounts, Driver, Mode, Output, Policy, Replica, Request, Sampling, Server, TokenOutput,
};

use super::{
    Evaluation, Question, Report,
    answer::{Answer, Trial},
};
use crate::{Error, error::Result};

impl Evaluation {
    /// Has a vLLM, SGLang or llama.cpp server answer the prompts, and calls `progress` after each. The
    /// connection must be in token mode.
    pub async fn on_server(&self, connection: Connection, mut progress: impl FnMut()) -> Result<Report> {
        let connection = Arc::new(connection);
        let (Some(server), Some(model), Mode::Tokens) =
            (connection.server(), connection.model(), connection.mode())
        else {
            return Err(Error::Refused("only a server in token mode can report on a drafter".into()));
        };
        let driver = &Driver::new(Replica::fixed(Arc::clone(&connection)).into(), Policy::without_recovery());
        let context = model.listed().context.unwrap_or(usize::MAX);
        // A server's counters do not tell one request from another, so the sources take turns.
        let mut trials = Vec::new();
        for (source, questions) in &self.sources {
            let mut trial =
                Trial { source, answers: Vec::new(), tally: DraftCounts::default(), races: Vec::new() };
            let before = read_counters(server).await?;
            let mut replies = stream::iter(self.fitting(questions, context))
                .map(|question| async move { (question, self.ask_server(driver, question).await) })
                .buffer_unordered(self.settings.concurrency.get());
            while let Some((question, output)) = replies.next().await {
                let output = output?;
                trial.tally.add(&output.drafts);
                trial.answers.push(Answer { question, ids: output.ids, origins: Vec::new() });
                progress();
            }
            let after = read_counters(server).await?;
            trial.tally.add(&after.since(&before).ok_or_else(counters_fell)?);
            // An answer of three tokens has had a pass with room for a draft.
            if trial.tally.passes == 0 && trial.answers.iter().any(|answer| answer.ids.len() > 2) {
                return Err(not_speculating(server));
            }
            trials.push(trial);
        }
        self.report(Some(server.endpoint.to_string()), &trials)
    }

    async fn ask_server(&self, driver: &Driver, question: &Question) -> Result<TokenOutput> {
        let mut sampling = Sampling::default();
        sampling.temperature = Some(self.settings.temperature);
        sampling.seed = Some(question.seed.into());
        let mut request = Request::default();
        request.conversation = question.conversation.clone();
        request.max_tokens = Some(self.settings.max_tokens);
        // Filled, so that the model's own settings do not apply.
        request.sampling = sampling.filled(&Default::default());
        match driver.complete(request).await?.output {
            Output::Tokens(output) => Ok(output),
            Output::Chat(_) => Err(Error::Refused(
                "a prompt has tools, and the model has no known markup for calls; leave such prompts out"
                    .into(),
            )),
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
    let mut message = String::from("the upstream reports no drafts; launch it with the drafter");
    if let Some(flags) = server.dialect.drafter_flags() {
        message += &format!(", using {flags}");
    }
    Error::Refused(message)
}
