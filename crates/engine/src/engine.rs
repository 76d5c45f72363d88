//! The handle that callers share, and the threads behind it.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use pulp::Arch;
use tokio::sync::mpsc::unbounded_channel;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use crate::cache::PagePool;
use crate::model::{Drafter, Model, Taps};
use crate::request::check_prompt;
use crate::scheduler::{Completion, Scheduler, Sequence};
use crate::{DrafterConfig, Error, Generation, ModelConfig, Request, Simd, Speculation, TokenMask};

/// The resources that an engine may use. None of them changes a token, apart from [`Simd::Portable`]. Build
/// it with `..Default::default()`, as it will gain fields.
#[derive(Clone, Debug)]
pub struct Options {
    /// Threads that compute; by default, one for each CPU that the process may use.
    pub threads: Option<NonZeroUsize>,
    /// The most memory for the KV cache, taken only as it is needed; 4 GiB by default.
    pub cache_bytes: usize,
    /// The most requests that may be running or waiting; 16,384 by default.
    pub max_requests: usize,
    /// The kernels' instruction set; by default, the best that the CPU has.
    pub simd: Option<Simd>,
    /// How the next tokens are guessed, for one pass to check several.
    pub speculation: Speculation,
    /// The folder of an EAGLE-3 drafter for the model, to decode faster with.
    pub drafter: Option<PathBuf>,
    /// The most tokens that the drafter guesses for one pass to check: 3 by default, and from 1 to
    /// [`Options::MAX_DRAFT_TOKENS`].
    pub draft_tokens: usize,
}

impl Options {
    /// The limit on [`draft_tokens`](Self::draft_tokens), and the longest chain of suffix drafts.
    pub const MAX_DRAFT_TOKENS: usize = 16;
}

impl Default for Options {
    fn default() -> Self {
        Self {
            threads: None,
            cache_bytes: (1usize << 30).saturating_mul(4),
            max_requests: 16_384,
            simd: None,
            speculation: Speculation::default(),
            drafter: None,
            draft_tokens: 3,
        }
    }
}

/// A loaded model that serves any number of requests at once. Dropping it ends them, and its threads.
#[derive(Debug)]
pub struct Engine {
    config: ModelConfig,
    context_length: usize,
    has_drafter: bool,
    permits: Arc<Semaphore>,
    // Fields drop in order: closing this channel is what ends the thread that the next field waits for.
    arrivals: mpsc::Sender<Sequence>,
    scheduler: JoinOnDrop,
}

impl Engine {
    /// Loads `config.json` and the safetensors weights in `folder`. It blocks while it reads them.
    pub fn load(folder: &Path, options: Options) -> Result<Self, Error> {
        let config = ModelConfig::read(folder)?;
        let drafter = options.drafter.as_deref().filter(|_| options.speculation != Speculation::Off);
        let drafter = drafter.map(DrafterConfig::read).transpose()?;
        if !(1..=Options::MAX_DRAFT_TOKENS).contains(&options.draft_tokens) {
            return Err(Error::Start(format!(
                "draft_tokens must be from 1 to {}",
                Options::MAX_DRAFT_TOKENS
            )));
        }
        let arch = match options.simd {
            Some(simd) => simd
                .arch()
                .ok_or_else(|| Error::Start(format!("this CPU lacks {simd:?}; leave simd unset")))?,
            None => Arch::new(),
        };
        let threads = options.threads.or(thread::available_parallelism().ok()).map_or(1, NonZeroUsize::get);
        let workers = rayon::ThreadPoolBuilder::new()
            .num_threads(threads)
            .thread_name(|index| format!("engine-{index}"))
            .build()
            .map_err(|cause| Error::Start(cause.to_string()))?;
        let model = workers.install(|| Model::load(folder, config, arch))?;
        let drafter = workers.install(|| drafter.map(|config| Drafter::load(&config, &model)).transpose())?;

        let networks = [&model.config].into_iter().chain(drafter.as_ref().map(|drafter| &drafter.block));
        let pool = PagePool::new(networks, options.cache_bytes);
        let context_length = model.config.context_length.min(pool.capacity_in_tokens());
        if context_length == 0 {
            return Err(Error::Start(format!(
                "cache_bytes must be at least {} for this model",
                pool.page_bytes()
            )));
        }
        let config = model.config.clone();
        let (arrivals, receiver) = mpsc::channel();
        let scheduler = Scheduler::new(model, drafter, &options, pool);
        // The scheduler runs as one of the workers, so a product starts without waking anyone, and a worker
        // that the system has paused is waited for only if it has already taken a share.
        let scheduler = thread::Builder::new()
            .name("engine".into())
            .spawn(move || workers.install(|| scheduler.run(receiver)))
            .map_err(|cause| Error::Start(cause.to_string()))?;
        let permits = Arc::new(Semaphore::new(options.max_requests.min(Semaphore::MAX_PERMITS)));
        let has_drafter = options.drafter.is_some();
        Ok(Self {
            config,
            context_length,
            has_drafter,
            permits,
            arrivals,
            scheduler: JoinOnDrop(Some(scheduler)),
        })
    }

