//! The block drafters DFlash, DFlash2 and DSpark. One forward pass over the newest token and a run of mask tokens
//! drafts a whole block.

use super::buffers::DrafterStream;
use super::half_layer::{FilterShape, HalfLayer};
use super::transition::{Transition, TransitionSpec};
use super::vocabulary::Tables;
use crate::backend::Backend;
use crate::checkpoint::LoadError;
use crate::model::blocks::{Linear, LinearSpec, Loader, Norm, Output, Pass};
use crate::model::spec::ModelSpec;
use crate::tensor::Pointwise;

#[derive(Clone, Copy)]
pub struct BlockLayout {
    /// The number of rows in a block. The first row's input is the newest token, and the others' is the `mask` token.
    pub rows: usize,
    pub mask: u32,
    /// The row that predicts the first draft token. Each later row predicts the next one.
    pub first_row: usize,
}

pub struct BlockSpec {
    pub layout: BlockLayout,
    pub embedding_scale: Option<f32>,
    pub logit_functions: Vec<Pointwise>,
    pub filter: Option<FilterShape>,
    pub transition: Option<TransitionSpec>,
}

impl BlockSpec {
    pub fn load<B: Backend>(
        &self,
        loader: &mut Loader<B>,
        body: &ModelSpec,
        aux_hidden_width: usize,
        head_rows: usize,
    ) -> Result<BlockNetwork<B>, LoadError> {
        let layers = body.layers.iter().enumerate().map(|layer| HalfLayer::load_both(loader, layer, self.filter));
        Ok(BlockNetwork {
            layers: layers.collect::<Result<_, _>>()?,
            fusion: LinearSpec::new("fc".to_owned(), body.hidden).load(loader, aux_hidden_width)?,
            context_norm: body.final_norm.named("hidden_norm").load(loader)?,
            final_norm: body.final_norm.named("norm").load(loader)?,
            embedding_scale: self.embedding_scale,
            logit_functions: self.logit_functions.clone(),
            transition: self.transition.as_ref().map(|spec| spec.load(loader, body.stride, head_rows)).transpose()?,
        })
    }
}

pub struct BlockNetwork<B: Backend> {
    fusion: Linear<B>,
    context_norm: Norm<B>,
    embedding_scale: Option<f32>,
    layers: Vec<[HalfLayer<B>; 2]>,
    final_norm: Norm<B>,
    logit_functions: Vec<Pointwise>,
    pub transition: Option<Transition<B>>,
}

impl<B: Backend> BlockNetwork<B> {
    /// Stores the keys and values of the target's positions. Every layer computes them from the same fused auxiliary
    /// hidden states.
    pub(super) fn write_context(&self, pass: &mut Pass<B>, aux_hidden: &B::Rows, stream: &mut DrafterStream<B::Rows>) {
        let DrafterStream { residual, normed, scratch, .. } = stream;
        self.fusion.forward(pass, aux_hidden, Output::Store(residual));
        self.context_norm.forward(pass.backend, residual, normed);
        for [attention, _] in &self.layers {
            attention.block.forward(pass, normed, scratch, Output::Store(residual));
        }
    }

    /// Leaves the logits of `head_rows` in the stream.
    pub(super) fn draft(
        &self,
        pass: &mut Pass<B>,
        tables: Tables<B>,
        head_rows: &[usize],
        stream: &mut DrafterStream<B::Rows>,
    ) {
        pass.backend.embed(tables.embedding, pass.batch.tokens(), &mut stream.residual);
        if let Some(scale) = self.embedding_scale {
            pass.backend.map_rows(&mut stream.residual, Pointwise::Scale(scale));
        }
        self.layers.iter().flatten().for_each(|half| half.forward(pass, stream));
        let DrafterStream { residual, normed, spare: [chosen, ..], logits, gates, .. } = stream;
        pass.backend.select_rows(residual, head_rows, chosen);
        self.final_norm.forward(pass.backend, chosen, normed);
        pass.backend.project(normed, tables.head, logits);
        self.logit_functions.iter().for_each(|&function| pass.backend.map_rows(logits, function));
        if let Some(gate) = self.transition.as_ref().and_then(|transition| transition.gate.as_ref()) {
            gate.forward(pass, normed, Output::Store(gates));
        }
    }
}
