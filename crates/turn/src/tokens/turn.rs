//! One turn in token mode: runs its jobs, and keeps count of them.

use std::sync::Arc;

use futures_util::{StreamExt, stream::BoxStream};
use truetoken_codec::{Circumstances, Codec, Faults, Reading, Start, ToolCall};

use super::{
    Backend, Job, JobEnd, Logprob, Resumer, Sampled, TurnPrompt,
    output::OutputBuffer,
    room::{Limit, Room, Wish},
    steering::{Steering, Step},
};
use crate::{
    Error, ErrorKind, Extras, Model, Output, Sampling, TokenCounts, Usage,
    driver::{Attempt, AttemptSettings, Attempts, Ending, Prepared, Remedy, RunawayGuard, calls_in_text},
    pool::TokenMode,
};

/// A job that is not streamed cannot be stopped when it loops. So it is asked for a slice of this many tokens at a
/// time, and the next goes on from the server's prefix cache.
const SLICE: usize = 32_768;
/// For a retry that is not streamed, which has already shown that it can go wrong.
const SHORT_SLICE: usize = 2048;

pub(crate) struct TokenTurn {
    backend: Arc<dyn Backend>,
    codec: Arc<Codec>,
    turn: Arc<Prepared>,
    prompt: Vec<u32>,
    /// For [`Remedy::HideTools`], which makes it the prompt.
    prompt_without_tools: Option<Vec<u32>>,
    hides_tools: bool,
    output: OutputBuffer,
    steering: Steering,
    settings: AttemptSettings,
    is_retry: bool,
    guard: RunawayGuard,
    resumer: Resumer,
    /// The job in progress, or none if there is no room for one.
    job: Option<RunningJob>,
    /// What the attempt has taken of the server. Its prompt counts once, however many jobs it has.
    spent: TokenCounts,
    room: Room,
    /// Of the turn's first job, since the later ones find all that it computed.
    cached_tokens: Option<usize>,
}

struct RunningJob {
    pieces: BoxStream<'static, Result<Sampled, Error>>,
    step: Step,
    /// The length of the output when it began.
    began_at: usize,
    limit: Limit,
    sampled: usize,
    logprobs: Vec<Logprob>,
}

impl TokenTurn {
    pub(crate) fn begin(
        TokenMode { backend, codec }: TokenMode,
        model: &Model,
        turn: Arc<Prepared>,
        prompt: TurnPrompt,
        resumer: Resumer,
        recovers: bool,
    ) -> Result<Self, Error> {
        let start = prompt.start;
        let prefill = prefill_ids(&codec, &turn, start)?;
        let prompt_tokens = prompt.ids.len() + prefill.len();
        if backend.room(prompt_tokens) == Some(0) {
            return Err(overflow(prompt_tokens));
        }

        let request = &turn.request;
        let may_reason = model.may_reason(request.conversation.thinking);
        let mut settings = AttemptSettings::first(request);
        // Stop strings are ours to find, and only in a stream can we stop the model at one.
        settings.stream |= !request.stop.is_empty();
        let mut this = Self {
            output: OutputBuffer::new(Arc::clone(&codec), Arc::clone(&turn), start, &prefill)?,
            steering: Steering::new(Arc::clone(&turn), recovers, may_reason && start != Start::Reasoning),
            room: Room::new(Arc::clone(&backend), !turn.images.is_empty()),
            backend,
            codec,
            turn,
            prompt: prompt.ids,
            prompt_without_tools: prompt.without_tools,
            hides_tools: false,
            settings,
            is_retry: false,
            guard: RunawayGuard::default(),
            resumer,
            job: None,
            spent: TokenCounts::default(),
            cached_tokens: None,
        };
        let step = this.steering.first(&mut this.output)?;
        this.start_job(step);
        Ok(this)
    }

