//! The EAGLE-3 drafter: one block that guesses the model's next tokens from three of its hidden states.
//!
//! The drafter's row `t` is made from the model's taps at token `t` and from token `t + 1`. Its keys and values
//! live in the sequence's own cache, as one more layer, so they are shared and freed with the model's.

use super::attention::Span;
use super::layer::{Layer, Norm, Pass, linear};
use super::matrix::{Matrix, Padding};
use super::rotations::Rotations;
use super::{Model, Taps};
use crate::cache::KvCache;
use crate::checkpoint::Checkpoint;
use crate::kernels::{LINE, Line, Rows, floats_mut};
use crate::sampler::likeliest;
use crate::{DrafterConfig, Error, ModelConfig};

const TAPS: usize = 3;

pub(crate) struct Drafter {
    pub(crate) block: ModelConfig,
    taps: [usize; TAPS],
    /// `None` when the model's serves.
    embedding: Option<Matrix>,
    joint_tap_norm: Option<Norm>,
    /// Empty, or one for each tap.
    tap_norms: Vec<Norm>,
    fuse: Matrix,
    feature_norm: Norm,
    layer: Layer,
    final_norm: Norm,
    head: Matrix,
    /// The model's id for each of the head's outputs.
    vocabulary: Vec<u32>,
    norm_before_residual: bool,
    norm_output: bool,
}

/// What the drafter keeps for one sequence, beside its cache.
pub(crate) struct Drafting {
    /// The model's states for the rows that the drafter has yet to make.
    pub(crate) taps: Taps,
    /// How many rows it has made.
    rows: usize,
    /// The input of its next step. Empty until it has made a row.
    feature: Vec<Line>,
}

impl Drafting {
    pub(crate) fn is_ready(&self) -> bool {
        !self.feature.is_empty()
    }

    /// How many of the tokens in `cache` still lack a row.
    pub(crate) fn pending_rows(&self, cache: &KvCache) -> usize {
        cache.len() - self.rows
    }
}

/// One sequence's part in the drafter's work.
pub(crate) struct Stream<'a> {
    pub(crate) cache: &'a mut KvCache,
    /// The tokens in the cache, and at least one more.
    pub(crate) tokens: &'a [u32],
    pub(crate) drafting: &'a mut Drafting,
    /// The guesses that the model's next pass will check.
    pub(crate) drafts: &'a mut Vec<u32>,
}

impl Drafter {
    pub(crate) fn load(config: &DrafterConfig, model: &Model) -> Result<Self, Error> {
        let target = &model.config;
        if config.vocab_size != target.vocab_size || config.target_hidden_size != target.hidden_size {
            return Err(config.mismatch(&format!(
                "expects {} token ids and a hidden size of {}, not {} and {}",
                config.vocab_size, config.target_hidden_size, target.vocab_size, target.hidden_size
            )));
        }
        if config.target_fingerprint.as_ref().is_some_and(|hash| *hash != model.final_norm.fingerprint()) {
            return Err(config.mismatch("was trained on other weights"));
        }
        Self::read(config, target).map_err(|error| error.of_drafter(config.folder()))
    }

    fn read(config: &DrafterConfig, target: &ModelConfig) -> Result<Self, Error> {
        let block = config.block()?;
        let taps = config.taps(target.layers)?;
        let vocabulary = config.vocabulary()?;
        let checkpoint = Checkpoint::open(config.folder())?;
        let prefix = if checkpoint.has("layers.0.hidden_norm.weight") { "layers.0" } else { "midlayer" };
        let hidden = Padding::whole(block.hidden_size);
        let tap = Padding::whole(target.hidden_size);
        let all_taps = Padding { count: TAPS, ..tap };
        let epsilon = block.norm_epsilon;

        let mut embedding = None;
        if checkpoint.has("embed_tokens.weight") || block.hidden_size != target.hidden_size {
            let table = linear(&checkpoint, "embed_tokens", Padding::whole(block.vocab_size), hidden)?;
            embedding = Some(Matrix::pack_one(table));
        }
        let [fuse, head] = Matrix::pack([
            linear(&checkpoint, "fc", hidden, all_taps)?,
            linear(&checkpoint, "lm_head", Padding::whole(vocabulary.len()), hidden)?,
        ]);
        let mut joint_tap_norm = None;
        if config.norm_before_fc {
            joint_tap_norm = Some(Norm::load(&checkpoint, "input_norm", all_taps, epsilon)?);
        }
        let mut tap_norms = Vec::new();
        if config.fc_norm {
            for index in 0..TAPS {
                tap_norms.push(Norm::load(&checkpoint, &format!("fc_norm.{index}"), tap, epsilon)?);
            }
        }
        Ok(Self {
            taps,
            embedding,
            joint_tap_norm,
            tap_norms,
            fuse,
            feature_norm: Norm::load(&checkpoint, &format!("{prefix}.hidden_norm"), hidden, epsilon)?,
            layer: Layer::load(&checkpoint, &block, prefix, target.layers, Padding { count: 2, ..hidden })?,
            final_norm: Norm::load(&checkpoint, "norm", hidden, epsilon)?,
            head,
            vocabulary,
            norm_before_residual: config.norm_before_residual,
            norm_output: config.norm_output,
            block,
        })
    }

