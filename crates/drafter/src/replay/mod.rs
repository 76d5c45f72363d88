//! Finds what speculation would do for a run's traffic, without the model.
//!
//! A draft is accepted if it is the token that the model writes, and the run has those tokens. So each method's
//! drafting is run again on the rows, in their order, as if they came to one server one after another.

mod drafter;
mod method;
mod report;
mod request;
mod sglang;
mod tally;
mod vllm;

use std::num::NonZeroUsize;

use rayon::prelude::*;
use truetoken_codec::Codec;
use truetoken_dataset::{Row, Run};
use truetoken_engine::{Options, Simulation};

use self::{
    drafter::RightGuesses,
    request::Request,
    tally::{Pass, Tally},
};
pub use self::{
    drafter::StoredDrafter,
    method::{Flags, Method},
    report::{Chain, Estimate, Estimates, Replayed, Report, Traffic},
};
use crate::{Error, error::Result};

/// The numbers of drafts for a pass that are tried.
const CHAIN_LENGTHS: [usize; 8] = [1, 2, 3, 4, 6, 8, 11, 16];

/// How a run is replayed. Start from the default, as it will gain fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// Only this many of the run's first rows are read.
    pub limit: Option<NonZeroUsize>,
    /// vLLM's `prompt_lookup_min`.
    pub lookup_min: usize,
    /// vLLM's `prompt_lookup_max`.
    pub lookup_max: usize,
    /// For the estimates: what checking one draft adds to a server's pass, as a share of a plain pass.
    pub draft_cost: f64,
    /// Likewise, what a drafter takes to guess one.
    pub drafter_cost: f64,
}

impl Default for Settings {
    fn default() -> Self {
        Self { limit: None, lookup_min: 1, lookup_max: 8, draft_cost: 0.1, drafter_cost: 0.05 }
    }
}

/// One method with one length of chain, and what it has achieved so far.
struct Trial {
    method: Method,
    draft_tokens: usize,
    tally: Tally,
}

/// A replay of one run.
pub struct Replay<'a> {
    settings: Settings,
    codec: Option<&'a Codec>,
    drafter: Option<&'a StoredDrafter>,
    trials: Vec<Trial>,
    traffic: Traffic,
    vllm_corpus: vllm::Corpus,
    engine: Simulation,
    engine_with_drafter: Simulation,
    /// What SGLang reads of each request. Its trie takes hundreds of megabytes, so its trials run one at a time.
    for_sglang: Vec<Request>,
}

impl<'a> Replay<'a> {
    /// Without a `codec`, reasoning, answers and calls are not told apart.
    pub fn new(settings: Settings, codec: Option<&'a Codec>, drafter: Option<&'a StoredDrafter>) -> Self {
        let mut trials = Vec::new();
        for method in Method::ALL.into_iter().filter(|method| drafter.is_some() || !method.needs_drafter()) {
            for &draft_tokens in method.chain_lengths() {
                trials.push(Trial { method, draft_tokens, tally: Tally::default() });
            }
        }
        Self {
            settings,
            codec,
            drafter,
            trials,
            traffic: Traffic::default(),
            vllm_corpus: vllm::Corpus::new(),
            engine: Simulation::default(),
            engine_with_drafter: Simulation::with_drafter(Options::default().draft_tokens),
            for_sglang: Vec::new(),
        }
    }

    /// Replays the run's rows, and calls `progress` after each.
    pub fn run(mut self, run: &Run, mut progress: impl FnMut()) -> Result<Report> {
        let limit = self.settings.limit.map_or(usize::MAX, NonZeroUsize::get);
        for (index, row) in run.rows().take(limit).enumerate() {
            self.replay_row(index, &row?)?;
            progress();
        }
        if self.traffic.tokens == 0 {
            return Err(Error::read(run.path(), self.why_nothing_counted()));
        }
        for trial in self.trials.iter_mut().filter(|trial| trial.method == Method::SglangNgram) {
            let mut trie = sglang::Trie::default();
            for request in &self.for_sglang {
                trie.start(request);
                trial.tally.walk(request, |known| {
                    let accepted = trie.pass(&request.ids, known, trial.draft_tokens);
                    self.settings.pass(trial.draft_tokens, accepted)
                });
            }
        }
        self.report(run)
    }

    fn replay_row(&mut self, index: usize, row: &Row) -> Result<()> {
        // One runaway would make any method look good.
        if !row.defects.is_empty() {
            self.traffic.defective_rows += 1;
            return Ok(());
        }
        let mut guesses = RightGuesses::default();
        let mut counted_until = row.input_ids.len();
        if let Some(drafter) = self.drafter {
            // Methods are compared on the same tokens, though they still learn from the rest.
            guesses = drafter.guesses(index)?;
            counted_until = guesses.tokens_covered();
            self.traffic.rows_without_states += usize::from(counted_until == 0);
        }
        self.traffic.rows += usize::from(counted_until > 0);
        for request in Request::all_of(row, counted_until, self.codec)? {
            self.traffic.count(&request);
            self.replay_request(&request, &guesses);
            self.for_sglang.push(request.with_prompt_cut_to(sglang::PROMPT_WINDOW));
        }
        Ok(())
    }

    fn replay_request(&mut self, request: &Request, guesses: &RightGuesses) {
        let Self { settings, trials, vllm_corpus, engine, engine_with_drafter, .. } = self;
        let lookup = vllm::Lookup::new(request, settings.lookup_min..=settings.lookup_max);
        trials.par_iter_mut().for_each(|Trial { method, draft_tokens, tally }| {
            let count = *draft_tokens;
            let check =
                |known, drafts: Vec<u32>| settings.pass(drafts.len(), request.accepted(known, &drafts));
            match method {
                Method::VllmNgram => tally.walk(request, |known| check(known, lookup.ngram(known, count))),
                Method::OlderVllmNgram => {
                    tally.walk(request, |known| check(known, lookup.older_ngram(known, count)));
                }
                Method::VllmSuffix => {
                    tally.walk(request, |known| check(known, lookup.suffix(known, count, vllm_corpus)));
                }
                Method::Drafter => {
                    tally
                        .walk(request, |known| settings.drafter_pass(count, guesses.after(known).min(count)));
                }
                Method::SglangNgram | Method::Embedded | Method::EmbeddedWithDrafter => {}
            }
        });
        vllm_corpus.add(request);

        for Trial { method, tally, .. } in trials {
            let simulation = match method {
                Method::Embedded => &mut *engine,
                Method::EmbeddedWithDrafter => &mut *engine_with_drafter,
                _ => continue,
            };
            let passes =
                simulation.request(&request.ids, request.prompt_length, |known| guesses.after(known));
            let mut passes = passes.into_iter().map(Pass::from);
            tally.walk(request, |_| passes.next().unwrap_or_default());
        }
    }

    fn why_nothing_counted(&self) -> &'static str {
        if self.traffic.rows_without_states > 0 {
            "it has no stored states for the drafter to read; run `drafter extract` on it first"
        } else {
            "it has no sound row with two generated tokens; capture or generate some first"
        }
    }
}

impl Settings {
    fn pass(&self, drafted: usize, accepted: usize) -> Pass {
        Pass { drafted, accepted, cost: 1.0 + self.draft_cost * drafted as f64 }
    }

    fn drafter_pass(&self, drafted: usize, accepted: usize) -> Pass {
        let checking = self.pass(drafted, accepted);
        Pass { cost: checking.cost + self.drafter_cost * drafted as f64, ..checking }
    }
}