    /// The length of a prompt without images, with its prefill.
    pub(crate) fn count_prompt(codec: &Codec, turn: &Prepared, prompt: &TurnPrompt) -> Result<usize, Error> {
        let prefill = prefill_ids(codec, turn, prompt.start)?;
        Ok(prompt.ids.len() + prefill.len())
    }

    /// The length of the prompt with its prefill. Images count only once the server has said how long they are.
    pub(crate) fn prompt_tokens(&self) -> usize {
        self.prompt.len() + self.output.prefill_len + self.room.image_tokens.unwrap_or(0)
    }

    fn start_job(&mut self, step: Step) {
        self.output.reopen();
        let prompt = [self.prompt.as_slice(), self.output.ids()].concat();
        let limit = self.limit(prompt.len(), &step);
        let max_tokens = match limit {
            Limit::Turn(0) => return self.job = None,
            Limit::Turn(tokens) | Limit::Slice(tokens) => Some(tokens),
            Limit::Context => None,
        };
        if self.spent.prompt == 0 {
            self.spent.prompt = prompt.len();
        }
        let request = &self.turn.request;
        let pause = step.pause.as_ref();
        let job = Job {
            prompt,
            images: Arc::clone(&self.turn.images),
            max_tokens,
            sampling: Sampling { seed: self.settings.seed, ..request.sampling.clone() },
            model_sampling: Sampling::from_defaults(self.codec.sampling_defaults()),
            stop_ids: self.codec.end_ids().iter().copied().chain(pause.map(|pause| pause.id)).collect(),
            pause_at: pause.map(|pause| pause.marker.clone()),
            constraint: step.constraint.clone(),
            logprobs: request.logprobs,
            passthrough: request.passthrough.clone(),
            stream: self.settings.stream,
            request_id: request.id.clone(),
            session_key: request.session_key,
            caller: self.turn.caller,
        };
        self.job = Some(RunningJob {
            pieces: self.backend.generate(job),
            step,
            began_at: self.output.ids().len(),
            limit,
            sampled: 0,
            logprobs: Vec::new(),
        });
    }

    fn limit(&self, prompt_len: usize, step: &Step) -> Limit {
        self.room.limit(&Wish {
            prompt_len,
            generated: self.output.generated_len(),
            callers_limit: self.settings.max_tokens.map(|limit| limit.saturating_sub(self.spent.completion)),
            slice: self.slice(step).into_iter().chain(self.steering.budget_slice(&self.output, step)).min(),
        })
    }

    fn slice(&self, step: &Step) -> Option<usize> {
        if self.is_retry && !self.settings.stream {
            // A constraint ends with its slice, so that has room for all that the attempt before wrote.
            let rewritten = if step.constraint.is_some() { self.settings.last_attempt_tokens * 2 } else { 0 };
            return Some(SHORT_SLICE + rewritten);
        }
        let is_unbounded = !self.settings.stream && self.settings.max_tokens.is_none();
        (self.is_retry || is_unbounded).then_some(SLICE)
    }

    /// Takes `count` sampled tokens, which `ids` spell. Returns how the attempt ended, if they ended it.
    fn take(&mut self, ids: &[u32], count: usize) -> Result<Option<Ending>, Error> {
        if let Some(job) = &mut self.job {
            job.sampled = job.sampled.saturating_add(count);
        }
        self.spent.completion = self.spent.completion.saturating_add(count);
        for &id in ids {
            // The server does not know this end token, and lets the model write on.
            if self.output.has_ended() {
                return Ok(Some(Ending::Stop));
            }
            if !self.output.push_sampled(id)? {
                self.guard.push(self.output.tokenizer.bytes(id).unwrap_or_default())?;
            }
        }
        Ok(self.guard.has_run_away().then_some(Ending::Runaway))
    }

