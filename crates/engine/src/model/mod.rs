//! The network: its weights and its forward pass, which runs on the current rayon pool.

mod attention;
mod drafter;
mod layer;
mod matrix;
mod rotations;
mod taps;

use std::ops::Range;
use std::path::Path;

use pulp::Arch;

use self::attention::{Span, rows_of};
pub(crate) use self::drafter::{Drafter, Drafting, Stream};
pub(crate) use self::layer::Pass;
use self::layer::{Layer, Norm, linear};
use self::matrix::{Matrix, Padding};
use self::rotations::Rotations;
pub(crate) use self::taps::Taps;
use crate::cache::KvCache;
use crate::checkpoint::Checkpoint;
use crate::kernels::Rows;
use crate::{Error, ModelConfig};

/// One sequence's part in a pass.
pub(crate) struct Segment<'a> {
    /// What the sequence has read so far, with room reserved for `tokens`.
    pub(crate) cache: &'a mut KvCache,
    pub(crate) tokens: Vec<u32>,
    /// How many of the last tokens need logits.
    pub(crate) logits: usize,
    /// Where the tokens' hidden states go, if they are wanted.
    pub(crate) taps: Option<&'a mut Taps>,
}

pub(crate) struct Model {
    pub(crate) config: ModelConfig,
    pub(crate) arch: Arch,
    embedding: Matrix,
    layers: Vec<Layer>,
    final_norm: Norm,
    /// `None` when the embedding serves as the head.
    head: Option<Matrix>,
}

impl Model {
    pub(crate) fn load(folder: &Path, config: ModelConfig, arch: Arch) -> Result<Self, Error> {
        let checkpoint = Checkpoint::open(folder)?;
        let surplus = format!("model.layers.{}.input_layernorm.weight", config.layers);
        if checkpoint.has(&surplus) {
            return Err(Error::damaged(folder, format!("{surplus} is past config.json's num_hidden_layers")));
        }
        let vocabulary = Padding::whole(config.vocab_size);
        let hidden = Padding::whole(config.hidden_size);
        let embedding = Matrix::pack_one(linear(&checkpoint, "model.embed_tokens", vocabulary, hidden)?);
        let mut layers = Vec::new();
        for index in 0..config.layers {
            layers.push(Layer::load(&checkpoint, &config, &format!("model.layers.{index}"), index, hidden)?);
        }
        let final_norm = Norm::load(&checkpoint, "model.norm", hidden, config.norm_epsilon)?;
        let mut head = None;
        if !config.tied_head {
            head = Some(Matrix::pack_one(linear(&checkpoint, "lm_head", vocabulary, hidden)?));
        }
        Ok(Self { config, arch, embedding, layers, final_norm, head })
    }

    /// Reads each segment's tokens into its cache, and returns the logits that were asked for, in order.
    pub(crate) fn forward<'a>(&self, segments: Vec<Segment>, pass: &'a mut Pass) -> &'a Rows {
        let mut spans = Vec::new();
        let mut taps = Vec::new();
        let mut tokens = Vec::new();
        let mut wanted = Vec::new();
        for Segment { cache, tokens: own, logits, taps: own_taps } in segments {
            let rows = tokens.len()..tokens.len() + own.len();
            tokens.extend(own);
            wanted.extend(rows.end - logits..rows.end);
            spans.push(Span { positions: cache.len()..cache.len() + rows.len(), cache });
            if let Some(own_taps) = own_taps {
                own_taps.grow(rows.len());
                taps.push((own_taps, rows));
            }
        }

        self.embedding.look_up(&tokens, &mut pass.hidden);
        pass.rotations = Rotations::new(&self.config, &spans);
        for (number, layer) in self.layers.iter().enumerate() {
            record_taps(&mut taps, number, &pass.hidden);
            layer.run(self.arch, &self.config, &mut spans, pass);
        }
        record_taps(&mut taps, self.layers.len(), &pass.hidden);

        for (rows, span) in rows_of(&spans).into_iter().zip(spans) {
            span.cache.commit(&tokens[rows]);
        }
        self.logits(&wanted, pass)
    }

    fn logits<'a>(&self, rows: &[usize], pass: &'a mut Pass) -> &'a Rows {
        if rows.is_empty() {
            pass.logits.reshape(0, 0);
            return &pass.logits;
        }
        let mut last = Rows::default();
        last.reshape(rows.len(), pass.hidden.panels());
        for (index, &row) in rows.iter().enumerate() {
            last.set_row(index, pass.hidden.row(row));
        }
        self.final_norm.apply(self.arch, &last, &mut pass.normed);
        self.head.as_ref().unwrap_or(&self.embedding).multiply(self.arch, &pass.normed, &mut pass.logits);
        &pass.logits
    }
}

/// Gives tap `number` to each sequence that wants its states, from its rows of `hidden`.
fn record_taps(wanted: &mut [(&mut Taps, Range<usize>)], number: usize, hidden: &Rows) {
    for (taps, rows) in wanted {
        taps.record(number, hidden, rows.clone());
    }
}
