//! Fills in the hidden states that some runs lack.

mod check;
mod retry;
mod upstream;

use std::{fs::File, hash::RandomState, ops::Range, sync::Mutex};

use futures_util::{StreamExt, TryStreamExt, stream};
pub use retry::detect_server;
use tokio::sync::watch;
use truetoken_engine::Engine;
use truetoken_turn::Server;

use self::upstream::RowRequests;
use crate::{
    Corpus, Error,
    corpus::Document,
    error::Result,
    files,
    states::{FILE_TOKENS, Gap, Planner, SLOTS, STATES},
    tensors::TensorFile,
};

/// The most memory for the states of rows in flight, unless one row needs more.
const IN_FLIGHT_BYTES: usize = 4 << 30;
const MAX_IN_FLIGHT: usize = 16;
/// What a number takes as JSON text and then as a float.
const BYTES_PER_JSON_NUMBER: usize = 20;

/// What computes hidden states.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Source<'a> {
    /// The embedded engine.
    Engine(&'a Engine),
    /// A vLLM or SGLang server that was launched to return them, and its name for the model.
    Server(&'a Server, &'a str),
}

/// The states that a corpus lacks. While it lives, no other job can write them.
#[derive(Debug)]
pub struct Extraction<'a> {
    corpus: &'a Corpus,
    gaps: Vec<Gap>,
    trusts_states: bool,
    /// Only of the runs that lack something, so that a finished run may be read-only.
    _locks: Vec<File>,
}

/// What every source is asked for.
struct Wanted {
    /// The three taps, and then the stream before the final norm.
    slots: [usize; SLOTS],
    hidden: usize,
}

/// A source's answer: the states of some tokens, up to the last that it was given.
enum Returned {
    /// `[tokens, 4, H]`, from position `start` on.
    Values { start: usize, values: Vec<f32> },
    /// Those of all tokens. It is mapped, so that only a part at a time is copied.
    File(TensorFile),
}

/// An extraction while it runs.
struct Job<'a, F> {
    plan: &'a Extraction<'a>,
    source: Source<'a>,
    wanted: Wanted,
    /// The longest prompt that the source takes.
    max_tokens: usize,
    /// Keeps this job's part of a server's prefix cache apart from that of earlier jobs.
    cache_salts: RandomState,
    /// Whether each gap is filled.
    filled: watch::Sender<Vec<bool>>,
    progress: Mutex<F>,
}

impl<'a> Extraction<'a> {
    /// Checks the states that are there, and that the disk has room for the others.
    pub fn plan(corpus: &'a Corpus) -> Result<Self> {
        let mut planner = Planner::new(&corpus.stores)?;
        for document in &corpus.documents {
            planner.add(document);
        }
        let mut plan = Self { corpus, gaps: planner.gaps, trusts_states: false, _locks: Vec::new() };
        let mut needs = Vec::new();
        for (run, store) in corpus.stores.iter().enumerate() {
            let bytes = plan.bytes_in(run);
            if bytes > 0 {
                plan._locks.push(store.lock()?);
                needs.push((&*store.folder, bytes));
            }
        }
        files::check_room(&needs, "set --max-disk")?;
        Ok(plan)
    }

    /// Has it store a server's states even if they look like noise. They must still be finite.
    pub fn trust_states(&mut self) {
        self.trusts_states = true;
    }

    /// How many rows lack some states that no row before them lacks.
    pub fn rows(&self) -> usize {
        self.gaps.chunk_by(|a, b| a.document == b.document).count()
    }

    /// How many tokens lack their states. A prefix that rows share counts once.
    pub fn tokens(&self) -> u64 {
        self.gaps.iter().map(|gap| gap.positions.len() as u64).sum()
    }

    /// How much disk the missing states will take.
    pub fn bytes(&self) -> u64 {
        (0..self.corpus.stores.len()).map(|run| self.bytes_in(run)).sum()
    }

    fn bytes_in(&self, run: usize) -> u64 {
        let gaps = self.gaps.iter().filter(|gap| self.document(gap).run == run);
        gaps.map(|gap| self.corpus.stores[run].bytes_for(gap.positions.len())).sum()
    }

    fn document(&self, gap: &Gap) -> &'a Document {
        &self.corpus.documents[gap.document]
    }

    /// Computes and stores the states, and tells `progress` how many tokens each new file has. Files are committed
    /// one by one, so it can be dropped at any time and planned again.
    pub async fn run(self, source: Source<'_>, progress: impl FnMut(usize)) -> Result<()> {
        let Corpus { taps: [low, middle, high], target, .. } = self.corpus;
        let wanted = Wanted { slots: [*low, *middle, *high, target.layers], hidden: target.hidden };
        if let Source::Server(server, _) = source {
            upstream::check_dialect(server, &wanted)?;
        }
        let job = Job {
            plan: &self,
            source,
            max_tokens: self.max_tokens(source)?,
            wanted,
            cache_salts: RandomState::new(),
            filled: watch::Sender::new(vec![false; self.gaps.len()]),
            progress: Mutex::new(progress),
        };
        if self.gaps.is_empty() {
            return Ok(());
        }
        // The first row goes alone, so that a server which is set up wrongly gets one request.
        job.fill(0).await?;
        let others = stream::iter(1..self.gaps.len()).map(|index| job.fill(index));
        others.buffer_unordered(job.rows_in_flight()).try_collect().await
    }

    /// The longest prompt that `source` takes. A row that needs a longer one is refused at once.
    fn max_tokens(&self, source: Source) -> Result<usize> {
        let Some(context) = source.context_length() else { return Ok(usize::MAX) };
        // Servers generate one token after the prompt.
        let max_tokens = context.saturating_sub(1);
        for gap in &self.gaps {
            let document = self.document(gap);
            if gap.positions.end.min(document.needed_states()) > max_tokens {
                return Err(Error::Refused(format!(
                    "row {:?} has {} tokens, too many for the model's context; raise that, or give --max-length \
                     {context}",
                    document.id,
                    document.ids.len()
                )));
            }
        }
        Ok(max_tokens)
    }
}

