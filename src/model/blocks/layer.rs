//! A layer is a mixer, which reads other positions, and then a feed-forward block. Each has its norm, and adds to the
//! residual stream. This is the one file that lists the kinds of block.

use serde_json::Value;

use super::attention::AttentionSpec;
use super::block::{Block, Output, Pass, RowCost};
use super::loader::Loader;
use super::mlp::GatedMlpSpec;
use super::norm::{Norm, NormSpec};
use crate::backend::Backend;
use crate::checkpoint::LoadError;
use crate::tensor::HeadShape;

pub enum MixerSpec {
    Attention(AttentionSpec),
}

pub enum FeedForwardSpec {
    GatedMlp(GatedMlpSpec),
}

impl MixerSpec {
    /// Returns `None` for a mixer that keeps no keys and values.
    pub fn kv_heads(&self) -> Option<HeadShape> {
        match self {
            Self::Attention(attention) => Some(attention.heads),
        }
    }
}

/// Says where a block's norm sits.
pub enum NormPlacement<N> {
    /// The norm treats the block's input.
    Before(N),
    /// The norm treats the block's output, before that joins the residual stream.
    After(N),
}

pub struct SublayerSpec<BlockSpec> {
    pub norm: NormPlacement<NormSpec>,
    pub block: BlockSpec,
}

pub struct LayerSpec {
    pub mixer: SublayerSpec<MixerSpec>,
    pub feed_forward: SublayerSpec<FeedForwardSpec>,
}

impl LayerSpec {
    /// States the layer's settings that its tensors don't show.
    pub fn identity(&self) -> Value {
        let mut identity = match &self.mixer.block {
            MixerSpec::Attention(attention) => attention.identity(),
        };
        for (key, norm) in [("mixer_norm", &self.mixer.norm), ("feed_forward_norm", &self.feed_forward.norm)] {
            if let NormPlacement::After(_) = norm {
                identity[key] = "after".into();
            }
        }
        identity
    }

    pub fn cost(&self, hidden: usize) -> RowCost {
        let mixer = match &self.mixer.block {
            MixerSpec::Attention(attention) => attention.cost(hidden),
        };
        let feed_forward = match &self.feed_forward.block {
            FeedForwardSpec::GatedMlp(mlp) => mlp.cost(hidden),
        };
        RowCost { weights: mixer.weights.saturating_add(feed_forward.weights), ..mixer }
    }

    pub fn load<B: Backend>(&self, loader: &mut Loader<B>) -> Result<Layer<B>, LoadError> {
        let mixer = Sublayer {
            norm: self.mixer.norm.load(loader)?,
            block: match &self.mixer.block {
                MixerSpec::Attention(attention) => Box::new(attention.load(loader)?),
            },
        };
        let feed_forward = Sublayer {
            norm: self.feed_forward.norm.load(loader)?,
            block: match &self.feed_forward.block {
                FeedForwardSpec::GatedMlp(mlp) => Box::new(mlp.load(loader)?),
            },
        };
        Ok(Layer { mixer, feed_forward })
    }
}

impl NormPlacement<NormSpec> {
    fn load<B: Backend>(&self, loader: &mut Loader<B>) -> Result<NormPlacement<Norm<B>>, LoadError> {
        Ok(match self {
            Self::Before(norm) => NormPlacement::Before(norm.load(loader)?),
            Self::After(norm) => NormPlacement::After(norm.load(loader)?),
        })
    }
}

/// Buffers that every layer of every pass reuses.
#[derive(Default)]
pub struct Activations<Rows> {
    pub(in crate::model) residual: Rows,
    pub(in crate::model) normed: Rows,
    scratch: [Rows; 2],
}

struct Sublayer<B: Backend> {
    norm: NormPlacement<Norm<B>>,
    block: Box<dyn Block<B>>,
}

impl<B: Backend> Sublayer<B> {
    fn forward(&self, pass: &mut Pass<B>, Activations { residual, normed, scratch }: &mut Activations<B::Rows>) {
        match &self.norm {
            NormPlacement::Before(norm) => {
                norm.forward(pass.backend, residual, normed);
                self.block.forward(pass, normed, scratch, Output::AddTo(residual));
            }
            NormPlacement::After(norm) => {
                self.block.forward(pass, residual, scratch, Output::Store(normed));
                norm.forward(pass.backend, normed, &mut scratch[0]);
                pass.backend.add_rows(residual, &scratch[0]);
            }
        }
    }
}

pub struct Layer<B: Backend> {
    mixer: Sublayer<B>,
    feed_forward: Sublayer<B>,
}

impl<B: Backend> Layer<B> {
    pub fn forward(&self, pass: &mut Pass<B>, activations: &mut Activations<B::Rows>) {
        self.mixer.forward(pass, activations);
        self.feed_forward.forward(pass, activations);
    }
}
