//! One turn in token mode. Its attempts share one output, which recovery cuts back or adds markup to.

use std::sync::Arc;

use futures_util::{StreamExt, stream::BoxStream};
use truetoken_codec::{Codec, Faults, Guide, Parser, Prompt, Reading, Start, Tokenizer, Tool, ToolCall};

use super::{Backend, Constraint, Job, Sampled};
use crate::{
    Error, ErrorKind, Extras, Output, Request, TokenOutput, Usage,
    driver::{Allowance, Attempt, Attempts, Ending, Remedy, RunawayWatch, calls_in_text},
};

/// The limit on a turn when neither the caller nor the server gives one.
const FALLBACK_LIMIT: usize = 32_768;

pub(crate) struct TokenTurn {
    backend: Arc<dyn Backend>,
    codec: Arc<Codec>,
    tokenizer: Arc<Tokenizer>,
    request: Arc<Request>,
    /// Whether to hold the arguments of strict tools and forced calls to their schema.
    constrains: bool,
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
    /// The length of the output when it began.
    began_at: usize,
    limit: usize,
    usage: Usage,
}

impl TokenTurn {
    pub(crate) fn begin(
        backend: Arc<dyn Backend>,
        codec: Arc<Codec>,
        request: Arc<Request>,
        prompt: Prompt,
        constrains: bool,
    ) -> Result<Self, Error> {
        if backend.room(prompt.ids.len()) == Some(0) {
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
            constrains,
        };
        // Stop strings are ours to find, and only in a stream can we stop the model at one.
        turn.allowance.stream |= !turn.request.stop.is_empty();
        // With no reasoning to wait for, anything before a forced call would be wasted.
        let request = Arc::clone(&turn.request);
        let calls_at_once =
            constrains && request.requires_call() && request.conversation.thinking == Some(false);
        let constraint = match calls_at_once && start != Start::Reasoning {
            true => Some(turn.open_call(request.only_tool())?),
            false => None,
        };
        turn.start_job(constraint);
        Ok(turn)
    }

    fn start_job(&mut self, constraint: Option<Constraint>) {
        let prompt = [self.output.prompt.as_slice(), &self.output.ids].concat();
        let allowed = self.allowance.tokens.map(|tokens| tokens.saturating_sub(self.usage.completion_tokens));
        let limits = allowed.into_iter().chain(self.backend.room(prompt.len()));
        let limit = limits.min().unwrap_or(FALLBACK_LIMIT.saturating_sub(self.output.ids.len()));
        let mut sampling = self.request.sampling.filled(self.codec.sampling_defaults());
        sampling.seed = self.allowance.seed;
        let is_guided = matches!(constraint, Some(Constraint::Json(_) | Constraint::Grammar(_)));
        let pause = self.pause().filter(|_| !is_guided && self.parser.open_call().is_none());
        let usage = Usage::counted(prompt.len(), 0, None);
        let job = Job {
            prompt,
            max_tokens: limit,
            sampling,
            stop_ids: self.codec.end_ids().iter().copied().chain(pause.map(|(_, id)| id)).collect(),
            pause_at: pause.map(|(marker, _)| marker),
            constraint: constraint.clone(),
            stream: self.allowance.stream,
            request_id: self.request.id.clone(),
        };
        self.end_id = None;
        let began_at = self.output.ids.len();
        self.job = (limit > 0).then(|| Running {
            pieces: self.backend.generate(job),
            constraint,
            began_at,
            limit,
            usage,
        });
    }

    /// The marker, and its id, at which to pause so that a call's arguments can be held to their schema.
    fn pause(&self) -> Option<(&'static str, u32)> {
        let is_wanted = self.request.conversation.tools.iter().any(|tool| self.must_fit(tool));
        let marker = self.parser.marker_before_arguments().filter(|_| is_wanted)?;
        Some((marker, self.tokenizer.marker_id(marker)?))
    }

    fn must_fit(&self, tool: &Tool) -> bool {
        self.constrains && self.request.allows_calls() && (tool.is_strict() || self.request.requires_call())
    }

    /// Whether the output ends with the marker to pause at, as a token or, which also stops llama.cpp, as text.
    fn has_paused(&self) -> bool {
        self.pause().is_some_and(|(marker, _)| {
            let tail = &self.output.ids[self.output.ids.len().saturating_sub(marker.len())..];
            self.end_id.is_none() && self.tokenizer.decode(tail).is_ok_and(|text| text.contains(marker))
        })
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
        self.parser = self.new_parser();
        Ok(self.parser.push_ids(&self.output.ids, &self.tokenizer)?)
    }

