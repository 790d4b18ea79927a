//! Grouped-query attention with rotary positions, over the whole sequence or a window of it.

use serde_json::{Value, json};

use super::block::{Block, Output, Pass, RowCost};
use super::kv_groups::KvPlace;
use super::linear::{Linear, LinearSpec};
use super::loader::Loader;
use super::norm::NormSpec;
use crate::backend::{AttentionOp, Backend};
use crate::checkpoint::LoadError;
use crate::model::digest::TensorRole;
use crate::tensor::HeadShape;

/// The norms of the queries and of the keys, which come before the rotation and share an epsilon.
pub enum QkNorms<N> {
    None,
    EachHead([N; 2]),
    AllHeads([N; 2]),
}

pub struct AttentionSpec {
    pub heads: HeadShape,
    /// A row sees this many positions, its own included. Without a window it sees all.
    pub window: Option<usize>,
    pub rotates: bool,
    /// The modules of the queries, the keys and the values, in that order.
    pub qkv: LinearSpec,
    pub qk_norms: QkNorms<NormSpec>,
    pub output: LinearSpec,
}

impl AttentionSpec {
    pub(super) fn identity(&self) -> Value {
        json!({"window": self.window, "rotates": self.rotates})
    }

    pub(super) fn cost(&self, hidden: usize) -> RowCost {
        let weights = hidden.saturating_mul(self.heads.qkv_width() + self.heads.query_width());
        RowCost { weights, per_position: 2 * self.heads.query_width() }
    }

    pub(super) fn load<B: Backend>(&self, loader: &mut Loader<B>) -> Result<impl Block<B> + use<B>, LoadError> {
        let mut load = |norm: &NormSpec, width| norm.load_weight(loader, TensorRole::InnerNorm, width);
        let (qk_norms, epsilon) = match &self.qk_norms {
            QkNorms::None => (QkNorms::None, 0.0),
            QkNorms::EachHead([query, key]) => {
                (QkNorms::EachHead([load(query, self.heads.head_dim)?, load(key, self.heads.head_dim)?]), query.epsilon)
            }
            QkNorms::AllHeads([query, key]) => {
                let weights = [load(query, self.heads.query_width())?, load(key, self.heads.kv_width())?];
                (QkNorms::AllHeads(weights), query.epsilon)
            }
        };
        Ok(Attention {
            place: loader.kv_groups.add_layer(self.heads),
            window: self.window.unwrap_or(usize::MAX),
            rotates: self.rotates,
            heads: self.heads,
            qk_norms,
            epsilon,
            qkv: self.qkv.load(loader, loader.hidden)?,
            output: self.output.load(loader, self.heads.query_width())?,
        })
    }
}

struct Attention<B: Backend> {
    place: KvPlace,
    window: usize,
    rotates: bool,
    heads: HeadShape,
    qk_norms: QkNorms<B::Vector>,
    epsilon: f32,
    qkv: Linear<B>,
    output: Linear<B>,
}

impl<B: Backend> Block<B> for Attention<B> {
    fn forward(
        &self,
        pass: &mut Pass<B>,
        input: &B::Rows,
        [qkv, attended]: &mut [B::Rows; 2],
        output: Output<B::Rows>,
    ) {
        let &Self { place: KvPlace { group, layer }, window, rotates, epsilon, .. } = self;
        self.qkv.forward(pass.backend, input, Output::Store(qkv));
        let head_norms = match &self.qk_norms {
            QkNorms::None => None,
            QkNorms::EachHead(weights) => Some(weights),
            QkNorms::AllHeads([query, key]) => {
                let keys_start = self.heads.query_width();
                pass.backend.rms_norm_columns(qkv, 0..keys_start, query, epsilon);
                pass.backend.rms_norm_columns(qkv, keys_start..keys_start + self.heads.kv_width(), key, epsilon);
                None
            }
        };
        let op = AttentionOp { layer, window, rotates, head_norms, epsilon };
        pass.backend.attend(op, pass.batch, qkv, &mut pass.kv_pages[group], attended);
        self.output.forward(pass.backend, attended, output);
    }
}
