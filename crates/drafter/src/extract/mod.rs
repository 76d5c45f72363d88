//! Fills in the hidden states that a run lacks.

mod upstream;

use std::fs::File;

use futures_util::{StreamExt, stream};
use truetoken_engine::Engine;
use truetoken_turn::Server;

use self::upstream::StatesRequest;
use crate::{Corpus, Error, corpus::Document, error::Result, files, states::SLOTS, tensors::all_finite};

/// The most memory for the states of rows in flight, unless one row needs more.
const IN_FLIGHT_BYTES: usize = 4 << 30;
const MAX_IN_FLIGHT: usize = 16;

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
    missing: Vec<&'a Document>,
    /// Absent if there is nothing to write, so that a finished run may be read-only.
    _lock: Option<File>,
}

/// What every source is asked for.
struct Wanted {
    /// The three taps, and then the stream before the final norm.
    slots: [usize; SLOTS],
    hidden: usize,
}

impl<'a> Extraction<'a> {
    /// Checks the states that are there, and that the disk has room for the others.
    pub fn plan(corpus: &'a Corpus) -> Result<Self> {
        let mut missing = Vec::new();
        for document in &corpus.documents {
            if !corpus.store.has(document)? {
                missing.push(document);
            }
        }
        if missing.is_empty() {
            return Ok(Self { corpus, missing, _lock: None });
        }
        let plan = Self { corpus, missing, _lock: Some(files::lock(&corpus.store.folder)?) };
        files::check_room(&corpus.store.folder, plan.bytes(), "set --max-disk or --max-length")?;
        Ok(plan)
    }

    /// How many rows lack their states.
    pub fn rows(&self) -> usize {
        self.missing.len()
    }

    /// How many tokens the model must read.
    pub fn tokens(&self) -> u64 {
        self.missing.iter().map(|document| document.ids.len() as u64).sum()
    }

    /// How much disk the missing states will take.
    pub fn bytes(&self) -> u64 {
        let own_tokens = self.missing.iter().map(|document| document.ids.len() - document.own_start());
        own_tokens.map(|tokens| self.corpus.store.file_bytes(tokens)).sum()
    }

    /// Computes and stores the states, and tells `progress` each finished row's length. Rows are committed one
    /// by one, so it can be dropped at any time and planned again.
    pub async fn run(self, source: Source<'_>, mut progress: impl FnMut(usize)) -> Result<()> {
        let Corpus { store, target, .. } = self.corpus;
        let [low, middle, high] = store.taps;
        let wanted = &Wanted { slots: [low, middle, high, target.layers], hidden: target.hidden };
        let longest = self.missing.iter().map(|document| document.ids.len()).max().unwrap_or(1);
        source.check(wanted, longest)?;

        let in_flight =
            (IN_FLIGHT_BYTES / (longest * store.width() * size_of::<f32>())).clamp(1, MAX_IN_FLIGHT);
        // The first row goes alone, so that a server which is set up wrongly gets one request.
        let (first, rest) = self.missing.split_at(self.missing.len().min(1));
        for documents in [first, rest] {
            let mut results = stream::iter(documents)
                .map(|&document| async move { (document, source.states(&document.ids, wanted).await) })
                .buffer_unordered(in_flight);
            while let Some((document, states)) = results.next().await {
                let states = states?;
                if !all_finite(&states) {
                    return Err(Error::Refused(format!(
                        "the states of row {} are not finite; if the model runs in float16, use bfloat16",
                        document.row
                    )));
                }
                store.write(document, &states)?;
                progress(document.ids.len());
            }
        }
        Ok(())
    }
}

impl Source<'_> {
    /// Refuses at once what would fail later.
    fn check(self, wanted: &Wanted, longest: usize) -> Result<()> {
        let context = match self {
            Self::Engine(engine) => Some(engine.context_length()),
            Self::Server(server, model) => {
                upstream::check(server, wanted)?;
                server.model(model).and_then(|model| model.context)
            }
        };
        match context {
            // Servers generate one token after the row.
            Some(context) if longest >= context => Err(Error::Refused(format!(
                "a row has {longest} tokens, too many for the model's context; give --max-length {}",
                context.saturating_sub(1)
            ))),
            _ => Ok(()),
        }
    }

    /// `[ids, 4, H]`
    async fn states(self, ids: &[u32], wanted: &Wanted) -> Result<Vec<f32>> {
        match self {
            Self::Engine(engine) => Ok(engine.hidden_states(ids.into(), &wanted.slots).await?),
            Self::Server(server, model) => StatesRequest { server, model, ids, wanted }.send().await,
        }
    }
}