impl<F: FnMut(usize)> Job<'_, F> {
    fn rows_in_flight(&self) -> usize {
        let longest = self.plan.gaps.iter().map(|gap| gap.positions.end).max().unwrap_or(1);
        let bytes_per_number = match self.source {
            Source::Server(..) if self.source.skips_cached_prefix() => BYTES_PER_JSON_NUMBER,
            _ => size_of::<f32>(),
        };
        let tokens = if self.source.skips_cached_prefix() { longest.min(FILE_TOKENS) } else { longest };
        (IN_FLIGHT_BYTES / (tokens * SLOTS * self.wanted.hidden * bytes_per_number)).clamp(1, MAX_IN_FLIGHT)
    }

    async fn fill(&self, index: usize) -> Result<()> {
        let gap = &self.plan.gaps[index];
        // Until then the prefix is not in the source's cache, and would be computed twice.
        if let Some(earlier) = gap.follows {
            _ = self.filled.subscribe().wait_for(|filled| filled[earlier]).await;
        }
        let document = self.plan.document(gap);
        let mut requests = RowRequests::new(&self.wanted, &document.ids, &self.cache_salts);
        let mut asks_in_parts = self.source.skips_cached_prefix();
        let mut start = gap.positions.start;
        let end = gap.positions.end.min(self.max_tokens);
        while start < end {
            let until = if asks_in_parts { end.min(start + FILE_TOKENS) } else { end };
            let ids = &document.ids[..until];
            let returned = match self.source {
                Source::Engine(engine) => {
                    let values = engine.hidden_states_from(ids.into(), start, &self.wanted.slots).await?;
                    Returned::Values { start, values }
                }
                Source::Server(server, model) => requests.send(server, model, ids, start).await?,
            };
            // With its prefix cache off, a server would send all that came before with every part.
            if start >= FILE_TOKENS && matches!(returned, Returned::Values { start: 0, .. }) {
                asks_in_parts = false;
            }
            for first in (start..until).step_by(FILE_TOKENS) {
                self.store(document, first..until.min(first + FILE_TOKENS), &returned)?;
            }
            start = until;
        }
        self.filled.send_modify(|filled| filled[index] = true);
        Ok(())
    }

    /// Checks the states at these positions, and commits them as one file.
    fn store(&self, document: &Document, positions: Range<usize>, returned: &Returned) -> Result<()> {
        let corpus = self.plan.corpus;
        let states = returned.at(positions.clone(), SLOTS * self.wanted.hidden)?;
        let part =
            check::Part { target: &corpus.target, document, positions: positions.clone(), states: &states };
        part.check_finite()?;
        if let Source::Server(server, _) = self.source
            && !self.plan.trusts_states
            && let Some(flaw) = part.flaw()?
        {
            let problem = format!(
                "in row {:?}, {flaw}. If you know that they are right, give --trust-states",
                document.id
            );
            return Err(upstream::unusable(server, &self.wanted, problem));
        }
        corpus.stores[document.run].write(&document.ids[..positions.end], positions.start, &states)?;
        if let Ok(mut progress) = self.progress.lock() {
            progress(positions.len());
        }
        Ok(())
    }
}

impl Source<'_> {
    fn context_length(self) -> Option<usize> {
        match self {
            Self::Engine(engine) => Some(engine.context_length()),
            Self::Server(server, model) => server.model(model)?.context,
        }
    }

    /// Whether it returns only the states after a cached prefix, so that a long row can be asked for in parts.
    fn skips_cached_prefix(self) -> bool {
        match self {
            Self::Engine(_) => true,
            Self::Server(server, _) => server.dialect.hidden_states_skip_cached_prefix(),
        }
    }
}

impl Returned {
    /// The states at these positions, of `width` numbers each.
    fn at(&self, positions: Range<usize>, width: usize) -> Result<Vec<f32>> {
        match self {
            Self::Values { start, values } => {
                Ok(values[(positions.start - start) * width..][..positions.len() * width].into())
            }
            Self::File(file) => {
                let states = file.require(STATES)?;
                let mut values = Vec::with_capacity(positions.len() * width);
                for position in positions {
                    values.extend(states.row(position)?);
                }
                Ok(values)
            }
        }
    }
}