    /// Returns how the attempt ended, unless another job goes on with it.
    fn end_job(&mut self, end: JobEnd) -> Result<Option<Ending>, Error> {
        let Some(job) = self.job.take() else { return Ok(Some(Ending::Length)) };
        self.output.add_logprobs(job.logprobs, job.began_at);
        if !self.is_retry {
            self.cached_tokens = self.cached_tokens.or(end.cached_tokens);
        }
        if let (None, Some(with_images)) = (self.room.image_tokens, end.prompt_tokens) {
            self.room.image_tokens = Some(with_images.saturating_sub(self.prompt.len() + job.began_at));
            self.spent.prompt = with_images;
        }

        let has_filled_slice = matches!(job.limit, Limit::Slice(tokens) if job.sampled >= tokens);
        let has_filled_turn = matches!(job.limit, Limit::Turn(tokens) if job.sampled >= tokens);
        if has_filled_turn || (end.cut && !has_filled_slice) {
            return Ok(Some(Ending::Length));
        }
        self.go_on_from(&job.step, job.began_at, has_filled_slice)
    }

    /// Starts the job that follows one which stopped or `was_interrupted`, unless that one ended the turn.
    fn go_on_from(
        &mut self,
        step: &Step,
        began_at: usize,
        was_interrupted: bool,
    ) -> Result<Option<Ending>, Error> {
        let has_progressed = self.output.ids().len() > began_at;
        let next = if was_interrupted && !self.output.has_ended() && !step.has_paused(&self.output) {
            Some(self.steering.after_slice(&mut self.output, has_progressed)?)
        } else if has_progressed {
            self.steering.after_stop(step, &mut self.output)?
        } else {
            None
        };
        let Some(step) = next else { return Ok(Some(Ending::Stop)) };
        self.start_job(step);
        Ok(None)
    }

    /// Goes on after a break, or without what the server refused, where the turn can do without it.
    async fn work_around(&mut self, error: Error) -> Result<Option<Ending>, Error> {
        let Some(job) = self.job.take() else { return Err(error) };
        let is_unstarted = job.sampled == 0;
        let has_output = self.output.generated_len() > 0;
        // Servers refuse schemas that their grammar engine lacks a feature for, some without a status.
        let is_refusal =
            error.kind == ErrorKind::Refused || (error.kind == ErrorKind::Broken && error.quotes_server);
        match error.kind {
            _ if is_refusal && is_unstarted && job.step.constraint.is_some() => {
                self.start_job(self.steering.step(&self.output, None));
            }
            _ if self.resumer.is_break(&error, has_output) => return self.resume(job, error).await,
            ErrorKind::ContextOverflow if self.room.lower_after(job.limit) => self.start_job(job.step),
            ErrorKind::ContextOverflow if has_output => return Ok(Some(Ending::Length)),
            _ => return Err(error),
        }
        Ok(None)
    }

    /// Continues from the ids that arrived before the server broke off.
    async fn resume(&mut self, job: RunningJob, error: Error) -> Result<Option<Ending>, Error> {
        let RunningJob { pieces, step, began_at, logprobs, .. } = job;
        drop(pieces);
        self.output.add_logprobs(logprobs, began_at);
        let has_progressed = self.output.ids().len() > began_at || self.output.has_ended();
        // A constraint's own end is followed by another job, and the model's by none.
        if !self.output.has_ended() || step.constraint.is_some() {
            self.resumer.wait(error, has_progressed).await?;
        }
        if has_progressed {
            return self.go_on_from(&step, began_at, true);
        }
        self.start_job(step);
        Ok(None)
    }

    fn usage(&self, reading: &Reading) -> Usage {
        let mut usage =
            Usage::new(TokenCounts { prompt: self.prompt_tokens(), completion: self.output.generated_len() });
        if let Some(count) = self.cached_tokens {
            usage.set_cached_tokens(count.min(usage.prompt_tokens));
        }
        // A call that ends the reasoning is no part of it.
        let first_call = reading.calls.first().map_or(usize::MAX, |call| call.restart_at);
        let reasoning_tokens = if reading.reasoning.is_empty() { 0 } else { self.output.reasoning_tokens() };
        usage.set_reasoning_tokens(reasoning_tokens.min(first_call));
        usage
    }
}