    /// The most tokens in a prompt and its completion together: the model's limit, or the cache's if lower.
    pub fn context_length(&self) -> usize {
        self.context_length
    }

    /// False once the scheduler has panicked.
    pub fn is_alive(&self) -> bool {
        self.scheduler.0.as_ref().is_some_and(|thread| !thread.is_finished())
    }

    /// Queues a request and returns at once.
    pub fn generate(&self, request: Request) -> Result<Generation, Error> {
        self.queue(request, None)
    }

    /// Queues a request whose tokens are held to `mask`, and returns at once.
    pub fn generate_masked(&self, request: Request, mask: Box<dyn TokenMask>) -> Result<Generation, Error> {
        self.queue(request, Some(mask))
    }

    fn queue(&self, request: Request, mask: Option<Box<dyn TokenMask>>) -> Result<Generation, Error> {
        request.check(self.config.vocab_size, self.context_length)?;
        let (sender, events) = unbounded_channel();
        let completion = Completion::new(&request, mask, self.context_length, sender, self.take_permit()?);
        let sequence = Sequence::completing(request.prompt, request.caller, completion);
        self.arrivals.send(sequence).map_err(|_| Error::Stopped)?;
        Ok(Generation { events })
    }

    /// The residual stream of each of `ids` at each of `taps`, as `[id, tap, hidden_size]`.
    ///
    /// Tap `k` is the stream as it enters block `k`: tap 0 is the embedding, and tap [`ModelConfig::layers`]
    /// precedes the final norm. Calls are batched with all other work, and dropping one cancels it.
    pub async fn hidden_states(&self, ids: Vec<u32>, taps: &[usize]) -> Result<Vec<f32>, Error> {
        self.hidden_states_from(ids, 0, taps).await
    }

    /// Like [`Engine::hidden_states`], for the ids from position `start` on. Those before it are not read again if
    /// an earlier call left them in the cache.
    pub async fn hidden_states_from(
        &self,
        ids: Vec<u32>,
        start: usize,
        taps: &[usize],
    ) -> Result<Vec<f32>, Error> {
        let ModelConfig { vocab_size, hidden_size, layers, .. } = self.config;
        check_prompt(&ids, vocab_size, self.context_length)?;
        if let Some(tap) = taps.iter().find(|&&tap| tap > layers) {
            return Err(Error::BadRequest(format!("there is no tap {tap}; this model has 0 to {layers}")));
        }
        if start >= ids.len() {
            return Err(Error::BadRequest(format!("there is no token at position {start}")));
        }
        let (reply, states) = oneshot::channel();
        let taps = Taps::new(taps, hidden_size);
        let sequence = Sequence::for_states(ids, start, !self.has_drafter, taps, reply, self.take_permit()?);
        self.arrivals.send(sequence).map_err(|_| Error::Stopped)?;
        states.await.map_err(|_| Error::Stopped)
    }

    fn take_permit(&self) -> Result<OwnedSemaphorePermit, Error> {
        Arc::clone(&self.permits).try_acquire_owned().map_err(|_| Error::Overloaded)
    }
}

#[derive(Debug)]
struct JoinOnDrop(Option<JoinHandle<()>>);

impl Drop for JoinOnDrop {
    fn drop(&mut self) {
        if let Some(thread) = self.0.take() {
            // A panic has already been printed, and reported through `is_alive`.
            let _ = thread.join();
        }
    }
}
