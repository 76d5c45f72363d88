//! The network: its weights and its forward pass, which runs on the current rayon pool.

mod attention;
mod layer;
mod matrix;
mod rope;
mod taps;

use std::path::Path;

use pulp::Arch;

pub(crate) use self::layer::Pass;
use self::layer::{Layer, Norm, linear};
use self::matrix::{Matrix, Padding};
use self::rope::Rope;
pub(crate) use self::taps::Taps;
use crate::cache::KvCache;
use crate::checkpoint::Checkpoint;
use crate::kernels::{LINE, Rows};
use crate::{Error, ModelConfig};

/// One sequence's part in a pass.
pub(crate) struct Segment<'a> {
    /// What the sequence has read so far, with room reserved for `tokens`.
    pub(crate) cache: &'a mut KvCache,
    pub(crate) tokens: &'a [u32],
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
        let table = |name| -> Result<Matrix, Error> {
            let (vocabulary, hidden) =
                (Padding::whole(config.vocab_size), Padding::whole(config.hidden_size));
            let [matrix] = Matrix::pack([linear(&checkpoint, name, vocabulary, hidden)?]);
            Ok(matrix)
        };
        let layer = |index| Layer::load(&checkpoint, &config, index);
        Ok(Self {
            arch,
            embedding: table("model.embed_tokens")?,
            layers: (0..config.layers).map(layer).collect::<Result<_, _>>()?,
            rope: Rope::new(&config),
            final_norm: Norm::load(&checkpoint, "model.norm", &config)?,
            head: (!config.tied_head).then(|| table("lm_head")).transpose()?,
            config,
        })
    }

    /// Reads each segment's tokens into its cache, and returns the logits that were asked for, in order.
    pub(crate) fn forward<'a>(&self, segments: &mut [Segment], pass: &'a mut Pass) -> &'a Rows {
        let panels = self.config.hidden_size.div_ceil(LINE);
        pass.hidden.reshape(segments.iter().map(|segment| segment.tokens.len()).sum(), panels);
        for (row, &token) in segments.iter().flat_map(|segment| segment.tokens).enumerate() {
            self.embedding.copy_output(token as usize, pass.hidden.row_mut(row));
        }
        let positions =
            segments.iter().flat_map(|segment| (segment.cache.len()..).take(segment.tokens.len()));
        pass.rotations = self.rope.at(positions);

        for segment in segments.iter_mut() {
            if let Some(taps) = &mut segment.taps {
                taps.grow(segment.tokens.len());
            }
        }
        for (number, layer) in self.layers.iter().enumerate() {
            record_tap(number, &pass.hidden, segments);
            layer.run(self.arch, &self.config, segments, pass);
        }
        record_tap(self.layers.len(), &pass.hidden, segments);

        let (mut wanted, mut end) = (Vec::new(), 0);
        for segment in segments {
            segment.cache.commit(segment.tokens);
            end += segment.tokens.len();
            wanted.extend(end - segment.logits..end);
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
            last.row_mut(index).zip(pass.hidden.row(row)).for_each(|(to, from)| *to = *from);
        }
        self.final_norm.apply(self.arch, &last, &mut pass.normed);
        self.head.as_ref().unwrap_or(&self.embedding).multiply(self.arch, &pass.normed, &mut pass.logits);
        &pass.logits
    }
}

fn record_tap(number: usize, hidden: &Rows, segments: &mut [Segment]) {
    let mut first = 0;
    for segment in segments {
        let rows = first..first + segment.tokens.len();
        first = rows.end;
        if let Some(taps) = &mut segment.taps {
            taps.record(number, hidden, rows);
        }
    }
}
