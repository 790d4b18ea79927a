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
            if self.after.is_none() && self.scale.is_none() {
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
}