impl Attempts for TokenTurn {
    async fn advance(&mut self) -> Result<Option<Ending>, Error> {
        let Some(job) = &mut self.job else { return Ok(Some(Ending::Length)) };
        match job.pieces.next().await.ok_or_else(Error::broke_off)? {
            Ok(Sampled::Ids(ids)) => self.take(&ids, ids.len()),
            Ok(Sampled::EndToken(id)) if self.output.tokenizer.is_marker(id) => {
                self.output.end_with(id);
                self.take(&[], 1)
            }
            Ok(Sampled::EndToken(id)) => self.take(&[id], 1),
            Ok(Sampled::Gap { text, tokens }) => {
                let ids = self.output.encode_gap(&text, tokens)?;
                self.take(&ids, tokens)
            }
            Ok(Sampled::Logprobs(logprobs)) => {
                job.logprobs.extend(logprobs);
                Ok(None)
            }
            Ok(Sampled::Drafts(drafts)) => {
                self.output.drafts.add(&drafts);
                Ok(None)
            }
            Ok(Sampled::End(end)) => self.end_job(end),
            Err(error) => self.work_around(error).await,
        }
    }

    fn reading(&self) -> &Reading {
        self.output.parser().reading()
    }

    fn calls(&self) -> impl Iterator<Item = &ToolCall> {
        calls_in_text(self.output.parser())
    }

    fn output(&self) -> Output {
        Output::Tokens(self.output.to_record(&[]))
    }

    fn tokens_spent(&self) -> TokenCounts {
        self.spent
    }

    fn resumes(&self) -> u32 {
        self.resumer.resumes()
    }

    fn conclude(&mut self, ending: Ending) -> Attempt {
        if let Some(abandoned) = self.job.take() {
            self.output.add_logprobs(abandoned.logprobs, abandoned.began_at);
        }
        let reading = self.output.finish_reading(ending != Ending::Stop);
        let mut extras = Extras::default();
        if let Some(top_count) = self.turn.request.logprobs {
            extras.choice.insert("logprobs".into(), self.output.logprobs_json(top_count));
        }
        Attempt {
            usage: Some(self.usage(&reading)),
            discarded: Vec::new(),
            output: Output::Tokens(self.output.to_record(&self.prompt)),
            hid_tools: self.hides_tools,
            reading,
            ending,
            extras,
            repairs: Faults::default(),
            defects: Faults::default(),
        }
    }

    fn retry(&mut self, remedy: Remedy, settings: AttemptSettings) -> Result<(), Error> {
        self.settings = settings;
        self.is_retry = true;
        self.guard = RunawayGuard::default();
        self.spent = TokenCounts::default();
        if let Some(prompt) = self.prompt_without_tools.take_if(|_| remedy == Remedy::HideTools) {
            self.prompt = prompt;
            self.hides_tools = true;
            self.cached_tokens = None;
        }
        let step = self.steering.retry(&remedy, &mut self.output)?;
        self.start_job(step);
        Ok(())
    }
}

/// The caller's start of the turn, as the model would have written it.
fn prefill_ids(codec: &Codec, turn: &Prepared, start: Start) -> Result<Vec<u32>, Error> {
    let Some(prefill) = &turn.prefill else { return Ok(Vec::new()) };
    let mut prefill = prefill.clone();
    // Empty reasoning says that the text is the answer, and not reasoning that a server left in the content.
    prefill.reasoning.get_or_insert_default();
    let circumstances = Circumstances { start, stopped: false, earlier_calls: turn.earlier_calls() };
    let mut ids = codec.rebuild(&prefill, circumstances)?;
    ids.pop_if(|id| codec.end_ids().contains(id));
    Ok(ids)
}

fn overflow(prompt_tokens: usize) -> Error {
    let message = format!(
        "the prompt has {prompt_tokens} tokens, which leaves no room within the model's maximum context length; \
         shorten the messages"
    );
    Error { kind: ErrorKind::ContextOverflow, ..Error::refused("messages", message) }
}
