//! One turn in token mode. Its attempts share one output, which recovery cuts back or adds markup to.

use std::sync::Arc;

use futures_util::{StreamExt, stream::BoxStream};
use serde_json::json;
use truetoken_codec::{Codec, Faults, Parser, Prompt, Reading, Start, Tokenizer, Tool};

use super::{Backend, Constraint, Job, Sampled};
use crate::{
    Error, ErrorKind, Extras, Output, Request, TokenOutput, Usage,
    driver::{Allowance, Attempt, Attempts, Ending, Remedy, RunawayWatch},
};

pub(crate) struct TokenTurn {
    backend: Arc<dyn Backend>,
    codec: Arc<Codec>,
    tokenizer: Arc<Tokenizer>,
    request: Arc<Request>,
    /// Without the end token, so that it can be continued.
    output: TokenOutput,
    parser: Parser,
    watch: RunawayWatch,
    allowance: Allowance,
    /// What the attempt's finished jobs used.
    usage: Usage,
    /// The job in progress, or none if there is no room for one.
    job: Option<Running>,
    end_id: Option<u32>,
}

struct Running {
    pieces: BoxStream<'static, Result<Sampled, Error>>,
    constraint: Option<Constraint>,
    limit: usize,
    usage: Usage,
}

impl TokenTurn {
    pub(crate) fn begin(
        backend: Arc<dyn Backend>,
        codec: Arc<Codec>,
        request: Arc<Request>,
        prompt: Prompt,
    ) -> Result<Self, Error> {
        if backend.room(prompt.ids.len()) == 0 {
            let message = format!(
                "the prompt has {} tokens, which leaves no room within the model's maximum context length; \
                 shorten the messages",
                prompt.ids.len()
            );
            return Err(Error { kind: ErrorKind::ContextOverflow, ..Error::refused("messages", message) });
        }
        let start = Start::after(&prompt.text, codec.family());
        let mut turn = Self {
            backend,
            tokenizer: Arc::clone(codec.tokenizer()?),
            output: TokenOutput {
                prompt: prompt.ids,
                start,
                ids: Vec::new(),
                chosen: Vec::new(),
                exact: true,
            },
            parser: Parser::new(codec.family(), start, &request.conversation.tools),
            watch: RunawayWatch::default(),
            allowance: Allowance::first(&request),
            usage: Usage::default(),
            job: None,
            end_id: None,
            codec,
            request,
        };
        // Stop strings are ours to find, and only in a stream can we stop the model at one.
        turn.allowance.stream |= !turn.request.stop.is_empty();
        turn.start_job(None);
        Ok(turn)
    }

    fn start_job(&mut self, constraint: Option<Constraint>) {
        let prompt = [self.output.prompt.as_slice(), &self.output.ids].concat();
        let allowed = self.allowance.tokens.map(|tokens| tokens.saturating_sub(self.usage.completion_tokens));
        let limit = self.backend.room(prompt.len()).min(allowed.unwrap_or(usize::MAX));
        let mut sampling = self.request.sampling.filled(self.codec.sampling_defaults());
        sampling.seed = self.allowance.seed;
        let usage = Usage::counted(prompt.len(), 0, None);
        let job = Job {
            prompt,
            max_tokens: limit,
            sampling,
            stop_ids: self.codec.end_ids().into(),
            constraint: constraint.clone(),
            stream: self.allowance.stream,
        };
        self.end_id = None;
        self.job =
            (limit > 0).then(|| Running { pieces: self.backend.generate(job), constraint, limit, usage });
    }

    /// Takes the model's ids, up to the end of the turn. Returns whether it wrote on past that.
    fn take(&mut self, ids: &[u32]) -> Result<bool, Error> {
        for &id in ids {
            if self.end_id.is_some() {
                return Ok(true);
            }
            if self.codec.end_ids().contains(&id) {
                self.end_id = Some(id);
            } else {
                self.append(&[id], true)?;
                self.watch.push(self.tokenizer.bytes(id).unwrap_or_default())?;
            }
        }
        Ok(false)
    }

    fn append(&mut self, ids: &[u32], chosen: bool) -> Result<(), Error> {
        self.output.ids.extend(ids);
        self.output.chosen.resize(self.output.ids.len(), chosen);
        self.parser
            .push_ids(ids, &self.tokenizer)
            .map_err(|error| Error::broken(format!("the upstream sent a wrong id: {error}")))
    }

    fn write_markup(&mut self, markup: &str) -> Result<(), Error> {
        self.append(&self.tokenizer.encode(markup)?, false)
    }

    /// Keeps the first `length` ids of the output, and reads them afresh.
    fn rewind(&mut self, length: usize) -> Result<(), Error> {
        self.output.ids.truncate(length);
        self.output.chosen.truncate(length);
        self.output.exact |= length == 0;
        Ok(self.parser.push_ids(&self.output.ids, &self.tokenizer)?)
    }

