//! The network: its weights and its forward pass, which runs on the current rayon pool.

mod attention;
mod drafter;
mod layer;
mod matrix;
mod rope;
mod taps;

use std::path::Path;

use pulp::Arch;

use self::attention::{Span, rows_of};
pub(crate) use self::drafter::{Drafter, Drafting, Stream};
pub(crate) use self::layer::Pass;
use self::layer::{Layer, Norm, linear};
use self::matrix::{Matrix, Padding};
use self::rope::Rope;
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
    rope: Rope,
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
        let (vocabulary, hidden) = (Padding::whole(config.vocab_size), Padding::whole(config.hidden_size));
        let table = |name| linear(&checkpoint, name, vocabulary, hidden).map(Matrix::pack_one);
        let layer =
            |index| Layer::load(&checkpoint, &config, &format!("model.layers.{index}"), index, hidden);
        Ok(Self {
            arch,
            embedding: table("model.embed_tokens")?,
            layers: (0..config.layers).map(layer).collect::<Result<_, _>>()?,
            rope: Rope::new(&config),
            final_norm: Norm::load(&checkpoint, "model.norm", hidden, config.norm_epsilon)?,
            head: (!config.tied_head).then(|| table("lm_head")).transpose()?,
            config,
        })
    }

    /// Reads each segment's tokens into its cache, and returns the logits that were asked for, in order.
    pub(crate) fn forward<'a>(&self, segments: Vec<Segment>, pass: &'a mut Pass) -> &'a Rows {
        let (mut spans, mut taps, mut tokens, mut wanted) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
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
        let mut record = |number, hidden: &Rows| {
            taps.iter_mut().for_each(|(taps, rows)| taps.record(number, hidden, rows.clone()));
        };

        self.embedding.look_up(&tokens, &mut pass.hidden);
        pass.rotations = self.rope.at(spans.iter().flat_map(|span| span.positions.clone()));
        for (number, layer) in self.layers.iter().enumerate() {
            record(number, &pass.hidden);
            layer.run(self.arch, &self.config, &mut spans, pass);
        }
        record(self.layers.len(), &pass.hidden);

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
