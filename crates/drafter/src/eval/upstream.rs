//! Evaluation on a server that was launched with the drafter, from the counts that it reports.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};
use truetoken_turn::{Connection, Driver, Mode, Output, Policy, Replica, Request, Sampling, Server};

use super::{
    Evaluation, Question, Report,
    answer::{Answer, Tally, Trial},
};
use crate::{Error, error::Result};

/// No server drafts longer chains, so a position past this is not a position.
const MAX_POSITIONS: usize = 256;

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
        // SGLang reports on each request. The others have counters, so the sources take turns.
        let counters = async || match server.dialect.name() {
            "sglang" => Ok(Tally::default()),
            _ => read_counters(server).await,
        };
        let mut trials = Vec::new();
        for (source, questions) in &self.sources {
            let mut trial = Trial { source, answers: Vec::new(), tally: Tally::default(), races: Vec::new() };
            let before = counters().await?;
            let ask = async |question| match server.dialect.name() {
                "sglang" => self.ask_sglang(server, question, context).await,
                _ => Ok((self.ask_driver(driver, question).await?, Tally::default())),
            };
            let mut replies = stream::iter(self.fitting(questions, context).map(ask))
                .buffer_unordered(self.settings.concurrency.get());
            while let Some((answer, tally)) = replies.next().await.transpose()? {
                trial.answers.push(answer);
                trial.tally.add(&tally);
                progress();
            }
            trial.tally.add(&since(before, counters().await?)?);
            // An answer of three tokens has had a pass with room for a draft.
            if trial.tally.passes == 0 && trial.answers.iter().any(|answer| answer.ids.len() > 2) {
                return Err(not_speculating(server));
            }
            trials.push(trial);
        }
        self.report(Some(server.endpoint.to_string()), &trials)
    }

    async fn ask_driver<'a>(&self, driver: &Driver, question: &'a Question) -> Result<Answer<'a>> {
        let mut sampling = Sampling::default();
        (sampling.temperature, sampling.seed) = (Some(self.settings.temperature), Some(question.seed.into()));
        let mut request = Request::default();
        request.conversation = question.conversation.clone();
        request.max_tokens = Some(self.settings.max_tokens);
        // Filled, so that the model's own settings do not apply.
        request.sampling = sampling.filled(&Default::default());
        match driver.complete(request).await?.output {
            Output::Tokens(output) => Ok(Answer { question, ids: output.ids, origins: Vec::new() }),
            Output::Chat(_) => Err(Error::Refused(
                "a prompt has tools, and the model has no known markup for calls; leave such prompts out"
                    .into(),
            )),
        }
    }

    async fn ask_sglang<'a>(
        &self,
        server: &Server,
        question: &'a Question,
        context: usize,
    ) -> Result<(Answer<'a>, Tally)> {
        let settings = json!({
            "temperature": self.settings.temperature, "top_p": 1.0, "top_k": -1, "sampling_seed": question.seed,
            "max_new_tokens": self.settings.max_tokens.min(context / 2), "stop_token_ids": self.codec.end_ids(),
        });
        let body = json!({"input_ids": question.ids, "sampling_params": settings});
        let reply: SglangReply = crate::extract::post(&server.endpoint, "/generate", &body)
            .await?
            .map_err(|reason| Error::Refused(format!("the upstream did not answer a prompt: {reason}")))?;
        Ok((Answer { question, ids: reply.output_ids, origins: Vec::new() }, sglang_tally(&reply.meta_info)))
    }
}

#[derive(Deserialize)]
struct SglangReply {
    output_ids: Vec<u32>,
    meta_info: Value,
}

/// Each count is looked up under its name in SGLang 1.0, and then in 0.5.
fn sglang_tally(meta: &Value) -> Tally {
    let field = |new, old| meta.get(new).unwrap_or(&meta[old]);
    let passes = meta["spec_verify_ct"].as_u64().unwrap_or(0);
    let accepted = field("spec_num_correct_drafts", "spec_accept_token_num").as_u64().unwrap_or(0);
    let drafted = field("spec_num_proposed_drafts", "spec_draft_token_num").as_u64().unwrap_or(0);
    // How many passes accepted no draft, one draft, and so on.
    let histogram = field("spec_correct_drafts_histogram", "spec_accept_histogram").as_array();
    let by_position = histogram.map(|histogram| {
        let mut tally = Tally::for_chains_of(MAX_POSITIONS.min((drafted / passes.max(1)) as usize));
        for (accepted, passes) in (0..MAX_POSITIONS).zip(histogram) {
            tally.count(passes.as_u64().unwrap_or(0), accepted);
        }
        tally.by_position
    });
    Tally { passes, accepted, by_position: by_position.unwrap_or_default() }
}

/// Sums the counters that vLLM has for each of its engines, and newer builds of llama.cpp under their own prefix.
async fn read_counters(server: &Server) -> Result<Tally> {
    let endpoint = &server.endpoint;
    let response = endpoint.send(endpoint.request(Method::GET, "/metrics")).await?;
    let text = match response.error_for_status() {
        Ok(response) => response.text().await,
        Err(error) => Err(error),
    };
    let text = text.map_err(|error| {
        Error::Refused(format!(
            "the upstream's /metrics cannot be read ({}); vLLM has it unless --disable-log-stats is given, and \
             llama.cpp with --metrics",
            error.without_url()
        ))
    })?;

    let (mut tally, mut has_counters) = (Tally::default(), false);
    for (name, position, count) in text.lines().filter_map(sample) {
        has_counters = true;
        tally.add(&match (name, position) {
            ("drafts", _) => Tally { passes: count, ..Tally::default() },
            ("accepted_tokens", _) => Tally { accepted: count, ..Tally::default() },
            ("accepted_tokens_per_pos", Some(position @ ..MAX_POSITIONS)) => {
                let mut tally = Tally::for_chains_of(position + 1);
                tally.by_position[position] = count;
                tally
            }
            _ => continue,
        });
    }
    if has_counters { Ok(tally) } else { Err(not_speculating(server)) }
}

/// Reads a line such as `vllm:spec_decode_num_accepted_tokens_per_pos_total{engine="0",position="2"} 49.0`.
fn sample(line: &str) -> Option<(&str, Option<usize>, u64)> {
    let (_, rest) = line.split_once(":spec_decode_num_").filter(|_| !line.starts_with('#'))?;
    let (name, rest) = rest.split_once("_total")?;
    let (labels, value) = rest.rsplit_once('}').unwrap_or(("", rest));
    let position =
        labels.split_once("position=\"").and_then(|(_, rest)| rest.split('"').next()?.parse().ok());
    Some((name, position, value.split_whitespace().next()?.parse::<f64>().ok()? as u64))
}

fn since(before: Tally, mut after: Tally) -> Result<Tally> {
    let totals = [(&mut after.passes, before.passes), (&mut after.accepted, before.accepted)];
    for (count, earlier) in totals.into_iter().chain(after.by_position.iter_mut().zip(before.by_position)) {
        *count = count.checked_sub(earlier).ok_or_else(|| {
            let reason =
                "the upstream's counters fell, so it restarted or is several servers; give one server's URL";
            Error::Refused(reason.into())
        })?;
    }
    Ok(after)
}

fn not_speculating(server: &Server) -> Error {
    let flag = match server.dialect.name() {
        "sglang" => "--speculative-algorithm EAGLE3 and --speculative-draft-model-path",
        "llama.cpp" => "--model-draft, in a build whose /metrics counts drafts",
        _ => "--speculative-config",
    };
    Error::Refused(format!("the upstream reports no drafts; launch it with the drafter, using {flag}"))
}