    /// In a blank turn, where markup with nothing in it begins, such as a section without calls. No model has
    /// learnt to write on after that.
    fn start_of_empty_markup(&self) -> Result<usize, Error> {
        let mut parser = self.new_parser();
        let mut start = None;
        for (place, &id) in self.output.ids.iter().enumerate() {
            let was_in_reasoning = parser.reading().in_reasoning;
            parser.push_ids(&[id], &self.tokenizer)?;
            if was_in_reasoning || parser.reading().in_reasoning {
                start = None;
            } else if self.tokenizer.is_marker(id) {
                start.get_or_insert(place);
            }
        }
        Ok(parser.closed_at().or(start).unwrap_or(self.output.ids.len()))
    }

    fn new_parser(&self) -> Parser {
        Parser::new(self.codec.family(), self.output.start, &self.request.conversation.tools)
    }

    /// Opens a call and, where the tool is settled, writes its header and holds its arguments to the schema.
    fn open_call(&mut self, tool: Option<&Tool>) -> Result<Constraint, Error> {
        self.parser.expect_call();
        let history = self.request.conversation.messages.iter().map(|message| message.tool_calls.len());
        let number = history.sum::<usize>() + self.parser.reading().calls.len();
        self.write_markup(&self.parser.markup_to_call(tool.map(|tool| (tool.name(), number))))?;
        Ok(self.follow(self.parser.guide(|_| true))?.unwrap_or(Constraint::NotBlank))
    }

    /// Writes the markup that a guide begins with, and gives the constraint for the rest.
    fn follow(&mut self, guide: Option<Guide>) -> Result<Option<Constraint>, Error> {
        Ok(match guide {
            Some(Guide::Json { lead, schema }) => {
                self.write_markup(lead)?;
                Some(Constraint::Json(schema))
            }
            Some(Guide::Grammar(grammar)) => Some(Constraint::Grammar(grammar)),
            _ => None,
        })
    }

    /// Closes the open call. Returns whether that ended the turn.
    fn end_call(&mut self) -> Result<bool, Error> {
        let mut ids = self.tokenizer.encode(self.parser.markup_to_end_call())?;
        self.end_id = ids.pop_if(|id| self.codec.end_ids().contains(id));
        self.append(&ids, false)?;
        Ok(self.end_id.is_some())
    }

    /// Returns how the attempt ended, unless another job goes on with it.
    fn end_job(&mut self, cut: bool, cached_tokens: Option<usize>) -> Result<Option<Ending>, Error> {
        let Some(job) = self.job.take() else { return Ok(Some(Ending::Length)) };
        self.count(&job, cached_tokens);
        if cut || job.usage.completion_tokens >= job.limit {
            return Ok(Some(Ending::Length));
        }
        let has_arguments = self.parser.open_call().is_some_and(|call| !call.arguments.trim().is_empty());
        // A constraint ends the output where it ends itself, so it was not the model that stopped there.
        let goes_on = match job.constraint {
            Some(Constraint::Json(_)) if has_arguments => !self.end_call()?,
            Some(Constraint::Grammar(_)) => {
                self.output.ids.len() > job.began_at && self.parser.is_after_call()
            }
            _ => job.usage.completion_tokens > 0 && self.has_paused(),
        };
        if !goes_on {
            return Ok(Some(Ending::Stop));
        }
        let guide = self.parser.is_calling().then(|| self.parser.guide(|tool| self.must_fit(tool)));
        let constraint = self.follow(guide.flatten())?;
        self.start_job(constraint);
        Ok(None)
    }

    /// An attempt's prompt counts once however many jobs it takes, since agents size their context by it.
    fn count(&mut self, job: &Running, cached_tokens: Option<usize>) {
        if self.usage.prompt_tokens == 0 {
            self.usage = Usage::counted(job.usage.prompt_tokens, 0, cached_tokens);
        }
        self.usage.completion_tokens =
            self.usage.completion_tokens.saturating_add(job.usage.completion_tokens);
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
            Ok(Sampled::EndToken(id)) if self.tokenizer.is_marker(id) => {
                self.end_id.get_or_insert(id);
                (Vec::new(), 1)
            }
            Ok(Sampled::EndToken(id)) => (vec![id], 1),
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

    fn calls(&self) -> impl Iterator<Item = &ToolCall> {
        calls_in_text(&self.parser)
    }

    fn conclude(&mut self, ending: Ending) -> Attempt {
        if let Some(abandoned) = self.job.take() {
            self.count(&abandoned, None);
        }
        let fresh = self.new_parser();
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
            defects: Faults::default(),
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
                self.rewind(self.start_of_empty_markup()?)?;
                if !self.parser.reading().reasoning.is_empty() {
                    self.write_markup(self.parser.markup_to_answer())?;
                }
                Some(Constraint::NotBlank)
            }
            Remedy::Call { from, tool } => {
                self.rewind(from.unwrap_or(usize::MAX))?;
                if let Some(length) = self.parser.closed_at() {
                    self.rewind(length)?;
                }
                Some(self.open_call(tool.as_ref())?)
            }
        };
        self.start_job(constraint);
        Ok(())
    }
}