    /// The state for a sequence whose cache already holds the drafter's first `rows`.
    pub(crate) fn start(&self, model: &Model, rows: usize) -> Drafting {
        let taps = Taps::new(&self.taps, model.config.hidden_size);
        Drafting { taps, rows, feature: Vec::new() }
    }

    /// Makes a row for each token that the model has newly read and kept, from the model's true states. These
    /// replace the rows that were guessed while drafting.
    ///
    /// Only keys and values outlast a row, and with one block they need neither attention nor the MLP.
    pub(crate) fn catch_up(&self, model: &Model, mut streams: Vec<Stream>, pass: &mut Pass) {
        streams.retain(|stream| stream.drafting.rows < stream.cache.len());
        if streams.is_empty() {
            return;
        }
        self.fuse_taps(model, &streams, pass);

        let mut spans = Vec::new();
        let mut tokens = Vec::new();
        for Stream { cache, tokens: all, drafting, .. } in streams {
            tokens.extend(&all[drafting.rows + 1..=cache.len()]);
            let positions = drafting.rows..cache.len();
            drafting.rows = positions.end;
            drafting.taps.states.clear();
            drafting.feature = pass.hidden.row(tokens.len() - 1).copied().collect();
            spans.push(Span { cache, positions });
        }
        self.project(model, &tokens, &spans, pass);
        self.layer.store(model.arch, &self.block, &mut spans, pass);
    }

    /// Guesses a chain of tokens for each stream, as long as its number says. Its cache must have room.
    pub(crate) fn draft(&self, model: &Model, mut streams: Vec<(Stream, usize)>, pass: &mut Pass) {
        let arch = model.arch;
        let mut logits = Vec::new();
        for step in 0.. {
            streams.retain(|&(_, wanted)| step < wanted);
            if streams.is_empty() {
                return;
            }
            pass.hidden.reshape(streams.len(), self.block.hidden_size.div_ceil(LINE));
            let mut spans = Vec::new();
            let mut tokens = Vec::new();
            for (row, (Stream { cache, tokens: all, drafting, drafts }, _)) in streams.iter_mut().enumerate()
            {
                pass.hidden.set_row(row, &drafting.feature);
                tokens.push(*drafts.last().unwrap_or(&all[cache.len()]));
                let position = cache.len() - 1 + step;
                spans.push(Span { cache, positions: position..position + 1 });
            }
            self.project(model, &tokens, &spans, pass);
            // The first step's row was stored while catching up, and its page may have been shared since.
            if step > 0 {
                self.layer.store(arch, &self.block, &mut spans, pass);
            }
            self.layer.finish(arch, &self.block, &spans, pass);
            self.final_norm.apply(arch, &pass.hidden, &mut pass.normed);
            self.head.multiply(arch, &pass.normed, &mut pass.logits);

            let output = if self.norm_output { &pass.normed } else { &pass.hidden };
            for (row, (Stream { drafting, drafts, .. }, _)) in streams.iter_mut().enumerate() {
                logits.clear();
                logits.extend(pass.logits.row(row));
                floats_mut(&mut logits)[self.vocabulary.len()..].fill(f32::NEG_INFINITY);
                drafts.push(self.vocabulary[likeliest(&logits)]);
                drafting.feature = output.row(row).copied().collect();
            }
        }
    }

    /// Turns the streams' new taps into features, in `pass.hidden`.
    fn fuse_taps(&self, model: &Model, streams: &[Stream], pass: &mut Pass) {
        let arch = model.arch;
        let width = model.config.hidden_size;
        let panels = width.div_ceil(LINE);
        let kept = streams.iter().flat_map(|stream| stream.drafting.taps.states.chunks(TAPS * width));
        let kept: Vec<&[f32]> = kept.collect();
        let mut taps = Rows::default();
        let mut padded = vec![Line::ZERO; TAPS * panels];
        taps.reshape(kept.len(), padded.len());
        for (row, states) in kept.into_iter().enumerate() {
            for (lines, state) in padded.chunks_mut(panels).zip(states.chunks(width)) {
                floats_mut(lines)[..width].copy_from_slice(state);
            }
            taps.set_row(row, &padded);
        }

        if let Some(norm) = &self.joint_tap_norm {
            taps = norm.of(arch, &taps);
        }
        if !self.tap_norms.is_empty() {
            let mut normed = Rows::default();
            normed.reshape(taps.count(), 0);
            for (index, norm) in self.tap_norms.iter().enumerate() {
                let tap = taps.part(index * panels..(index + 1) * panels);
                normed = normed.beside(&norm.of(arch, &tap));
            }
            taps = normed;
        }
        self.fuse.multiply(arch, &taps, &mut pass.hidden);
    }

    /// Computes the queries, keys and values of `tokens` and the features in `pass.hidden`.
    fn project(&self, model: &Model, tokens: &[u32], spans: &[Span], pass: &mut Pass) {
        let arch = model.arch;
        let mut embedded = Rows::default();
        self.embedding.as_ref().unwrap_or(&model.embedding).look_up(tokens, &mut embedded);
        let features = self.feature_norm.of(arch, &pass.hidden);
        pass.normed = self.layer.input_norm.of(arch, &embedded).beside(&features);
        if self.norm_before_residual {
            pass.hidden = features;
        }
        pass.rotations = Rotations::new(&self.block, spans);
        self.layer.project(arch, pass);
    }
}
