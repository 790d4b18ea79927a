//! A drafter's weights on a back end, and its passes.

use super::block::BlockNetwork;
use super::buffers::DrafterBuffers;
use super::chain::ChainNetwork;
use super::spec::{DrafterSpec, Form};
use super::vocabulary::Vocabulary;
use crate::backend::{Backend, RopeTable};
use crate::checkpoint::{LoadError, Weights};
use crate::model::blocks::{Loader, Pass, Stage};
use crate::model::cache::ModelCache;
use crate::model::network::{Network, Tap};
use crate::tensor::{Batch, Quantization};

/// Tensors that inference doesn't read. Most serve only training. DSpark's confidence head is skipped because it can't
/// see the request's sampling noise, which predicts acceptance better.
const UNREAD_TENSORS: [&str; 5] = [
    "t2d",
    "verifier_lm_head.weight",
    "verifier_norm.weight",
    "confidence_head.proj.weight",
    "confidence_head.proj.bias",
];

enum Body<B: Backend> {
    Block(BlockNetwork<B>),
    Chain(ChainNetwork<B>),
}

pub struct StateDrafter<B: Backend> {
    taps: Vec<Tap>,
    tap_width: usize,
    ropes: Vec<RopeTable<B::Vector>>,
    vocabulary: Vocabulary<B>,
    body: Body<B>,
}

/// What a drafter's pass borrows.
pub struct DraftPass<'a, B: Backend> {
    pub backend: &'a mut B,
    pub target: &'a Network<B>,
    pub batch: &'a Batch,
    /// The drafter's own memory.
    pub cache: &'a mut ModelCache<B>,
    pub buffers: &'a mut DrafterBuffers<B::Rows>,
}

impl<B: Backend> StateDrafter<B> {
    pub fn load(
        backend: &mut B,
        weights: &Weights,
        spec: &DrafterSpec,
        quantization: Option<Quantization>,
    ) -> Result<Self, LoadError> {
        let &DrafterSpec { ref body, ref taps, tap_width, head_rows, .. } = spec;
        let loader = &mut Loader::new(backend, weights, body.hidden, quantization, body.quantized.as_ref());
        let drafter = Self {
            taps: taps.clone(),
            tap_width,
            ropes: body.load_ropes(loader.backend)?,
            vocabulary: Vocabulary::load(loader, head_rows, [body.stride, tap_width])?,
            body: match &spec.form {
                Form::Block(block) => Body::Block(block.load(loader, body, spec.aux_hidden_width(), head_rows)?),
                Form::Chain(chain) => Body::Chain(chain.load(loader, body, taps.len(), tap_width)?),
            },
        };
        UNREAD_TENSORS.into_iter().for_each(|name| weights.skip(name));
        weights.check_all_read().map(|()| drafter)
    }

    /// Copies the target's hidden states at `place` into the auxiliary hidden states, if the drafter reads them.
    pub fn tap(&self, backend: &mut B, place: Tap, rows: &B::Rows, buffers: &mut DrafterBuffers<B::Rows>) {
        for (index, _) in self.taps.iter().enumerate().filter(|&(_, &tap)| tap == place) {
            backend.place_columns(
                rows,
                index * self.tap_width,
                self.taps.len() * self.tap_width,
                &mut buffers.aux_hidden,
            );
        }
    }

    /// Stores the keys and values for the batch of the target's last pass.
    pub fn write_context(&self, DraftPass { backend, target, batch, cache, buffers }: DraftPass<B>) {
        let DrafterBuffers { aux_hidden, stream, layer_inputs } = buffers;
        backend.begin_pass(batch, &self.ropes);
        let pass = &mut Pass { backend, batch, adapted: &[], pages: &mut cache.0, layer_inputs, stage: Stage::Keys };
        match &self.body {
            Body::Block(block) => block.write_context(pass, aux_hidden, stream),
            Body::Chain(chain) => chain.write_context(pass, self.vocabulary.tables(target), aux_hidden, stream),
        }
        backend.end_pass();
    }

    /// Runs the drafter on one token or one block for each sequence. EAGLE-3 and MTP compute logits for every row. A
    /// block drafter computes them only for `block_rows`.
    pub fn draft(&self, DraftPass { backend, target, batch, cache, buffers }: DraftPass<B>, block_rows: &[usize]) {
        let DrafterBuffers { stream, layer_inputs, .. } = buffers;
        backend.begin_pass(batch, &self.ropes);
        let pass = &mut Pass { backend, batch, adapted: &[], pages: &mut cache.0, layer_inputs, stage: Stage::Whole };
        match &self.body {
            Body::Block(block) => block.draft(pass, self.vocabulary.tables(target), block_rows, stream),
            Body::Chain(chain) => chain.draft(pass, self.vocabulary.tables(target), stream),
        }
        backend.end_pass();
    }

    /// Returns the number of top tokens that a draft is chosen from, or `None` if any token may be chosen.
    pub fn candidates(&self) -> Option<usize> {
        if let Body::Block(block) = &self.body { block.transition.as_ref()?.candidates } else { None }
    }

    /// Writes all the logits of the last pass to `out`, indexed by the target's token ids.
    pub fn logits(&self, backend: &mut B, buffers: &DrafterBuffers<B::Rows>, out: &mut B::Logits) {
        backend.spread_logits(&buffers.stream.logits, self.vocabulary.columns.as_ref(), out);
    }

    /// Writes the logits of some `rows` of the last pass to `out`, adjusted for the `previous` token of each.
    pub fn logits_after(
        &self,
        backend: &mut B,
        (rows, previous): (&[usize], &[u32]),
        DrafterBuffers { stream, .. }: &mut DrafterBuffers<B::Rows>,
        out: &mut B::Logits,
    ) {
        backend.select_rows(&stream.logits, rows, &mut stream.residual);
        if let Body::Block(BlockNetwork { transition: Some(transition), .. }) = &self.body {
            transition.add(backend, rows, previous, stream);
        }
        backend.spread_logits(&stream.residual, self.vocabulary.columns.as_ref(), out);
    }
}
