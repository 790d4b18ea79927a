//! A block with its norms and its residual connection.

use super::block::{Block, Output, Pass};
use super::loader::Loader;
use super::norm::{Norm, NormSpec};
use crate::backend::Backend;
use crate::checkpoint::LoadError;
use crate::tensor::Pointwise;

/// Says where a block's norms sit.
pub enum NormPlacement {
    /// Pre-norm: the norm applies to the block's input.
    Before(NormSpec),
    /// Post-norm: the norm applies to the block's output, before the output is added to the residual stream.
    After(NormSpec),
    Around([NormSpec; 2]),
}

pub struct SublayerSpec<BlockSpec> {
    pub norm: NormPlacement,
    pub block: BlockSpec,
}

impl<BlockSpec> SublayerSpec<BlockSpec> {
    /// Loads the block and its norms. `scale` multiplies the output before it is added to the residual stream.
    pub(super) fn load<B: Backend>(
        &self,
        loader: &mut Loader<B>,
        scale: Option<f32>,
        load_block: impl FnOnce(&BlockSpec, &mut Loader<B>) -> Result<Box<dyn Block<B>>, LoadError>,
    ) -> Result<Sublayer<B>, LoadError> {
        let (before, after) = match &self.norm {
            NormPlacement::Before(norm) => (Some(norm.load(loader)?), None),
            NormPlacement::After(norm) => (None, Some(norm.load(loader)?)),
            NormPlacement::Around([before, after]) => (Some(before.load(loader)?), Some(after.load(loader)?)),
        };
        Ok(Sublayer { before, block: load_block(&self.block, loader)?, after, scale })
    }
}

/// The residual stream, with the buffers that every sublayer reuses.
#[derive(Default)]
pub struct Stream<Rows> {
    pub residual: Rows,
    pub normed: Rows,
    branch: Rows,
    scratch: [Rows; 4],
}

impl<Rows> Stream<Rows> {
    /// Returns the buffer in which attention keeps its queries between two [`Stage`](super::Stage)s.
    pub(super) fn queries(&mut self) -> &mut Rows {
        &mut self.scratch[0]
    }
}

pub struct Sublayer<B: Backend> {
    before: Option<Norm<B>>,
    block: Box<dyn Block<B>>,
    after: Option<Norm<B>>,
    scale: Option<f32>,
}

impl<B: Backend> Sublayer<B> {
    pub fn forward(&self, pass: &mut Pass<B>, Stream { residual, normed, branch, scratch }: &mut Stream<B::Rows>) {
        if let Some(norm) = &self.before {
            norm.forward(pass.backend, residual, normed);
            if self.has_only_pre_norm() {
                return self.block.forward(pass, normed, scratch, Output::AddTo(residual));
            }
        }
        self.block.forward(pass, if self.before.is_some() { normed } else { residual }, scratch, Output::Store(branch));
        let result = match &self.after {
            None => branch,
            Some(norm) => {
                norm.forward(pass.backend, branch, normed);
                normed
            }
        };
        if let Some(scale) = self.scale {
            pass.backend.map_rows(result, Pointwise::Scale(scale));
        }
        pass.backend.add_rows(residual, result);
    }

    /// Runs the block on the normalized stream, and adds nothing to the stream.
    pub fn forward_into_branch(&self, pass: &mut Pass<B>, stream: &mut Stream<B::Rows>) {
        let norm = self.before.as_ref().expect("the sublayer has a pre-norm");
        norm.forward(pass.backend, &stream.residual, &mut stream.normed);
        self.block.forward(pass, &stream.normed, &mut stream.scratch, Output::Store(&mut stream.branch));
    }

    /// Runs this sublayer and `other` on the same residual stream, and adds both results to it. Each must have only a
    /// pre-norm, so that `other` doesn't use the buffer in which the first result waits.
    pub fn forward_beside(&self, other: &Self, pass: &mut Pass<B>, stream: &mut Stream<B::Rows>) {
        assert!(self.has_only_pre_norm() && other.has_only_pre_norm());
        self.forward_into_branch(pass, stream);
        other.forward(pass, stream);
        pass.backend.add_rows(&mut stream.residual, &stream.branch);
    }

    fn has_only_pre_norm(&self) -> bool {
        self.before.is_some() && self.after.is_none() && self.scale.is_none()
    }
}