    /// Opens a call and, where the tool is settled, writes its header and holds its arguments to the schema.
    fn open_call(&mut self, tool: Option<&Tool>) -> Result<Constraint, Error> {
        let history = self.request.conversation.messages.iter().map(|message| message.tool_calls.len());
        let number = history.sum::<usize>() + self.parser.reading().calls.len();
        self.write_markup(&self.parser.markup_to_call(tool.map(|tool| (tool.name(), number))))?;
        let schema = |tool: &Tool| tool.parameters().cloned().unwrap_or_else(|| json!({"type": "object"}));
        Ok(tool.map_or(Constraint::NotBlank, |tool| Constraint::Json(schema(tool))))
    }

    /// Returns how the attempt ended, unless another job goes on with it.
    fn end_job(&mut self, cut: bool, cached_tokens: Option<usize>) -> Result<Option<Ending>, Error> {
        let Some(job) = self.job.take() else { return Ok(Some(Ending::Length)) };
        let Usage { prompt_tokens, completion_tokens, .. } = job.usage;
        self.usage.add(Usage::counted(prompt_tokens, completion_tokens, cached_tokens));
        if cut || completion_tokens >= job.limit {
            return Ok(Some(Ending::Length));
        }
        // A schema's grammar ends the output with the JSON, so it was not the model that left the call open.
        let call_end = self.parser.markup_to_end_call();
        if matches!(job.constraint, Some(Constraint::Json(_))) && !call_end.is_empty() {
            self.write_markup(call_end)?;
            self.start_job(None);
            return Ok(None);
        }
        Ok(Some(Ending::Stop))
    }
}

impl Attempts for TokenTurn {
    const CONTINUES: bool = true;

    async fn advance(&mut self) -> Result<Option<Ending>, Error> {
        let Some(job) = &mut self.job else { return Ok(Some(Ending::Length)) };
        let (ids, count) = match job.pieces.next().await.ok_or_else(Error::broke_off)? {
            Ok(Sampled::Ids(ids)) => {
                let count = ids.len();
                (ids, count)
            }
            Ok(Sampled::Gap { text, tokens }) => {
                self.output.exact = false;
                (self.tokenizer.encode_text(&text)?, tokens)
            }
            Ok(Sampled::End { cut, cached_tokens }) => return self.end_job(cut, cached_tokens),
            // Servers refuse schemas that their grammar engine lacks a feature for, some without a status.
            Err(Error { kind: ErrorKind::Refused | ErrorKind::Broken, .. })
                if job.constraint.is_some() && job.usage.completion_tokens == 0 =>
            {
                self.start_job(None);
                return Ok(None);
            }
            Err(Error { kind: ErrorKind::ContextOverflow, .. }) if !self.output.ids.is_empty() => {
                self.job = None;
                return Ok(Some(Ending::Length));
            }
            Err(error) => return Err(error),
        };
        job.usage.completion_tokens = job.usage.completion_tokens.saturating_add(count);
        let ran_on = self.take(&ids)?;
        Ok(if self.watch.has_run_away() { Some(Ending::Runaway) } else { ran_on.then_some(Ending::Stop) })
    }

    fn reading(&self) -> &Reading {
        self.parser.reading()
    }

    fn conclude(&mut self, ending: Ending) -> Attempt {
        if let Some(abandoned) = self.job.take() {
            self.usage.add(abandoned.usage);
        }
        let fresh = Parser::new(self.codec.family(), self.output.start, &self.request.conversation.tools);
        let mut output = self.output.clone();
        output.ids.extend(self.end_id);
        output.chosen.resize(output.ids.len(), true);
        Attempt {
            reading: std::mem::replace(&mut self.parser, fresh).finish(ending != Ending::Stop),
            ending,
            usage: Some(std::mem::take(&mut self.usage)),
            output: Output::Tokens(output),
            extras: Extras::default(),
            repairs: Faults::default(),
        }
    }

    fn retry(&mut self, remedy: Remedy, allowance: Allowance) -> Result<(), Error> {
        (self.allowance, self.watch) = (allowance, RunawayWatch::default());
        let constraint = match remedy {
            Remedy::StartOver => {
                self.rewind(0)?;
                None
            }
            Remedy::Answer { .. } => {
                self.rewind(usize::MAX)?;
                if !self.parser.reading().reasoning.is_empty() {
                    self.write_markup(self.parser.markup_to_answer())?;
                }
                Some(Constraint::NotBlank)
            }
            Remedy::Call { from, tool } => {
                self.rewind(from.unwrap_or(usize::MAX))?;
                Some(self.open_call(tool.as_ref())?)
            }
        };
        self.start_job(constraint);
        Ok(())
    }
}
